//! A hierarchical allreduce that is exact within each host, and compressed between hosts.
//!
//! 1. The ranks of a host reduce-scatter the bucket, into as many blocks as the smallest host has
//!    ranks. The ranks that get the same block on the different hosts form a team.
//! 2. In that team, each rank cuts its block into a chunk for each host, encodes the chunks, and
//!    sends each to its host with an `alltoallv`.
//! 3. Each rank decodes and adds up the chunks that it has received, encodes the sum, and
//!    allgathers that code. It also decodes its own code, so that every rank ends with the same
//!    bits.
//! 4. The ranks of a host allgather their blocks.
//!
//! So a value is rounded twice on its way, however many hosts there are. The steps are public
//! collectives with arithmetic between them, which would stand still in a future that nobody polls.
//! So they run on a thread of their own, which takes the buckets in order while the caller
//! computes.

use std::collections::HashMap;
use std::ops::{DerefMut, Range};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use futures::channel::oneshot;
use parking_lot::Mutex;

use super::plan::block;
use super::{Compression, Float};
use crate::codec::{Bf16, Codec, Int8};
use crate::{Buffer, Comm, Error, Reduce, Result};

/// The bytes of gradients that one rank has sent to other hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The bytes that were sent.
    pub sent: u64,
    /// The bytes that would have been sent without compression.
    pub uncompressed: u64,
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Traffic>>(terms: I) -> Traffic {
        terms.fold(Traffic::default(), |sum, it| Traffic {
            sent: sum.sent + it.sent,
            uncompressed: sum.uncompressed + it.uncompressed,
        })
    }
}

type Task = Box<dyn FnOnce(&mut Worker) + Send>;

/// The caller's handle on the thread that averages compressed buckets.
pub(super) struct Compressor {
    /// The thread and its queue. `None` only during `drop`.
    thread: Option<(mpsc::Sender<Task>, JoinHandle<()>)>,
    /// Each unfinished task holds a clone, so the reference count tells whether the thread is idle.
    traffic: Arc<Mutex<Traffic>>,
}

impl Compressor {
    /// Makes the teams and starts the thread. Collective. The result is `None` if nothing is to be
    /// compressed, or if the team is on one host.
    pub async fn new(comm: &mut Comm, compression: Option<Compression>) -> Result<Option<Self>> {
        let Some(compression) = compression else { return Ok(None) };
        let host = comm.split_internal(comm.first_on_host()).await?;
        if host.size() == comm.size() {
            return Ok(None);
        }
        let blocks = comm.allreduce(vec![host.size()], Reduce::Min).await?[0];
        let team = comm.split_internal(host.rank().min(blocks) as u32).await?;
        let across = (host.rank() < blocks).then(|| AcrossHosts {
            team,
            compression,
            weight: host.size() as f64 / comm.size() as f64,
            residuals: HashMap::new(),
        });
        let mut worker = Worker { host, blocks, across };
        let (tasks, queue) = mpsc::channel::<Task>();
        let thread = std::thread::Builder::new()
            .name("unisono-codec".into())
            .spawn(move || queue.into_iter().for_each(|task| task(&mut worker)))
            .map_err(|error| Error::system("starting the thread that compresses", error))?;
        Ok(Some(Compressor { thread: Some((tasks, thread)), traffic: Arc::default() }))
    }

    /// Starts to average a bucket, whose length must be the same in every step.
    pub fn average<T: Float, B: Buffer<Item = T> + DerefMut<Target = [T]> + 'static>(
        &self,
        bucket: usize,
        buffer: B,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        let ((sender, receiver), traffic) = (oneshot::channel(), self.traffic.clone());
        let task = move |worker: &mut Worker| {
            let mean = worker.average(bucket, buffer, &traffic);
            // The host's other ranks wait for this one, and may not have seen its failure.
            let mean = mean.inspect_err(|error| worker.host.abort_handle().abort(error));
            drop(traffic);
            // The caller may have dropped the future.
            let _ = sender.send(mean);
        };
        // If the thread has panicked, the task is dropped with its sender, and the future reports
        // that.
        let _ = self.thread.as_ref().map(|(tasks, _)| tasks.send(Box::new(task)));
        let died = |_| Error::system("compressing gradients", "its thread has panicked");
        async move { receiver.await.map_err(died)? }
    }

    pub fn traffic(&self) -> Traffic {
        *self.traffic.lock()
    }

    /// As `traffic`, and the count starts again from zero.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.traffic.lock())
    }
}

impl Drop for Compressor {
    fn drop(&mut self) {
        let (tasks, thread) = self.thread.take().expect("it is dropped once");
        drop(tasks);
        // The process may be about to exit, and the thread's teams should leave in order before it
        // does. A thread that still has work may be waiting for peers, so it is detached, as an
        // `Op` would be.
        if Arc::strong_count(&self.traffic) == 1 {
            let _ = thread.join();
        }
    }
}

/// The state of the thread.
struct Worker {
    /// The ranks on this host.
    host: Comm,
    /// The number of blocks in a bucket, which is the number of ranks on the smallest host.
    blocks: usize,
    /// `None` on a rank that gets no block.
    across: Option<AcrossHosts>,
}

impl Worker {
    fn average<T: Float, B: Buffer<Item = T> + DerefMut<Target = [T]>>(
        &mut self,
        bucket: usize,
        buffer: B,
        traffic: &Mutex<Traffic>,
    ) -> Result<B> {
        let count = |rank| block(buffer.len(), rank, self.blocks).len();
        let counts = Vec::from_iter((0..self.host.size()).map(count));
        let own = vec![T::zeroed(); counts[self.host.rank()]];
        let (buffer, mut own) =
            self.host.reduce_scatterv(buffer, &counts[..], own, Reduce::Avg).wait()?;
        if let Some(across) = &mut self.across {
            across.average(bucket, &mut own, traffic)?;
        }
        Ok(self.host.allgatherv(own, buffer, &counts[..]).wait()?.1)
    }
}

/// Steps 2 and 3, among the ranks that have the same block.
struct AcrossHosts {
    team: Comm,
    compression: Compression,
    /// This host's share of all ranks.
    weight: f64,
    /// For error feedback: by bucket, the rounding errors of this rank's block, to be added in the
    /// next step. This rank encodes each chunk either in step 2 or in step 3, so one array serves
    /// both.
    residuals: HashMap<usize, Vec<f32>>,
}

impl AcrossHosts {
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
        let received = vec![0; lengths[here] * (hosts - 1)];
        let (mut codes, received) = self.team.alltoallv(codes, sent, received, expected).wait()?;
        let bytes = codes.len() + received.len();

        for code in received.chunks(lengths[here].max(1)) {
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

/// Encodes this host's terms of a block's mean, and adds other hosts' codes to them.
struct Coder<'a> {
    codec: &'a dyn Codec<f32>,
    terms: Vec<f32>,
    residual: Option<&'a mut Vec<f32>>,
    decoded: Vec<f32>,
}

impl Coder<'_> {
    /// Appends the code of a chunk to `codes`. With error feedback, the last step's rounding errors
    /// are added first, and the new ones are kept.
    fn encode(&mut self, chunk: &Range<usize>, codes: &mut Vec<u8>) {
        let (terms, start) = (&mut self.terms[chunk.clone()], codes.len());
        let mut residual = self.residual.as_mut().map(|residual| &mut residual[chunk.clone()]);
        if let Some(residual) = &mut residual {
            Int8::discard_outsized(residual, terms);
            terms.iter_mut().zip(residual.iter()).for_each(|(term, error)| *term += error);
        }
        codes.resize(start + self.codec.length(terms.len()).bound(), 0);
        self.codec.encode(terms, &mut codes[start..]);
        if let Some(residual) = residual {
            let rounded = decode(self.codec, &codes[start..], terms.len(), &mut self.decoded);
            for ((error, term), rounded) in residual.iter_mut().zip(terms).zip(rounded) {
                // An overflow spoils its own step, and must not spoil all that follow.
                *error = Some(*term - rounded).filter(|it| it.is_finite()).unwrap_or(0.0);
            }
        }
    }

    /// Decodes another host's terms of a chunk, and adds them to this host's.
    fn add(&mut self, code: &[u8], chunk: &Range<usize>) {
        let theirs = decode(self.codec, code, chunk.len(), &mut self.decoded);
        self.terms[chunk.clone()].iter_mut().zip(theirs).for_each(|(sum, term)| *sum += term);
    }
}

fn decode<'a>(
    codec: &dyn Codec<f32>,
    code: &[u8],
    len: usize,
    buffer: &'a mut Vec<f32>,
) -> &'a [f32] {
    buffer.resize(len, 0.0);
    codec.decode(code, buffer).expect("these codecs take any code of the right length");
    buffer
}
