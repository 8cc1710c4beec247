//! What ranks tell each other besides data. A healthy team says nothing between its start and end.

use serde::{Deserialize, Serialize};

use super::Team;
use super::agreement::{Loss, Stand};
use super::cycles::Wait;
use super::health::Cause;
use super::mailbox::Tally;
use crate::error::Error;
use crate::fault::{History, Layer};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// About a team, from the member with that rank.
    Team { team: u64, from: usize, news: News },
    /// The sender's UCX address. It ends what is said at once over a new link.
    Hello { address: Vec<u8> },
    /// Asks the receiver to [connect](super::remote) through UCX, before the sender does.
    Connect,
    /// The answer to that.
    Connected,
    /// Asks the receiver to [send a probe](super::probe) through UCX.
    Probe,
    /// The answer to that.
    Probed,
    /// What the sender is [waiting for](super::cycles). It precedes each answer about a team.
    Waits(Vec<Wait>),
    /// The answer to a question about a team that this rank may be about to form.
    Alive,
    /// The answer to a question about a team that this rank will never have.
    Stranger { team: u64 },
    /// One of the two is about to close its UCX worker, and the sender will use it no more.
    Parting { has_farewell: bool },
    /// To a newcomer: the team has agreed to take it in.
    Welcome,
    /// The sender goes on without the receiver, and so the end of their link is no death.
    Expelled,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum News {
    /// Where the sender's part of the control block is.
    RankBlock(usize),
    /// The sender's latest calls, how many it has finished, and whether it wants the receiver's.
    Position { history: History, completed: u64, asks: bool },
    /// The ranks that have not begun that collective, as its [lookout](super::lookout) has found.
    Laggards { number: u64, ranks: Vec<usize> },
    /// The sender finished so many collectives, and will finish no more.
    Failed {
        completed: u64,
        #[serde(with = "crate::error::wire")]
        cause: Error,
    },
    /// No collective beyond `limit` may finish, as the sender has found or been told.
    Doomed { limit: u64, cause: Cause },
    /// The sender has left, and will not read or write for this team again.
    Left { completed: u64, history: History, tally: Tally, has_panicked: bool },
    /// The sender is about to leave, and has sent the receiver its last message, of so many.
    Closing { sent: u64 },
    /// The sender has called `shrink`, which fails the [derived teams](super::family).
    Shrinking,
    /// Where the sender stands in the agreement on the survivors.
    Stand(Stand),
    /// The sender has heard these ranks' last words, and they had taken no stand.
    Absent(Vec<usize>),
    /// A message of a layer above.
    Upper(Layer, Vec<u8>),
}

impl Team {
    pub(super) fn message(&self, news: News) -> Message {
        Message::Team { team: self.id, from: self.rank, news }
    }

    pub(super) fn tell(&self, rank: usize, news: News) {
        if let Some(peer) = self.peer(rank).filter(|peer| !peer.is_gone()) {
            peer.tell(self.message(news));
        }
    }

    pub(super) fn tell_all(&self, news: &News) {
        self.others().for_each(|(rank, ..)| self.tell(rank, news.clone()));
    }

    pub(super) fn position(&self, asks: bool) -> News {
        let recorder = self.recorder.borrow();
        News::Position { history: recorder.history(), completed: recorder.completed, asks }
    }

    pub(super) fn announce_leaving(&self, has_panicked: bool) {
        let (completed, history) =
            (self.recorder.borrow().completed, self.recorder.borrow().history());
        let left = |history, tally| News::Left { completed, history, tally, has_panicked };
        for (rank, ..) in self.others().filter(|other| other.2.is_linked()) {
            self.tell(rank, left(history.clone(), self.mailbox.tally(rank)));
        }
        // No message has passed between this rank and the others.
        self.context.keep_parting(self, left(history.into_last(), Tally::default()));
    }

    pub(super) fn hear(&self, from: usize, news: News) {
        let member = &self.members[from];
        match news {
            News::RankBlock(offset) => self.set_rank_block(from, offset),
            News::Position { history, completed, asks } => {
                if asks && from < self.rank && history.position() > completed {
                    self.lookout.relieve(history.position(), self.context.now());
                }
                member.history.replace(history);
                self.compare_with(from);
                if let Some(peer) = self.peer(from).filter(|_| asks) {
                    peer.tell(Message::Waits(self.context.waits(peer.info.identity)));
                    self.tell(from, self.position(false));
                }
            }
            News::Laggards { number, ranks } => self.lookout.note(number, ranks),
            News::Failed { completed, cause } => {
                self.health.mark_failed(completed, Cause::Error(cause))
            }
            News::Doomed { limit, cause } => self.health.mark_failed(limit, cause),
            News::Left { completed, history, tally, has_panicked } => {
                member.has_left.set(true);
                member.has_left_in_order.set(true);
                member.history.replace(history);
                self.mailbox.close_account(from, tally);
                self.compare_with(from);
                self.health.mark_failed(completed, Cause::Left { rank: from, has_panicked });
                self.agreement.borrow_mut().lose(from, Loss::Ended);
                self.witness(from);
                self.mend_ring();
            }
            News::Closing { sent } => self.hear_closing(from, sent),
            News::Upper(layer, bytes) => self.deliver_control(from, layer, &bytes),
            News::Shrinking => self.note_shrinking(from),
            News::Stand(stand) => self.agreement.borrow_mut().hear(from, stand),
            News::Absent(ranks) => {
                // Over a link of its own this rank hears the same, in the right order.
                let is_unmet = |rank: &usize| {
                    let peer = self.members.get(*rank).and_then(|member| member.peer.as_ref());
                    peer.is_some_and(|peer| !peer.is_met())
                };
                let mut agreement = self.agreement.borrow_mut();
                ranks.into_iter().filter(is_unmet).for_each(|it| agreement.lose(it, Loss::Ended));
            }
        }
        self.pass_on();
    }

    /// Fails the team if a member's last known calls differ from this rank's.
    pub(super) fn compare_with(&self, rank: usize) {
        let difference =
            self.recorder.borrow().first_difference(&self.members[rank].history.borrow());
        if let Some(calls) = difference {
            self.fail(self.mismatch(rank, calls));
        }
    }

    /// No more will be heard from a member.
    pub(super) fn lose(&self, rank: usize, loss: Loss, reason: &str) {
        self.agreement.borrow_mut().lose(rank, loss);
        if self.members[rank].has_left.replace(true) {
            return;
        }
        if loss == Loss::Ended {
            self.witness(rank);
        }
        self.mend_ring();
        if self.precedes(rank) || !self.peer(rank).is_some_and(|peer| peer.has_vanished()) {
            let shm = &self.backends.shared_memory;
            let limit = match (shm.control_block(), shm.is_used(), shm.knows_offset(rank)) {
                // What it finished on the control block is still there for the others to finish.
                (Some(control_block), ..) => control_block.completed_by(rank),
                // The control block will tell, once the last rank block is known.
                (None, true, true) => u64::MAX,
                (None, true, false) => 0,
                // Its part of the running collective may have arrived, so the watch decides on that.
                (None, false, _) => self.recorder.borrow().started,
            };
            self.health.mark_failed(limit, Cause::Lost { rank, reason: reason.into() });
            self.pass_on();
        }
    }
}
