//! Keeping destructors that call CUDA off the helper's thread.

use std::ops::Deref;

use crate::engine::helper;

/// A value whose destructor calls CUDA. Such a call can wait for the GPU, and the helper must stay
/// free to notice a dead peer, so there it passes the value on to another thread.
pub(crate) struct OffHelper<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> OffHelper<T> {
    pub fn new(value: T) -> Self {
        OffHelper(Some(value))
    }
}

impl<T: Send + 'static> Deref for OffHelper<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the destructor takes it")
    }
}

impl<T: Send + 'static> Drop for OffHelper<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        helper::keep_off(move || drop(value));
    }
}
