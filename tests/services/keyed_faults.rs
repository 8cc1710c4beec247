//! Keyed teams whose ranks are late, disagree, give up or are lost.

use std::time::Duration;

use common::{assert_says, jobs, on_tokio};
use futures::future::join_all;
use rustix::process::{Signal, getpid, kill_process};
use unisono::{Comm, Error, Operator, Reduce};

const SOON: Duration = Duration::from_millis(100);

#[track_caller]
fn assert_late(error: Error, late: &[usize]) {
    assert!(matches!(&error, Error::Timeout { ranks, .. } if ranks == late), "{error}");
}

/// Uses `key` once more, and checks that no rank's data is that of an earlier use.
async fn assert_fresh(comm: &mut Comm, key: u64) {
    let sum = comm.keyed().team(key).allreduce(vec![1000], Reduce::Sum).await.unwrap();
    assert_eq!(sum, [1000 * comm.size()]);
    comm.barrier().await.unwrap();
}

#[test]
fn a_key_that_a_rank_never_opens_times_out_and_can_be_used_again() {
    jobs([3]).run(async |mut comm| {
        // The absent rank is the coordinator of one of these keys.
        for key in 0..3 {
            let call = (comm.rank() != 2)
                .then(|| comm.keyed().team(key).allreduce(vec![1usize], Reduce::Sum));
            comm.barrier().await.unwrap();
            if let Some(call) = call {
                let call = if comm.rank() == 0 { call.deadline(5 * SOON) } else { call };
                assert_late(call.await.unwrap_err(), &[2]);
            }
            comm.barrier().await.unwrap();
            assert_fresh(&mut comm, key).await;
        }
    });
}

#[test]
fn a_call_without_a_deadline_has_the_teams() {
    jobs([2]).variants(["UNISONO_DEADLINE=1s"]).run(async |mut comm| {
        let error = comm.keyed().team(comm.rank() as u64).barrier().await.unwrap_err();
        assert_says(&error, &["UNISONO_DEADLINE", "key"]);
        assert_late(error, &[1 - comm.rank()]);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_late_rank_does_not_pair_with_the_next_use() {
    jobs([2]).run(async |mut comm| {
        for (key, earlier_calls) in [(0, 0), (1, 0), (0, 1), (1, 1)] {
            let mut team = comm.keyed().team(key);
            for _ in 0..earlier_calls {
                team.barrier().await.unwrap();
            }
            comm.barrier().await.unwrap();
            if comm.rank() == 0 {
                let call = team.allreduce(vec![1usize], Reduce::Sum).deadline(SOON);
                assert_late(call.await.unwrap_err(), &[1]);
                drop(team);
                let retry = comm.keyed().team(key).allreduce(vec![10usize], Reduce::Sum);
                comm.barrier().await.unwrap();
                assert_eq!(retry.await.unwrap(), [20]);
            } else {
                comm.barrier().await.unwrap();
                assert_late(team.allreduce(vec![1usize], Reduce::Sum).await.unwrap_err(), &[1]);
                drop(team);
                let retry = comm.keyed().team(key).allreduce(vec![10usize], Reduce::Sum);
                assert_eq!(retry.await.unwrap(), [20]);
            }
        }
    });
}

#[test]
fn uses_with_different_numbers_of_calls_stay_apart() {
    jobs([2, 3]).run(async |mut comm| {
        let cases = (0..3).flat_map(|key| [(key, 0, false), (key, 2, false), (key, 1, true)]);
        for (key, shared_calls, drops_late) in cases {
            let mut team = comm.keyed().team(key);
            for _ in 0..shared_calls {
                team.allreduce(vec![1usize], Reduce::Sum).await.unwrap();
            }
            let extra = (comm.rank() != 0).then(|| team.allreduce(vec![1usize], Reduce::Sum));
            if drops_late {
                tokio::time::sleep(SOON).await;
            }
            drop(team);
            if key == 0 {
                assert_fresh(&mut comm, key).await;
            }
            if let Some(extra) = extra {
                assert_says(extra.await.unwrap_err(), &["rank 0", "dropped"]);
            }
            assert_fresh(&mut comm, key).await;
        }
        comm.barrier().await.unwrap();
    });
}

/// Rank 1 comes at about rank 0's deadline. Whatever happens, a sum has one use's data only.
#[test]
fn calls_that_race_their_deadlines_never_mix_uses() {
    jobs([2]).run(async |mut comm| {
        let mut teams = Vec::from_iter((0..200u64).map(|key| (key, comm.keyed().team(key))));
        comm.barrier().await.unwrap();
        let rank = comm.rank() as u64;
        let calls = teams.iter_mut().map(async |(key, team)| {
            tokio::time::sleep(Duration::from_millis(rank * (*key * 37 % 150))).await;
            let sum = team.allreduce(vec![*key], Reduce::Sum).deadline(SOON / 3).await;
            sum.inspect(|sum| assert_eq!(*sum, [2 * *key])).is_ok()
        });
        let outcomes = join_all(calls).await;
        let all = comm.allgather_value(&outcomes).await.unwrap();
        assert_eq!(all[0], all[1], "a call succeeds on all ranks or on none");
        drop(teams);
        for key in 0..200 {
            assert_fresh(&mut comm, key).await;
        }
    });
}

#[test]
fn a_mismatch_an_abort_or_a_panic_fails_one_key_only() {
    jobs([2, 3]).run(async |mut comm| {
        let (keyed, rank, size) = (comm.keyed(), comm.rank(), comm.size());
        let mut bystander = keyed.team(99);
        bystander.barrier().await.unwrap();

        let mut team = keyed.team(0);
        let error = team.allreduce(vec![1u8; 1 + rank.min(1)], Reduce::Sum).await.unwrap_err();
        assert!(matches!(error, Error::Mismatch { ranks: [0, 1], .. }), "{error}");
        assert_says(&error, &["1 × u8", "2 × u8", "keyed_faults.rs"]);
        assert_eq!(team.barrier().await.unwrap_err(), error);
        drop(team);

        for (key, earlier_calls) in [(1, 0), (2, 1)] {
            let mut team = keyed.team(key);
            for _ in 0..earlier_calls {
                team.barrier().await.unwrap();
            }
            if rank == 0 {
                team.abort_handle().abort("the client has gone");
            }
            assert_says(team.barrier().await.unwrap_err(), &["rank 0", "the client has gone"]);
        }

        let mut team = keyed.team(3);
        let faulty = Operator::new("faulty", move |a: u8, _| if rank == 1 { panic!() } else { a });
        let (sum, next) = (team.allreduce(vec![1; 300_000], faulty), team.barrier());
        assert!(sum.await.is_err() || rank != 1);
        assert!(matches!(next.await, Err(Error::Aborted { rank: 1, .. })));
        drop(team);

        let (mut team, sent, expected) = (keyed.team(4), vec![1 + rank; size], vec![1; size]);
        drop(team.alltoallv(vec![0u8; 9], &sent[..], vec![0; 9], &expected[..]));
        assert!(matches!(team.barrier().await, Err(Error::Mismatch { .. })));
        drop(team);

        assert_eq!(bystander.allreduce(vec![1], Reduce::Sum).await.unwrap(), [size]);
        for key in 0..5 {
            assert_fresh(&mut comm, key).await;
        }
    });
}

/// Pools and tables grow in steps whenever a burst is larger than any before it, which depends on
/// timing. A leak differs from that in that every batch adds to the heap.
#[test]
fn abandoned_keys_leave_nothing_behind() {
    let allocated = || {
        // SAFETY: `mallinfo2` has no preconditions.
        let heap = unsafe { libc::mallinfo2() };
        heap.uordblks + heap.hblkhd
    };
    jobs([2]).run(async |mut comm| {
        let (keyed, rank, mut sizes) = (comm.keyed(), comm.rank() as u64, Vec::new());
        for batch in 0..16 {
            // Each rank opens keys of its own, half of which the other coordinates.
            let calls = (0..1000).map(|index| {
                let mut team = keyed.team(rank << 32 | (batch * 1000 + index));
                team.allreduce(vec![0u8; 1000], Reduce::Sum).deadline(SOON / 2)
            });
            assert!(
                join_all(calls).await.iter().all(|it| matches!(it, Err(Error::Timeout { .. })))
            );
            comm.barrier().await.unwrap();
            sizes.push(allocated());
        }
        // The smallest allocation takes 32 bytes, so one for each key would add twice this much.
        let flat_batches = sizes.windows(2).filter(|pair| pair[1] < pair[0] + 16_000).count();
        assert!(flat_batches >= 3, "{sizes:?}");
    });
}

#[test]
fn a_failed_parent_fails_all_keys() {
    jobs([2]).run(async |mut comm| {
        let (keyed, rank) = (comm.keyed(), comm.rank() as u64);
        let waiting = [0, 1].map(|key| keyed.team(rank * 2 + key).barrier());
        // The abort may overtake the end of this barrier on the other rank.
        let _ = comm.barrier().await;
        if rank == 0 {
            comm.abort_handle().abort("enough");
        }
        for error in join_all(waiting).await {
            assert_says(error.unwrap_err(), &["enough"]);
        }
        assert_says(keyed.team(9).barrier().await.unwrap_err(), &["enough"]);
        let comm = comm.shrink().await.unwrap();
        comm.keyed().team(9).barrier().await.unwrap();
        comm.close().await.unwrap();
    });
}

#[test]
fn a_rank_that_leaves_dies_or_freezes_fails_all_keys() {
    let body = on_tokio(async |mut comm| {
        let pids = comm.allgather_value(&getpid().as_raw_pid()).await.unwrap();
        comm.barrier().await.unwrap();
        let fate = std::env::var("FATE").unwrap();
        if comm.rank() == 1 {
            let signal = if fate == "freezes" { Signal::STOP } else { Signal::KILL };
            return match &*fate {
                "leaves" => comm.close().await.unwrap(),
                _ => kill_process(getpid(), signal).unwrap(),
            };
        }
        for error in join_all([0, 1].map(|key| comm.keyed().team(key).barrier())).await {
            assert!(matches!(error, Err(Error::PeerLost { rank: 1, .. })), "{error:?}");
        }
        if fate == "freezes" {
            kill_process(rustix::process::Pid::from_raw(pids[1]).unwrap(), Signal::KILL).unwrap();
        }
    });
    let fates = ["FATE=leaves", "FATE=dies", "FATE=freezes UNISONO_TIMEOUT=1s"];
    jobs([2]).variants(fates).run_and_check(body, |endings| endings[0].assert_success());
}
