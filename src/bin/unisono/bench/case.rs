//! The operations that can be timed: their buffers, their calls and their right results.

use std::fmt::{self, Display};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use unisono::Reduce::Sum;
use unisono::raw::{Collective, Descriptor, ElementType};
use unisono::{Buffer, Comm, Counts, Op};

use super::element::Type;
use super::method::Bench;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Operation {
    Allreduce,
    /// The same, under the name of MPI's nonblocking form, for comparisons
    Iallreduce,
    Reduce,
    ReduceScatter,
    ReduceScatterv,
    Scan,
    ExclusiveScan,
    Broadcast,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    /// To the next rank and from the one before
    Sendrecv,
    /// A round trip between each even rank and the next
    Pingpong,
    /// One of a stream of messages from each even rank to the next
    Oneway,
    Barrier,
    Fanin,
    Fanout,
    /// Into two teams, which are then dropped
    Split,
    All,
}

use Operation::*;

impl Operation {
    pub fn expand(self) -> impl Iterator<Item = Operation> {
        let is_meant = move |it: &Operation| {
            if self == All { !matches!(it, All | Iallreduce) } else { *it == self }
        };
        Operation::value_variants().iter().copied().filter(is_meant)
    }

    pub fn has_data(self) -> bool {
        !matches!(self, Barrier | Fanin | Fanout | Split)
    }

    pub fn is_collective_with_data(self) -> bool {
        self.has_data() && !matches!(self, Iallreduce | Sendrecv | Pingpong | Oneway)
    }

    /// An operation that works in place uses only the buffer `recv`.
    pub fn works_in_place(self) -> bool {
        matches!(self, Allreduce | Iallreduce | Reduce | Scan | ExclusiveScan | Broadcast)
    }
}

impl Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("none is skipped").get_name())
    }
}

/// A function that makes the call, by the buffers that it takes. A `usize` argument is the root.
pub enum Call<B> {
    InPlace(CallOn<B>),
    Pair(CallOn<(B, B)>),
    /// A send and a receive, in the order that [`Case::turns`] gives.
    Messages(CallOn<B>, CallOn<B>),
    Signal(fn(&mut Comm, usize) -> Op<()>),
    Team(fn(&mut Comm) -> Op<Comm>),
}

type CallOn<B> = fn(&mut Comm, B, &Case, usize) -> Op<B>;

fn barrier(comm: &mut Comm, _: usize) -> Op<()> {
    comm.barrier()
}

/// One operation at one size.
pub struct Case {
    pub operation: Operation,
    pub element: Type,
    element_type: ElementType,
    rank: usize,
    size: usize,
    /// Where each rank's block starts, and where the last one ends.
    starts: Vec<usize>,
    /// The lengths of the ranks' blocks. Without `--skew` they are equal, so that a v-form such as
    /// `allgatherv` can be compared with its plain form.
    counts: Counts,
    /// The counts that this rank receives in an alltoallv.
    incoming: Counts,
    pub send_len: usize,
    pub recv_len: usize,
}

impl Case {
    pub fn new(operation: Operation, len: usize, bench: &Bench) -> Case {
        let Bench { ref comm, element, is_skewed, .. } = *bench;
        let (rank, size) = (comm.rank(), comm.size());
        let has_counts =
            matches!(operation, Allgatherv | Gatherv | ReduceScatterv | Scatterv | Alltoallv);
        let start = |rank: usize| match is_skewed && has_counts {
            true => len / size * rank * rank / size,
            false => len / size * rank,
        };
        let starts: Vec<_> = (0..=size).map(start).collect();
        let blocks: Vec<_> = starts.array_windows().map(|[start, end]| end - start).collect();
        let (block, total) = (blocks[rank], starts[size]);
        let (send_len, recv_len) = match operation {
            Allgather | Allgatherv | Gather | Gatherv => (block, total),
            ReduceScatter | ReduceScatterv | Scatter | Scatterv => (total, block),
            Alltoall | Alltoallv => (total, block * size),
            Sendrecv | Pingpong | Oneway => (len, len),
            _ => (0, len),
        };
        let (counts, incoming) = (blocks.into(), vec![block; size].into());
        let element_type = element.element_type();
        Case {
            operation,
            element,
            element_type,
            rank,
            size,
            starts,
            counts,
            incoming,
            send_len,
            recv_len,
        }
    }

    /// The typed method if the elements are `f32`, and otherwise the untyped call.
    pub fn typed_call<B: Buffer<Item = f32>>(&self) -> Call<B> {
        use Call::*;
        match self.operation {
            _ if self.element != Type::F32 => self.untyped_call(),
            Allreduce | Iallreduce => InPlace(|comm, buffer, _, _| comm.allreduce(buffer, Sum)),
            Reduce => InPlace(|comm, buffer, _, root| comm.reduce(buffer, Sum, root)),
            Scan => InPlace(|comm, buffer, _, _| comm.scan(buffer, Sum)),
            ExclusiveScan => InPlace(|comm, buffer, _, _| comm.exclusive_scan(buffer, Sum)),
            Broadcast => InPlace(|comm, buffer, _, root| comm.broadcast(buffer, root)),
            Barrier | Fanin | Fanout | Split | All => self.untyped_call(),
            ReduceScatter => Pair(|comm, (send, recv), _, _| comm.reduce_scatter(send, recv, Sum)),
            ReduceScatterv => Pair(|comm, (send, recv), case, _| {
                comm.reduce_scatterv(send, &case.counts, recv, Sum)
            }),
            Allgather => Pair(|comm, (send, recv), _, _| comm.allgather(send, recv)),
            Allgatherv => {
                Pair(|comm, (send, recv), case, _| comm.allgatherv(send, recv, &case.counts))
            }
            Alltoall => Pair(|comm, (send, recv), _, _| comm.alltoall(send, recv)),
            Alltoallv => Pair(|comm, (send, recv), case, _| {
                comm.alltoallv(send, &case.counts, recv, &case.incoming)
            }),
            Gather => Pair(|comm, (send, recv), _, root| comm.gather(send, recv, root)),
            Gatherv => {
                Pair(|comm, (send, recv), case, root| comm.gatherv(send, recv, &case.counts, root))
            }
            Scatter => Pair(|comm, (send, recv), _, root| comm.scatter(send, recv, root)),
            Scatterv => {
                Pair(|comm, (send, recv), case, root| comm.scatterv(send, &case.counts, recv, root))
            }
            Pingpong | Oneway => Messages(
                |comm, send, case, _| comm.send(send, case.rank ^ 1, 0),
                |comm, recv, case, _| comm.recv(recv, case.rank ^ 1, 0),
            ),
            Sendrecv => Pair(|comm, (send, recv), _, _| {
                let (rank, size) = (comm.rank(), comm.size());
                comm.sendrecv(send, (rank + 1) % size, recv, (rank + size - 1) % size, 0)
            }),
        }
    }

    /// The call through a descriptor. Operations without data use their own methods all the same.
    pub fn untyped_call<B: Buffer>(&self) -> Call<B> {
        match self.operation {
            Barrier | All => Call::Signal(barrier),
            Fanin => Call::Signal(Comm::fanin),
            Fanout => Call::Signal(Comm::fanout),
            Split => Call::Team(|comm| comm.split(comm.rank() as u32 % 2, 0)),
            Pingpong | Oneway => Call::Messages(
                |comm, send, case, _| {
                    comm.issue_on(
                        Descriptor::send(case.rank ^ 1, 0).element(case.element_type),
                        send,
                    )
                },
                |comm, recv, case, _| {
                    comm.issue_on(
                        Descriptor::recv(case.rank ^ 1, 0).element(case.element_type),
                        recv,
                    )
                },
            ),
            operation if operation.works_in_place() => Call::InPlace(|comm, buffer, case, root| {
                comm.issue_on(case.descriptor(root), buffer)
            }),
            _ => Call::Pair(|comm, (send, recv), case, root| {
                comm.issue_on_pair(case.descriptor(root), send, recv)
            }),
        }
    }

    /// The descriptor of an operation with data, but for its buffers.
    fn descriptor(&self, root: usize) -> Descriptor<'_> {
        let (rank, size, counts) = (self.rank, self.size, &self.counts);
        let new = Descriptor::collective;
        let call = match self.operation {
            Allreduce | Iallreduce => new(Collective::Allreduce).operator(Sum),
            Reduce => new(Collective::Reduce).operator(Sum).root(root),
            Scan => new(Collective::Scan).operator(Sum),
            ExclusiveScan => new(Collective::ExclusiveScan).operator(Sum),
            Broadcast => new(Collective::Broadcast).root(root),
            ReduceScatter => new(Collective::ReduceScatter).operator(Sum),
            ReduceScatterv => new(Collective::ReduceScatterv).operator(Sum).send_counts(counts),
            Allgather => new(Collective::Allgather),
            Allgatherv => new(Collective::Allgatherv).recv_counts(counts),
            Alltoall => new(Collective::Alltoall),
            Alltoallv => new(Collective::Alltoallv).send_counts(counts).recv_counts(&self.incoming),
            Gather => new(Collective::Gather).root(root),
            Gatherv => new(Collective::Gatherv).root(root).recv_counts(counts),
            Scatter => new(Collective::Scatter).root(root),
            Scatterv => new(Collective::Scatterv).root(root).send_counts(counts),
            Sendrecv => Descriptor::sendrecv((rank + 1) % size, (rank + size - 1) % size, 0),
            Barrier | Fanin | Fanout | Split | All | Pingpong | Oneway => {
                unreachable!("{} is not one call with data", self.operation)
            }
        };
        call.element(self.element_type)
    }

    /// This rank's calls in a ping-pong or a one-way message: true for a send, false for a receive.
    #[inline]
    pub fn turns(&self) -> &'static [bool] {
        match (self.operation, self.rank % 2) {
            _ if self.rank ^ 1 == self.size => &[],
            (Pingpong, 0) => &[true, false],
            (Pingpong, _) => &[false, true],
            (_, 0) => &[true],
            _ => &[false],
        }
    }

    /// What `rank` starts with at `index`, for the call that is checked.
    pub fn input(rank: usize, index: usize) -> f32 {
        ((rank * 7 + index) % 97) as f32
    }

    /// Checks the result of a call on [`input`](Self::input).
    pub fn check(&self, recv: &[f32], root: usize) -> Result<()> {
        let Case { rank, size, ref starts, .. } = *self;
        let (start, block) = (starts[rank], starts[rank + 1] - starts[rank]);
        let owner = |index| starts.partition_point(|&start| start <= index) - 1;
        let sum = |ranks, index| (0..ranks).map(|rank| Case::input(rank, index)).sum();
        let expected = |index: usize| match self.operation {
            Reduce if rank != root => Case::input(rank, index),
            ExclusiveScan if rank == 0 => Case::input(rank, index),
            Gather | Gatherv if rank != root => 0.0,
            Scan => sum(rank + 1, index),
            ExclusiveScan => sum(rank, index),
            ReduceScatter | ReduceScatterv => sum(size, start + index),
            Broadcast => Case::input(root, index),
            Allgather | Allgatherv | Gather | Gatherv => {
                Case::input(owner(index), index - starts[owner(index)])
            }
            Alltoall | Alltoallv => Case::input(index / block, start + index % block),
            Scatter | Scatterv => Case::input(root, start + index),
            Sendrecv => Case::input((rank + size - 1) % size, index),
            Pingpong | Oneway if self.turns().contains(&false) => Case::input(rank ^ 1, index),
            Pingpong | Oneway => 0.0,
            _ => sum(size, index),
        };
        let roundings = size.ilog2() as f32 + 1.0;
        for (index, got) in recv.iter().enumerate() {
            let expected = expected(index);
            let is_right = (got - expected).abs() <= expected * self.element.epsilon() * roundings;
            ensure!(
                is_right,
                "WRONG RESULT on rank {rank}: element {index} is {got}, not {expected}"
            );
        }
        Ok(())
    }
}
