//! `Gradients`, against the same steps taken with plain arithmetic.

use common::{ALL_LAYOUTS, jobs};
use futures::{FutureExt, StreamExt, TryStreamExt};
use unisono::train::{Compression, Float, Gradients, Options, Parameter};
use unisono::{Comm, Error, Reduce, bf16, f16};

use crate::{assert_close, assert_says, noise, on_hosts, ranks};

const LENGTHS: [usize; 7] = [300, 1, 0, 17, 2000, 5, 64];
const STEPS: u64 = 4;

pub async fn register<T: Float>(
    comm: &mut Comm,
    lengths: &[usize],
    options: Options,
) -> Gradients<T> {
    let parameters =
        lengths.iter().enumerate().map(|(it, &len)| Parameter::new(format!("p{it}"), [len]));
    Gradients::register(comm, parameters, options).await.unwrap()
}

/// Ends a step, and gives each parameter's mean, or none.
pub async fn means<T: Float>(
    gradients: &mut Gradients<T>,
) -> unisono::Result<Vec<(usize, Vec<T>)>> {
    let pieces = gradients.finish()?.try_concat().await?;
    Ok(pieces.into_iter().map(|it| (it.parameter, it.gradient.to_vec())).collect())
}

/// A rank's micro-batches for a parameter: none, one or two. Nobody has any for one of them.
fn terms(step: u64, rank: usize, parameter: usize) -> Vec<Vec<f32>> {
    let seed = step * 1000 + (rank * 10 + parameter) as u64;
    let count =
        if parameter as u64 == step + 3 { 0 } else { fastrand::Rng::with_seed(seed).u64(..3) };
    (0..count).map(|term| noise(2 * seed + term, LENGTHS[parameter])).collect()
}

fn first_weights(rank: usize) -> Vec<Vec<f32>> {
    LENGTHS.iter().map(|&len| noise(rank as u64, len)).collect()
}

/// With momentum, so that a step with a zero gradient differs from one without a gradient.
fn update(weights: &mut [f32], velocity: &mut [f32], gradient: &[f32]) {
    for ((weight, velocity), gradient) in weights.iter_mut().zip(velocity).zip(gradient) {
        *velocity = 0.9 * *velocity + gradient;
        *weight -= *velocity;
    }
}

fn limit(step: u64) -> f64 {
    [1.0, 1e6][step as usize % 2]
}

/// The weights, the velocities and the norms.
fn alone(size: usize) -> [Vec<f32>; 3] {
    let (mut weights, mut norms) = (first_weights(size - 1), Vec::new());
    let mut velocities = LENGTHS.map(|len| vec![0.0; len]);
    for step in 0..STEPS {
        let means = Vec::from_iter((0..LENGTHS.len()).filter_map(|parameter| {
            let all = (0..size).flat_map(|rank| terms(step, rank, parameter));
            let sum = all.reduce(|sum, term| sum.iter().zip(term).map(|(a, b)| a + b).collect())?;
            Some((parameter, Vec::from_iter(sum.iter().map(|it| it / size as f32))))
        }));
        let norm = means.iter().flat_map(|it| &it.1).map(|it| it * it).sum::<f32>().sqrt();
        for (parameter, mean) in means {
            let clipped =
                Vec::from_iter(mean.iter().map(|it| it * (limit(step) as f32 / norm).min(1.0)));
            update(&mut weights[parameter], &mut velocities[parameter], &clipped);
        }
        norms.push(norm);
    }
    [weights.concat(), velocities.concat(), norms]
}

async fn learns_what_one_rank_does(comm: &mut Comm, options: Options) -> usize {
    let (rank, size) = (comm.rank(), comm.size());
    let mut gradients = register(comm, &LENGTHS, options).await;
    let (mut weights, mut norms) = (first_weights(rank), Vec::new());
    gradients.broadcast(&mut weights, size - 1).await.unwrap();
    let mut velocities =
        Vec::from_iter((0..LENGTHS.len()).map(|it| vec![0.0; gradients.own(it).len()]));
    let mut random = fastrand::Rng::with_seed(rank as u64);
    for step in 0..STEPS {
        let mut order = Vec::from_iter(0..LENGTHS.len());
        random.shuffle(&mut order);
        let (mut loss, aside) = (None, random.usize(..order.len()));
        for parameter in order {
            for term in terms(step, rank, parameter) {
                if random.bool() {
                    gradients.add(parameter, &term).unwrap();
                } else {
                    let sum = gradients.in_place(parameter).unwrap();
                    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
                }
            }
            if random.u8(..4) > 0 {
                gradients.ready(parameter).unwrap();
            }
            if parameter == aside {
                loss = Some(comm.allreduce(vec![1], Reduce::Sum));
            }
        }
        let mut buckets = gradients.finish().unwrap();
        norms.push(buckets.clip(limit(step)).await.unwrap() as f32);
        for it in buckets.try_concat().await.unwrap() {
            update(
                &mut weights[it.parameter][it.range],
                &mut velocities[it.parameter],
                it.gradient,
            );
        }
        gradients.allgather(&mut weights).await.unwrap();
        assert_eq!(loss.unwrap().await.unwrap(), [size]);
    }

    let mut whole = LENGTHS.map(|len| vec![f32::NAN; len]);
    for (parameter, velocity) in velocities.iter().enumerate() {
        whole[parameter][gradients.own(parameter)].copy_from_slice(velocity);
    }
    gradients.allgather(&mut whole).await.unwrap();
    let got = [weights.concat(), whole.concat(), norms];
    got.iter().zip(alone(size)).for_each(|(got, expected)| assert_close(got, &expected, 1e-4));
    assert!(comm.allgather_value(&got).await.unwrap().iter().all(|theirs| *theirs == got));
    velocities.iter().map(Vec::len).sum()
}

async fn learns_in_every_way(mut comm: Comm) {
    let total: usize = LENGTHS.iter().sum();
    for bytes in [0, 1300, usize::MAX] {
        let options = Options::default().bucket_bytes(bytes);
        assert_eq!(learns_what_one_rank_does(&mut comm, options).await, total);
        let state = learns_what_one_rank_does(&mut comm, options.sharded(true)).await;
        assert!(state <= total / comm.size() + LENGTHS.len());
        assert_eq!(comm.allreduce(vec![state], Reduce::Sum).await.unwrap(), [total]);
    }
}

#[test]
fn threads_learn_what_one_rank_does() {
    for size in [1, 2, 5, 8] {
        ranks(size, learns_in_every_way);
    }
}

#[test]
fn processes_learn_what_one_rank_does() {
    jobs([3]).variants(ALL_LAYOUTS).run(learns_in_every_way);
}

#[test]
fn a_bucket_starts_when_it_fills_and_arrives_before_the_later_ones() {
    ranks(2, async |mut comm| {
        let mut gradients = register(&mut comm, &[4, 4], Options::default().bucket_bytes(8)).await;
        let value = [bf16::from_f32(2.0 * comm.rank() as f32); 4];
        gradients.hand_over(1, &value).unwrap();
        if comm.rank() == 1 {
            // Rank 0 lets this rank go on only once it has the first bucket.
            comm.barrier().await.unwrap();
        }
        gradients.hand_over(0, &value).unwrap();
        let mut buckets = gradients.finish().unwrap();
        for parameter in [1, 0] {
            let bucket = buckets.try_next().await.unwrap().unwrap();
            assert_eq!(
                (bucket[0].parameter, &*bucket[0].gradient),
                (parameter, &[bf16::ONE; 4][..])
            );
            if (comm.rank(), parameter) == (0, 1) {
                comm.barrier().await.unwrap();
            }
        }
        assert!(buckets.next().await.is_none());
    });
}

#[test]
fn buckets_are_used_again_and_a_dropped_step_leaves_no_trace() {
    ranks(2, async |mut comm| {
        let mut gradients = register::<f64>(&mut comm, &[3, 2], Options::default()).await;
        let mut addresses = Vec::new();
        for step in 0..4 {
            addresses.push(gradients.in_place(0).unwrap().as_ptr());
            gradients.hand_over(0, &[f64::from(step); 3]).unwrap();
            if (step, comm.rank()) == (2, 1) {
                drop(gradients.finish().unwrap());
            } else {
                assert_eq!(means(&mut gradients).await.unwrap(), [(0, vec![f64::from(step); 3])]);
            }
        }
        assert_eq!(addresses[..3], [addresses[0]; 3]);
        assert_eq!(means(&mut gradients).await.unwrap(), []);
    });
}

#[test]
fn an_overflow_on_one_rank_shows_in_every_norm() {
    ranks(3, async |mut comm| {
        let mut gradients = register(&mut comm, &[9], Options::default().sharded(true)).await;
        for (value, norm) in [(f32::INFINITY, f64::INFINITY), (3e38, 1e38)] {
            if comm.rank() == 1 {
                gradients.in_place(0).unwrap()[8] = value;
            }
            let got = gradients.finish().unwrap().clip(1.0).await.unwrap();
            assert_eq!(got as f32, norm as f32);
        }
    });
}

#[test]
fn ranks_that_register_differently_are_told_how() {
    ranks(3, async |mut comm| {
        let (a, b) = (Parameter::new("a", [2, 3]), Parameter::new("b", [4]));
        let plain = Options::default();
        for (odd, options, words) in [
            (vec![b.clone(), a.clone()], plain, ["0 as \"a\"", "0 as \"b\""]),
            (vec![Parameter::new("a", [3, 2]), b.clone()], plain, ["[2, 3]", "[3, 2]"]),
            (vec![a.clone()], plain, ["1 as \"b\"", "nothing after parameter 0"]),
            (vec![a.clone(), b.clone()], plain.sharded(true), ["sharded: false", "sharded: true"]),
        ] {
            let (list, options) =
                if comm.rank() == 2 { (odd, options) } else { (vec![a.clone(), b.clone()], plain) };
            let error = Gradients::<f32>::register(&mut comm, list, options).await.unwrap_err();
            assert!(matches!(error, Error::Mismatch { ranks: [0, 2], .. }), "{error}");
            assert_says(error, &words);
        }
        let huge = Parameter::new("huge", [usize::MAX, 2]);
        let large = Parameter::new("large", [1 << 45]);
        for (list, word) in [
            (vec![], "no parameters"),
            (vec![a.clone(), a], "twice"),
            (vec![huge], "huge"),
            (vec![large], "memory"),
        ] {
            assert_says(
                Gradients::<f32>::register(&mut comm, list, plain).await.unwrap_err(),
                &[word],
            );
        }
    });
}

#[test]
fn a_bad_argument_changes_nothing() {
    ranks(2, async |mut comm| {
        let mut gradients = register(&mut comm, &[2, 1], Options::default().bucket_bytes(0)).await;
        let mut weights = [vec![0.0_f32; 2], vec![0.0; 2]];
        assert_says(gradients.broadcast(&mut weights, 0).await.unwrap_err(), &["\"p1\"", "got 2"]);
        assert_says(gradients.broadcast(&mut weights[..1], 0).await.unwrap_err(), &["1 tensors"]);
        weights[1].pop();
        assert_says(gradients.broadcast(&mut weights, 2).await.unwrap_err(), &["root"]);

        assert_says(gradients.add(2, &[1.0]).unwrap_err(), &["no parameter 2"]);
        assert_says(gradients.hand_over(0, &[1.0]).unwrap_err(), &["\"p0\"", "Give 2"]);
        gradients.hand_over(1, &[1.0]).unwrap();
        assert_says(gradients.hand_over(1, &[1.0]).unwrap_err(), &["already ready"]);
        assert_says(gradients.allgather(&mut weights).await.unwrap_err(), &["after `finish`"]);

        let mut buckets = gradients.finish().unwrap();
        assert_says(buckets.clip(f64::NAN).await.unwrap_err(), &["above zero"]);
        assert_says(buckets.clip(1.0 + comm.rank() as f64).await.unwrap_err(), &["of 1", "of 2"]);
        assert_eq!(buckets.try_next().await.unwrap().unwrap()[0].gradient, [1.0]);
        assert_says(buckets.clip(1.0).await.unwrap_err(), &["Clip first"]);
    });
}

#[test]
fn the_survivors_of_a_loss_register_again() {
    ranks(3, async |mut comm| {
        let mut gradients =
            register::<f32>(&mut comm, &[1, 1], Options::default().bucket_bytes(0)).await;
        if comm.rank() == 0 {
            return;
        }
        for _ in 0..2 {
            let mut buckets = gradients.finish().unwrap();
            assert!(matches!(buckets.clip(1.0).await, Err(Error::PeerLost { rank: 0, .. })));
            assert!(matches!(buckets.next().await, Some(Err(Error::PeerLost { rank: 0, .. }))));
            assert!(buckets.next().await.is_none());
        }
        comm = comm.shrink().await.unwrap();
        // In a task, which shows that the futures are `Send`.
        let task = tokio::spawn(async move {
            let mut gradients = register(&mut comm, &[1], Options::default()).await;
            gradients.broadcast(&mut [[0.0]], 0).await.unwrap();
            gradients.hand_over(0, &[comm.rank() as f32]).unwrap();
            means(&mut gradients).await.unwrap()
        });
        assert_eq!(task.await.unwrap(), [(0, vec![0.5])]);
    });
}

/// The mean of a step in which each rank adds `terms` one after another.
async fn sum_of<T: Float>(gradients: &mut Gradients<T>, terms: &[T]) -> T {
    terms.iter().for_each(|&term| gradients.add(0, &[term]).unwrap());
    means(gradients).await.unwrap()[0].1[0]
}

#[test]
fn micro_batches_of_narrow_floats_add_up_in_f32() {
    ranks(2, async |mut comm| {
        let mut gradients = register(&mut comm, &[1], Options::default()).await;
        let (small, third) = (bf16::from_f32(1.0 / 512.0), bf16::from_f32(0.3));
        assert_eq!(sum_of(&mut gradients, &[small; 512]).await, bf16::ONE);
        let rounded_once = bf16::from_f32(128.0 * third.to_f32());
        assert_eq!(sum_of(&mut gradients, &[third; 128]).await, rounded_once);

        // What rounding leaves over in one step stays out of the next.
        assert_eq!(sum_of(&mut gradients, &[bf16::ONE, small]).await, bf16::ONE);
        assert_eq!(sum_of(&mut gradients, &[bf16::ONE, -bf16::ONE]).await, bf16::ZERO);

        let mut gradients = register(&mut comm, &[1], Options::default()).await;
        assert_eq!(sum_of(&mut gradients, &[f16::ONE; 4096]).await.to_f32(), 4096.0);
        assert_eq!(sum_of(&mut gradients, &[f16::MAX, f16::MAX, f16::MIN]).await, f16::MAX);
    });
}

#[test]
fn a_narrow_sum_can_be_read_and_changed_in_place_between_micro_batches() {
    ranks(1, async |mut comm| {
        let mut gradients = register(&mut comm, &[2], Options::default()).await;
        for count in 1..=1000 {
            gradients.add(0, &[bf16::ONE; 2]).unwrap();
            let sum = gradients.in_place(0).unwrap();
            assert_eq!(sum[0], bf16::from_f32(count as f32));
            if count == 997 {
                sum[1] = bf16::ZERO;
            }
        }
        assert_eq!(means(&mut gradients).await.unwrap()[0].1, [1000.0, 3.0].map(bf16::from_f32));
    });
}

#[test]
fn a_rank_that_drops_its_part_of_clipping_gets_no_unclipped_gradient() {
    ranks(2, async |mut comm| {
        let mut gradients = register(&mut comm, &[1], Options::default()).await;
        gradients.hand_over(0, &[8.0_f32]).unwrap();
        let mut buckets = gradients.finish().unwrap();
        buckets.clip(f64::INFINITY).await.unwrap();
        if comm.rank() == 0 {
            assert!(buckets.clip(1.0).now_or_never().is_none());
        }
        comm.barrier().await.unwrap();
        match comm.rank() {
            0 => assert_says(buckets.try_next().await.unwrap_err(), &["clip", "dropped"]),
            _ => assert_eq!(buckets.clip(1.0).await.unwrap(), 8.0),
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn the_calls_after_a_dropped_registration_do_not_pair_with_the_rest_of_it() {
    ranks(2, async |mut comm| {
        let mut team = comm.duplicate().await.unwrap();
        let (list, options) = ([Parameter::new("a", [1])], Options::default());
        let error = if comm.rank() == 0 {
            assert!(Gradients::<f32>::register(&mut team, list, options).now_or_never().is_none());
            comm.barrier().await.unwrap();
            team.duplicate().await.unwrap_err()
        } else {
            comm.barrier().await.unwrap();
            Gradients::<f32>::register(&mut team, list, options).await.unwrap_err()
        };
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        comm.barrier().await.unwrap();
    });
}

#[test]
fn no_step_follows_a_dropped_exchange_of_weights() {
    ranks(2, async |mut comm| {
        let mut gradients = register(&mut comm, &[2], Options::default().sharded(true)).await;
        if comm.rank() == 0 {
            assert!(gradients.allgather(&mut [[0.0_f32; 2]]).now_or_never().is_none());
            assert_says(gradients.finish().unwrap_err(), &["weights may differ"]);
        }
        let _ = comm.barrier().await;
    });
}

#[test]
fn buckets_from_before_a_shrink_take_no_further_step() {
    let plain = Options::default();
    for options in [plain, plain.sharded(true), plain.compression(Compression::Int8)] {
        on_hosts("ab", async move |mut comm| {
            let mut gradients = register::<f32>(&mut comm, &[2], options).await;
            // No rank ends the team while another still registers.
            let _ = comm.barrier().await;
            let mut comm = comm.shrink().await.unwrap();
            assert!(means(&mut gradients).await.is_err());
            assert!(gradients.join(Some(())).await.is_err());
            comm.barrier().await.unwrap();
        });
    }
}
