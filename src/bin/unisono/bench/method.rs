//! How a call is timed.
//!
//! A *step* reads each cache line of the last result and writes each line of the next input, as a
//! real program would, so that no call is timed on warm caches. The figure is the time of step and
//! call together, minus the time of the step alone. Each batch counts with its slowest rank, and the
//! result is the median of seven batches.

use std::time::Instant;

use anyhow::Result;
use unisono::{Buffer, Comm, Reduce, SharedBuf};

use super::case::{Call, Case, Number};

const BATCHES: usize = 7;
const CACHE_LINE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Step,
    Call,
    Both,
}

pub struct Bench {
    pub comm: Comm,
    /// Whether to block on each operation instead of awaiting it.
    pub blocks: bool,
    pub is_skewed: bool,
    pub in_flight: usize,
    pub seconds_per_batch: f64,
}

/// A buffer that the benchmark can fill, read and work on between calls.
pub trait Workload: Buffer<Item: Number> {
    fn store(&mut self, value: impl Fn(usize) -> f32) -> Result<()>;
    fn load(&mut self) -> Result<Vec<Self::Item>>;
    fn read_each_line(&mut self) -> Result<()>;
    fn write_each_line(&mut self, value: Self::Item) -> Result<()>;
}

trait OnHost {}
impl<T> OnHost for Vec<T> {}
impl<T> OnHost for &mut [T] {}
impl<T: Number> OnHost for SharedBuf<T> {}

impl<B: OnHost + Buffer<Item = T> + AsMut<[T]>, T: Number> Workload for B {
    fn store(&mut self, value: impl Fn(usize) -> f32) -> Result<()> {
        self.as_mut().iter_mut().enumerate().for_each(|(index, it)| *it = T::new(value(index)));
        Ok(())
    }

    fn load(&mut self) -> Result<Vec<T>> {
        Ok(self.as_mut().to_vec())
    }

    #[inline]
    fn read_each_line(&mut self) -> Result<()> {
        for element in self.as_mut().iter().step_by(CACHE_LINE / size_of::<T>()) {
            // SAFETY: the pointer comes from a reference.
            unsafe { std::ptr::read_volatile(element) };
        }
        Ok(())
    }

    #[inline]
    fn write_each_line(&mut self, value: T) -> Result<()> {
        for element in self.as_mut().iter_mut().step_by(CACHE_LINE / size_of::<T>()) {
            // SAFETY: the pointer comes from a reference.
            unsafe { std::ptr::write_volatile(element, value) };
        }
        Ok(())
    }
}

/// A call's buffers, and those of the other calls that are in flight with it.
type Buffers<B> = ((B, B), Vec<B>);

impl Bench {
    pub fn new(comm: Comm) -> Bench {
        Bench { comm, blocks: false, is_skewed: false, in_flight: 1, seconds_per_batch: 0.02 }
    }

    /// Checks one call's result, then returns the seconds that a call takes.
    pub async fn measure<B: Workload>(
        &mut self,
        case: &Case,
        mut pairs: Vec<(B, B)>,
    ) -> Result<f64> {
        let (calls, (mut send, mut recv)) = (pairs.len(), pairs.remove(0));
        let others = pairs.into_iter().map(|pair| pair.1).collect();
        let (rank, root) = (self.comm.rank(), self.comm.size() - 1);
        if case.operation.works_in_place() { &mut recv } else { &mut send }
            .store(|index| Case::input(rank, index))?;
        let mut buffers =
            self.repeat(case, ((send, recv), others), root..root + 1, Work::Call).await?;
        case.check(&buffers.0.1.load()?, root)?;

        (buffers, _) = self.batch(case, buffers, 8, Work::Both).await?;
        let (mut buffers, estimate) = self.batch(case, buffers, 3, Work::Both).await?;
        let iterations = (self.seconds_per_batch / estimate) as usize + 1;
        let mut times = [0.0; BATCHES];
        for time in &mut times {
            let (with_call, without);
            (buffers, with_call) = self.batch(case, buffers, iterations, Work::Both).await?;
            (buffers, without) = self.batch(case, buffers, iterations, Work::Step).await?;
            *time = with_call - without;
        }
        times.sort_by(f64::total_cmp);
        Ok(times[BATCHES / 2] / calls as f64)
    }

    /// Runs a batch, and returns the slowest rank's seconds per iteration. The root rotates.
    async fn batch<B: Workload>(
        &mut self,
        case: &Case,
        buffers: Buffers<B>,
        iterations: usize,
        work: Work,
    ) -> Result<(Buffers<B>, f64)> {
        self.comm.barrier().await?;
        let (start, roots) = (Instant::now(), (0..self.comm.size()).cycle().take(iterations));
        let buffers = self.repeat(case, buffers, roots, work).await?;
        let mut seconds = [start.elapsed().as_secs_f64() / iterations as f64];
        self.comm.allreduce(&mut seconds, Reduce::Max).await?;
        Ok((buffers, seconds[0]))
    }

    async fn repeat<B: Workload>(
        &mut self,
        case: &Case,
        ((mut send, mut recv), mut others): Buffers<B>,
        roots: impl Iterator<Item = usize>,
        work: Work,
    ) -> Result<Buffers<B>> {
        let (comm, call) = (&mut self.comm, case.call::<B>());
        let value = B::Item::new(1.0 + comm.rank() as f32);
        // This is a macro because the future of an async function would add to the time.
        macro_rules! finish {
            ($op:expr) => {
                if self.blocks { $op.wait() } else { $op.await }?
            };
        }
        let mut pending = Vec::with_capacity(others.len());
        for root in roots {
            if work != Work::Call {
                recv.read_each_line()?;
                if case.operation.works_in_place() { &mut recv } else { &mut send }
                    .write_each_line(value)?;
                for other in &mut others {
                    other.read_each_line()?;
                    other.write_each_line(value)?;
                }
            }
            match call {
                _ if work == Work::Step => {}
                Call::InPlace(call) if others.is_empty() => recv = finish!(call(comm, recv, root)),
                Call::InPlace(call) => {
                    pending.extend(others.drain(..).map(|other| call(comm, other, root)));
                    recv = finish!(call(comm, recv, root));
                    for other in pending.drain(..) {
                        others.push(finish!(other));
                    }
                }
                Call::Pair(call) => (send, recv) = finish!(call(comm, (send, recv), case, root)),
                Call::Signal(call) => finish!(call(comm, root)),
                Call::Team(call) => drop(finish!(call(comm))),
            }
        }
        Ok(((send, recv), others))
    }
}
