//! The engine's part in one collective on device memory.
//!
//! The backend runs between two small collectives on the host. The first, an allgather, shows that
//! all ranks are making the same call, and gives the selector the facts in which ranks may differ.
//! The second, a barrier, shows that all ranks have finished. Without it a rank could return wrong
//! data: a peer that aborts frees its buffers and ends NCCL's kernels halfway, and neither gives an
//! error on the GPU that reads from that peer.
//!
//! A call that is enqueued through NCCL does not wait for either collective, so the GPU can run
//! ahead of the engine. The engine then catches up by [confirming](confirm_finished) many calls at
//! once. A [`StreamBackend`](super::stream_backend::StreamBackend) needs neither collective.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{Either, select};

use super::backend::{self, GpuContext};
use super::call::GpuCall;
use super::native::Link;
use super::stream_backend::{Outcome, launch_to_point};
use super::team::TeamGpu;
use super::thread::{AbortGuard, LaunchThread, Polling, name_rank};
use super::timeline::Enqueued;
use crate::coll::Operation;
use crate::config::GpuChoice;
use crate::engine::{Executor, progress_thread, until};
use crate::error::Fallible;
use crate::reduce::Reducer;
use crate::select::{GpuQuery, Implementation};

/// How long a task that awaits a kernel keeps the engine from parking. Waking it takes over 100 µs.
const SPIN: Duration = Duration::from_millis(1);

/// A collective on the team's work queue. Dropping it, whether or not it has run, releases a stream
/// that waits for it. Unless it has succeeded, that also ends the team's use of its GPU.
pub(crate) struct QueuedCall {
    gpu: Rc<TeamGpu>,
    call: Arc<GpuCall>,
    reducer: Option<Reducer>,
    has_succeeded: bool,
}

impl QueuedCall {
    pub(super) fn new(gpu: &Rc<TeamGpu>, call: Arc<GpuCall>, reducer: Option<Reducer>) -> Self {
        gpu.calls.borrow_mut().push_back(call.clone());
        QueuedCall { gpu: gpu.clone(), call, reducer, has_succeeded: false }
    }

    pub async fn run(mut self, host: Operation<'_>) -> Fallible {
        {
            let ran = pin!(run(&self.gpu, &self.call, host.with_reducer(self.reducer.as_ref())));
            select(ran, pin!(self.gpu.watch_peers(self.call.call.collective)))
                .await
                .factor_first()
                .0?;
        }
        self.has_succeeded = true;
        Ok(())
    }
}

impl Drop for QueuedCall {
    fn drop(&mut self) {
        self.gpu.thread.get().filter(|_| !self.has_succeeded).inspect(|thread| thread.stop());
        self.gpu.end_first_call();
    }
}

async fn run(gpu: &TeamGpu, call: &Arc<GpuCall>, host: Operation<'_>) -> Fallible {
    let (group, executor) = (host.group, host.group.executor());
    executor.note_progress();
    let thread = gpu.start_thread(&call.locations)?;
    let topology = gpu.connect(&host, thread).await?;
    gpu.connect_kernels(&host, topology, call).await?;
    let enqueued = wait_until_launchable(executor, thread, call).await?;
    let is_enqueued = enqueued.is_some();
    let expected =
        enqueued.as_ref().map_or_else(|| gpu.select(topology, call, (true, true)), |it| it.chosen);
    let needs_no_help =
        is_enqueued && matches!(expected, Implementation::Nccl | Implementation::Kernels);
    let _low_priority = needs_no_help.then(|| LowPriority::new(executor));
    if expected == Implementation::Kernels {
        group.counters.count_run(call.call.collective, expected);
        let outcome = run_kernels(thread, call, &host, enqueued).await;
        gpu.delay_secondary_error(outcome).await?;
        gpu.path.set(Some(GpuChoice::Native));
        return Ok(());
    }
    if let Some(rest) = gpu.confirmed.get().checked_sub(1) {
        group.counters.count_run(call.call.collective, expected);
        gpu.confirmed.set(rest);
        return Ok(());
    }

    let is_long = call.extents.0.iter().any(|&(_, len)| len > GpuQuery::LONG);
    let own = [is_enqueued, is_long, is_enqueued || !call.is_registrable()];
    let all = host.allgather(own.map(u8::from)).await?;
    let [is_enqueued_anywhere, is_long_anywhere, is_unregistered_anywhere] =
        [0, 1, 2].map(|fact| all.iter().any(|rank| rank[fact] != 0));
    let chosen = gpu.select(topology, call, (is_enqueued_anywhere, is_long_anywhere));
    if call.permute.is_none() {
        group.counters.count_run(call.call.collective, chosen);
    }

    let is_registered = chosen == Implementation::Nccl && !is_unregistered_anywhere;
    let mut guard = AbortGuard::new(thread);
    if !is_enqueued {
        guard.protect(host.memory, is_registered);
    }
    let link = Link { group, thread, routes: &gpu.routes, extents: call.extents };
    let context =
        GpuContext { host, link, call, topology, enqueued, is_enqueued_anywhere, is_registered };
    let outcome = backend::run(&context, chosen).await;
    // A stream that still waits must be released before the error is delayed.
    drop(context);
    gpu.delay_secondary_error(outcome).await?;
    executor.note_progress();
    let has_used_nccl =
        topology.has_nccl && matches!(chosen, Implementation::Nccl | Implementation::Pods(_));
    gpu.path.set(Some(if has_used_nccl { GpuChoice::Nccl } else { GpuChoice::Native }));
    match chosen == Implementation::Nccl && is_enqueued_anywhere {
        true => confirm_finished(gpu, &host).await?,
        false => host.agree().await?,
    }
    guard.disarm();
    Ok(())
}

/// Launches the call on the team's stream unless it is `enqueued`, and waits for its outcome.
async fn run_kernels(
    thread: &LaunchThread,
    call: &Arc<GpuCall>,
    host: &Operation<'_>,
    enqueued: Option<Enqueued>,
) -> Fallible {
    let (mut guard, fingerprint) = (AbortGuard::new(thread), host.fingerprint);
    let (end, polling) = match enqueued {
        Some(enqueued) => (enqueued.end, Polling::Sleep),
        None => {
            guard.protect(host.memory, false);
            let call = call.clone();
            let launched = thread.poll(Polling::Spin, move |shared| {
                let (mut device, kernels) = (shared.lock()?, shared.kernels());
                device.check()?;
                let stream = device.stream();
                // SAFETY: the operation keeps its buffers until this thread has ended.
                let launch = || unsafe {
                    launch_to_point(kernels, &mut device, &stream, (&call, fingerprint))
                };
                kernels.have_all_arrived(&stream, &call)?.then(launch).transpose()
            });
            (launched.await?, Polling::Spin)
        }
    };
    let (executor, start) = (host.group.executor(), Instant::now());
    until(|| {
        let spins = !end.is_reached() && !progress_thread::is_current() && start.elapsed() < SPIN;
        spins.then(|| executor.note_progress()).is_none()
    })
    .await;
    thread.watch_point(&end, polling).await?;
    executor.note_progress();
    match thread.shared.kernels().outcome(end.number) {
        Outcome::Succeeded => guard.disarm(),
        Outcome::Failed(fault) => return Err(name_rank(fault, call.rank)),
        Outcome::Disagreed => std::future::pending().await,
    }
    Ok(())
}

/// The barrier at the end of a call, which also covers the calls behind it that have run through
/// NCCL on all ranks already. Those then end without a collective on the host.
///
/// A fingerprint covers all earlier calls, so it is enough to compare that of the last such call.
/// If it differs, the calls are compared one by one as usual, and that finds the mismatch.
async fn confirm_finished(gpu: &TeamGpu, host: &Operation<'_>) -> Fallible {
    let is_plain = |call: &GpuCall| call.permute.is_none() && !call.has_pairwise_lengths();
    let has_run =
        |call: &&Arc<GpuCall>| is_plain(call) && call.has_run_through(Implementation::Nccl);
    let own = gpu.calls.borrow().iter().skip(1).take_while(has_run).count();
    let count = host.allgather(own).await?.into_iter().fold(own, usize::min);
    if count > 0 {
        let last = gpu.calls.borrow()[count].fingerprint.expect("an enqueued call has one");
        if host.allgather(last).await?.iter().all(|&it| it == last) {
            gpu.confirmed.set(count);
        }
    }
    Ok(())
}

/// Returns the call as its caller has enqueued it, or `None` once the buffers are ready for the
/// engine to launch it. That wait is on the host, because in a stream it would keep NCCL's kernels
/// spinning on the GPUs of all other ranks.
async fn wait_until_launchable(
    executor: &Executor,
    thread: &LaunchThread,
    call: &GpuCall,
) -> Fallible<Option<Enqueued>> {
    if call.is_undecided() {
        let ready = pin!(thread.wait_for_buffers(&call.locations));
        if let Either::Left((ready, _)) = select(ready, until(|| !call.is_undecided())).await {
            ready?;
            if call.take_for_engine() {
                return Ok(None);
            }
        }
    }
    let enqueued = call.wait_for_caller().await?;
    executor.note_progress();
    if enqueued.is_none() {
        thread.wait_for_buffers(&call.locations).await?;
    }
    Ok(enqueued)
}

/// Keeps the progress thread from spinning for a call that the GPU finishes by itself. Spinning
/// would hold the engine's lock against the caller's next call, and slow down NCCL's thread.
struct LowPriority<'a>(&'a Executor);

impl<'a> LowPriority<'a> {
    fn new(executor: &'a Executor) -> Self {
        executor.unhurried.update(|count| count + 1);
        LowPriority(executor)
    }
}

impl Drop for LowPriority<'_> {
    fn drop(&mut self) {
        self.0.unhurried.update(|count| count - 1);
    }
}
