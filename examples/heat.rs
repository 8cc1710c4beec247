//! The heat equation on a plate that is cut into bricks. Each step updates a brick's inside while
//! its halo travels, and its rim afterwards.
//!
//! ```sh
//! cargo run --release --example heat
//! unisono run -n 6 -- target/release/examples/heat
//! ```

use std::f64::consts::PI;
use std::ops::Range;

use unisono::pencil::{Halo, Layout};
use unisono::{Reduce, Result};

const SHAPE: [usize; 2] = [120, 80];
const STEPS: i32 = 200;
/// Diffusivity times the time step, over the square of the spacing. Up to 1/4 is stable.
const RATE: f64 = 0.2;
/// The first state is a wave that goes once around the first axis, and is zero beyond the second.
const WAVE: [f64; 2] = [2.0 * PI / SHAPE[0] as f64, PI / (SHAPE[1] + 1) as f64];

fn main() -> Result<()> {
    example_support::run(async |mut comm| {
        let rank = comm.rank();
        let layout = Layout::bricks(SHAPE, comm.size())?.with_halo([1, 1])?;
        // The second axis does not wrap, so the halo beyond its ends stays cold.
        let halo = Halo::new(&comm, &layout, [true, false])?;
        let cells = || layout.points(rank).filter_map(|it| Some((layout.position(rank, it)?, it)));

        let (mut now, mut next) = (vec![0.0; layout.len(rank)], vec![0.0; layout.len(rank)]);
        cells().for_each(|(cell, point)| now[cell] = exact(point, 0));
        let [width, height] = layout.extents(rank);
        let [columns, rows] = [width, height].map(|len| 1..len.saturating_sub(1));
        let [inner_columns, inner_rows] = [width, height].map(|len| 2..len.saturating_sub(2));
        let rims = |all: &Range<usize>| [all.start..all.end.min(2), all.end.max(2) - 1..all.end];
        for _ in 0..STEPS {
            let exchange = halo.start(&mut comm, &now);
            update(&now, &mut next, width, &inner_columns, &inner_rows);
            exchange.finish(&mut now).await?;
            rims(&rows).iter().for_each(|rim| update(&now, &mut next, width, &columns, rim));
            rims(&columns).iter().for_each(|rim| update(&now, &mut next, width, rim, &inner_rows));
            (now, next) = (next, now);
        }

        let errors = cells().map(|(cell, point)| (now[cell] - exact(point, STEPS)).abs());
        let error = comm.allreduce(vec![errors.fold(0.0, f64::max)], Reduce::Max).await?[0];
        let brick = &layout.boxes()[rank];
        println!("rank {rank}: brick {brick:?}, {STEPS} steps, largest error {error:.12}");
        comm.close().await
    })
}

fn update(
    now: &[f64],
    next: &mut [f64],
    width: usize,
    columns: &Range<usize>,
    rows: &Range<usize>,
) {
    for row in rows.clone() {
        for cell in row * width + columns.start..row * width + columns.end {
            let around = now[cell - 1] + now[cell + 1] + now[cell - width] + now[cell + width];
            next[cell] = now[cell] + RATE * (around - 4.0 * now[cell]);
        }
    }
}

/// Each step only scales the wave.
fn exact([x, y]: [usize; 2], steps: i32) -> f64 {
    let factor = 1.0 + RATE * WAVE.iter().map(|it| 2.0 * it.cos() - 2.0).sum::<f64>();
    (WAVE[0] * x as f64).cos() * (WAVE[1] * (y + 1) as f64).sin() * factor.powi(steps)
}
