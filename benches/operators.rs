//! What an `Operator` of the user's costs beside a built-in one. The two ranks are threads.

use std::time::Instant;

use unisono::{Comm, Operator, Reduce, Result};

fn main() -> Result<()> {
    let [first, second] = Comm::local(2)?.try_into().expect("there are two");
    let peer = std::thread::spawn(|| run(second));
    run(first)?;
    peer.join().expect("it does not panic")
}

fn run(mut comm: Comm) -> Result<()> {
    let own = Operator::new("own sum", |a: f32, b: f32| a + b);
    for (bytes, calls) in [(64, 2001), (4 << 20, 101)] {
        for (name, operator) in [("built in", Reduce::Sum.into()), ("own", own.clone())] {
            let (mut values, mut times) = (vec![0.0; bytes / 4], Vec::new());
            for _ in 0..calls {
                let start = Instant::now();
                values = comm.allreduce(values, operator.clone()).wait()?;
                times.push(start.elapsed());
            }
            times.sort();
            if comm.rank() == 0 {
                println!("allreduce of {bytes} B, {name}: {:.1?}", times[calls / 2]);
            }
        }
    }
    comm.close().wait()
}
