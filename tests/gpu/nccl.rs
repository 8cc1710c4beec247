//! Calls that enter NCCL on their caller's thread, and all that must still be able to end them.
//! scripts/test-gpu runs these with other versions of NCCL too.

use std::time::Duration;

use common::{Ending, Jobs, assert_says, on_tokio};
use rustix::process::{Signal, getpid, kill_process};
use unisono::Reduce::{Max, Sum};
use unisono::cuda::RawSlice;
use unisono::cuda::cudarc::driver::{CudaGraph, CudaSlice, DevicePtr, sys};
use unisono::{Comm, Diagnosis, Error, Op, Result};

use crate::check::{Kind, sweep};
use crate::kernels::Kernel;
use crate::{NCCL, assert_ran, count_logged, download, gpu, jobs_with, upload};

const MOMENT: Duration = Duration::from_millis(300);

fn version() -> Vec<u32> {
    let report = Diagnosis::new(1).to_string();
    let mut words = report.lines().filter(|it| it.contains("NCCL")).flat_map(str::split_whitespace);
    let version = words.find(|it| it.starts_with("2.")).expect("NCCL is installed");
    version.split('.').map(|it| it.parse().unwrap()).collect()
}

/// Two ranks that NCCL connects by sockets, and if it can, two that it connects by device memory.
fn nccl_jobs(settings: &str) -> Jobs {
    let shared =
        format!("UNISONO_GPU=nccl NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_MAX_CTAS=2 {settings}");
    match version() >= vec![2, 30] {
        true => jobs_with([2], [format!("{NCCL} {settings}"), shared]),
        false => jobs_with([2], [format!("{NCCL} {settings}")]),
    }
}

/// A slice of twos, from the team's first call.
async fn connect(comm: &mut Comm) -> CudaSlice<u32> {
    let stream = gpu().context().new_stream().unwrap();
    comm.allreduce(upload(&stream, &[1; 1000]), Sum).await.unwrap()
}

fn completion<T>(op: Op<T>) -> Result<Op<()>> {
    Ok(op.enqueued()?.1)
}

/// Rank 1 dies a moment after the first call, while rank 0 is in `get_stuck`. Rank 0 then goes on.
fn check_death(get_stuck: impl Fn(&mut Comm, &mut CudaSlice<u32>) -> Result<()>) {
    let rank = on_tokio(async |mut comm| {
        let mut slice = connect(&mut comm).await;
        if comm.rank() == 1 {
            tokio::time::sleep(MOMENT).await;
            return kill_process(getpid(), Signal::KILL).unwrap();
        }
        let error = get_stuck(&mut comm, &mut slice).unwrap_err();
        assert!(matches!(error, Error::PeerLost { rank: 1, .. }), "{error}");
        // No kernel of the failed calls may come after this.
        slice.stream().clone().memcpy_htod(&[7; 1000], &mut slice).unwrap();
        let mut rest = comm.shrink().await.unwrap();
        comm.close().await.unwrap_or_default();
        assert_eq!(download(&rest.allreduce(slice, Sum).await.unwrap()), [7; 1000]);
        rest.close().await.unwrap();
    });
    nccl_jobs("").run_and_check(rank, |endings| endings[0].assert_success());
}

/// NCCL connects two ranks for sends only in their first, and waits there for the peer.
#[test]
#[ignore = "needs a GPU"]
fn a_death_releases_a_caller_that_is_connecting() {
    check_death(|comm, slice| completion(comm.alltoall_in_place(slice))?.wait());
}

#[test]
#[ignore = "needs a GPU"]
fn a_death_releases_a_caller_that_enqueues_more_than_nccl_may_hold() {
    check_death(|comm, slice| {
        let first = completion(comm.allreduce(&mut *slice, Sum))?;
        let more =
            (0..1000).try_for_each(|_| completion(comm.allreduce(&mut *slice, Sum)).map(drop));
        first.wait().and(more)
    });
}

fn capture_sum(comm: &mut Comm, slice: &CudaSlice<u32>) -> Result<CudaGraph> {
    let stream = slice.stream();
    // SAFETY: the slice outlives the graph.
    let raw = unsafe { RawSlice::<u32>::new(slice.device_ptr(stream).0, slice.len(), stream) };
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    let captured = comm.allreduce(raw, Sum).wait();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    captured.map(|_| graph)
}

#[test]
#[ignore = "needs a GPU"]
fn a_death_releases_a_graph_while_no_call_is_running() {
    check_death(|comm, slice| {
        let graph = capture_sum(comm, slice)?;
        graph.launch().unwrap();
        slice.stream().synchronize().unwrap();
        drop(graph);
        comm.replayed(slice.stream()).wait()
    });
}

#[test]
#[ignore = "needs a GPU"]
fn captured_buffers_are_not_registered_so_their_kinds_may_differ() {
    let rank = on_tokio(async |mut comm| {
        let pooled = connect(&mut comm).await;
        let stream = pooled.stream().clone();
        let mut registered = comm.alloc_registered(&stream, 1000).unwrap();
        stream.memcpy_dtod(&pooled, &mut registered).unwrap();
        let slice = [&pooled, &*registered][comm.rank()];
        let captured = capture_sum(&mut comm, slice);
        if std::env::var("NCCL_GRAPH_REGISTER").unwrap() != "0" {
            return assert_says(captured.map(drop).unwrap_err(), &["NCCL_GRAPH_REGISTER"]);
        }
        let graph = captured.unwrap();
        (0..3).try_for_each(|_| graph.launch()).unwrap();
        comm.replayed(&stream).await.unwrap();
        assert_eq!(download(slice), [16; 1000]);
        drop(graph);
        comm.close().await.unwrap();
    });
    let variants = [NCCL.into(), format!("{NCCL} NCCL_GRAPH_REGISTER=1")];
    jobs_with([2], variants).run_and_check(rank, |all| all.iter().for_each(Ending::assert_success));
}

#[test]
#[ignore = "needs a GPU"]
fn a_deadline_releases_a_caller_that_is_connecting() {
    nccl_jobs("").run(async |mut comm| {
        let mut team = comm.duplicate().await.unwrap();
        let mut slice = connect(&mut team).await;
        if comm.rank() == 0 {
            let first = completion(team.allreduce(&mut slice, Sum)).unwrap().deadline(MOMENT);
            let second = completion(team.alltoall_in_place(&mut slice)).and_then(Op::wait);
            for error in [first.await.unwrap_err(), second.unwrap_err()] {
                assert!(
                    matches!(&error, Error::Timeout { ranks, .. } if ranks[..] == [1]),
                    "{error}"
                );
            }
            slice.stream().synchronize().unwrap();
        }
        comm.barrier().await.unwrap();
    });
}

/// NCCL itself finishes calls that differ only in their operator. A long kernel holds the calls back,
/// so that they finish together, and the engine confirms several at a time.
#[test]
#[ignore = "needs a GPU"]
fn a_mismatch_among_many_calls_fails_that_call_and_those_after_it() {
    nccl_jobs("").run(async |mut comm| {
        let mut slice = connect(&mut comm).await;
        let stream = slice.stream().clone();
        Kernel::load(&stream, "busy").launch(&stream, MOMENT);
        let completions = Vec::from_iter((0..40).map(|call| {
            let operator = if (call, comm.rank()) == (25, 1) { Sum } else { Max };
            // Empty calls take the GPU no time, and so leave the engine behind.
            let len = if call % 5 == 0 { 1000 } else { 0 };
            completion(comm.allreduce(slice.slice_mut(..len), operator))
        }));
        for (call, completion) in completions.into_iter().enumerate() {
            match completion.and_then(Op::wait) {
                Ok(()) => assert!(call < 25, "call {call} succeeded"),
                Err(error) => {
                    assert!(
                        call >= 25 && matches!(error, Error::Mismatch { .. }),
                        "{call}: {error}"
                    )
                }
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_differ_in_the_collective_get_a_mismatch_though_one_is_connecting() {
    nccl_jobs("").run(async |mut comm| {
        let mut slice = connect(&mut comm).await;
        let outcome = match comm.rank() {
            0 => completion(comm.alltoall_in_place(&mut slice)),
            _ => completion(comm.allreduce(&mut slice, Sum)),
        };
        slice.stream().synchronize().unwrap();
        assert_says(outcome.and_then(Op::wait).unwrap_err(), &["ranks disagree", "alltoall"]);
    });
}

/// Some versions crash if a thread uses two nonblocking communicators, or if a call's thread exits.
#[test]
#[ignore = "needs a GPU"]
fn threads_take_turns_with_two_teams_on_their_per_thread_streams() {
    nccl_jobs("").run(async |mut comm| {
        let mut teams = [comm.duplicate().await.unwrap(), comm.duplicate().await.unwrap()];
        let stream = gpu().context().per_thread_stream();
        let (busy, mut slice) = (Kernel::load(&stream, "busy"), upload(&stream, &[1_u32; 1000]));
        for team in &mut teams {
            slice = team.allreduce(slice, Sum).await.unwrap();
        }
        for _ in 0..2 {
            let turn = || {
                stream.context().bind_to_thread().unwrap();
                busy.launch(&stream, MOMENT);
                let earlier = stream.record_event(None).unwrap();
                let completions =
                    [0, 1, 0, 1].map(|it| completion(teams[it].allreduce(&mut slice, Sum)));
                assert!(!earlier.is_complete(), "a call waited for the GPU");
                completions.into_iter().try_for_each(|it| it?.wait()).unwrap();
            };
            std::thread::scope(|scope| scope.spawn(turn).join()).unwrap();
        }
        assert_eq!(download(&slice), [1 << 10; 1000]);
        for team in teams {
            assert_ran(&team, "allreduce=nccl", 5);
            team.close().await.unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_form_is_right_enqueued_and_registered() {
    nccl_jobs("").run(async |mut comm| {
        sweep(&mut comm, &gpu(), Kind::Borrowed, 4001, Sum).await;
        if version() >= vec![2, 19] {
            sweep(&mut comm, &gpu(), Kind::Registered, 4001, Sum).await;
        }
        comm.close().await.unwrap();
    });
}

/// NCCL logs each buffer that it has to deregister itself, which it does with state that it has freed.
#[test]
#[ignore = "needs a GPU"]
fn memory_is_deregistered_before_the_abort() {
    let rank = on_tokio(async |mut comm| {
        let slice = comm.alloc_registered::<u32>(&gpu(), 1 << 20).unwrap();
        let _kept = comm.allreduce(slice, Sum).await.unwrap();
        comm.close().await.unwrap();
    });
    nccl_jobs("NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,REG,DESTROY").run_and_check(
        rank,
        |endings| {
            endings.iter().for_each(Ending::assert_success);
            assert_eq!(count_logged(endings, &["Cleanup buffer"]), 0);
        },
    );
}
