//! Collectives on tensors that are enqueued, and checked afterwards.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{Init, SGD, VarMap};
use unisono::train::Options;
use unisono::train::candle::{DataParallel, TensorParallel, team_error};
use unisono::{Comm, Error, Reduce};

use super::{assert_like, random, values};
use crate::assert_says;

on_each_device! {
    a_step_gives_the_values_and_gradients_of_calls_that_wait: [1, 3],
    a_step_reports_ranks_that_differ_in_a_shape_and_the_team_goes_on: [2],
    a_step_gives_no_result_once_a_rank_is_lost: [2],
    a_completion_may_be_awaited: [2],
    shards_take_the_collectives_without_counts: [2, 3],
}

async fn a_step_gives_the_values_and_gradients_of_calls_that_wait(
    comm: Comm,
    device: Device,
) -> Result<()> {
    let team = TensorParallel::new(comm);
    let input = Var::from_tensor(&random(0, &[6, 6], &device)?)?;
    let weights = random(1 + team.rank(), &[6, 6], &device)?;
    let pass = || {
        let mut rows = input.as_tensor().clone();
        for _ in 0..4 {
            rows = team.sum(&team.replicate(&rows)?.matmul(&weights)?)?.tanh()?;
            let own = team.reduce_scatter(&team.replicate(&rows)?.matmul(&weights)?, 0)?;
            rows = team.gather(&team.alltoall(&own, 1, 0)?.tanh()?, 1)?;
        }
        Ok([rows.sum_all()?.backward()?.get(&input).unwrap().clone(), rows])
    };
    let expected = pass()?;
    // In the second round, only rank 0 enqueues.
    for is_step in [true, team.rank() == 0] {
        let got = if is_step { team.step(pass)? } else { pass()? };
        got.iter().zip(&expected).for_each(|(got, expected)| assert_like(got, expected, 1e-5));
    }
    Ok(())
}

async fn a_step_reports_ranks_that_differ_in_a_shape_and_the_team_goes_on(
    comm: Comm,
    device: Device,
) -> Result<()> {
    let (team, ones) = (TensorParallel::new(comm), Tensor::ones((2, 3), DType::F32, &device)?);
    let odd = if team.rank() == 1 { ones.t()? } else { ones.clone() };
    team.sum(&ones)?;
    let error = team.step(|| team.sum(&odd).and_then(|_| team.sum(&ones))).unwrap_err();
    assert_says(error, &["[2, 3]", "[3, 2]"]);
    assert_eq!(values(&team.step(|| team.sum(&ones))?), [team.size() as f32; 6]);
    Ok(())
}

async fn a_step_gives_no_result_once_a_rank_is_lost(comm: Comm, device: Device) -> Result<()> {
    let (team, ones) = (TensorParallel::new(comm), Tensor::ones(9, DType::F32, &device)?);
    team.sum(&ones)?;
    if team.rank() != 1 {
        let error = team.step(|| team.sum(&team.sum(&ones)?)?.to_vec1::<f32>()).unwrap_err();
        assert!(matches!(team_error(&error), Some(Error::PeerLost { rank: 1, .. })), "{error}");
    }
    Ok(())
}

async fn a_completion_may_be_awaited(mut comm: Comm, device: Device) -> Result<()> {
    let mut sum =
        comm.allreduce_tensor(&Tensor::ones(5, DType::F32, &device)?, Reduce::Sum).await?;
    let mut completions = Vec::new();
    for _ in 0..3 {
        let (next, completion) = comm.allreduce_tensor(&sum, Reduce::Sum).enqueued()?;
        sum = next;
        completions.push(completion);
    }
    futures::future::try_join_all(completions).await?;
    assert_eq!(values(&sum), [comm.size().pow(4) as f32; 5]);
    Ok(())
}

/// On a GPU that holds even for a bucket that the ranks cannot share evenly.
async fn shards_take_the_collectives_without_counts(mut comm: Comm, device: Device) -> Result<()> {
    let (map, len) = (VarMap::new(), if device.is_cuda() { 1001 } else { 1002 });
    let weights = map.get(len, "weights", Init::Const(0.0), DType::F32, &device)?;
    let options = Options::default().sharded(true);
    let mut optimizer = DataParallel::<SGD>::with_options(&mut comm, &map, 1.0, options).await?;
    let slopes = Tensor::arange(0_f32, len as f32, &device)?;
    for _ in 0..3 {
        optimizer.backward_step(&(&weights * &slopes)?.sum_all()?).await?;
    }
    assert_like(&weights, &(slopes * -3.0)?, 1e-3);
    let ran = comm.stats().algorithms;
    let has_run = |name: &str| ran.keys().any(|it| it.starts_with(name));
    assert!(has_run("reduce_scatter=") && !has_run("reduce_scatterv="), "{ran:?}");
    Ok(())
}
