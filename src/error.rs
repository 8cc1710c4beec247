//! Errors, in their three forms.
//!
//! [`Error`] is what users see. [`Fault`] is what a backend or a transport returns from inside an
//! operation, where the call's name is not known; the team turns a fault into an `Error`.
//! [`WireError`] is what one rank sends to another.
//!
//! An error that begins on this rank keeps the value that caused it, such as an `io::Error`, as its
//! `source()`. A [`Reason`] carries that value, beside the words for it, up to the error.

mod reason;
pub(crate) mod wire;

use std::fmt::{self, Debug, Display};
use std::time::Duration;

pub use self::reason::LibraryError;
pub(crate) use self::reason::Reason;
use self::reason::Source;
pub(crate) use self::wire::{WireError, WireResult};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// `InvalidArgument`, `InvalidPlan`, `TooLarge` and `Undecodable` leave the [`Comm`](crate::Comm)
/// usable. Unless a call says otherwise, the others end it on every rank, and later calls return
/// the same cause. [`shrink`](crate::Comm::shrink) goes on from there.
///
/// The message of a fault names ranks as the launcher numbered them, which is how their output is
/// labelled. The fields `job_rank` and `job_ranks` hold those numbers, while `rank` and `ranks` count
/// within the team that made the call.
///
/// The message is complete, and includes the words of whatever caused the failure. On the rank where
/// the failure happened, [`source`](std::error::Error::source) also gives that cause as a value: an
/// [`io::Error`](std::io::Error) with its errno, a [`LibraryError`], the loader's error or cudarc's. The source does
/// not travel to other ranks, is not serialized, and plays no part in comparisons. The loss of a
/// team's member has no source, because all ranks report it alike.
///
/// ```
/// # let mut comm = unisono::Comm::local(1)?.remove(0);
/// let error = comm.broadcast(vec![0], 7).wait().unwrap_err();
/// assert!(matches!(error, unisono::Error::InvalidArgument { rank: 0, .. }));
/// assert_eq!(format!("{error:?}"), error.to_string());
/// comm.barrier().wait()?;
/// # unisono::Result::<()>::Ok(())
/// ```
#[derive(Clone, thiserror::Error)]
// The unit tests are built without these traits, so that they fail to compile if a message between
// ranks contains an `Error` in place of a `WireError`.
#[cfg_attr(not(test), derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Error {
    /// A rank died, left or fell silent while an operation needed it.
    #[error("{operation} lost rank {job_rank}: {reason}. Look at that rank's output for the cause")]
    #[non_exhaustive]
    PeerLost {
        /// The rank that is gone.
        rank: usize,
        /// Its rank in the job.
        job_rank: usize,
        /// The operation that needed it.
        operation: String,
        /// What is known about how the rank was lost.
        reason: String,
        #[doc(hidden)]
        #[cfg_attr(not(test), serde(skip))]
        source: Option<Source>,
    },

    /// Two ranks made different calls at the same place in their order.
    #[error(
        "ranks disagree: rank {} called {}, but rank {} called {}. \
         All ranks must make the same calls in the same order",
        job_ranks[0], calls[0], job_ranks[1], calls[1]
    )]
    #[non_exhaustive]
    Mismatch {
        /// The two ranks.
        ranks: [usize; 2],
        /// Their ranks in the job.
        job_ranks: [usize; 2],
        /// What each of them called, and from where.
        calls: [String; 2],
    },

    /// Ranks did not come in time.
    #[error(
        "{operation} waited {} for ranks {job_ranks:?}. {}See what holds them up, or raise {setting}",
        humantime::format_duration(*waited),
        finding.as_ref().map_or(String::new(), |finding| format!("{finding}. "))
    )]
    #[non_exhaustive]
    Timeout {
        /// The ranks that were late.
        ranks: Vec<usize>,
        /// Their ranks in the job.
        job_ranks: Box<[usize]>,
        /// What is known of the cause: the calls through which a late rank waits for this one in turn,
        /// or the addresses that a connecting rank has tried.
        finding: Option<Box<str>>,
        /// The operation that waited.
        operation: String,
        /// The limit that ran out.
        waited: Duration,
        /// The variable that sets the limit.
        setting: String,
    },

    /// A rank gave up: it called `abort`, its operator panicked, or it is shrinking this team or
    /// one that this team derives from.
    #[error("rank {job_rank} aborted the team: {reason}. Look at that rank's output for the cause")]
    #[non_exhaustive]
    Aborted {
        /// The rank that gave up.
        rank: usize,
        /// Its rank in the job.
        job_rank: usize,
        /// Why it did.
        reason: String,
    },

    /// The team has gone on without this rank, or may have. The rank should exit, or connect anew
    /// with [`Config::join`](crate::Config::join) set.
    #[error(
        "rank {job_rank} is out of its team: {reason}. Exit, or connect anew with UNISONO_JOIN=1"
    )]
    #[non_exhaustive]
    Expelled {
        /// This rank.
        rank: usize,
        /// Its rank in the job.
        job_rank: usize,
        /// Who went on, or who could not be reached.
        reason: String,
    },

    /// A call's arguments make no sense. Nothing was sent or changed.
    #[error("{operation} on rank {rank}: {problem}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The rank that made the call.
        rank: usize,
        /// The call.
        operation: String,
        /// What is wrong, and what would be right.
        problem: String,
    },

    /// A message whose length the receiver does not know is above the limit for those.
    #[error(
        "{operation}: rank {rank} offers {bytes} bytes, above the limit of {limit}. \
         Send less, or raise UNISONO_MAX_MESSAGE"
    )]
    #[non_exhaustive]
    TooLarge {
        /// The rank whose message it is.
        rank: usize,
        /// The call.
        operation: String,
        /// The length of the message.
        bytes: usize,
        /// The limit in force.
        limit: usize,
    },

    /// A value arrived, but is not of the type that this rank expects.
    #[error("cannot read a value as {expected}: {problem}. Send and receive the same type")]
    #[non_exhaustive]
    Undecodable {
        /// The receiver's type.
        expected: String,
        /// What came instead.
        problem: String,
        #[doc(hidden)]
        #[cfg_attr(not(test), serde(skip))]
        source: Option<Source>,
    },

    /// A setting cannot be read, or differs between ranks that must agree on it.
    #[error("{setting}: {problem}")]
    #[non_exhaustive]
    Config {
        /// The variable's name.
        setting: String,
        /// What is wrong, and what would be right.
        problem: String,
        #[doc(hidden)]
        #[cfg_attr(not(test), serde(skip))]
        source: Option<Source>,
    },

    /// A library or device that the call needs is missing.
    #[error("{what} is not available: {problem}")]
    #[non_exhaustive]
    Unavailable {
        /// The missing piece.
        what: String,
        /// What was tried, and how to get it.
        problem: String,
        #[doc(hidden)]
        #[cfg_attr(not(test), serde(skip))]
        source: Option<Source>,
    },

    /// The operating system or a library refused something.
    #[error("{operation} failed: {cause}")]
    #[non_exhaustive]
    System {
        /// What was being done, and on which rank if there is one yet.
        operation: String,
        /// What the system or the library answered.
        cause: String,
        #[doc(hidden)]
        #[cfg_attr(not(test), serde(skip))]
        source: Option<Source>,
    },

    /// A layout of an array, a plan or a codec makes no sense. Ranks that describe the same one get
    /// the same error.
    #[error("{problem}")]
    #[non_exhaustive]
    InvalidPlan {
        /// What is wrong, and what would be right.
        problem: String,
    },

    /// The handler of a [remote call](crate::service::Rpc) has given no reply. Other calls go on.
    #[error("{operation} got no reply from the handler on rank {rank}: {reason}")]
    #[non_exhaustive]
    HandlerFailed {
        /// The serving rank, in the job.
        rank: usize,
        /// The call.
        operation: String,
        /// What became of the handler.
        reason: String,
    },
}

// From this size on, clippy's `result_large_err` warns about users' functions that return the error.
const _: () = assert!(size_of::<Error>() < 128);

/// Only what travels is compared, so an error equals the copy of it that another rank has received.
impl PartialEq for Error {
    fn eq(&self, other: &Error) -> bool {
        WireError::from(self.clone()) == WireError::from(other.clone())
    }
}

impl Eq for Error {}

/// The message, with its remedy: this is what `unwrap`, and a `main` that returns the error, print.
impl Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        Display::fmt(self, formatter)
    }
}

/// The two numbers by which an error names a rank.
#[derive(Clone, Copy)]
pub(crate) struct Rank {
    pub in_team: usize,
    pub in_job: usize,
}

impl Error {
    pub(crate) fn config(setting: &str, problem: impl Into<Reason>) -> Error {
        let Reason { text: problem, source } = problem.into();
        Error::Config { setting: setting.into(), problem, source }
    }

    pub(crate) fn unavailable(what: impl Display, problem: impl Into<Reason>) -> Error {
        let Reason { text: problem, source } = problem.into();
        Error::Unavailable { what: what.to_string(), problem, source }
    }

    pub(crate) fn undecodable(expected: &str, problem: impl Into<Reason>) -> Error {
        let Reason { text: problem, source } = problem.into();
        Error::Undecodable { expected: expected.into(), problem, source }
    }

    pub(crate) fn invalid(rank: usize, operation: impl Display, problem: impl Display) -> Error {
        Error::InvalidArgument {
            rank,
            operation: operation.to_string(),
            problem: problem.to_string(),
        }
    }

    pub(crate) fn job_closed() -> Error {
        Error::unavailable(
            "the job",
            "this rank has left it. Keep a Comm for as long as it is used",
        )
    }

    pub(crate) fn plan(problem: impl Display) -> Error {
        Error::InvalidPlan { problem: problem.to_string() }
    }

    /// The lower rank comes first, so that both ranks that find a mismatch report the same.
    pub(crate) fn mismatch(mut ranks: [Rank; 2], mut calls: [String; 2]) -> Error {
        if ranks[0].in_team > ranks[1].in_team {
            ranks.reverse();
            calls.reverse();
        }
        Error::Mismatch {
            ranks: ranks.map(|it| it.in_team),
            job_ranks: ranks.map(|it| it.in_job),
            calls,
        }
    }

    pub(crate) fn lost(rank: Rank, operation: impl Display, reason: impl Into<Reason>) -> Error {
        let (operation, Reason { text: reason, source }) = (operation.to_string(), reason.into());
        Error::PeerLost { rank: rank.in_team, job_rank: rank.in_job, operation, reason, source }
    }

    pub(crate) fn aborted(rank: Rank, reason: impl Display) -> Error {
        Error::Aborted { rank: rank.in_team, job_rank: rank.in_job, reason: reason.to_string() }
    }

    pub(crate) fn timeout(
        late: impl IntoIterator<Item = Rank>,
        operation: impl Display,
        (waited, setting): (Duration, &str),
    ) -> Error {
        let (ranks, job_ranks): (_, Vec<_>) =
            late.into_iter().map(|it| (it.in_team, it.in_job)).unzip();
        let (operation, setting) = (operation.to_string(), setting.into());
        Error::Timeout {
            ranks,
            job_ranks: job_ranks.into(),
            finding: None,
            operation,
            waited,
            setting,
        }
    }

    /// A timeout before there is a team, when the job's ranks are the only ones.
    pub(crate) fn late(
        ranks: Vec<usize>,
        operation: &str,
        waited: Duration,
        setting: &str,
    ) -> Error {
        let late = ranks.into_iter().map(|rank| Rank { in_team: rank, in_job: rank });
        Error::timeout(late, operation, (waited, setting))
    }

    /// Adds to a timeout what is known of its cause.
    pub(crate) fn with_finding(mut self, found: impl Into<Option<String>>) -> Error {
        if let Error::Timeout { finding, .. } = &mut self {
            *finding = found.into().map(Into::into);
        }
        self
    }

    pub(crate) fn forked() -> Error {
        let remedy = "a child cannot use its parent's ranks. Start the child with `exec`";
        Error::system("a call after `fork`", remedy)
    }

    pub(crate) fn system(operation: impl Display, cause: impl Into<Reason>) -> Error {
        let Reason { text: cause, source } = cause.into();
        Error::System { operation: operation.to_string(), cause, source }
    }
}

impl From<Error> for Reason {
    fn from(error: Error) -> Reason {
        Reason::new(error.to_string(), error)
    }
}

/// What this rank knows about a peer from which it will hear no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    /// The peer has stopped, and every message that it sent has been received.
    Ended,
    /// The peer has stopped, but its last messages may be missing.
    Reset,
    /// The peer may still be running: it is frozen, cut off or expelled.
    Silent,
}

/// The result of a step inside an operation. The fault is boxed, so that success is one word.
pub(crate) type Fallible<T = ()> = Result<T, Box<Fault>>;

/// A failure inside an operation. The team turns it into an [`Error`] that names the call.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fault {
    /// The connection to a peer broke.
    Lost { peer: usize, reason: String },
    /// A peer sent another number of bytes than this rank expects.
    Length { peer: usize, sent: usize, expected: usize },
    /// The operating system or a library refused.
    System(Reason),
    /// An error that needs no more context.
    Other(Error),
}

impl Fault {
    pub fn system(action: impl Display, cause: impl Into<Reason>) -> Box<Fault> {
        Box::new(Fault::System(cause.into().reword(|text| format!("could not {action}: {text}"))))
    }

    /// The error of `operation` on the rank `own`, in a team whose ranks `name` names.
    pub fn into_error(
        self,
        operation: impl Display,
        own: usize,
        name: impl Fn(usize) -> Rank,
    ) -> Error {
        let own = name(own);
        match self {
            Fault::Lost { peer, reason } => Error::lost(name(peer), operation, reason),
            Fault::Length { peer, sent, expected } => {
                let sender = name(peer);
                let calls = [
                    format!("{operation}, expecting {expected} bytes from rank {}", sender.in_job),
                    format!("that collective, sending {sent} bytes to rank {}", own.in_job),
                ];
                Error::mismatch([own, sender], calls)
            }
            Fault::System(cause) => {
                Error::system(format_args!("{operation} on rank {}", own.in_job), cause)
            }
            Fault::Other(error) => error,
        }
    }
}

impl From<Error> for Box<Fault> {
    fn from(error: Error) -> Self {
        Box::new(Fault::Other(error))
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    const ENOSPC: i32 = 28;

    fn disk_full() -> Error {
        let Fault::System(reason) = *Fault::system("write", io::Error::from_raw_os_error(ENOSPC))
        else {
            unreachable!()
        };
        Error::system("allreduce on rank 1", reason)
    }

    #[test]
    fn the_source_survives_a_fault_and_a_clone() {
        let error = disk_full().clone();
        let source = error.source().and_then(|it| it.downcast_ref::<io::Error>());
        assert_eq!(source.and_then(io::Error::raw_os_error), Some(ENOSPC));
        let words = format!("allreduce on rank 1 failed: could not write: {}", source.unwrap());
        assert_eq!(error.to_string(), words);
    }

    #[test]
    fn plain_text_is_no_source() {
        assert!(Error::forked().source().is_none());
    }

    #[test]
    fn a_received_error_equals_the_sent_one_but_has_no_source() {
        let bytes = postcard::to_stdvec(&WireError::from(disk_full())).unwrap();
        let received = Error::from(postcard::from_bytes::<WireError>(&bytes).unwrap());
        assert_eq!(received, disk_full());
        assert!(received.source().is_none());
    }
}
