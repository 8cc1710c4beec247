//! What becomes of a rank's messages when it leaves.
//!
//! A rank that closes finishes its sends, and waits for each receive whose `Op` still exists. Two
//! such ranks could wait for each other for ever. So a rank that has to wait tells its peers that it
//! is closing, and how many messages it has sent them. Once all of those have arrived, a closing
//! peer fails the receives that are left, without failing the team.

use std::rc::Rc;

use futures::future::select;

use super::Part;
use crate::engine::progress_thread::WATCH;
use crate::engine::until;
use crate::error::Error;
use crate::fault::Layer;
use crate::team::Team;

impl Team {
    /// Waits for the point-to-point calls of a rank that is leaving, and then ends their task.
    pub(in crate::team) async fn close_mailbox(self: &Rc<Self>) {
        let mailbox = &self.mailbox;
        let is_settled = || mailbox.is_settled(self);
        mailbox.is_closing.set(true);
        if !is_settled() {
            mailbox.account(self.rank).last_sent = Some(mailbox.tally(self.rank).sent);
            let ranks = Vec::from_iter(mailbox.accounts.borrow().keys().copied());
            ranks.into_iter().for_each(|rank| self.tell_of_closing(rank));
        }
        let has_settled = || {
            self.fail_unsent_receives();
            is_settled()
        };
        select(until(has_settled), self.context.after(WATCH)).await;
        // Ranks that leave with sends to each other that nobody receives would wait for ever.
        until(|| {
            if !has_settled() {
                let discarded = (0..self.size())
                    .filter(|&it| self.peer(it).is_some_and(|it| it.has_endpoint()))
                    .try_for_each(|rank| self.discard_unclaimed(rank));
                discarded.unwrap_or_else(|fault| mailbox.fault.set(Some(fault)));
            }
            is_settled()
        })
        .await;
        // UCX cannot end a receive that has matched.
        let are_discarded = until(|| mailbox.discards.get() == 0);
        select(are_discarded, self.context.after(self.context.config.timeout)).await;
        mailbox.is_closed.set(true);
        if let Some(task) = mailbox.task.get() {
            self.executor().resume(task);
        }
        // The task holds the team, and once the last team is left nothing polls it any more.
        until(|| mailbox.task.get().is_none()).await;
    }

    fn tell_of_closing(&self, rank: usize) {
        let mut account = self.mailbox.account(rank);
        if !std::mem::replace(&mut account.is_told_of_closing, true) {
            let message = (false, account.tally);
            drop(account);
            self.group.send_control(rank, Layer::P2p, &message);
        }
    }

    pub(in crate::team) fn send_final_counts(&self) {
        for rank in Vec::from_iter(self.mailbox.accounts.borrow().keys().copied()) {
            self.group.send_control(rank, Layer::P2p, &(true, self.mailbox.tally(rank)));
        }
    }

    pub(in crate::team) fn receive_p2p_control(&self, rank: usize, bytes: &[u8]) {
        match postcard::from_bytes::<(bool, super::account::Tally)>(bytes) {
            Ok((true, tally)) => self.mailbox.close_account(rank, tally),
            Ok((false, tally)) => self.hear_closing(rank, tally.sent),
            Err(_) => {}
        }
    }

    fn hear_closing(&self, rank: usize, sent: u64) {
        self.mailbox.account(rank).last_sent = Some(sent);
        if self.mailbox.is_closing() {
            self.tell_of_closing(rank);
        }
    }

    fn fail_unsent_receives(&self) {
        let mut unsent = Vec::new();
        for (&rank, account) in self.mailbox.accounts.borrow_mut().iter_mut() {
            unsent.extend(account.take_unsent().into_iter().map(|key| (rank, key)));
        }
        for (rank, key) in unsent {
            let reason = "it closed its Comm without sending this message";
            let error = Error::lost(self.named(rank), self.mailbox.p2p_call(key).0, reason);
            self.mailbox.pending.borrow_mut()[key].refusal = Some(error.into());
            self.end_part(Part::Claim(key), rank);
        }
    }
}
