//! Calls whose buffers are on a GPU: the same checks as on the host, and the two ways to complete.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream};

use super::issue::{Issued, Issuing};
use super::request::Request;
use super::{Comm, Op};
use crate::buffer::{BufferLocation, Claim, RawBuffer, Tenure};
use crate::call::Signature;
use crate::config::GpuChoice;
use crate::element::Element;
use crate::engine::Engine;
use crate::error::{Error, Fault, Result};
use crate::gpu::cuda::{self, Alias, OffProgressThread, RegisteredSlice};
use crate::gpu::nccl;
use crate::p2p::{DeviceTransfer, P2pCall};
use crate::reduce::OperatorName;
use crate::team::{
    Claims, Clearance, GpuRoute, Launcher, Permuting, RankContext, Task, Team, Work,
};

/// How often a caller looks at what it waits for, where that is rare and takes long.
const PAUSE: Duration = Duration::from_micros(100);

/// # GPUs
impl Comm {
    /// The primary context of this rank's GPU, under any launcher. Not collective.
    ///
    /// The team's ranks on a machine take its visible GPUs in turn, and share them if there are too
    /// few. So ask the team of the whole job, and keep the answer for the teams that are made from it.
    ///
    /// ```no_run
    /// # let comm = unisono::Comm::local(1)?.remove(0);
    /// let stream = comm.open_gpu()?.default_stream();
    /// # unisono::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// As for [`cuda::open`].
    pub fn open_gpu(&self) -> Result<Arc<CudaContext>> {
        let place = self.ask_team(Team::place_among_gpus)?;
        cuda::open(place % cuda::count()?)
    }

    /// A zeroed slice that ranks in other processes on this host read with no copy. Not collective.
    ///
    /// It takes a multiple of 2 MiB and is slow to make, so keep it and use it again.
    ///
    /// # Errors
    /// [`Error::System`] if the GPU has not that much memory.
    pub fn alloc_device<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<CudaSlice<T>> {
        cuda::exportable_zeros(stream, len).map_err(cuda::failure("allocating on the GPU"))
    }

    /// A zeroed buffer from NCCL's allocator, which NCCL can then use in place. Not collective.
    ///
    /// It is registered in an `allreduce`, `reduce_scatter`, `allgather`, `broadcast` or `alltoall`
    /// that all ranks await, with only such buffers moved in. If that call fails, they are not handed
    /// back, as peers may still write to them. Other calls take it for any device memory.
    ///
    /// On the native path, or if NCCL has no allocator, it is as one from
    /// [`alloc_device`](Self::alloc_device). Like those it is slow to make.
    ///
    /// # Errors
    /// [`Error::System`] if the GPU has not that much memory, and [`Error::Unavailable`] if the
    /// settings ask for an NCCL that is not there.
    pub fn alloc_registered<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<RegisteredSlice<T>> {
        let (config, spans_machines) =
            self.ask_team(|it| (it.gpu_config(), it.spans_machines()))?;
        let (context, failed) = (stream.context(), cuda::failure("allocating on the GPU"));
        let bytes = context.bind_to_thread().and(cuda::padded_len::<T>(len)).map_err(failed)?;
        if let Some(nccl) = nccl::load_as_chosen(&config, context, spans_machines)?
            && let Some(allocation) = nccl.allocate(context, bytes)?
            && let Some(alias) = Alias::new(context, allocation.address).map_err(failed)?
        {
            // SAFETY: the allocation was made for that many.
            return unsafe { RegisteredSlice::zeros(stream, (alias, allocation), len) }
                .map_err(failed);
        }
        self.alloc_device(stream, len).map(RegisteredSlice::plain)
    }

    /// The way that this team's device memory has gone to `rank` without NCCL, in messages of over
    /// 64 KiB. `None` before the first.
    pub fn gpu_route(&self, rank: usize) -> Option<GpuRoute> {
        self.ask_team(|team| team.gpu.routes.borrow().get(&rank).copied()).ok()?
    }

    /// The way that this rank's latest finished collective on a GPU took: `Nccl` or `Native`.
    /// `None` before the first.
    pub fn gpu_path(&self) -> Option<GpuChoice> {
        self.ask_team(|team| team.gpu.path.get()).ok()?
    }

    fn ask_team<T>(&self, ask: impl FnOnce(&Team) -> T) -> Result<T> {
        match self.engine.generation.is_inherited() {
            true => Err(Error::forked()),
            false => Ok(ask(&self.engine.lock().state.team(self.team))),
        }
    }
}

/// The hook through which a call with a buffer on a GPU reaches `gpu/`. The call is checked, counted
/// and given its request by the same code as a call on the host.
///
/// [`new`](Self::new) runs before the engine is locked, [`enqueue`](Self::enqueue) or
/// [`transfer`](Self::transfer) under the lock, and [`launch`](Self::launch) after it, because calls
/// to CUDA can block.
pub(super) struct DeviceCall {
    claims: Claims,
    is_captured: bool,
    /// Work that the calling thread is to launch.
    started: Option<(Arc<Work>, Clearance)>,
}

impl DeviceCall {
    /// `None` if all buffers are on the host.
    pub fn new(buffers: &mut [Option<RawBuffer>; 2]) -> Option<DeviceCall> {
        if !buffers.iter().flatten().any(RawBuffer::is_on_device) {
            return None;
        }
        let claims = buffers.iter_mut().flatten().filter_map(|buffer| {
            let BufferLocation::Device(claim) = &mut buffer.location else { return None };
            std::mem::replace(claim, Box::new(())).downcast::<Claim>().ok().map(|claim| *claim)
        });
        let claims: Claims = Arc::new(OffProgressThread::new(claims.collect()));
        let is_captured = claims.iter().any(Claim::is_being_captured);
        Some(DeviceCall { claims, is_captured, started: None })
    }

    /// Turns the task of a checked collective into one for the GPU, and enqueues that.
    pub fn enqueue(&mut self, issuing: Issuing, signature: Signature, task: Task) -> Issued {
        let name = signature.kind.name();
        let resolved = match (task, signature.operator) {
            (_, Some(name @ OperatorName::Own(_))) => {
                place(&issuing, &self.claims).and(Err(format!(
                    "operator {name} is a Rust function, which cannot run on a GPU. \
                 Use a Reduce, or copy the buffer to the host"
                )))
            }
            (Task::Call(call, reducer), _) => {
                place(&issuing, &self.claims).map(|()| ((call, None), reducer))
            }
            (Task::Permute(schedule, arrays), _) => place(&issuing, &self.claims)
                .and_then(|()| Permuting::new(&schedule, &signature, arrays))
                .map(|permuting| ((permuting.call(), Some(permuting.into())), None)),
            _ => Err("this call takes no buffer on a GPU. Copy it to the host first".into()),
        };
        let (call, reducer) = match resolved {
            Ok(resolved) => resolved,
            Err(problem) => return issuing.refuse(name, problem),
        };
        let team = issuing.team;
        let work = Work::new(team, issuing.request, &signature, call, self.claims.clone());
        if self.is_captured {
            match capturer(&issuing, &work) {
                Ok(launcher) => self.started = Some((work, Clearance::Given(launcher))),
                Err(problem) => return issuing.dismiss(name, problem.into()),
            }
            team.executor().requests.complete(issuing.request, Ok(None));
        } else {
            let task = team.gpu_task(work.clone(), reducer);
            issuing.enqueue(Signature { is_on_device: true, ..signature }, task);
            let is_borrowed = !self.claims.iter().all(Claim::is_owned);
            self.started = is_borrowed.then(|| (work.clone(), team.clearance(&work)));
        }
        // Driving the engine now would only compete with a call of `enqueued`.
        Issued::Queued
    }

    /// What moves the data of a send or a receive.
    pub fn transfer(
        &self,
        issuing: &Issuing,
        call: &P2pCall,
    ) -> Result<Rc<dyn DeviceTransfer>, String> {
        let Issuing { team, memory, .. } = issuing;
        place(issuing, &self.claims)?;
        if self.is_captured {
            Err("a message cannot be captured into a graph. Pass it outside the capture".into())
        } else if !self.claims.iter().all(Claim::is_owned) {
            Err("a message takes no borrowed buffer on a GPU. Move a CudaSlice in".into())
        } else if call.peers().any(|peer| peer == team.rank) {
            Err("a rank cannot send to itself on a GPU. Copy on its stream".into())
        } else {
            Ok(team.gpu_device_transfer(memory.clone(), self.claims.clone()))
        }
    }

    /// Launches on the caller's stream what cannot be left to the engine: a call that is being
    /// captured, or one on borrowed buffers.
    pub fn launch(self, comm: &Comm, mut request: Request) -> Request {
        match self.started {
            None => {}
            Some((work, Clearance::Given(launcher))) if self.is_captured => {
                // SAFETY: `capturer` has checked the buffers.
                if let Err(fault) = unsafe { launcher.capture(&work) } {
                    request.wait();
                    return Request::failed(capture_error(*fault));
                }
            }
            // SAFETY: the call has not returned, so its buffers are alive.
            Some((work, clearance)) => {
                if !unsafe { go_ahead(&comm.engine, &work, clearance) } {
                    // No stream protects the borrowed buffers, so the GPU must have left them by the return.
                    request.wait();
                    let station = comm.ask_team(|team| team.gpu.station()).unwrap_or_default();
                    while matches!(request, Request::Draining(..))
                        && station.as_ref().is_some_and(|it| !it.has_ended())
                    {
                        std::thread::sleep(PAUSE);
                    }
                }
            }
        }
        request
    }
}

impl<T> Op<T> {
    /// Orders a collective on a GPU after the earlier work on its buffers' streams and before their
    /// later work, and gives the buffers back at once. For synchronous code too.
    ///
    /// Their contents can be trusted only once the second value, the call's *completion*, has
    /// succeeded. If the team fails, the streams are released and the completion has the error.
    /// Dropping the completion detaches the call, whose error then comes with the next one.
    ///
    /// It waits for the other ranks in a team's first call on a GPU, and for this team's earlier
    /// splits and calls on a GPU that were not enqueued. It waits for the operation to end if ranks
    /// share a process, if the operation is under way already, and for any other kind of operation.
    ///
    /// # Errors
    /// A bad argument, or any error of an operation that it waited for.
    pub fn enqueued(mut self) -> Result<(T, Op<()>)> {
        let is_ahead = self.request.running().is_some_and(|(engine, request)| {
            let found = engine.lock().state.search(|team| {
                let work = team.gpu.work(request)?;
                let clearance = work.reserve().then(|| team.clearance(&work));
                Some((work, clearance))
            });
            match found {
                // SAFETY: `self` holds the buffers.
                Some((work, Some(clearance))) => unsafe { go_ahead(engine, &work, clearance) },
                Some((work, None)) => work.is_launched(),
                None => false,
            }
        });
        // SAFETY: only the caller's stream uses the buffers of a call that was launched ahead.
        if is_ahead { Ok(unsafe { self.unload() }) } else { Ok((self.wait()?, Op::done(()))) }
    }
}

/// Launches reserved `work` on its stream and returns true, or else leaves it to the engine.
///
/// # Safety
/// Its buffers are alive.
unsafe fn go_ahead(engine: &Engine<RankContext>, work: &Work, mut clearance: Clearance) -> bool {
    loop {
        match clearance {
            Clearance::Given(launcher) => {
                // SAFETY: the caller vouches for the buffers.
                unsafe { launcher.launch(work) };
                return true;
            }
            Clearance::Denied => break,
            Clearance::NotYet => std::thread::sleep(PAUSE),
        }
        let asked = engine.update(|context| {
            context.search(|team| team.gpu.work(work.request).map(|_| team.clearance(work)))
        });
        clearance = asked.unwrap_or(Clearance::Denied);
    }
    for claim in work.claims.iter().filter(|claim| !claim.is_owned()) {
        // The operation finds an error there.
        claim.stream.context().record_err(claim.stream.synchronize());
    }
    work.decline();
    false
}

/// Checks where the buffers are.
fn place(issuing: &Issuing, claims: &[Claim]) -> Result<(), String> {
    if !issuing.is_in_place && claims.len() == 1 {
        return Err(
            "one buffer is on a GPU and the other is not. Put both in the same place".into()
        );
    }
    let context = |claim: &Claim| claim.stream.context().cu_ctx();
    let first = *issuing.team.gpu.context.get_or_init(|| context(&claims[0]));
    if claims.iter().any(|claim| context(claim) != first) {
        return Err("a buffer is on another GPU, or in another context, than this team's first. \
                    Use one Comm for each, from Comm::duplicate"
            .into());
    }
    Ok(())
}

fn capturer(issuing: &Issuing, work: &Work) -> Result<Launcher, &'static str> {
    let is_fit =
        |it: &Claim| matches!(it.tenure, Tenure::Raw) && it.stream == work.claims[0].stream;
    if work.permuting.is_some() {
        return Err("a plan cannot be captured into a graph. Run it outside the capture");
    } else if !work.claims.iter().all(is_fit) {
        return Err("its stream is being captured. Give it RawSlices on that stream");
    }
    issuing.team.capturer(work).ok_or(
        "only NCCL can be captured into a graph, and only once the team has used it. \
         Await one such call first",
    )
}

fn capture_error(fault: Fault) -> Error {
    match fault {
        Fault::Other(error) => error,
        Fault::System(cause) => Error::system("capturing a collective", cause),
        Fault::Lost { .. } | Fault::Length { .. } => unreachable!("capturing involves no peer"),
    }
}
