//! What a team has on its GPU. It lives on the issuer's thread.

use std::sync::Arc;

use cudarc::driver::{CudaContext, result};
use futures::channel::oneshot;
use rustc_hash::FxHashMap;

use super::Whereabouts;
use crate::buffer::Span;
use crate::config::Config;
use crate::cuda::{
    Claim, DeviceMemory, FoldKernel, OffHelper, SharedEvent, SideStream, failure, reach,
};
use crate::element::Kind;
use crate::error::{Fallible, Result};
use crate::nccl::{self, Communicator, Nccl, Plan, Refusal, SCRATCH, SCRATCH_LEN, Step, UniqueId};
use crate::reduce::Reduce;
use crate::sys::digest;

pub(super) struct Device {
    pub nccl: &'static Nccl,
    config: Config,
    communicator: Option<Communicator>,
    kernels: FxHashMap<(Kind, Reduce), FoldKernel>,
    scratch: Option<DeviceMemory>,
    /// Follows the latest plan on the stream.
    end: SharedEvent,
    stream: SideStream,
}

impl Device {
    /// Makes `context` this thread's, which is how NCCL learns of the GPU.
    pub fn open(context: &Arc<CudaContext>, config: Config) -> Result<Device> {
        let failed = failure("making a CUDA stream");
        Ok(Device {
            nccl: nccl::load(config.nccl_library.as_deref())?,
            config,
            communicator: None,
            kernels: FxHashMap::default(),
            scratch: None,
            end: Arc::new(OffHelper::new(context.new_event(None).map_err(failed)?)),
            stream: SideStream::new(context).map_err(failed)?,
        })
    }

    pub fn whereabouts(&self) -> Fallible<Whereabouts> {
        let gpu = self.stream.context().uuid().map_err(failure("identifying the GPU"))?;
        let host = digest::chain(1, std::env::var_os("NCCL_HOSTID"));
        Ok(Whereabouts { gpu: bytemuck::cast(gpu.bytes), host })
    }

    pub async fn connect(&mut self, id: UniqueId, rank: usize, size: usize) -> Result<(), Refusal> {
        self.communicator = Some(Communicator::connect(self.nccl, id, rank, size).await?);
        Ok(())
    }

    /// Tells `launched` when all of `plan` is on the stream, and returns when it has run.
    ///
    /// The ranks have agreed on the plan, and the claimed buffers are ready, and kept until it has
    /// run or this device has been dropped.
    pub async fn run(
        &mut self,
        plan: &Plan,
        claims: &[Claim],
        launched: oneshot::Sender<SharedEvent>,
    ) -> Fallible {
        self.prepare(plan)?;
        let failed = failure("a collective on the GPU");
        let communicator = self.communicator.as_ref().expect("a team connects first");
        let stream = &*self.stream;
        let address = |span: Span| {
            let (base, len) = match (span.region, &self.scratch) {
                (SCRATCH, Some(scratch)) => (scratch.address(), SCRATCH_LEN),
                (region, _) => (claims[region.0].address, claims[region.0].len),
            };
            assert!(span.offset + span.len <= len, "a span reaches past its region");
            base + span.offset as u64
        };
        for step in &plan.steps {
            // SAFETY: `address` checks each span against memory that is kept for long enough, and a
            // plan cuts what it folds only between elements.
            unsafe {
                match *step {
                    Step::Nccl(ref traffic) => {
                        communicator.enqueue(traffic, address, stream).await?
                    }
                    Step::Copy { from, into } => {
                        let (len, from, into) = (into.len, address(from), address(into));
                        result::memcpy_dtod_async(into, from, len, stream.cu_stream())
                            .map_err(failed)?
                    }
                    Step::Fold { inputs, stride, into } => {
                        let kernel = &self.kernels[&plan.kernel.expect("a plan names its kernel")];
                        let first =
                            address(Span { region: SCRATCH, offset: 0, len: inputs * stride });
                        kernel
                            .launch(stream, (first, stride, inputs), address(into), into.len)
                            .map_err(failed)?
                    }
                }
            }
        }
        self.end.record(stream).map_err(failed)?;
        let _ = launched.send(self.end.clone());
        tokio::select! {
            biased;
            ended = reach(&self.end) => Ok(ended.map_err(failed)?),
            refusal = communicator.failure() => Err(refusal.into()),
        }
    }

    /// Loading and allocating can wait for the whole GPU, so they come before any of NCCL's kernels.
    fn prepare(&mut self, plan: &Plan) -> Result<()> {
        if let Some(operator) = plan.kernel.filter(|it| !self.kernels.contains_key(it)) {
            let library = self.config.nvrtc_library.as_deref();
            self.kernels
                .insert(operator, FoldKernel::compile(self.stream.context(), operator, library)?);
        }
        if plan.needs_scratch && self.scratch.is_none() {
            self.scratch =
                Some(DeviceMemory::new(SCRATCH_LEN).map_err(failure("allocating on the GPU"))?);
        }
        Ok(())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // After a call's second meeting no peer needs this rank, so a clean end can abort too.
        self.communicator = None;
        // SAFETY: the stream is alive. An error means that the context has stopped all of its work.
        let _ = unsafe { result::stream::synchronize(self.stream.cu_stream()) };
    }
}
