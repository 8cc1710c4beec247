//! How a call is timed.
//!
//! A *step* reads each cache line of the last result and writes each line of the next input, as a
//! real program would, so that no call is timed on warm caches. The figure is the time of step and
//! call together, minus the time of the step alone. Each batch counts with its slowest rank, and the
//! result is the median of seven batches, or of three for a slow call.

use std::iter::{Cycle, Take};
use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use futures::future::BoxFuture;
use unisono::{Buffer, Comm, Reduce, SharedBuf};

use super::case::{Call, Case};
use super::element::{Type, Word};

const BATCHES: usize = 7;
/// A call that takes more seconds than this needs little warming up, and varies little.
const SLOW: f64 = 0.03;
const SLOW_BATCHES: usize = 3;
/// Ranks may leave a barrier as far apart as the barrier takes. So that this adds little to a batch's
/// time on a network with delay, a batch lasts at least as long as so many barriers.
const BARRIERS_A_BATCH: f64 = 8.0;
const CACHE_LINE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Step,
    Call,
    Both,
}

pub struct Bench {
    pub comm: Comm,
    pub element: Type,
    /// Whether to block on each operation instead of awaiting it.
    pub blocks: bool,
    pub is_skewed: bool,
    pub in_flight: usize,
    pub seconds_per_batch: f64,
}

/// A buffer that the benchmark can fill, read and work on between calls.
pub trait Workload: Buffer<Item: Word> {
    fn store(&mut self, value: impl Fn(usize) -> Self::Item) -> Result<()>;
    fn load(&mut self) -> Result<Vec<Self::Item>>;
    fn read_each_line(&mut self);
    fn write_each_line(&mut self, value: Self::Item);
}

trait OnHost {}
impl<T> OnHost for Vec<T> {}
impl<T> OnHost for &mut [T] {}
impl<T> OnHost for SharedBuf<T> {}

impl<B: OnHost + Buffer<Item = T> + AsMut<[T]>, T: Word> Workload for B {
    fn store(&mut self, value: impl Fn(usize) -> T) -> Result<()> {
        self.as_mut().iter_mut().enumerate().for_each(|(index, it)| *it = value(index));
        Ok(())
    }

    fn load(&mut self) -> Result<Vec<T>> {
        Ok(self.as_mut().to_vec())
    }

    #[inline]
    fn read_each_line(&mut self) {
        for element in self.as_mut().iter().step_by(CACHE_LINE / size_of::<T>()) {
            // SAFETY: the pointer comes from a reference.
            unsafe { std::ptr::read_volatile(element) };
        }
    }

    #[inline]
    fn write_each_line(&mut self, value: T) {
        for element in self.as_mut().iter_mut().step_by(CACHE_LINE / size_of::<T>()) {
            // SAFETY: the pointer comes from a reference.
            unsafe { std::ptr::write_volatile(element, value) };
        }
    }
}

/// The root of each iteration.
type Roots = Take<Cycle<Range<usize>>>;

/// A case with its buffers. The trait hides their type, so that only the timed loop is generic.
pub trait Trial: Send {
    /// Stores the input of the call that is checked.
    fn store_input(&mut self, rank: usize) -> Result<()>;
    fn load_result(&mut self) -> Result<Vec<f32>>;
    /// Does `work` once for each root.
    fn repeat<'a>(
        &'a mut self,
        bench: &'a mut Bench,
        roots: Roots,
        work: Work,
    ) -> BoxFuture<'a, Result<()>>;
}

pub struct TypedTrial<'a, B> {
    case: &'a Case,
    call: Call<B>,
    /// The send and receive buffers, which are absent only while `repeat` has them.
    pair: Option<(B, B)>,
    /// The buffers of the other calls that are in flight.
    others: Vec<B>,
}

impl<'a, B: Workload + 'a> TypedTrial<'a, B> {
    /// There is one pair of buffers for each call in flight.
    pub fn boxed(case: &'a Case, pairs: Vec<(B, B)>) -> Box<dyn Trial + 'a> {
        let (call, mut pairs) = (B::Item::call(case), pairs.into_iter());
        let (pair, others) = (pairs.next(), pairs.map(|pair| pair.1).collect());
        Box::new(TypedTrial { case, call, pair, others })
    }
}

impl<B: Workload> Trial for TypedTrial<'_, B> {
    fn store_input(&mut self, rank: usize) -> Result<()> {
        let (case, (send, recv)) = (self.case, self.pair.as_mut().expect("no call has failed"));
        if case.operation.works_in_place() { recv } else { send }
            .store(|index| case.element.encode(Case::input(rank, index)))
    }

    fn load_result(&mut self) -> Result<Vec<f32>> {
        let words = self.pair.as_mut().expect("no call has failed").1.load()?;
        Ok(words.into_iter().map(|word| self.case.element.decode(word)).collect())
    }

    fn repeat<'a>(
        &'a mut self,
        Bench { comm, blocks, .. }: &'a mut Bench,
        roots: Roots,
        work: Work,
    ) -> BoxFuture<'a, Result<()>> {
        // This is a macro because the future of an async function would add to the time.
        macro_rules! finish {
            ($op:expr) => {
                if *blocks { $op.wait() } else { $op.await }?
            };
        }
        let TypedTrial { case, call, pair, others } = self;
        Box::pin(async move {
            let (mut send, mut recv) = pair.take().expect("no call has failed");
            let value = case.element.encode(1.0 + comm.rank() as f32);
            let mut pending = Vec::with_capacity(others.len());
            for root in roots {
                if work != Work::Call {
                    recv.read_each_line();
                    if case.operation.works_in_place() { &mut recv } else { &mut send }
                        .write_each_line(value);
                    for other in &mut *others {
                        other.read_each_line();
                        other.write_each_line(value);
                    }
                }
                match *call {
                    _ if work == Work::Step => {}
                    Call::InPlace(call) if others.is_empty() => {
                        recv = finish!(call(comm, recv, case, root))
                    }
                    Call::InPlace(call) => {
                        pending.extend(others.drain(..).map(|it| call(comm, it, case, root)));
                        recv = finish!(call(comm, recv, case, root));
                        for other in pending.drain(..) {
                            others.push(finish!(other));
                        }
                    }
                    Call::Pair(call) => {
                        (send, recv) = finish!(call(comm, (send, recv), case, root))
                    }
                    Call::Messages(send_call, recv_call) => {
                        for &is_send in case.turns() {
                            match is_send {
                                true => send = finish!(send_call(comm, send, case, root)),
                                false => recv = finish!(recv_call(comm, recv, case, root)),
                            }
                        }
                    }
                    Call::Signal(call) => finish!(call(comm, root)),
                    Call::Team(call) => drop(finish!(call(comm))),
                }
            }
            *pair = Some((send, recv));
            Ok(())
        })
    }
}

impl Bench {
    pub fn new(comm: Comm) -> Bench {
        let (element, seconds_per_batch) = (Type::default(), 0.02);
        Bench { comm, element, blocks: false, is_skewed: false, in_flight: 1, seconds_per_batch }
    }

    /// Checks one call's result, then returns the seconds that an iteration's calls take.
    pub async fn measure(&mut self, case: &Case, trial: &mut dyn Trial) -> Result<f64> {
        let root = self.comm.size() - 1;
        trial.store_input(self.comm.rank())?;
        trial.repeat(self, (root..root + 1).cycle().take(1), Work::Call).await?;
        case.check(&trial.load_result()?, root)?;

        let mut estimate = self.batch(trial, 1, Work::Both).await?;
        let mut times = vec![0.0; if estimate > SLOW { SLOW_BATCHES } else { BATCHES }];
        if times.len() == BATCHES {
            self.batch(trial, 7, Work::Both).await?;
            estimate = self.batch(trial, 3, Work::Both).await?;
        }
        let seconds = self.seconds_per_batch.max(BARRIERS_A_BATCH * self.time_barrier().await?);
        let iterations = (seconds / estimate) as usize + 1;
        for time in &mut times {
            let with_call = self.batch(trial, iterations, Work::Both).await?;
            *time = with_call - self.batch(trial, iterations, Work::Step).await?;
        }
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }

    /// The seconds that a barrier takes on the fastest rank.
    async fn time_barrier(&mut self) -> Result<f64> {
        let start = Instant::now();
        self.comm.barrier().await?;
        self.comm.barrier().await?;
        let mut seconds = [start.elapsed().as_secs_f64() / 2.0];
        self.comm.allreduce(&mut seconds, Reduce::Min).await?;
        Ok(seconds[0])
    }

    /// Runs a batch, and returns the slowest rank's seconds per iteration. The root rotates.
    async fn batch(&mut self, trial: &mut dyn Trial, iterations: usize, work: Work) -> Result<f64> {
        self.comm.barrier().await?;
        let (start, roots) = (Instant::now(), (0..self.comm.size()).cycle().take(iterations));
        trial.repeat(self, roots, work).await?;
        let mut seconds = [start.elapsed().as_secs_f64() / iterations as f64];
        self.comm.allreduce(&mut seconds, Reduce::Max).await?;
        Ok(seconds[0])
    }
}
