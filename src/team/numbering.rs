//! A rank's number and its team's size, for values that outlive the team that they were made for.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Team;

/// This rank's number and the size of the latest of a series of teams, each of which has replaced the one
/// before by `shrink` or `grow`. The teams of a series share one, and any thread may read it.
#[derive(Default)]
pub(crate) struct Numbering {
    latest: Mutex<Latest>,
    permanent: OnceLock<&'static Numbering>,
}

#[derive(Clone, Default)]
struct Latest {
    rank: usize,
    size: usize,
    /// How many teams of the series have been replaced.
    replacements: u64,
    /// The numbering of the team that this one was split from, and its `replacements` at the time.
    parent: Option<(Arc<Numbering>, u64)>,
}

impl Numbering {
    /// The rank and the size. `None` if the team was derived, in any number of steps, from a team
    /// that has been replaced since: nothing tells which team takes the place of the derived one.
    pub fn rank_and_size(&self) -> Option<(usize, usize)> {
        let Latest { rank, size, mut parent, .. } = self.latest.lock().clone();
        while let Some((ancestor, replacements)) = parent {
            let latest = ancestor.latest.lock().clone();
            if latest.replacements != replacements {
                return None;
            }
            parent = latest.parent;
        }
        Some((rank, size))
    }

    /// A reference that a `Copy` type can hold. The first call leaks the numbering.
    pub fn leak(self: Arc<Self>) -> &'static Numbering {
        self.permanent.get_or_init(|| Box::leak(Box::new(self.clone())))
    }
}

/// Nothing panics while it holds the lock, so a panic never leaves a numbering half changed.
impl std::panic::RefUnwindSafe for Numbering {}

/// A loop frees the ancestors, as recursion through a long chain would overflow the stack.
impl Drop for Numbering {
    fn drop(&mut self) {
        let mut parent = self.latest.get_mut().parent.take();
        while let Some(mut ancestor) = parent.and_then(|it| Arc::into_inner(it.0)) {
            parent = ancestor.latest.get_mut().parent.take();
        }
    }
}

impl Team {
    pub fn numbering(&self) -> &Arc<Numbering> {
        self.numbering.get_or_init(|| {
            let numbering = Numbering::default();
            *numbering.latest.lock() =
                Latest { rank: self.rank, size: self.size(), ..Latest::default() };
            numbering.into()
        })
    }

    /// Notes that this new team was split from `parent`.
    pub fn derive_numbering(&self, parent: &Team) {
        let replacements = parent.numbering().latest.lock().replacements;
        self.numbering().latest.lock().parent = Some((parent.numbering().clone(), replacements));
    }

    /// Notes that this new team replaces `old`.
    pub fn inherit_numbering(&self, old: &Team) {
        let numbering = self.numbering.get_or_init(|| old.numbering().clone());
        let has_lost_ancestor = numbering.rank_and_size().is_none();
        let mut latest = numbering.latest.lock();
        (latest.rank, latest.size) = (self.rank, self.size());
        latest.replacements += 1;
        if has_lost_ancestor {
            latest.parent = None;
        }
    }
}
