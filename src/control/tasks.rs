//! The tasks that serve one rank's sockets on the progress thread.

use std::cell::RefCell;

use tokio::runtime::Handle;
use tokio::task::JoinSet;

pub(crate) struct Tasks {
    runtime: Handle,
    /// `None` once the tasks have been stopped.
    running: RefCell<Option<JoinSet<()>>>,
}

impl Tasks {
    pub fn new(runtime: Handle) -> Tasks {
        Tasks { runtime, running: Some(JoinSet::new()).into() }
    }

    /// Runs `task` until it finishes or [`stop`](Self::stop) is called.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(running) = &mut *self.running.borrow_mut() {
            while running.try_join_next().is_some() {}
            running.spawn_on(Box::pin(task) as futures::future::BoxFuture<()>, &self.runtime);
        }
    }

    /// Aborts all tasks, and refuses later ones.
    pub fn stop(&self) {
        self.running.take();
    }

    pub fn have_stopped(&self) -> bool {
        self.running.borrow().is_none()
    }
}
