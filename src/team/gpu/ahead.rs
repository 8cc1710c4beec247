//! Launching a collective on its caller's stream, ahead of the engine and of the other ranks.
//!
//! The caller's next kernel may be one that CUDA has yet to load. Loading waits for the GPU and
//! holds up every other thread's calls meanwhile. So all of the GPU's part is on the stream when
//! the call returns, and the engine sees it through with [`Counter`]s alone:
//!
//! - NCCL's part is its kernels.
//! - The native part is a copy into pinned *mirrors* of the buffers, a gate, and a copy back. At
//!   the gate the stream is held while the engine runs the collective on the mirrors.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaStream, DriverError};
use futures::FutureExt;
use futures::future::select;

use super::copies::{copy, upload};
use super::device::{Device, failed};
use super::issuer::{Issuer, Pace, Station, attribute};
use super::layout::Path;
use super::wire::add_pinned;
use super::{Team, Work};
use crate::engine::{progress_thread, until};
use crate::error::Fallible;
use crate::gpu::cuda::{Block, BlockPool, Counter, Side, is_per_thread};
use crate::team::Operation;

/// What a team has launched ahead. Launches run one after another, whatever their streams.
pub(super) struct Track {
    /// The GPU raises this past each point, and the host raises `gate`.
    progress: Counter,
    gate: Counter,
    points: u64,
    stream: Option<Arc<CudaStream>>,
    mirrors: Vec<Block>,
}

impl Track {
    pub fn new(pool: &mut BlockPool) -> Result<Track, DriverError> {
        let (progress, gate) = (Counter::new(pool)?, Counter::new(pool)?);
        Ok(Track { progress, gate, points: 0, stream: None, mirrors: Vec::new() })
    }

    pub fn is_idle(&self) -> bool {
        self.progress.has_reached(self.points)
    }

    pub fn open_gates(&self) {
        self.gate.raise(self.points);
    }

    fn point(&mut self, stream: &CudaStream) -> Fallible<Point> {
        // SAFETY: the device keeps its counters until the last point has been passed.
        unsafe { self.progress.raise_on(stream, self.points + 1) }.map_err(failed)?;
        self.points += 1;
        Ok(Point(self.progress.clone(), self.points))
    }
}

/// A place in a stream.
#[derive(Clone)]
pub(super) struct Point(Counter, u64);

pub(super) struct Launch {
    pub hold: Option<Hold>,
    pub end: Point,
}

/// Dropping it opens the gate.
pub(super) struct Hold {
    /// Just before the gate, where the mirrors have been filled.
    pub arrival: Point,
    pub mirrors: Vec<Block>,
    gate: Counter,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.gate.raise(self.arrival.1);
    }
}

/// Whether a caller may launch ahead.
pub(crate) enum Clearance {
    Given(Launcher),
    /// The team is connecting or splitting, or an earlier call is still to be launched by the engine.
    NotYet,
    Denied,
}

pub(crate) struct Launcher {
    station: Arc<Station>,
    path: Path,
    rank: usize,
}

impl Team {
    pub fn clearance(&self, work: &Work) -> Clearance {
        let works = self.gpu.works.borrow();
        let earlier = works.iter().rev().skip_while(|it| it.request != work.request).nth(1);
        // NCCL's thread would take a per-thread stream for its own.
        if !work.is_reserved() || work.claims.iter().any(|it| is_per_thread(&it.stream)) {
            return Clearance::Denied;
        }
        match (self.gpu.layout.get(), self.gpu.issuer.get()) {
            // Their streams share hardware queues, where one that waits can block the awaited.
            (Some(layout), _) if layout.shares_a_process => Clearance::Denied,
            (Some(layout), _)
                if layout.can_split && self.gpu.divisions_ended.get() < work.divisions =>
            {
                Clearance::NotYet
            }
            (Some(layout), Some(issuer)) if earlier.is_none_or(|it| it.is_launched()) => {
                let (station, path) = (issuer.station.clone(), layout.path(self, work));
                Clearance::Given(Launcher { station, path, rank: self.rank })
            }
            _ => Clearance::NotYet,
        }
    }

    /// A launcher for capturing `work`, if it would go through NCCL.
    pub fn capturer(&self, work: &Work) -> Option<Launcher> {
        let (station, path) = (self.gpu.station()?, self.gpu.layout.get()?.path(self, work));
        matches!(path, Path::Nccl).then_some(Launcher { station, path, rank: self.rank })
    }
}

impl Launcher {
    /// Puts reserved `work` on its stream. If that fails, so does the operation.
    ///
    /// # Safety
    /// Its buffers are alive.
    pub unsafe fn launch(&self, work: &Work) {
        let launch = self.station.device().map_err(Into::into).and_then(|mut device| {
            // SAFETY: the caller vouches for the buffers.
            unsafe { device.launch_ahead(work, self.path) }
        });
        let needs_engine = !matches!(launch, Ok(Launch { hold: None, .. }));
        if work.note_launch(launch.map_err(|fault| attribute(fault, self.rank))) || needs_engine {
            self.station.summon();
        }
    }

    /// Adds `work` to the graph that its stream is being captured into.
    ///
    /// # Safety
    /// Its buffers are [raw](crate::gpu::cuda::RawSlice), and all on that stream.
    pub unsafe fn capture(&self, work: &Work) -> Fallible {
        // SAFETY: whoever made the buffers has vouched for the graph.
        unsafe { self.station.device()?.run(&work.claims[0].stream, work, &work.plan()) }
    }
}

impl Device {
    /// # Safety
    /// The buffers of `work` are alive.
    unsafe fn launch_ahead(&mut self, work: &Work, path: Path) -> Fallible<Launch> {
        let (last, others) = work.claims.split_last().expect("a call has a buffer");
        let (stream, track) = (&last.stream, &mut self.track);
        stream.context().bind_to_thread().map_err(failed)?;
        for other in others.iter().filter(|other| other.stream != *stream) {
            stream.join(&other.stream).map_err(failed)?;
        }
        if track.stream.replace(stream.clone()).is_some_and(|before| before != *stream) {
            // SAFETY: the device keeps its counters until the last point has been passed.
            unsafe { track.progress.wait_on(stream, track.points) }.map_err(failed)?;
        }
        // SAFETY: `follow` keeps the buffers until the stream has run this, or a part of it, and
        // ranks that share a process get no clearance.
        unsafe {
            let held = match path {
                Path::Pods | Path::Native | Path::Named(_) if !work.is_local() => {
                    self.hold(stream, work).map(Some)
                }
                _ => self.run(stream, work, &work.plan()).map(|()| None),
            };
            let end = self.track.point(stream);
            work.claims.iter().try_for_each(|claim| claim.follow(stream)).map_err(failed)?;
            // Only now, as dropping a hold opens the gates of earlier launches too.
            let (end, gate) = (end?, self.track.gate.clone());
            Ok(Launch {
                hold: held?.map(|(arrival, mirrors)| Hold { arrival, mirrors, gate }),
                end,
            })
        }
    }

    /// # Safety
    /// The buffers of `work` are kept until `stream` has run this.
    unsafe fn hold(&mut self, stream: &CudaStream, work: &Work) -> Fallible<(Point, Vec<Block>)> {
        // SAFETY: the caller vouches for the buffers, and the device keeps its counters.
        unsafe {
            let (mirrors, arrival) = (self.fill_mirrors(stream, work)?, self.track.point(stream)?);
            self.track.gate.wait_on(stream, arrival.1).map_err(failed)?;
            self.copy_back(stream, work, &mirrors)?;
            Ok((arrival, mirrors))
        }
    }

    /// # Safety
    /// The buffers of `work` are kept until `stream` has run this.
    pub unsafe fn fill_mirrors(
        &mut self,
        stream: &CudaStream,
        work: &Work,
    ) -> Fallible<Vec<Block>> {
        for (index, claim) in work.claims.iter().enumerate() {
            if self.track.mirrors.get(index).is_none_or(|mirror| mirror.len < claim.len) {
                let mirror = self.allocate(Side::Host, claim.len)?;
                // One that is too short stays in the list, as an earlier launch may be using it.
                self.track.mirrors.insert(index, mirror);
            }
            // SAFETY: the caller vouches for the buffer, and the track keeps the mirror.
            unsafe { copy(stream, claim.address, self.track.mirrors[index].address, claim.len) }?;
        }
        Ok(self.track.mirrors[..work.claims.len()].to_vec())
    }

    /// # Safety
    /// As for `fill_mirrors`, which gave `mirrors`.
    pub unsafe fn copy_back(
        &self,
        stream: &CudaStream,
        work: &Work,
        mirrors: &[Block],
    ) -> Fallible {
        let output = work.call.output.whole;
        let from = mirrors[output.region.0].address + output.offset as u64;
        // SAFETY: `address` checks the span, and the mirror is as long as its region.
        unsafe { upload(stream, from, self.address(work.extents(), output), output.len) }
    }

    /// Blocks until no stream can use the counters or the mirrors any more. The gates must be open.
    pub fn outwait_callers_streams(&self) {
        while !self.track.is_idle() && self.check_context().is_ok() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Issuer {
    /// The engine looks for itself. The thread only wakes it, or reports that the GPU has failed.
    pub async fn pass(&self, point: &Point) -> Fallible {
        let is_passed = |Point(counter, value): &Point| counter.has_reached(*value);
        if is_passed(point) {
            return self.station.check_running();
        }
        let (watched, mut checked_at) = (point.clone(), Instant::now());
        let reported = self.watch(Pace::Calm, move |station| {
            if checked_at.elapsed() > progress_thread::WATCH {
                station.communicator.check()?;
                // A caller that has the device may be waiting for this very point.
                if let Some(device) = station.device_if_free() {
                    device.check().and_then(|()| device.check_context())?;
                }
                checked_at = Instant::now();
            }
            Ok(is_passed(&watched).then_some(()))
        });
        let seen = until(|| is_passed(point)).map(Ok);
        select(seen, pin!(reported)).await.factor_first().0?;
        self.station.check_running()
    }
}

impl Operation<'_> {
    /// Runs the collective on the host, with `mirrors` for its buffers.
    pub(super) async fn run_on_mirrors(&self, work: &Work, mirrors: &[Block]) -> Fallible {
        if work.is_empty {
            return Ok(());
        }
        let memory = self.team.executor().requests.new_memory();
        for (mirror, claim) in mirrors.iter().zip(work.claims.iter()) {
            add_pinned(&memory, mirror, claim.len);
        }
        let operation = self.with_memory(&memory);
        match &work.permuting {
            Some(permuting) => operation.permute(&permuting.schedule, permuting.arrays).await,
            None => operation.run(&work.call).await,
        }
    }
}
