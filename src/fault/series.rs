//! The family tree of a rank's teams.

use std::iter::successors;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

/// A team together with the teams that have replaced it, one after another, by `shrink` and `grow`.
///
/// A series points to the series from which its first team was derived. The machine follows these
/// pointers to fail derived teams. Values that outlive a team, such as a sampler, follow them to
/// learn whether their rank number is still valid, and may do so from any thread.
pub(crate) struct Series {
    parent: Option<Arc<Series>>,
    latest: Mutex<Latest>,
    permanent: OnceLock<&'static Series>,
    /// This rank's place in each mesh of the last two teams that have had any.
    pub meshes: Mutex<Vec<MeshPlace>>,
}

/// A rank's place in a mesh, which the next team's meshes compare theirs with.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MeshPlace {
    pub team_id: u64,
    pub axes: Vec<(String, usize)>,
    pub rank: usize,
}

#[derive(Clone, Copy)]
struct Latest {
    rank: usize,
    size: usize,
    /// How many teams of the series have been replaced.
    generation: u64,
    /// The parent's generation when the series was derived. `None` if there is no parent, or if the
    /// series has itself been replaced after an ancestor was, and so has numbers of its own again.
    parent_generation: Option<u64>,
}

impl Series {
    pub(super) fn new(rank: usize, size: usize, parent: Option<Arc<Series>>) -> Arc<Series> {
        let parent_generation = parent.as_ref().map(|parent| parent.generation());
        let latest = Mutex::new(Latest { rank, size, generation: 0, parent_generation });
        Arc::new(Series { parent, latest, permanent: OnceLock::new(), meshes: Mutex::default() })
    }

    /// Notes that a team with this `rank` and `size` has replaced the latest.
    pub(super) fn advance(&self, rank: usize, size: usize) {
        let is_valid = self.rank_and_size().is_some();
        let latest = &mut *self.latest.lock();
        let parent_generation = latest.parent_generation.filter(|_| is_valid);
        *latest = Latest { rank, size, generation: latest.generation + 1, parent_generation };
    }

    pub(super) fn generation(&self) -> u64 {
        self.latest.lock().generation
    }

    pub(super) fn derives_from(&self, other: &Series) -> bool {
        self.ancestors().any(|ancestor| std::ptr::eq(ancestor, other))
    }

    fn ancestors(&self) -> impl Iterator<Item = &Series> {
        successors(self.parent.as_deref(), |series| series.parent.as_deref())
    }

    /// This rank's number in the latest team, and that team's size. `None` if an ancestor has been
    /// replaced since, because nothing tells which team then takes the place of the derived one.
    pub fn rank_and_size(&self) -> Option<(usize, usize)> {
        let Latest { rank, size, mut parent_generation, .. } = *self.latest.lock();
        for ancestor in self.ancestors() {
            let latest = *ancestor.latest.lock();
            match parent_generation {
                None => break,
                Some(expected) if expected != latest.generation => return None,
                Some(_) => parent_generation = latest.parent_generation,
            }
        }
        Some((rank, size))
    }

    /// A reference that a `Copy` type can hold. The first call leaks the series.
    pub fn leak(self: Arc<Self>) -> &'static Series {
        self.permanent.get_or_init(|| Box::leak(Box::new(self.clone())))
    }
}

/// Nothing panics while it holds the lock, so a panic never leaves a series half changed.
impl std::panic::RefUnwindSafe for Series {}

/// A loop frees the ancestors, because recursion through a long chain would overflow the stack.
impl Drop for Series {
    fn drop(&mut self) {
        while let Some(mut ancestor) = self.parent.take().and_then(Arc::into_inner) {
            self.parent = ancestor.parent.take();
        }
    }
}
