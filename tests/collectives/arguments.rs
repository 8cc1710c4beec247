//! Bad arguments: the error says what to do, the buffers come back, and the team goes on.

use std::fmt::Debug;

use common::{assert_says, jobs};
use unisono::Reduce::{BitAnd, Sum};
use unisono::{Comm, Counts, Error, Op, Operator};

/// Returns the buffers that came back.
#[track_caller]
fn refused<T>(op: Op<T>, words: &[&str]) -> Option<T> {
    let Err(failure) = op.outcome().wait() else { panic!("a call with {words:?} was accepted") };
    assert!(matches!(failure.error, Error::InvalidArgument { .. }), "{}", failure.error);
    assert_says(&failure.error, words);
    assert_says(&failure.error, &["on rank", file!()]);
    failure.buffers
}

#[track_caller]
fn assert_refused<T: PartialEq + Debug>(op: Op<T>, buffers: T, words: &[&str]) {
    assert_eq!(refused(op, words), Some(buffers));
}

fn assert_usable(comm: &mut Comm) {
    assert_eq!(comm.allreduce(vec![1], Sum).wait().unwrap(), [comm.size()]);
}

type Pair = (Vec<u32>, Vec<u32>);
type Call = fn(&mut Comm, Vec<u32>, Vec<u32>) -> Op<Pair>;

const OUTSIDE: &[&str] = &["3 is not in this team", "Its ranks are 0 to 2"];

/// The lengths of the two buffers, the call on three ranks, and what its error says.
#[rustfmt::skip]
const PAIRS: &[([usize; 2], Call, &[&str])] = &[
    ([2, 3], |c, s, r| c.allreduce_into(s, r, Sum), &["recv has 3 elements", "It needs 2"]),
    ([2, 3], |c, s, r| c.reduce_into(s, r, Sum, c.rank()), &["recv has 3", "It needs 2"]),
    ([2, 2], |c, s, r| c.reduce_into(s, r, Sum, 3), OUTSIDE),
    ([5, 2], |c, s, r| c.reduce_scatter(s, r, Sum), &["send has 5", "needs 6", "2 for each of 3"]),
    ([2, 5], |c, s, r| c.allgather(s, r), &["recv has 5", "needs 6", "2 for each of 3"]),
    ([0, 1], |c, s, r| c.allgather(s, r), &["recv has 1", "needs 0"]),
    ([4, 4], |c, s, r| c.alltoall(s, r), &["send has 4", "3 ranks cannot share", "Pad it"]),
    ([3, 6], |c, s, r| c.alltoall(s, r), &["recv has 6", "It needs 3"]),
    ([1, 2], |c, s, r| c.gather(s, r, c.rank()), &["recv has 2", "It needs 3"]),
    ([2, 1], |c, s, r| c.scatter(s, r, c.rank()), &["send has 2", "It needs 3"]),
    ([1, 3], |c, s, r| c.gather(s, r, 3), OUTSIDE),
    ([3, 1], |c, s, r| c.scatter(s, r, 3), OUTSIDE),
    ([1, 3], |c, s, r| c.gatherv(s, r, [1; 3], 3), OUTSIDE),
    ([3, 1], |c, s, r| c.scatterv(s, [1; 3], r, 3), OUTSIDE),
    ([1, 3], |c, s, r| c.allgatherv(s, r, [1; 2]), &["recv has 2 counts", "one for each of 3"]),
    ([2, 3], |c, s, r| c.allgatherv(s, r, [1; 3]), &["send has 2", "needs 1", "this rank's count"]),
    ([1, 2], |c, s, r| c.allgatherv(s, r, [1; 3]), &["2..3", "recv has 2", "Check the counts"]),
    ([1, 3], |c, s, r| c.allgatherv(s, r, [1, usize::MAX, 2]), &["rank 1's", "Check the counts"]),
    ([2, 9], |c, s, r| c.allgatherv(s, r, Counts::at([4..6, 0..2, 5..7])), &["0 and 2 overlap", "apart"]),
    ([1, 3], |c, s, r| c.gatherv(s, r, [1; 4], c.rank()), &["recv has 4 counts"]),
    ([3, 2], |c, s, r| c.scatterv(s, [1; 3], r, c.rank()), &["recv has 2", "It needs 1"]),
    ([3, 2], |c, s, r| c.reduce_scatterv(s, [1; 3], r, Sum), &["recv has 2", "It needs 1"]),
    ([3, 6], |c, s, r| c.alltoallv(s, [1; 3], r, [2; 3]), &["this rank's block", "It needs 1"]),
    ([3, 3], |c, s, r| c.alltoallv(s, backwards(), r, [1; 3]), &["2..1", "Check the counts"]),
    ([1, 1], |c, s, r| c.sendrecv(s, 3, r, 0, 0), OUTSIDE),
    ([1, 1], |c, s, r| c.sendrecv(s, 0, r, 3, 0), OUTSIDE),
];

fn backwards() -> Counts {
    Counts::at([(0, 1), (2, 1), (2, 3)].map(|(start, end)| start..end))
}

#[test]
fn buffers_that_do_not_fit_together() {
    jobs([3]).run(async |mut comm| {
        for &([send, recv], call, words) in PAIRS {
            let (send, recv) = (vec![1; send], vec![2; recv]);
            assert_refused(call(&mut comm, send.clone(), recv.clone()), (send, recv), words);
            assert_usable(&mut comm);
        }
        let (four, uneven) = (|| vec![1; 4], &["has 4 elements", "3 ranks cannot share", "Pad it"]);
        assert_refused(comm.allgather_in_place(four()), four(), uneven);
        assert_refused(comm.alltoall_in_place(four()), four(), uneven);
        assert_refused(comm.reduce_scatter_in_place(four(), Sum), four(), uneven);
        comm.close().await.unwrap();
    });
}

#[test]
fn ranks_that_are_not_in_the_team() {
    jobs([3]).run(async |mut comm| {
        assert_refused(comm.broadcast(vec![1], 3), vec![1], OUTSIDE);
        assert_refused(comm.reduce(&mut [1], Sum, 3), &mut [1], OUTSIDE);
        assert_refused(comm.send(vec![1], 3, 0), vec![1], OUTSIDE);
        assert_refused(comm.recv(vec![1], 3, 0), vec![1], OUTSIDE);
        refused(comm.fanin(3), OUTSIDE);
        refused(comm.fanout(3), OUTSIDE);
        refused(comm.broadcast_bytes("", 3), OUTSIDE);
        refused(comm.broadcast_value(Some(&1), 3), OUTSIDE);
        refused(comm.send_bytes("", 3, 0), OUTSIDE);
        refused(comm.send_value(&1, 3, 0), OUTSIDE);
        refused(comm.recv_bytes(3, 0), OUTSIDE);
        refused(comm.recv_value::<u8>(3, 0), OUTSIDE);
        refused(comm.window(comm.alloc::<u8>(1).ok(), 3), OUTSIDE);
        refused(comm.subteam(&[0, 3]), OUTSIDE);
        refused(comm.subteam(&[1, 0, 1]), &["rank 1 is listed twice", "List each once"]);
        assert_usable(&mut comm);
        comm.close().await.unwrap();
    });
}

#[test]
fn elements_that_the_call_cannot_take() {
    jobs([2]).run(async |mut comm| {
        let words = &["BitAnd is for integers, not f32", "Use one of Sum, Prod"];
        assert_refused(comm.scan(vec![1_f32], BitAnd), vec![1.0], words);
        let words = &["Sum is not defined for [u8; 3]", "Operator::new"];
        assert_refused(comm.allreduce(vec![[1_u8; 3]], Sum), vec![[1; 3]], words);
        assert_refused(comm.broadcast(vec![()], 0), vec![()], &["0 bytes wide", "Use a type of"]);
        let (wide, first) = (vec![[1_u8; 20_000]], Operator::new("first", |first, _| first));
        assert_refused(
            comm.allreduce(wide.clone(), first),
            wide,
            &["20000 bytes wide", "Use a type"],
        );
        assert_usable(&mut comm);
    });
}

#[test]
fn a_refusal_keeps_its_place_behind_running_operations() {
    jobs([2]).run(async |mut comm| {
        let before = comm.allreduce(vec![1; 100_000], Sum);
        assert_refused(comm.broadcast(&mut [7], 2), &mut [7], &["root 2"]);
        assert_usable(&mut comm);
        assert!(before.await.unwrap() == [2; 100_000]);
    });
}

#[test]
fn absurd_sizes_are_errors() {
    for size in [0, usize::MAX] {
        assert_says(Comm::local(size).unwrap_err(), &["1 to 256 ranks", "unisono run"]);
    }
    let error = Comm::local(1).unwrap()[0].alloc::<u64>(usize::MAX).unwrap_err();
    assert_says(&error, &["u64", "more memory than this machine has"]);
}
