//! When operations run, and when their resources are freed.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use unisono::Reduce::{BitOr, Sum};

use crate::kernels::Kernel;
use crate::{allocated, download, eventually, gpu, jobs, upload};

fn count(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

#[test]
#[ignore = "needs a GPU"]
fn operations_run_in_order_whether_awaited_dropped_or_left_alone() {
    jobs([2], "").run(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank() as u32);
        let mut pending: Vec<_> =
            (0..6).map(|it| comm.allreduce(upload(&stream, &[it + rank; 999]), Sum)).collect();
        assert_eq!(comm.allreduce(vec![1], Sum).await.unwrap(), [2]);
        while let Some(op) = pending.pop() {
            assert_eq!(download(&op.await.unwrap()), [2 * pending.len() as u32 + 1; 999]);
        }

        // Rank 0 drops its operation and never polls again, so the progress thread must finish it.
        let op = comm.allreduce(upload(&stream, &vec![rank + 1; 1 << 20]), Sum);
        if rank == 0 {
            drop(op);
            eventually(|| allocated(&stream) == 0);
        } else {
            assert_eq!(download(&op.wait().unwrap()), vec![3; 1 << 20]);
        }
        stream.context().check_err().unwrap();
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_operation_follows_earlier_work_on_its_slice_and_sleeps_meanwhile() {
    const DELAY: Duration = Duration::from_secs(1);
    jobs([2], "").run(async |mut comm| {
        let home = gpu();
        let (other, busy) = (home.context().new_stream().unwrap(), Kernel::load(&home, "busy"));
        let ones = upload(&home, &[1_u32; 100]);
        let mut slice = comm.allreduce(upload(&home, &[0; 100]), Sum).await.unwrap();
        let processor_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        for stream in [&home, &other] {
            busy.launch(stream, DELAY);
            stream.memcpy_dtod(&ones, &mut slice).unwrap();
            let before = processor_time();
            slice = comm.allreduce(slice, Sum).await.unwrap();
            let used = processor_time() - before;
            println!("the process used {used:?}");
            assert!(used < DELAY / 2, "a thread was spinning");
            assert_eq!(download(&slice), [2; 100]);
            home.memset_zeros(&mut slice).unwrap();
        }
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn closing_frees_the_communicator_and_the_threads() {
    jobs([2], "").run(async |mut comm| {
        let stream = gpu();
        let busy = Kernel::load(&stream, "busy");
        let open = || [count("/proc/self/task"), count("/proc/self/fd")];
        let mut baseline = None;
        for _ in 0..3 {
            let mut team = comm.duplicate().await.unwrap();
            // Long enough for the driver to start its thread for callbacks.
            busy.launch(&stream, Duration::from_millis(20));
            let bits = team.allreduce(upload(&stream, &[1_u16 << team.rank(); 9]), BitOr).await;
            assert_eq!(download(&bits.unwrap()), [3; 9]);
            team.close().await.unwrap();
            comm.barrier().await.unwrap();
            // The first round includes what the driver and NCCL keep for the whole process.
            let [threads, files] = *baseline.get_or_insert_with(open);
            eventually(|| open()[0] <= threads && open()[1] <= files && allocated(&stream) == 0);
        }
        comm.close().await.unwrap();
    });
}

/// The buffer takes over half of the GPU, so another fits only once it is really gone.
#[test]
#[ignore = "needs a GPU"]
fn a_dropped_buffer_is_freed_though_nccl_has_registered_it() {
    jobs([2], "").run(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank());
        let most = stream.context().total_mem().unwrap() / 20 * 11;
        let mut alone = comm.split(rank as u32, 0).await.unwrap();
        let whole = comm.alloc_registered::<u8>(&stream, [most, 2 << 20][rank]).unwrap();
        let whole = alone.broadcast(whole, 0).await.unwrap();
        let part = upload(&stream, &vec![1_u8; 1 << 20]);
        comm.scatterv(whole, [1 << 20; 2], part, 0).await.unwrap();
        eventually(|| rank == 1 || comm.alloc_device::<u8>(&stream, most).is_ok());
        comm.barrier().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn teams_on_one_gpu_may_be_called_in_different_orders() {
    jobs([2], "").run(async |mut comm| {
        let stream = gpu();
        let mut teams = [comm.duplicate().await.unwrap(), comm.duplicate().await.unwrap()];
        teams.rotate_left(comm.rank());
        for round in 0..10 {
            let slices = [(); 2].map(|()| upload(&stream, &vec![round; 1 << 16]));
            let calls =
                teams.iter_mut().zip(slices).map(|(team, slice)| team.allreduce(slice, Sum));
            for call in Vec::from_iter(calls) {
                assert_eq!(download(&call.await.unwrap()), vec![2 * round; 1 << 16]);
            }
        }
    });
}
