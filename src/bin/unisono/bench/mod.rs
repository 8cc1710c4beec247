//! `unisono bench`: what a collective adds to a step of real work.

mod case;
#[cfg(feature = "cuda")]
mod gpu;
mod method;
mod report;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use unisono::{Comm, bf16};

use self::case::{Case, Number, Operation};
#[cfg(feature = "cuda")]
use self::gpu::Storable;
use self::method::Bench;
use self::report::{Format, Report};
use crate::run::Job;
#[cfg(not(feature = "cuda"))]
use unisono::Element as Storable;

/// Hidden, and last on the command line of the ranks that `-n` starts.
const AS_RANK: &str = "--as-rank";

#[derive(clap::Args)]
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
    /// The type of the elements
    #[arg(long = "type", value_enum, ignore_case = true, default_value_t)]
    element: Type,
    /// What waits for the operations
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    runtime: Runtime,
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    format: Format,
    #[arg(long, hide = true)]
    as_rank: bool,
}

#[derive(Clone, Copy, Default, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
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

#[derive(Clone, Copy, Default, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Type {
    #[default]
    F32,
    Bf16,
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

fn parse_size(text: &str) -> Result<usize> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    Ok(bytes.ok().context("write a size such as 64, 16K or 4MiB")? as usize)
}

impl Options {
    pub fn run(self) -> Result<ExitCode> {
        if let Some(ranks) = self.ranks.filter(|_| !self.as_rank) {
            let program = std::env::current_exe()?.into_os_string();
            let command =
                [program].into_iter().chain(std::env::args_os().skip(1)).chain([AS_RANK.into()]);
            return Job { ranks, command: command.collect(), ..Job::default() }.run();
        }
        let runtime = match self.runtime {
            Runtime::MultiThread => tokio::runtime::Runtime::new()?,
            _ => tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        };
        runtime.block_on(runtime.spawn(self.take_part()))??;
        Ok(ExitCode::SUCCESS)
    }

    async fn take_part(self) -> Result<()> {
        let comm = Comm::from_env().await?;
        let (rank, size) = (comm.rank(), comm.size());
        let mut bench = Bench { comm, blocks: self.runtime == Runtime::Wait };
        let report =
            Report { format: self.format, ranks: size, buffer: self.buffer, element: self.element };
        if rank == 0 {
            report.begin()?;
        }
        for operation in self.collectives.iter().flat_map(|operation| operation.expand()) {
            for &bytes in if operation.has_data() { &self.bytes[..] } else { &[0] } {
                let seconds = match self.element {
                    Type::F32 => self.measure::<f32>(&mut bench, operation, bytes).await,
                    Type::Bf16 => self.measure::<bf16>(&mut bench, operation, bytes).await,
                };
                let seconds = seconds.with_context(|| format!("{operation} of {bytes} bytes"))?;
                if rank == 0 {
                    report.row(operation, bytes, seconds)?;
                }
            }
        }
        Ok(bench.comm.close().await?)
    }

    async fn measure<T: Number + Storable>(
        &self,
        bench: &mut Bench,
        operation: Operation,
        bytes: usize,
    ) -> Result<f64> {
        let case = Case::new(operation, bytes / size_of::<T>(), &bench.comm);
        if let Kind::Cuda = self.buffer {
            #[cfg(feature = "cuda")]
            {
                let buffers = gpu::buffers::<T>(&bench.comm, &case)?;
                return bench.measure(&case, buffers).await;
            }
            #[cfg(not(feature = "cuda"))]
            anyhow::bail!("this build has no GPU support. Build it with `--features cuda`");
        }
        // Its size is checked first, as `vec!` would abort.
        let shared = (bench.comm.alloc::<T>(case.send_len)?, bench.comm.alloc::<T>(case.recv_len)?);
        if let Kind::Shared = self.buffer {
            return bench.measure(&case, shared).await;
        }
        let (mut send, mut recv) = (shared.0.to_vec(), shared.1.to_vec());
        drop(shared);
        match self.buffer {
            Kind::Slice => bench.measure(&case, (&mut send[..], &mut recv[..])).await,
            _ => bench.measure(&case, (send, recv)).await,
        }
    }
}
