//! Transposes of complex `f64` on the host, timed as benches/transpose.c times MPI's.
//!
//! usage: unisono run -n RANKS -- transpose NX,NY,NZ,P,Q,FROM,INTO...    prints: case way microseconds

use std::time::Instant;

use anyhow::{Result, anyhow};
use unisono::pencil::{Exchange, Pencils, Plan};
use unisono::{Buffer, Comm, Complex, Reduce};

const BATCHES: usize = 5;
const SECONDS_PER_BATCH: f64 = 0.02;

type Value = Complex<f64>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut comm = Comm::from_env().await?;
    for case in std::env::args().skip(1).filter(|it| it != "--bench") {
        let numbers = case.split(',').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
        let [nx, ny, nz, p, q, from, into] =
            numbers.try_into().map_err(|_| anyhow!("{case} is not NX,NY,NZ,P,Q,FROM,INTO"))?;
        let pencils = Pencils::on_grid(&comm, [nx, ny, nz], [1, p, q])?;
        let plans = |exchange| {
            [(from, into), (into, from)]
                .map(|(a, b)| pencils.plan(a, b).clone().with_exchange(exchange))
        };
        let private = || vec![Value::I; pencils.buffer_len()];
        let mut shared = (comm.alloc(pencils.buffer_len())?, comm.alloc(pencils.buffer_len())?);
        shared.0.fill(Value::I);
        let mut times =
            vec![("shared", measure(&mut comm, &plans(Exchange::Direct), shared).await?)];
        for (way, exchange) in [
            ("vec", Exchange::Direct),
            ("pipelined", Exchange::Pipelined),
            ("alltoall", Exchange::Alltoall),
        ] {
            times.push((way, measure(&mut comm, &plans(exchange), (private(), private())).await?));
        }
        for (way, seconds) in times.into_iter().filter(|_| comm.rank() == 0) {
            println!("{case} {way} {:.1}", seconds * 1e6);
        }
    }
    Ok(comm.close().await?)
}

/// The median of the slowest rank's seconds for one transpose. The two plans alternate, so each
/// transpose reads what the one before wrote.
async fn measure<B: Buffer<Item = Value>>(
    comm: &mut Comm,
    plans: &[Plan<Value>; 2],
    (mut array, mut spare): (B, B),
) -> Result<f64> {
    let (mut trips, mut times) = (1, Vec::new());
    // The first batch warms up, and the second sets the length of the others.
    for batch in 0..2 + BATCHES {
        comm.barrier().await?;
        let start = Instant::now();
        for plan in plans.iter().cycle().take(2 * trips) {
            (spare, array) = plan.run(comm, array, spare).await?;
        }
        let seconds = comm.allreduce(vec![start.elapsed().as_secs_f64()], Reduce::Max).await?[0];
        match batch {
            0 => {}
            1 => trips += (SECONDS_PER_BATCH / seconds) as usize,
            _ => times.push(seconds / (2 * trips) as f64),
        }
    }
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2])
}
