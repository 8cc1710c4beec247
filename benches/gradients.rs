//! How long the ranks take to average the gradients of distilgpt2, from when they are computed until
//! every rank has every mean. gradients_ddp.py times PyTorch's DDP on the same.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use common::timing::median_of;
use futures::TryStreamExt;
use unisono::Comm;
use unisono::train::{Gradients, Options, Parameter};

const WIDTH: usize = 768;

/// In the order of the forward pass.
fn shapes() -> Vec<Vec<usize>> {
    let norm = || [vec![WIDTH], vec![WIDTH]];
    let linear = |from, to| [vec![from * WIDTH, to * WIDTH], vec![to * WIDTH]];
    let layer =
        || [norm(), linear(1, 3), linear(1, 1), norm(), linear(1, 4), linear(4, 1)].concat();
    let embeddings = [vec![50257, WIDTH], vec![1024, WIDTH]];
    embeddings.into_iter().chain((0..6).flat_map(|_| layer())).chain(norm()).collect()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut comm = common::timing::connect(env!("CARGO_BIN_EXE_unisono")).await?;
    let mut times = vec![
        ("Gradients, written in place", framework_free(&mut comm, false).await?),
        ("Gradients, copied in", framework_free(&mut comm, true).await?),
    ];
    #[cfg(feature = "candle")]
    times.push(("DataParallel::average", through_candle(&mut comm).await?));
    let count: usize = shapes().iter().map(|shape| shape.iter().product::<usize>()).sum();
    for (way, time) in times.drain(..).filter(|_| comm.rank() == 0) {
        println!("{count} parameters, {} ranks, {way}: {time:.1?}", comm.size());
    }
    Ok(comm.close().await?)
}

/// Each rank's gradient is its number plus one, everywhere.
fn check(comm: &Comm, means: &[f32]) -> Result<()> {
    let expected = (comm.size() + 1) as f32 / 2.0;
    ensure!(means.iter().all(|mean| (mean - expected).abs() < 1e-4), "a mean is wrong");
    Ok(())
}

async fn framework_free(comm: &mut Comm, copies: bool) -> Result<Duration> {
    let parameters =
        shapes().into_iter().enumerate().map(|(it, shape)| Parameter::new(it.to_string(), shape));
    let mut gradients = Gradients::register(comm, parameters, Options::default()).await?;
    let mut own = Vec::from_iter(shapes().iter().map(|shape| vec![0.0; shape.iter().product()]));
    median_of(comm, async |comm| {
        for (parameter, own) in own.iter_mut().enumerate() {
            if copies { own } else { gradients.in_place(parameter)? }
                .fill(comm.rank() as f32 + 1.0);
        }
        comm.barrier().await?;
        let start = Instant::now();
        for (parameter, own) in own.iter().enumerate().rev() {
            if copies { gradients.hand_over(parameter, own) } else { gradients.ready(parameter) }?;
        }
        let pieces = gradients.finish()?.try_concat().await?;
        let time = start.elapsed();
        pieces.iter().try_for_each(|piece| check(comm, piece.gradient))?;
        Ok(time)
    })
    .await
}

#[cfg(feature = "candle")]
async fn through_candle(comm: &mut Comm) -> Result<Duration> {
    use candle_core::{DType, Device, Tensor};
    use candle_nn::{Init, SGD, VarMap};
    use unisono::train::candle::DataParallel;

    let map = VarMap::new();
    for (number, shape) in shapes().into_iter().enumerate() {
        map.get(shape, &format!("{number:02}"), Init::Const(0.0), DType::F32, &Device::Cpu)?;
    }
    let mut optimizer = DataParallel::<SGD>::new(comm, &map, 0.1).await?;
    let sums = map.all_vars().iter().map(|it| it.sum_all()).collect::<Result<Vec<_>, _>>()?;
    let loss = (Tensor::stack(&sums, 0)?.sum_all()? * (comm.rank() + 1) as f64)?;
    median_of(comm, async |comm| {
        optimizer.accumulate(&loss)?;
        comm.barrier().await?;
        let start = Instant::now();
        let means = optimizer.average().await?;
        let time = start.elapsed();
        for variable in map.all_vars() {
            check(comm, &means.get(&variable).expect("each has one").flatten_all()?.to_vec1()?)?;
        }
        Ok(time)
    })
    .await
}
