//! What it costs a rank to wait 3 s for a late peer, and whether its runtime's timers keep ticking.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use unisono::{Comm, Reduce, Result};

const LATE: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(100);

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("it is not negative")
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [mut early, mut late] = Comm::local(2)?.try_into().expect("there are two");
    let peer = std::thread::spawn(move || {
        std::thread::sleep(LATE);
        late.allreduce(vec![1.0], Reduce::Sum).wait()
    });
    let (start, cpu_before) = (Instant::now(), cpu_time());
    let mut waiting = early.allreduce(vec![1.0], Reduce::Sum);
    let (mut timer, mut latest) = (tokio::time::interval(TICK), Duration::ZERO);
    loop {
        tokio::select! {
            result = &mut waiting => break drop(result?),
            due = timer.tick() => latest = latest.max(due.elapsed()),
        }
    }
    let share = (cpu_time() - cpu_before).div_duration_f64(start.elapsed());
    println!(
        "{:.2}% of a core, for both ranks; the latest tick came {latest:.1?} late",
        share * 100.0
    );
    peer.join().expect("it does not panic").map(drop)
}
