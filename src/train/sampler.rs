//! [`Sampler`]: which samples each rank takes in each step.

use std::fmt;

use super::checks::{check_agreement, invalid};
use crate::fault::Series;
use crate::{Comm, Error, Result};

/// The rounds of the Feistel network that shuffles.
const ROUNDS: u64 = 6;
/// A share lists its samples, and a batch beyond this is a mistake that would exhaust memory.
const LARGEST_BATCH: usize = 1 << 32;

/// Divides the samples `0..len` into batches, shuffled anew for each epoch, and each batch among
/// the ranks.
///
/// A step's batch depends on the seed and the step, and not on the number of ranks. So a job can
/// resume at any step with any number of them, and N ranks learn what one would. That order is the
/// same in every release. Each sample comes once in each epoch: a batch at the end of one goes on
/// into the next, and nothing is repeated or dropped to make shares even. It stores no list.
///
/// A sampler follows its team: after [`shrink`](Comm::shrink), [`grow`](Comm::grow) or
/// [`recover`](Comm::recover), it divides each batch among the ranks of the new team.
#[derive(Clone, Copy)]
pub struct Sampler {
    len: usize,
    batch: usize,
    seed: u64,
    /// This rank's number when the sampler was made, for errors.
    first_rank: usize,
    series: &'static Series,
}

/// One rank's part of a batch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Share {
    /// The numbers of this rank's samples. The list is empty on some ranks if the batch has fewer
    /// samples than there are ranks. candle cannot compute with empty tensors on a GPU, so there such
    /// a rank leaves out its forward pass, and only calls `average` and `step`.
    pub samples: Vec<usize>,
    /// What to multiply the mean loss of these samples by, so that the mean over the ranks is the
    /// mean over the batch. It is 1 if the number of ranks divides the batch.
    pub weight: f64,
}

impl Sampler {
    /// For a data set of `len` samples, and batches of `batch` over all ranks. Collective.
    ///
    /// # Errors
    /// [`Error::Mismatch`] if the ranks' arguments differ, and
    /// [`Error::InvalidArgument`] if `len` or `batch` is zero, or
    /// `batch` is above 2^32. Both leave `comm` usable.
    ///
    /// # Cancel safety
    /// Dropping it detaches the call in which the ranks compare their arguments.
    pub async fn new(comm: &mut Comm, len: usize, batch: usize, seed: u64) -> Result<Sampler> {
        let call = "Sampler::new";
        let terms = format!("{len} samples, batches of {batch} and seed {seed}");
        check_agreement(comm, call, vec![terms.clone()]).await?;
        if len == 0 || batch == 0 {
            return Err(invalid(comm, call, format!("got {terms}. Give at least one of each")));
        }
        if batch > LARGEST_BATCH {
            return Err(invalid(comm, call, format!("got {terms}. Keep a batch to 2^32 samples")));
        }
        Ok(Sampler { len, batch, seed, first_rank: comm.rank(), series: comm.series()?.leak() })
    }

    /// This rank's share of a step's batch. Steps count from 0.
    ///
    /// # Panics
    /// Where [`try_share`](Self::try_share) gives an error.
    #[track_caller]
    pub fn share(&self, step: u64) -> Share {
        match self.try_share(step) {
            Ok(share) => share,
            Err(error) => panic!("{error}"),
        }
    }

    /// As [`share`](Self::share), with an error in place of the panic.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the sampler's team was derived, as by [`split`](Comm::split),
    /// from a team that has since shrunk or grown. It then has no team to follow.
    pub fn try_share(&self, step: u64) -> Result<Share> {
        let (rank, size) = self.series.rank_and_size().ok_or_else(|| {
            let problem = "its team was derived from one that has since shrunk or grown. \
                           Make a new Sampler for the new team";
            Error::invalid(self.first_rank, "Sampler::share", problem)
        })?;
        let (len, batch) = (self.len as u128, self.batch as u128);
        let start = |rank| u128::from(step) * batch + rank as u128 * batch / size as u128;
        let places = start(rank)..start(rank + 1);
        let samples = places.map(|place| self.shuffled((place / len) as u64, (place % len) as u64));
        let samples = Vec::from_iter(samples);
        Ok(Share { weight: samples.len() as f64 * size as f64 / self.batch as f64, samples })
    }

    /// The steps after which every sample has come at least `epochs` times.
    pub fn steps(&self, epochs: u64) -> u64 {
        let steps = (u128::from(epochs) * self.len as u128).div_ceil(self.batch as u128);
        steps.try_into().unwrap_or(u64::MAX)
    }

    /// The sample at `place` in an epoch's order.
    ///
    /// A Feistel network permutes all numbers of `2 * half` bits. Applying it repeatedly until the
    /// result is below `len` (cycle walking) permutes the numbers below `len`. That takes fewer
    /// than four tries on average, unless `len` is tiny.
    fn shuffled(&self, epoch: u64, mut place: u64) -> usize {
        // Narrower halves would mix badly.
        let half = (self.len.ilog2() / 2 + 1).max(4);
        let (mask, key) = ((1 << half) - 1, mix(mix(self.seed).wrapping_add(epoch)));
        loop {
            let (left, right) = (0..ROUNDS)
                .fold((place >> half, place & mask), |(left, right), round| {
                    (right, left ^ (mix(key ^ (round << 32 | right)) & mask))
                });
            place = left << half | right;
            if place < self.len as u64 {
                return place as usize;
            }
        }
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sampler")
            .field("len", &self.len)
            .field("batch", &self.batch)
            .field("seed", &self.seed)
            .field("rank_and_size", &self.series.rank_and_size())
            .finish()
    }
}

/// One step of SplitMix64. It is written out here because resuming from a checkpoint depends on the
/// order, and a library's generator could change.
fn mix(state: u64) -> u64 {
    let bits = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
