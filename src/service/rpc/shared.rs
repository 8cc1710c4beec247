//! What the callers and the servers of one remote call share on a rank.

use futures::future::AbortHandle;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::api::{Address, Job};

pub(super) struct Procedure {
    pub job: Job,
    pub address: Address,
    /// The name of the pair of the query's and the reply's types, on which both ends must agree.
    pub types: String,
    /// The handlers that are waiting, by their callers' ranks and reply tags. Any server of this
    /// rank may receive the cancellation for one.
    pub handlers: Mutex<FxHashMap<(usize, u64), AbortHandle>>,
}
