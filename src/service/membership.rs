//! [`Membership`]: the changes in who belongs to a job, as a stream.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::Stream;
use pin_project::pin_project;

use crate::api::{Job, Op};
use crate::p2p::{Changes, MembershipChange};

/// The stream of [`Job::membership`].
#[pin_project]
#[must_use = "a stream does nothing until it is polled"]
pub struct Membership {
    job: Job,
    /// Whether the other ranks are checked for silence while the stream waits.
    probes: bool,
    unread: VecDeque<MembershipChange>,
    /// The number of the first change that has not been fetched.
    next: u64,
    #[pin]
    fetching: Option<Op<Changes>>,
}

impl Job {
    /// The changes in who belongs to the job, as this rank learns of them. The stream begins with a
    /// `Lost` or `Left` for each rank that is absent now and a `Waiting` for each joiner that is known to
    /// wait, and ends when this rank's last `Comm` has
    /// gone.
    ///
    /// While the stream is awaited, every rank of the job asks a few others for a sign of life every
    /// second, and passes on what it learns. One that is silent for [`timeout`](crate::Config::timeout) is given up for good.
    ///
    /// ```
    /// use futures::StreamExt;
    /// use unisono::service::MembershipChange;
    ///
    /// # futures::executor::block_on(async {
    /// let mut comms = unisono::Comm::local(2)?;
    /// let mut changes = comms[0].job().membership();
    /// comms.remove(1).close().await?;
    /// assert!(matches!(changes.next().await, Some(MembershipChange::Left { rank: 1, .. })));
    /// # unisono::Result::<()>::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Dropping a call of `next` loses no change.
    pub fn membership(&self) -> Membership {
        let Changes { changes, next } = self.current_departures();
        Membership { job: self.clone(), probes: true, unread: changes, next, fetching: None }
    }

    /// The changes from now on, as far as this rank learns of them without asking.
    pub(super) fn later_changes(&self) -> Membership {
        Membership { probes: false, unread: VecDeque::new(), ..self.membership() }
    }
}

impl Stream for Membership {
    type Item = MembershipChange;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<MembershipChange>> {
        let mut this = self.project();
        if this.unread.is_empty() {
            if this.fetching.is_none() {
                this.fetching.set(Some(this.job.changes(*this.next, *this.probes)));
            }
            let fetching = this.fetching.as_mut().as_pin_mut().expect("it has just been started");
            let fetched = ready!(fetching.poll(cx));
            this.fetching.set(None);
            if let Ok(Changes { changes, next }) = fetched {
                (*this.unread, *this.next) = (changes, next);
            }
        }
        Poll::Ready(this.unread.pop_front())
    }
}
