//! How the library's own kernels wait for each other, and how a wait ends when ranks do not match.

use std::sync::Barrier;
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
fn a_thread_enqueues_its_calls_before_its_peer_has_made_any() {
    let turn = Barrier::new(2);
    on_each_rank(&["THREADS=2"], |mut comm, stream| {
        let mut slice = comm.allreduce(upload(&stream, &vec![1_u32; 99_999]), Sum).wait().unwrap();
        let is_first = comm.rank() == 0;
        (!is_first).then(|| turn.wait());
        let mut completions = Vec::new();
        for len in [99_999, 9].repeat(5) {
            completions.push(comm.allreduce(slice.slice_mut(..len), Sum).enqueued().unwrap().1);
        }
        is_first.then(|| turn.wait());
        // This call loads a kernel, which must wait until the peer has caught up.
        completions.push(comm.allreduce(&mut slice, Max).enqueued().unwrap().1);
        completions.into_iter().try_for_each(|it| it.wait()).unwrap();
        assert_same(&download(&slice), &[vec![2 << 10; 9], vec![2 << 5; 99_990]].concat(), "sums");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn one_thread_enqueues_the_calls_of_all_ranks() {
    jobs_with([1], [NATIVE]).run_each(|| {
        let mut ranks = Comm::local(3).unwrap();
        let slices = [(); 3].map(|()| upload(&new_stream(), &vec![1_u32; 99_999]));
        let first = ranks.iter_mut().zip(slices).map(|(comm, it)| comm.allreduce(it, Sum));
        let mut slices = block_on(futures::future::try_join_all(first)).unwrap();
        let mut completions = Vec::new();
        for len in [99_999, 9].repeat(3) {
            for (comm, slice) in ranks.iter_mut().zip(&mut slices) {
                completions.push(comm.allreduce(slice.slice_mut(..len), Sum).enqueued().unwrap().1);
            }
        }
        completions.into_iter().try_for_each(|it| it.wait()).unwrap();
        let expected = [vec![3_u32.pow(7); 9], vec![3_u32.pow(4); 99_990]].concat();
        slices.iter().for_each(|it| assert_same(&download(it), &expected, "sums"));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_thread_leaves_another_team_while_its_peers_kernel_waits_for_it() {
    let turn = Barrier::new(2);
    on_each_rank(&["THREADS=2"], |mut comm, stream| {
        let mut other = comm.duplicate().wait().unwrap();
        let slice = other.allreduce(upload(&stream, &[1_u32; 99]), Sum).wait().unwrap();
        let mut slice = comm.allreduce(slice, Sum).wait().unwrap();
        if comm.rank() == 1 {
            turn.wait();
            drop(other);
        }
        let (_, completion) = comm.allreduce(&mut slice, Sum).enqueued().unwrap();
        (comm.rank() == 0).then(|| turn.wait());
        completion.wait().unwrap();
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
    on_each_rank(&["THREADS=3", PROCESSES], |mut comm, stream| {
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
            comm.barrier().wait().unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_gives_up_by_itself_on_a_peer_that_does_not_start() {
    on_each_rank(&["THREADS=2 UNISONO_TIMEOUT=1s"], |mut comm, stream| {
        let busy = Kernel::load(&stream, "busy");
        let mut slice = comm.allreduce(upload(&stream, &vec![1_u32; 90_000]), Sum).wait().unwrap();
        // A peer that is merely late is waited for.
        std::thread::sleep(Duration::from_millis(1300) * comm.rank() as u32);
        comm.allreduce(&mut slice, Sum).wait().unwrap();
        busy.launch(&stream, Duration::from_millis(1500) * comm.rank() as u32);
        let error = comm.allreduce(&mut slice, Sum).wait().map(drop).unwrap_err();
        assert!(matches!(&error, Error::Timeout { ranks, .. } if ranks[..] == [1]), "{error}");
        assert_says(error, &["UNISONO_TIMEOUT"]);
        assert_same(&download(&slice), &vec![4; 90_000], "the buffer");
    });
}
