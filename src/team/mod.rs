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
mod line;
mod lookout;
mod mailbox;
mod numbering;
mod operation;
mod parting;
mod peer;
mod probe;
mod regroup;
mod relay;
mod remote;
mod report;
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
use crate::coll::Backends;
use crate::engine::TaskId;
use crate::fault::History;
use crate::group::Group;

pub(crate) struct Team {
    pub group: Rc<Group>,
    members: Vec<Member>,
    numbering: OnceCell<std::sync::Arc<Numbering>>,
    pub context: Rc<RankContext>,
    family: Family,
    backends: Backends,
    lane: TaskId,
    queue: RefCell<VecDeque<Job>>,
    running: Cell<Option<lane::Running>>,
    relay: relay::Relay,
    lookout: lookout::Lookout,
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
        self.backends.shared_memory.is_used()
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
        let shared_memory = &self.backends.shared_memory;
        if let Err(error) = shared_memory.set_offset(&self.group, rank, offset) {
            self.fail(error);
        } else if let Some(control_block) = shared_memory.control_block() {
            let gone = self.others().filter(|other| other.1.has_left.get());
            gone.for_each(|other| self.health.lower(control_block.completed_by(other.0)));
        }
    }
}
