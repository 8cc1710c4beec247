//! The NCCL communicators of teams that are made from others. NCCL's log tells how each was made.

use std::time::Duration;

use common::{Ending, Jobs, on_tokio};
use rustix::process::{Signal, getpid, kill_process};
use unisono::Reduce::Sum;
use unisono::{Comm, Error};

use crate::{NCCL, assert_forced_path, assert_ran, count_logged, download, gpu, jobs_with, upload};

fn logged_jobs(size: usize) -> Jobs {
    jobs_with([size], [format!("{NCCL} NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT")])
}

/// How many communicators the ranks have made. Each is split from a parent that is made for it.
fn made(endings: &[Ending]) -> usize {
    let [parents, children] = ["ncclCommInitRankConfig comm", "ncclCommSplit comm"]
        .map(|call| count_logged(endings, &[call, "Init COMPLETE"]));
    assert_eq!(parents, children);
    children
}

/// Each rank's `value`, gathered through NCCL. It must be the team's only `allgather` on the GPU.
async fn gathered(comm: &mut Comm, value: usize) -> Vec<usize> {
    let (send, recv) = (upload(&gpu(), &[value]), upload(&gpu(), &vec![0; comm.size()]));
    let (_, all) = comm.allgather(send, recv).await.unwrap();
    assert_forced_path(comm);
    assert_ran(comm, "allgather=nccl", 1);
    download(&all)
}

#[test]
#[ignore = "needs a GPU"]
fn new_teams_get_communicators_when_they_use_a_gpu_and_outlive_their_parent() {
    let rank = on_tokio(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank());
        let mut slice = comm.allreduce(upload(&stream, &[1_u32; 99]), Sum).await.unwrap();
        // An enqueued call keeps its place behind a split, though one rank is late for both.
        std::thread::sleep(Duration::from_millis(100 * rank as u64));
        let halves = comm.split(rank as u32 % 2, 9 - rank as u32);
        let (_, completion) = comm.allreduce(&mut slice, Sum).enqueued().unwrap();
        assert_eq!(download(&slice), [9; 99]);
        let (mut half, ()) = (halves.await.unwrap(), completion.await.unwrap());
        let pair = comm.subteam(&[1, 0]).await.unwrap();
        // This team never uses a GPU.
        comm.duplicate().await.unwrap().close().await.unwrap();
        comm.close().await.unwrap();
        assert_eq!(gathered(&mut half, rank).await, [&[2, 0][..], &[1]][rank % 2]);
        if let Some(mut pair) = pair {
            assert_eq!(gathered(&mut pair, rank).await, [1, 0]);
            pair.close().await.unwrap();
        }
        half.close().await.unwrap();
    });
    logged_jobs(3).run_and_check(rank, |endings| {
        endings.iter().for_each(Ending::assert_success);
        assert_eq!(made(endings), 3 + 3 + 2);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn survivors_get_a_communicator_after_a_deadline_and_after_a_death() {
    let rank = on_tokio(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank());
        let mut slice = comm.allreduce(upload(&stream, &[1_u32; 99]), Sum).await.unwrap();
        // The others' kernels are waiting for rank 1 when the deadline passes.
        if rank != 1 {
            let (_, completion) = comm.allreduce(&mut slice, Sum).enqueued().unwrap();
            let failed = completion.deadline(Duration::from_millis(200)).await;
            assert!(matches!(failed, Err(Error::Timeout { .. })), "{failed:?}");
        } else {
            assert!(comm.recv(vec![0], 0, 0).await.is_err());
        }
        comm = comm.shrink().await.unwrap();
        assert_eq!(gathered(&mut comm, rank).await, [0, 1, 2]);
        if comm.barrier().await.is_ok() && rank == 1 {
            return kill_process(getpid(), Signal::KILL).unwrap();
        }
        assert!(matches!(comm.barrier().await, Err(Error::PeerLost { rank: 1, .. })));
        comm = comm.shrink().await.unwrap();
        assert_eq!(gathered(&mut comm, rank).await, [0, 2]);
        comm.close().await.unwrap();
    });
    logged_jobs(3).run_and_check(rank, |endings| {
        [0, 2].iter().for_each(|&it| endings[it].assert_success());
        assert_eq!(made(&endings[..1]), 3);
    });
}
