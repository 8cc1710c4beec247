//! PyTorch's streams as the library's, and the errors of calls that only a stream waits for.

use std::ffi::{c_int, c_void};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use unisono::cuda::cudarc::driver::CudaStream;

use crate::failure::{Health, exception};
use crate::pending::Pending;

/// How often the watcher looks for a failure.
const WATCH_INTERVAL: Duration = Duration::from_millis(10);

/// The library's handle on a stream of PyTorch's, which never destroys its streams.
pub fn stream(device: usize, handle: usize) -> PyResult<Arc<CudaStream>> {
    type Streams = FxHashMap<(usize, usize), Arc<CudaStream>>;
    static STREAMS: LazyLock<Mutex<Streams>> = LazyLock::new(Mutex::default);
    let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(stream) = streams.get(&(device, handle)) {
        return Ok(stream.clone());
    }
    let sibling = streams.iter().find(|(key, _)| key.0 == device).map(|it| it.1.context().clone());
    let context = match sibling.map_or_else(|| unisono::cuda::open(device), Ok) {
        Ok(context) => context,
        Err(error) => {
            drop(streams);
            return Err(exception(error));
        }
    };
    // SAFETY: PyTorch works in the device's primary context, and the handle is one of its streams.
    let stream = unsafe { context.wrap_borrowed_stream(handle as _) };
    Ok(streams.entry((device, handle)).or_insert(stream).clone())
}

/// A thread that raises a team's failure in Python's main thread, if nothing else has.
///
/// The host does not wait for a collective on a GPU. When one fails its stream goes on, with
/// unspecified values, and the program may make no further call that could report this. NCCL's
/// watchdog ends the process then. An exception stops the program too, and lets it clean up.
pub struct Watcher {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Watcher {
    pub fn start(pending: Arc<Pending>, health: Arc<Health>) -> PyResult<Watcher> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            while stopped.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // A thread that waits for the failed call gets one interval in which to raise it.
                if health.has_unreported_failure() && raise_in_main_thread(&health) {
                    return;
                }
                pending.collect();
            }
        };
        Ok(Watcher {
            stop,
            thread: thread::Builder::new().name("unisono-cuda".into()).spawn(watch)?,
        })
    }

    pub fn stop(self) {
        drop(self.stop);
        let _ = self.thread.join();
    }
}

/// Returns false if Python's queue of such calls is full.
fn raise_in_main_thread(health: &Arc<Health>) -> bool {
    extern "C" fn raise(health: *mut c_void) -> c_int {
        // SAFETY: this is the reference that was leaked below, and Python makes the call once.
        let health = unsafe { Arc::from_raw(health.cast::<Health>()) };
        let raise = |py: Python| health.check_unreported().map_err(|it| it.restore(py)).is_err();
        if Python::try_attach(raise) == Some(true) { -1 } else { 0 }
    }
    let health = Arc::into_raw(health.clone());
    // SAFETY: any thread may make this call, without the GIL. The watcher has stopped before the
    // interpreter does.
    unsafe { pyo3::ffi::Py_AddPendingCall(Some(raise), health.cast_mut().cast()) == 0 }
}
