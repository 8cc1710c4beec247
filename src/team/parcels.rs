//! The pipelined exchange of a [`Schedule`] on host memory.
//!
//! Three loops run side by side: one packs parcels and sends them, one receives and unpacks, and
//! one copies what stays here. Each direction has a ring of slots. All ranks serve their nearest
//! peers first, so the nearest unfinished pair is never held up by another.
//!
//! A parcel that leaves the host may go as a code. If its length depends on the values, that goes
//! ahead on a lane of its own. A parcel of its plain length is plain.

use std::sync::Arc;

use futures::future::{OptionFuture, try_join3};

use super::Operation;
use crate::buffer::{Regions, Span};
use crate::codec::{Corrupt, ErasedCodec, Length};
use crate::coll::CollectiveContext;
use crate::error::{Fallible, Fault};
use crate::permute::{Chunk, HostTiling, PeerTransfer, Schedule, Slots};

const LENGTHS: u8 = 1;

struct Pipeline<'a> {
    operation: Operation<'a>,
    schedule: &'a Schedule,
    slots: Slots,
    input: Span,
    output: Span,
    /// For a parcel before it is encoded, or after it is decoded. No await comes between filling it
    /// and reading it.
    spare: Span,
}

impl Operation<'_> {
    pub(super) async fn permute_in_parcels(
        &self,
        schedule: &Schedule,
        [input, output]: [Span; 2],
    ) -> Fallible {
        let slots = schedule.slots();
        let scratch = self.memory.scratch(slots.bytes())?;
        if schedule.codec.is_some() {
            self.memory.zero(scratch);
        }
        let [outbox, inbox, spare] = [0, 1, 2].map(|it| {
            let start = it * slots.in_ring * slots.len;
            scratch.slice(start..scratch.len)
        });
        let pipeline = Pipeline { operation: *self, schedule, slots, input, output, spare };
        let keeping = async {
            for copy in &schedule.own {
                self.permute_locally(copy, [input, output], schedule.host_tiling).await;
            }
            Ok(())
        };
        try_join3(pipeline.send_all(outbox), pipeline.receive_all(inbox), keeping).await.map(drop)
    }
}

impl<'a> Pipeline<'a> {
    /// Each parcel with its passage, and its place in a ring.
    fn chunks(
        &self,
        passages: &'a [PeerTransfer],
    ) -> impl Iterator<Item = ((&'a PeerTransfer, Chunk<'a>), usize)> + use<'a> {
        let Slots { limit, in_ring, .. } = self.slots;
        let parcels = move |it: &'a PeerTransfer| it.chunks(limit).map(move |parcel| (it, parcel));
        passages.iter().flat_map(parcels).zip((0..in_ring).cycle())
    }

    /// The codec for a parcel, unless that is known not to shrink it, and whether its length varies.
    fn codec(
        &self,
        passage: &PeerTransfer,
        parcel: Chunk,
    ) -> Option<(&'a Arc<dyn ErasedCodec>, Length)> {
        let codec = self.schedule.codec_for(passage)?;
        match codec.length(parcel.bytes()) {
            Length::Exactly(len) if len >= parcel.bytes() => None,
            length => Some((codec, length)),
        }
    }

    async fn send_all(&self, outbox: Span) -> Fallible {
        let Operation { memory, team, .. } = self.operation;
        let mut ring = [const { [None, None] }; Slots::MOST];
        for ((passage, parcel), place) in self.chunks(&self.schedule.sends) {
            for transfer in &mut ring[place] {
                OptionFuture::from(transfer.take()).await.transpose()?;
            }
            let (slot, codec) = (outbox.piece(place, self.slots.len), self.codec(passage, parcel));
            let plain = codec.map_or(slot, |_| self.spare).slice(0..parcel.bytes());
            for copy in parcel.packing(0) {
                memory.permute(&copy, self.input, plain, HostTiling::CACHED);
            }
            let mut data = plain;
            if let Some((codec, length)) = codec {
                data = self.encode(codec, plain, slot).await;
                if let Length::AtMost(_) = length {
                    memory.write(length_in(slot), &data.len.to_ne_bytes());
                    let lane = self.operation.lane(LENGTHS);
                    ring[place][0] = Some(lane.send(passage.peer, length_in(slot)));
                }
            }
            ring[place][1] = Some(self.operation.send(passage.peer, data));
            team.executor().yield_now().await;
        }
        for transfer in ring.as_flattened_mut() {
            OptionFuture::from(transfer.take()).await.transpose()?;
        }
        Ok(())
    }

    /// Returns the part of `slot` that then holds the code, or the plain bytes if those are no longer.
    async fn encode(&self, codec: &Arc<dyn ErasedCodec>, plain: Span, slot: Span) -> Span {
        let Operation { memory, team, .. } = self.operation;
        if codec.is_user_defined() {
            let (codec, plain) = (codec.clone(), memory.read(plain));
            let code = team.executor().callbacks.run(move || codec.encode_copy(plain)).await;
            memory.write(slot.slice(0..code.len()), &code);
            return slot.slice(0..code.len());
        }
        let len = memory.convert(plain, slot, |plain, code| codec.encode(plain, code));
        if len >= plain.len {
            memory.copy(plain, slot.slice(0..plain.len));
        }
        slot.slice(0..len.min(plain.len))
    }

    async fn decode(
        &self,
        codec: &Arc<dyn ErasedCodec>,
        code: Span,
        plain: Span,
    ) -> Result<(), Corrupt> {
        let Operation { memory, team, .. } = self.operation;
        if !codec.is_user_defined() {
            return memory.convert(code, plain, |code, plain| codec.decode(code, plain));
        }
        let (codec, code) = (codec.clone(), memory.read(code));
        let decoded = team.executor().callbacks.run(move || codec.decode_copy(&code, plain.len));
        decoded.await.map(|decoded| memory.write(plain, &decoded))
    }

    async fn receive_all(&self, inbox: Span) -> Fallible {
        let mut ring = [const { None }; Slots::MOST];
        let mut ahead = self.chunks(&self.schedule.receives).peekable();
        for ((passage, parcel), place) in self.chunks(&self.schedule.receives) {
            while let Some(((passage, parcel), free)) = ahead.next_if(|it| ring[it.1].is_none()) {
                let slot = inbox.piece(free, self.slots.len);
                let data = slot.slice(0..self.await_length(passage, parcel, slot).await?);
                ring[free] = Some((self.operation.recv(passage.peer, data), data));
            }
            let (transfer, data) = ring[place].take().expect("its receive has been started");
            transfer.await?;
            self.unpack(passage, parcel, data).await?;
            self.operation.team.executor().yield_now().await;
        }
        Ok(())
    }

    async fn await_length(
        &self,
        passage: &PeerTransfer,
        parcel: Chunk<'_>,
        slot: Span,
    ) -> Fallible<usize> {
        let (peer, plain) = (passage.peer, parcel.bytes());
        match self.codec(passage, parcel) {
            None => Ok(plain),
            Some((_, Length::Exactly(len))) => Ok(len),
            Some((_, Length::AtMost(_))) => {
                let mut bytes = [0; _];
                self.operation.lane(LENGTHS).recv(peer, length_in(slot)).await?;
                self.operation.memory.read_into(length_in(slot), &mut bytes);
                match usize::from_ne_bytes(bytes) {
                    sent if sent > plain => {
                        Err(Fault::Length { peer, sent, expected: plain }.into())
                    }
                    sent => Ok(sent),
                }
            }
        }
    }

    async fn unpack(&self, passage: &PeerTransfer, parcel: Chunk<'_>, mut data: Span) -> Fallible {
        let memory = self.operation.memory;
        if let Some((codec, _)) = self.codec(passage, parcel).filter(|_| data.len < parcel.bytes())
        {
            let plain = self.spare.slice(0..parcel.bytes());
            self.decode(codec, data, plain).await.map_err(|it| {
                Fault::system(
                    format_args!(
                        "decode a block of rank {}",
                        self.operation.team.job_rank(passage.peer)
                    ),
                    crate::error::Reason::new(it, it),
                )
            })?;
            data = plain;
        }
        for copy in parcel.unpacking(0) {
            memory.permute(&copy, data, self.output, self.schedule.host_tiling);
        }
        Ok(())
    }
}

/// The end of a slot, which no code reaches.
fn length_in(slot: Span) -> Span {
    slot.slice(slot.len - size_of::<usize>()..slot.len)
}
