//! What a running team tells a joiner of its decision.

use serde::{Deserialize, Serialize};

use crate::control::{ControlMessage, Topic};

/// What a joiner that has the member list knows of the team's decision. A later variant overrides an
/// earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Pending,
    /// A rank on the list is lost, and no other may know of this joiner.
    Doubtful,
    Refused,
    Admitted,
}

impl ControlMessage for Verdict {
    const TOPIC: Topic = Topic(b'w');
}
