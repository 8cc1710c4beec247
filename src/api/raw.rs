//! Untyped calls, for bindings to other languages.
//!
//! A typed method such as [`Comm::allreduce`] knows its element type when it is compiled. A binding
//! learns the type, the operator and even the kind of call at run time, and has memory that Rust
//! did not allocate. So it fills in a [`Descriptor`], with a [`RawBuffer`] for each buffer, and gives
//! it to [`Comm::issue`]. The typed methods build the same descriptor, so ranks may mix both styles,
//! and every promise of [`Comm`] and [`Op`] holds.
//!
//! ```
//! use std::sync::{Arc, Mutex};
//!
//! use unisono::raw::{Collective, Descriptor, ElementType, RawBuffer};
//! use unisono::{Comm, Reduce};
//!
//! let mut comms = Comm::local(2)?;
//! // This stands for a tensor, which another language owns and counts references to.
//! let tensor = Arc::new(Mutex::new(vec![1.0_f32, 2.0]));
//! let address = tensor.lock().unwrap().as_mut_ptr().cast();
//! // SAFETY: the clone keeps the 8 bytes alive, and nothing uses them until the call has ended.
//! let buffer = unsafe { RawBuffer::host(address, 8, tensor.clone()) };
//!
//! let call = Descriptor::collective(Collective::Allreduce)
//!     .element(ElementType::of::<f32>())
//!     .operator(Reduce::Sum)
//!     .buffer(buffer)
//!     .label("train.py:12");
//! let untyped = comms[0].issue(call);
//! let typed = comms[1].allreduce(vec![10.0_f32, 20.0], Reduce::Sum);
//!
//! untyped.wait()?;
//! assert_eq!(*tensor.lock().unwrap(), [11.0, 22.0]);
//! assert_eq!(typed.wait()?, [11.0, 22.0]);
//! # unisono::Result::<()>::Ok(())
//! ```
//!
//! If a binding finds an error of its own before it can issue a collective, it calls
//! [`Comm::withdraw`] in that collective's place.

use super::buffers::Buffers;
use super::issue::{holding, unbox};
use super::op::Output;
use super::request::Request;
pub use super::subteam::PreparedSubteam;
use super::{Comm, Op, Received};
pub use crate::buffer::RawBuffer;
use crate::buffer::{Buffer, SendBuffer};
use crate::call::{CallKind, Caller, Route};
pub use crate::call::{Collective, Descriptor, ElementType};
use crate::p2p::Delivery;

/// # Untyped calls
///
/// See the module [`raw`](self).
impl Comm {
    /// Starts the collective, send or receive that `call` describes.
    ///
    /// The buffers' guards are dropped once the library has stopped using the memory, which after a
    /// success is before the [`Op`] gives its result. They may be dropped on any thread.
    ///
    /// # Errors
    /// As for the typed method. [`Error::InvalidArgument`](crate::Error::InvalidArgument) also
    /// reports a missing or surplus argument, a buffer that is not a whole number of elements, and
    /// two buffers that overlap. A collective that is refused still takes its place in the order.
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches the call, which keeps the guards until it ends. A dropped receive
    /// takes no message.
    pub fn issue(&mut self, mut call: Descriptor<'_>) -> Op<()> {
        Op::without_buffers(self.issue_untyped(&mut call))
    }

    /// As [`issue`](Self::issue), for a receive whose sender or length the caller does not know.
    /// [`Received::len`] counts bytes here.
    ///
    /// # Errors
    /// As `issue`. A descriptor of any other call is an
    /// [`InvalidArgument`](crate::Error::InvalidArgument), and takes no place in the order.
    ///
    /// # Cancel safety
    /// A dropped receive takes no message.
    pub fn issue_recv(&mut self, mut call: Descriptor<'_>) -> Op<Received<()>> {
        let request = match call.kind {
            CallKind::Message(Route { to: None, .. }) => self.issue_untyped(&mut call),
            other => self.start([None, None], call.caller, |issuing| {
                issuing.dismiss(other.name(), "it is no receive. Give it to `issue`".into())
            }),
        };
        let finish = |output| {
            let Delivery { receipt, .. } = unbox(output);
            Ok(Received { buffer: (), from: receipt.source, len: receipt.len })
        };
        Op::new(request, Output::Computed(finish))
    }

    /// As [`issue`](Self::issue), on a buffer of Rust's that the [`Op`] gives back. The buffer
    /// replaces any that the descriptor has, and its bytes are read as the descriptor's element type.
    ///
    /// ```
    /// use unisono::raw::{Collective, Descriptor, ElementType};
    ///
    /// let mut comm = unisono::Comm::local(1)?.remove(0);
    /// let call = Descriptor::collective(Collective::Broadcast).element(ElementType::of::<f32>());
    /// assert_eq!(comm.issue_on(call.root(0), vec![7_u8; 8]).wait()?, [7; 8]);
    /// # unisono::Result::<()>::Ok(())
    /// ```
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches the call. A dropped receive takes no message.
    pub fn issue_on<B: Buffer>(&mut self, call: Descriptor<'_>, buffer: B) -> Op<B> {
        self.issue_holding(call, buffer)
    }

    /// As [`issue_on`](Self::issue_on), with a buffer to read and another to write.
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches the call. A dropped receive takes no message.
    pub fn issue_on_pair<S: SendBuffer, R: Buffer>(
        &mut self,
        call: Descriptor<'_>,
        send: S,
        recv: R,
    ) -> Op<(S, R)> {
        self.issue_holding(call, (send, recv))
    }

    fn issue_holding<B: Buffers>(&mut self, mut call: Descriptor<'_>, buffers: B) -> Op<B> {
        holding(buffers, |buffers| {
            call.buffers = buffers;
            self.issue_untyped(&mut call)
        })
    }

    fn issue_untyped(&mut self, call: &mut Descriptor<'_>) -> Request {
        let kind = call.kind;
        if let Err(problem) = call.check_form() {
            return self.start([None, None], call.caller, |issuing| match kind {
                CallKind::Collective(_) => issuing.refuse(kind.name(), problem),
                CallKind::Message(_) => issuing.dismiss(kind.name(), problem),
            });
        }
        call.buffers.iter_mut().flatten().for_each(|buffer| buffer.find_in(&self.heap));
        match kind {
            CallKind::Collective(_) => match self.try_collective::<false>(call) {
                Ok(()) => Request::Ended(Ok(None)),
                Err(_) if self.try_two_ranks(call) => Request::Ended(Ok(None)),
                Err(resume) => {
                    call.resume = resume;
                    self.submit_collective(call)
                }
            },
            // A receive needs a request, which keeps the guards until the message has been seen.
            CallKind::Message(route) if route.from.is_some() => {
                self.submit_message(route, call, false)
            }
            CallKind::Message(route) => match self.try_message(route, call, &mut false) {
                Some(_) => Request::Ended(Ok(None)),
                None => self.submit_message(route, call, false),
            },
        }
    }

    /// Does what [`Descriptor::label`] does, for this team's later collectives that take no
    /// descriptor, such as [`withdraw`](Self::withdraw) and [`close`](Self::close), and for its
    /// messages of bytes and values.
    pub fn attribute_to(&mut self, label: &'static str) {
        self.attributed_to = Some(Caller::Label(label));
    }

    /// Gives up this rank's place in the order of collectives, after a local error has kept the rank
    /// from making its next one. It sends nothing, and does not wait.
    ///
    /// Without this, the peers' call would pair with this rank's *next* collective, and could take
    /// its data. With it, ranks that do make the call get [`Error::Mismatch`](crate::Error::Mismatch).
    /// If every rank withdraws, or has its call refused for a bad argument, the team goes on.
    ///
    /// ```
    /// # let mut comms = unisono::Comm::local(2)?;
    /// comms.iter_mut().for_each(|comm| comm.withdraw());
    /// let barriers = Vec::from_iter(comms.iter_mut().map(|comm| comm.barrier()));
    /// barriers.into_iter().try_for_each(|barrier| barrier.wait())?;
    /// # unisono::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn withdraw(&mut self) {
        drop(self.issue_with((), |issuing| issuing.refuse("withdraw", String::new())));
    }
}
