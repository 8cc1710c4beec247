//! The methods for GPUs, and the hook through which a call on device buffers reaches `gpu/`.

use std::rc::Rc;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream};

use super::request::Request;
use super::{Comm, DeviceTask, Op};
use crate::buffer::{Blocks, Buffer, Memory, RawBuffer, SendBuffer};
use crate::call::{Call, Collective, ElementType, OperationKind, Signature};
use crate::config::GpuChoice;
use crate::element::Element;
use crate::engine::{Engine, RequestId};
use crate::error::Result;
use crate::gpu::cuda::{self, RawSlice, RegisteredSlice};
use crate::gpu::{self, Accepted, Capture, DeviceBuffers, DeviceCountBuffers, Enqueuing};
use crate::gpu::{GpuRoute, TeamGpu, Work};
use crate::p2p::{DeviceTransfer, P2pCall};
use crate::reduce::Reduce;
use crate::team::{RankContext, Task, Team};

/// With rows of up to this many bytes, no sum of counts overflows on the GPU.
const LONGEST_ROW: usize = 64 << 20;

/// # GPUs
impl Comm {
    /// The primary context of this rank's GPU, under any launcher. Not collective.
    ///
    /// The team's ranks on a machine take its visible GPUs in turn, and share them if there are too
    /// few. So ask the team of the whole job, and keep the answer for the teams that are made from
    /// it.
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
        cuda::open(self.ask_gpu(TeamGpu::local_rank)? % cuda::count()?)
    }

    /// A zeroed slice with an allocation of its own, outside CUDA's stream-ordered pool, as network
    /// cards and other libraries may need. Not collective.
    ///
    /// The slice takes a multiple of 2 MiB and is slow to allocate, so keep it and use it again.
    ///
    /// # Errors
    /// [`Error::System`](crate::Error::System) if the GPU has not that much memory.
    pub fn alloc_device<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<CudaSlice<T>> {
        cuda::unpooled_zeros(stream, len)
    }

    /// A zeroed buffer from NCCL's allocator, which NCCL can then use in place. Not collective.
    ///
    /// The buffer is registered in an `allreduce`, `reduce_scatter`, `allgather`, `broadcast` or
    /// `alltoall` that all ranks await and into which they move only such buffers. If that call
    /// fails, the buffers are not handed back, because peers may still write to them. Other calls
    /// treat the buffer as ordinary device memory, as do the in-place `allgather` and
    /// `reduce_scatter` and arithmetic that NCCL lacks. So ranks may mix kinds of buffer.
    ///
    /// On the native path, or if NCCL has no allocator, the memory comes from
    /// [`alloc_device`](Self::alloc_device). Either way it is slow to allocate.
    ///
    /// # Errors
    /// [`Error::System`](crate::Error::System) if the GPU has not that much memory, and
    /// [`Error::Unavailable`](crate::Error::Unavailable) if the
    /// settings ask for an NCCL that is not there.
    pub fn alloc_registered<T: Element>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<RegisteredSlice<T>> {
        match gpu::allocate_registered(self.ask_gpu(TeamGpu::allocator_settings)?, stream, len)? {
            Some(registered) => Ok(registered),
            None => self.alloc_device(stream, len).map(RegisteredSlice::plain),
        }
    }

    /// As [`alltoallv`](Self::alltoallv), with counts that lie on the GPU, so that the host need not
    /// wait for the kernel that computes them. Mixture-of-experts layers dispatch their tokens so.
    ///
    /// The counts are of rows of `row_len` elements, and `row_len` is the same on all ranks. `send`
    /// starts with `send_counts[0]` rows for rank 0, and the rows for the other ranks follow without
    /// gaps. The call fills `recv` in the same way, and *writes* to `recv_counts` how many rows each
    /// rank has sent. Both buffers may be longer than their rows. The counts must be borrowed, so the
    /// call is always ordered on the buffers' streams.
    ///
    /// ```no_run
    /// # use unisono::cuda::cudarc::driver::CudaSlice;
    /// # fn layer(comm: &mut unisono::Comm, [tokens, mut mine]: [CudaSlice<f32>; 2],
    /// #     [routed, mut arrived]: [CudaSlice<u32>; 2]) -> unisono::Result<()> {
    /// let dispatch = comm.alltoallv_on_device(&tokens, &routed, &mut mine, &mut arrived, 4096);
    /// let (_, completion) = dispatch.enqueued()?;
    /// # completion.wait() }
    /// ```
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] [detaches](Op#cancel-safety) it.
    ///
    /// # Errors
    /// If the rows do not fit in `send` or `recv`, nothing beyond those is touched, and the team fails
    /// with [`Error::Aborted`](crate::Error::Aborted). Only the library's own kernels run this call, even
    /// in a team that uses NCCL. So it fails with [`Error::Unavailable`](crate::Error::Unavailable)
    /// between hosts, among more than 32 ranks, without peer access, and without NVRTC.
    #[track_caller]
    pub fn alltoallv_on_device<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        mut send_counts: impl SendBuffer<Item = u32>,
        recv: R,
        mut recv_counts: impl Buffer<Item = u32>,
        row_len: usize,
    ) -> Op<(S, R)> {
        const NAME: &str = "alltoallv_on_device";
        let row_bytes = row_len.saturating_mul(size_of::<S::Item>());
        let counts = match row_bytes {
            1..=LONGEST_ROW => {
                DeviceCountBuffers::take([send_counts.as_raw(), recv_counts.as_raw()], self.size)
            }
            _ => Err(format!("a row has {row_bytes} bytes. It needs 1 to {LONGEST_ROW}")),
        };
        let signature = Signature {
            element: Some(ElementType::of::<S::Item>()),
            count: Some(row_len),
            ..Signature::new(OperationKind::Named(NAME))
        };
        self.issue_with((send, recv), move |mut call| match (counts, &mut call.device) {
            (Err(problem), _) => call.refuse(NAME, problem),
            (_, None) => call.refuse(NAME, "send and recv are on the host. Use alltoallv".into()),
            (Ok(counts), Some(device)) => {
                device.buffers.add_counts(counts, row_bytes);
                let [input, output] = call.spans.map(Blocks::single);
                let exchange = Call::moving(Collective::Alltoallv, 0, input, output);
                call.enqueue(signature, Task::Call(exchange, None))
            }
        })
    }

    /// The completion of the captured calls in the graphs that have been launched on `stream`.
    /// This is a collective, and is enqueued on `stream` behind those graphs.
    ///
    /// A replayed call has no `Op` of its own, so trust its result only once this has succeeded.
    /// If a replay waits for a peer that is dead or late, this has the usual error and deadline,
    /// and the stream is released. If ranks share a process, this method blocks until all have
    /// called it, or until the team's deadline.
    #[track_caller]
    pub fn replayed(&mut self, stream: &Arc<CudaStream>) -> Op<()> {
        // SAFETY: the slice has no memory.
        let nothing = unsafe { RawSlice::<u8>::new(0, 0, stream) };
        self.allreduce(nothing, Reduce::Sum).enqueued().map_or_else(Op::failed, |it| it.1)
    }

    /// The route that this team's device memory has taken to `rank` without NCCL, in messages of
    /// over 64 KiB. `None` before the first such message.
    pub fn gpu_route(&self, rank: usize) -> Option<GpuRoute> {
        self.ask_gpu(|gpu| gpu.route(rank)).ok()?
    }

    /// The path that this rank's latest finished collective on a GPU took: `Nccl` or `Native`.
    /// `None` before the first.
    pub fn gpu_path(&self) -> Option<GpuChoice> {
        self.ask_gpu(TeamGpu::path).ok()?
    }

    fn ask_gpu<T: Send>(&self, ask: impl FnOnce(&TeamGpu) -> T + Send) -> Result<T> {
        self.with_team(|team| ask(&team.gpu))
    }
}

/// The hook through which a call with a buffer on a GPU reaches `gpu/`. The call is checked,
/// counted and given its request by the same code as a call on the host.
///
/// [`new`](Self::new) runs before the engine is locked, [`convert`](Self::convert) or
/// [`transfer`](Self::transfer) under the lock, and [`launch`](Self::launch) after it, because
/// calls to CUDA can block.
pub(super) struct DeviceCall {
    buffers: DeviceBuffers,
    capture: Option<Capture>,
    /// Present for a collective on borrowed buffers.
    enqueuing: Option<Enqueuing>,
}

impl DeviceCall {
    /// `None` if all buffers are on the host.
    pub fn new(buffers: &mut [Option<RawBuffer>; 2]) -> Option<DeviceCall> {
        Some(DeviceCall { buffers: DeviceBuffers::take(buffers)?, capture: None, enqueuing: None })
    }

    /// Turns the task of a checked collective into one for the GPU.
    pub fn convert(
        &mut self,
        team: &Team,
        request: RequestId,
        signature: &Signature,
        task: Task,
    ) -> DeviceTask {
        let work = match task {
            Task::Call(call, reducer) => Ok(Work::Call(call, reducer)),
            Task::Permute(schedule, arrays) => Ok(Work::Permute(schedule, arrays)),
            _ => Err("this call takes no buffer on a GPU. Copy it to the host first".into()),
        };
        let place = (request, team.queue.fingerprint_for(signature));
        match work.and_then(|it| self.buffers.collective(&team.gpu, place, signature, it)) {
            Err(problem) => DeviceTask::Refused(problem),
            Ok(Accepted::Capture(capture)) => DeviceTask::Captured(
                capture.map(|it| self.capture = Some(it)).map_err(String::from),
            ),
            Ok(Accepted::Queue(call)) => {
                if self.buffers.has_borrowed() {
                    self.enqueuing = Enqueuing::begin(&team.gpu, request);
                }
                DeviceTask::Queued(Task::Script(Box::new(|operation| {
                    Box::pin(async move { call.run(operation).await.map(|()| None) })
                })))
            }
        }
    }

    /// What moves the data of a send or a receive.
    pub fn transfer(
        &self,
        team: &Team,
        memory: &Rc<Memory>,
        call: &P2pCall,
    ) -> Result<Rc<dyn DeviceTransfer>, String> {
        self.buffers.message(&team.gpu, memory, call.peers())
    }

    /// Launches on the caller's stream what cannot be left to the engine: a call that is being
    /// captured, or one on borrowed buffers.
    pub fn launch(self, comm: &Comm, mut request: Request) -> Request {
        if let Some(Err(error)) = self.capture.map(Capture::launch) {
            request.wait();
            return Request::failed(error);
        }
        // SAFETY: the call has not returned, so its buffers are alive.
        if self.enqueuing.is_some_and(|it| !unsafe { finish_enqueuing(&comm.engine, it) }) {
            // No stream protects the borrowed buffers, so the GPU must be done with them on return.
            request.wait();
            while matches!(request, Request::Draining(..))
                && !comm.ask_gpu(TeamGpu::has_stopped).unwrap_or(true)
            {
                std::thread::sleep(gpu::RETRY_INTERVAL);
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
    /// This method blocks in some cases. In a team's first call on a GPU it waits for the other
    /// ranks. It waits for the team's earlier calls on a GPU that were not enqueued, and while
    /// hundreds of calls through NCCL are unfinished. If ranks share a process, it waits until all
    /// have made the call, so each needs a thread. And it waits for the operation to end if such
    /// ranks use NCCL or staging on the host, if the operation is already under way, or if the
    /// operation is not a collective on a GPU.
    ///
    /// Each call that was still on a stream when the team failed takes NCCL some milliseconds to give
    /// up. A kernel that the call needs and that is not in the cache is compiled on this thread.
    ///
    /// # Errors
    /// A bad argument, or any error of an operation that it waited for.
    pub fn enqueued(mut self) -> Result<(T, Op<()>)> {
        match self.enqueue_with(Enqueuing::begin) {
            // SAFETY: only the caller's stream uses the buffers of an enqueued call.
            true => Ok(unsafe { self.unload() }),
            false => Ok((self.wait()?, Op::done(()))),
        }
    }

    /// As `enqueued`, where that does not make the call slower, and waits for no rank unless the
    /// caller `may_block`. In that case this gives an `Op` that has ended, and the completion.
    /// Otherwise it gives `self` back.
    #[cfg(feature = "candle")]
    pub(crate) fn enqueued_if_prompt(mut self, may_block: bool) -> (Op<T>, Option<Op<()>>) {
        if !self.enqueue_with(|gpu, request| Enqueuing::begin_if_prompt(gpu, request, may_block)) {
            return (self, None);
        }
        // SAFETY: as in `enqueued`.
        let (buffers, completion) = unsafe { self.unload() };
        (Op::done(buffers), Some(completion))
    }

    fn enqueue_with(
        &mut self,
        begin: impl Fn(&TeamGpu, RequestId) -> Option<Enqueuing> + Sync,
    ) -> bool {
        self.request.running().is_some_and(|(engine, request)| {
            let begun = engine.drive(|core| {
                let (begun, can_end_first) = core.state.teams.search(|team| {
                    Some((begin(&team.gpu, request)?, Enqueuing::can_end_first(&team.gpu)))
                })?;
                if can_end_first {
                    core.pass();
                }
                Some(begun)
            });
            // SAFETY: `self` holds the buffers.
            begun.is_some_and(|begun| unsafe { finish_enqueuing(engine, begun) })
        })
    }
}

/// Returns whether the call is on its stream.
///
/// # Safety
/// The call's buffers are alive.
unsafe fn finish_enqueuing(engine: &Engine<RankContext>, enqueuing: Enqueuing) -> bool {
    let begin_again = |request| {
        engine.update(|state| state.teams.search(|it| Enqueuing::begin(&it.gpu, request)))
    };
    // SAFETY: the caller vouches for the buffers.
    unsafe { enqueuing.finish(begin_again) }
}
