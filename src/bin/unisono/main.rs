//! The `unisono` command.

mod bench;
mod doctor;
mod os;
mod run;
mod status;
mod topology;
mod tune;

use std::io::{self, Write};
use std::os::fd::RawFd;
use std::process::ExitCode;

use clap::Parser;

/// Starts and inspects jobs whose ranks communicate through unisono.
#[derive(Parser)]
#[command(name = "unisono", version)]
enum Command {
    /// Start a program as the ranks of one job
    Run(Box<run::Options>),
    /// Time the collectives, and check their results
    Bench(bench::Options),
    /// Measure this machine, and write the rules that suit it to a file
    Tune(tune::Options),
    /// Show the host, the libraries, the settings and the algorithms that a job would get. As the
    /// ranks of a job, also check each pair of its hosts
    Doctor(doctor::Options),
    /// Show what the ranks of this user's jobs on this host are doing
    Status(status::Options),
    /// The half of `run` that is the parent of the ranks
    #[command(hide = true)]
    Supervise { link: RawFd },
    /// The part of `run --hosts` that ssh starts on each host
    #[command(hide = true)]
    Agent,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => options.run(),
        Command::Bench(options) => options.run(),
        Command::Tune(options) => options.run(),
        Command::Doctor(options) => options.run(),
        Command::Status(options) => options.run(),
        Command::Supervise { link } => run::supervise(link),
        Command::Agent => run::serve_as_agent(),
    };
    outcome.unwrap_or_else(|error| {
        // The message of a `unisono::Error` already includes the words of its source.
        let own = error.chain().position(|cause| cause.is::<unisono::Error>());
        let causes = error.chain().take(own.map_or(usize::MAX, |index| index + 1));
        eprintln!("unisono: {}", Vec::from_iter(causes.map(ToString::to_string)).join(": "));
        ExitCode::FAILURE
    })
}

/// Runs a future on this thread alone. The supervisor depends on that, because a rank is killed when
/// the thread that spawned it exits.
fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(future);
    // A read of stdin may never return.
    runtime.shutdown_background();
    outcome
}

/// Prints a report. It is no error if the reader leaves early, as `head` does.
fn print(report: &str) -> io::Result<()> {
    match io::stdout().write_all(report.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}
