//! `unisono tune`: finds the thresholds that suit one host, or the link and the algorithms between
//! several, and writes them as rules.

mod file;
mod link;
mod search;
mod timing;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use unisono::raw::Collective;
use unisono::{Comm, Config, Rules};

use self::file::TuningFile;
use self::timing::Timer;
use crate::bench::Operation;

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks to start. Without it, this process is one rank of its launcher's job
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// Separated by commas
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "allreduce,reduce,reduce_scatter,allgather,alltoall,broadcast")]
    collectives: Vec<Operation>,
    /// Between hosts, measure only the latency and the bandwidth, which takes seconds
    #[arg(long, conflicts_with_all = ["ranks", "collectives", "up_to"])]
    link_only: bool,
    /// The longest call to time
    #[arg(long, value_parser = unisono::internal::parse_size, default_value = "16M")]
    up_to: usize,
    /// The file for UNISONO_TUNING. Its rules for other collectives and team sizes are kept
    #[arg(short, long, value_name = "FILE", default_value = "unisono.tuning")]
    output: PathBuf,
}

impl Options {
    pub fn run(mut self) -> Result<ExitCode> {
        self.collectives = self.collectives.iter().flat_map(|it| it.expand()).collect();
        self.collectives.retain(|it| it.is_collective_with_data());
        ensure!(!self.collectives.is_empty(), "only collectives that carry data can be tuned");
        if let Some(ranks) = self.ranks {
            return self.start(ranks);
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(self.take_part())?;
        Ok(ExitCode::SUCCESS)
    }

    /// Starts a job that tunes. Its ranks have no terminal, so the progress bar is drawn here, from
    /// the line that rank 0 prints for each collective.
    fn start(&self, ranks: usize) -> Result<ExitCode> {
        let program = std::env::current_exe()?;
        let names: Vec<_> = self.collectives.iter().map(Operation::to_string).collect();
        let mut job = Command::new(&program);
        job.args(["run", "-n", &ranks.to_string(), "--"]).arg(program).arg("tune");
        job.args(["--collectives", &names.join(","), "--up-to", &self.up_to.to_string()]);
        // That variable may name the file that is yet to be written.
        job.env_remove("UNISONO_TUNING");
        let mut output = std::ffi::OsString::from("--output=");
        output.push(&self.output);
        let mut job =
            job.arg(output).stdout(Stdio::piped()).spawn().context("cannot start ranks")?;
        let bar = ProgressBar::new(names.len() as u64);
        bar.set_style(ProgressStyle::with_template("{bar:30} {pos} of {len}, {elapsed}")?);
        bar.enable_steady_tick(std::time::Duration::from_secs(1));
        for line in BufReader::new(job.stdout.take().context("no pipe")?).lines() {
            let line = line?;
            bar.suspend(|| println!("{line}"));
            bar.inc(1);
        }
        bar.finish_and_clear();
        Ok(if job.wait()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    async fn take_part(self) -> Result<()> {
        let mut config = Config::from_env()?;
        // Candidates are compared with the built-in defaults, and not with the user's rules.
        (config.algorithms, config.tuning) = Default::default();
        let mut comm = Comm::connect(config.clone()).await?;
        ensure!(comm.size() > 1, "there is nothing to tune for one rank; try `unisono tune -n 4`");
        // The file is opened first, so that no time is spent measuring if it cannot be used.
        let mut file = (comm.rank() == 0).then(|| TuningFile::open(&self.output)).transpose()?;
        let default = comm.selection(&Rules::default(), Collective::Alltoallv, 0);
        let is_networked = default != "shared_memory";
        let place = if is_networked { "network" } else { "same_host" };
        let scope = format!("ranks={},place={place}", comm.size());

        ensure!(is_networked || !self.link_only, "these ranks share memory, so they have no link");
        if is_networked {
            let mut link = link::measure(&mut comm).await?;
            if let Some(file) = &mut file {
                println!("link: {link}");
                link = file.replace_link(&link)?;
            }
            // The defaults to beat are those of the link that jobs will have.
            config.tuning = comm.broadcast_value(Some(&link), 0).await?.parse()?;
        }

        let mut timer = Timer::new(comm, config, self.up_to).await?;
        for operation in self.collectives.into_iter().filter(|_| !self.link_only) {
            let rules = match is_networked {
                true => search::algorithms(&mut timer, operation, &scope).await?,
                false => search::thresholds(&mut timer, operation, &scope).await?,
            };
            if let Some(file) = &mut file {
                file.replace(&operation.to_string(), &scope, &rules)?;
                let found = if rules.is_empty() { "the defaults are as good as any" } else { "" };
                println!("{operation}: {found}{}", rules.join("; "));
            }
        }
        if let Some(file) = file {
            println!("To use it, set UNISONO_TUNING={}", file.path.display());
        }
        Ok(timer.comm.close().await?)
    }
}
