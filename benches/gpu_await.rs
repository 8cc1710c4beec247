//! What it costs to await a kernel, against blocking on its stream.

#[path = "../tests/gpu/kernels.rs"]
mod kernels;

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use unisono::cuda;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let stream = cuda::open(0)?.new_stream()?;
    let busy = kernels::Kernel::load(&stream, "busy");
    let processor_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    println!("kernel     wait         median     of a core");
    for (micros, repeats) in [(0, 5001), (20, 5001), (500, 501), (1_000_000, 1)] {
        for wait in ["synchronize", "await"] {
            let (mut times, before) = (Vec::new(), processor_time()?);
            for _ in 0..repeats {
                let start = Instant::now();
                busy.launch(&stream, Duration::from_micros(micros));
                match wait {
                    "await" => cuda::finished(&stream).await?,
                    _ => stream.synchronize()?,
                }
                times.push(start.elapsed());
            }
            let share = (processor_time()? - before).div_duration_f64(times.iter().sum());
            times.sort();
            let (kernel, median) = (Duration::from_micros(micros), times[repeats / 2]);
            println!("{kernel:<10?} {wait:<12} {median:<10.1?} {:.1}%", 100.0 * share);
        }
    }
    Ok(())
}
