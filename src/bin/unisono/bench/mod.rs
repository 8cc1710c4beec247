//! `unisono bench`: measures the time that a collective adds to a step of real work.

mod case;
mod element;
#[cfg(feature = "cuda")]
mod gpu;
mod method;
mod report;

use std::num::NonZero;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures::future::BoxFuture;
use serde::Serialize;
use unisono::Comm;

use self::case::Case;
pub use self::case::Operation;
use self::element::{Type, Word};
pub use self::method::Bench;
use self::method::{Trial, TypedTrial};
use self::report::{Format, Report};
use crate::run::Job;
use unisono::internal::parse_size;

/// A hidden option, which is appended to the command line of the ranks that `-n` starts.
const AS_RANK: &str = "--as-rank";

#[derive(Clone, clap::Args)]
pub struct Options {
    /// How many ranks to start. Without it, this process is one rank of its launcher's job
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// Separated by commas, or `all`
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "allreduce,allgather,alltoall,reduce_scatter,broadcast,barrier")]
    collectives: Vec<Operation>,
    /// Sizes of the largest buffer that a rank holds, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "64,1K,16K,256K,4M,64M")]
    bytes: Vec<usize>,
    /// The kind of buffer
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    buffer: Kind,
    /// The type of the elements. Types other than f32 go through the untyped calls of `unisono::raw`
    #[arg(long = "type", value_enum, ignore_case = true, default_value_t)]
    element: Type,
    /// What waits for the operations
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    runtime: Runtime,
    /// Give the v-forms blocks that grow with the rank
    #[arg(long)]
    skew: bool,
    /// Keep so many calls under way, each on a buffer of its own. For those that work in place
    #[arg(long, value_name = "CALLS", default_value = "1")]
    in_flight: NonZero<usize>,
    /// Run the ranks as threads of this process
    #[arg(long, requires = "ranks")]
    local: bool,
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    format: Format,
    #[arg(long, hide = true)]
    as_rank: bool,
}

#[derive(Clone, Copy, Default, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// `SharedBuf`
    #[default]
    Shared,
    /// `Vec`
    Vec,
    /// Borrowed slices
    Slice,
    /// `CudaSlice` from `alloc_device`, with feature `cuda`
    Cuda,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Runtime {
    /// tokio's single-threaded runtime
    #[default]
    Tokio,
    /// A task on tokio's multi-threaded runtime
    MultiThread,
    /// `Op::wait`
    Wait,
}

impl Options {
    pub fn run(self) -> Result<ExitCode> {
        match self.ranks.filter(|_| !self.as_rank) {
            None => self.run_rank(None)?,
            Some(ranks) if self.local => {
                let start = |comm| {
                    let options = self.clone();
                    std::thread::spawn(move || options.run_rank(Some(comm)))
                };
                for thread in Vec::from_iter(Comm::local(ranks)?.into_iter().map(start)) {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                }
            }
            Some(ranks) => {
                let program = std::env::current_exe()?.into_os_string();
                let arguments = std::env::args_os().skip(1).chain([AS_RANK.into()]);
                let command = [program].into_iter().chain(arguments).collect();
                return crate::run::launch(Job { ranks, command, ..Job::default() });
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn run_rank(self, comm: Option<Comm>) -> Result<()> {
        let runtime = match self.runtime {
            Runtime::MultiThread => tokio::runtime::Runtime::new()?,
            _ => tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        };
        runtime.block_on(runtime.spawn(self.measure_all(comm)))?
    }

    async fn measure_all(self, comm: Option<Comm>) -> Result<()> {
        let comm = if let Some(comm) = comm { comm } else { Comm::from_env().await? };
        let (rank, size, buffer) = (comm.rank(), comm.size(), self.buffer);
        let mut bench = Bench {
            blocks: self.runtime == Runtime::Wait,
            element: self.element,
            is_skewed: self.skew,
            in_flight: self.in_flight.get(),
            ..Bench::new(comm)
        };
        let report = Report { format: self.format, ranks: size, buffer, element: self.element };
        if rank == 0 {
            report.begin()?;
        }
        for operation in self.collectives.iter().flat_map(|operation| operation.expand()) {
            for &bytes in if operation.has_data() { &self.bytes[..] } else { &[0] } {
                let seconds = bench.time(operation, bytes, buffer).await;
                let seconds = seconds.with_context(|| format!("{operation} of {bytes} bytes"))?;
                if rank == 0 {
                    report.row(operation, bytes, seconds)?;
                }
            }
        }
        Ok(bench.comm.close().await?)
    }
}

impl Bench {
    /// The seconds that one call takes. The future is boxed so that it is compiled only once.
    pub fn time(
        &mut self,
        operation: Operation,
        bytes: usize,
        kind: Kind,
    ) -> BoxFuture<'_, Result<f64>> {
        Box::pin(async move {
            let calls = if operation.works_in_place() { self.in_flight } else { 1 };
            let is_narrow = matches!(self.element, Type::F16 | Type::Bf16);
            let case = Case::new(operation, bytes / if is_narrow { 2 } else { 4 }, self);
            // These hold the memory of borrowed slices.
            let (mut narrow, mut wide) = (Vec::new(), Vec::new());
            let mut trial = match is_narrow {
                true => allocate::<u16>(&self.comm, &case, kind, calls, &mut narrow)?,
                false => allocate::<f32>(&self.comm, &case, kind, calls, &mut wide)?,
            };
            Ok(self.measure(&case, &mut *trial).await? / calls as f64)
        })
    }
}

/// A trial with buffers of this kind for so many calls. If the kind is borrowed, they lie in `owned`.
fn allocate<'a, T: Word>(
    comm: &Comm,
    case: &'a Case,
    kind: Kind,
    calls: usize,
    owned: &'a mut Vec<(Vec<T>, Vec<T>)>,
) -> Result<Box<dyn Trial + 'a>> {
    if let Kind::Cuda = kind {
        #[cfg(feature = "cuda")]
        {
            let pairs = (0..calls).map(|_| gpu::buffers::<T>(comm, case)).collect::<Result<_>>()?;
            return Ok(TypedTrial::boxed(case, pairs));
        }
        #[cfg(not(feature = "cuda"))]
        anyhow::bail!("this build has no GPU support. Build it with `--features cuda`");
    }
    // Every kind of buffer starts as a `SharedBuf`. `alloc` returns an error for a size that is too
    // large, where `vec!` would abort the process.
    let pair = |_| Ok((comm.alloc::<T>(case.send_len)?, comm.alloc(case.recv_len)?));
    let shared: Vec<_> = (0..calls).map(pair).collect::<Result<_>>()?;
    if let Kind::Shared = kind {
        return Ok(TypedTrial::boxed(case, shared));
    }
    owned.extend(shared.into_iter().map(|(send, recv)| (send.to_vec(), recv.to_vec())));
    if let Kind::Vec = kind {
        return Ok(TypedTrial::boxed(case, std::mem::take(owned)));
    }
    let slices = owned.iter_mut().map(|(send, recv)| (&mut send[..], &mut recv[..]));
    Ok(TypedTrial::boxed(case, slices.collect()))
}
