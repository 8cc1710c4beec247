//! What can go wrong: [`Error`] as users see it, and [`Fault`] as a backend sees it.

use std::fmt::{self, Debug, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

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
/// ```
/// # let mut comm = unisono::Comm::local(1)?.remove(0);
/// let error = comm.broadcast(vec![0], 7).wait().unwrap_err();
/// assert!(matches!(error, unisono::Error::InvalidArgument { rank: 0, .. }));
/// assert_eq!(format!("{error:?}"), error.to_string());
/// comm.barrier().wait()?;
/// # unisono::Result::<()>::Ok(())
/// ```
#[derive(Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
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
        /// What is known of its end.
        reason: String,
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
        cycle.as_ref().map_or(String::new(), |cycle| format!("{cycle}. "))
    )]
    #[non_exhaustive]
    Timeout {
        /// The ranks that were late.
        ranks: Vec<usize>,
        /// Their ranks in the job.
        job_ranks: Box<[usize]>,
        /// The calls through which one of them waits for this rank in turn, if it does.
        cycle: Option<Box<str>>,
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
    },

    /// A setting cannot be read, or differs between ranks that must agree on it.
    #[error("{setting}: {problem}")]
    #[non_exhaustive]
    Config {
        /// The variable's name.
        setting: String,
        /// What is wrong, and what would be right.
        problem: String,
    },

    /// A library or device that the call needs is missing.
    #[error("{what} is not available: {problem}")]
    #[non_exhaustive]
    Unavailable {
        /// The missing piece.
        what: String,
        /// What was tried, and how to get it.
        problem: String,
    },

    /// The operating system or a library refused something.
    #[error("{operation} failed: {cause}")]
    #[non_exhaustive]
    System {
        /// What was being done, and on which rank if there is one yet.
        operation: String,
        /// The refusal.
        cause: String,
    },

    /// A layout of an array, a plan or a codec makes no sense. Ranks that describe the same one get
    /// the same error.
    #[error("{problem}")]
    #[non_exhaustive]
    InvalidPlan {
        /// What is wrong, and what would be right.
        problem: String,
    },
}

// From this size on, clippy's `result_large_err` warns about users' functions that return the error.
const _: () = assert!(size_of::<Error>() < 128);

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
    pub(crate) fn config(setting: &str, problem: impl Display) -> Error {
        Error::Config { setting: setting.into(), problem: problem.to_string() }
    }

    pub(crate) fn plan(problem: impl Display) -> Error {
        Error::InvalidPlan { problem: problem.to_string() }
    }

    /// With the lower rank first, so that both ranks that find a mismatch report the same.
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

    pub(crate) fn lost(rank: Rank, operation: impl Display, reason: impl Display) -> Error {
        let (operation, reason) = (operation.to_string(), reason.to_string());
        Error::PeerLost { rank: rank.in_team, job_rank: rank.in_job, operation, reason }
    }

    pub(crate) fn aborted(rank: Rank, reason: impl Display) -> Error {
        Error::Aborted { rank: rank.in_team, job_rank: rank.in_job, reason: reason.to_string() }
    }

    /// A timeout before there is a team, when the job's ranks are the only ones.
    pub(crate) fn late(
        ranks: Vec<usize>,
        operation: &str,
        waited: Duration,
        setting: &str,
    ) -> Error {
        let (operation, setting) = (operation.into(), setting.into());
        Error::Timeout {
            job_ranks: ranks[..].into(),
            ranks,
            cycle: None,
            operation,
            waited,
            setting,
        }
    }

    pub(crate) fn forked() -> Error {
        let remedy = "a child cannot use its parent's ranks. Start the child with `exec`";
        Error::system("a call after `fork`", remedy)
    }

    pub(crate) fn system(operation: impl Display, cause: impl Display) -> Error {
        Error::System { operation: operation.to_string(), cause: cause.to_string() }
    }
}

/// The result of a step inside an operation. Boxed, so that success is one word.
pub(crate) type Fallible<T = ()> = Result<T, Box<Fault>>;

/// A failure inside an operation. The team turns it into an [`Error`] that names the call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The connection to a peer broke.
    Lost { peer: usize, reason: String },
    /// A peer sent another number of bytes than this rank expects.
    Length { peer: usize, sent: usize, expected: usize },
    /// The operating system or a library refused.
    System(String),
    /// An error that needs no more context.
    Other(Error),
}

impl Fault {
    pub fn system(action: impl Display, cause: impl Display) -> Box<Fault> {
        Box::new(Fault::System(format!("could not {action}: {cause}")))
    }
}

impl From<Error> for Box<Fault> {
    fn from(error: Error) -> Self {
        Box::new(Fault::Other(error))
    }
}
