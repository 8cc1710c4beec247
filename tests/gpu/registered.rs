//! Buffers from NCCL's allocator.

use std::time::Duration;

use common::{Ending, assert_says, on_tokio};
use unisono::Error;
use unisono::Reduce::{BitXor, Sum};
use unisono::cuda::cudarc::driver::sys::CUresult;
use unisono::cuda::cudarc::driver::{DevicePtr, DriverError};

use crate::check::{Kind, sweep};
use crate::kernels::Kernel;
use crate::upload;
use crate::{NCCL, assert_forced_path, count_logged, download, gpu, is_mapped, jobs, jobs_with};

#[test]
#[ignore = "needs a GPU"]
fn every_form_takes_them_on_both_paths() {
    jobs([2], "").run(async |mut comm| {
        sweep(&mut comm, &gpu(), Kind::Registered, 40_001, Sum).await;
        assert_forced_path(&comm);
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn they_are_registered_only_where_all_ranks_move_them_in_and_are_freed_when_dropped() {
    let rank = on_tokio(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank());
        let size = stream.context().total_mem().unwrap();
        let ones = |comm: &unisono::Comm| {
            let mut slice = comm.alloc_registered::<u32>(&stream, 999).unwrap();
            stream.memcpy_htod(&[1; 999], &mut slice).unwrap();
            slice
        };
        let mut apart = ones(&comm);
        match rank {
            0 => apart = comm.allreduce(apart, Sum).await.unwrap(),
            _ => drop(comm.allreduce(upload(&stream, &[1_u32; 999]), Sum).await.unwrap()),
        }
        comm.allreduce(&mut apart, Sum).await.unwrap();
        assert_eq!(download(&apart), [3; 999]);
        assert_eq!(download(&comm.allreduce(apart, BitXor).await.unwrap()), [0; 999]);

        let slice = ones(&comm);
        let slice = comm.allreduce(slice, Sum).await.unwrap();
        let mut slice = comm.allreduce(slice, Sum).await.unwrap();
        comm.allreduce(slice.as_view_mut(), Sum).await.unwrap();
        assert_eq!(download(&slice), [8; 999]);
        let address = slice.device_ptr(&stream).0;
        assert!(is_mapped(address));
        drop(slice);
        assert!(!is_mapped(address));
        assert_says(comm.alloc_registered::<u8>(&stream, 2 * size).unwrap_err(), &["NCCL"]);
        comm.close().await.unwrap();
    });
    let logged = format!("{NCCL} NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=REG");
    jobs_with([2], [logged]).run_and_check(rank, |endings| {
        endings.iter().for_each(Ending::assert_success);
        assert_eq!(count_logged(endings, &["register comm", "buffer"]), 2);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_that_fails_keeps_those_that_peers_may_write_to() {
    jobs_with([2], [NCCL]).run(async |mut comm| {
        let slice = comm.alloc_registered::<u32>(&gpu(), 1 << 28).unwrap();
        comm.allreduce(upload(&gpu(), &vec![1; 1 << 20]), Sum).await.unwrap();
        let op = comm.allreduce(slice, Sum).deadline(Duration::from_millis(100));
        let failure = op.outcome().await.unwrap_err();
        assert!(matches!(failure.error, Error::Timeout { .. }), "{failure}");
        assert!(failure.buffers.is_none());
    });
}

#[test]
#[ignore = "needs a GPU"]
fn dropping_one_waits_for_the_gpu_though_cudarc_has_an_error_to_report() {
    jobs_with([1], [NCCL]).run(async |comm| {
        let (stream, error) = (gpu(), DriverError(CUresult::CUDA_ERROR_INVALID_VALUE));
        let slice = comm.alloc_registered::<u32>(&stream, 999).unwrap();
        Kernel::load(&stream, "busy").launch(&stream, Duration::from_millis(200));
        let earlier = stream.record_event(None).unwrap();
        stream.context().record_err::<()>(Err(error));
        drop(slice);
        assert!(earlier.is_complete());
        assert_eq!(stream.context().check_err(), Err(error));
    });
}
