//! What is said at the rendezvous.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bootstrap::info::{MemberList, PeerInfo};
use crate::bootstrap::launch::{Launch, Role};
use crate::bootstrap::launch_id::LaunchId;
use crate::control::PeerId;
use crate::error::{Result, WireError};
use crate::os::process::user_id;

/// The first frame on a connection to the holder.
#[derive(Serialize, Deserialize)]
pub(crate) enum Hello {
    /// The holder sends one [`Answer`].
    Rank(Box<Registration>),
    /// A running team of this launch asks the holder to relay. The holder sends a [`WaitingList`], and
    /// then takes [`TeamRequest`]s.
    Team(LaunchId),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Registration {
    pub info: PeerInfo,
    pub role: Role,
    pub launch: LaunchId,
    pub is_restartable: bool,
    pub user: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    /// All ranks have come, and the member list will come to the rank's own listener.
    Formed,
    /// A running team of that launch has put the process on its list.
    Admitted(Box<MemberList>, LaunchId),
    Refused(WireError),
    /// The holder has noted the rank, but cannot keep its connection. The rank registers again after
    /// this time, unless the member list has come by then.
    Noted(Duration),
    /// The process has dialed its own listener.
    Itself,
}

/// The processes that wait at the holder. `None` if they are those of the last list.
pub(crate) type WaitingList = Option<Vec<Registration>>;

#[derive(Serialize, Deserialize)]
pub(crate) enum TeamRequest {
    /// Asks for a [`WaitingList`].
    WhoWaits,
    /// Has the holder answer these processes.
    Answer(Vec<PeerId>, Answer),
}

/// How the rendezvous has ended for a starting process.
pub(crate) enum Outcome {
    /// The job's first team forms. Only rank 0 has the member list yet.
    Forms(Option<MemberList>),
    Joins(MemberList),
}

impl Registration {
    pub fn new(launch: &Launch, own: &PeerInfo) -> Registration {
        let Launch { role, is_restartable, .. } = *launch;
        let mut info = own.clone();
        info.keeps_rank = role == Role::Member;
        Registration { info, role, launch: launch.id.clone(), is_restartable, user: user_id() }
    }

    /// Fails, with the error to send to the process, unless it may be a rank of the job of `launch`.
    pub fn check_launch(&self, launch: &LaunchId) -> Result<()> {
        if self.role.owns_rank() { launch.check(&self.launch) } else { Ok(()) }
    }
}
