//! A root's buffer, from which ranks pull the ranges that they want.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::issue::unbox;
use super::{Comm, Op};
use crate::buffer::sealed::Sealed;
use crate::buffer::{Blocks, Buffer, KeepAlive, RawBuffer, SharedBuf, Span};
use crate::call::{Call, Caller, Collective, ElementType, OperationKind, Signature, check_rank};
use crate::coll::Operation;
use crate::element::Element;
use crate::error::{Error, Fallible, Result};

/// A buffer on one rank that its team can [pull ranges from](Comm::fanout_get).
///
/// On the root it derefs to the elements, which it may change between pulls. On the other ranks it
/// derefs to an empty slice.
pub struct Window<T> {
    elements: Option<SharedBuf<T>>,
    root: usize,
    extent: usize,
    /// The fingerprint of the call that made it.
    name: u64,
    team: u64,
}

impl<T> Window<T> {
    /// The rank that holds the elements.
    pub fn root(&self) -> usize {
        self.root
    }

    /// The number of elements that the root holds.
    pub fn extent(&self) -> usize {
        self.extent
    }

    /// The root's buffer. `None` on the other ranks.
    pub fn into_inner(self) -> Option<SharedBuf<T>> {
        self.elements
    }
}

impl<T: Element> Deref for Window<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.elements.as_deref().unwrap_or_default()
    }
}

impl<T: Element> DerefMut for Window<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.elements.as_deref_mut().unwrap_or_default()
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("root", &self.root).field("extent", &self.extent).finish()
    }
}

impl<T: Element> Sealed for Window<T> {
    fn as_raw(&mut self) -> RawBuffer {
        self.elements.as_mut().map_or_else(|| Vec::<T>::new().as_raw(), Sealed::as_raw)
    }

    fn into_guard(self) -> Option<KeepAlive> {
        self.elements?.into_guard()
    }
}

/// # Windows
///
/// Errors are as described [above](Comm#errors), and dropping the [`Op`] [detaches](Op#cancel-safety) it.
impl Comm {
    /// Makes the root's `buffer` a window. Collective; the others' is ignored, and may be `None`.
    /// Ranks on the root's host will read it in place.
    #[track_caller]
    pub fn window<T: Element>(
        &mut self,
        buffer: Option<SharedBuf<T>>,
        root: usize,
    ) -> Op<Window<T>> {
        let elements = buffer.filter(|_| self.rank == root);
        self.issue_computing(unbox, |call| {
            if let Err(problem) = check_rank("root", root, call.team.group.size()) {
                return call.refuse("window", problem);
            }
            let caller = call.caller;
            call.script(signature::<T>("window", root, 0), move |it| {
                Box::pin(open(it, elements, root, caller))
            })
        })
    }

    /// Fills each rank's `recv` from the window, starting at that rank's own `offset`. Collective.
    ///
    /// The ranges may differ, overlap or be empty. When it ends on the root, the root may change
    /// the window again.
    #[track_caller]
    pub fn fanout_get<R: Buffer>(
        &mut self,
        window: Window<R::Item>,
        offset: usize,
        recv: R,
    ) -> Op<(Window<R::Item>, R)> {
        let Window { root, extent, name, team, .. } = window;
        let width = size_of::<R::Item>();
        self.issue_with((window, recv), |call| {
            let [source, into] = call.spans;
            let len = into.len / width.max(1);
            if team != call.team.group.id {
                let problem = "the window is another team's. Make one for this team";
                return call.refuse("fanout_get", problem.into());
            }
            if offset.checked_add(len).is_none_or(|end| end > extent) {
                let problem = format!(
                    "{len} elements from {offset} on reach past the window's {extent}. Ask for fewer"
                );
                return call.refuse("fanout_get", problem);
            }
            call.script(signature::<R::Item>("fanout_get", root, name), move |it| {
                Box::pin(pull(it, root, source, offset * width, into))
            })
        })
    }
}

fn signature<T: Element>(name: &'static str, root: usize, window: u64) -> Signature {
    Signature {
        element: Some(ElementType::of::<T>()),
        root: Some(root),
        lists: window,
        ..Signature::new(OperationKind::Named(name))
    }
}

/// The root tells all ranks how long its buffer is, or that it has none.
async fn open<T: Element>(
    operation: Operation<'_>,
    elements: Option<SharedBuf<T>>,
    root: usize,
    caller: Caller,
) -> Fallible<Result<Window<T>>> {
    let offer = elements.as_ref().map_or([0, 0], |elements| [1, elements.len()]);
    let (name, team) = (operation.fingerprint, operation.group.id);
    Ok(match operation.broadcast(offer, root).await? {
        [1, extent] => Ok(Window { elements, root, extent, name, team }),
        _ => {
            let problem = "the root has no buffer. Give it `Some`";
            Err(Error::invalid(root, format_args!("window at {caller}"), problem))
        }
    })
}

/// An allgather tells the root which range each rank wants, and a scatterv then sends those ranges.
async fn pull(
    operation: Operation<'_>,
    root: usize,
    source: Span,
    start: usize,
    into: Span,
) -> Fallible<Result<(), Error>> {
    let wanted = operation.allgather([start, start + into.len]).await?;
    let input = match operation.group.rank == root {
        true => Blocks::listed(source, wanted.iter().map(|&[start, end]| start..end).collect()),
        false => Blocks::single(Span::EMPTY),
    };
    operation
        .run(&Call::moving(Collective::Scatterv, root, input, Blocks::single(into)))
        .await
        .map(Ok)
}
