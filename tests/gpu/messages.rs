//! `send` and `recv` on device memory.

use std::time::Duration;

use common::{assert_says, ring};
use unisono::Error;

use crate::{NATIVE, NATIVE_BETWEEN_HOSTS, download, gpu, jobs_with, upload};

#[test]
#[ignore = "needs a GPU"]
fn messages_pair_up_by_tag_within_and_between_hosts() {
    jobs_with([3], [NATIVE_BETWEEN_HOSTS]).run(async |mut comm| {
        let (stream, rank, (next, previous)) = (gpu(), comm.rank(), ring(&comm));
        let lengths = [0, 1, 1000, 1 << 20];
        let data = |rank: usize, len: usize| Vec::from_iter(rank..rank + len);
        let blank = |len| upload(&stream, &vec![0_usize; len]);
        let sends =
            lengths.map(|len| comm.send(upload(&stream, &data(rank, len)), next, len as u64));
        for len in lengths.into_iter().rev() {
            let received = comm.recv(blank(len), previous, len as u64).await.unwrap();
            assert!(download(&received) == data(previous, len));
        }
        futures::future::try_join_all(sends).await.unwrap();
        let both = comm.sendrecv(upload(&stream, &data(rank, 9)), previous, blank(9), next, 0);
        assert_eq!(download(&both.await.unwrap().1), data(next, 9));
        // Nobody receives these, and leaving must not wait for that.
        drop(comm.send(blank(99), next, 7));
        let closed = comm.close().await;
        assert!(matches!(closed, Ok(()) | Err(Error::PeerLost { .. })), "{closed:?}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_dropped_receive_leaves_its_message_for_the_next() {
    jobs_with([2], [NATIVE]).run(async |mut comm| {
        let (stream, data) = (gpu(), Vec::from_iter(0..1_u32 << 20));
        let blank = || upload(&stream, &vec![0_u32; data.len()]);
        // Receives are dropped before their data has arrived, about then, and long afterwards.
        for (tag, pause) in [0, 1, 300].into_iter().enumerate() {
            let tag = tag as u64;
            if comm.rank() == 0 {
                let sending = comm.send(upload(&stream, &data), 1, tag);
                comm.barrier().await.unwrap();
                sending.await.unwrap();
                continue;
            }
            comm.barrier().await.unwrap();
            for _ in 0..3 {
                let dropped = comm.recv(blank(), 0, tag);
                tokio::time::sleep(Duration::from_millis(pause)).await;
                drop(dropped);
            }
            assert!(download(&comm.recv(blank(), 0, tag).await.unwrap()) == data, "{pause} ms");
        }
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_message_of_another_length_or_place_is_a_mismatch() {
    jobs_with([2], [NATIVE]).run(async |mut comm| {
        let stream = gpu();
        for is_on_host in [false, true] {
            let mut team = comm.duplicate().await.unwrap();
            let outcome = match team.rank() {
                0 => team.send(upload(&stream, &[1_u32; 99]), 1, 0).await.map(drop),
                _ if is_on_host => team.recv(vec![0_u32; 99], 0, 0).await.map(drop),
                _ => team.recv(upload(&stream, &[0_u32; 98]), 0, 0).await.map(drop),
            };
            let error = outcome.unwrap_err();
            assert!(matches!(error, Error::Mismatch { .. }), "{error}");
            assert_says(&error, &["send(99 × u32 to rank 1, on a GPU"]);
        }
    });
}
