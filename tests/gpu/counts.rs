//! An alltoall whose counts lie on the GPU.

use common::assert_says;
use common::case::assert_same;
use common::random::number;
use unisono::Error;

use crate::{
    NATIVE, NCCL, PROCESSES, capture, download, gpu, jobs_with, noise, on_each_rank, raw, upload,
};

#[test]
#[ignore = "needs a GPU"]
fn kernels_of_counts_on_the_device_called_and_replayed() {
    const ROW: usize = 7;
    const ROOM: usize = 4 * 3000 * ROW;
    on_each_rank(&["THREADS=4", PROCESSES], |mut comm, stream| {
        let (rank, size) = (comm.rank(), comm.size());
        let [mut send, mut recv] = [(); 2].map(|()| upload(&stream, &vec![0_u16; ROOM + rank]));
        let [mut sent, mut received] = [(); 2].map(|()| upload(&stream, &vec![0_u32; size]));
        comm.alltoallv_on_device(&send, &sent, &mut recv, &mut received, ROW).wait().unwrap();
        let (buffers, counts) = ([&send, &recv].map(raw), [&sent, &received].map(raw));
        let graph = capture(&stream, || {
            let call =
                comm.alltoallv_on_device(buffers[0](), counts[0](), buffers[1](), counts[1](), ROW);
            call.wait().unwrap();
        });
        for round in 0..20 {
            let count = |from: usize, to: usize| {
                number((round, from, to)) % [1, 3, 3000][number((to, round, from)) % 3]
            };
            let values = |from| noise::<u16>(round * size + from, ROOM);
            stream.memcpy_htod(&values(rank), &mut send).unwrap();
            stream
                .memcpy_htod(&Vec::from_iter((0..size).map(|to| count(rank, to) as u32)), &mut sent)
                .unwrap();
            stream.memset_zeros(&mut recv).unwrap();
            comm.barrier().wait().unwrap();
            if round % 2 == 0 {
                comm.alltoallv_on_device(&send, &sent, &mut recv, &mut received, ROW)
                    .wait()
                    .unwrap();
            } else {
                graph.launch().unwrap();
                comm.replayed(&stream).wait().unwrap();
            }
            let block = |from| {
                let start: usize = (0..rank).map(|to| count(from, to)).sum();
                values(from)[start * ROW..][..count(from, rank) * ROW].to_vec()
            };
            let mut expected = Vec::from_iter((0..size).flat_map(block));
            expected.resize(recv.len(), 0);
            assert_same(&download(&recv), &expected, round);
            assert!(download(&received).into_iter().eq((0..size).map(|it| count(it, rank) as u32)));
        }
    });
}

/// Rank 1's buffers are far shorter than what the other two exchange, in several rounds.
#[test]
#[ignore = "needs a GPU"]
fn ranks_with_little_room_follow_the_rounds_of_the_others() {
    on_each_rank(&[PROCESSES, "THREADS=3 CUDA_DEVICE_MAX_CONNECTIONS=2"], |mut comm, stream| {
        let (rank, long) = (comm.rank(), 5 << 20);
        let counts = [[0, 1, long], [1, 0, 1], [long, 1, 0]][rank];
        let len = counts.iter().sum::<u32>() as usize;
        let (send, sent) = (upload(&stream, &vec![rank; len]), upload(&stream, &counts));
        let (recv, mut received) = (upload(&stream, &vec![9; len]), upload(&stream, &[0_u32; 3]));
        let (_, recv) =
            comm.alltoallv_on_device(send, &sent, recv, &mut received, 1).wait().unwrap();
        let expected = [0, 1, 2].map(|from| vec![from; counts[from] as usize]).concat();
        assert_same(&download(&recv), &expected, "recv");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_of_counts_that_do_not_fit_touch_nothing_beyond_the_buffers() {
    on_each_rank(&["THREADS=3", PROCESSES], |mut comm, stream| {
        let is_short = comm.rank() == 1;
        let (send, mut recv) = (upload(&stream, &[1_u8; 30]), upload(&stream, &[0_u8; 30]));
        let (sent, mut received) = (upload(&stream, &[5_u32; 3]), upload(&stream, &[0_u32; 3]));
        for (lens, words) in [([29, 30], "send holds 14"), ([30, 8], "recv holds 4")] {
            let mut team = comm.duplicate().wait().unwrap();
            let [send_len, recv_len] = if is_short { lens } else { [30; 2] };
            let (from, into) = (send.slice(..send_len), recv.slice_mut(..recv_len));
            let outcome =
                team.alltoallv_on_device(from, &sent, into, &mut received, 2).wait().map(drop);
            let error = outcome.and_then(|()| team.barrier().wait()).unwrap_err();
            assert!(matches!(error, Error::Aborted { rank: 1, .. }), "{error}");
            assert_says(error, &["15 rows", words]);
            assert!(!is_short || download(&recv) == [0; 30]);
            comm.barrier().wait().unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn counts_on_the_device_work_beside_nccl_and_are_refused_where_they_cannot() {
    let apart = format!("{NATIVE} UNISONO_HOST={{rank}} UCX_TLS=tcp");
    jobs_with([2], [NCCL, &apart]).run(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank() as u32);
        let [send, mut recv, sent, mut received] =
            [rank, 9, 1, 9].map(|it| upload(&stream, &[it; 2]));
        let refused =
            |outcome: unisono::Result<()>, words| assert_says(outcome.unwrap_err(), &[words]);
        let on_host = comm.alltoallv_on_device(&send, vec![1, 1], &mut recv, &mut received, 1);
        refused(on_host.await.map(drop), "borrowed buffers on a GPU");
        let too_few = comm.alltoallv_on_device(&send, sent.slice(1..), &mut recv, &mut received, 1);
        refused(too_few.await.map(drop), "one for each of 2 ranks");
        let no_rows = comm.alltoallv_on_device(&send, &sent, &mut recv, &mut received, 0);
        refused(no_rows.await.map(drop), "a row has 0 bytes");
        let mixed = comm.alltoallv_on_device(&send, &sent, vec![0, 0], &mut received, 1);
        refused(mixed.await.map(drop), "one buffer is on a GPU");

        comm.allreduce(&mut recv, unisono::Reduce::Sum).await.unwrap();
        let outcome =
            comm.alltoallv_on_device(&send, &sent, &mut recv, &mut received, 1).await.map(drop);
        if std::env::var("UNISONO_HOST").is_ok() {
            return refused(outcome, "one host");
        }
        outcome.unwrap();
        comm.allreduce(&mut recv, unisono::Reduce::Sum).await.unwrap();
        assert_eq!([download(&recv), download(&received)], [[0, 2], [1, 1]]);
    });
}
