//! The interface of a collective backend.

use crate::call::Call;
use crate::error::Fallible;
use crate::group::Group;
use crate::select::Implementation;

/// One way to carry out collectives, together with the state that it keeps for one team.
///
/// `Context` is what a running call gets: a [`HostContext`](super::HostContext) for host memory,
/// and a type of `gpu/` for device memory. A team makes each of its host backends with `Default`,
/// so a backend sets up whatever is costly in the first call that needs it.
///
/// All methods run under the engine's lock, so they must not block. A team runs one call at a
/// time, in the same order on all ranks.
///
/// The list of backends is in `src/select/backends.rs`. `src/coll/backends/messages.rs` is the
/// shortest example.
pub(crate) trait Backend<Context> {
    /// Carries out this rank's part in `call`. The selector has chosen `implementation` on all
    /// ranks, and it is this backend's own variant.
    ///
    /// The arguments have been checked. Timeouts and lost ranks need no handling here: when the
    /// team fails, the future is dropped at whichever await it has reached. An error fails the team.
    async fn run(&self, context: &Context, call: &Call, implementation: Implementation)
    -> Fallible;

    /// The team has failed on this rank, and the user is about to get its buffers back. Peers must
    /// no longer trust what they read from those buffers.
    fn abort(&self) {}

    /// This rank is leaving the team, which may have failed. No call is running, and none follows.
    async fn leave(&self, _group: &Group) {}

    /// All members have left, so none can read this rank's shared memory any more. A member that
    /// was cut off counts only once it has ended.
    fn retire(&self) {}
}
