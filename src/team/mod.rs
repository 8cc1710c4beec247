//! What stands behind a [`Comm`](crate::Comm), all of it under the engine's lock.
//!
//! A rank has one [`RankContext`]: its peers, its backends and its teams. A [`Team`] runs its collectives
//! one after another on its [lane], and its messages side by side in its [mailbox].
//!
//! Each collective has a fingerprint that covers it and all before it, and every flag and tag bears
//! that. So ranks that disagree never exchange data: they stall. A stalled rank [asks](watch) the
//! others where they are, which tells a mismatch from a late rank from a silent one. The survivors of
//! a team can [regroup] into a new one.

mod agreement;
mod context;
mod control;
mod cycles;
mod family;
#[cfg(feature = "cuda")]
mod gpu;
mod health;
mod lane;
mod levels;
mod line;
mod lookout;
mod mailbox;
mod numbering;
mod offload;
mod operation;
mod parcels;
mod parting;
mod peer;
mod permuting;
mod probe;
mod regroup;
mod relay;
mod remote;
mod report;
mod scripts;
mod watch;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

pub(crate) use agreement::{Loss, Verdict};
pub(crate) use context::{RankContext, Reply};
pub(crate) use control::Message;
pub(crate) use family::Family;
#[cfg(feature = "cuda")]
pub use gpu::GpuRoute;
#[cfg(feature = "cuda")]
pub(crate) use gpu::{Claims, Clearance, Launcher, Permuting, Work};
pub(crate) use lane::{Job, Task};
pub(crate) use line::Line;
pub(crate) use mailbox::{DeviceTransfer, P2pCall, RecvTarget};
pub(crate) use numbering::Numbering;
pub(crate) use operation::Operation;
pub(crate) use peer::{Offer, Peer};
pub(crate) use regroup::Regrouping;
pub(crate) use relay::watched_by;
pub(crate) use report::{Report, TeamReport};

use self::agreement::Agreement;
use self::mailbox::Mailbox;
use crate::coll::shm::{ControlBlock, RankBlock};
use crate::engine::TaskId;
use crate::fault::History;
use crate::group::Group;

pub(crate) struct Team {
    pub group: Rc<Group>,
    members: Vec<Member>,
    numbering: OnceCell<std::sync::Arc<Numbering>>,
    pub context: Rc<RankContext>,
    family: Family,
    /// Present if all members are shared-memory peers. The control block follows once all rank blocks are known.
    rank_block: Option<Rc<RankBlock>>,
    control_block: OnceCell<ControlBlock>,
    spread: levels::Spread,
    lane: TaskId,
    queue: RefCell<VecDeque<Job>>,
    running: Cell<Option<lane::Running>>,
    relay: relay::Relay,
    lookout: lookout::Lookout,
    offload: offload::Offload,
    mailbox: Mailbox,
    agreement: RefCell<Agreement>,
    /// Unfinished calls of `shrink` and `grow`, which go on when the team has failed.
    regroupings: Cell<usize>,
    #[cfg(feature = "cuda")]
    pub gpu: gpu::Gpu,
}

/// What this rank knows of a member.
struct Member {
    /// `None` for this rank.
    peer: Option<Rc<Peer>>,
    rank_block: Cell<Option<usize>>,
    /// Its latest calls, as it last told them.
    history: RefCell<History>,
    has_left: Cell<bool>,
    has_left_in_order: Cell<bool>,
}

impl std::ops::Deref for Team {
    type Target = Group;

    #[inline]
    fn deref(&self) -> &Group {
        &self.group
    }
}

impl Team {
    /// Hands a member's control message to the layer that it is for.
    fn deliver_control(&self, _from: usize, layer: crate::fault::Layer, _bytes: &[u8]) {
        match layer {
            crate::fault::Layer::P2p => {}
            crate::fault::Layer::Coll => {}
            crate::fault::Layer::Gpu => {}
        }
    }

    pub fn shares_memory(&self) -> bool {
        self.rank_block.is_some()
    }

    fn is_peer(&self, rank: usize, peer: &Rc<Peer>) -> bool {
        rank < self.size() && self.peer(rank).is_some_and(|it| Rc::ptr_eq(it, peer))
    }

    pub fn has_left(&self) -> bool {
        self.members[self.rank].has_left.get()
    }

    pub fn completed(&self) -> u64 {
        self.recorder.borrow().completed
    }

    /// The other ranks that have neither left nor been lost.
    fn present(&self) -> impl Iterator<Item = usize> + Clone {
        self.others().filter(|other| !other.1.has_left.get()).map(|other| other.0)
    }

    fn others(&self) -> impl Iterator<Item = (usize, &Member, &Peer)> + Clone {
        let members = self.members.iter().enumerate();
        members.filter_map(|(rank, member)| Some((rank, member, member.peer.as_deref()?)))
    }

    /// Notes where a member's part of the control block is, and sets the control block up once all are known.
    pub fn set_rank_block(&self, rank: usize, offset: usize) {
        self.members[rank].rank_block.set(Some(offset));
        let place = |member: &Member| {
            Some((
                member.peer.as_ref().and_then(|peer| peer.shm_peer().cloned()),
                member.rank_block.get()?,
            ))
        };
        if let Some(rank_block) = &self.rank_block
            && self.members.iter().all(|member| member.rank_block.get().is_some())
            && let Some(places) = self.members.iter().map(place).collect::<Option<Vec<_>>>()
        {
            match ControlBlock::new(rank_block.clone(), self.rank, &places) {
                Ok(control_block) => {
                    let gone = self.others().filter(|other| other.1.has_left.get());
                    gone.for_each(|other| self.health.lower(control_block.completed_by(other.0)));
                    drop(self.control_block.set(control_block));
                }
                Err(error) => {
                    let operation = format_args!(
                        "mapping the team's memory on rank {}",
                        self.job_rank(self.rank)
                    );
                    self.fail(crate::Error::system(operation, error));
                }
            }
        }
    }
}
