//! What ranks that are [on watch](super::watching) tell their neighbours.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::bootstrap::{PeerId, PeerInfo};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Bulletin {
    pub(super) round: u64,
    /// By rank in the job, the process that held it and how that went.
    pub(super) departures: BTreeMap<usize, (PeerId, Departure)>,
    /// How many looks of the [monitor](super::waiting) have found joiners, and whom the last has found.
    pub(super) looks: u64,
    pub(super) joiners: Vec<PeerInfo>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Departure {
    Left,
    Ended,
    Silent(String),
}
