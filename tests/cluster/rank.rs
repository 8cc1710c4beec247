//! The program that the tests run as a rank.
//!
//! It connects, and takes steps: those in `STEPS`, separated by commas, or else the lines of stdin.
//! After connecting and after each step it prints `= ` and the outcome. That is an error, or every
//! member's rank in the job and its `NAME`, with a plus for a joiner, as in `= 0a 1b+`.
//!
//! With `FORWARD_TO` set, it is no rank, and forwards port 7001 to that address.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use futures::StreamExt;
use rustix::process::{Signal, getpid, kill_process};
use unisono::service::MembershipChange;
use unisono::{Comm, Result};

/// An argument that makes the test binary this program. The test harness takes it for a filter.
pub const MARK: &str = "as-a-rank";
const AMPLE: Duration = Duration::from_secs(60);

pub fn run() -> ! {
    if let Ok(target) = std::env::var("FORWARD_TO") {
        forward(&target);
    }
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
    let (name, mark) =
        (std::env::var("NAME").unwrap_or_default(), if comm.is_joiner() { "+" } else { "" });
    let own = format!("{}{name}{mark}", comm.job().rank());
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
        ("await", "") => {
            let mut changes = comm.job().membership();
            while !matches!(changes.next().await, Some(MembershipChange::Waiting { .. })) {}
            Ok(comm)
        }
        ("die", "") => {
            _ = comm.barrier().await;
            kill_process(getpid(), Signal::KILL).unwrap();
            unreachable!("the signal is fatal")
        }
        // These two are for the peers of a rank that dies.
        ("survive" | "fail", "") => {
            _ = comm.barrier().await;
            let error = comm.barrier().await.unwrap_err();
            if step == "survive" { comm.recover(AMPLE).await } else { Err(error) }
        }
        _ => panic!("there is no step {step:?}"),
    }
}

/// As a proxy does, this accepts a connection before it knows whether the target will.
fn forward(target: &str) {
    let listener = TcpListener::bind("0.0.0.0:7001").unwrap();
    println!("forwarding");
    for client in listener.incoming().flatten() {
        let Ok(server) = TcpStream::connect(target) else { continue };
        for (from, to) in [(&client, &server), (&server, &client)] {
            let [mut from, mut to] = [from, to].map(|it| it.try_clone().unwrap());
            std::thread::spawn(move || {
                _ = std::io::copy(&mut from, &mut to);
                _ = to.shutdown(Shutdown::Write);
            });
        }
    }
}
