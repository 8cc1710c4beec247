//! How well a long allreduce stays out of the way: of computation that never polls it, and of
//! another task on the same single-threaded runtime.

use std::cell::Cell;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use common::timing::median_time;
use unisono::{Buffer, Comm, Reduce};

#[derive(Parser)]
struct Options {
    /// The length of the vector
    #[arg(long, default_value_t = 64)]
    mib: usize,
    /// Only time a `Vec` behind work that is just as long, as suits a slow link
    #[arg(long)]
    brief: bool,
    /// `cargo bench` passes it
    #[arg(long, hide = true)]
    bench: bool,
}

/// The allreduces during which the other task is watched.
const WATCHED: usize = 50;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Options { mib, brief, .. } = Options::parse();
    let mut comm = common::timing::connect(env!("CARGO_BIN_EXE_unisono")).await?;
    let len = (mib << 20) / size_of::<f32>();
    if !brief {
        let mut shared = comm.alloc(len)?;
        shared.fill(1.0);
        measure(&mut comm, "SharedBuf", shared, brief).await?;
    }
    measure(&mut comm, "Vec", vec![1.0; len], brief).await?;
    Ok(comm.close().await?)
}

async fn measure(
    comm: &mut Comm,
    kind: &str,
    buffer: impl Buffer<Item = f32>,
    is_brief: bool,
) -> Result<()> {
    let mut buffer = Some(buffer);
    let mut allreduce = async |comm: &mut Comm, work: u64| {
        let pending = comm.allreduce(buffer.take().expect("each call returns it"), Reduce::Avg);
        compute(work);
        buffer = Some(pending.await?);
        Ok(())
    };
    let computing = async |comm: &mut Comm, work: u64| {
        let only_compute = async |_: &mut Comm| {
            compute(work);
            Ok(())
        };
        median_time(comm, only_compute).await
    };
    let alone = median_time(comm, async |comm| allreduce(comm, 0).await).await?;
    let mut report = format!("{kind}, {} ranks: the allreduce takes {alone:.1?}", comm.size());

    let sample = 1 << 22;
    let equal_work = sample as f64 * alone.div_duration_f64(computing(comm, sample).await?);
    for factor in if is_brief { &[1.0][..] } else { &[1.0, 1.5, 2.0] } {
        let work = (factor * equal_work) as u64;
        let computed = computing(comm, work).await?;
        let both = median_time(comm, async |comm| allreduce(comm, work).await).await?;
        let hidden = 100.0 * (1.0 - both.saturating_sub(computed).div_duration_f64(alone));
        report += &format!("\n  behind {computed:.1?} of work: {both:.1?}, {hidden:.1}% hidden");
    }

    if !is_brief {
        let idle = async |_: &mut Comm| {
            tokio::time::sleep(alone).await;
            Ok(())
        };
        report += &format!("\n  another task, with no allreduce: {}", delays(comm, idle).await?);
        let busy = async |comm: &mut Comm| allreduce(comm, 0).await;
        report += &format!("\n  another task, during allreduces: {}", delays(comm, busy).await?);
    }
    if comm.rank() == 0 {
        println!("{report}");
    }
    Ok(())
}

/// A fixed amount of work, so that time which the allreduce takes from this thread shows.
fn compute(work: u64) {
    black_box((0..work).fold(black_box(1_u64), |it, turn| (it ^ turn ^ it >> 7).wrapping_mul(it)));
}

/// Describes how long a task that is always ready waits for its turns, on any rank.
async fn delays(
    comm: &mut Comm,
    mut action: impl AsyncFnMut(&mut Comm) -> Result<()>,
) -> Result<String> {
    comm.barrier().await?;
    let is_over = Cell::new(false);
    let watch = async {
        let (mut longest, mut above_limit, mut last) = (Duration::ZERO, 0, Instant::now());
        while !is_over.get() {
            tokio::task::yield_now().await;
            let waited = std::mem::replace(&mut last, Instant::now()).elapsed();
            longest = longest.max(waited);
            above_limit += u64::from(waited > Duration::from_millis(1));
        }
        (longest, above_limit)
    };
    let act = async {
        let mut result = Ok(());
        for _ in 0..WATCHED {
            result = result.and(action(comm).await);
        }
        is_over.set(true);
        result
    };
    let (watched, acted) = tokio::join!(watch, act);
    acted?;
    let (longest, above_limit): (Vec<_>, Vec<u64>) =
        comm.allgather_value(&watched).await?.into_iter().unzip();
    let (longest, above_limit) = (longest.iter().max(), above_limit.iter().sum::<u64>());
    Ok(format!("waited at most {:.0?}; {above_limit} waits above 1 ms", longest.expect("a rank")))
}
