//! What one rank has for all of its teams.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::bootstrap::PeerInfo;
use crate::buffer::Heap;
use crate::config::Config;
use crate::engine::progress_thread::WATCH;
use crate::engine::{Executor, until};
use crate::observe::Trace;
use crate::transport::Peers;

pub(crate) struct LocalRank {
    pub config: Config,
    /// What this rank has told the others about itself.
    pub info: Rc<RefCell<PeerInfo>>,
    pub peers: Peers,
    pub executor: Rc<Executor>,
    pub heap: Arc<Heap>,
    pub trace: Option<Rc<Trace>>,
    /// For how long, in all, the progress thread has watched unfinished operations. Timeouts use
    /// this clock because it stands still while the process is stopped.
    pub clock: Cell<Duration>,
}

impl LocalRank {
    #[inline]
    pub fn now(&self) -> Duration {
        self.clock.get()
    }

    /// Runs a task that can wait for the watchdog's next tick, so the progress thread need not spin.
    pub fn spawn_unhurried(&self, task: impl Future<Output = ()> + 'static) {
        let executor = Rc::downgrade(&self.executor);
        self.executor.unhurried.update(|count| count + 1);
        self.executor.resume(self.executor.spawn(async move {
            task.await;
            executor.upgrade().inspect(|it| it.unhurried.update(|count| count - 1));
        }));
    }

    /// Waits for at least `delay` on the rank's clock.
    pub fn after(&self, delay: Duration) -> impl Future<Output = ()> + Unpin {
        let end = self.now().saturating_add(delay).saturating_add(WATCH);
        until(move || self.now() >= end)
    }
}
