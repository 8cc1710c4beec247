//! The routes that data takes between two GPUs without NCCL.

use std::time::Duration;

use common::{block_on, on_tokio};
use unisono::Reduce::Sum;
use unisono::{Comm, Error, GpuRoute};

use crate::check::{Kind, sweep};
use crate::mocks::{Driver, second_context};
use crate::{NATIVE, download, gpu, jobs_with, upload};

/// Each rank is a host. `CUDA_UCX` names a UCX that was built for CUDA, unless the usual one was.
fn through_ucx(settings: &str) -> String {
    let library = std::env::var("CUDA_UCX").map(|it| format!("UNISONO_UCX_LIBRARY={it}"));
    let library = library.unwrap_or_default();
    format!("{NATIVE} UNISONO_TRANSPORT=ucx UNISONO_HOST={{rank}} {library} {settings}")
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
fn ranks_of_one_host_that_cannot_reach_each_others_memory_use_pinned_memory() {
    let refusing = Driver::with("int cuMemImportFromShareableHandle(void) { return 217; }");
    // Each mapping succeeds, but is of other memory.
    let misleading = Driver::with(
        r#"#define _GNU_SOURCE
        #include <dlfcn.h>
        int cuMemCreate(long *, long, int *, long), cuMemRelease(long);
        int cuMemMap(long at, long len, long offset, long handle, long flags) {
            int (*map)(long, long, long, long, long) = dlsym(RTLD_NEXT, "cuMemMap");
            int pinned_on_gpu_0[8] = {1, 0, 1, 0};
            return cuMemCreate(&handle, len, pinned_on_gpu_0, 0)
                ?: map(at, len, offset, handle, flags) ?: cuMemRelease(handle);
        }"#,
    );
    let causes = [refusing.setting(), misleading.setting(), "NCCL_P2P_DISABLE=1".into()];
    jobs_with([2], causes.map(|cause| format!("{NATIVE} {cause}"))).run(async |mut comm| {
        sweep(&mut comm, &gpu(), Kind::Mappable, 50_001, Sum).await;
        assert_route(&comm, GpuRoute::Pinned);
        comm.close().await.unwrap();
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
                    block_on(sweep(&mut comm, stream, Kind::Borrowed, 99, Sum));
                    let [send, recv] = [comm.rank(), 9].map(|it| upload(stream, &vec![it; 99_999]));
                    let peer = 1 - comm.rank();
                    let (_, recv) = comm.sendrecv(send, peer, recv, peer, 0).wait().unwrap();
                    assert!(download(&recv) == vec![peer; 99_999]);
                    assert_route(&comm, GpuRoute::Direct);
                    comm.close().wait().unwrap();
                });
            }
        })
    });
}
