//! A UCC context, its one team, and the staging buffers that its collectives use.

use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;
use std::task::Poll;

use super::context::Context;
use super::library::Library;
use super::sys::{self, Handle, Request};
use super::{OutOfBand, Plan};
use crate::config::Config;
use crate::error::Reason;

/// A session that is dropped without being [closed](Self::close) leaks its context, which is then
/// never driven again.
pub(crate) struct Session {
    library: &'static Library,
    context: Context,
    team: Handle,
    /// UCC keeps the address of this, so it is dropped only when the team is destroyed.
    out_of_band: ManuallyDrop<Arc<OutOfBand>>,
    staging: StagingBuffers,
}

#[derive(Default)]
struct StagingBuffers {
    /// The input and the output. They are made of `u64` for the sake of alignment.
    buffers: [Vec<u64>; 2],
    /// Present from a collective's start until it has succeeded. Meanwhile UCC, or a network card,
    /// may use the buffers.
    request: Option<Request>,
}

// SAFETY: UCC ties a context and its team to no thread, and nothing else has these handles.
unsafe impl Send for Session {}

impl Session {
    /// Creates the context and the team. It blocks until all ranks have done the same, or until the
    /// out-of-band allgather fails.
    pub fn open(
        library: &'static Library,
        config: &Config,
        out_of_band: Arc<OutOfBand>,
    ) -> Result<Session, Reason> {
        let (ucc, out_of_band) = (&library.ucc, ManuallyDrop::new(out_of_band));
        let (oob, mut team) = (out_of_band.oob(), ptr::null_mut());
        // Agreeing on a number for the context's only team would take one more collective.
        let mask = sys::TEAM_PARAM_FIELD_OOB | sys::TEAM_PARAM_FIELD_ID;
        let parameters = sys::TeamParams { mask, before: [0; 8], oob, between: [0; 11], id: 1 };
        // SAFETY: each call gets what the one before made, and the exchange is kept while UCC has it.
        unsafe {
            let mut context = Context::get(library, config, oob)?;
            ucc.check((ucc.ucc_team_create_post)(&mut context.handle, 1, &parameters, &mut team))?;
            while let status = (ucc.ucc_team_create_test)(team)
                && status != sys::OK
            {
                ucc.check(status)?;
                // With a joint context UCC runs no allgather here, so it would wait for a dead rank
                // for ever.
                if out_of_band.requests.is_closed() {
                    return Err("the team has failed".into());
                }
                (ucc.ucc_context_progress)(context.handle);
            }
            Ok(Session { library, context, team, out_of_band, staging: StagingBuffers::default() })
        }
    }

    /// The staging buffers for this rank's input and output, with blocks of `len` bytes.
    pub fn buffers(&mut self, plan: &Plan, len: usize) -> [&mut [u8]; 2] {
        assert!(self.staging.request.is_none(), "UCC has the buffers");
        let [input, output] = &mut self.staging.buffers;
        [(input, plan.inputs), (output, plan.outputs)].map(|(buffer, blocks)| {
            let words = (blocks * len).div_ceil(size_of::<u64>());
            buffer.resize(words.max(buffer.len()), 0);
            &mut bytemuck::cast_slice_mut(buffer)[..blocks * len]
        })
    }

    /// Runs the collective on the [`buffers`](Self::buffers) of the same `len`. The future has no
    /// waker, so the engine must keep polling it.
    pub async fn run(&mut self, plan: &Plan, len: usize) -> Result<(), Reason> {
        self.start(plan, len)?;
        poll_fn(|_| match self.advance() {
            Ok(false) => Poll::Pending,
            ended => Poll::Ready(ended.map(drop)),
        })
        .await
    }

    fn start(&mut self, plan: &Plan, len: usize) -> Result<(), Reason> {
        let [input, output] = self.buffers(plan, len).map(|bytes| sys::Buffer {
            buffer: bytes.as_mut_ptr().cast(),
            count: (bytes.len() / plan.width) as u64,
            datatype: plan.datatype,
            mem_type: sys::MEMORY_TYPE_HOST,
            rest: 0,
        });
        // A broadcast has only a source, whichever way the data goes.
        let (src, dst) = if plan.inputs == 0 { (output, input) } else { (input, output) };
        let (coll_type, op, root) = (plan.collective, plan.operator, plan.root as u64);
        let mut arguments =
            sys::CollArgs { mask: 0, coll_type, src, dst, op, flags: 0, root, rest: [0; 32] };
        let (ucc, mut request) = (&self.library.ucc, ptr::null_mut());
        // SAFETY: the buffers have these lengths, and are left alone while there is a request.
        unsafe {
            ucc.check((ucc.ucc_collective_init)(&mut arguments, &mut request, self.team))?;
            ucc.check((ucc.ucc_collective_post)(*self.staging.request.insert(request)))
        }
    }

    /// Lets UCC make progress. Returns whether it is idle. After an error the session may only be
    /// dropped.
    pub fn advance(&mut self) -> Result<bool, Reason> {
        let ucc = &self.library.ucc;
        // SAFETY: the context is live, and so is a request until it is finalised.
        unsafe {
            ucc.check((ucc.ucc_context_progress)(self.context.handle))?;
            let Some(request) = self.staging.request else { return Ok(true) };
            match request.read_volatile() {
                sys::OK => self.staging.request = None,
                status => return ucc.check(status).map(|()| false),
            }
            ucc.check((ucc.ucc_collective_finalize)(request)).map(|()| true)
        }
    }

    /// Destroys the team. All ranks must have finished all its collectives, and none may start
    /// another.
    pub fn close(self) {
        let Session { library, context, team, out_of_band, staging } = self;
        assert!(staging.request.is_none(), "UCC is in mid-collective");
        // SAFETY: the team is not used again. In a context of this kind destroying it is local work.
        if !context.is_joint && unsafe { (library.ucc.ucc_team_destroy)(team) } == sys::OK {
            drop(ManuallyDrop::into_inner(out_of_band));
            context.give_back();
        }
    }
}

impl Drop for StagingBuffers {
    fn drop(&mut self) {
        if self.request.is_some() {
            std::mem::forget(std::mem::take(&mut self.buffers));
        }
    }
}
