//! The ways that data takes between two GPUs without NCCL.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use unisono::Reduce::Sum;
use unisono::cuda::cudarc::driver::{CudaContext, sys};
use unisono::{Comm, Error, GpuRoute};

use crate::check::{Kind, sweep};
use crate::common::process::mappings;
use crate::common::{block_on, is_rank, on_tokio};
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

/// A driver that is the real one, but answers as between GPUs with no peer access.
fn driver_without_peer_access(folder: &Path) {
    unisono::cuda::count().unwrap();
    let mapping = mappings().into_iter().find(|line| line.contains("/libcuda.so")).unwrap();
    let mut compiler = Command::new("cc")
        .args(["-shared", "-fPIC", "-Wl,--no-as-needed", &mapping[mapping.find('/').unwrap()..]])
        .args(["-x", "c", "-", "-o"])
        .arg(folder.join("libcuda.so"))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let source = b"int cuIpcOpenMemHandle_v2(void) { return 217; }";
    compiler.stdin.take().unwrap().write_all(source).unwrap();
    assert!(compiler.wait().unwrap().success());
}

#[test]
#[ignore = "needs a GPU"]
fn neighbours_that_cannot_map_each_others_memory_use_pinned_memory() {
    let folder = (!is_rank()).then(|| tempfile::tempdir().unwrap());
    let first = folder.as_ref().map_or(Path::new(""), |it| it.path());
    folder.iter().for_each(|it| driver_without_peer_access(it.path()));
    let rest = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let variant = format!("{NATIVE} LD_LIBRARY_PATH={}:{rest}", first.display());
    jobs_with([2], [variant]).run(async |mut comm| {
        sweep(&mut comm, &gpu(), Kind::Mappable, 50_001, Sum).await;
        assert_route(&comm, GpuRoute::Pinned);
        comm.close().await.unwrap();
    });
}

/// It stands in for another GPU. cudarc can make one only when built for some versions of CUDA.
fn second_context(primary: &CudaContext) -> Arc<CudaContext> {
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> i32;
    let (device, mut context) = (primary.cu_device(), std::ptr::null_mut());
    // SAFETY: the declaration agrees with cuda.h, and nothing else owns the new context.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        assert_eq!(driver.get::<Create>("cuCtxCreate_v2").unwrap()(&mut context, 0, device), 0);
        CudaContext::from_raw_context(0, device, context).unwrap()
    }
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
