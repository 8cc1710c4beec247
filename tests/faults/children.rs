//! Ranks that start other processes.

use std::process::Command;

use futures::StreamExt;
use futures::executor::block_on;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, WaitOptions, waitpid};
use unisono::Reduce;

use crate::support::*;
use common::assert_says;

/// Runs `child` in a copy of this process, which exits with 0 unless that panics.
fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the C library's allocator works in a child, and the child ends without returning.
    unsafe {
        Pid::from_raw(libc::fork()).unwrap_or_else(|| {
            libc::alarm(300);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
            libc::_exit(outcome.is_err().into())
        })
    }
}

#[test]
fn children_are_started_during_operations_and_inherit_nothing() {
    job(3).run(async |mut comm| {
        for _ in 0..10 {
            let pending = comm.allreduce(vec![1u32; 200_000], Reduce::Sum);
            let listing = Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap();
            let listing = String::from_utf8(listing.stdout).unwrap();
            assert!(listing.contains("pipe:") && !listing.contains("memfd:"), "{listing}");
            assert_eq!(pending.await.unwrap(), [3; 200_000]);
        }
    });
}

#[test]
fn a_forked_child_gets_errors_and_leaves_its_parent_alone() {
    job(3).run(async |mut comm| {
        let mut buffer = comm.alloc::<u32>(100_000).unwrap();
        buffer.fill(1);
        let (next, previous) = common::ring(&comm);
        let pending = [0, 1].map(|tag| comm.recv(vec![0u8], previous, tag));
        let mut held = Some((comm, buffer, pending));
        let child = fork(|| {
            let (mut comm, mut buffer, [awaited, dropped]) = held.take().unwrap();
            buffer.iter_mut().for_each(|value| *value += 8);
            assert_eq!(*buffer, [9; 100_000]);
            assert_says(awaited.wait().unwrap_err(), &["fork", "exec"]);
            assert_says(comm.allreduce(vec![1], Reduce::Sum).wait().unwrap_err(), &["fork"]);
            assert_says(comm.alloc::<u8>(1).unwrap_err(), &["fork"]);
            assert_says(comm.shrink().wait().unwrap_err(), &["fork"]);
            comm.abort_handle().abort("by a child");
            drop((dropped, buffer, comm));
        });
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));

        let (mut comm, buffer, pending) = held.unwrap();
        assert_eq!(*comm.allreduce(buffer, Reduce::Sum).await.unwrap(), [3; 100_000]);
        for (tag, message) in (0..).zip(pending) {
            comm.send(vec![5u8], next, tag).await.unwrap();
            assert_eq!(message.await.unwrap(), [5]);
        }
    });
}

#[test]
fn a_forked_child_cannot_use_or_cancel_its_parents_channels_and_calls() {
    job(2).run(async |mut comm| {
        let (job, (peer, _)) = (comm.job(), common::ring(&comm));
        let (notes, echo) = (job.channel::<u8>("notes"), job.rpc::<u8, u8>("echo"));
        let mut held = Some((notes.recv(), echo.call(peer, &3)));
        let child = fork(|| {
            let (note, call) = held.take().unwrap();
            assert_says(note.wait().unwrap_err(), &["fork"]);
            assert_says(notes.send(peer, &1).wait().unwrap_err(), &["fork"]);
            assert_says(block_on(echo.call(peer, &1)).unwrap_err(), &["fork"]);
            block_on(echo.serve(async |_, number| number));
            assert_eq!(block_on(job.membership().next()), None);
            drop(call);
        });
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));

        let (note, call) = held.unwrap();
        tokio::spawn(echo.serve(async |_, number| number));
        notes.send(peer, &2).await.unwrap();
        assert_eq!((note.await, call.await), (Ok((peer, 2)), Ok(3)));
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    job_with(3, "UNISONO_TIMEOUT=1h").run_losing(&[1], async |mut comm| {
        let pids = pids(&mut comm).await;
        if comm.rank() == 1 {
            let survivor =
                rustix::process::pidfd_open(pids[0], rustix::process::PidfdFlags::empty());
            let survivor = survivor.unwrap();
            fork(|| {
                let mut ending = [PollFd::new(&survivor, PollFlags::IN)];
                poll(&mut ending, None).unwrap();
            });
            die();
        }
        let error = work_until_failure(&mut comm).await;
        assert_peer_lost(&error, 1);
    });
}
