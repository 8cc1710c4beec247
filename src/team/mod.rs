//! What stands behind a [`Comm`](crate::Comm), all of it under the engine's lock.
//!
//! A rank has one [`RankContext`]: its peers, its backends and its teams. A [`Team`] runs its collectives
//! one after another on its [lane], and its messages side by side in its [`Messages`].

mod context;
mod lane;
mod report;
mod startup;
mod stats;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

pub(crate) use context::RankContext;
pub(crate) use lane::{Job, Regrouping, Task};
pub(crate) use report::{Report, TeamReport};
pub(crate) use startup::StartingRank;

use crate::coll::Backends;
use crate::engine::TaskId;
use crate::fault::Series;
use crate::gpu::TeamGpu;
use crate::group::Group;
use crate::p2p::Messages;

pub(crate) struct Team {
    pub group: Rc<Group>,
    series: OnceCell<std::sync::Arc<Series>>,
    pub context: Rc<RankContext>,
    pub backends: Backends,
    lane: TaskId,
    queue: RefCell<VecDeque<Job>>,
    running: Cell<Option<lane::Running>>,
    pub messages: Rc<Messages>,
    /// Unfinished calls of `shrink` and `grow`, which go on when the team has failed.
    regroupings: Cell<usize>,
    pub gpu: Rc<TeamGpu>,
}

impl std::ops::Deref for Team {
    type Target = Group;

    #[inline]
    fn deref(&self) -> &Group {
        &self.group
    }
}

impl Team {
    pub fn shares_memory(&self) -> bool {
        self.backends.shared_memory.is_used()
    }

    pub fn has_left(&self) -> bool {
        self.group.is_gone(self.group.rank)
    }

    pub fn completed(&self) -> u64 {
        self.group.recorder.borrow().completed
    }

    pub fn series(&self) -> &std::sync::Arc<Series> {
        self.series.get().expect("the team has formed")
    }

    /// Notes where a member's part of the control block is, and sets the control block up once all are known.
    pub fn set_rank_block(&self, rank: usize, offset: usize) {
        if let Err(error) = self.backends.shared_memory.set_offset(&self.group, rank, offset) {
            self.group.fail(error);
        }
    }
}
