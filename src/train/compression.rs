//! A mean that is exact within each host, and compressed between hosts.
//!
//! 1. A host's ranks reduce-scatter the bucket. Those that get a block are on a *rail*: a team with
//!    one rank of each host.
//! 2. A rail cuts its block into a chunk for each host, and sends each chunk there in code.
//! 3. That host adds the chunks up, and sends the code of the sum to all. It decodes that code too,
//!    so every rank ends with the same bits.
//! 4. The host's ranks allgather their blocks.
//!
//! So a value is rounded twice on its way, however many hosts there are. The steps run on a thread,
//! which takes a bucket through them while the caller computes.

use std::collections::HashMap;
use std::ops::{DerefMut, Range};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use futures::channel::oneshot;
use parking_lot::Mutex;

use super::Float;
use super::plan::block;
use crate::codec::{Bf16, Codec, Int8};
use crate::{Buffer, Comm, Error, Reduce, Result};

/// How gradients are rounded between hosts. All ranks still get the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Compression {
    /// [`Bf16`]: half the bytes of `f32`.
    Bf16,
    /// [`Int8`]: a quarter of the bytes, with error feedback. What rounding takes from one step is
    /// added to the next, so that small gradients are delayed and not lost. For that, each host
    /// keeps one `f32` for each weight. What rounding took from a much larger step is discarded, so
    /// an outlier does not spoil the steps after it.
    Int8,
}

/// The bytes of gradients that one rank has sent to other hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// As they were sent.
    pub sent: u64,
    /// As they would have been without compression.
    pub uncompressed: u64,
}

type Job = Box<dyn FnOnce(&mut Worker) + Send>;

pub(super) struct Compressor {
    /// Taken when it is dropped.
    thread: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
    /// Each unfinished job holds a clone.
    traffic: Arc<Mutex<Traffic>>,
}

impl Compressor {
    /// Collective. `None` if nothing is to be compressed, or the team is on one host.
    pub async fn new(comm: &mut Comm, compression: Option<Compression>) -> Result<Option<Self>> {
        let Some(compression) = compression else { return Ok(None) };
        let host = comm.split_internal(comm.first_on_host()).await?;
        if host.size() == comm.size() {
            return Ok(None);
        }
        let rails = comm.allreduce(vec![host.size()], Reduce::Min).await?[0];
        let team = comm.split_internal(host.rank().min(rails) as u32).await?;
        let rail = (host.rank() < rails).then(|| Rail {
            team,
            compression,
            weight: host.size() as f64 / comm.size() as f64,
            residuals: HashMap::new(),
        });
        let mut worker = Worker { host, rails, rail };
        let (jobs, queue) = mpsc::channel::<Job>();
        let thread = std::thread::Builder::new()
            .name("unisono-codec".into())
            .spawn(move || queue.into_iter().for_each(|job| job(&mut worker)))
            .map_err(|error| Error::system("starting the thread that compresses", error))?;
        Ok(Some(Compressor { thread: Some((jobs, thread)), traffic: Arc::default() }))
    }

    /// Starts on the mean of a bucket, whose length must be the same in every step.
    pub fn average<T: Float, B: Buffer<Item = T> + DerefMut<Target = [T]> + 'static>(
        &self,
        bucket: usize,
        buffer: B,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        let ((answer, answered), traffic) = (oneshot::channel(), self.traffic.clone());
        let job = move |worker: &mut Worker| {
            let mean = worker.average(bucket, buffer, &traffic).map_err(|it| worker.give_up(it));
            drop(traffic);
            // The caller may have lost interest.
            let _ = answer.send(mean);
        };
        // A job that the thread cannot take is dropped, which the future reports.
        let _ = self.thread.as_ref().map(|(jobs, _)| jobs.send(Box::new(job)));
        let died = |_| Error::system("compressing gradients", "its thread has panicked");
        async move { answered.await.map_err(died)? }
    }

    pub fn traffic(&self) -> Traffic {
        *self.traffic.lock()
    }
}

impl Drop for Compressor {
    fn drop(&mut self) {
        let (jobs, thread) = self.thread.take().expect("it is dropped once");
        drop(jobs);
        // The process may be about to exit, and the thread's teams should leave first. One that
        // still has work may be waiting for peers, so it is detached, as an `Op` would be.
        if Arc::strong_count(&self.traffic) == 1 {
            let _ = thread.join();
        }
    }
}

struct Worker {
    host: Comm,
    /// As many as the smallest host has ranks.
    rails: usize,
    rail: Option<Rail>,
}

impl Worker {
    fn average<T: Float, B: Buffer<Item = T> + DerefMut<Target = [T]>>(
        &mut self,
        bucket: usize,
        buffer: B,
        traffic: &Mutex<Traffic>,
    ) -> Result<B> {
        let count = |rank| block(buffer.len(), rank, self.rails).len();
        let counts = Vec::from_iter((0..self.host.size()).map(count));
        let own = vec![T::zeroed(); counts[self.host.rank()]];
        let (buffer, mut own) =
            self.host.reduce_scatterv(buffer, &counts[..], own, Reduce::Avg).wait()?;
        if let Some(rail) = &mut self.rail {
            rail.average(bucket, &mut own, traffic)?;
        }
        Ok(self.host.allgatherv(own, buffer, &counts[..]).wait()?.1)
    }

    /// Passes a failure that is not yet the team's on to the ranks that wait for this one.
    fn give_up(&mut self, error: Error) -> Error {
        self.host.abort_handle().abort(&error);
        error
    }
}

struct Rail {
    team: Comm,
    compression: Compression,
    /// This host's share of all ranks.
    weight: f64,
    /// By bucket, what rounding has taken from this rank's block so far. A chunk is encoded here in
    /// step 2 or in step 3 and never in both, so one array serves both.
    residuals: HashMap<usize, Vec<f32>>,
}

impl Rail {
    fn average<T: Float>(
        &mut self,
        bucket: usize,
        values: &mut [T],
        traffic: &Mutex<Traffic>,
    ) -> Result<()> {
        let (here, hosts) = (self.team.rank(), self.team.size());
        let (codec, residual): (&dyn Codec<f32>, _) = match self.compression {
            Compression::Bf16 => (&Bf16, None),
            Compression::Int8 => (
                &Int8,
                Some(self.residuals.entry(bucket).or_insert_with(|| vec![0.0; values.len()])),
            ),
        };
        let terms = values.iter().map(|value| (value.widen() * self.weight) as f32).collect();
        let mut coder = Coder { codec, terms, residual, decoded: Vec::new() };
        let chunks = Vec::from_iter((0..hosts).map(|host| block(values.len(), host, hosts)));
        let lengths = Vec::from_iter(chunks.iter().map(|chunk| codec.length(chunk.len()).bound()));
        let others = || (0..hosts).filter(|&host| host != here);
        let own = &chunks[here];

        let mut codes = Vec::with_capacity(lengths.iter().sum());
        others().for_each(|host| coder.encode(&chunks[host], &mut codes));
        let (mut sent, mut expected) = (lengths.clone(), vec![lengths[here]; hosts]);
        (sent[here], expected[here]) = (0, 0);
        let inbox = vec![0; lengths[here] * (hosts - 1)];
        let (mut codes, inbox) = self.team.alltoallv(codes, sent, inbox, expected).wait()?;
        let bytes = codes.len() + inbox.len();

        for code in inbox.chunks(lengths[here].max(1)) {
            coder.add(code, own);
        }
        let mut sum = Vec::new();
        coder.encode(own, &mut sum);
        codes.resize(lengths.iter().sum(), 0);
        let (_, codes) = self.team.allgatherv(sum, codes, &lengths[..]).wait()?;

        let mut codes = &codes[..];
        for (chunk, &length) in chunks.iter().zip(&lengths) {
            let code = codes.split_off(..length).expect("there is a code for each chunk");
            let means = decode(codec, code, chunk.len(), &mut coder.decoded);
            let values = values[chunk.clone()].iter_mut();
            values.zip(means).for_each(|(value, &mean)| *value = T::nearest(mean.into()));
        }
        let mut traffic = traffic.lock();
        traffic.sent += bytes as u64;
        traffic.uncompressed += ((values.len() + own.len() * (hosts - 2)) * size_of::<T>()) as u64;
        Ok(())
    }
}

/// This host's terms of a block's mean, going into code and coming out of it.
struct Coder<'a> {
    codec: &'a dyn Codec<f32>,
    terms: Vec<f32>,
    residual: Option<&'a mut Vec<f32>>,
    decoded: Vec<f32>,
}

impl Coder<'_> {
    /// Appends the code of a chunk.
    fn encode(&mut self, chunk: &Range<usize>, codes: &mut Vec<u8>) {
        let (terms, start) = (&mut self.terms[chunk.clone()], codes.len());
        let mut residual = self.residual.as_mut().map(|residual| &mut residual[chunk.clone()]);
        if let Some(residual) = &mut residual {
            Int8::discard_outsized(residual, terms);
            terms.iter_mut().zip(residual.iter()).for_each(|(term, owed)| *term += owed);
        }
        codes.resize(start + self.codec.length(terms.len()).bound(), 0);
        self.codec.encode(terms, &mut codes[start..]);
        if let Some(residual) = residual {
            let rounded = decode(self.codec, &codes[start..], terms.len(), &mut self.decoded);
            for ((owed, term), rounded) in residual.iter_mut().zip(terms).zip(rounded) {
                // An overflow spoils its own step, and must not spoil all that follow.
                *owed = Some(*term - rounded).filter(|it| it.is_finite()).unwrap_or(0.0);
            }
        }
    }

    fn add(&mut self, code: &[u8], chunk: &Range<usize>) {
        let theirs = decode(self.codec, code, chunk.len(), &mut self.decoded);
        self.terms[chunk.clone()].iter_mut().zip(theirs).for_each(|(sum, term)| *sum += term);
    }
}

fn decode<'a>(
    codec: &dyn Codec<f32>,
    code: &[u8],
    len: usize,
    room: &'a mut Vec<f32>,
) -> &'a [f32] {
    room.resize(len, 0.0);
    codec.decode(code, room).expect("these codecs take any code of the right length");
    room
}
