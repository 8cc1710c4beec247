//! The time to post many receives, and the CPU that a rank uses while it waits.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::sleep;
use unisono::{Comm, Op};

const IDLE_TIME: Duration = Duration::from_secs(3);

pub async fn run(comm: &mut Comm) -> Result<()> {
    if comm.rank() == 1 {
        return Ok(comm.barrier().await?);
    }
    println!("{:<46}{:>10}{:>10}{:>10}", "Posting receives, ms", "100,000", "400,000", "ratio");
    for (row, tags) in [("on one tag", 1), ("on a tag each", u64::MAX)] {
        let [few, many] = [100_000, 400_000].map(|count| {
            let start = Instant::now();
            let _receives = post(comm, count, tags);
            start.elapsed().as_secs_f64() * 1e3
        });
        println!("  {row:<44}{few:>10.2}{many:>10.2}{:>10.3}", many / few);
    }

    println!("Idle, % of a core");
    let mut receives = FuturesUnordered::from_iter(post(comm, 100_000, u64::MAX));
    print_idle_cpu("100,000 receives", async move { drop(receives.next().await) }).await?;
    let (rpc, mut changes) = (comm.job().rpc::<(), ()>("idle"), comm.job().membership());
    print_idle_cpu("one serve and one membership stream", async move {
        tokio::join!(rpc.serve(async |_, ()| ()), changes.next());
    })
    .await?;
    Ok(comm.barrier().await?)
}

fn post(comm: &mut Comm, count: u64, tags: u64) -> Vec<Op<Vec<u64>>> {
    (0..count).map(|index| comm.recv(vec![0], 1, index % tags)).collect()
}

/// Prints the CPU time of all threads of this process while a task awaits `waiting`.
async fn print_idle_cpu(
    row: &str,
    waiting: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let task = tokio::spawn(waiting);
    // The task's first poll visits every future, which is not idling.
    sleep(Duration::from_secs(1)).await;
    let (start, before) = (Instant::now(), cpu_time()?);
    sleep(IDLE_TIME).await;
    let share = (cpu_time()? - before).div_duration_f64(start.elapsed());
    task.abort();
    anyhow::ensure!(task.await.is_err_and(|it| it.is_cancelled()), "{row}: the wait has ended");
    println!("  {row:<44}{:>10.3}", 100.0 * share);
    Ok(())
}
