//! Operations on any executor, from any thread, awaited in any order.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::random::{length, number};
use common::{block_on, jobs, ring};
use futures::future::{join_all, try_join, try_join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use unisono::{AbortHandle, Comm, Config, Error, Failure, Op, Operator, Outcome, Reduce};
use unisono::{SharedBuf, Window};

#[test]
fn handles_may_cross_threads() {
    fn shareable<T: Send + Sync + Unpin>() {}
    fn movable<T: Send + Unpin>() {}
    fn sendable(_: impl Send) {}
    shareable::<(Comm, AbortHandle, Config, Error, Operator<f32>)>();
    shareable::<(SharedBuf<f32>, Window<f32>, Failure<Vec<f32>>)>();
    movable::<(Op<Comm>, Op<(&[f32], &mut [f32])>, Outcome<SharedBuf<f32>>)>();
    sendable(Comm::from_env());
}

/// Small and large operations, borrowed and owned, alone and side by side.
async fn exercise(mut comm: Comm) {
    let (rank, size, (next, previous)) = (comm.rank(), comm.size(), ring(&comm));
    for turn in 0..40 {
        let (len, mut borrowed) = (length(turn, 1, 100_000), [turn; 3]);
        let owned = comm.allreduce(vec![rank; len], Reduce::Max);
        let passed = comm.sendrecv(vec![rank; len], next, vec![0; len], previous, 0);
        comm.allreduce(&mut borrowed, Reduce::Sum).await.unwrap();
        let (owned, (_, passed)) = try_join(owned, passed).await.unwrap();
        assert_eq!(borrowed, [turn * size; 3]);
        assert!(owned == vec![size - 1; len] && passed == vec![previous; len]);
    }
    comm.close().await.unwrap();
}

fn on_many_threads(comms: impl IntoIterator<Item = Comm>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
    let tasks = Vec::from_iter(comms.into_iter().map(|comm| runtime.spawn(exercise(comm))));
    runtime.block_on(try_join_all(tasks)).unwrap();
}

#[test]
fn operations_work_on_any_executor() {
    jobs([2, 3]).run_each(|| {
        let mut comm = futures::executor::block_on(Comm::from_env()).unwrap();
        let mut copy = || comm.duplicate().wait().unwrap();
        block_on(exercise(copy()));
        futures::executor::block_on(exercise(copy()));
        on_many_threads([copy(), copy(), copy(), copy()]);
    });
}

#[test]
fn waiting_works_inside_a_runtime_and_after_a_poll_elsewhere() {
    jobs([2]).run(async |mut comm| {
        // More calls than tokio's budget allows a task in one poll.
        for turn in 0..300 {
            assert_eq!(comm.allreduce(vec![turn], Reduce::Sum).wait().unwrap(), [2 * turn]);
        }
        let mut gate = comm.duplicate().await.unwrap();
        if comm.rank() == 0 {
            let mut op = comm.barrier();
            assert!(futures::poll!(&mut op).is_pending());
            let waiter = std::thread::spawn(|| op.wait());
            gate.barrier().await.unwrap();
            waiter.join().unwrap().unwrap();
        } else {
            gate.barrier().await.and_then(|()| comm.barrier().wait()).unwrap();
        }
    });
}

#[test]
fn local_ranks_work_as_tasks_and_as_threads() {
    jobs([1]).run_each(|| {
        for size in [1, 2, 5] {
            let comms = || Comm::local(size).unwrap().into_iter();
            block_on(async { try_join_all(comms().map(|it| tokio::spawn(exercise(it)))).await })
                .unwrap();
            futures::executor::block_on(join_all(comms().map(exercise)));
            on_many_threads(comms());
            std::thread::scope(|scope| {
                for comm in comms() {
                    scope.spawn(|| futures::executor::block_on(exercise(comm)));
                }
            });
        }
    });
}

#[test]
fn ranks_may_await_in_different_orders() {
    jobs([3]).run(async |mut comm| {
        let input = |turn| vec![turn; length(turn, 1, 100_000)];
        let mut ops =
            Vec::from_iter((0..30).map(|it| (it, comm.allreduce(input(it), Reduce::Sum))));
        ops.sort_by_key(|(turn, _)| number((turn, comm.rank())));
        for (turn, op) in ops {
            assert!(op.await.unwrap() == vec![3 * turn; input(turn).len()]);
        }
    });
}

/// Two tasks sum buffers of `lengths`. On rank 1 the second task issues first.
async fn issue_crosswise(
    rank: usize,
    teams: [Arc<Mutex<Comm>>; 2],
    lengths: [usize; 2],
) -> Vec<unisono::Result<()>> {
    let tasks = [rank, 1 - rank].map(|task| {
        let (team, len) = (teams[task].clone(), lengths[task]);
        tokio::spawn(async move {
            let op = team.lock().unwrap().allreduce(vec![10 + task; len], Reduce::Sum);
            op.await.map(|sum| assert!(sum == vec![2 * (10 + task); len]))
        })
    });
    try_join_all(tasks).await.unwrap()
}

#[test]
fn tasks_that_issue_in_opposite_orders_never_swap_data() {
    jobs([2]).run(async |mut comm| {
        let mut team = || Arc::new(Mutex::new(comm.duplicate().wait().unwrap()));
        let (apart, together) = ([team(), team()], team());
        for len in [1, 100_000] {
            assert_eq!(
                issue_crosswise(comm.rank(), apart.clone(), [len; 2]).await,
                [Ok(()), Ok(())]
            );
        }
        for result in issue_crosswise(comm.rank(), [together.clone(), together], [8, 9]).await {
            assert!(matches!(result, Err(Error::Mismatch { .. })), "{result:?}");
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn old_operations_outlast_seventy_thousand_new_ones() {
    jobs([2]).run(async |mut comm| {
        let (mut other, (peer, _)) = (comm.duplicate().await.unwrap(), ring(&comm));
        let unawaited = comm.allreduce(vec![21], Reduce::Sum);
        let unmatched = comm.recv(vec![0; 99], peer, 0);
        let unjoined = (peer == 1).then(|| other.allreduce(vec![4], Reduce::Sum));
        // In batches, as a busy machine may take long to hand over from one rank to the other.
        for batch in 0..1400 {
            let ops = Vec::from_iter((0..50).map(|it| comm.broadcast(vec![batch + it + peer], 0)));
            for (index, op) in ops.into_iter().enumerate() {
                assert_eq!(op.await.unwrap(), [batch + index + 1]);
            }
        }
        comm.send(vec![7; 99], peer, 0).await.unwrap();
        let unjoined = unjoined.unwrap_or_else(|| other.allreduce(vec![4], Reduce::Sum));
        let results = try_join_all([unawaited, unmatched, unjoined]).await.unwrap();
        assert_eq!(results, [vec![42], vec![7; 99], vec![8]]);
    });
}

/// Neither way of waiting returns to tokio, which alone renews a task's budget.
async fn outspend_the_budget(mut comm: Comm) {
    for (turn, len) in (0..600).zip([1, 1, 100_000].into_iter().cycle()) {
        let mut op = comm.allreduce(vec![turn; len], Reduce::Max);
        let result = match turn % 2 {
            0 => futures::executor::block_on(op),
            _ => std::iter::repeat_with(|| (&mut op).now_or_never()).flatten().next().unwrap(),
        };
        assert!(result.unwrap() == vec![turn; len]);
    }
}

#[test]
fn operations_end_inside_tokio_without_returning_to_it() {
    jobs([1, 2]).run(async |mut comm| {
        tokio::spawn(outspend_the_budget(comm.duplicate().await.unwrap())).await.unwrap();
        outspend_the_budget(comm).await;
    });
}

#[test]
fn a_loop_of_calls_that_end_at_once_lets_timers_tick() {
    async fn call_until(timer: Arc<tokio::task::JoinHandle<()>>) {
        let mut comm = Comm::local(1).unwrap().remove(0);
        while !timer.is_finished() {
            comm.barrier().await.unwrap();
        }
    }
    let timer = || Arc::new(tokio::spawn(tokio::time::sleep(Duration::from_millis(20))));
    jobs([1]).run(async |_| {
        call_until(timer()).await;
        tokio::spawn(call_until(timer())).await.unwrap();
        let nested = FuturesUnordered::from_iter([call_until(timer())]);
        tokio::spawn(nested.count()).await.unwrap();
    });
}
