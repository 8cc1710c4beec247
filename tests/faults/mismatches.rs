//! Ranks that make different calls.

use unisono::{Comm, Error, Operator, Reduce, Result};

use crate::support::*;
use common::assert_says;

/// The last rank makes the `odd` call. A rank that only sends learns of the mismatch at its next call.
async fn expect_mismatch(
    parent: &mut Comm,
    words: &[&str],
    call: impl AsyncFn(&mut Comm, bool) -> Result<()>,
) {
    let mut comm = parent.duplicate().await.unwrap();
    let last = comm.size() - 1;
    let outcome = call(&mut comm, parent.rank() == last).await;
    let error = outcome.and(comm.barrier().await).unwrap_err();
    let Error::Mismatch { ranks, calls, .. } = &error else { panic!("{words:?}: {error}") };
    assert_eq!(ranks[1], last, "{error}");
    assert!(calls.iter().all(|call| call.contains(file!())), "{error}");
    assert_says(&error, words);
}

#[test]
fn each_kind_of_mismatch_shows_both_calls() {
    job(3).run(async |mut comm| {
        let comm = &mut comm;
        expect_mismatch(comm, &["barrier", "allreduce"], async |comm, odd| match odd {
            true => comm.barrier().await,
            false => comm.allreduce(vec![1], Reduce::Sum).await.map(drop),
        })
        .await;
        expect_mismatch(comm, &["4 × f32", "4 × i32"], async |comm, odd| match odd {
            true => comm.allreduce(vec![1f32; 4], Reduce::Sum).await.map(drop),
            false => comm.allreduce(vec![1i32; 4], Reduce::Sum).await.map(drop),
        })
        .await;
        expect_mismatch(comm, &["Sum", "Max"], async |comm, odd| {
            comm.allreduce(vec![1], if odd { Reduce::Max } else { Reduce::Sum }).await.map(drop)
        })
        .await;
        expect_mismatch(comm, &["root 0", "root 2"], async |comm, odd| {
            comm.broadcast(vec![1], if odd { 2 } else { 0 }).await.map(drop)
        })
        .await;
        expect_mismatch(comm, &["allgatherv"], async |comm, odd| {
            let counts = if odd { vec![1, 3, 2] } else { vec![2, 2, 2] };
            comm.allgatherv(vec![1; 2], vec![0; 6], counts).await.map(drop)
        })
        .await;
    });
}

#[test]
fn unequal_counts_give_no_result_whichever_algorithms_they_pick() {
    job(3).run(async |mut comm| {
        let switches = (2..=18).step_by(2).map(|power| (1 << power, (1 << power) + 1));
        for (usual, other) in
            [(8, 0), (0, 8), (409_600, 409_598), (1, 1 << 20)].into_iter().chain(switches)
        {
            let words = [format!("({usual} × f32"), format!("({other} × f32")];
            expect_mismatch(&mut comm, &[&words[0], &words[1]], async |comm, odd| {
                let values = vec![1f32; if odd { other } else { usual }];
                Err(comm.allreduce(values, Reduce::Sum).await.map(drop).unwrap_err())
            })
            .await;
        }
    });
}

#[test]
fn two_roots_that_only_send_find_out_when_they_close() {
    job(2).run(async |mut comm| {
        let sent = comm.broadcast(vec![1u8; 8], comm.rank()).await.map(drop);
        let error = sent.and(comm.close().await).unwrap_err();
        assert_says(&error, &["ranks disagree", "root 0", "root 1"]);
    });
}

#[test]
fn counts_that_only_two_ranks_know_are_checked() {
    job(3).run(async |mut parent| {
        for (sent, expected) in [(3, 2), (0, 2), (2, 0), (100_000, 99_999)] {
            let mut comm = parent.duplicate().await.unwrap();
            let (mut sends, mut recvs) = (vec![1; 3], vec![1; 3]);
            match comm.rank() {
                1 => sends[2] = sent,
                2 => recvs[1] = expected,
                _ => {}
            }
            let [send, recv] = [&sends, &recvs].map(|counts| vec![0u32; counts.iter().sum()]);
            let outcome = comm.alltoallv(send, sends, recv, recvs).await.map(drop);
            assert!(comm.rank() != 2 || outcome.is_err());
            let error = outcome.and(comm.barrier().await).unwrap_err();
            assert!(matches!(error, Error::Mismatch { ranks: [1, 2], .. }), "{error}");
        }
    });
}

#[test]
fn a_bad_argument_on_one_rank_leaves_nobody_waiting() {
    job(3).run(async |mut comm| {
        pids(&mut comm).await;
        let is_odd = comm.rank() == 1;
        let outcome = comm.allgather(vec![1], vec![0; if is_odd { 2 } else { 3 }]).await;
        match (is_odd, outcome.unwrap_err()) {
            (true, Error::InvalidArgument { .. }) => {}
            (false, error @ Error::Mismatch { .. }) => {
                assert_says(&error, &["rank 1", "bad arguments"])
            }
            (_, error) => panic!("{error}"),
        }
    });
}

#[test]
fn a_panic_in_an_operator_leaves_nobody_waiting() {
    job(3).run(async |mut comm| {
        let rank = comm.rank();
        let add = Operator::new(
            "add",
            move |a: u64, b: u64| if rank == 1 { panic!("on purpose") } else { a + b },
        );
        let outcome = comm.allreduce(vec![1u64; 100_000], add).await.map(drop);
        let error = outcome.and(comm.barrier().await).unwrap_err();
        assert!(matches!(error, Error::Aborted { rank: 1, .. }), "{error}");
        assert_says(&error, &["operator panicked", "on purpose"]);
    });
}

#[test]
fn no_rank_takes_data_from_a_buffer_whose_owner_has_given_up() {
    common::jobs([2]).variants([""]).run(async |mut comm| {
        let mut buffer = comm.alloc::<u8>(4 << 20).unwrap();
        for _ in 0..200 {
            let mut team = comm.duplicate().await.unwrap();
            buffer.fill(if comm.rank() == 0 { 7 } else { 0 });
            let broadcast = team.broadcast(buffer, 0).outcome();
            if comm.rank() == 0 {
                std::thread::sleep(std::time::Duration::from_micros(fastrand::u64(..1500)));
                team.abort_handle().abort("to take the buffer back");
            }
            buffer = match broadcast.await {
                Ok(buffer) => {
                    assert!(!buffer.contains(&9) && !buffer.contains(&0));
                    buffer
                }
                Err(failure) => failure.buffers.unwrap(),
            };
            buffer.fill(9);
        }
    });
}

#[test]
fn a_rank_that_aborts_after_a_collective_spoils_it_for_no_other() {
    common::jobs([3]).variants([""]).run(async |mut comm| {
        let mut buffer = comm.alloc::<u8>(4 << 20).unwrap();
        for turn in 1..=100 {
            let mut team = comm.duplicate().await.unwrap();
            buffer.fill(if comm.rank() == 0 { turn } else { 0 });
            buffer = team.broadcast(buffer, 0).await.unwrap();
            if comm.rank() == 2 {
                team.abort_handle().abort("when the others may still be reading");
            }
            assert_eq!([buffer[0], buffer[buffer.len() - 1]], [turn; 2]);
        }
    });
}
