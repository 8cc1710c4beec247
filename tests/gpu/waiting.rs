//! How the library's own kernels wait for each other, and how a wait ends when ranks do not match.

use std::time::Duration;

use common::case::assert_same;
use common::{assert_says, block_on};
use unisono::Reduce::{Max, Sum};
use unisono::{Comm, Error};

use crate::kernels::Kernel;
use crate::launches::distinct_gpus;
use crate::{NATIVE, PROCESSES, capture, download, gpu, jobs_with, new_stream};
use crate::{on_each_rank, raw, upload};

#[test]
#[ignore = "needs a GPU"]
fn a_thread_may_block_in_cuda_behind_a_call_to_which_its_peer_came_late() {
    on_each_rank(&["THREADS=2 UNISONO_TIMEOUT=2s"], |mut comm, stream| {
        let mut slice = upload(&stream, &vec![1_u32; 99_999]);
        for (len, delay) in [(9, 0), (9, 300), (99_999, 300), (99_999, 5500)] {
            std::thread::sleep(Duration::from_millis(delay) * comm.rank() as u32);
            let (_, completion) = comm.allreduce(slice.slice_mut(..len), Sum).enqueued().unwrap();
            Kernel::load(&stream, "busy").launch(&stream, Duration::ZERO);
            assert_eq!(download(&slice)[0] % 2, 0);
            completion.wait().unwrap();
        }
        assert_same(&download(&slice), &[vec![16; 9], vec![4; 99_990]].concat(), "sums");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_thread_enqueues_its_calls_without_waiting_for_the_gpu() {
    on_each_rank(&["THREADS=2"], |mut comm, stream| {
        let busy = Kernel::load(&stream, "busy");
        let mut slice = comm.allreduce(upload(&stream, &vec![1_u32; 99_999]), Sum).wait().unwrap();
        comm.barrier().wait().unwrap();
        busy.launch(&stream, Duration::from_secs(1));
        let earlier = stream.record_event(None).unwrap();
        let enqueue = |len| comm.allreduce(slice.slice_mut(..len), Sum).enqueued().unwrap().1;
        let completions = Vec::from_iter([99_999, 9].repeat(5).into_iter().map(enqueue));
        assert!(!earlier.is_complete(), "a call waited for the GPU");
        completions.into_iter().try_for_each(|it| it.wait()).unwrap();
        assert_same(&download(&slice), &[vec![2 << 10; 9], vec![2 << 5; 99_990]].concat(), "sums");
    });
}

/// Loading a kernel waits for the GPU, and blocks the launches of other threads meanwhile.
#[test]
#[ignore = "needs a GPU"]
fn a_thread_that_is_no_rank_loads_kernels_between_the_ranks_launches() {
    on_each_rank(&["THREADS=4 UNISONO_TIMEOUT=5s"], |mut comm, stream| {
        let (rank, mut slice) = (comm.rank(), upload(&stream, &vec![0_usize; 99_999]));
        comm.allreduce(&mut slice, Sum).wait().unwrap();
        std::thread::scope(|scope| {
            let loader = scope.spawn(|| {
                for _ in 0..if rank == 0 { 100 } else { 0 } {
                    Kernel::load(&gpu(), "busy");
                    std::thread::sleep(Duration::from_millis(1));
                }
            });
            for round in 0.. {
                let len = [9, 99_999][round % 2];
                stream.memcpy_htod(&vec![round + rank; len], &mut slice).unwrap();
                comm.allreduce(slice.slice_mut(..len), Sum).wait().unwrap();
                assert_same(&download(&slice)[..len], &vec![4 * round + 6; len], round);
                if comm.allreduce(vec![u8::from(!loader.is_finished())], Max).wait().unwrap() == [0]
                {
                    break;
                }
            }
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_thread_that_enqueues_for_two_ranks_gets_a_timeout() {
    jobs_with([1], [format!("{NATIVE} UNISONO_DEADLINE=4s")]).run_each(|| {
        let mut ranks = Comm::local(2).unwrap();
        let slices = [(); 2].map(|()| upload(&new_stream(), &[1_u32; 9]));
        let first = ranks.iter_mut().zip(slices).map(|(comm, it)| comm.allreduce(it, Sum));
        let mut slices = block_on(futures::future::try_join_all(first)).unwrap();
        let error = ranks[0].allreduce(&mut slices[0], Sum).wait().map(drop).unwrap_err();
        assert!(matches!(&error, Error::Timeout { ranks, .. } if ranks[..] == [1]), "{error}");
        assert_eq!(download(&slices[0]), [2; 9]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_thread_leaves_another_team_while_its_peer_waits_for_it() {
    on_each_rank(&["THREADS=2"], |mut comm, stream| {
        let mut other = comm.duplicate().wait().unwrap();
        let slice = other.allreduce(upload(&stream, &[1_u32; 99]), Sum).wait().unwrap();
        let mut slice = comm.allreduce(slice, Sum).wait().unwrap();
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_millis(200));
            drop(other);
        }
        comm.allreduce(&mut slice, Sum).wait().unwrap();
        assert_eq!(download(&slice), [8; 99]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn threads_allocate_copy_load_kernels_and_end_teams_between_their_calls() {
    let variants = [
        "THREADS=4",
        "THREADS=17",
        "THREADS=3 ON_DEFAULT_STREAM=1",
        "THREADS=2 CUDA_LAUNCH_BLOCKING=1",
    ];
    on_each_rank(&variants, |mut comm, stream| {
        let stream = if std::env::var("ON_DEFAULT_STREAM").is_ok() { gpu() } else { stream };
        let (rank, size) = (comm.rank(), comm.size());
        for round in 0..60 {
            let len = [1, 500_000, 999][round % 3];
            let slice = upload(&stream, &vec![round + rank; len]);
            let (sum, completion) = comm.allreduce(slice, Sum).enqueued().unwrap();
            if round % 7 == rank {
                Kernel::load(&stream, "busy").launch(&stream, Duration::from_micros(99));
            }
            let expected = vec![size * round + size * (size - 1) / 2; len];
            assert_same(&download(&sum), &expected, round);
            completion.wait().unwrap();
            if round == 40 {
                comm.duplicate().wait().unwrap().broadcast(sum, 0).wait().unwrap();
            }
        }
        comm.close().wait().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_thread_downloads_at_once_after_many_quick_calls() {
    on_each_rank(&["THREADS=4"], |mut comm, stream| {
        let mut slice = upload(&stream, &[comm.rank() as u32; 9]);
        for _ in 0..5 {
            let mut enqueue = |_| comm.allreduce(&mut slice, Max).enqueued().unwrap().1;
            let completions = Vec::from_iter((0..200).map(&mut enqueue));
            assert_eq!(download(&slice), [3; 9]);
            completions.into_iter().try_for_each(|it| it.wait()).unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn threads_await_the_calls_of_several_teams_in_different_orders() {
    on_each_rank(&["THREADS=4 CUDA_DEVICE_MAX_CONNECTIONS=32"], |mut comm, stream| {
        let mut teams = [(); 4].map(|()| comm.duplicate().wait().unwrap());
        teams.rotate_left(comm.rank());
        for round in 0..50_u32 {
            let slices = [(); 4].map(|()| upload(&stream, &vec![round; 1 << 18]));
            let calls = teams.iter_mut().zip(slices).map(|(team, it)| team.allreduce(it, Sum));
            for call in Vec::from_iter(calls) {
                assert_same(&download(&call.wait().unwrap()), &vec![4 * round; 1 << 18], round);
            }
        }
    });
}

/// Rank 1 differs. Some pairs of lengths take different kernels, and some only different grids.
#[test]
#[ignore = "needs a GPU"]
fn kernels_of_ranks_that_disagree_leave_the_buffers_and_the_context_as_they_were() {
    let driver = distinct_gpus();
    let spinning = format!("{PROCESSES} {}", driver.setting());
    on_each_rank(&["THREADS=3", PROCESSES, &spinning], |mut comm, stream| {
        let mut slice = upload(&stream, &vec![1_u32; 400_000]);
        for lens in [[8, 9], [0, 4000], [400_000, 9], [100_000, 400_000]] {
            let mut team = comm.duplicate().wait().unwrap();
            team.allreduce(upload(&stream, &[1_u32]), Sum).wait().unwrap();
            let view = slice.slice_mut(..lens[comm.rank() % 2]);
            let error = team.allreduce(view, Sum).wait().map(drop).unwrap_err();
            assert!(
                matches!(error, Error::Mismatch { ranks, .. } if ranks.contains(&1)),
                "{error}"
            );
            assert_same(&download(&slice), &vec![1; 400_000], lens);
        }
        comm.allreduce(&mut slice, Sum).wait().unwrap();
        assert_same(&download(&slice), &vec![3; 400_000], "afterwards");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_replay_that_differs_or_is_missing_fails_and_releases_the_stream() {
    // A thread waits for its peers within `replayed`, before it can give that a deadline.
    on_each_rank(&["THREADS=3 UNISONO_DEADLINE=8s", PROCESSES], |mut comm, stream| {
        let rank = comm.rank();
        let slices = [9, 90_000].map(|len| upload(&stream, &vec![1_u32; len]));
        for is_missing in [false, true] {
            let mut team = comm.duplicate().wait().unwrap();
            team.allreduce(raw(&slices[0])(), Sum).wait().unwrap();
            let own = raw(&slices[usize::from(is_missing || rank == 1)]);
            let graph = capture(&stream, || drop(team.allreduce(own(), Sum).wait().unwrap()));
            comm.barrier().wait().unwrap();
            if !is_missing || rank != 1 {
                (0..3).try_for_each(|_| graph.launch()).unwrap();
                let limit = Duration::from_millis(if is_missing { 300 } else { 9000 });
                match team.replayed(&stream).deadline(limit).wait().unwrap_err() {
                    Error::Timeout { ranks, .. } if is_missing => assert_eq!(ranks, [1]),
                    error => assert_says(error, &["ranks disagree", "replayed graph"]),
                }
                // A graph of a team that has failed does nothing.
                graph.launch().and_then(|()| stream.synchronize()).unwrap();
            }
            assert_same(&download(&slices[1]), &vec![1; 90_000], is_missing);
            comm.barrier().deadline(Duration::from_secs(60)).wait().unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_peer_whose_kernel_cannot_start_is_waited_for_until_the_deadline() {
    on_each_rank(&["THREADS=2 UNISONO_TIMEOUT=1s"], |mut comm, stream| {
        let (busy, delay) = (Kernel::load(&stream, "busy"), Duration::from_millis(1500));
        let mut slice = comm.allreduce(upload(&stream, &vec![1_u32; 90_000]), Sum).wait().unwrap();
        busy.launch(&stream, delay * comm.rank() as u32);
        comm.allreduce(&mut slice, Sum).wait().unwrap();

        busy.launch(&stream, delay * comm.rank() as u32);
        let limit = if comm.rank() == 0 { delay / 5 } else { delay * 5 };
        let error = comm.allreduce(&mut slice, Sum).deadline(limit).wait().map(drop).unwrap_err();
        assert!(matches!(&error, Error::Timeout { ranks, .. } if ranks[..] == [1]), "{error}");
        assert_same(&download(&slice), &vec![4; 90_000], "the buffer");
    });
}
