//! What a rank tells `unisono status` about itself.

use serde::{Deserialize, Serialize};

use super::Team;
use super::context::RankContext;
use crate::bootstrap::PeerInfo;
use crate::fault::Activity;

/// How many of a team's latest collectives are reported.
const RECENT: u64 = 8;

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub info: PeerInfo,
    /// Whether the rank waits for a running team to admit it.
    pub is_joiner: bool,
    pub teams: Vec<TeamReport>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TeamReport {
    pub id: u64,
    /// The user's team, if the library has made this one for it.
    pub owner: Option<u64>,
    pub rank: usize,
    pub members: Vec<MemberReport>,
    pub activity: Activity,
    /// How many requests wait in the work queue.
    pub queued: usize,
    /// The rank's last finished collectives, oldest first.
    pub recent: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MemberReport {
    pub job_rank: usize,
    pub pid: u32,
    pub hostname: String,
    pub is_gone: bool,
    /// How many collectives the member has finished, if the team shares memory.
    pub completed: Option<u64>,
}

impl Report {
    pub(super) fn of(context: &RankContext) -> Report {
        Report {
            info: context.local.info.borrow().clone(),
            is_joiner: context.local.config.join
                && !context.has_team()
                && !context.has_joined.get(),
            teams: context.teams.joined().iter().filter_map(|team| TeamReport::of(team)).collect(),
        }
    }
}

impl TeamReport {
    fn of(team: &Team) -> Option<TeamReport> {
        let group = &team.group;
        let activity = team.context.drive(|machine, view| machine.activity(view, group.id))?;
        let recorder = group.recorder.borrow();
        let recent = recorder.since((recorder.completed + 1).saturating_sub(RECENT));
        let finished = recent.filter(|entry| entry.number <= recorder.completed);
        Some(TeamReport {
            id: group.id,
            owner: group.owner_id(),
            rank: group.rank,
            members: (0..group.size()).map(|rank| MemberReport::of(team, rank)).collect(),
            activity,
            queued: team.queue.waiting(),
            recent: finished.map(ToString::to_string).collect(),
        })
    }
}

impl MemberReport {
    fn of(team: &Team, rank: usize) -> MemberReport {
        let own = team.group.local.info.borrow();
        let info = team.group.peer(rank).map_or(&*own, |peer| &peer.info);
        let control_block = team.backends.shared_memory.control_block();
        MemberReport {
            job_rank: info.rank,
            pid: info.pid,
            hostname: info.hostname.clone(),
            is_gone: team.group.is_gone(rank),
            completed: control_block.map(|control_block| control_block.completed_by(rank)),
        }
    }
}
