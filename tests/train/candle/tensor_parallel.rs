//! Gradients through collectives, against those of the same function on one rank.

use candle_core::{Device, Result, Tensor, Var};
use unisono::train::candle::{TensorParallel, team_error};
use unisono::{Comm, Error};

use super::{assert_like, random};
use crate::{assert_says, ranks};

on_each_device! {
    gradients_are_those_of_one_rank: [1, 2, 3],
    a_lost_rank_shows_through_backward: [2],
}

async fn gradients_are_those_of_one_rank(comm: Comm, device: Device) -> Result<()> {
    let (team, mut variables) = (TensorParallel::new(comm), Vec::new());
    for (seed, shape) in [[6, 4], [4, 12], [12, 6], [6, 6]].iter().enumerate() {
        variables.push(Var::from_tensor(&random(seed, shape, &device)?)?);
    }
    let [input, first, second, target] = &variables[..] else { unreachable!() };
    let alone = input.matmul(first)?.tanh()?.matmul(second)?.tanh()?;

    let layers = |input: Tensor| {
        input.matmul(&team.split(first, 1)?)?.tanh()?.matmul(&team.split(second, 0)?)
    };
    let by_layer = team.sum(&layers(team.replicate(input)?)?)?.tanh()?;
    let rows = team.reduce_scatter(&layers(team.allgather(&team.split(input, 0)?, 0)?)?, 0)?;
    let by_row_too = team.gather(&team.alltoall(&rows, 1, 0)?.tanh()?, 1)?;

    let backward = |output: &Tensor| (output * target.as_tensor())?.sum_all()?.backward();
    let expected = backward(&alone)?;
    for output in [by_layer, by_row_too] {
        assert_like(&output, &alone, 1e-5);
        let got = backward(&output)?;
        for variable in &variables {
            assert_like(got.get(variable).unwrap(), expected.get(variable).unwrap(), 1e-5);
        }
    }
    Ok(())
}

async fn a_lost_rank_shows_through_backward(comm: Comm, device: Device) -> Result<()> {
    if comm.rank() != 1 {
        let input = Var::from_tensor(&random(0, &[3], &device)?)?;
        let error = TensorParallel::new(comm).replicate(&input)?.sum_all()?.backward().unwrap_err();
        assert!(matches!(team_error(&error), Some(Error::PeerLost { .. })), "{error}");
    }
    Ok(())
}

#[test]
fn a_thread_that_holds_the_team_is_told_so_and_does_not_wait_for_itself() {
    ranks(2, async |comm| {
        let team = TensorParallel::new(comm);
        let term = |rank: usize| Tensor::new(rank as f32 + 1.0, &Device::Cpu).unwrap();
        let error = team.sum(&term(team.comm().rank())).unwrap_err();
        assert_says(error, &["holds its `comm()`"]);
        assert_eq!(team.sum(&term(team.rank())).unwrap().to_scalar::<f32>().unwrap(), 3.0);
    });
}

#[test]
fn rank_and_size_follow_a_team_that_is_replaced() {
    ranks(2, async |mut comm| {
        let alone = comm.split(comm.rank() as u32, 0).await.unwrap();
        let team = TensorParallel::new(comm);
        *team.comm() = alone;
        assert_eq!((team.rank(), team.size()), (0, 1));
    });
}

#[test]
fn a_graph_from_before_the_team_was_replaced_has_no_backward_pass() {
    ranks(2, async |mut comm| {
        let alone = comm.split(comm.rank() as u32, 0).await.unwrap();
        let team = TensorParallel::new(comm);
        let input = Var::from_tensor(&random(0, &[3], &Device::Cpu).unwrap()).unwrap();
        let loss = || team.replicate(&input).unwrap().sum_all().unwrap();
        let earlier = loss();
        *team.comm() = alone;
        assert_says(earlier.backward().unwrap_err(), &["forward pass again"]);
        loss().backward().unwrap();
    });
}

#[test]
fn a_backward_pass_does_not_pair_with_another_ranks_forward_pass() {
    ranks(2, async |comm| {
        let team = TensorParallel::new(comm);
        let input = Var::from_tensor(&random(0, &[3], &Device::Cpu).unwrap()).unwrap();
        let forward = || team.sum(&team.replicate(&input)?)?.sum_all();
        let loss = forward().unwrap();
        let next = if team.rank() == 0 { loss.backward().map(drop) } else { forward().map(drop) };
        assert_says(next.unwrap_err(), &["disagree", "in `backward`"]);
    });
}
