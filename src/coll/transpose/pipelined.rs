//! The pipelined exchange of a [`Schedule`], with messages.
//!
//! Three loops run side by side. One packs chunks and sends them, one receives chunks and unpacks
//! them, and one copies the blocks that stay on this rank. The first two each cycle through a ring
//! of slots in scratch. All ranks serve their nearest peers first, so the nearest pair that has not
//! finished is never held up by another pair, and the exchange cannot deadlock.
//!
//! A chunk that leaves the host may be compressed by the schedule's codec. If the compressed length
//! depends on the values, the sender first sends that length on a lane of its own. A chunk that
//! would not shrink is sent as it is, which the receiver recognises by its length.

use std::sync::Arc;

use futures::future::{OptionFuture, try_join3};

use crate::buffer::{Regions, Span};
use crate::codec::{Corrupt, ErasedCodec, Length};
use crate::coll::{CollectiveContext, HostContext};
use crate::error::{Fallible, Fault, Reason};
use crate::permute::{Chunk, HostTiling, PeerTransfer, Schedule, Slots};

/// The lane on which the lengths of compressed chunks travel.
const LENGTHS: u8 = 1;

struct Pipeline<'a> {
    context: HostContext<'a>,
    schedule: &'a Schedule,
    slots: Slots,
    input: Span,
    output: Span,
    /// For a chunk before it is encoded, or after it is decoded. No await comes between filling it
    /// and reading it.
    plain: Span,
}

pub(super) async fn run(
    context: &HostContext<'_>,
    schedule: &Schedule,
    [input, output]: [Span; 2],
) -> Fallible {
    let slots = schedule.slots();
    let scratch = context.memory.scratch(slots.bytes())?;
    if schedule.codec.is_some() {
        context.memory.zero(scratch);
    }
    let [outbox, inbox, plain] = [0, 1, 2].map(|it| {
        let start = it * slots.in_ring * slots.len;
        scratch.slice(start..scratch.len)
    });
    let pipeline = Pipeline { context: *context, schedule, slots, input, output, plain };
    let copying_own = async {
        for copy in &schedule.own {
            context.permute_locally(copy, [input, output], schedule.host_tiling).await;
        }
        Ok(())
    };
    try_join3(pipeline.send_all(outbox), pipeline.receive_all(inbox), copying_own).await.map(drop)
}

impl<'a> Pipeline<'a> {
    /// Each chunk with its route, and its place in a ring.
    fn chunks(
        &self,
        routes: &'a [PeerTransfer],
    ) -> impl Iterator<Item = ((&'a PeerTransfer, Chunk<'a>), usize)> + use<'a> {
        let Slots { limit, in_ring, .. } = self.slots;
        let chunks = move |it: &'a PeerTransfer| it.chunks(limit).map(move |chunk| (it, chunk));
        routes.iter().flat_map(chunks).zip((0..in_ring).cycle())
    }

    /// The codec for a chunk, unless that is known not to shrink it, and whether its length varies.
    fn codec(
        &self,
        route: &PeerTransfer,
        chunk: Chunk,
    ) -> Option<(&'a Arc<dyn ErasedCodec>, Length)> {
        let codec = self.schedule.codec_for(route)?;
        match codec.length(chunk.bytes()) {
            Length::Exactly(len) if len >= chunk.bytes() => None,
            length => Some((codec, length)),
        }
    }

    async fn send_all(&self, outbox: Span) -> Fallible {
        let HostContext { memory, group, .. } = self.context;
        let mut ring = [const { [None, None] }; Slots::MOST];
        for ((route, chunk), place) in self.chunks(&self.schedule.sends) {
            for transfer in &mut ring[place] {
                OptionFuture::from(transfer.take()).await.transpose()?;
            }
            let (slot, codec) = (outbox.piece(place, self.slots.len), self.codec(route, chunk));
            let plain = codec.map_or(slot, |_| self.plain).slice(0..chunk.bytes());
            for copy in chunk.packing(0) {
                memory.permute(&copy, self.input, plain, HostTiling::CACHED);
            }
            let mut data = plain;
            if let Some((codec, length)) = codec {
                data = self.encode(codec, plain, slot).await;
                if let Length::AtMost(_) = length {
                    memory.write(length_in(slot), &data.len.to_ne_bytes());
                    let lane = self.context.lane(LENGTHS);
                    ring[place][0] = Some(lane.send(route.peer, length_in(slot)));
                }
            }
            ring[place][1] = Some(self.context.send(route.peer, data));
            group.executor().yield_now().await;
        }
        for transfer in ring.as_flattened_mut() {
            OptionFuture::from(transfer.take()).await.transpose()?;
        }
        Ok(())
    }

    /// Returns the part of `slot` that then holds the code, or the plain bytes if those are no longer.
    async fn encode(&self, codec: &Arc<dyn ErasedCodec>, plain: Span, slot: Span) -> Span {
        let HostContext { memory, group, .. } = self.context;
        if codec.is_user_defined() {
            let (codec, plain) = (codec.clone(), memory.read(plain));
            let code = group.executor().callbacks.run(move || codec.encode_copy(plain)).await;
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
        let HostContext { memory, group, .. } = self.context;
        if !codec.is_user_defined() {
            return memory.convert(code, plain, |code, plain| codec.decode(code, plain));
        }
        let (codec, code) = (codec.clone(), memory.read(code));
        let decoded = group.executor().callbacks.run(move || codec.decode_copy(&code, plain.len));
        decoded.await.map(|decoded| memory.write(plain, &decoded))
    }

    async fn receive_all(&self, inbox: Span) -> Fallible {
        let mut ring = [const { None }; Slots::MOST];
        let mut ahead = self.chunks(&self.schedule.receives).peekable();
        for ((route, chunk), place) in self.chunks(&self.schedule.receives) {
            while let Some(((route, chunk), free)) = ahead.next_if(|it| ring[it.1].is_none()) {
                let slot = inbox.piece(free, self.slots.len);
                let data = slot.slice(0..self.await_length(route, chunk, slot).await?);
                ring[free] = Some((self.context.recv(route.peer, data), data));
            }
            let (transfer, data) = ring[place].take().expect("its receive has been started");
            transfer.await?;
            self.unpack(route, chunk, data).await?;
            self.context.group.executor().yield_now().await;
        }
        Ok(())
    }

    async fn await_length(
        &self,
        route: &PeerTransfer,
        chunk: Chunk<'_>,
        slot: Span,
    ) -> Fallible<usize> {
        let (peer, plain) = (route.peer, chunk.bytes());
        match self.codec(route, chunk) {
            None => Ok(plain),
            Some((_, Length::Exactly(len))) => Ok(len),
            Some((_, Length::AtMost(_))) => {
                let mut bytes = [0; _];
                self.context.lane(LENGTHS).recv(peer, length_in(slot)).await?;
                self.context.memory.read_into(length_in(slot), &mut bytes);
                match usize::from_ne_bytes(bytes) {
                    sent if sent > plain => {
                        Err(Fault::Length { peer, sent, expected: plain }.into())
                    }
                    sent => Ok(sent),
                }
            }
        }
    }

    async fn unpack(&self, route: &PeerTransfer, chunk: Chunk<'_>, mut data: Span) -> Fallible {
        let memory = self.context.memory;
        if let Some((codec, _)) = self.codec(route, chunk).filter(|_| data.len < chunk.bytes()) {
            let plain = self.plain.slice(0..chunk.bytes());
            self.decode(codec, data, plain).await.map_err(|it| {
                let sender = self.context.group.job_rank(route.peer);
                Fault::system(format_args!("decode a block of rank {sender}"), Reason::new(it, it))
            })?;
            data = plain;
        }
        for copy in chunk.unpacking(0) {
            memory.permute(&copy, data, self.output, self.schedule.host_tiling);
        }
        Ok(())
    }
}

/// The end of a slot, which no code reaches.
fn length_in(slot: Span) -> Span {
    slot.slice(slot.len - size_of::<usize>()..slot.len)
}
