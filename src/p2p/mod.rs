//! Tagged messages between two ranks, with one matcher for all transports.
//!
//! Each message is announced by an *envelope*, and one sender's envelopes arrive in order. The
//! receiver matches them with its receives by source and tag. Matching here, and not in a transport,
//! makes a wrong type or length an error instead of a hang, lets a receiver learn a length that it
//! does not know, and makes messages behave alike on every transport.
//!
//! The length of a message decides how its data travels:
//!
//! | Length | Protocol | The send ends |
//! |---|---|---|
//! | Up to 16 KiB | *Eager*: the data follows the envelope. | At once |
//! | Up to the allowance | *Pushed*: the sender starts a transfer of its own for the data. | When that transfer has |
//! | Longer, or on a GPU | *Rendezvous*: the transfer starts when the receiver has matched the envelope. | Likewise |
//!
//! [`credit`] bounds what a rank holds for receives that it has not yet posted.
//!
//! A rank reads a peer's envelopes only while it waits for one. If it never does, the sender's frames
//! and pushed data stay in the transport. So a sender that makes no progress for a tick of the
//! watchdog says [`Notice::Drain`] over the control channel. The receiver's progress thread then takes
//! the messages into the unexpected queue, which is why any send within the allowance ends.

mod call;
mod credit;
mod frame;
mod job;
mod link;
mod matcher;
mod scope;
mod stream;
mod team;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures::future::select;

pub(crate) use self::call::{ANY_SOURCE, DeviceTransfer, P2pCall, RecvTarget};
pub(crate) use self::frame::short_code;
pub use self::job::MembershipChange;
pub(crate) use self::job::{Changes, EPHEMERAL, JobMessages, JobNotice, TypeRefusal};
pub(crate) use self::link::Link;
pub(crate) use self::matcher::{Delivery, Receipt};
use self::matcher::{Matcher, Phase};
pub(crate) use self::scope::{Incident, Notice, Scope};
#[cfg(test)]
pub(crate) use self::stream::key_of;
use crate::buffer::{CallerBuffers, Regions};
use crate::call::OperationKind;
use crate::engine::progress_thread::WATCH;
use crate::engine::{AnyOutput, RequestId, RequestOwner, until};
use crate::fault::PendingMessage;
use crate::observe::Queues;

/// The messages of one [`Scope`]: its matcher, and the task that polls that while it has work.
pub(crate) struct Messages {
    scope: Rc<dyn Scope>,
    matcher: RefCell<Matcher>,
    has_task: Cell<bool>,
}

impl Messages {
    pub fn new(scope: Rc<dyn Scope>) -> Rc<Messages> {
        let matcher = Matcher::new(scope.clone()).into();
        Rc::new(Messages { scope, matcher, has_task: Cell::new(false) })
    }

    /// Starts a call, which fixes its place in the order of messages. The output of a call that
    /// receives is a [`Delivery`].
    pub fn start(
        self: &Rc<Self>,
        request: RequestId,
        call: P2pCall,
        device: Option<Rc<dyn DeviceTransfer>>,
    ) {
        let owner = Rc::downgrade(self);
        self.scope.local().executor.requests.set_owner(request, owner);
        self.scope.counters().count_call(OperationKind::Named(call.name()), call.known_bytes());
        self.update(|matcher| matcher.start(request, call, device));
    }

    /// Tries to finish a call without a request, waiting a moment for its peer. If that
    /// gives `None`, the call must be started next, and says whether its sending half is done.
    /// Otherwise the result has the receipt of a call that receives.
    #[inline]
    pub fn try_call(
        self: &Rc<Self>,
        call: &mut P2pCall,
        memory: &CallerBuffers,
    ) -> Option<Option<Receipt>> {
        let receipt = self.update(|matcher| {
            let mut unwoken = None;
            if let Some((rank, data)) = call.send {
                // SAFETY: the span is the caller's input, and the call has not returned.
                call.is_sent = matcher.try_send(call, rank, unsafe { memory.bytes(data) });
                unwoken = Some(call.is_sent.then_some(rank)?);
                self.scope.counters().count_sent(data.len);
            }
            // Where ranks share cores, the receive may give this core to the rank that must wake.
            unwoken.take_if(|_| matcher.is_crowded()).inspect(|&rank| matcher.wake_receiver(rank));
            let receipt =
                call.recv.map_or(Some(None), |_| matcher.try_recv(call, memory).map(Some));
            unwoken.inspect(|&rank| matcher.wake_receiver(rank));
            receipt
        })?;
        self.scope.counters().count_call(OperationKind::Named(call.name()), call.known_bytes());
        receipt.inspect(|receipt| self.scope.counters().count_received(receipt.len));
        Some(receipt)
    }

    /// As [`Self::try_call`], for a send of `data`. Returns whether it has ended.
    pub fn try_send(self: &Rc<Self>, call: &P2pCall, rank: usize, data: &[u8]) -> bool {
        let send = |it: &mut Matcher| it.try_send(call, rank, data).then(|| it.wake_receiver(rank));
        let is_sent = self.update(send).is_some();
        if is_sent {
            self.scope.counters().count_sent(data.len());
            self.scope.counters().count_call(OperationKind::Named(call.name()), data.len());
        }
        is_sent
    }

    /// Ends a send that still waits for credit. Returns whether it was such a send.
    pub fn withdraw(self: &Rc<Self>, request: RequestId) -> bool {
        self.update(|matcher| matcher.withdraw(request))
    }

    /// Takes back a message that [`Self::try_call`] has received, but the user never saw.
    pub fn take_back(self: &Rc<Self>, receipt: Receipt, data: Vec<u8>) {
        self.scope.counters().count_returned(receipt.len);
        self.update(|matcher| matcher.take_back(receipt, data));
    }

    /// Handles a notice from the matcher of `rank`.
    pub fn hear(self: &Rc<Self>, rank: usize, notice: Notice) {
        self.update(|matcher| matcher.hear(rank, notice));
    }

    /// To be called when a control channel has opened.
    pub fn on_connected(self: &Rc<Self>) {
        self.update(Matcher::notice_new_link);
    }

    /// To be called at each tick of the watchdog.
    pub fn tick(&self) {
        self.matcher.borrow_mut().tick();
    }

    /// Shows the watchdog a few pending calls that stand for all.
    pub fn for_each_pending(&self, visit: &mut dyn FnMut(PendingMessage)) {
        self.matcher.borrow().for_each_watched(visit);
    }

    pub fn queues(&self) -> Queues {
        self.matcher.borrow().queues()
    }

    pub fn has_calls(&self) -> bool {
        self.matcher.borrow().has_calls()
    }

    /// Whether the rank is leaving, and still waits for its messages.
    pub fn is_closing(&self) -> bool {
        self.matcher.borrow().is_closing()
    }

    /// Waits for the messages of a rank that is leaving, as [`matcher::closing`] describes.
    pub async fn close(self: &Rc<Self>) {
        let local = self.scope.local();
        let enter = |phase| self.update(|matcher| matcher.enter(phase));
        let have_calls_ended = || {
            self.update(Matcher::fail_unsent_receives);
            !self.has_calls()
        };
        enter(Phase::Closing);
        select(until(have_calls_ended), local.after(WATCH)).await;
        if self.has_calls() {
            enter(Phase::Discarding);
            until(have_calls_ended).await;
        }
        enter(Phase::Flushing(local.now()));
        until(|| self.matcher.borrow().is_flushed()).await;
        // UCX cannot end a receive that has matched, so those that are under way get time to finish.
        enter(Phase::Closed);
        select(until(|| self.matcher.borrow().is_idle()), local.after(local.config.timeout)).await;
        self.matcher.borrow_mut().leave();
        // The task holds the scope, and nothing polls it any more once the last team has been left.
        until(|| !self.has_task.get()).await;
    }

    /// Has the transports drop what peers sent in vain. All of the ranks must have left.
    pub fn discard_leftovers(&self) {
        self.matcher.borrow().discard_leftovers();
    }

    /// Changes the matcher, and starts the task if that leaves it with work.
    #[inline]
    fn update<T>(self: &Rc<Self>, change: impl FnOnce(&mut Matcher) -> T) -> T {
        let mut matcher = self.matcher.borrow_mut();
        let result = change(&mut matcher);
        if !self.has_task.get() && !matcher.is_idle() {
            self.spawn_task();
        }
        result
    }

    fn spawn_task(self: &Rc<Self>) {
        let executor = &self.scope.local().executor;
        self.has_task.set(true);
        executor.resume(executor.spawn(self.clone().run()));
    }

    async fn run(self: Rc<Self>) {
        while let Some(incident) = poll_fn(|_| self.poll_matcher()).await {
            self.scope.handle(&self, incident).await;
        }
        self.has_task.set(false);
    }

    /// Is ready with a fault, or with nothing once the matcher is idle.
    fn poll_matcher(&self) -> Poll<Option<Incident>> {
        let mut matcher = self.matcher.borrow_mut();
        // What has arrived is delivered even if its sender has died since.
        matcher.progress();
        if let Some(incident) = matcher.incidents.pop_front() {
            return Poll::Ready(Some(incident));
        }
        if self.scope.has_failed() {
            matcher.fail_all();
        }
        if matcher.is_idle() { Poll::Ready(None) } else { Poll::Pending }
    }
}

impl RequestOwner for Messages {
    fn set_deadline(&self, request: RequestId, deadline: Duration) {
        self.matcher.borrow_mut().set_deadline(request, deadline);
    }

    fn detach(self: Rc<Self>, request: RequestId, output: AnyOutput) {
        match output.and_then(|output| output.downcast::<Delivery>().ok()) {
            Some(delivery) => {
                let memory = self.scope.local().executor.requests.memory(request);
                self.scope.counters().count_returned(delivery.receipt.len);
                self.update(|matcher| matcher.undeliver(*delivery, &memory));
            }
            None => self.update(|matcher| matcher.cancel_receive(request)),
        }
    }
}
