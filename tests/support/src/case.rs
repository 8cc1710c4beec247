//! One call of a collective: where its blocks lie, how to make it, and what it should give.

use std::ops::Range;

use strum::VariantArray;
use unisono::{Buffer, Comm, Counts, Element, Operator, Result, SendBuffer};

use crate::random::{number, repeated};

/// Inputs repeat after this many elements, so that long ones are quick to make and to fold. It is
/// a prime, and so no multiple of a length at which the crate cuts data.
const PERIOD: usize = 509;

#[derive(Clone, Copy, Debug, PartialEq, Hash, VariantArray)]
pub enum Form {
    Allreduce,
    AllreduceInto,
    Reduce,
    ReduceInto,
    ReduceScatter,
    ReduceScatterInPlace,
    ReduceScatterv,
    Scan,
    ExclusiveScan,
    Broadcast,
    Allgather,
    AllgatherInPlace,
    Allgatherv,
    Alltoall,
    AlltoallInPlace,
    Alltoallv,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
}
use Form::*;

impl Form {
    pub const ALL: &[Form] = Form::VARIANTS;
    pub const FOLDING: &[Form] = Form::ALL.split_at(Broadcast as usize).0;

    pub fn has_root(self) -> bool {
        matches!(self, Reduce | ReduceInto | Broadcast | Gather | Gatherv | Scatter | Scatterv)
    }

    pub fn is_in_place(self) -> bool {
        matches!(self, Allreduce | Reduce | Scan | ExclusiveScan | Broadcast)
            || matches!(self, ReduceScatterInPlace | AllgatherInPlace | AlltoallInPlace)
    }

    /// The length of a block at which the longest buffer has about `len` elements.
    pub fn block_for(self, len: usize, size: usize) -> usize {
        if let [Shape::Whole, Shape::Whole] = self.shapes() { len } else { len.div_ceil(size) }
    }

    /// The shapes of the send and the receive buffer.
    fn shapes(self) -> [Shape; 2] {
        use Shape::*;
        match self {
            Allreduce | AllreduceInto | Reduce | ReduceInto => [Whole, Whole],
            Scan | ExclusiveScan | Broadcast => [Whole, Whole],
            Allgather | Gather => [Whole, Even],
            Allgatherv | Gatherv => [Whole, Scattered],
            ReduceScatter | Scatter => [Even, Whole],
            ReduceScatterv | Scatterv => [Scattered, Whole],
            AllgatherInPlace => [Own, Even],
            ReduceScatterInPlace => [Even, Own],
            Alltoall | AlltoallInPlace => [Even, Even],
            Alltoallv => [Scattered, Scattered],
        }
    }
}

#[derive(Clone, Copy)]
enum Shape {
    /// A single block, which is the same for every peer.
    Whole,
    /// A block for each rank, in order.
    Even,
    /// The length of `Even`, but only this rank's own block is used, for every peer.
    Own,
    /// A block for each rank, in any order and with gaps.
    Scattered,
}

/// A buffer's length, and its block for or from each rank.
pub struct Layout {
    pub len: usize,
    pub blocks: Vec<Range<usize>>,
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Case {
    pub form: Form,
    pub size: usize,
    pub root: usize,
    /// The number of elements in a block. In a form with counts, this is the largest count.
    pub len: usize,
    pub seed: usize,
}

/// The elements that inputs are drawn from.
pub struct Values<T>(Vec<T>);

impl<T> Values<T> {
    /// `make` turns a random number into an element.
    pub fn new(make: impl Fn(usize) -> T) -> Values<T> {
        Values((0..16 * PERIOD).map(|index| make(number(index))).collect())
    }
}

impl Case {
    /// A case whose root depends on the seed.
    pub fn new(form: Form, size: usize, len: usize, seed: usize) -> Case {
        Case { form, size, root: number((form, len, seed)) % size, len, seed }
    }

    /// Counts are sparse, and in every other case one rank has none but zeros.
    fn count(&self, from: usize, to: usize) -> usize {
        let ends = match self.form {
            Allgatherv | Gatherv => [from, from],
            ReduceScatterv | Scatterv => [to, to],
            Alltoallv => [from, to],
            _ => return self.len,
        };
        match number((self, ends)) % 4 {
            _ if ends.contains(&(number(self) % (2 * self.size))) => 0,
            0 => 0,
            1 => number((ends, self)) % (self.len + 1),
            _ => self.len,
        }
    }

    /// The layouts of a rank's send and receive buffer.
    pub fn layouts(&self, rank: usize) -> [Layout; 2] {
        let [send, recv] = self.form.shapes();
        [
            self.layout(rank, send, &|peer| self.count(rank, peer)),
            self.layout(rank, recv, &|peer| self.count(peer, rank)),
        ]
    }

    fn layout(&self, rank: usize, shape: Shape, count: &dyn Fn(usize) -> usize) -> Layout {
        let Case { size, len, .. } = *self;
        let block = |rank| rank * len..(rank + 1) * len;
        match shape {
            Shape::Whole => Layout { len: count(rank), blocks: vec![0..count(rank); size] },
            Shape::Even => Layout { len: size * len, blocks: (0..size).map(block).collect() },
            Shape::Own => Layout { len: size * len, blocks: vec![block(rank); size] },
            Shape::Scattered => {
                let mut order = Vec::from_iter(0..size);
                order.sort_by_cached_key(|&peer| number((self, rank, peer)));
                let mut layout = Layout { len: self.seed % 3, blocks: vec![0..0; size] };
                for peer in order {
                    layout.blocks[peer] = layout.len..layout.len + count(peer);
                    layout.len += count(peer) + number((peer, rank, self)) % 4;
                }
                layout
            }
        }
    }

    /// A rank's send and receive buffer before the call. A call in place is given the second.
    pub fn inputs<T: Copy>(&self, rank: usize, values: &Values<T>) -> [Vec<T>; 2] {
        let [send, recv] = self.layouts(rank);
        [
            repeated(self.period(rank, false, values), send.len),
            repeated(self.period(rank, !self.form.is_in_place(), values), recv.len),
        ]
    }

    /// The elements that a rank's send buffer repeats, or a receive buffer that `is_apart` from it.
    fn period<'a, T>(&self, rank: usize, is_apart: bool, values: &'a Values<T>) -> &'a [T] {
        &values.0[number((self, rank, is_apart)) % (values.0.len() - PERIOD)..][..PERIOD]
    }

    /// The reference: a rank's receive buffer after the call. `fold` gets the ranks' elements in
    /// rank order.
    pub fn expected<T: Copy>(
        &self,
        rank: usize,
        values: &Values<T>,
        fold: &dyn Fn(&[T]) -> T,
    ) -> Vec<T> {
        let senders = match self.form {
            Reduce | ReduceInto | Gather | Gatherv if rank != self.root => 0..0,
            Broadcast | Scatter | Scatterv => self.root..self.root + 1,
            Scan => 0..rank + 1,
            ExclusiveScan => 0..rank,
            _ => 0..self.size,
        };
        // One period of the block that `from` sends to this rank.
        let sent_by = |from| {
            let layout = self.layout(from, self.form.shapes()[0], &|peer| self.count(from, peer));
            let (earlier, later) =
                self.period(from, false, values).split_at(layout.blocks[rank].start % PERIOD);
            [later, earlier].concat()
        };
        let [_, layout] = self.layouts(rank);
        let mut recv = repeated(self.period(rank, !self.form.is_in_place(), values), layout.len);
        if !Form::FOLDING.contains(&self.form) {
            for from in senders {
                fill(&mut recv[layout.blocks[from].clone()], &sent_by(from));
            }
        } else if !senders.is_empty() {
            let (blocks, into) = (Vec::from_iter(senders.map(sent_by)), &layout.blocks[rank]);
            let column = |index| Vec::from_iter(blocks.iter().map(|block| block[index]));
            let period = Vec::from_iter((0..into.len().min(PERIOD)).map(|it| fold(&column(it))));
            fill(&mut recv[into.clone()], &period);
        }
        recv
    }

    /// Makes the call, and returns what the two buffers then hold.
    pub async fn call<T: Element>(
        &self,
        comm: &mut Comm,
        send: impl SendBuffer<Item = T> + AsRef<[T]>,
        recv: impl Buffer<Item = T> + AsRef<[T]>,
        operator: Operator<T>,
    ) -> Result<[Vec<T>; 2]> {
        let (send, recv) = self.call_on(comm, send, recv, operator).await?;
        Ok([send.as_ref().to_vec(), recv.as_ref().to_vec()])
    }

    /// Makes the call, and returns the two buffers.
    pub async fn call_on<T: Element, S: SendBuffer<Item = T>, R: Buffer<Item = T>>(
        &self,
        comm: &mut Comm,
        send: S,
        recv: R,
        operator: Operator<T>,
    ) -> Result<(S, R)> {
        let [sent, received] = self.layouts(comm.rank()).map(|layout| Counts::at(layout.blocks));
        let root = self.root;
        if self.form.is_in_place() {
            let op = match self.form {
                Allreduce => comm.allreduce(recv, operator),
                Reduce => comm.reduce(recv, operator, root),
                ReduceScatterInPlace => comm.reduce_scatter_in_place(recv, operator),
                Scan => comm.scan(recv, operator),
                ExclusiveScan => comm.exclusive_scan(recv, operator),
                Broadcast => comm.broadcast(recv, root),
                AllgatherInPlace => comm.allgather_in_place(recv),
                _ => comm.alltoall_in_place(recv),
            };
            Ok((send, op.await?))
        } else {
            let op = match self.form {
                AllreduceInto => comm.allreduce_into(send, recv, operator),
                ReduceInto => comm.reduce_into(send, recv, operator, root),
                ReduceScatter => comm.reduce_scatter(send, recv, operator),
                ReduceScatterv => comm.reduce_scatterv(send, sent, recv, operator),
                Allgather => comm.allgather(send, recv),
                Allgatherv => comm.allgatherv(send, recv, received),
                Alltoall => comm.alltoall(send, recv),
                Alltoallv => comm.alltoallv(send, sent, recv, received),
                Gather => comm.gather(send, recv, root),
                Gatherv => comm.gatherv(send, recv, received, root),
                Scatter => comm.scatter(send, recv, root),
                _ => comm.scatterv(send, sent, recv, root),
            };
            op.await
        }
    }
}

fn fill<T: Copy>(block: &mut [T], period: &[T]) {
    block.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
}

/// Fails at the first element whose bits differ.
#[track_caller]
pub fn assert_same<T: Element>(found: &[T], expected: &[T], context: impl std::fmt::Debug) {
    let [found, expected] = [found, expected].map(bytemuck::cast_slice::<T, u8>);
    assert_eq!(found.len(), expected.len(), "{context:?}");
    if found != expected {
        let pairs = found.chunks(size_of::<T>()).zip(expected.chunks(size_of::<T>()));
        let (index, pair) = pairs.enumerate().find(|(_, (a, b))| a != b).unwrap();
        panic!("{context:?}: element {index} is {:02x?}, not {:02x?}", pair.0, pair.1);
    }
}
