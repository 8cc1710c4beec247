//! A starting process's part in the rendezvous.

use std::convert::Infallible;
use std::future::pending;
use std::io::ErrorKind::{AddrInUse, PermissionDenied};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep};

use super::findings::Findings;
use super::gathering::{Gathered, Gathering, return_period};
use super::holder::{Holder, LONGEST_SILENCE};
use super::messages::{Answer, Hello, Outcome, Registration};
use crate::bootstrap::info::{MemberList, PeerInfo};
use crate::bootstrap::launch::{Launch, Role};
use crate::bootstrap::network::AddressBook;
use crate::config::Config;
use crate::control::timer::expiry;
use crate::engine::WriteQueue;
use crate::error::{Error, Result};
use crate::os::socket::{is_shortage, probe_when_idle};

/// How long a process waits before it tries the ways that a normal start does not need.
const HEAD_START: Duration = Duration::from_millis(100);

/// The pause between two tries to reach the rendezvous of a job of `size` ranks.
pub(crate) fn pause(size: usize) -> Duration {
    Duration::from_micros(50 * size as u64).max(Duration::from_millis(10))
}

/// Waits at the rendezvous until the job's first team forms, or a running team admits this process.
pub(crate) async fn meet(
    launch: &Launch,
    addresses: &AddressBook,
    own: &PeerInfo,
    config: &Config,
) -> Result<Outcome> {
    if own.size == 1 && launch.role == Role::Member {
        return Ok(Outcome::Forms(Some(MemberList::first(vec![own.clone()]))));
    }
    let (own, findings) = (&Registration::new(launch, own), &Findings::new(launch, addresses));
    let meeting = Meeting { addresses, own, config, findings, start: Instant::now() };
    let mut gathering = None;
    let gathered = tokio::select! {
        biased;
        gathered = meeting.hold(&mut gathering) => gathered,
        answer = meeting.register() => answer.map(Gathered::Answered),
        error = meeting.give_up() => Err(error),
        never = meeting.announce() => match never {},
        never = meeting.warn() => match never {},
    };
    let (outcome, for_clients) = match gathered {
        Ok(Gathered::AllRanks(list)) => (Ok(Outcome::Forms(Some(list))), Some(Answer::Formed)),
        Ok(Gathered::Answered(Answer::Admitted(list, launch))) => {
            *addresses.launch.lock() = launch;
            (Ok(Outcome::Joins(*list)), None)
        }
        Ok(Gathered::Answered(Answer::Refused(error))) => (Err(error.into()), None),
        Ok(Gathered::Answered(_)) => (Ok(Outcome::Forms(None)), None),
        Err(error) => (Err(error.clone()), Some(Answer::Refused(error.into()))),
    };
    if let Some((gathering, answer)) = gathering.zip(for_clients) {
        gathering.finish(&answer).await;
    }
    outcome
}

struct Meeting<'a> {
    addresses: &'a AddressBook,
    own: &'a Registration,
    config: &'a Config,
    findings: &'a Findings<'a>,
    start: Instant,
}

impl<'a> Meeting<'a> {
    /// Takes the rendezvous as soon as it is free, if this process should hold it.
    async fn hold(&self, gathering: &mut Option<Gathering<'a>>) -> Result<Gathered> {
        let (info, address) = (&self.own.info, self.addresses.rendezvous_listener());
        // A joiner's team may have no rank left on this machine. A joiner that no launcher has given a
        // rank can be on any machine, where it must not take another job's port.
        let should_hold = info.rank == 0
            && (self.own.role.may_form()
                || self.addresses.monitor().is_none()
                    && (info.size > 1 || self.addresses.leads_to_this_machine().boxed().await));
        if !should_hold {
            return pending().await;
        }
        loop {
            if self.own.role != Role::Member {
                sleep(HEAD_START).await;
            }
            let holder = match Holder::open(&address, info) {
                Ok(holder) => holder,
                Err(error) if error.kind() == AddrInUse || !self.own.role.may_form() => {
                    sleep(pause(1)).await;
                    continue;
                }
                Err(error) => return Err(self.addresses.listen_error(error)),
            };
            let turn = Gathering::new(holder, self.own, self.findings, self.config.timeout);
            if let Some(gathered) = gathering.insert(turn).run().await? {
                return Ok(gathered);
            }
            *gathering = None;
            self.findings.note_holding(None);
        }
    }

    /// Dials and registers until a holder gives its last word. Rank 0 does so too, because another
    /// process may hold the rendezvous, or the address may lead to another machine.
    async fn register(&self) -> Result<Answer> {
        let Meeting { addresses, own, findings, .. } = self;
        let (hello, is_member) = (Hello::Rank(Box::new((*own).clone())), own.role == Role::Member);
        if own.info.rank == 0 && is_member {
            sleep(HEAD_START).await;
        }
        loop {
            let mut pause = (self.start.elapsed() / 4).min(pause(own.info.size));
            match addresses.rendezvous.connect_noting(&findings.attempts).await {
                Ok(socket) => {
                    if !findings.is_holding() {
                        findings.note_registered(self.start.elapsed());
                    }
                    probe_when_idle(&socket, LONGEST_SILENCE);
                    match socket.send(&hello).await.and(socket.receive().await) {
                        Ok(Answer::Itself) => {
                            while findings.is_holding() {
                                sleep(HEAD_START / 2).await;
                            }
                        }
                        Ok(Answer::Noted(period)) => pause = period,
                        Ok(answer) => return Ok(answer),
                        Err(_) => {}
                    }
                }
                Err(error) => {
                    let is_denied =
                        error.kind() == PermissionDenied && error.raw_os_error().is_none();
                    // The other ranks may well reach a holder that cannot reach itself.
                    if is_denied && is_member && findings.is_holding() {
                        return pending().await;
                    }
                    if is_denied || is_shortage(&error) {
                        let (rank, address) = (own.info.rank, &addresses.rendezvous);
                        return Err(Error::system(
                            format_args!("connecting rank {rank} to {address}"),
                            error,
                        ));
                    }
                }
            }
            sleep(pause).await;
        }
    }

    /// Returns when the time is up.
    async fn give_up(&self) -> Error {
        if self.own.role != Role::Member {
            expiry(self.config.deadline).await;
            let operation = "joining a team that calls `grow` or `recover`";
            return self.findings.timeout(operation, self.config.deadline, "UNISONO_DEADLINE");
        }
        let limit = self.config.start_limit();
        expiry(limit).await;
        // The holder's time began before this rank registered. So the holder gives up within this much
        // more, and its answer names the ranks that are missing.
        if let Some(delay) =
            self.findings.registered_after().filter(|_| !self.findings.is_holding())
        {
            expiry(delay.min(limit) + 2 * return_period(self.own.info.size)).await;
        }
        self.findings.timeout("connecting", limit, "UNISONO_START_TIMEOUT")
    }

    /// On one machine, shows this process to a rank that [looks](crate::bootstrap::joiners::look).
    async fn announce(&self) -> Infallible {
        if self.own.role == Role::Member {
            sleep(HEAD_START).await;
        }
        while let Some(monitor) = self.addresses.monitor() {
            if let Ok(socket) = monitor.connect().await {
                let hello = Hello::Rank(self.own.clone().into());
                _ = socket.send(&hello).await.and(socket.receive::<()>().await);
            }
            sleep(pause(self.own.info.size)).await;
        }
        pending().await
    }

    /// The limit is long, so the user hears early what is missing.
    async fn warn(&self) -> Infallible {
        expiry(self.config.timeout).await;
        if let Some(warning) = self.findings.warning(self.config.timeout) {
            WriteQueue::new(tokio::runtime::Handle::current()).warn(warning);
        }
        pending().await
    }
}
