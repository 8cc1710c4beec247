//! A [`Schedule`] on device memory.
//!
//! Through NCCL each of its [rounds](Rounds) is a group of sends between kernels. Natively it is
//! such rounds over the [wire](super::wire), or on one host a single pass out of the peers' buffers.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;
use futures::future::join;

use super::Work;
use super::device::{Device, failed};
use super::issuer::Issuer;
use crate::buffer::{Blocks, Region, Span};
use crate::call::Signature;
use crate::call::{Call, Collective};
use crate::codec::FixedRate;
use crate::coll::CollectiveContext;
use crate::element::Kind;
use crate::error::Fallible;
use crate::gpu::cuda::{Block, Coding, Launch, Location, Permuter, Side, SideStream};
use crate::gpu::nccl::Traffic;
use crate::permute::{Area, Exchange, LocalStep, Permute, Round, Rounds, Schedule};
use crate::team::Operation;

/// The addresses of the input, the output and the scratch.
type Bases = [CUdeviceptr; 3];

/// What a [`Work`] does in place of its call.
pub(crate) struct Permuting {
    pub(super) schedule: Arc<Schedule>,
    pub(super) arrays: [Span; 2],
    rounds: Rounds,
    /// The codec's bits, if there is one, and whether its scalars are `f64`.
    rate: Option<(usize, bool)>,
}

/// A device's means for permuting.
pub(super) struct Workshop {
    permuter: Permuter,
    /// For NCCL's rounds. The last is in use, and an earlier launch may be using any other.
    scratch: Vec<Block>,
    /// Carries NCCL's groups while kernels pack and unpack.
    wire: Option<SideStream>,
}

impl Workshop {
    pub fn new(permuter: Permuter) -> Workshop {
        Workshop { permuter, scratch: Vec::new(), wire: None }
    }
}

impl Permuting {
    pub fn new(
        schedule: &Arc<Schedule>,
        signature: &Signature,
        arrays: [Span; 2],
    ) -> Result<Permuting, String> {
        let kind = signature.element.and_then(|element| element.kind);
        let rate = schedule.codec.as_ref().map(|codec| match codec.as_any().downcast_ref() {
            Some(&FixedRate { bits }) => {
                Ok((bits, matches!(kind, Some(Kind::F64 | Kind::ComplexF64))))
            }
            None => {
                Err(format!("{} cannot run on a GPU. Use FixedRate, or no codec", codec.name()))
            }
        });
        let (rate, rounds) = (rate.transpose()?, schedule.on_device());
        Ok(Permuting { schedule: schedule.clone(), arrays, rounds, rate })
    }

    /// What stands for it where a call is wanted: the two arrays, and no blocks.
    pub fn call(&self) -> Call {
        let [input, output] = self.arrays.map(|whole| Blocks::even(whole, 0));
        Call::moving(Collective::Alltoallv, 0, input, output)
    }

    /// Panics unless it stays within its areas.
    fn resolve(&self, chore: &LocalStep, bases: Bases) -> Launch {
        let lens = [self.arrays[0].len, self.arrays[1].len, self.rounds.scratch];
        let base = |area: Area, reach: usize| {
            assert!(reach <= lens[area as usize], "a chore reaches past its area");
            bases[area as usize]
        };
        match chore {
            LocalStep::Permute(copy, from, into) => {
                let [read, written] = copy.reach();
                self.between(copy, base(*from, read), base(*into, written))
            }
            LocalStep::Encode { plain, code } | LocalStep::Decode { plain, code } => {
                let (bits, is_double) = self.rate.expect("a schedule that codes has a codec");
                let way = Coding { decodes: matches!(chore, LocalStep::Decode { .. }), is_double };
                let at = |range: &Range<usize>| base(Area::Scratch, range.end) + range.start as u64;
                let count = plain.len() / if is_double { 8 } else { 4 };
                Launch::Code { way, bits, count, values: at(plain), code: at(code) }
            }
        }
    }

    fn between(&self, copy: &Permute, from: CUdeviceptr, into: CUdeviceptr) -> Launch {
        let (from, into) = (from as usize + copy.from, into as usize + copy.into);
        Launch::Permute(Permute { from, into, ..*copy }, self.schedule.device_tiling)
    }
}

impl Work {
    /// Whether it is a permute for which no rank needs another.
    pub(super) fn is_local(&self) -> bool {
        self.permuting.as_ref().is_some_and(|it| it.schedule.is_local)
    }
}

impl Device {
    fn bases(&self, work: &Work, permuting: &Permuting, scratch: CUdeviceptr) -> Bases {
        let [input, output] = permuting.arrays.map(|span| self.address(work.extents(), span));
        [input, output, scratch]
    }

    /// # Safety
    /// The memory at `bases` is as long as `permuting` needs, and kept until `stream` has run this.
    unsafe fn do_chores(
        &mut self,
        stream: &CudaStream,
        (permuting, bases): (&Permuting, Bases),
        chores: &[LocalStep],
    ) -> Fallible {
        for chore in chores {
            // SAFETY: `resolve` checks the chore against that memory. Slots are aligned.
            unsafe { self.workshop.permuter.launch(stream, permuting.resolve(chore, bases)) }?;
        }
        Ok(())
    }

    /// Returns once all of it is on `stream`. It needs no communicator if it sends nothing.
    ///
    /// # Safety
    /// As for [`Device::run`].
    pub(super) unsafe fn permute(
        &mut self,
        stream: &CudaStream,
        work: &Work,
        permuting: &Permuting,
    ) -> Fallible {
        let Rounds { rounds, own, scratch } = &permuting.rounds;
        // Loading and allocating can wait for the whole GPU, so they come before NCCL's kernels.
        if *scratch > self.workshop.scratch.last().map_or(0, |block| block.len) {
            let block = self.allocate(Side::Device, *scratch)?;
            self.workshop.scratch.push(block);
        }
        let scratch = self.workshop.scratch.last().map_or(0, |block| block.address);
        let job @ (_, bases) = (permuting, self.bases(work, permuting, scratch));
        for chore in rounds.iter().flat_map(|it| it.before.iter().chain(&it.after)).chain(own) {
            self.workshop.permuter.prepare(permuting.resolve(chore, bases))?;
        }
        // SAFETY: the caller vouches for the arrays, and the workshop keeps the scratch, which is
        // all that the side stream touches.
        unsafe {
            if let [round] = &rounds[..] {
                self.do_chores(stream, job, &round.before)?;
                self.exchange(stream, round, bases)?;
                self.do_chores(stream, job, &round.after)?;
                return self.do_chores(stream, job, own);
            }
            let wire =
                self.workshop.wire.take().map_or_else(|| SideStream::new(self.context()), Ok);
            let wire = wire.map_err(failed)?;
            let mut unpacked: &[LocalStep] = own;
            for round in rounds {
                self.do_chores(stream, job, &round.before)?;
                wire.join(stream).map_err(failed)?;
                // The stream waits for the round before, and then works beside this one.
                stream.join(&wire).map_err(failed)?;
                self.exchange(&wire, round, bases)?;
                self.do_chores(stream, job, std::mem::replace(&mut unpacked, &round.after))?;
            }
            stream.join(self.workshop.wire.insert(wire)).map_err(failed)?;
            self.do_chores(stream, job, unpacked)
        }
    }

    /// # Safety
    /// As for `do_chores`.
    unsafe fn exchange(&self, stream: &CudaStream, round: &Round, bases: Bases) -> Fallible {
        let areas = [0, 1, 2].map(|it| Span { region: Region(it), offset: 0, len: usize::MAX });
        let [sends, receives] =
            round.blocks(areas).map(|it| transfers(&it, round).collect::<Vec<_>>());
        if sends.is_empty() && receives.is_empty() {
            return Ok(());
        }
        let address = |span: Span| bases[span.region.0] + span.offset as u64;
        let traffic = Traffic::Exchange { sends, receives };
        // SAFETY: the ranks' schedules match, and a round's blocks lie within its areas.
        self.communicator.call(|it| unsafe { it.enqueue(&traffic, address, stream) })
    }
}

/// Each peer that has a block, and that block.
fn transfers(blocks: &Blocks, round: &Round) -> impl Iterator<Item = (usize, Span)> {
    (0..round.sends.1.len()).map(|peer| (peer, blocks.get(peer))).filter(|it| !it.1.is_empty())
}

/// Where a rank's input is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    /// If nobody reads it, that of a sample, so that the team's one trial is of all pairs.
    location: Location,
    process: u64,
    context: u64,
}

impl Operation<'_> {
    /// Puts all of it on the issuer's stream. `vacate` ends when no peer reads a span any more.
    pub(super) async fn permute_natively<F: Future<Output = ()>>(
        &self,
        (issuer, work): (&Issuer, &Arc<Work>),
        transport: &impl CollectiveContext,
        vacate: impl Fn(Span) -> F,
    ) -> Fallible {
        let permuting = work.permuting.as_ref().expect("it is a permute");
        let (schedule, [input, output]) = (&permuting.schedule, permuting.arrays);
        if schedule.exchange == Exchange::Direct
            && !schedule.is_local
            && let Some(offers) = self.gather_offers(issuer, work, permuting).await?
        {
            let (work, permuting) = (work.clone(), permuting.clone());
            // SAFETY: the operation keeps its buffers, and the offers are of this same call.
            issuer.tell(move |device| unsafe { device.pull(&work, &permuting, &offers) });
            return Ok(());
        }
        let scratch = transport.scratch(permuting.rounds.scratch)?;
        let work_on = |chores: &[LocalStep]| {
            let (work, permuting, chores) = (work.clone(), permuting.clone(), chores.to_vec());
            issuer.tell(move |device| {
                let scratch = device.address(work.extents(), scratch);
                let (stream, bases) = (device.stream(), device.bases(&work, &permuting, scratch));
                // SAFETY: the operation keeps its buffers, and the device its scratch.
                unsafe { device.do_chores(&stream, (&permuting, bases), &chores) }
            });
        };
        let (mut under_way, mut unpacked) = (Vec::new(), &permuting.rounds.own[..]);
        for round in &permuting.rounds.rounds {
            let [sends, receives] = round.blocks([input, output, scratch]);
            // A peer may still be reading a slot, for a longer parcel that started there too.
            for (_, block) in transfers(&sends, round) {
                vacate(block).await;
            }
            work_on(&round.before);
            let sending = transfers(&sends, round).map(|(peer, it)| transport.send(peer, it));
            let receiving = transfers(&receives, round).map(|(peer, it)| transport.recv(peer, it));
            for transfer in std::mem::replace(&mut under_way, sending.chain(receiving).collect()) {
                transfer.await?;
            }
            work_on(std::mem::replace(&mut unpacked, &round.after));
        }
        for transfer in under_way {
            transfer.await?;
        }
        // The last chores may write where the blocks were sent from.
        join(vacate(output), vacate(scratch)).await;
        work_on(unpacked);
        Ok(())
    }

    /// All ranks' offers, unless some input cannot be read where it is.
    async fn gather_offers(
        &self,
        issuer: &Issuer,
        work: &Work,
        permuting: &Permuting,
    ) -> Fallible<Option<Vec<Offer>>> {
        let (extents, input) = (work.extents(), permuting.arrays[0]);
        let is_read = !permuting.schedule.sends.is_empty();
        let process = self.team.process();
        let own = issuer.ask(move |device| {
            let location = match is_read {
                true => device.locate(device.address(extents, input))?,
                false => device.sample()?,
            };
            Ok(Offer { location, process, context: device.context().cu_ctx().addr() as u64 })
        });
        let all = self.allgather(own.await?).await?;
        // Within a process a kernel is sure to reach only its own context's memory.
        let reaches = |reader: &Offer, owner: &Offer| match reader.process == owner.process {
            true => reader.context == owner.context,
            false => owner.location.is_mappable(),
        };
        let is_reachable = all.iter().all(|reader| all.iter().all(|owner| reaches(reader, owner)));
        Ok((is_reachable && self.can_all_map(issuer, &all).await?).then_some(all))
    }

    /// GPUs may have no peer access. A team tries that once.
    async fn can_all_map(&self, issuer: &Issuer, offers: &[Offer]) -> Fallible<bool> {
        if let Some(&known) = self.team.gpu.can_all_map.get() {
            return Ok(known);
        }
        let locations = offers.iter().map(|offer| offer.location).enumerate();
        let locations = Vec::from_iter(locations.filter(|(_, it)| it.is_mappable()));
        let trial = issuer.ask(move |device| {
            Ok(locations.iter().all(|(peer, location)| device.reach(location, *peer).is_ok()))
        });
        let can_all = !self.allgather(u8::from(trial.await?)).await?.contains(&0);
        Ok(*self.team.gpu.can_all_map.get_or_init(|| can_all))
    }
}

impl Device {
    /// Permutes out of each rank's input.
    ///
    /// # Safety
    /// The buffers of `work` are kept until the device's stream has run this, and each peer has
    /// offered an input that is as long as its layout says.
    unsafe fn pull(&mut self, work: &Work, permuting: &Permuting, offers: &[Offer]) -> Fallible {
        let (schedule, stream) = (&permuting.schedule, self.stream());
        let [input, output, _] = self.bases(work, permuting, 0);
        let theirs = schedule.receives.iter().map(|it| (it.peer, &it.copies));
        for (peer, copies) in [(schedule.rank, &schedule.own)].into_iter().chain(theirs) {
            let from = match peer == schedule.rank {
                true => input,
                false => self.reach(&offers[peer].location, peer)?.address,
            };
            for copy in copies {
                assert!(copy.reach()[1] <= permuting.arrays[1].len, "a box reaches past its array");
                // SAFETY: the caller vouches for both, and a loan or a mapping keeps a peer's.
                unsafe {
                    self.workshop.permuter.launch(&stream, permuting.between(copy, from, output))
                }?;
            }
        }
        Ok(())
    }
}
