//! Telling members that connect late that this rank has left their team.
//!
//! A rank that leaves a sparse team tells only the members with which it is connected. It keeps its
//! last words for the others, and begins every new channel with them. A peer ignores those for teams
//! that it does not have.

use std::collections::VecDeque;

use super::context::Context;
use super::members::Scope;
use super::message::{Message, TeamMessage};
use crate::bootstrap::PeerId;

/// For how many teams the last words are kept. A member that connects later than that finds that this
/// rank does not know the team, and takes it for lost.
const MOST_KEPT: usize = 1024;

#[derive(Default)]
pub(super) struct Departures(VecDeque<Vec<Message>>);

impl Departures {
    pub fn keep(&mut self, scope: &Scope, last_words: impl IntoIterator<Item = TeamMessage>) {
        let informed = scope.present().into_iter().filter(|&rank| scope.is_connected(rank)).count();
        if informed < scope.members.others_present() {
            self.0.push_back(last_words.into_iter().map(|body| scope.wrap(body)).collect());
        }
        if self.0.len() > MOST_KEPT {
            self.0.pop_front();
        }
    }

    pub fn inform(&self, cx: &mut Context, peer: PeerId) {
        self.0.iter().flatten().for_each(|message| cx.send(peer, message.clone()));
    }
}
