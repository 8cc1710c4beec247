//! Ranks that die or leave.

use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use unisono::{Comm, Error, Reduce};

use crate::support::*;
use common::process::{descriptors, entries, eventually, shared_mappings};
use common::{self, assert_says, on_tokio};

#[test]
fn every_survivor_names_a_rank_that_is_killed_mid_operation() {
    common::jobs([7]).variants(common::ALL_LAYOUTS).run_losing(&[4], async |mut comm| {
        pids(&mut comm).await;
        if comm.rank() == 4 {
            die_after(Duration::from_millis(fastrand::u64(..50)));
        }
        let error = work_until_failure(&mut comm).await;
        assert_peer_lost(&error, 4);
        assert_eq!(comm.barrier().await, Err(error.clone()));
        assert_eq!(comm.close().await, Err(error));
    });
}

#[test]
fn all_pending_calls_fail_and_so_do_other_teams() {
    job(4).run_losing(&[0], async |mut comm| {
        let mut twin = comm.duplicate().await.unwrap();
        let pids = pids(&mut comm).await;
        if comm.rank() == 0 {
            freeze();
        }
        let sums: Vec<_> = (0..3).map(|_| comm.allreduce(vec![1; 1 << 18], Reduce::Sum)).collect();
        let message = comm.recv(vec![0u8; 8], common::ring(&comm).0, 7);
        if comm.rank() == 1 {
            signal_when_frozen(pids[0], Signal::KILL);
        }
        for sum in sums {
            assert_peer_lost(&sum.await.unwrap_err(), 0);
        }
        assert_peer_lost(&message.await.unwrap_err(), 0);
        assert_peer_lost(&twin.barrier().await.unwrap_err(), 0);
    });
}

/// Rank 1 ends by calling `end`, while the others work.
fn others_are_told(status: i32, words: &[&str], end: fn(Comm)) {
    let body = on_tokio(async |mut comm| {
        pids(&mut comm).await;
        if comm.rank() == 1 {
            return end(comm);
        }
        let error = work_until_failure(&mut comm).await;
        assert_peer_lost(&error, 1);
        assert_says(&error, words);
    });
    job(3).run_and_check(body, |endings| {
        let statuses: Vec<_> = endings.iter().map(|ending| ending.status.code()).collect();
        assert_eq!(statuses, [0, status, 0].map(Some));
    });
}

#[test]
fn a_rank_that_panics_is_named() {
    others_are_told(101, &["it panicked"], |_comm| panic!("on purpose"));
}

#[test]
fn a_rank_that_exits_without_closing_is_named() {
    others_are_told(0, &["without closing"], |_comm| std::process::exit(0));
}

#[test]
fn a_rank_that_leaves_too_early_is_named() {
    others_are_told(0, &["without making this call"], drop);
}

#[test]
fn a_rank_that_finishes_and_leaves_fails_nobody() {
    job(4).run(async |mut comm| {
        let pids = pids(&mut comm).await;
        if comm.rank() == 0 {
            comm.broadcast(vec![7u8; 64], 0).await.unwrap();
            return;
        }
        assert_eq!(comm.broadcast(vec![0u8; 64], 0).await.unwrap(), [7; 64]);
        let status = format!("/proc/{}/fd/1", pids[0].as_raw_pid());
        eventually("rank 0 has ended", || !std::fs::exists(&status).unwrap_or(false));
        let (next, previous) = (comm.rank() % 3 + 1, (comm.rank() + 1) % 3 + 1);
        let passed = comm.sendrecv(vec![comm.rank()], next, vec![0], previous, 0).await;
        assert_eq!(passed.unwrap().1, [previous]);
        comm.close().await.unwrap();
    });
}

#[test]
fn a_failed_comm_goes_with_all_it_holds_though_one_peer_is_dead_and_one_frozen() {
    let body = || {
        // UCX keeps a thread and a few descriptors of its own once it has been loaded.
        let mut ucx = unisono::Config::default();
        ucx.transport = unisono::TransportChoice::Ucx;
        drop(Comm::local_with([ucx]).unwrap());
        common::block_on(async {
            let held =
                || [entries("/proc/self/task").len(), descriptors().len(), shared_mappings()];
            let before = held();
            let mut comm = Comm::from_env().await.unwrap();
            let pids = pids(&mut comm).await;
            let rank = comm.rank();
            match rank {
                2 => freeze(),
                3 => {
                    eventually("rank 2 is frozen", || is_frozen(pids[2]));
                    die();
                }
                _ => {}
            }
            let unread = comm.send(vec![1u8; 8 << 20], 2, 0);
            assert_peer_lost(&add_up(&mut comm, 1 << 20).await.unwrap_err(), 3);
            assert_peer_lost(&unread.await.unwrap_err(), 3);
            match rank {
                0 => drop(comm),
                _ => assert_peer_lost(&comm.close().await.unwrap_err(), 3),
            }
            let is_given_back = || held().iter().zip(before).all(|(&now, before)| now <= before);
            eventually("all is given back", is_given_back);
            if rank == 0 {
                signal_when_frozen(pids[2], Signal::KILL);
            }
        });
    };
    // Nothing may wait for the frozen rank to count as silent.
    job_with(4, "UNISONO_TIMEOUT=1h").run_and_check(body, |endings| assert_lost(endings, &[2, 3]));
}

#[test]
fn abort_works_from_any_thread_and_more_than_once() {
    job(3).run(async |mut comm| {
        pids(&mut comm).await;
        let handle = comm.abort_handle();
        let waiting = comm.recv(vec![0u8], common::ring(&comm).0, 0);
        if comm.rank() == 2 {
            let handle = handle.clone();
            std::thread::spawn(move || ["first", "second"].map(|reason| handle.abort(reason)));
        }
        let error = waiting.await.unwrap_err();
        assert!(
            matches!(&error, Error::Aborted { rank: 2, reason, .. } if reason == "first"),
            "{error}"
        );
        drop(comm);
        handle.abort("too late");
    });
}

/// The death has to catch a partly written send, so the test makes several attempts.
#[test]
fn a_death_during_long_tcp_sends_harms_no_survivor() {
    let variants = (0..8).map(|turn| format!("UNISONO_HOST={{rank}} TURN={turn}"));
    common::jobs([3]).variants(variants).run_and_check(
        common::on_tokio(async |mut comm| {
            let mut buffers = (vec![0_u8; 24 << 20], vec![0_u8; 24 << 20]);
            buffers = comm.alltoall(buffers.0, buffers.1).await.unwrap();
            comm.barrier().await.unwrap();
            if comm.rank() == 1 {
                die_after(Duration::from_millis(fastrand::u64(..30)));
            }
            loop {
                match comm.alltoall(buffers.0, buffers.1).await {
                    Ok(returned) => buffers = returned,
                    Err(error) => return assert_peer_lost(&error, 1),
                }
            }
        }),
        |endings| assert_lost(endings, &[1]),
    );
}

/// Rank 1 gets the request for UCX's handshake, which a first long message begins, but no more.
#[test]
fn a_death_in_the_middle_of_a_handshake_harms_no_survivor() {
    common::jobs([2]).variants(["UNISONO_HOST={rank}"]).run_losing(&[0], async |mut comm| {
        if comm.rank() == 0 {
            comm.send(vec![0u8], 1, 0).await.unwrap();
            let other = pid_of(1);
            eventually("rank 1 is frozen", || is_frozen(other));
            let _unread = comm.send(vec![0u8; 8 << 20], 1, 0);
            let script = format!(
                "until grep -q 'State:.T' /proc/$PPID/status; do sleep 0.01; done
                kill -CONT {other}; sleep 0.5; kill -KILL $PPID"
            );
            let mut killer = Command::new("sh").args(["-c", &script]).spawn().unwrap();
            freeze();
            unreachable!("the shell has not killed it: {:?}", killer.wait());
        }
        publish_pid(&comm);
        comm.recv(vec![0u8], 0, 0).await.unwrap();
        freeze();
        assert_peer_lost(&comm.recv(vec![0u8; 8 << 20], 0, 0).await.unwrap_err(), 0);
    });
}
