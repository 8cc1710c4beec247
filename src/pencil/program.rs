//! What plans and halos have in common: from intersections of boxes to a rank's schedule.

use std::sync::Arc;

use serde::Serialize;
use std::{array, fmt};

use super::bounds::{Bounds, intersection};
use super::{Exchange, Layout};
use crate::call::ElementType;
use crate::call::OperationKind;
use crate::call::Signature;
use crate::codec::{self, Codec};
use crate::digest;
use crate::permute::{Axis, DeviceTiling, HostTiling, PeerTransfer, Permute, Schedule};
use crate::{Comm, Element, Error, Result};

/// The widest element that fits a GPU's tile.
const WIDEST: usize = 32;

#[derive(Clone)]
pub(super) struct Program {
    pub schedule: Arc<Schedule>,
    /// Its `lists` stand for the layouts. [`Program::signature`] adds the rest.
    signature: Signature,
    asked: Exchange,
    shares_memory: bool,
}

/// A box as a rank stores it. Its coordinates are shifted so that none is negative.
pub(super) struct Stored<const N: usize> {
    /// The part that is read or written.
    pub bounds: Bounds<N>,
    /// The coordinates of the first element in memory, which is one of the halo.
    pub origin: [usize; N],
    strides: [usize; N],
}

impl<const N: usize> Stored<N> {
    /// The box of `rank`, moved up by `shift`, which is at least the halo's width.
    pub fn new(layout: &Layout<N>, rank: usize, shift: [usize; N]) -> Stored<N> {
        let own = &layout.boxes()[rank];
        let bounds = array::from_fn(|it| own[it].start + shift[it]..own[it].end + shift[it]);
        let origin = array::from_fn(|axis| own[axis].start + shift[axis] - layout.halo()[axis]);
        Stored { bounds, origin, strides: layout.strides(rank) }
    }

    /// The copy of what the two have in common.
    pub fn copy_into(&self, target: &Stored<N>, width: usize) -> Option<Permute> {
        let common = intersection(&self.bounds, &target.bounds)?;
        let mut axes = [Axis::UNIT; 3];
        for (axis, range) in common.iter().enumerate() {
            let [from, into] = [self, target].map(|it| it.strides[axis] * width);
            axes[axis] = Axis { len: range.len(), from, into };
        }
        let [from, into] = [self, target].map(|it| {
            let along = |axis: usize| (common[axis].start - it.origin[axis]) * it.strides[axis];
            (0..N).map(along).sum::<usize>() * width
        });
        Some(Permute::new(width, axes, from, into))
    }
}

impl Program {
    /// `layouts` are those of the input and the output, or one for both. `copies` lists what goes
    /// from one rank to another, and `terms` is what else that depends on.
    pub fn new<T: Element, const N: usize>(
        comm: &Comm,
        name: &'static str,
        layouts: &[&Layout<N>],
        terms: impl Serialize,
        copies: impl Fn(usize, usize) -> Vec<Permute>,
    ) -> Result<Program> {
        let (rank, size, width) = (comm.rank(), comm.size(), size_of::<T>());
        if !(1..=WIDEST).contains(&width) {
            return Err(Error::plan(format_args!(
                "elements are {width} bytes wide. Use a type of 1 to {WIDEST} bytes"
            )));
        }
        if let Some(ranks) = layouts.iter().map(|it| it.boxes().len()).find(|&it| it != size) {
            return Err(Error::plan(format_args!(
                "a layout is for {ranks} ranks, but the team has {size}. Make it for `comm.size()`"
            )));
        }
        let surroundings = comm.surroundings()?;
        let transfer = |peer: usize, copies: Vec<Permute>| {
            let leaves_host = surroundings.is_on_another_host[peer];
            (!copies.is_empty()).then_some(PeerTransfer { peer, leaves_host, copies })
        };
        let ahead = (1..size).map(|distance| (rank + distance) % size);
        let (input, output) = (layouts[0], layouts[layouts.len() - 1]);
        let is_in_place = layouts.len() == 1;
        let lens = [input, output].map(|layout| layout.len(rank) * width);
        let schedule = Schedule {
            rank,
            size,
            width,
            lens,
            is_in_place,
            has_margin: !is_in_place && output.halo() != [0; N],
            own: copies(rank, rank),
            sends: ahead.clone().filter_map(|peer| transfer(peer, copies(rank, peer))).collect(),
            receives: ahead.rev().filter_map(|peer| transfer(peer, copies(peer, rank))).collect(),
            largest: input.largest().max(output.largest()) * width,
            is_local: size == 1 || !is_in_place && input.boxes() == output.boxes(),
            exchange: Exchange::Direct,
            alltoall: None,
            codec: None,
            // A halo is a small part of its array, and is about to be read.
            host_tiling: HostTiling::for_target(if is_in_place { 0 } else { lens[1] }),
            device_tiling: DeviceTiling::for_width(width),
        };
        let signature = Signature {
            element: Some(ElementType::of::<T>()),
            count: Some(input.shape().iter().product()),
            lists: digest::chain(input.digest(), (output.digest(), terms)),
            ..Signature::new(OperationKind::Named(name))
        };
        let (asked, shares_memory) = (Exchange::Direct, surroundings.shares_memory);
        Ok(Program { schedule: schedule.into(), signature, asked, shares_memory }.changed(|_| {}))
    }

    /// What ranks must agree on.
    pub fn signature(&self) -> Signature {
        let codec = self.schedule.codec.as_ref().map(|codec| codec.name());
        let lists = digest::chain(self.signature.lists, (self.schedule.exchange as u8, codec));
        Signature { lists, ..self.signature }
    }

    pub fn with_exchange(self, asked: Exchange) -> Program {
        Program { asked, ..self }.changed(|_| {})
    }

    pub fn with_codec<T: Element>(self, codec: impl Codec<T> + 'static) -> Program {
        self.changed(|schedule| {
            schedule.codec = Some(Arc::new(codec::erase(codec, schedule.chunk_lengths())))
        })
    }

    /// Changes the schedule, and settles its exchange.
    pub fn changed(mut self, change: impl FnOnce(&mut Schedule)) -> Program {
        let schedule = Arc::make_mut(&mut self.schedule);
        change(schedule);
        schedule.exchange = match self.asked {
            Exchange::Direct if self.shares_memory => Exchange::Direct,
            Exchange::Alltoall if schedule.codec.is_none() && !schedule.has_margin => {
                Exchange::Alltoall
            }
            _ => Exchange::Pipelined,
        };
        let is_alltoall = schedule.exchange == Exchange::Alltoall;
        schedule.alltoall = is_alltoall.then(|| schedule.in_one_round());
        self
    }

    pub fn scratch_bytes(&self) -> usize {
        match (self.schedule.exchange, &self.schedule.alltoall) {
            (Exchange::Direct, _) => 0,
            (_, Some(rounds)) => rounds.scratch,
            (_, None) => self.schedule.slots().bytes(),
        }
    }

    pub fn describe(&self, name: &str, formatter: &mut fmt::Formatter) -> fmt::Result {
        let schedule = &self.schedule;
        formatter
            .debug_struct(name)
            .field("exchange", &schedule.exchange)
            .field("codec", &schedule.codec.as_ref().map(|codec| codec.name()))
            .field("on_the_host", &schedule.host_tiling)
            .field("on_a_gpu", &schedule.device_tiling)
            .finish_non_exhaustive()
    }
}
