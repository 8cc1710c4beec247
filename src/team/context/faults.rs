//! The driver of the [fault machine](crate::fault): its view of the teams, and its outputs.

use std::cell::Ref;

use super::RankContext;
use super::joining::Welcome;
use crate::bootstrap::{PeerId, blame};
use crate::error::Error;
use crate::fault::{
    Deadline, FlightRecorder, Layer, Link, Machine, Output, PeerAction, PendingMessage, Running,
    TeamEvent, TeamInput, TeamView, View,
};
use crate::group::FaultDriver;
use crate::team::Team;

impl FaultDriver for RankContext {
    fn handle(&self, team: u64, input: TeamInput) {
        self.drive(|machine, view| machine.handle(view, team, input));
    }
}

impl RankContext {
    /// Gives the machine an input, and carries out its outputs. An output may lead to a nested
    /// call, which takes over the rest of the queue, so the order is kept.
    pub(in crate::team) fn drive<T>(&self, input: impl FnOnce(&mut Machine, &dyn View) -> T) -> T {
        let result = input(&mut self.machine.borrow_mut(), &*self.teams.borrow());
        let next = || self.machine.borrow_mut().poll_output();
        while let Some(output) = next() {
            match output {
                Output::Peer(id, action) => self.act_on_peer(id, action),
                Output::Team(id, event) => self.on_team_event(id, event),
                Output::Warn(text) => self.local.executor.log.warn(text),
            }
        }
        result
    }

    fn act_on_peer(&self, id: PeerId, action: PeerAction) {
        let Some(peer) = self.local.peers.get(id) else { return };
        match action {
            PeerAction::Send(message) => peer.tell(&message),
            PeerAction::Dial => peer.connect(),
            PeerAction::Probe => peer.request_probe(),
            PeerAction::Expel => self.local.peers.expel(&peer),
            PeerAction::Admit => peer.tell(&Welcome),
        }
    }

    fn on_team_event(&self, id: u64, event: TeamEvent) {
        let Some(team) = &self.team_named(id) else { return };
        match &event {
            TeamEvent::Aborted(error) => {
                let own = team.group.job_rank(team.group.rank);
                self.local
                    .executor
                    .log
                    .debug(|| format!("a team has failed on rank {own}: {error}"));
                self.has_served.set(false);
                team.backends.abort();
                if let &(Error::PeerLost { job_rank, .. } | Error::Aborted { job_rank, .. }) = error
                    && job_rank != own
                {
                    blame(&self.local.info.borrow(), job_rank);
                }
            }
            TeamEvent::Received(from, Layer::P2p, bytes) => {
                postcard::from_bytes(bytes)
                    .into_iter()
                    .for_each(|it| team.messages.hear(*from, it));
            }
            TeamEvent::Received(from, Layer::Coll, bytes) => {
                if let Ok(offset) = postcard::from_bytes(bytes) {
                    team.set_rank_block(*from, offset);
                }
            }
            TeamEvent::Removed { unmatched } => self.remove(team, unmatched),
            _ => {}
        }
        team.group.apply(event);
    }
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

    fn running(&self) -> Option<Running> {
        let deadline = |request, issued_at| {
            Some(Deadline { issued_at, limit: self.group.executor().requests.deadline(request)? })
        };
        let (running, queue) = (self.running.get()?, self.queue.borrow());
        Some(Running {
            started_at: running.started_at,
            deadline: deadline(running.request, running.issued_at),
            queued: queue.iter().filter_map(|job| deadline(job.request, job.issued_at)).collect(),
            awaits_messages: self.messages.is_closing(),
        })
    }

    fn for_each_message(&self, visit: &mut dyn FnMut(PendingMessage)) {
        self.messages.for_each_pending(visit);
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

    fn network_failure(&self, rank: usize) -> Option<String> {
        let local = &self.group.local;
        self.group.peer(rank)?.data_path_failure(local.now(), local.config.timeout)
    }
}
