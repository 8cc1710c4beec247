//! Collectives without data.

use super::{Comm, Op};
use crate::call::{Collective, Descriptor};

/// # Synchronising
///
/// Errors are as described [above](Comm#errors), and dropping the [`Op`] [detaches](Op#cancel-safety) it.
impl Comm {
    /// Ends on no rank before all have called it.
    #[track_caller]
    pub fn barrier(&mut self) -> Op<()> {
        self.collective(Descriptor::collective(Collective::Barrier), ())
    }

    /// Ends on the root only when all ranks have called it. The others need not wait.
    #[track_caller]
    pub fn fanin(&mut self, root: usize) -> Op<()> {
        self.collective(Descriptor::collective(Collective::Fanin).root(root), ())
    }

    /// Ends on no rank before the root has called it. The root need not wait.
    #[track_caller]
    pub fn fanout(&mut self, root: usize) -> Op<()> {
        self.collective(Descriptor::collective(Collective::Fanout).root(root), ())
    }
}
