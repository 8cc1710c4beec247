//! What it costs to await a kernel, against blocking on its stream.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use unisono::cuda;
use unisono::cuda::cudarc::driver::{LaunchConfig, PushKernelArg};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let stream = cuda::open(0)?.new_stream()?;
    let module = stream.context().load_module(include_str!("../tests/gpu/busy.ptx").into())?;
    let busy = module.load_function("busy")?;
    let one_thread =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    let processor_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    println!("kernel     wait         median     of a core");
    for (micros, repeats) in [(0, 5001), (20, 5001), (500, 501), (1_000_000, 1)] {
        for wait in ["synchronize", "await"] {
            let (mut times, before) = (Vec::new(), processor_time()?);
            for _ in 0..repeats {
                let start = Instant::now();
                let nanoseconds: u64 = 1000 * micros;
                // SAFETY: the kernel takes one integer, and touches no memory.
                unsafe { stream.launch_builder(&busy).arg(&nanoseconds).launch(one_thread) }?;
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
