//! Ranks with different numbers of batches, against plain arithmetic over those that have one.

use futures::{FutureExt, TryStreamExt};
use unisono::train::{Compression, Float, Options};
use unisono::{Comm, Error, bf16, f16};

use crate::gradients::{means, register};
use crate::{assert_close, assert_says, noise, on_hosts, ranks};

/// By rank. The first rank has none, and the longest is not the last.
pub const BATCHES: [usize; 4] = [0, 3, 7, 4];
const LENGTHS: [usize; 2] = [300, 7];

/// Each way to exchange gradients, and how far it may move a weight.
pub fn exchanges() -> impl Iterator<Item = (Options, f32)> {
    let compressions =
        [(None, 1e-4), (Some(Compression::Bf16), 0.02), (Some(Compression::Int8), 0.02)];
    compressions.into_iter().flat_map(|(compression, tolerance)| {
        let options = Options::default().bucket_bytes(0).compression(compression);
        [false, true].map(|is_sharded| (options.sharded(is_sharded), tolerance))
    })
}

/// For each step of `micro_batches`: the numbers of all its batches, and how many ranks have one.
pub fn steps(micro_batches: usize) -> impl Iterator<Item = (Vec<usize>, usize)> {
    (0..7).step_by(micro_batches).map(move |first| {
        let all = (0..BATCHES.len()).flat_map(|it| batches(it).skip(first).take(micro_batches));
        (all.collect(), BATCHES.iter().filter(|&&count| count > first).count())
    })
}

/// The numbers of a rank's batches.
pub fn batches(rank: usize) -> impl Iterator<Item = usize> {
    (0..BATCHES[rank]).map(move |index| 10 * rank + index)
}

fn gradient(batch: usize, parameter: usize) -> Vec<f32> {
    noise((2 * batch + parameter) as u64, LENGTHS[parameter])
}

/// Two epochs, with a call of `join` for each micro-batch.
async fn train(
    comm: &mut Comm,
    options: Options,
    micro_batches: usize,
) -> unisono::Result<Vec<f32>> {
    let mut gradients = register(comm, &LENGTHS, options).await;
    let mut weights = LENGTHS.map(|len| vec![0.0; len]);
    for _ in 0..2 {
        let (mut batches, mut count, mut has_ended) = (batches(comm.rank()), 0, false);
        while !has_ended {
            match gradients.join(batches.next()).await? {
                None => has_ended = true,
                Some(joined) => {
                    let expected = BATCHES.iter().filter(|&&it| it > count).count();
                    assert_eq!(joined.ranks_with_data, expected);
                    if let Some(batch) = joined.batch {
                        (0..2).try_for_each(|it| gradients.add(it, &gradient(batch, it)))?;
                    }
                    count += 1;
                }
            }
            if count % micro_batches == 0 || has_ended {
                for piece in gradients.finish()?.try_concat().await? {
                    let own = weights[piece.parameter][piece.range].iter_mut();
                    own.zip(piece.gradient).for_each(|(weight, mean)| *weight -= *mean);
                }
                gradients.allgather(&mut weights).await?;
            }
        }
    }
    Ok(weights.concat())
}

#[test]
fn a_mean_is_over_the_ranks_with_data_and_all_end_with_the_same_weights() {
    on_hosts("aabb", async |mut comm| {
        // In a task, which shows that the futures are `Send`.
        let task = tokio::spawn(async move {
            for micro_batches in [1, 2] {
                let mut expected = vec![0.0; LENGTHS.iter().sum()];
                for (batches, ranks) in steps(micro_batches) {
                    for batch in batches {
                        let terms = [gradient(batch, 0), gradient(batch, 1)].concat();
                        let pairs = expected.iter_mut().zip(terms);
                        pairs.for_each(|(weight, term)| *weight -= 2.0 * term / ranks as f32);
                    }
                }
                for (options, tolerance) in Vec::from_iter(exchanges()) {
                    let own = train(&mut comm, options, micro_batches).await.unwrap();
                    assert_close(&own, &expected, 5.0 * tolerance);
                    assert!(comm.allgather_value(&own).await.unwrap().iter().all(|it| *it == own));
                }
            }
        });
        task.await.unwrap();
    });
}

async fn arrives_unchanged<T: Float + PartialEq + std::fmt::Debug>(comm: &mut Comm, all: Vec<T>) {
    let mut gradients = register(comm, &[all.len()], Options::default()).await;
    let joined = gradients.join((comm.rank() == 1).then_some(&all)).await.unwrap().unwrap();
    joined.batch.into_iter().for_each(|batch| gradients.hand_over(0, batch).unwrap());
    assert_eq!(means(&mut gradients).await.unwrap(), [(0, all)]);
}

#[test]
fn the_narrow_gradient_of_the_only_rank_with_data_arrives_unchanged() {
    ranks(3, async |mut comm| {
        arrives_unchanged(&mut comm, (0..0x7c00).map(f16::from_bits).collect()).await;
        arrives_unchanged(&mut comm, (0..0x7f80).map(bf16::from_bits).collect()).await;
    });
}

#[test]
fn a_step_after_the_last_join_counts_all_ranks_again() {
    ranks(2, async |mut comm| {
        let mut gradients = register(&mut comm, &[1], Options::default()).await;
        let mut batches = (comm.rank() == 0).then_some([4.0_f32]).into_iter();
        while let Some(joined) = gradients.join(batches.next()).await.unwrap() {
            match joined.batch {
                Some(batch) => gradients.hand_over(0, &batch).unwrap(),
                None => {
                    assert_says(gradients.add(0, &[1.0]).unwrap_err(), &["no batch"]);
                    assert_says(gradients.in_place(0).unwrap_err(), &["no batch"]);
                }
            }
            assert_eq!(means(&mut gradients).await.unwrap(), [(0, vec![4.0])]);
        }
        if comm.rank() == 1 {
            gradients.hand_over(0, &[4.0]).unwrap();
        }
        assert_eq!(means(&mut gradients).await.unwrap(), [(0, vec![2.0])]);

        gradients.ready(0).unwrap();
        assert_says(gradients.join(Some(())).await.unwrap_err(), &["`finish`"]);
    });
}

#[test]
fn a_rank_without_data_that_leaves_out_the_step_gets_a_mismatch() {
    ranks(2, async |mut comm| {
        let mut gradients = register::<f32>(&mut comm, &[2], Options::default()).await;
        let joined = gradients.join((comm.rank() == 0).then_some(())).await.unwrap().unwrap();
        let error = match joined.batch {
            Some(()) => means(&mut gradients).await.unwrap_err(),
            None => gradients.join(None::<()>).await.unwrap_err(),
        };
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        let _ = comm.barrier().await;
    });
}

#[test]
fn no_step_follows_a_dropped_join() {
    ranks(2, async |mut comm| {
        let mut gradients = register::<f32>(&mut comm, &[1], Options::default()).await;
        if comm.rank() == 0 {
            assert!(gradients.join(Some(())).now_or_never().is_none());
            assert_says(gradients.finish().unwrap_err(), &["`join` was dropped"]);
        }
        let _ = comm.barrier().await;
    });
}
