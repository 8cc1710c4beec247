//! An allreduce of `f32` from call to result. Under a launcher the ranks are its processes, and else
//! two threads of this one.

use std::time::{Duration, Instant};

use anyhow::Result;
use unisono::{Comm, Reduce};

/// The number of calls for each figure. Calls beyond the fewest are made only within the time
/// limit.
const FEWEST: usize = 5;
const MOST: usize = 101;
const TIME_LIMIT: Duration = Duration::from_millis(150);

fn main() -> Result<()> {
    if unisono::launcher().is_some() {
        return measure(futures::executor::block_on(Comm::from_env())?);
    }
    let ranks = Comm::local(2)?.into_iter().map(|comm| std::thread::spawn(|| measure(comm)));
    Vec::from_iter(ranks).into_iter().try_for_each(|rank| rank.join().expect("no rank panics"))
}

fn measure(mut comm: Comm) -> Result<()> {
    let stream = comm.open_gpu()?.default_stream();
    // The first call connects, and compiles the kernel.
    comm.allreduce(stream.alloc_zeros::<f32>(1 << 20)?, Reduce::Sum).wait()?;
    for bytes in [64, 256 << 10, 4 << 20, 64 << 20] {
        let values = Vec::from_iter((0..bytes / 4).map(|_| fastrand::f32()));
        for way in ["cudarc's slice", "alloc_device", "enqueued"] {
            let mut slice = match way {
                "alloc_device" => comm.alloc_device(&stream, values.len())?,
                _ => stream.alloc_zeros(values.len())?,
            };
            stream.memcpy_htod(&values, &mut slice)?;
            let (mut times, began) = (Vec::new(), Instant::now());
            let goes_on = |done| done < FEWEST || done < MOST && began.elapsed() < TIME_LIMIT;
            while comm.allreduce(vec![u8::from(goes_on(times.len()))], Reduce::Min).wait()? == [1] {
                let start = Instant::now();
                match way {
                    "enqueued" => comm.allreduce(&mut slice, Reduce::Sum).enqueued()?.1.wait()?,
                    _ => slice = comm.allreduce(slice, Reduce::Sum).wait()?,
                }
                times.push(start.elapsed());
            }
            let mut times = comm
                .allreduce(Vec::from_iter(times.iter().map(|it| it.as_micros())), Reduce::Max)
                .wait()?;
            times.sort();
            if comm.rank() == 0 {
                println!("{bytes:>9} B  {way:<15} {:>6} µs", times[times.len() / 2]);
            }
        }
    }
    Ok(comm.close().wait()?)
}
