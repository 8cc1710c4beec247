//! Tagged messages.

use common::case::assert_same;
use common::random::{bytes, length, number};
use common::{ALL_LAYOUTS, assert_says, jobs, ring};
use futures::future::{try_join, try_join_all};
use unisono::{Comm, Error, Reduce};

use crate::check::shared;

pub async fn pass_round_every_size(comm: &mut Comm) {
    let (rank, (next, previous)) = (comm.rank(), ring(comm));
    let powers =
        (7..23).flat_map(|power| [-1, 0, 1].map(|it| (1_usize << power).strict_add_signed(it)));
    for len in (0..70).chain(powers) {
        let (mine, mut blank) = (bytes((rank, len), len), vec![0; len]);
        let received = match number((rank, len)) % 3 {
            0 => comm.sendrecv(mine, next, blank, previous, 7).await.unwrap().1,
            1 => comm.sendrecv(&mine, next, &mut blank, previous, 7).await.unwrap().1.to_vec(),
            _ => {
                let sent = comm.send(shared(comm, &mine), next, 7);
                let received = comm.recv(shared(comm, &blank), previous, 7);
                try_join(sent, received).await.unwrap().1.to_vec()
            }
        };
        assert_same(&received, &bytes((previous, len), len), len);
    }
}

/// A team of one sends to itself.
#[test]
fn messages_of_every_size_go_round_a_ring() {
    jobs([1, 2, 5])
        .variants(ALL_LAYOUTS)
        .run(async |mut comm| pass_round_every_size(&mut comm).await);
}

/// Messages that pass within the call, and those that wait in the engine, share one order.
#[test]
fn a_conversation_keeps_its_order_whichever_way_each_message_goes() {
    const LENGTHS: [usize; 10] =
        [0, 40, 41, 5000, 16_384, 16_385, 70_000, 1 << 18, 300_000, 900_000];
    let in_place = "UNISONO_ALGORITHMS=broadcast=shared_memory(in_place=0)";
    jobs([2]).variants([ALL_LAYOUTS[0], ALL_LAYOUTS[1], in_place]).run(async |mut comm| {
        let (rank, (peer, _)) = (comm.rank(), ring(&comm));
        for turn in 0..200 {
            let choose = |what: (&str, usize), count: usize| number((turn, what)) % count;
            let message =
                |from, index| bytes((turn, from, index), LENGTHS[choose(("length", index), 10)]);
            let burst = |from| choose(("burst", from), 4);
            let sends = Vec::from_iter((0..burst(rank)).map(|index| {
                let buffer = shared(&comm, &message(rank, index));
                comm.send(buffer, peer, 0)
            }));
            let mut receives = Vec::new();
            for index in 0..burst(peer) {
                receives.push((index, comm.recv(vec![0; message(peer, index).len()], peer, 0)));
                if choose(("await", index), 2) == 0 || index + 1 == burst(peer) {
                    for (index, received) in receives.drain(..) {
                        assert_same(&received.await.unwrap(), &message(peer, index), (turn, index));
                    }
                }
            }
            try_join_all(sends).await.unwrap();
        }
    });
}

#[test]
fn tags_match_in_any_order_and_each_keeps_its_own() {
    const TAGS: [u64; 4] = [0, 1, 1 << 32, u64::MAX];
    jobs([1, 3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (rank, (next, previous)) = (comm.rank(), ring(&comm));
        let message = |seed: (usize, u64, i32)| bytes(seed, length(seed, 1, 300_000));
        let turns = (0..12).flat_map(|turn| TAGS.map(|tag| (tag, turn)));
        let sends = Vec::from_iter(
            turns.map(|(tag, turn)| comm.send(message((rank, tag, turn)), next, tag)),
        );
        for (tag, turn) in TAGS.into_iter().rev().flat_map(|tag| (0..12).map(move |it| (tag, it))) {
            let expected = message((previous, tag, turn));
            let received = comm.recv(vec![0; expected.len()], previous, tag).await.unwrap();
            assert_same(&received, &expected, (tag, turn));
        }
        try_join_all(sends).await.unwrap();
    });
}

#[test]
fn thousands_of_messages_may_be_pending_among_collectives() {
    jobs([2, 3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (rank, size, (next, previous)) = (comm.rank(), comm.size(), ring(&comm));
        let message = |rank: usize, tag: u64| vec![tag << 8 | rank as u64; length(tag, 1, 4000)];
        // Even tags are received before they are sent, and odd ones after.
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for parity in [0, 1] {
            for tag in 0..3000 {
                if tag % 2 == parity {
                    receives.push((tag, comm.recv(message(0xff, tag), previous, tag)));
                } else {
                    sends.push(comm.send(message(rank, tag), next, tag));
                }
                if tag % 500 == 499 {
                    assert_eq!(comm.allreduce(vec![1; 99], Reduce::Sum).await.unwrap(), [size; 99]);
                }
            }
        }
        for (tag, received) in receives {
            assert_same(&received.await.unwrap(), &message(previous, tag), tag);
        }
        try_join_all(sends).await.unwrap();
        comm.close().await.unwrap();
    });
}

#[test]
fn teams_keep_their_messages_apart() {
    jobs([2]).run(async |mut comm| {
        let (mut copy, (peer, _)) = (comm.duplicate().await.unwrap(), ring(&comm));
        let sends = [comm.send(vec![1; 99], peer, 0), copy.send(vec![2; 99], peer, 0)];
        assert_eq!(copy.recv(vec![0; 99], peer, 0).await.unwrap(), [2; 99]);
        assert_eq!(comm.recv(vec![0; 99], peer, 0).await.unwrap(), [1; 99]);
        try_join_all(sends).await.unwrap();
    });
}

#[test]
fn a_message_of_another_type_or_length_is_a_mismatch() {
    jobs([2]).run(async |mut parent| {
        for (sent, expected) in [(4, 3), (3, 4), (0, 1), (100_000, 99_999), (4, 4), (9000, 9000)] {
            let mut comm = parent.duplicate().await.unwrap();
            let error = if comm.rank() == 0 {
                // A short send ends before it is matched.
                let sent = comm.send(vec![1_u32; sent], 1, 5).await.map(drop);
                sent.and(comm.barrier().await).unwrap_err()
            } else if sent == expected {
                comm.recv(vec![0_f32; expected], 0, 5).await.unwrap_err()
            } else {
                let failure = comm.recv(vec![7_u32; expected], 0, 5).outcome().await.unwrap_err();
                assert_eq!(failure.buffers, Some(vec![7; expected]));
                failure.error
            };
            assert!(matches!(error, Error::Mismatch { ranks: [0, 1], .. }), "{error}");
            let calls = match sent == expected {
                true => [format!("send({} bytes of u32", 4 * sent), format!("recv({sent} × f32")],
                false => [format!("send({sent} × u32"), format!("recv({expected} × u32")],
            };
            assert_says(&error, &[&calls[0], &calls[1], "tag 5"]);
        }
    });
}
