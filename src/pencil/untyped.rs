//! [`UntypedPlan`]: what a `Plan` and a `Halo` have in common, without the element type.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::{Exchange, Layout};
use crate::call::{ElementType, OperationKind, Signature};
use crate::codec::{self, Codec};
use crate::digest;
use crate::permute::{DeviceTiling, HostTiling, PeerTransfer, Permute, Schedule};
use crate::{Comm, Element, Error, Result};

/// The widest element, in bytes, that fits a tile of the GPU's kernel.
const WIDEST: usize = 32;

/// This rank's schedule of copies, with the signature by which ranks check that their schedules
/// belong together.
#[derive(Clone)]
pub(super) struct UntypedPlan {
    pub schedule: Arc<Schedule>,
    /// The signature of the layouts alone. [`UntypedPlan::signature`] adds the exchange and the
    /// codec.
    signature: Signature,
    /// The exchange that the user asked for. The schedule has the one that is possible.
    requested: Exchange,
    /// Whether all ranks of the team share memory, as the direct exchange needs.
    shares_memory: bool,
}

impl UntypedPlan {
    /// `layouts` are those of the input and of the output, or one layout for an exchange in place.
    /// `copies(sender, receiver)` lists what goes from one rank to another. `parameters` is
    /// anything besides the layouts that those copies depend on, and becomes part of the signature.
    pub fn new<T: Element, const N: usize>(
        comm: &Comm,
        name: &'static str,
        layouts: &[&Layout<N>],
        parameters: impl Serialize,
        copies: impl Fn(usize, usize) -> Vec<Permute>,
    ) -> Result<UntypedPlan> {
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
        let locality = comm.locality()?;
        let transfer = |peer: usize, copies: Vec<Permute>| {
            let leaves_host = locality.is_on_another_host[peer];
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
            // A halo is a small part of its array and is about to be read, so it should stay in the
            // cache.
            host_tiling: HostTiling::for_target(if is_in_place { 0 } else { lens[1] }),
            device_tiling: DeviceTiling::for_width(width),
        };
        let signature = Signature {
            element: Some(ElementType::of::<T>()),
            count: Some(input.shape().iter().product()),
            lists: digest::chain(input.digest(), (output.digest(), parameters)),
            ..Signature::new(OperationKind::Named(name))
        };
        let (requested, shares_memory) = (Exchange::Direct, locality.shares_memory);
        Ok(UntypedPlan { schedule: schedule.into(), signature, requested, shares_memory }
            .with_change(|_| {}))
    }

    /// What ranks must agree on.
    pub fn signature(&self) -> Signature {
        let codec = self.schedule.codec.as_ref().map(|codec| codec.name());
        let lists = digest::chain(self.signature.lists, (self.schedule.exchange as u8, codec));
        Signature { lists, ..self.signature }
    }

    pub fn with_exchange(self, requested: Exchange) -> UntypedPlan {
        UntypedPlan { requested, ..self }.with_change(|_| {})
    }

    /// `also_for` is another schedule that will run with the same codec.
    pub fn with_codec<T: Element>(
        self,
        codec: impl Codec<T> + 'static,
        also_for: Option<&Schedule>,
    ) -> UntypedPlan {
        let schedules = also_for.into_iter().chain([&*self.schedule]);
        let codec = codec::erase(codec, schedules.flat_map(Schedule::chunk_lengths));
        self.with_change(|schedule| schedule.codec = Some(codec))
    }

    /// Changes the schedule, and then chooses the exchange: the requested one if it is possible,
    /// and otherwise the pipelined one.
    pub fn with_change(mut self, change: impl FnOnce(&mut Schedule)) -> UntypedPlan {
        let schedule = Arc::make_mut(&mut self.schedule);
        change(schedule);
        schedule.exchange = match self.requested {
            Exchange::Direct if self.shares_memory => Exchange::Direct,
            Exchange::Alltoall if schedule.codec.is_none() && !schedule.has_margin => {
                Exchange::Alltoall
            }
            _ => Exchange::Pipelined,
        };
        let is_alltoall = schedule.exchange == Exchange::Alltoall;
        schedule.alltoall = is_alltoall.then(|| schedule.as_alltoall());
        self
    }

    pub fn scratch_bytes(&self) -> usize {
        match (self.schedule.exchange, &self.schedule.alltoall) {
            (Exchange::Direct, _) => 0,
            (_, Some(alltoall)) => alltoall.scratch,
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
