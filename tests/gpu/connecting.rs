//! Which GPU a rank takes, whether its team takes NCCL, and where that listens.

use common::{Ending, assert_says, block_on};
use unisono::Reduce::Sum;
use unisono::{Comm, Config, GpuChoice};

use crate::mocks::{Driver, second_context};
use crate::{NCCL, count_logged, download, gpu, jobs_with, upload};

#[test]
#[ignore = "needs a GPU"]
fn a_machines_ranks_take_its_gpus_in_turn_with_no_word_from_a_launcher() {
    let driver = Driver::with(
        "int cuDeviceGetCount(int *count) { *count = 3; return 0; }
         int cuDeviceGet(int *device, int ordinal) { *device = 0; return 0; }",
    );
    jobs_with([4], [driver.setting()]).run(async |comm| {
        assert_eq!(comm.open_gpu().unwrap().ordinal(), comm.rank() % 3);
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn nccl_is_kept_from_a_context_that_is_not_primary() {
    jobs_with([1], ["UNISONO_GPU=auto", NCCL]).run(async |mut comm| {
        let stream = second_context(gpu().context()).default_stream();
        let outcome = comm.allreduce(upload(&stream, &[7; 99]), Sum).await;
        if Config::from_env().unwrap().gpu == GpuChoice::Nccl {
            return assert_says(outcome.unwrap_err(), &["NCCL", "primary context"]);
        }
        assert_eq!(download(&outcome.unwrap()), [7; 99]);
        assert_eq!(comm.gpu_path(), Some(GpuChoice::Native));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn nccl_listens_on_loopback_in_a_job_on_one_machine() {
    let rank = || {
        // SAFETY: the process's only other thread is waiting for this one.
        unsafe { std::env::remove_var("NCCL_SOCKET_IFNAME") };
        block_on(async {
            // These share a GPU, so they load NCCL without starting it.
            let mut comm = Comm::from_env().await.unwrap();
            let slice = comm.allreduce(upload(&gpu(), &[1]), Sum).await.unwrap();
            assert_eq!(std::env::var("NCCL_SOCKET_IFNAME").unwrap(), "=lo");
            let mut alone = comm.split(comm.rank() as u32, 0).await.unwrap();
            alone.allreduce(slice, Sum).await.unwrap();
            assert_eq!(alone.gpu_path(), Some(GpuChoice::Nccl));
        })
    };
    jobs_with([2], ["NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=ALL"]).run_and_check(rank, |endings| {
        endings.iter().for_each(Ending::assert_success);
        assert_eq!(count_logged(endings, &["Bootstrap", "Using lo:127.0.0.1"]), 2);
    });
}
