//! What a rank tells `unisono status` about itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Team;
use crate::bootstrap::PeerInfo;

/// How many of a team's latest collectives are reported.
const RECENT: u64 = 8;

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub info: PeerInfo,
    /// Whether it waits for a running team to take it in.
    pub is_newcomer: bool,
    pub teams: Vec<TeamReport>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TeamReport {
    pub id: u64,
    /// The user's team, if the library has made this one for it.
    pub owner: Option<u64>,
    pub rank: usize,
    pub members: Vec<MemberReport>,
    /// What it is in, and for how long it has been.
    pub current: Option<(String, Duration)>,
    /// The job's ranks that, as far as it knows, hold that up.
    pub awaited: Vec<usize>,
    pub queued: usize,
    /// Its unfinished sends and receives.
    pub messages: Vec<String>,
    /// Its last finished collectives, oldest first.
    pub recent: Vec<String>,
    pub failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MemberReport {
    pub job_rank: usize,
    pub pid: u32,
    pub hostname: String,
    pub has_left: bool,
    /// How many collectives it has finished, if shared memory tells.
    pub completed: Option<u64>,
}

impl Team {
    pub(super) fn report(&self) -> TeamReport {
        let (recorder, agreement) = (self.recorder.borrow(), self.agreement.borrow());
        let unfinished =
            recorder.get(recorder.completed + 1).filter(|_| !self.health.has_aborted_locally());
        let (call, awaited) = match (unfinished, agreement.stand()) {
            (Some(entry), _) => (entry.to_string(), self.holding_up(entry.number)),
            (None, Some(_)) => ("shrink or grow".into(), agreement.awaited().collect()),
            (None, None) if self.mailbox.is_closing() => ("close".into(), self.mailbox.peers()),
            (None, None) => ("close".into(), self.holding_up(recorder.completed)),
        };
        let current = self.running.get().map(|it| (call, self.context.now() - it.started_at));
        let recent = recorder.since((recorder.completed + 1).saturating_sub(RECENT));
        let finished = recent.filter(|entry| entry.number <= recorder.completed);
        TeamReport {
            id: self.id,
            owner: self.owner_id(),
            rank: self.rank,
            members: (0..self.size()).map(|rank| self.report_on(rank)).collect(),
            current,
            awaited: self.job_ranks(&awaited),
            queued: self.queue.borrow().len(),
            messages: self.mailbox.describe(),
            recent: finished.map(ToString::to_string).collect(),
            failure: self.describe_failure(),
        }
    }

    fn report_on(&self, rank: usize) -> MemberReport {
        let own = self.context.info.borrow();
        let info = self.peer(rank).map_or(&*own, |peer| &peer.info);
        MemberReport {
            job_rank: info.rank,
            pid: info.pid,
            hostname: info.hostname.clone(),
            has_left: self.members[rank].has_left.get(),
            completed: self
                .backends
                .shared_memory
                .control_block()
                .map(|control_block| control_block.completed_by(rank)),
        }
    }

    /// The ranks that have not begun collective `number`, or have stopped answering.
    fn holding_up(&self, number: u64) -> Vec<usize> {
        let is_quiet = |rank| {
            let asked_at = self.peer(rank).and_then(|peer| peer.asked_at.get());
            asked_at.is_some_and(|at| self.context.now() - at > Duration::from_millis(200))
        };
        let is_behind = |rank: usize| self.members[rank].history.borrow().position() < number;
        let in_view = self.present().filter(|&rank| self.has_in_view(rank));
        in_view.filter(|&rank| is_behind(rank) || is_quiet(rank)).collect()
    }
}
