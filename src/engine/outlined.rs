//! Compiling a large future only once.
//!
//! rustc treats the body of an `async fn` as a closure, and compiles a copy of it, and of its
//! destructor, in every codegen unit that awaits it. `#[inline(never)]` on the function does not
//! prevent that. The copies of the collectives' state machines would take a third of this crate's
//! build time. Boxing a future also leaves one copy, but costs an allocation for each call.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll};

/// The same future, polled and dropped through functions that are never inlined.
#[inline]
pub(crate) fn outlined<F: Future>(future: F) -> impl Future<Output = F::Output> {
    Outlined(ManuallyDrop::new(future))
}

struct Outlined<F>(ManuallyDrop<F>);

impl<F: Future> Future for Outlined<F> {
    type Output = F::Output;

    #[inline(never)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // SAFETY: the inner future is never moved, and is dropped in place.
        unsafe { self.map_unchecked_mut(|outer| &mut *outer.0) }.poll(cx)
    }
}

impl<F> Drop for Outlined<F> {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}
