//! Calls that are ordered on their caller's stream.

use std::time::Duration;

use common::assert_says;
use unisono::Reduce::{BitXor, Sum};
use unisono::cuda::RawSlice;
use unisono::cuda::cudarc::driver::{CudaSlice, DevicePtr, sys};
use unisono::{Comm, Error};

use crate::kernels::Kernel;
use crate::{assert_forced_path, download, gpu, jobs, upload};

const LONG: Duration = Duration::from_millis(700);

#[test]
#[ignore = "needs a GPU"]
fn calls_lie_between_earlier_and_later_work_and_wait_for_neither() {
    jobs([2], "").run(async |mut comm| {
        let (stream, other) = (gpu(), gpu().context().new_stream().unwrap());
        let busy = Kernel::load(&stream, "busy");
        let [ones, mut seen] = [1, 0].map(|it| upload(&stream, &[it; 1000]));
        let (mut slice, first) =
            comm.allreduce(upload(&stream, &[0_u32; 1000]), Sum).enqueued().unwrap();
        first.wait().unwrap();

        busy.launch(&stream, LONG);
        let earlier = stream.record_event(None).unwrap();
        stream.memcpy_dtod(&ones, &mut slice).unwrap();
        let (_, borrowed) = comm.allreduce(&mut slice, Sum).enqueued().unwrap();
        let (_, viewed) = comm.allreduce(slice.slice_mut(1..), Sum).enqueued().unwrap();
        // The slice's borrow ends here, and the stream still protects it.
        std::mem::forget(comm.allreduce(&mut slice, Sum));
        let mut elsewhere = other.alloc_zeros(1000).unwrap();
        let (_, across) = comm.allreduce_into(&slice, &mut elsewhere, Sum).enqueued().unwrap();
        stream.memcpy_dtod(&elsewhere, &mut seen).unwrap();
        assert!(!earlier.is_complete(), "a call waited for the GPU");

        assert_eq!(download(&seen), [&[8][..], &[16; 999]].concat());
        [borrowed, viewed, across].into_iter().try_for_each(|it| it.wait()).unwrap();

        busy.launch(&stream, LONG);
        let earlier = stream.record_event(None).unwrap();
        let (ones, owned) = comm.allreduce(ones, Sum).enqueued().unwrap();
        assert!(!earlier.is_complete(), "the call waited for the GPU");
        assert_eq!(download(&ones), [2; 1000]);
        owned.await.unwrap();

        // An enqueued call keeps its place behind a call that the engine launches.
        let awaited = comm.allreduce(ones, Sum);
        let (seen, completion) = comm.allreduce(seen, BitXor).enqueued().unwrap();
        assert_eq!(download(&seen), [0; 1000]);
        assert_eq!(download(&awaited.await.unwrap()), [4; 1000]);
        completion.await.unwrap();
        assert_forced_path(&comm);
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_may_be_loaded_and_first_launched_behind_a_waiting_stream() {
    jobs([2], "CUDA_MODULE_LOADING=LAZY").run(async |mut comm| {
        let stream = gpu();
        let mut slice = comm.allreduce(upload(&stream, &[1_u32; 1000]), Sum).await.unwrap();
        // Rank 1 calls only once rank 0's calls have returned, and it is loading its kernel.
        if comm.rank() == 1 {
            comm.recv(vec![0], 0, 0).await.unwrap();
            std::thread::sleep(LONG / 2);
        }
        let completions = [(); 2].map(|()| comm.allreduce(&mut slice, Sum).enqueued().unwrap().1);
        if comm.rank() == 0 {
            comm.send(vec![0], 1, 0).await.unwrap();
        }
        Kernel::load(&stream, "busy").launch(&stream, Duration::ZERO);
        assert_eq!(download(&slice), [8; 1000]);
        completions.into_iter().try_for_each(|it| it.wait()).unwrap();
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_count_mismatch_releases_the_stream_and_writes_only_within_the_view() {
    jobs([2], "").run(async |mut comm| {
        let (stream, len) = (gpu(), [100, 50_000][comm.rank()]);
        let mut slice = comm.allreduce(upload(&stream, &[1_u32; 60_000]), Sum).await.unwrap();
        let outcome = comm.allreduce(slice.slice_mut(..len), Sum).enqueued().map(|it| it.1);
        assert!(download(&slice)[len..].iter().all(|&it| it == 2));
        let error = outcome.and_then(|completion| completion.wait()).unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn raw_slices_are_enqueued_and_captured_into_a_graph() {
    jobs([2], "").run(async |mut comm| {
        let stream = gpu().context().new_stream().unwrap();
        // SAFETY: only this stream is used from here on.
        unsafe { stream.context().disable_event_tracking() };
        let mut slice = upload(&stream, &[1_u32; 1000]);
        let (address, owned) = (slice.device_ptr(&stream).0, upload(&stream, &[1_u32]));
        // SAFETY: the slice outlives all calls and the graph, which both ranks launch alike.
        let raw = || unsafe { RawSlice::<u32>::new(address, 1000, &stream) };
        comm.allreduce(raw(), Sum).enqueued().unwrap().1.await.unwrap();

        stream
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            .unwrap();
        assert_says(comm.allreduce(&mut slice, Sum).await.unwrap_err(), &["RawSlice"]);
        let refused = comm.allreduce(owned, Sum).outcome().await.unwrap_err();
        assert_says(&refused.error, &["RawSlice"]);
        let unsent = comm.send(refused.buffers.unwrap(), 1 - comm.rank(), 0).outcome().await;
        assert_says(&unsent.as_ref().unwrap_err().error, &["cannot be captured"]);
        let captured = comm.allreduce(raw(), Sum).enqueued().and_then(|it| it.1.wait());
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags).unwrap().unwrap();
        assert_eq!(download(&slice), [2; 1000]);
        captured.unwrap();
        (0..3).try_for_each(|_| graph.launch()).unwrap();
        assert_eq!(download(&slice), [16; 1000]);
        drop(graph);
        assert_eq!(download(&comm.allreduce(slice, Sum).await.unwrap()), [32; 1000]);
        comm.close().await.unwrap();
    });
}

/// The caller goes on to something that waits for the GPU, behind a call that a peer never makes.
fn check_release(go_on: impl FnOnce(&mut Comm, &mut CudaSlice<u32>)) {
    jobs([2], "CUDA_MODULE_LOADING=LAZY").run(async |mut comm| {
        let (stream, mut team) = (gpu(), comm.duplicate().await.unwrap());
        let mut slice = team.allreduce(upload(&stream, &[1_u32; 100]), Sum).await.unwrap();
        if comm.rank() == 0 {
            let (_, completion) = team.allreduce(&mut slice, Sum).enqueued().unwrap();
            let completion = completion.deadline(2 * LONG);
            go_on(&mut team, &mut slice);
            stream.synchronize().unwrap();
            let error = completion.await.unwrap_err();
            assert!(matches!(&error, Error::Timeout { ranks, .. } if ranks[..] == [1]), "{error}");
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_deadline_releases_a_caller_that_waits_for_its_stream() {
    check_release(|_, _| {});
}

#[test]
#[ignore = "needs a GPU"]
fn a_deadline_releases_a_caller_that_loads_a_kernel() {
    check_release(|_, it| Kernel::load(it.stream(), "busy").launch(it.stream(), Duration::ZERO));
}

#[test]
#[ignore = "needs a GPU"]
fn a_deadline_releases_a_caller_whose_next_call_loads_a_kernel() {
    check_release(|team, slice| drop(team.allreduce(slice, BitXor)));
}

#[test]
#[ignore = "needs a GPU"]
fn a_deadline_releases_a_caller_that_fills_its_stream() {
    // Empty calls have no kernel of NCCL's, each of which takes milliseconds to notice an abort.
    check_release(|team, it| while team.allreduce(it.slice_mut(..0), Sum).enqueued().is_ok() {});
}
