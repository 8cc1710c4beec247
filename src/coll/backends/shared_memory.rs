//! The backend for a team whose ranks all share memory. The protocols are in [`shm`](crate::coll::shm).
//!
//! Each rank makes its part of the team's control block, its *rank block*, before the team forms,
//! and tells the others its offset. The control block can be mapped once all offsets are known.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use crate::buffer::Span;
use crate::call::{Call, Collective};
use crate::coll::shm::{ControlBlock, RankBlock};
use crate::coll::{Backend, CollectiveContext, HostContext};
use crate::engine::outlined;
use crate::error::{Error, Fallible, Result};
use crate::group::Group;
use crate::select::Implementation;

#[derive(Default)]
pub(crate) struct SharedMemory {
    /// `None` if some member does not share memory with this rank.
    rank_block: Option<Rc<RankBlock>>,
    /// Where each member's rank block lies in that member's segment.
    offsets: Vec<Cell<Option<usize>>>,
    control_block: OnceCell<ControlBlock>,
}

impl SharedMemory {
    pub(super) fn new(group: &Group, rank_block: Option<Rc<RankBlock>>) -> SharedMemory {
        let offsets = vec![Cell::new(None); group.size()];
        SharedMemory { rank_block, offsets, control_block: OnceCell::new() }
    }

    /// Whether the team has a control block, or will have one.
    #[inline]
    pub fn is_used(&self) -> bool {
        self.rank_block.is_some()
    }

    #[inline]
    pub fn control_block(&self) -> Option<&ControlBlock> {
        self.control_block.get()
    }

    pub fn knows_offset(&self, rank: usize) -> bool {
        self.offsets[rank].get().is_some()
    }

    /// Notes where a member's rank block lies, and maps the control block if that was the last.
    pub fn set_offset(&self, group: &Group, rank: usize, offset: usize) -> Result<()> {
        self.offsets[rank].set(Some(offset));
        let members = self.offsets.iter().enumerate().map(|(rank, it)| Some((rank, it.get()?)));
        if let Some(rank_block) = &self.rank_block
            && self.knows_offset(group.size() - 1)
            && let Some(members) = members.collect::<Option<Vec<_>>>()
        {
            let mapped =
                ControlBlock::new(group, rank_block.clone(), &members).map_err(|error| {
                    let own = group.job_rank(group.rank);
                    Error::system(format_args!("mapping the team's memory on rank {own}"), error)
                })?;
            self.control_block.get_or_init(|| mapped);
        }
        Ok(())
    }
}

impl<'a> Backend<HostContext<'a>> for SharedMemory {
    async fn run(&self, context: &HostContext<'a>, call: &Call, _: Implementation) -> Fallible {
        let control_block = self.control_block().expect("calls wait for the control block");
        outlined(context.on(control_block).run(call)).await?;
        if call.collective == Collective::Gatherv {
            Box::pin(gather_tails(context, call, control_block.gatherv_head())).await?;
        }
        Ok(())
    }

    fn abort(&self) {
        self.control_block().inspect(|control_block| control_block.revoke_buffers());
    }

    fn retire(&self) {
        self.rank_block.as_ref().inspect(|rank_block| rank_block.retire());
        self.control_block().inspect(|control_block| control_block.retire());
    }
}

/// Finishes a gatherv: whatever lies beyond the first `head` bytes of a block goes as a message.
async fn gather_tails(context: &HostContext<'_>, call: &Call, head: usize) -> Fallible {
    let tail = |block: Span| (block.len > head).then(|| block.slice(head..block.len));
    let (rank, mine) = (context.rank(), tail(call.input.whole));
    if rank != call.root {
        let Some(mine) = mine else { return Ok(()) };
        return context.send(call.root, mine).await;
    }
    let others = (0..context.size()).filter(|&peer| peer != rank);
    let receives: Vec<_> =
        others.filter_map(|peer| Some(context.recv(peer, tail(call.output.get(peer))?))).collect();
    if let Some((from, into)) = mine.zip(tail(call.output.get(rank))) {
        context.copy(from, into).await;
    }
    for receive in receives {
        receive.await?;
    }
    Ok(())
}
