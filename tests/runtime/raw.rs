//! Untyped calls through `unisono::raw`.

use std::sync::Arc;

use common::process::eventually;
use common::{assert_says, jobs, ring};
use unisono::raw::{Collective, Descriptor, ElementType, RawBuffer};
use unisono::{Comm, Counts, Error, Reduce, bf16};

/// Memory that Rust's types know nothing of, as a tensor of another language would be.
struct Foreign {
    words: *mut [i64],
    /// The guards of the buffers that are in use are clones of this.
    users: Arc<()>,
}

impl Foreign {
    fn new(words: Vec<i64>) -> Foreign {
        Foreign { words: Box::into_raw(words.into()), users: Arc::default() }
    }

    fn buffer(&self) -> RawBuffer {
        // SAFETY: the memory is never freed, and `read` waits until no guard is left.
        unsafe { RawBuffer::host(self.words.cast(), 8 * self.words.len(), self.users.clone()) }
    }

    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.users) > 1
    }

    fn read(&self) -> Vec<i64> {
        assert!(!self.is_in_use(), "a guard has outlived its call");
        // SAFETY: no call has the memory.
        unsafe { &*self.words }.to_vec()
    }
}

fn of_i64(call: Descriptor) -> Descriptor {
    call.element(ElementType::of::<i64>())
}

fn collective(kind: Collective) -> Descriptor<'static> {
    of_i64(Descriptor::collective(kind))
}

/// Makes a call untyped on even ranks and typed on odd ones, then the other way round, and compares
/// what the two leave in the receive buffer. `send` is absent for a call in place.
async fn compare<'a>(
    comm: &mut Comm,
    (send, recv): (Option<usize>, usize),
    untyped: impl Fn() -> Descriptor<'a>,
    typed: impl AsyncFn(&mut Comm, &[i64], &mut [i64]) -> unisono::Result<()>,
) {
    let rank = comm.rank();
    let input = |len, base| Vec::from_iter((0..len).map(|it| (base + 1000 * rank + it) as i64));
    let mut results = Vec::new();
    for turn in 0..2 {
        let (source, mut result) = (input(send.unwrap_or(0), 1), input(recv, 500));
        if (rank + turn).is_multiple_of(2) {
            let (source, target) = (Foreign::new(source), Foreign::new(result));
            let call = match send {
                Some(_) => untyped().buffers(source.buffer(), target.buffer()),
                None => untyped().buffer(target.buffer()),
            };
            comm.issue(call).await.unwrap();
            result = target.read();
        } else {
            typed(comm, &source, &mut result).await.unwrap();
        }
        results.push(result);
    }
    assert!(results[0] == results[1], "{:?}", untyped());
}

#[test]
fn every_untyped_call_pairs_with_its_typed_form_and_gives_the_same_result() {
    use Collective as C;
    use Reduce::{Max, Sum};
    jobs([3]).run(async |mut comm| {
        let (rank, (next, previous)) = (comm.rank(), ring(&comm));
        macro_rules! rows {
            ($($lengths:expr, $call:expr, |$send:pat_param, $recv:ident| $method:ident $arguments:tt;)*) => {$(
                compare(&mut comm, $lengths, || $call, async |comm, $send, $recv| {
                    comm.$method $arguments.await.map(drop)
                }).await;
            )*};
        }
        // The first length takes the fast path, and the second the engine.
        for n in [2, 40_000] {
            let (counts, own) = (Counts::from([n, 0, 2 * n]), [n, 0, 2 * n][rank]);
            let incoming = Counts::from([own; 3]);
            rows! {
                (None, n), collective(C::Broadcast).root(1), |_, r| broadcast(r, 1);
                (None, n), collective(C::Reduce).operator(Sum).root(2), |_, r| reduce(r, Sum, 2);
                (Some(n), n), collective(C::Reduce).operator(Max).root(0), |s, r| reduce_into(s, r, Max, 0);
                (None, n), collective(C::Allreduce).operator(Sum), |_, r| allreduce(r, Sum);
                (Some(n), n), collective(C::Allreduce).operator(Max), |s, r| allreduce_into(s, r, Max);
                (None, n), collective(C::Scan).operator(Sum), |_, r| scan(r, Sum);
                (None, n), collective(C::ExclusiveScan).operator(Sum), |_, r| exclusive_scan(r, Sum);
                (Some(n), 3 * n), collective(C::Allgather), |s, r| allgather(s, r);
                (None, 3 * n), collective(C::Allgather), |_, r| allgather_in_place(r);
                (Some(own), 3 * n), collective(C::Allgatherv).recv_counts(&counts), |s, r| allgatherv(s, r, &counts);
                (Some(3 * n), n), collective(C::ReduceScatter).operator(Sum), |s, r| reduce_scatter(s, r, Sum);
                (None, 3 * n), collective(C::ReduceScatter).operator(Sum), |_, r| reduce_scatter_in_place(r, Sum);
                (Some(3 * n), own), collective(C::ReduceScatterv).operator(Sum).send_counts(&counts),
                    |s, r| reduce_scatterv(s, &counts, r, Sum);
                (Some(n), 3 * n), collective(C::Gather).root(1), |s, r| gather(s, r, 1);
                (Some(own), 3 * n), collective(C::Gatherv).root(2).recv_counts(&counts), |s, r| gatherv(s, r, &counts, 2);
                (Some(3 * n), n), collective(C::Scatter).root(1), |s, r| scatter(s, r, 1);
                (Some(3 * n), own), collective(C::Scatterv).root(0).send_counts(&counts), |s, r| scatterv(s, &counts, r, 0);
                (Some(3 * n), 3 * n), collective(C::Alltoall), |s, r| alltoall(s, r);
                (None, 3 * n), collective(C::AlltoallInPlace), |_, r| alltoall_in_place(r);
                (Some(3 * n), 3 * own), collective(C::Alltoallv).send_counts(&counts).recv_counts(&incoming),
                    |s, r| alltoallv(s, &counts, r, &incoming);
                (Some(n), n), of_i64(Descriptor::sendrecv(next, previous, 7)), |s, r| sendrecv(s, next, r, previous, 7);
            }
            let (source, target) = (Foreign::new(vec![rank as i64; n]), Foreign::new(vec![-1; n]));
            let sent = comm.issue(of_i64(Descriptor::send(next, 8)).buffer(source.buffer()));
            comm.issue(of_i64(Descriptor::recv(previous, 8)).buffer(target.buffer())).await.unwrap();
            sent.await.unwrap();
            assert!(target.read() == vec![previous as i64; n] && !source.is_in_use());
        }
        let signals = match rank {
            0 => [comm.barrier(), comm.fanin(1), comm.fanout(2)],
            _ => [
                comm.issue(Descriptor::collective(C::Barrier)),
                comm.issue(Descriptor::collective(C::Fanin).root(1)),
                comm.issue(Descriptor::collective(C::Fanout).root(2)),
            ],
        };
        futures::future::try_join_all(signals).await.unwrap();
        comm.close().await.unwrap();
    });
}

#[test]
fn the_descriptor_and_not_the_buffer_gives_the_element_type() {
    let mut comms = Comm::local(2).unwrap();
    let call = || {
        let call = Descriptor::collective(Collective::Allreduce);
        call.element(ElementType::of::<bf16>()).operator(Reduce::Sum)
    };
    let bytes = |value| bf16::from_f32(value).to_ne_bytes().repeat(3);
    let mut borrowed = bytes(1.5);
    let first = comms[0].issue_on(call(), &mut borrowed);
    let second = comms[1].issue_on_pair(call(), vec![bf16::from_f32(2.0); 3], bytes(0.0));
    assert_eq!((&*first.wait().unwrap(), second.wait().unwrap().1), (&bytes(3.5), bytes(3.5)));
}

#[test]
fn a_guard_is_kept_while_its_detached_call_runs_and_dropped_when_that_ends() {
    let mut comms = Comm::local(2).unwrap();
    let tensor = Foreign::new(vec![1; 100_000]);
    let sum = || collective(Collective::Allreduce).operator(Reduce::Sum);
    drop(comms[0].issue(sum().buffer(tensor.buffer())));
    assert!(tensor.is_in_use());
    comms[1].issue(sum().buffer(vec![2_i64; 100_000].into())).wait().unwrap();
    eventually("the guard is dropped", || !tensor.is_in_use());
    assert!(tensor.read() == [3; 100_000]);
}

#[test]
fn a_malformed_descriptor_is_refused_and_the_team_goes_on() {
    use Collective::{Allgather, Allgatherv, Allreduce, Alltoall, Barrier, Broadcast, Scan};
    let mut comm = Comm::local(1).unwrap().remove(0);
    let (tensor, other, counts) = (Foreign::new(vec![1; 4]), Foreign::new(vec![0; 4]), [4].into());
    let (one, two) = (|| tensor.buffer(), || other.buffer());
    let sum = |kind| collective(kind).operator(Reduce::Sum);
    for (call, says) in [
        (sum(Allreduce), "the number of buffers is 0. Give it one or two"),
        (sum(Scan).buffers(one(), two()), "the number of buffers is 2. Give it one"),
        (collective(Alltoall).buffer(one()), "the number of buffers is 1. Give it two"),
        (collective(Barrier).buffer(one()), "the number of buffers is 1. Give it none"),
        (of_i64(Descriptor::sendrecv(0, 0, 0)).buffer(one()), "Give it two"),
        (Descriptor::send(0, 0).buffer(one()), "it has no element type"),
        (collective(Barrier), "it takes no element type"),
        (collective(Allreduce).buffer(one()), "it has no operator"),
        (sum(Allgather).buffer(one()), "it takes no operator"),
        (collective(Broadcast).buffer(one()), "it has no root"),
        (sum(Allreduce).root(0).buffer(one()), "it takes no root"),
        (collective(Allgatherv).buffers(one(), two()), "it has no recv counts"),
        (collective(Allgatherv).send_counts(&counts).buffers(one(), two()), "takes no send counts"),
        (sum(Allreduce).buffers(one(), one()), "send and recv overlap"),
        (sum(Allreduce).buffer(vec![0_u8; 9].into()), "9 bytes. It needs a multiple of 8"),
        (collective(Scan).operator(Reduce::MinLoc).buffer(one()), "MinLoc is for Located values"),
        (collective(Broadcast).root(1).buffer(one()), "root 1 is not in this team"),
        (of_i64(Descriptor::recv(1, 0)).buffer(one()), "rank 1 is not in this team"),
    ] {
        let error = comm.issue(call.label("train.py:12")).wait().unwrap_err();
        assert!(matches!(error, Error::InvalidArgument { .. }), "{error}");
        assert_says(&error, &["at train.py:12", says]);
    }
    // SAFETY: an empty buffer has no bytes to be valid.
    let empty = unsafe { RawBuffer::host(std::ptr::null_mut(), 0, ()) };
    comm.issue(sum(Allreduce).buffer(empty)).wait().unwrap();
    assert_eq!((tensor.read(), other.read()), (vec![1; 4], vec![0; 4]));
}

#[test]
fn a_mismatch_shows_each_ranks_label_or_line() {
    let mut comms = Comm::local(2).unwrap();
    let call = || collective(Collective::Allgather).buffer(vec![0_i64; 2].into());
    let ops = [comms[0].issue(call().label("train.py:12")), comms[1].issue(call().root(0))];
    let barrier = comms[1].barrier();
    let [labelled, refused] = ops.map(|op| op.wait().unwrap_err());
    assert_says(&refused, &["it takes no root", file!()]);
    assert!(matches!(labelled, Error::Mismatch { .. }), "{labelled}");
    assert_says(&labelled, &["allgather(1 × i64)", "at train.py:12", file!()]);
    barrier.wait().unwrap_err();
}

#[test]
fn a_rank_that_withdraws_keeps_its_next_call_from_pairing_with_the_one_it_missed() {
    jobs([2]).run(async |mut comm| {
        comm.withdraw();
        assert_eq!(comm.allreduce(vec![1], Reduce::Sum).await.unwrap(), [2]);
        if comm.rank() == 0 {
            comm.withdraw();
        }
        let error = comm.allreduce(vec![1], Reduce::Sum).await.unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        assert_says(&error, &["a collective with bad arguments", file!()]);
    });
}

#[test]
fn an_untyped_receive_from_any_rank_tells_its_sender_and_its_bytes() {
    let mut comms = Comm::local(3).unwrap();
    let tensor = Foreign::new(vec![0; 3]);
    let receiving = comms[0].issue_recv(of_i64(Descriptor::recv_any(4)).buffer(tensor.buffer()));
    assert!(!receiving.is_finished());
    comms[2].send(vec![7_i64, 8], 0, 4).wait().unwrap();
    let message = receiving.wait().unwrap();
    assert_eq!((message.from, message.len, tensor.read()), (2, 16, vec![7, 8, 0]));
    let error = comms[0].issue_recv(Descriptor::collective(Collective::Barrier)).wait();
    assert_says(error.unwrap_err(), &["barrier", "it is no receive"]);
}

#[test]
fn foreign_bytes_within_a_shared_buffer_give_the_right_result_at_any_offset() {
    jobs([2]).run(async |mut comm| {
        let (len, rank) = (1 << 18, comm.rank());
        // The second buffer lies in a later arena of the segment.
        for total in [len + 9, 3 << 20] {
            let (mut memory, start) = (comm.alloc::<i64>(total).unwrap(), total - len - 3 * rank);
            memory[start..].iter_mut().zip(0..).for_each(|(word, index)| *word = index);
            let address = memory[start..].as_mut_ptr().cast();
            // SAFETY: `memory` is not touched until the call has ended.
            let buffer = unsafe { RawBuffer::host(address, 8 * len, ()) };
            let call = collective(Collective::Allreduce).operator(Reduce::Sum);
            comm.issue(call.buffer(buffer)).await.unwrap();
            assert!(memory[start..][..len].iter().zip(0..).all(|(&sum, index)| sum == 2 * index));
        }
    });
}

#[test]
fn only_the_members_make_a_prepared_subteam_and_its_errors_name_ranks_of_the_job() {
    jobs([3]).run(async |mut comm| {
        let rank = comm.rank();
        if rank == 1 {
            assert_says(comm.prepare_subteam(&[2, 0]).unwrap_err(), &["not among the ranks"]);
        } else {
            let prepared = comm.prepare_subteam(&[2, 0]).unwrap();
            comm.sendrecv(vec![0_u8], 2 - rank, vec![0], 2 - rank, 0).await.unwrap();
            let mut team = prepared.form(1).unwrap();
            let ranks = team.allgather(vec![rank; 5000], vec![9; 10_000]).await.unwrap().1;
            assert_eq!([ranks[0], ranks[9999]], [2, 0]);
            team.attribute_to("train.py:7");
            let error = team.allreduce(vec![0; rank + 1], Reduce::Sum).await.unwrap_err();
            assert_says(&error, &["rank 2 called", "train.py:7"]);
        }
        comm.barrier().await.unwrap();
    });
}
