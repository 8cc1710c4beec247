//! The fast path: finishing a short collective in shared memory inside the call.
//!
//! A call that takes the fast path gets no request, no task and no allocation. All of the code here
//! and below it is inlined into the typed method, where the kind of collective, the element type and
//! the absence of counts are constants. The compiler then drops most of the checks, and computes most
//! of the fingerprint. That works only while the descriptor stays in registers, so nothing on this
//! path may pass the descriptor's address to a function that is not inlined, nor run its destructor.
//!
//! The fast path reports no error. It declines whatever is unusual, and the call is then
//! [issued](super::issue) in the ordinary way, which finds the same problem and describes it.

use std::hint::cold_path;
use std::mem::ManuallyDrop;

use super::buffers::Buffers;
use super::issue::holding;
use super::request::Request;
use super::{Comm, Op};
use crate::buffer::CallerBuffers;
use crate::call::{CallKind, Descriptor, Resume};

impl Comm {
    /// Issues the collective that a typed method has described, on `buffers`.
    #[inline(always)]
    pub(super) fn collective<B: Buffers>(&mut self, call: Descriptor, mut buffers: B) -> Op<B> {
        // The fast path takes only built-in operators, so a descriptor that it finishes owns nothing.
        let (mut call, mut resume) = (ManuallyDrop::new(call), Resume::default());
        call.caller = self.attributed_to.unwrap_or(call.caller);
        if !B::ON_DEVICE {
            // An assignment would run the destructor of the old value.
            std::mem::forget(std::mem::replace(&mut call.buffers, buffers.describe()));
            match self.try_collective::<false>(&call) {
                Ok(()) => return Op::done(buffers),
                Err(progress) => resume = progress,
            }
        }
        cold_path();
        // This is a copy, so that only the copy's address is taken.
        self.submit_with(Descriptor { resume, ..ManuallyDrop::into_inner(call) }, buffers)
    }

    #[inline(never)]
    fn submit_with<B: Buffers>(&self, mut call: Descriptor, mut buffers: B) -> Op<B> {
        if !B::ON_DEVICE && self.is_two_ranks_apart {
            call.buffers = buffers.describe();
            if self.try_two_ranks(&call) {
                return Op::done(buffers);
            }
        }
        holding(buffers, |buffers| {
            call.buffers = buffers;
            self.submit_collective(&mut call)
        })
    }

    /// The fast path over TCP. It is not inlined, so that it costs the one in shared memory nothing.
    #[inline(never)]
    pub(super) fn try_two_ranks(&self, call: &Descriptor) -> bool {
        self.is_two_ranks_apart && self.try_collective::<true>(call).is_ok()
    }

    /// Issues a collective that the fast path has not finished, and takes its buffers.
    pub(super) fn submit_collective(&self, call: &mut Descriptor) -> Request {
        let CallKind::Collective(collective) = call.kind else { unreachable!("it is a message") };
        let (buffers, caller) = (std::mem::take(&mut call.buffers), call.caller);
        self.start(buffers, caller, move |issuing| issuing.collective(collective, call))
    }

    /// Whether a call may take the fast path, on which it would get no `tracing` span.
    #[inline(always)]
    pub(super) fn may_take_fast_path(&self) -> bool {
        self.key.is_none()
            && !self.engine.generation.is_inherited()
            && !tracing::span_enabled!(tracing::Level::DEBUG)
    }

    /// Finishes the collective, or else returns the value with which it must be submitted next.
    #[inline(always)]
    pub(super) fn try_collective<const OVER_TCP: bool>(
        &self,
        descriptor: &Descriptor,
    ) -> Result<(), Resume> {
        let CallKind::Collective(collective) = descriptor.kind else {
            return Err(Resume::default());
        };
        // A user's function may panic, and only the engine catches that.
        let kind = descriptor.element.and_then(|element| element.kind);
        let reducer =
            ManuallyDrop::new(descriptor.operator.as_ref().and_then(|it| it.built_in(kind)));
        if descriptor.operator.is_some() && reducer.is_none() {
            return Err(Resume::default());
        }
        // SAFETY: the call holds its buffers until this returns.
        let Some((memory, spans)) = (unsafe { CallerBuffers::new(&descriptor.buffers) }) else {
            return Err(Resume::default());
        };
        let is_in_place = descriptor.buffers[1].is_none();
        let Ok((input, output, agreed)) =
            descriptor.check(collective, (self.rank, self.size), spans, is_in_place)
        else {
            cold_path();
            return Err(Resume::default());
        };
        // Only the calls of v-forms own anything. Dropping the others would keep them out of registers.
        let call = ManuallyDrop::new(descriptor.call(collective, input, output));
        let (signature, caller) = (descriptor.signature(collective, agreed), descriptor.caller);
        let (team, data) = (self.team, (reducer.as_ref(), &memory));
        let outcome = match self.may_take_fast_path() {
            false => Err(Resume::default()),
            true => self.engine.with(
                #[inline(always)]
                |context| {
                    context.teams.get(team).try_fast::<OVER_TCP>(
                        collective,
                        (&call, &signature),
                        data,
                        caller,
                    )
                },
            ),
        };
        if descriptor.send_counts.or(descriptor.recv_counts).is_some() {
            drop(ManuallyDrop::into_inner(call));
        }
        outcome
    }
}
