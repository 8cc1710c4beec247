//! Dropped receives, and receives from any rank or of shorter messages.

use std::time::Duration;

use common::case::assert_same;
use common::random::{bytes, length, number};
use common::{ALL_LAYOUTS, assert_says, jobs, ring};
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::time::{sleep, timeout};
use unisono::{Comm, Error, Op};

use crate::check::shared;

#[test]
fn receives_under_timeout_lose_no_message() {
    jobs([2]).variants(["UNISONO_DEADLINE=2s", "UNISONO_DEADLINE=2s UNISONO_HOST={rank}"]).run(
        async |mut comm| {
            if comm.rank() == 0 {
                for index in 0..10 {
                    sleep(Duration::from_millis(250)).await;
                    comm.send_value(&index, 1, 3).await.unwrap();
                }
            } else {
                let mut received = Vec::new();
                while received.len() < 10 {
                    let next = timeout(Duration::from_millis(100), comm.recv_value::<i32>(0, 3));
                    received.extend(next.await.ok().map(Result::unwrap));
                }
                assert!(received.into_iter().eq(0..10));
            }
            // The abandoned receives are older than the deadline by now.
            comm.barrier().await.unwrap();
        },
    );
}

/// Drops `op` unpolled, after a poll, or after it may have finished unseen, or else awaits it.
async fn maybe_drop<T>(mut op: Op<T>, seed: usize) -> Option<T> {
    let pause = || std::thread::sleep(Duration::from_micros(length(seed, 1, 3000) as u64));
    match seed % 5 {
        0 => None,
        1 => (&mut op).now_or_never().map(Result::unwrap),
        2 => {
            pause();
            None
        }
        3 => (&mut op).now_or_never().map(Result::unwrap).or_else(|| {
            pause();
            None
        }),
        _ => Some(op.await.unwrap()),
    }
}

async fn try_to_receive(comm: &mut Comm, from: usize, len: usize, seed: usize) -> Option<Vec<u8>> {
    let mut room = vec![0; len + 9];
    match number((seed, "form")) % 7 {
        0 => maybe_drop(comm.recv(vec![0; len], from, 1), seed).await,
        1 => maybe_drop(comm.recv(&mut room[..len], from, 1), seed).await.map(|it| it.to_vec()),
        2 => {
            let buffer = shared(comm, &room[..len]);
            maybe_drop(comm.recv(buffer, from, 1), seed).await.map(|it| it.to_vec())
        }
        3 => maybe_drop(comm.recv_bytes(from, 1), seed).await.map(Vec::from),
        4 => maybe_drop(comm.recv_up_to(&mut room, from, 1), seed)
            .await
            .map(|it| it.buffer[..it.len].to_vec()),
        5 => maybe_drop(comm.recv_any(room, 1), seed).await.map(|it| it.buffer[..it.len].to_vec()),
        _ => {
            let both = comm.sendrecv(vec![0; 20_000], comm.rank(), vec![0; len], from, 1);
            // The send half must not be taken for a message of the stream under test.
            let own = comm.recv(vec![0_u8; 20_000], comm.rank(), 1);
            let received = maybe_drop(both, seed).await.map(|it| it.1);
            own.await.unwrap();
            received
        }
    }
}

#[test]
fn receives_that_are_dropped_at_random_points_lose_nothing_and_keep_the_order() {
    jobs([2, 3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (rank, (next, previous)) = (comm.rank(), ring(&comm));
        let message = |from: usize, index: usize| bytes((from, index), length(index, 1, 6 << 20));
        let mut attempts = (0..).map(|attempt| number((rank, attempt)));
        for first in (0..120).step_by(6) {
            let sends = Vec::from_iter((first..first + 6).map(|index| {
                let buffer = shared(&comm, &message(rank, index));
                comm.send(buffer, next, 1)
            }));
            for index in first..first + 6 {
                let expected = message(previous, index);
                let received = loop {
                    let seed = attempts.next().unwrap();
                    match try_to_receive(&mut comm, previous, expected.len(), seed).await {
                        Some(received) => break received,
                        None => continue,
                    }
                };
                assert_same(&received, &expected, index);
            }
            try_join_all(sends).await.unwrap();
        }
        comm.close().await.unwrap();
    });
}

#[test]
fn several_dropped_receives_return_their_messages_in_order() {
    jobs([1, 2]).run(async |mut comm| {
        let (peer, _) = ring(&comm);
        for value in 0..5 {
            comm.send(vec![value], peer, 0).await.unwrap();
        }
        comm.send(vec![0], peer, 1).await.unwrap();
        comm.recv(vec![0], peer, 1).await.unwrap();
        drop(Vec::from_iter((0..5).map(|_| comm.recv(vec![-1], peer, 0))));
        for value in 0..5 {
            assert_eq!(comm.recv(vec![-1], peer, 0).await.unwrap(), [value]);
        }
    });
}

#[test]
fn a_receive_from_any_rank_tells_the_source_and_starves_none() {
    jobs([4]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let rank = comm.rank();
        for index in 0..50 {
            comm.send(vec![index; rank + 1], 0, 2).await.unwrap();
        }
        comm.send_value("sent", 0, 3).await.unwrap();
        if rank == 0 {
            let mut senders = Vec::new();
            for _ in 0..4 {
                senders.push(comm.recv_value_any::<String>(3).await.unwrap().0);
            }
            senders.sort();
            assert_eq!(senders, [0, 1, 2, 3]);
            let mut counts = [0; 4];
            for _ in 0..200 {
                let message = comm.recv_any(vec![-1; 5], 2).await.unwrap();
                let (from, len) = (message.from, message.len);
                assert_eq!(
                    message.buffer,
                    [vec![counts[from]; from + 1], vec![-1; 5 - len]].concat()
                );
                counts[from] += 1;
                assert!(counts.iter().all(|count| counts[from] - count <= 1), "{counts:?}");
            }
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_receive_from_any_rank_outlasts_the_first_to_leave_and_fails_with_the_last() {
    jobs([3]).variants(ALL_LAYOUTS).run(async |mut comm| match comm.rank() {
        0 => {
            assert_eq!(comm.recv_bytes_any(0).await.unwrap(), (2, "late".into()));
            let error = comm.recv_bytes_any(0).await.unwrap_err();
            assert!(matches!(error, Error::PeerLost { .. }), "{error}");
        }
        1 => comm.close().await.unwrap(),
        _ => {
            sleep(Duration::from_millis(300)).await;
            comm.send_bytes("late", 0, 0).await.unwrap();
            comm.close().await.unwrap();
        }
    });
}

#[test]
fn a_message_that_does_not_fit_is_a_mismatch() {
    jobs([2]).run(async |mut comm| match comm.rank() {
        0 => {
            comm.send(vec![1_u16; 9], 1, 0).await.unwrap();
            assert!(comm.barrier().await.is_err());
        }
        _ => {
            let error = comm.recv_up_to(vec![0_u16; 8], 0, 0).await.unwrap_err();
            assert_says(&error, &["send(9 × u16", "recv(up to 8 × u16 from rank 0"]);
        }
    });
}
