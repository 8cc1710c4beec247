//! The driver of the [fault machine](crate::fault): its view of the teams, and its outputs.

use std::cell::Ref;

use super::RankContext;
use crate::bootstrap::{PeerId, blame};
use crate::error::Error;
use crate::fault::{
    DataNetwork, FlightRecorder, Layer, Link, Output, PeerAction, PendingMessage, Running,
    TeamEvent, TeamInput, TeamView,
};
use crate::group::FaultDriver;
use crate::group::LocalRank;
use crate::team::Team;
use crate::transport::Peer;

impl FaultDriver for RankContext {
    fn handle(&self, team: u64, input: TeamInput) {
        self.drive(|machine, view| machine.handle(view, team, input));
    }
}

/// Does what the machine has asked for.
pub(super) fn carry_out_outputs(context: &RankContext) {
    let next = || context.machine.borrow_mut().poll_output();
    while let Some(output) = next() {
        match output {
            Output::Peer(id, action) => act_on_peer(context, id, action),
            Output::Team(id, event) => on_team_event(context, id, event),
            Output::Warn(text) => context.local.executor.log.warn(text),
        }
    }
}

pub(super) fn data_network(peer: &Peer, local: &LocalRank) -> Option<DataNetwork> {
    let (path, has_lost_probe) = peer.check_data_path(local.now(), local.config.timeout)?;
    Some(DataNetwork { name: path.network, has_lost_probe, is_broken: path.has_failed })
}

fn act_on_peer(context: &RankContext, id: PeerId, action: PeerAction) {
    let Some(peer) = context.local.peers.get(id) else { return };
    match action {
        PeerAction::Send(message) => peer.tell(&message),
        PeerAction::Dial => peer.connect(),
        PeerAction::Probe => peer.request_probe(),
        PeerAction::Expel(reason) => context.local.peers.expel(&peer, reason),
        PeerAction::NoteEnded => context.local.peers.note_ended(id),
        PeerAction::Admit => context.admit(&peer),
    }
}

fn on_team_event(context: &RankContext, id: u64, event: TeamEvent) {
    let Some(team) = &context.teams.by_id(id) else { return };
    match &event {
        TeamEvent::Aborted(error) => {
            let own = team.group.job_rank(team.group.rank);
            context
                .local
                .executor
                .log
                .debug(|| format!("a team has failed on rank {own}: {error}"));
            context.has_left_healthy_team.set(false);
            team.backends.abort();
            if let &(Error::PeerLost { job_rank, .. } | Error::Aborted { job_rank, .. }) = error
                && job_rank != own
            {
                blame(&context.local.info.borrow(), job_rank);
            }
        }
        TeamEvent::Received(from, Layer::P2p, bytes) => {
            postcard::from_bytes(bytes).into_iter().for_each(|it| team.messages.hear(*from, it));
        }
        TeamEvent::Received(from, Layer::Coll, bytes) => {
            if let Ok(offset) = postcard::from_bytes(bytes) {
                team.set_rank_block(*from, offset);
            }
        }
        TeamEvent::Received(from, Layer::Keyed, bytes) => {
            postcard::from_bytes(bytes).into_iter().for_each(|it| team.keyed.hear(*from, it));
        }
        TeamEvent::Removed { unmatched } => {
            team.discard_leftovers(unmatched);
            context.quarantine.add_team(team.clone());
            context.teams.remove(id);
        }
        _ => {}
    }
    team.group.apply(event);
}

impl TeamView for Team {
    fn recorder(&self) -> Ref<'_, FlightRecorder> {
        self.group.recorder.borrow()
    }

    fn link(&self, rank: usize) -> Link {
        match self.group.peer(rank) {
            Some(peer) if peer.has_endpoint() => Link::Ready,
            Some(peer) if peer.is_connected() => Link::Open,
            Some(peer) if peer.is_dialing() => Link::Dialing,
            _ => Link::Unused,
        }
    }

    fn linked(&self) -> Vec<usize> {
        self.group.linked()
    }

    fn running(&self) -> Option<Running> {
        self.queue.watch(self.messages.is_closing())
    }

    fn for_each_message(&self, visit: &mut dyn FnMut(PendingMessage)) {
        self.messages.for_each_pending(visit);
        self.keyed.for_each_pending(visit);
    }

    fn completed_in_shared_memory(&self, rank: usize) -> Option<u64> {
        let shared_memory = &self.backends.shared_memory;
        shared_memory.is_used().then(|| match shared_memory.control_block() {
            Some(control_block) => control_block.completed_by(rank),
            None if shared_memory.knows_offset(rank) => u64::MAX,
            None => 0,
        })
    }

    fn is_advancing_in_shared_memory(&self) -> bool {
        !self.backends.is_stuck()
    }

    fn data_network(&self, rank: usize) -> Option<DataNetwork> {
        data_network(self.group.peer(rank)?, &self.group.local)
    }
}
