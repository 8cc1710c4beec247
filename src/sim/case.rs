//! One collective call across a simulated team, checked against a plain sequential reference.

use std::collections::HashMap;
use std::ops::Range;

use futures::FutureExt;
use parking_lot::Mutex;

use super::cluster::Cluster;
use super::fold::{Element, Fold, elements};
use super::hierarchy::{HostOf, SimulatedLevel, SubgroupTree};
use super::memory::Memory;
use super::model::{Model, Time};
use super::{Failure, simulate};
use crate::buffer::{Blocks, Span};
use crate::call::Collective::*;
use crate::call::{Call, Collective};
use crate::coll::algo;
use crate::coll::hier::IntraHost;
use crate::random::{Random, scramble};
use crate::select::PodAllreduce;
use crate::select::{Algorithm, HierarchyForm, Interface, Link};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub algorithm: Algorithm,
    pub size: usize,
    /// If present, the call is hierarchical, and `algorithm`'s segment is the length of a slice.
    pub hierarchy: Option<(HierarchyForm, &'static [HostOf])>,
    /// If present, the hosts of `hierarchy` are treated as pods of GPUs.
    pub pods: Option<PodAllreduce>,
    pub root: usize,
    /// Elements in a vector or an even block, and the most in a listed one.
    pub count: usize,
    /// Rank `r` works in place, if the collective allows it, where bit `r % 64` is set.
    pub in_place: u64,
    /// A rank whose listed blocks are all empty.
    pub idle: Option<usize>,
    pub fold: Fold,
    pub folds_once: bool,
    pub model: Model,
    /// What the selector takes the network for, when it chooses the hierarchy's algorithms.
    pub link: Link,
    /// Fixes the data and the listed blocks.
    pub seed: u64,
    /// Fixes the order of events.
    pub schedule: u64,
}

/// The results of a simulation.
pub struct Outcome {
    /// When each rank entered and left.
    pub times_in_call: Vec<Range<Time>>,
    /// The most scratch that any rank took.
    pub scratch: usize,
    /// Each rank's output blocks, end to end.
    pub outputs: Vec<Vec<u8>>,
    /// The bytes sent from one rank to another.
    pub traffic: HashMap<(usize, usize), usize>,
}

impl Outcome {
    pub fn time(&self) -> Time {
        self.times_in_call.iter().map(|time| time.end).max().unwrap_or(0)
    }
}

/// How a rank's input or output is divided.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Nothing,
    Vector,
    Even,
    Listed,
}

impl Case {
    pub fn new(collective: Collective, algorithm: Algorithm, size: usize, count: usize) -> Case {
        Case {
            collective,
            algorithm,
            size,
            hierarchy: None,
            pods: None,
            root: 0,
            count,
            in_place: 0,
            idle: None,
            fold: Fold::Sum,
            folds_once: false,
            model: Model::FABRIC,
            link: Interface::Rdma(100_000).link(),
            seed: 0,
            schedule: 0,
        }
    }

    pub fn width(&self) -> usize {
        if self.collective.folds() { size_of::<Element>() } else { 2 }
    }

    /// Runs the call, and panics unless every rank ends with what the reference says.
    pub fn check(&self) -> Outcome {
        let (calls, mut memories) = self.lay_out(false);
        let mut inputs: Vec<Vec<Vec<u8>>> = Vec::new();
        for (rank, call) in calls.iter().enumerate() {
            let blocks = self.blocks(&call.input, self.shapes(rank)[0]).enumerate();
            let fill = blocks.map(|(block, span)| {
                let data = self.data(rank, block, span.len);
                memories[rank].store(span, &data);
                data
            });
            inputs.push(fill.collect());
        }
        let outcome =
            self.run(&calls, memories).unwrap_or_else(|why| panic!("{why:?} in {self:?}"));
        let mut folded = HashMap::new();
        for (rank, output) in outcome.outputs.iter().enumerate() {
            let expected = self.reference(rank, &inputs, &mut folded);
            let agrees = if self.collective.folds() && !self.folds_once {
                let mut pairs = elements(output).iter().zip(elements(&expected));
                output.len() == expected.len() && pairs.all(|(&a, &b)| self.fold.agree(a, b))
            } else {
                *output == expected
            };
            assert!(agrees, "rank {rank} has {output:?}, not {expected:?}, in {self:?}");
        }
        outcome
    }

    /// Runs the call without data, for its time and its scratch.
    pub fn measure(&self) -> Outcome {
        let (calls, memories) = self.lay_out(true);
        self.run(&calls, memories).unwrap_or_else(|why| panic!("{why:?} in {self:?}"))
    }

    pub fn run(&self, calls: &[Call], memories: Vec<Memory>) -> Result<Outcome, Failure> {
        let cluster = Mutex::new(Cluster::new(memories, self.model, self.fold, self.schedule));
        cluster.lock().counts_hosts = self.hierarchy.is_some();
        let hierarchy = self
            .hierarchy
            .map(|(form, it)| (form, SubgroupTree::new((0..self.size).collect(), it)));
        simulate(&cluster, |context| {
            let call = &calls[context.rank];
            match &hierarchy {
                &Some((form, ref tree)) => async move {
                    let (rank, pods, slice) = (context.rank, self.pods, self.algorithm.segment);
                    let (is_mean, pools) = (self.fold == Fold::Mean, &<[_; 4]>::default());
                    let link = self.link;
                    SimulatedLevel { context, tree, rank, form, pods, link, slice, is_mean, pools }
                        .run(call)
                        .await
                }
                .boxed_local(),
                None => {
                    async move { algo::run(&context, call, self.algorithm).await }.boxed_local()
                }
            }
        })?;
        let Cluster { ranks, traffic, .. } = cluster.into_inner();
        let mut outcome =
            Outcome { times_in_call: Vec::new(), scratch: 0, outputs: Vec::new(), traffic };
        for (rank, mut state) in ranks.into_iter().enumerate() {
            let blocks = self.blocks(&calls[rank].output, self.shapes(rank)[1]);
            let output: Result<Vec<_>, _> = blocks.map(|span| state.memory.load(span)).collect();
            outcome.outputs.push(output.map_err(|what| Failure::Misuse { rank, what })?.concat());
            outcome.times_in_call.push(state.entered..state.clock);
            outcome.scratch = outcome.scratch.max(state.scratch);
        }
        Ok(outcome)
    }

    /// Each rank's call, and its memory, in which only the output may be written.
    pub fn lay_out(&self, is_timing_only: bool) -> (Vec<Call>, Vec<Memory>) {
        let lay_out = |rank| {
            let mut memory = Memory::new(is_timing_only);
            let shapes = self.shapes(rank);
            let mut input = self.buffer(&mut memory, shapes[0], rank, |peer| (rank, peer));
            let mut output = self.buffer(&mut memory, shapes[1], rank, |peer| (peer, rank));
            let in_place = self.in_place >> (rank % 64) & 1 == 1;
            match (self.collective, shapes) {
                (Broadcast | Scan | ExclusiveScan | AlltoallInPlace, _) => output = input.clone(),
                (_, [Shape::Vector, Shape::Vector]) if in_place => output = input.clone(),
                (_, [Shape::Vector, Shape::Even | Shape::Listed]) if in_place => {
                    input = Blocks::single(output.get(rank));
                }
                (_, [Shape::Even | Shape::Listed, Shape::Vector]) if in_place => {
                    output = Blocks::single(input.get(rank));
                }
                _ => {}
            }
            if !(is_timing_only || self.collective == Broadcast && rank == self.root) {
                self.blocks(&output, shapes[1]).for_each(|span| memory.allow_writing(span));
            }
            let Case { collective, root, folds_once, .. } = *self;
            let call = Call::moving(collective, root, input, output);
            (Call { width: self.width(), folds_once, ..call }, memory)
        };
        (0..self.size).map(lay_out).unzip()
    }

    /// The shapes of a rank's input and output.
    fn shapes(&self, rank: usize) -> [Shape; 2] {
        use Shape::*;
        let at_root = |shape| if rank == self.root { shape } else { Nothing };
        match self.collective {
            Barrier | Fanin | Fanout => [Nothing, Nothing],
            Broadcast | Allreduce | Scan | ExclusiveScan => [Vector, Vector],
            Reduce => [Vector, at_root(Vector)],
            Allgather => [Vector, Even],
            Allgatherv => [Vector, Listed],
            ReduceScatter => [Even, Vector],
            ReduceScatterv => [Listed, Vector],
            Gather => [Vector, at_root(Even)],
            Gatherv => [Vector, at_root(Listed)],
            Scatter => [at_root(Even), Vector],
            Scatterv => [at_root(Listed), Vector],
            Alltoall | AlltoallInPlace => [Even, Even],
            Alltoallv => [Listed, Listed],
        }
    }

    /// The bytes that go from one rank to another. About half of all listed blocks are empty.
    fn len(&self, (from, to): (usize, usize)) -> usize {
        let ends = match self.collective {
            Allgatherv | Gatherv => [from, from],
            ReduceScatterv | Scatterv => [to, to],
            Alltoallv => [from, to],
            _ => return self.count * self.width(),
        };
        let draw = scramble(scramble(self.seed ^ ends[0] as u64) ^ ends[1] as u64) as usize;
        let is_empty = draw.is_multiple_of(3) || self.idle.is_some_and(|idle| ends.contains(&idle));
        if is_empty { 0 } else { draw / 3 % (self.count + 1) * self.width() }
    }

    /// Allocates a buffer. Listed blocks lie in an order that differs from rank to rank, with gaps.
    fn buffer(
        &self,
        memory: &mut Memory,
        shape: Shape,
        rank: usize,
        route: impl Fn(usize) -> (usize, usize),
    ) -> Blocks {
        let own = self.len((rank, rank));
        match shape {
            Shape::Nothing => Blocks::single(Span::EMPTY),
            Shape::Vector => Blocks::single(memory.allocate(own)),
            Shape::Even => Blocks::even(memory.allocate(own * self.size), own),
            Shape::Listed => {
                let mut random = Random::new(self.seed ^ rank as u64);
                let mut order = Vec::from_iter(0..self.size);
                order.sort_by_cached_key(|_| random.below(3));
                let (mut ranges, mut end) = (vec![0..0; self.size], 0);
                for peer in order {
                    let start = end + random.pick(&[0, 0, self.width()]);
                    end = start + self.len(route(peer));
                    ranges[peer] = start..end;
                }
                Blocks::listed(memory.allocate(end), ranges.into())
            }
        }
    }

    fn blocks(&self, buffer: &Blocks, shape: Shape) -> impl Iterator<Item = Span> {
        let count = match shape {
            Shape::Nothing => 0,
            Shape::Vector => 1,
            Shape::Even | Shape::Listed => self.size,
        };
        (0..count).map(|block| buffer.get(block))
    }

    fn data(&self, rank: usize, block: usize, len: usize) -> Vec<u8> {
        let start = scramble(scramble(self.seed ^ rank as u64) ^ block as u64);
        let number = |index| scramble(start ^ index as u64);
        if !self.collective.folds() {
            return (0..len).map(|index| number(index) as u8).collect();
        }
        let values = (0..len / self.width()).map(|index| self.fold.element(number(index)));
        bytemuck::cast_slice(&Vec::from_iter(values)).to_vec()
    }

    /// What the collective's definition gives `rank`, from `inputs[rank][block]`.
    fn reference(
        &self,
        rank: usize,
        inputs: &[Vec<Vec<u8>>],
        folded: &mut HashMap<(usize, usize), Vec<u8>>,
    ) -> Vec<u8> {
        let column = |ranks: usize, block: usize| -> Vec<&[u8]> {
            inputs[..ranks].iter().map(|input| &input[block][..]).collect()
        };
        let mut fold = |ranks, block| {
            let known = folded.entry((ranks, block));
            known.or_insert_with(|| self.fold.vectors(&column(ranks, block))).clone()
        };
        match self.collective {
            Barrier | Fanin | Fanout => Vec::new(),
            Reduce | Gather | Gatherv if rank != self.root => Vec::new(),
            Broadcast => inputs[self.root][0].clone(),
            Reduce | Allreduce => fold(self.size, 0),
            Scan => fold(rank + 1, 0),
            ExclusiveScan if rank == 0 => inputs[0][0].clone(),
            ExclusiveScan => fold(rank, 0),
            ReduceScatter | ReduceScatterv => fold(self.size, rank),
            Allgather | Allgatherv | Gather | Gatherv => column(self.size, 0).concat(),
            Scatter | Scatterv => inputs[self.root][rank].clone(),
            Alltoall | AlltoallInPlace | Alltoallv => column(self.size, rank).concat(),
        }
    }
}
