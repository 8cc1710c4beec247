//! Flow control: how far a sender gets without receives, and what still passes once it waits.

use std::time::Duration;

use common::case::assert_same;
use common::random::{bytes, length, number};
use common::{jobs, ring};
use futures::FutureExt;
use futures::future::try_join_all;
use unisono::{Comm, Op, Reduce};

const ALLOWANCE: usize = 2 << 20;
/// Shared memory, UCX's shared memory, UCX over TCP, and our TCP.
const TRANSPORTS: [&str; 4] = [
    common::BOTH_TRANSPORTS[0],
    common::BOTH_TRANSPORTS[1],
    "UNISONO_TRANSPORT=ucx UCX_TLS=tcp",
    "UNISONO_TRANSPORT=tcp",
];

fn cost(len: usize) -> usize {
    len.next_multiple_of(128) + 128
}

/// Sends messages to rank 1 until one does not end. Returns how many did, and that one.
async fn flood(comm: &mut Comm, tag: u64, len: usize) -> (usize, Op<Vec<u8>>) {
    for index in 0.. {
        assert!(index * cost(len) < 2 * ALLOWANCE, "the sender never has to wait");
        let mut send = comm.send(bytes(index, len), 1, tag);
        // A send within the allowance must end however long that takes.
        if (index + 1) * cost(len) <= ALLOWANCE {
            send.await.unwrap();
            continue;
        }
        match tokio::time::timeout(Duration::from_millis(500), &mut send).await {
            Ok(sent) => _ = sent.unwrap(),
            Err(_) => return (index, send),
        }
    }
    unreachable!("the range has no end")
}

#[test]
fn sends_end_without_receives_up_to_the_allowance_and_then_wait() {
    jobs([2]).variants(TRANSPORTS).run(async |mut comm| {
        for len in [8, 8 << 10, 200_000] {
            let mut waiting = None;
            if comm.rank() == 0 {
                waiting = Some(flood(&mut comm, 0, len).await);
            }
            // The receiver reads the flood while it waits on another tag, and keeps all of it.
            let other = (comm.rank() == 1 && len > 8).then(|| comm.recv(vec![0], 0, 1));
            let ended = waiting.as_ref().map(|it| it.0);
            let ended = comm.broadcast_value(ended.as_ref(), 0).await.unwrap();
            drop(other);
            match waiting {
                Some((_, send)) => _ = send.await.unwrap(),
                None => {
                    for index in 0..=ended {
                        let received = comm.recv(vec![0; len], 0, 0).await.unwrap();
                        assert_same(&received, &bytes(index, len), (len, index));
                    }
                }
            }
            comm.barrier().await.unwrap();
        }
        comm.close().await.unwrap();
    });
}

#[test]
fn full_tags_hold_up_no_other_message_and_no_collective() {
    jobs([2]).variants(TRANSPORTS).run(async |mut comm| {
        let mut stuck = Vec::new();
        if comm.rank() == 0 {
            stuck.push(flood(&mut comm, 0, 10_000).await.1);
            // Another tag still has room without a receive.
            comm.send(vec![5], 1, 100).await.unwrap();
            // These use up the whole reserve.
            let sends = (0..40).flat_map(|tag| (0..40).map(move |_| tag));
            stuck.extend(sends.map(|tag| comm.send(vec![0; 10_000], 1, tag)));
        }
        assert_eq!(comm.allreduce(vec![1; 50_000], Reduce::Sum).await.unwrap(), [2; 50_000]);
        for (round, len) in [1, 10_000, 500_000, 3 << 20].repeat(2).into_iter().enumerate() {
            // The receive comes first in some rounds, and the send in the others.
            let is_first = comm.rank() == round / 4;
            let start = |comm: &mut Comm| match comm.rank() {
                0 => comm.send(bytes(round, len), 1, 200),
                _ => comm.recv(vec![0; len], 0, 200),
            };
            let early = is_first.then(|| start(&mut comm));
            comm.barrier().await.unwrap();
            let message = early.unwrap_or_else(|| start(&mut comm)).await.unwrap();
            assert_same(&message, &bytes(round, len), round);
        }
        match stuck.first_mut() {
            Some(send) => assert!(send.now_or_never().is_none()),
            None => assert_eq!(comm.recv(vec![0], 0, 100).await.unwrap(), [5]),
        }
        comm.barrier().await.unwrap();
        // Both ranks can close although the sends are never received.
        let late = comm.recv(vec![0], 1 - comm.rank(), 300);
        comm.close().await.unwrap();
        assert!(late.await.is_err());
    });
}

#[test]
fn a_sender_that_leaves_first_still_delivers_what_it_sent() {
    jobs([2]).variants(TRANSPORTS).run(async |mut comm| {
        for index in 0..5000_u32 {
            match comm.rank() {
                0 => _ = comm.send(vec![index], 1, 0).await.unwrap(),
                _ => {
                    if index == 0 {
                        std::thread::sleep(Duration::from_millis(300));
                    }
                    assert_eq!(comm.recv(vec![0_u32], 0, 0).await.unwrap(), [index]);
                }
            }
        }
    });
}

#[test]
fn any_mix_of_tags_beyond_the_allowance_arrives_in_the_order_of_each() {
    jobs([1, 2]).variants(TRANSPORTS).run(async |mut comm| {
        let (peer, _) = ring(&comm);
        for seed in 0..3 {
            let tag = |index: usize| (number((seed, index)) % 60) as u64;
            let message = |index: usize| bytes(index, length((seed, index), 1, 400_000));
            let sends = Vec::from_iter((0..1500).map(|it| comm.send(message(it), peer, tag(it))));
            let mut order = Vec::from_iter(0..1500);
            order.sort_by_key(|&index| number((seed, "order", tag(index))));
            for batch in order.chunks(1 + 50 * seed) {
                let receives =
                    Vec::from_iter(batch.iter().map(|&it| comm.recv_bytes(peer, tag(it))));
                for (&index, received) in batch.iter().zip(try_join_all(receives).await.unwrap()) {
                    assert_same(&received, &message(index), (seed, index));
                }
            }
            try_join_all(sends).await.unwrap();
        }
        comm.close().await.unwrap();
    });
}

#[test]
fn a_hundred_thousand_posted_receives_give_few_warnings_and_are_served_in_reverse_order() {
    const RECEIVES: u64 = 100_000;
    let body = common::on_tokio(async |mut comm| {
        let tags = 0..if comm.rank() == 0 { RECEIVES } else { 0 };
        let receives = Vec::from_iter(tags.map(|tag| comm.recv(vec![0_u64], 1, tag)));
        comm.barrier().await.unwrap();
        if comm.rank() == 1 {
            tokio::time::sleep(Duration::from_secs(5)).await;
            for tag in (0..RECEIVES).rev() {
                comm.send(vec![tag], 0, tag).await.unwrap();
            }
        }
        for (tag, receive) in (0..).zip(receives) {
            assert_eq!(receive.await.unwrap(), [tag]);
        }
        comm.close().await.unwrap();
    });
    let variants = common::BOTH_TRANSPORTS.map(|it| format!("{it} UNISONO_TIMEOUT=4s"));
    jobs([2]).variants(variants).run_and_check(body, |endings| {
        endings.iter().for_each(common::Ending::assert_success);
        // The oldest receive stands for all, and is reported whenever its wait has doubled.
        let warnings = endings[0].output.matches("has waited").count();
        assert!((1..=5).contains(&warnings), "{warnings} warnings");
    });
}
