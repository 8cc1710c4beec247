//! What one rank holds on its GPU for the kernels, and what the ranks in one context hold together.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUdeviceptr};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::board::Board;
use crate::config::Config;
use crate::error::Result;
use crate::gpu::cuda::{CollectiveKernels, CollectiveVariant, DeviceMapping, Kernels};
use crate::gpu::cuda::{failure, make_current};

/// The GPU has room for all blocks of so many teams. With more, it might start some ranks of each
/// team, and have no room left for the rest of any.
const MOST_SPINNING_TEAMS: usize = 2;

static CONTEXTS: Mutex<Vec<Weak<SharedContext>>> = Mutex::new(Vec::new());

/// The state that all ranks in a context share, whichever team they are in.
struct SharedContext {
    context: Arc<CudaContext>,
    /// Each is compiled and loaded once for all ranks.
    kernels: Mutex<Kernels>,
    /// For each rank of each team, the streams of its latest call.
    streams: Mutex<FxHashMap<usize, [u64; 2]>>,
    distinct_streams: AtomicUsize,
    /// Rank 0's board of each team that spins, and the number of its latest such call.
    spinning: Mutex<Vec<(Weak<Board>, u64)>>,
}

/// This must not be dropped while a kernel of the rank may run, and dropping it can wait for the GPU.
pub(super) struct Resources {
    /// By rank.
    pub workspaces: Vec<DeviceMapping>,
    /// Where the GPU finds the board.
    pub board_address: CUdeviceptr,
    board: Arc<Board>,
    shared: Arc<SharedContext>,
    /// Copies of what is in `shared`, which save taking its locks.
    kernels: FxHashMap<CollectiveVariant, CollectiveKernels>,
    streams: [u64; 2],
}

impl Resources {
    /// `context` must be current.
    pub fn new(
        (context, config): (&Arc<CudaContext>, &Config),
        board: Arc<Board>,
        workspaces: Vec<DeviceMapping>,
    ) -> Result<Resources> {
        let (shared, failed) =
            (SharedContext::of(context, config), failure("pinning shared memory"));
        let page = board.address().cast();
        // SAFETY: the board stays mapped until it has been unregistered.
        unsafe { sys::cuMemHostRegister_v2(page, Board::LEN, sys::CU_MEMHOSTREGISTER_DEVICEMAP) }
            .result()
            .map_err(failed)?;
        let (kernels, streams, board_address) = Default::default();
        let mut new = Resources { workspaces, board_address, board, shared, kernels, streams };
        // SAFETY: the call writes one address.
        let found = unsafe { sys::cuMemHostGetDevicePointer_v2(&mut new.board_address, page, 0) };
        found.result().map(|()| new).map_err(failed)
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.shared.context
    }

    /// Compiles and loads the kernels, unless some rank in the context has done so.
    pub fn kernels(&mut self, variant: CollectiveVariant) -> Result<CollectiveKernels> {
        if let Some(&known) = self.kernels.get(&variant) {
            return Ok(known);
        }
        let loaded = self.shared.kernels.lock().load_collective(variant)?;
        Ok(*self.kernels.entry(variant).or_insert(loaded))
    }

    /// Notes the stream that this rank launches on, and that of its buffers.
    pub fn use_streams(&mut self, streams: [u64; 2]) {
        if std::mem::replace(&mut self.streams, streams) != streams {
            self.shared.set_streams(self.id(), Some(streams));
        }
    }

    /// How many streams the ranks of all teams in this context may keep busy at once.
    pub fn streams_in_context(&self) -> usize {
        self.shared.distinct_streams.load(Relaxed)
    }

    /// Reserves room on the GPU for the spinning blocks of the current call, if there is any.
    pub fn reserve_room(&self) -> bool {
        let (mut teams, own) = (self.shared.spinning.lock(), Arc::downgrade(&self.board));
        teams.retain(|(board, number)| {
            !board.ptr_eq(&own) && board.upgrade().is_some_and(|it| it.may_be_starting(*number))
        });
        let has_room = teams.len() < MOST_SPINNING_TEAMS;
        teams.extend(has_room.then(|| (own, self.board.call_number())));
        has_room
    }

    fn id(&self) -> usize {
        self.board.address().addr()
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.shared.set_streams(self.id(), None);
        // An error means that the context has stopped all of its work.
        let _ = make_current(self.context());
        // SAFETY: this value registered the page, and the GPU has finished with it.
        unsafe { sys::cuMemHostUnregister(self.board.address().cast()) };
    }
}

impl SharedContext {
    fn of(context: &Arc<CudaContext>, config: &Config) -> Arc<SharedContext> {
        let mut all = CONTEXTS.lock();
        all.retain(|it| it.strong_count() > 0);
        let known = all.iter().filter_map(Weak::upgrade).find(|it| it.context == *context);
        known.unwrap_or_else(|| {
            let kernels = Kernels::new(context, config.nvrtc_library.clone()).into();
            let (context, (streams, distinct_streams, spinning)) =
                (context.clone(), Default::default());
            let new =
                Arc::new(SharedContext { context, kernels, streams, distinct_streams, spinning });
            all.push(Arc::downgrade(&new));
            new
        })
    }

    fn set_streams(&self, id: usize, streams: Option<[u64; 2]>) {
        let mut all = self.streams.lock();
        all.remove(&id);
        all.extend(streams.map(|streams| (id, streams)));
        self.distinct_streams.store(FxHashSet::from_iter(all.values().flatten()).len(), Relaxed);
    }
}
