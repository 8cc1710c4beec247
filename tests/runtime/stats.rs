//! `Comm::stats`.

use std::time::Duration;

use common::{ALL_LAYOUTS, jobs};
use unisono::Reduce;

#[test]
fn calls_and_bytes_are_counted_on_the_fast_path_and_the_slow() {
    jobs([2]).run(async |mut comm| {
        for len in [1, 10, 100, 1 << 20] {
            comm.allreduce(vec![0f32; len], Reduce::Sum).await.unwrap();
        }
        comm.allgather(vec![0u8; 3], vec![0; 6]).await.unwrap();
        comm.allgather(vec![0u8; 3], vec![0; 5]).await.unwrap_err();
        let other = 1 - comm.rank();
        comm.sendrecv(vec![0u64; 2], other, vec![0; 2], other, 0).await.unwrap();

        let stats = comm.stats();
        let calls: Vec<_> =
            stats.calls.iter().map(|(&name, it)| (name, it.count, it.bytes)).collect();
        let vectors = 4 * (111 + (1 << 20));
        assert_eq!(calls, [("allgather", 1, 6), ("allreduce", 4, vectors), ("sendrecv", 1, 16)]);
        let is_network = std::env::var("UNISONO_TRANSPORT").unwrap() != "auto";
        assert_eq!(stats.network_bytes, if is_network { vectors + 3 + 16 } else { 0 });
        assert!(stats.to_string().contains("allreduce"), "{stats}");
        assert!(comm.duplicate().await.unwrap().stats().calls.is_empty());
    });
}

/// The others are all in the call before the straggler starts to sleep, so load cannot change who is last.
#[test]
fn the_straggler_is_the_rank_that_all_wait_for_and_that_waits_least() {
    const NAP: Duration = Duration::from_millis(600);
    jobs([4]).variants(ALL_LAYOUTS).run(async |mut world| {
        let mut comm = world.duplicate().await.unwrap();
        comm.barrier().await.unwrap();
        let before = comm.stats().waited;
        let early = (comm.rank() != 1).then(|| comm.allreduce(vec![1u32; 8], Reduce::Sum));
        world.barrier().await.unwrap();
        match early {
            Some(early) => early.await.unwrap(),
            None => {
                tokio::time::sleep(NAP).await;
                comm.allreduce(vec![1u32; 8], Reduce::Sum).await.unwrap()
            }
        };
        let stats = comm.stats();
        let waits = stats.waited.iter().zip(before).map(|(&now, before)| now - before);
        let longest = waits.max().unwrap().as_secs_f64();
        let (_, all) = comm.allgather(vec![longest], vec![0.0; 4]).await.unwrap();
        assert_eq!((0..4).min_by(|&a, &b| all[a].total_cmp(&all[b])), Some(1), "{all:?}");
        if comm.rank() == 0 {
            assert_eq!(stats.straggler(), Some(1), "{stats}");
        }
    });
}

/// Long blocks are awaited one rank at a time, here rank 1's first.
#[test]
fn a_rank_is_timed_also_while_an_earlier_one_is_awaited() {
    let mut comms = unisono::Comm::local(3).unwrap();
    let gather = |comm: &mut unisono::Comm| comm.allgather(vec![0u8; 1000], vec![0; 3000]);
    Vec::from_iter(comms.iter_mut().map(gather))
        .into_iter()
        .for_each(|it| drop(it.wait().unwrap()));
    let before = comms[0].stats().waited;
    let late = comms.iter_mut().zip([300, 100, 0]).map(|(comm, nap)| {
        let pending = gather(comm);
        std::thread::sleep(Duration::from_millis(nap));
        pending
    });
    Vec::from_iter(late).into_iter().for_each(|it| drop(it.wait().unwrap()));
    let waited = comms[0].stats().waited;
    assert!(waited[2] - before[2] >= waited[1] - before[1], "{waited:?}");
}

#[test]
fn data_of_unknown_length_is_counted_on_both_sides() {
    jobs([2]).run(async |mut comm| {
        let (other, text) = (1 - comm.rank(), "x".repeat(1000));
        let sent = [comm.send_bytes(text.clone(), other, 0), comm.send_value(&text, other, 1)];
        comm.recv_bytes(other, 0).await.unwrap();
        comm.recv_value::<String>(other, 1).await.unwrap();
        futures::future::try_join_all(sent).await.unwrap();
        comm.broadcast_bytes(if other == 1 { text.clone() } else { "".into() }, 0).await.unwrap();
        comm.allgather_bytes(text.clone()).await.unwrap();
        comm.broadcast_value(Some(&text), 0).await.unwrap();
        comm.allgather_value(&text).await.unwrap();

        let stats = comm.stats();
        let bytes = |name| stats.calls[name].bytes;
        assert_eq!([bytes("broadcast_bytes"), bytes("allgather_bytes")], [1000, 2000]);
        let value = bytes("broadcast_value");
        assert!((1000..1050).contains(&value), "{stats}");
        assert_eq!(bytes("allgather_value"), 2 * value);
        assert_eq!([bytes("send"), bytes("recv")], [1000 + value; 2]);
    });
}
