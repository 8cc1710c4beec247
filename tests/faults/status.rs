//! `unisono status`.

use std::process::Command;

use rustix::process::Signal;
use unisono::Reduce;

use crate::support::*;
use common::process::eventually;

fn status(job: &str) -> std::process::Output {
    Command::new(env!("CARGO_BIN_EXE_unisono")).args(["status", job]).output().unwrap()
}

#[test]
fn status_shows_who_waits_for_a_stopped_rank_and_in_what() {
    job_with(3, "UNISONO_TIMEOUT=1h").run(async |mut comm| {
        let failed = comm.duplicate().await.unwrap();
        let pids = pids(&mut comm).await;
        if comm.rank() == 1 {
            freeze();
        }
        let sum = comm.allreduce(vec![1u8; 77], Reduce::Sum);
        if comm.rank() == 0 {
            failed.abort_handle().abort("\x1b[2J\nrank 9");
            eventually("rank 1 is frozen", || is_frozen(pids[1]));
            let _pending = comm.recv(vec![0u16; 5], 2, 31);
            let job = std::env::var("UNISONO_JOB").unwrap();
            let frozen = format!("rank 1 (process {} on ", pids[1].as_raw_pid());
            eventually("both others wait for rank 1", || {
                let text = String::from_utf8(status(&job).stdout).unwrap();
                println!("{text}");
                assert!(text.starts_with(&format!("job {job}: no answer from 1 of its ranks\n")));
                assert!(
                    text.lines().any(|it| it.contains(&frozen) && it.contains("does not answer"))
                );
                assert!(text.contains("pending: recv(5 × u16 from rank 2, tag 31)"));
                assert!(text.contains("finished: duplicate as collective 1 at tests/faults/"));
                assert!(text.contains(r"\u{1b}[2J\nrank 9") && !text.contains('\x1b'));
                let lines =
                    ["s in allreduce(77 × u8, Sum) as collective 4", "waits for ranks [1]\n"];
                lines.iter().all(|line| text.matches(line).count() == 2)
            });
            signal_when_frozen(pids[1], Signal::CONT);
        }
        assert_eq!(sum.await.unwrap(), [3; 77]);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_job_that_is_not_running_is_an_error() {
    let output = status(&format!("absent-{}", fastrand::u64(..)));
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("has no rank on this host"));
}
