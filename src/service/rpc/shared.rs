//! What the callers and the servers of one remote call share on a rank.

use crate::api::{Address, Job};

pub(super) struct Procedure {
    pub job: Job,
    pub address: Address,
    /// The name of the pair of the query's and the reply's types, on which both ends must agree.
    pub types: String,
}
