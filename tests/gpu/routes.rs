//! The routes that data takes between two GPUs without NCCL.

use std::time::Duration;

use common::{block_on, on_tokio};
use unisono::Reduce::{Avg, Sum};
use unisono::cuda::cudarc::driver::CudaSlice;
use unisono::{Comm, Error, GpuRoute};

use crate::check::{Kind, sweep};
use crate::mocks::{Driver, second_context};
use crate::{NATIVE, download, gpu, jobs_with, upload};

/// Each rank is a host. `CUDA_UCX` names a UCX that was built for CUDA, unless the usual one was.
fn through_ucx(settings: &str) -> String {
    let library = std::env::var("CUDA_UCX").map(|it| format!("UNISONO_UCX_LIBRARY={it}"));
    format!("{NATIVE} UNISONO_HOST={{rank}} {} {settings}", library.unwrap_or_default())
}

#[track_caller]
fn assert_route(comm: &Comm, route: GpuRoute) {
    assert_eq!(comm.gpu_route((comm.rank() + 1) % comm.size()), Some(route));
}

#[test]
#[ignore = "needs a GPU"]
fn ucx_is_given_device_memory_where_it_was_built_for_cuda() {
    jobs_with([3], ["", "UCX_TLS=tcp,cuda_copy"].map(through_ucx)).run(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank());
        let kind = [Kind::Owned, Kind::Mappable][rank % 2];
        sweep(&mut comm, &stream, kind, 150_001, Sum).await;
        let [send, recv] = [rank, 9].map(|it| upload(&stream, &vec![it; 99_999]));
        let both = comm.sendrecv(send, (rank + 1) % 3, recv, (rank + 2) % 3, 0).await;
        assert!(download(&both.unwrap().1) == vec![(rank + 2) % 3; 99_999]);
        assert_route(&comm, GpuRoute::Ucx);
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn data_goes_through_pinned_memory_if_either_ends_ucx_lacks_cuda() {
    jobs_with([2], [through_ucx("")]).run_each(|| {
        let transports =
            ["tcp,cuda_copy", "^cuda,sm"][usize::from(std::env::var("RANK").unwrap() == "1")];
        // SAFETY: the process's only other thread is waiting for this one.
        unsafe { std::env::set_var("UCX_TLS", transports) };
        block_on(async {
            let mut comm = Comm::from_env().await.unwrap();
            sweep(&mut comm, &gpu(), Kind::Owned, 50_001, Sum).await;
            assert_route(&comm, GpuRoute::Pinned);
            comm.close().await.unwrap();
        })
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_deadline_ends_a_call_whose_memory_ucx_has() {
    let rank = on_tokio(async |mut comm| {
        let (stream, mut team) = (gpu(), comm.duplicate().await.unwrap());
        let slice = stream.alloc_zeros::<u32>(1 << 29).unwrap();
        team.allreduce(upload(&stream, &vec![1_u32; 1 << 20]), Sum).await.unwrap();
        assert_route(&team, GpuRoute::Ucx);
        let op = team.allreduce(slice, Sum).deadline(Duration::from_millis(50));
        let failure = op.outcome().await.unwrap_err();
        assert!(matches!(failure.error, Error::Timeout { .. }), "{failure}");
        assert!(failure.buffers.is_none(), "UCX may let a peer write to it");
        team.close().await.unwrap_err();
        let sum = comm.allreduce(upload(&stream, &vec![1_u32; 1 << 20]), Sum).await.unwrap();
        assert!(download(&sum) == vec![2; 1 << 20]);
        comm.close().await.unwrap();
    });
    jobs_with([2], [through_ucx("UCX_TLS=tcp,cuda_copy")])
        .run_and_check(rank, |endings| assert!(endings.iter().all(|it| it.status.success())));
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_of_one_host_that_cannot_map_each_others_memory_use_pinned_memory() {
    let driver = Driver::with("int cuIpcOpenMemHandle_v2(void) { return 217; }");
    jobs_with([2], [format!("{NATIVE} {}", driver.setting())]).run(async |mut comm| {
        sweep(&mut comm, &gpu(), Kind::Mappable, 50_001, Sum).await;
        assert_route(&comm, GpuRoute::Pinned);
        comm.close().await.unwrap();
    });
}

/// Checks a mean, which is folded straight out of all peers' buffers. A rank's values are its rank
/// plus `base`.
async fn check_mean(comm: &mut Comm, mut slice: CudaSlice<f32>, base: usize) -> CudaSlice<f32> {
    let (rank, size) = (comm.rank(), comm.size());
    gpu().memcpy_htod(&vec![(base + 2 * rank) as f32; slice.len()], &mut slice).unwrap();
    let slice = comm.allreduce(slice, Avg).await.unwrap();
    assert!(download(&slice).iter().all(|&it| it == (base + size - 1) as f32));
    slice
}

#[test]
#[ignore = "needs a GPU"]
fn more_buffers_are_read_than_stay_mapped() {
    jobs_with([4], [NATIVE]).run(async |mut comm| {
        let mut kept = Vec::new();
        for round in 0..100 {
            let slice = comm.alloc_device(&gpu(), 300_000).unwrap();
            kept.push(check_mean(&mut comm, slice, round).await);
        }
        assert_route(&comm, GpuRoute::Direct);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_team_reads_a_buffer_in_the_place_of_one_that_another_has_mapped() {
    jobs_with([2], [NATIVE]).run(async |mut comm| {
        let mut teams = [comm.duplicate().await.unwrap(), comm];
        for round in 0..8 {
            let team = &mut teams[round % 2];
            let slice = team.alloc_device(&gpu(), 1 << 20).unwrap();
            drop(check_mean(team, slice, round).await);
            gpu().synchronize().unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_of_one_process_in_different_contexts_copy_between_them() {
    jobs_with([1], [NATIVE]).run_each(|| {
        let first = gpu();
        let streams = [second_context(first.context()).default_stream(), first];
        std::thread::scope(|scope| {
            for (mut comm, stream) in Comm::local(2).unwrap().into_iter().zip(&streams) {
                scope.spawn(move || {
                    block_on(sweep(&mut comm, stream, Kind::Mappable, 50_001, Sum));
                    assert_route(&comm, GpuRoute::Direct);
                    comm.close().wait().unwrap();
                });
            }
        })
    });
}
