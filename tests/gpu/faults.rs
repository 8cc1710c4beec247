//! Bad arguments, missing libraries, disagreement and death.

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use common::{Ending, Jobs, block_on, on_tokio};
use rustix::process::{Signal, getpid, kill_process};
use unisono::Reduce::{BitOr, Sum};
use unisono::cuda::cudarc::driver::{CudaSlice, CudaStream};
use unisono::{Comm, Error, Op, Operator};

use crate::{BY_KERNEL, NATIVE, NCCL, assert_forced_path};
use crate::{allocated, download, eventually, gpu, jobs, jobs_with, upload};

#[track_caller]
fn assert_says<T>(outcome: unisono::Result<T>, words: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("it succeeded") };
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    error
}

#[test]
#[ignore = "needs a GPU"]
fn what_a_gpu_cannot_do_is_refused_and_the_team_goes_on() {
    jobs_with([1], [""]).run(async |mut comm| {
        let stream = gpu();
        let slice = |len| upload(&stream, &vec![7_u32; len]);
        let own = Operator::new("saturating", u32::saturating_add);
        assert_says(comm.allreduce(slice(4), own).await, &["saturating", "cannot run on a GPU"]);
        assert_says(comm.allgather(vec![0; 4], slice(4)).await, &["one buffer is on a GPU"]);
        assert_says(comm.allgather(slice(4), &mut [0; 4]).await, &["one buffer is on a GPU"]);
        assert_says(comm.allgather(slice(4), slice(5)).await, &["recv has 5 elements"]);
        assert_says(comm.send(slice(4), 0, 0).await, &["to itself"]);
        assert_says(comm.recv(&mut slice(4), 0, 0).await, &["no borrowed buffer"]);
        let window = comm.window(Some(comm.alloc(4).unwrap()), 0).await.unwrap();
        assert_says(comm.fanout_get(window, 0, slice(4)).await, &["no buffer on a GPU"]);
        assert_says(comm.alloc_device::<u64>(&stream, 1 << 50), &["out of memory"]);
        let failure = comm.broadcast(slice(4), 9).outcome().await.unwrap_err();
        let returned = comm.allreduce(failure.buffers.unwrap(), Sum).await.unwrap();
        assert_eq!(download(&returned), [7; 4]);
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_disagree_get_a_mismatch_and_their_buffers_untouched() {
    jobs([2], "").run(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank());
        let slice = |len| upload(&stream, &vec![7_u32; len]);

        let mut team = comm.duplicate().await.unwrap();
        team.allreduce(slice(8), Sum).await.unwrap();
        let failure = team.allreduce(slice(8 * rank), Sum).outcome().await.unwrap_err();
        assert!(matches!(failure.error, Error::Mismatch { .. }), "{failure}");
        assert_eq!(download(&failure.buffers.unwrap()), vec![7; 8 * rank]);

        let mut team = comm.duplicate().await.unwrap();
        let outcome = match rank {
            0 => team.allreduce(slice(8), Sum).await.map(drop),
            _ => team.allreduce(vec![7_u32; 8], Sum).await.map(drop),
        };
        assert_says(outcome, &["ranks disagree", "on a GPU"]);

        let mut team = comm.duplicate().await.unwrap();
        let outcome = team.gatherv(slice(2 + rank), slice(4), [2, 2], 0).await;
        assert_says(outcome, &["ranks disagree", "expecting 8 bytes", "sending 12 bytes"]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_share_a_gpu_are_told_the_remedy() {
    jobs_with([2], ["UNISONO_GPU=nccl"]).run(async |mut comm| {
        let outcome = comm.allreduce(upload(&gpu(), &[1]), Sum).await;
        assert_says(outcome, &["ranks 0 and 1 share a GPU", "NCCL_HOSTID"]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn one_rank_without_nccl_fails_all() {
    let rank = || {
        let mut config = unisono::Config::from_env().unwrap();
        if std::env::var("RANK").unwrap() == "1" {
            config.nccl_library = Some("/nowhere/libnccl.so.2".into());
        }
        block_on(async {
            let mut comm = Comm::connect(config).await.unwrap();
            let outcome = comm.allreduce(upload(&gpu(), &[1]), Sum).await;
            assert_says(outcome, &["NCCL is not available", "rank 1", "UNISONO_NCCL_LIBRARY"]);
        });
    };
    jobs_with([2], [NCCL])
        .run_and_check(rank, |endings| endings.iter().for_each(Ending::assert_success));
}

#[test]
#[ignore = "needs a GPU"]
fn only_the_fold_kernel_needs_nvrtc() {
    let without = |path| format!("{path} UNISONO_NVRTC_LIBRARY=/nowhere/libnvrtc.so");
    jobs_with([2], [NCCL, BY_KERNEL].map(without)).run(async |mut comm| {
        let sum = comm.reduce(upload(&gpu(), &[1]), Sum, 0).await.unwrap();
        assert_says(comm.allreduce(sum, BitOr).await, &["NVRTC is not available"]);
    });
}

/// When to interrupt a [`long_allreduce`].
const MIDWAY: Duration = Duration::from_millis(200);

/// Both paths, each through sockets.
fn slow_jobs() -> Jobs {
    jobs_with([2], [NCCL, &format!("{NATIVE} UNISONO_TRANSPORT=ucx UCX_TLS=tcp")])
}

/// An allreduce that takes over a second in [`slow_jobs`].
async fn long_allreduce(comm: &mut Comm, stream: &Arc<CudaStream>) -> Op<CudaSlice<u32>> {
    let slice = stream.alloc_zeros(1 << 30).unwrap();
    comm.allreduce(upload(stream, &vec![1; 1 << 20]), Sum).await.unwrap();
    comm.allreduce(slice, Sum)
}

#[test]
#[ignore = "needs a GPU"]
fn a_peer_that_dies_midway_is_lost_and_the_survivor_shrinks() {
    let rank = on_tokio(async |mut comm| {
        let stream = gpu();
        let op = long_allreduce(&mut comm, &stream).await;
        if comm.rank() == 1 {
            tokio::time::sleep(MIDWAY).await;
            return kill_process(getpid(), Signal::KILL).unwrap();
        }
        let failure = op.outcome().await.unwrap_err();
        assert!(matches!(failure.error, Error::PeerLost { rank: 1, .. }), "{failure}");
        drop(failure.buffers.expect("the GPU has let go of the slice"));
        // This returns only if NCCL's kernel has been aborted.
        stream.context().synchronize().unwrap();
        let mut rest = comm.shrink().await.unwrap();
        let sum = rest.allreduce(upload(&stream, &[5; 64]), Sum).await.unwrap();
        assert_eq!(download(&sum), [5; 64]);
        assert_forced_path(&rest);
        drop((comm, sum));
        eventually(|| allocated(&stream) == 0);
    });
    slow_jobs().run_and_check(rank, |endings| {
        assert!(endings[0].status.success());
        assert_eq!(endings[1].status.signal(), Some(Signal::KILL.as_raw()));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_deadline_ends_a_call_midway_and_another_team_takes_over() {
    let rank = on_tokio(async |mut comm| {
        let (stream, mut team) = (gpu(), comm.duplicate().await.unwrap());
        let op = long_allreduce(&mut team, &stream).await;
        let failure = op.deadline(MIDWAY).outcome().await.unwrap_err();
        assert!(matches!(failure.error, Error::Timeout { .. }), "{failure}");
        team.close().await.unwrap_err();
        let sum = comm.allreduce(upload(&stream, &[1; 64]), Sum).await.unwrap();
        assert_eq!(download(&sum), [2; 64]);
        comm.close().await.unwrap();
    });
    slow_jobs()
        .run_and_check(rank, |endings| assert!(endings.iter().all(|it| it.status.success())));
}

#[test]
#[ignore = "needs a GPU"]
fn survivors_go_on_together_after_a_death_with_calls_enqueued() {
    let rank = on_tokio(async |mut comm| {
        let stream = gpu();
        let mut slice = comm.allreduce(upload(&stream, &[1_u32; 999]), Sum).await.unwrap();
        comm.barrier().await.unwrap();
        if comm.rank() == 1 {
            tokio::time::sleep(MIDWAY).await;
            return kill_process(getpid(), Signal::KILL).unwrap();
        }
        let completions = [(); 3].map(|()| comm.allreduce(&mut slice, Sum).enqueued().unwrap().1);
        // Only the progress thread is left to release the stream.
        stream.synchronize().unwrap();
        for completion in completions {
            assert!(matches!(completion.await, Err(Error::PeerLost { rank: 1, .. })));
        }
        assert!(comm.allreduce(&mut slice, Sum).enqueued().and_then(|it| it.1.wait()).is_err());
        let mut rest = comm.shrink().await.unwrap();
        let sum = rest.allreduce(upload(&stream, &[5; 64]), Sum).await.unwrap();
        assert_eq!(download(&sum), [10; 64]);
        assert_forced_path(&rest);
        rest.close().await.unwrap();
    });
    jobs([3], "")
        .run_and_check(rank, |endings| [0, 2].iter().for_each(|&it| endings[it].assert_success()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_peer_that_dies_while_its_memory_is_written_leaves_the_others_their_gpu() {
    let rank = on_tokio(async |mut comm| {
        let stream = gpu();
        let mut slice = comm.alloc_device::<u32>(&stream, 64 << 20).unwrap();
        slice = comm.allreduce(slice, Sum).await.unwrap();
        if comm.rank() == 1 {
            std::thread::spawn(|| {
                std::thread::sleep(MIDWAY);
                kill_process(getpid(), Signal::KILL)
            });
        }
        let failure = loop {
            match comm.allreduce(slice, Sum).outcome().await {
                Ok(back) => slice = back,
                Err(failure) => break failure,
            }
        };
        assert!(matches!(failure.error, Error::PeerLost { rank: 1, .. }), "{failure}");
        let mut rest = comm.shrink().await.unwrap();
        rest.allreduce(failure.buffers.unwrap(), Sum).await.unwrap();
        rest.close().await.unwrap();
    });
    let check = |endings: &[Ending]| [0, 2].iter().for_each(|&it| endings[it].assert_success());
    jobs_with([3], [NATIVE]).run_and_check(rank, check);
}
