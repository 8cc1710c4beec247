//! Streams and events as futures.

use std::time::Duration;

use common::{Ending, block_on};
use futures::FutureExt;
use unisono::{Error, cuda};

use crate::kernels::Kernel;
use crate::{gpu, jobs_with};

const LONG: Duration = Duration::from_millis(300);

fn alone(settings: &str, body: impl FnOnce()) {
    jobs_with([1], [settings])
        .run_and_check(body, |endings| endings.iter().for_each(Ending::assert_success));
}

#[test]
fn a_missing_driver_or_gpu_is_named() {
    alone("CUDA_VISIBLE_DEVICES=-1", || {
        // SAFETY: the driver is what the crate is about to load.
        let has_driver = unsafe { libloading::Library::new("libcuda.so.1") }.is_ok();
        let Err(Error::Unavailable { what, .. }) = cuda::open(0) else { panic!("it opened") };
        assert_eq!(what, if has_driver { "a GPU" } else { "the CUDA driver" });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn streams_and_events_resolve_on_any_executor() {
    alone("", || {
        let stream = gpu().context().new_stream().unwrap();
        let busy = Kernel::load(&stream, "busy");
        assert!(matches!(cuda::open(1000), Err(Error::Unavailable { .. })));

        busy.launch(&stream, LONG);
        let event = stream.record_event(None).unwrap();
        assert!(cuda::reached(&event).now_or_never().is_none());
        futures::executor::block_on(cuda::reached(&event)).unwrap();
        assert!(event.is_complete());

        // On a thread that has never used CUDA, and without waiting for later work.
        busy.launch(&stream, LONG);
        let (earlier, finished) = (stream.record_event(None).unwrap(), cuda::finished(&stream));
        busy.launch(&stream, 5 * LONG);
        let later = stream.record_event(None).unwrap();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(runtime.spawn(finished)).unwrap().unwrap();
        assert!(earlier.is_complete() && !later.is_complete());

        // The thread stays free for a timer, and futures may be dropped or forgotten while parked.
        block_on(async {
            let mut forgotten = Box::pin(cuda::finished(&stream));
            assert!(futures::poll!(&mut forgotten).is_pending());
            std::mem::forget(forgotten);
            tokio::time::timeout(LONG / 30, cuda::finished(&stream)).await.unwrap_err();
            cuda::finished(&stream).await.unwrap();
        });
        assert!(later.is_complete());
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_fails_wakes_its_waiter_with_the_error() {
    alone("", || {
        let stream = gpu();
        let [busy, crash] = ["busy", "crash"].map(|name| Kernel::load(&stream, name));
        busy.launch(&stream, LONG);
        crash.launch(&stream, Duration::ZERO);
        let error = block_on(cuda::finished(&stream)).unwrap_err();
        assert!(error.to_string().contains("CUDA_ERROR"), "{error}");
    });
}
