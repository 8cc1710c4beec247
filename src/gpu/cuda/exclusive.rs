//! Keeping the library's own blocking CUDA calls away from collectives that spin.
//!
//! Loading a kernel, making a stream and freeing memory can wait for all work in the context, and
//! block the launches of all other threads meanwhile. Where ranks are threads in one context, that is
//! a deadlock if a collective is *half launched*: some ranks' kernels spin, and others are still to be
//! launched. So the library makes such calls only while it holds an [`Exclusive`].
//!
//! A rank first shows that it is about to launch, and then waits until nobody holds an `Exclusive`.
//! Taking one works the other way round, so one of the two always sees the other.

use std::sync::Weak;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;

const RETRY_INTERVAL: Duration = Duration::from_micros(50);

static HOLDERS: AtomicUsize = AtomicUsize::new(0);
static TEAMS: Mutex<Vec<Weak<dyn Spinning>>> = Mutex::new(Vec::new());

/// A team whose kernels spin beside each other in one context.
pub(crate) trait Spinning: Send + Sync {
    fn is_half_launched(&self) -> bool;

    /// Whether some of its blocks may be waiting for others that have yet to start.
    fn is_spinning(&self) -> bool;
}

/// While one of these exists, no collective becomes half launched. There may be several at once.
pub(crate) struct Exclusive(());

impl Exclusive {
    /// Waits until no collective is half launched. This thread must not hold one already.
    pub fn take() -> Exclusive {
        loop {
            match Exclusive::try_take() {
                Some(exclusive) => return exclusive,
                None => std::thread::sleep(RETRY_INTERVAL),
            }
        }
    }

    pub fn try_take() -> Option<Exclusive> {
        HOLDERS.fetch_add(1, SeqCst);
        let (exclusive, teams) = (Exclusive(()), TEAMS.lock());
        teams.iter().filter_map(Weak::upgrade).all(|it| !it.is_half_launched()).then_some(exclusive)
    }

    pub fn is_held() -> bool {
        HOLDERS.load(SeqCst) > 0
    }

    pub fn register(team: Weak<dyn Spinning>) {
        let mut teams = TEAMS.lock();
        teams.retain(|team| team.strong_count() > 0);
        teams.push(team);
    }

    /// Calls `work`, for one thread at a time, with the number of teams that are spinning.
    pub fn with_spinning<T>(work: impl FnOnce(usize) -> T) -> T {
        let teams = TEAMS.lock();
        work(teams.iter().filter_map(Weak::upgrade).filter(|it| it.is_spinning()).count())
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        HOLDERS.fetch_sub(1, SeqCst);
    }
}
