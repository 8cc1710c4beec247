//! Times unisono beside five MPI set-ups, in interleaved rounds on one host, and prints Markdown.
//!
//! `cargo bench --bench compare -- -n 8`. It installs the peers with micromamba and pip if they are
//! not there.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

const EVERY_COLLECTIVE: &str = "allreduce,reduce,reduce_scatter,reduce_scatterv,scan,exclusive_scan,\
    broadcast,allgather,allgatherv,alltoall,alltoallv,gather,gatherv,scatter,scatterv,sendrecv,barrier";

/// Keeps every library on loopback.
const LOOPBACK: [&str; 4] =
    ["UCX_NET_DEVICES", "FI_TCP_IFACE", "I_MPI_HYDRA_IFACE", "PRTE_MCA_if_include"];

#[derive(Parser)]
struct Options {
    /// At most one for each CPU
    #[arg(short = 'n', long, default_value_t = 2)]
    ranks: usize,
    #[arg(long, default_value = EVERY_COLLECTIVE)]
    collectives: String,
    #[arg(long, value_delimiter = ',', default_value = "64,1024,16384,262144,4194304,67108864")]
    bytes: Vec<u32>,
    #[arg(long, value_delimiter = ',', default_value = "shared,vec")]
    buffers: Vec<String>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Where the peers are, or will be installed
    #[arg(long, default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/peers"))]
    peers: PathBuf,
    #[arg(long, default_value = env!("CARGO_BIN_EXE_unisono"))]
    unisono: PathBuf,
    /// `cargo bench` passes it
    #[arg(long, hide = true)]
    bench: bool,
}

struct Contender {
    name: String,
    command: Command,
    /// Microseconds in each round, by collective and size.
    times: HashMap<(String, u32), Vec<f64>>,
}

impl Contender {
    fn new(name: &str, mut command: Command) -> Contender {
        command.envs(LOOPBACK.map(|variable| (variable, "lo")));
        Contender { name: name.into(), command, times: HashMap::new() }
    }

    fn run_once(&mut self) -> Result<()> {
        for line in run(&mut self.command)?.lines() {
            if let [collective, bytes, time] = line.split(' ').collect::<Vec<_>>()[..] {
                self.times
                    .entry((collective.into(), bytes.parse()?))
                    .or_default()
                    .push(time.parse()?);
            }
        }
        Ok(())
    }

    fn median(&self, collective: &str, bytes: u32) -> Option<f64> {
        let mut times = self.times.get(&(collective.into(), bytes))?.clone();
        times.sort_by(f64::total_cmp);
        Some(times[times.len() / 2])
    }
}

fn run(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Installs an MPI if it is missing, and builds `mpi.c` against it.
fn prepare(root: &Path, installer: &str) -> Result<PathBuf> {
    if !root.exists() {
        let mut words = installer.split(' ');
        run(Command::new(words.next().context("no installer")?).args(words).arg(root))?;
    }
    let (source, program) = (root.join("compare.c"), root.join("compare"));
    std::fs::write(&source, include_str!("mpi.c"))?;
    let flags = [("-I", "include"), ("-L", "lib"), ("-Wl,-rpath,", "lib")];
    let flags = flags.map(|(flag, folder)| format!("{flag}{}", root.join(folder).display()));
    run(Command::new("cc").arg("-O2").arg(source).args(flags).args(["-lmpi", "-o"]).arg(&program))?;
    Ok(program)
}

fn peers(options: &Options, bytes: &str) -> Result<Vec<Contender>> {
    let conda = |packages| format!("micromamba create -q -y -c conda-forge {packages} -p");
    let open_mpi = ("ompi", conda("openmpi=5 ucx ucc"));
    let bound = "mpirun --allow-run-as-root --oversubscribe --bind-to hwthread";
    let ucx = format!(
        "{bound} --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self"
    );
    let set_ups = [
        ("Open MPI", open_mpi.clone(), format!("{bound} --mca pml ob1 --mca btl self,sm")),
        ("Open MPI over UCX", open_mpi.clone(), ucx.clone()),
        ("UCC", open_mpi, format!("{ucx} --mca coll_ucc_enable 1 --mca coll_ucc_priority 100")),
        ("MPICH", ("mpich", conda("mpich=5")), "mpiexec -iface lo -bind-to hwthread".into()),
        (
            "Intel MPI",
            ("impi", "pip install -q impi-rt impi-devel --prefix".into()),
            "mpiexec -hosts 127.0.0.1".into(),
        ),
    ];
    let contender = |(name, (folder, installer), launcher): (_, (_, String), String)| {
        let root = options.peers.join(folder);
        let program = prepare(&root, &installer)?;
        let mut words = launcher.split(' ');
        let mut command = Command::new(root.join("bin").join(words.next().context("no launcher")?));
        command
            .args(words)
            .args(["-n", &options.ranks.to_string()])
            .arg(program)
            .args([&options.collectives, bytes]);
        command.env("I_MPI_ROOT", root).env("I_MPI_FABRICS", "shm");
        Ok(Contender::new(name, command))
    };
    set_ups.into_iter().map(contender).collect()
}

fn main() -> Result<()> {
    let options = Options::parse();
    let bytes = options.bytes.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let mut peers = peers(&options, &bytes)?;
    let ours = options.buffers.iter().map(|buffer| {
        let mut command = Command::new(&options.unisono);
        command.args([
            "bench",
            "-n",
            &options.ranks.to_string(),
            "--format",
            "plain",
            "--buffer",
            buffer,
        ]);
        command.args(["--collectives", &options.collectives, "--bytes", &bytes]);
        Contender::new(buffer, command)
    });
    let mut ours: Vec<_> = ours.collect();
    for round in 1..=options.rounds {
        for contender in peers.iter_mut().chain(&mut ours) {
            eprintln!("round {round} of {}: {}", options.rounds, contender.name);
            contender.run_once()?;
        }
    }
    ours.iter().for_each(|contender| report(&options, contender, &peers));
    Ok(())
}

fn report(options: &Options, ours: &Contender, peers: &[Contender]) {
    println!(
        "\n{} ranks, `--buffer {}`: µs, and the best peer's time over ours\n",
        options.ranks, ours.name
    );
    let heading: String = options.bytes.iter().map(|bytes| format!(" {bytes} |")).collect();
    println!(
        "| bytes |{heading} geometric mean |\n|---|{}--:|",
        "--:|".repeat(options.bytes.len())
    );
    for collective in options.collectives.split(',') {
        let cell = |bytes| {
            let best = peers
                .iter()
                .filter_map(|peer| peer.median(collective, bytes))
                .min_by(f64::total_cmp)?;
            ours.median(collective, bytes).map(|time| (time, best / time))
        };
        // A collective without data has one figure, which goes in the first column.
        let cells: Vec<_> =
            [0].iter().chain(&options.bytes).filter_map(|&bytes| cell(bytes)).collect();
        let mean = (cells.iter().map(|cell| cell.1.ln()).sum::<f64>() / cells.len() as f64).exp();
        let show = |(time, ratio): &(f64, f64)| {
            format!(" {time:.*} ({ratio:.2}) |", if *time < 100.0 { 2 } else { 0 })
        };
        let row: String = (0..options.bytes.len())
            .map(|index| cells.get(index).map_or(" |".into(), show))
            .collect();
        println!("| `{collective}` |{row} **{mean:.2}** |");
    }
}
