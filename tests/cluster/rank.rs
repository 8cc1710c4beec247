//! The program that the tests run as a rank.
//!
//! It connects, and takes steps: those in `STEPS`, separated by commas, or else the lines of stdin.
//! After connecting and after each step it prints `= ` and the outcome. That is an error, or every
//! member's rank in the job and its `NAME`, as in `= 0a 1b`.

use std::time::Duration;

use unisono::{Comm, Result};

/// An argument that makes the test binary this program. The test harness takes it for a filter.
pub const MARK: &str = "as-a-rank";
const AMPLE: Duration = Duration::from_secs(60);

pub fn run() -> ! {
    let steps: Box<dyn Iterator<Item = String>> = match std::env::var("STEPS") {
        Ok(steps) => {
            Box::new(Vec::from_iter(steps.split_terminator(',').map(String::from)).into_iter())
        }
        Err(_) => Box::new(std::io::stdin().lines().map(Result::unwrap)),
    };
    let outcome = common::block_on(async {
        println!("\nconnecting");
        let mut comm = Comm::from_env().await?;
        show_members(&mut comm).await?;
        for step in steps {
            comm = take_step(comm, &step).await?;
            show_members(&mut comm).await?;
        }
        comm.close().await
    });
    std::process::exit(outcome.inspect_err(|error| println!("= {error}")).is_err().into());
}

async fn show_members(comm: &mut Comm) -> Result<()> {
    let own = format!("{}{}", comm.job().rank(), std::env::var("NAME").unwrap_or_default());
    println!("= {}", comm.allgather_value(&own).await?.join(" "));
    Ok(())
}

async fn take_step(mut comm: Comm, step: &str) -> Result<Comm> {
    match step.split_once(' ').unwrap_or((step, "")) {
        ("recover", "") => comm.recover(AMPLE).await,
        ("recover", millis) => comm.recover(Duration::from_millis(millis.parse().unwrap())).await,
        ("grow", size) => {
            let (mut comm, size) = (comm.shrink().await?, size.parse().unwrap());
            while comm.size() < size {
                comm = comm.grow(size, Duration::from_millis(50)).await?.unwrap_or(comm);
            }
            Ok(comm)
        }
        // The others wait until they have lost that rank.
        ("lose", rank) => {
            _ = comm.barrier().await;
            if comm.job().rank().to_string() == rank {
                rustix::process::kill_process(
                    rustix::process::getpid(),
                    rustix::process::Signal::KILL,
                )
                .unwrap();
            }
            let error = comm.barrier().await.unwrap_err();
            if std::env::var_os("RECOVERS").is_some() {
                comm.recover(AMPLE).await
            } else {
                Err(error)
            }
        }
        _ => panic!("there is no step {step:?}"),
    }
}
