//! Keeping destructors that call CUDA off the progress thread.

use std::ops::{Deref, DerefMut};

use crate::engine::progress_thread;

/// A value whose destructor calls CUDA. Such a call can wait for the GPU, and the progress thread
/// must stay free to notice a dead peer. So when the progress thread drops this wrapper, another
/// thread runs the value's destructor.
pub(crate) struct DeferredDrop<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DeferredDrop<T> {
    pub fn new(value: T) -> Self {
        DeferredDrop(Some(value))
    }
}

impl<T: Send + 'static> Deref for DeferredDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the destructor takes it")
    }
}

impl<T: Send + 'static> DerefMut for DeferredDrop<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only the destructor takes it")
    }
}

impl<T: Send + 'static> Drop for DeferredDrop<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        progress_thread::keep_off(move || drop(value));
    }
}
