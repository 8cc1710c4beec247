//! What a process has seen of the rendezvous, and what that says about a job that does not start.

use std::io::ErrorKind::{
    ConnectionRefused, ConnectionReset, HostUnreachable, Other, TimedOut, UnexpectedEof,
};
use std::time::Duration;

use parking_lot::Mutex;

use crate::bootstrap::launch::{Launch, Role};
use crate::bootstrap::names;
use crate::bootstrap::network::AddressBook;
use crate::control::Attempts;
use crate::error::Error;

pub(super) struct Findings<'a> {
    launch: &'a Launch,
    addresses: &'a AddressBook,
    pub attempts: Attempts,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// How long it took until a holder first accepted this process.
    registered_after: Option<Duration>,
    holding: Option<Holding>,
    has_reached_itself: bool,
    has_seen_team: bool,
}

/// What the holder knows.
pub(super) struct Holding {
    pub missing: Vec<usize>,
    pub has_remote_client: bool,
    pub last_denial: Option<String>,
}

impl<'a> Findings<'a> {
    pub fn new(launch: &'a Launch, addresses: &'a AddressBook) -> Findings<'a> {
        Findings { launch, addresses, attempts: Attempts::default(), seen: Mutex::default() }
    }

    pub fn note_registered(&self, after: Duration) {
        self.seen.lock().registered_after.get_or_insert(after);
    }

    pub fn note_holding(&self, holding: Option<Holding>) {
        self.seen.lock().holding = holding;
    }

    pub fn note_reached_itself(&self) {
        self.seen.lock().has_reached_itself = true;
    }

    pub fn note_team(&self) {
        self.seen.lock().has_seen_team = true;
    }

    pub fn registered_after(&self) -> Option<Duration> {
        self.seen.lock().registered_after
    }

    pub fn is_holding(&self) -> bool {
        self.seen.lock().holding.is_some()
    }

    pub fn timeout(&self, operation: &str, waited: Duration, setting: &str) -> Error {
        Error::late(self.awaited(), operation, waited, setting).with_finding(self.explain())
    }

    /// `None` for a rank that has reached a holder, which warns for all.
    pub fn warning(&self, waited: Duration) -> Option<String> {
        (self.is_holding() || self.registered_after().is_none()).then(|| {
            let (rank, waited) = (self.launch.rank, humantime::format_duration(waited));
            let awaited = match self.launch.role {
                Role::Member => format!("ranks {:?}", self.awaited()),
                _ => "a team to join".into(),
            };
            format!(
                "rank {rank} has waited {waited} for {awaited}, and goes on waiting. {}",
                self.explain()
            )
        })
    }

    fn awaited(&self) -> Vec<usize> {
        let seen = self.seen.lock();
        let holding = seen.holding.as_ref().filter(|_| self.launch.role == Role::Member);
        holding.map_or(vec![0], |holding| holding.missing.clone())
    }

    /// Sentences on what was tried, on the likely cause, and on the variables. The last has no full stop.
    fn explain(&self) -> String {
        let (seen, launch) = (self.seen.lock(), self.launch);
        let mut sentences = Vec::new();
        match &seen.holding {
            Some(holding) => {
                sentences
                    .push(format!("Rank 0 listens at {}", self.addresses.rendezvous_listener()));
                sentences.extend(
                    holding.last_denial.iter().map(|it| format!("It has turned away {it}")),
                );
            }
            None if seen.registered_after.is_some() => {
                sentences.push(format!(
                    "Rank {} has reached {}",
                    launch.rank, self.addresses.rendezvous
                ));
            }
            None => sentences.push(format!("Rank {} has tried {}", launch.rank, self.attempts)),
        }
        sentences.push(self.cause(&seen));
        if launch.role != Role::Member && !launch.role.may_form() {
            sentences.push(
                "With UNISONO_JOIN set, this process only joins a job that is running".into(),
            );
        }
        sentences.push(format!("The variables used are {}", launch.variables));
        sentences.join(". ")
    }

    fn cause(&self, seen: &Seen) -> String {
        let (launch, tried) = (self.launch, |kind| self.attempts.has(kind));
        let is_unix = launch.rendezvous.is_none();
        let is_waiting_at_holder = seen.holding.is_none() && seen.registered_after.is_some();
        if let Some(user) = names::other_user_of(&launch.job).filter(|_| is_unix) {
            return format!(
                "User {user} runs ranks of this job on this machine. Run all ranks as one user"
            );
        }
        let is_open = is_unix || seen.holding.is_some() || tried(ConnectionRefused);
        if seen.has_seen_team || is_waiting_at_holder || is_open && !launch.role.may_form() {
            return "The job may be running. It admits a rank when it calls `grow` or `recover`, if no \
                    live process has that rank"
                .into();
        }
        if launch.spans_machines == Some(false) && is_unix {
            return "The launcher has put all ranks on this machine, so the others are late or have failed".into();
        }
        if is_unix || self.addresses.is_on_loopback() {
            return "Only ranks of this machine can meet there. If the job has other machines, give all \
                    ranks an address of rank 0's that is not loopback, in UNISONO_RENDEZVOUS or MASTER_ADDR"
                .into();
        }
        match &seen.holding {
            Some(holding) if holding.has_remote_client => {
                "Ranks have reached it from other machines, so the missing ones are late, have failed, or \
                 are still running and have not called `grow` or `recover`"
            }
            Some(_) if !seen.has_reached_itself => {
                return format!(
                    "No rank has come from another machine, and the rendezvous's address may not lead here: \
                     rank 0 itself has tried {}",
                    self.attempts
                );
            }
            Some(_) => {
                "No rank has come from another machine. The ranks are late, or are still running and have \
                 not called `grow` or `recover`, or a firewall blocks the port"
            }
            None if launch.rank == 0 => "Rank 0 cannot listen itself, as another process has the port",
            None if tried(UnexpectedEof) || tried(ConnectionReset) => {
                "Something accepts connections there and closes them, as a forwarder does while rank 0 is not \
                 behind it"
            }
            None if tried(ConnectionRefused) => {
                "The host answers, but nothing listens on the port. Rank 0 has not started or listens only on \
                 loopback, or the job is running and has not called `grow` or `recover`"
            }
            None if tried(TimedOut) || tried(HostUnreachable) => {
                "Nothing answers there: a firewall blocks the port, or the host is down"
            }
            None if tried(Other) => "The name does not resolve",
            None => "This machine has no way to that address",
        }
        .into()
    }
}
