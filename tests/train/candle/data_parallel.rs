//! `DataParallel`, against candle's optimisers on one rank with the whole batch.

use std::collections::{BTreeMap, HashMap};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, SGD, VarMap};
use futures::{FutureExt, TryStreamExt};
use unisono::Comm;
use unisono::train::candle::DataParallel;
use unisono::train::{Compression, Options, Sampler};

use super::{assert_like, random, sum, values};
use crate::{assert_says, join, on_hosts, ranks};

on_each_device! {
    adam_learns_what_it_does_on_one_rank: [1, 2, 5],
    the_mean_loss_of_an_empty_share_spoils_nothing: [3],
    buckets_can_be_applied_as_they_come: [3],
    sharded_state_can_be_divided_and_gathered: [1, 3],
    micro_batches_of_narrow_floats_add_up_in_f32: [2],
    narrow_gradients_are_clipped_in_f32: [2],
    a_narrow_mean_is_over_the_ranks_with_data: [3],
}

const SAMPLES: usize = 12;
const BATCH: usize = 4;

struct Model {
    map: VarMap,
    named: BTreeMap<&'static str, Var>,
}

impl Model {
    fn new(seed: usize, device: &Device) -> Result<Model> {
        let mut named = BTreeMap::new();
        for (name, shape, dtype) in [
            ("first", &[5, 40][..], DType::F32),
            ("bias", &[40], DType::F32),
            ("second", &[40, 1], DType::F64),
            ("rare", &[], DType::F32),
            ("statistic", &[3], DType::F32),
            ("count", &[2], DType::U32),
        ] {
            let values = (random(seed + name.len(), shape, device)?.abs()?
                * [0.2, 99.0][dtype.is_int() as usize])?;
            named.insert(name, Var::from_tensor(&values.to_dtype(dtype)?)?);
        }
        let map = VarMap::new();
        let tied = ("tied".to_owned(), named["first"].clone());
        map.data()
            .lock()
            .unwrap()
            .extend(named.iter().map(|(name, it)| (name.to_string(), it.clone())).chain([tied]));
        Ok(Model { map, named })
    }

    /// Only one sample gives `rare` a gradient, and none gives `statistic` one.
    fn loss(&self, sample: usize) -> Result<Tensor> {
        let get = |name| self.named[name].as_tensor();
        let input = random(100 + sample, &[1, 5], get("first").device())?;
        let hidden = input.matmul(get("first"))?.broadcast_add(get("bias"))?.tanh()?;
        let output =
            hidden.to_dtype(DType::F64)?.matmul(get("second"))?.to_dtype(DType::F32)?.sum_all()?;
        if sample == 0 { (output + get("rare"))?.sqr() } else { output.sqr() }
    }

    #[track_caller]
    fn assert_like(&self, other: &Model, tolerance: f32) {
        for (name, variable) in &self.named {
            assert_like(variable, &other.named[name], tolerance);
        }
    }

    fn values(&self) -> Vec<f32> {
        self.named.values().flat_map(|it| values(it)).collect()
    }
}

fn clip(model: &Model, gradients: &mut GradStore, limit: f32) -> Result<f32> {
    let all = model.named.values().filter_map(|it| gradients.get(it)).flat_map(values);
    let norm = all.map(|it| it * it).sum::<f32>().sqrt();
    for variable in model.named.values() {
        if let Some(gradient) = gradients.remove(variable) {
            gradients.insert(variable, (gradient * f64::from(limit / norm).min(1.0))?);
        }
    }
    Ok(norm)
}

async fn adam_learns_what_it_does_on_one_rank(mut comm: Comm, device: Device) -> Result<()> {
    let sampler = Sampler::new(&mut comm, SAMPLES, BATCH, 0).await?;
    let config = ParamsAdamW { lr: 0.01, ..Default::default() };
    for (is_sharded, bytes) in [(false, 0), (false, 1 << 20), (true, 0), (true, 1 << 20)] {
        let options = Options::default().sharded(is_sharded).bucket_bytes(bytes);
        let (alone, model) = (Model::new(0, &device)?, Model::new(comm.rank(), &device)?);
        let mut plain = AdamW::new(alone.named.values().cloned().collect(), config.clone())?;
        let mut parallel =
            DataParallel::<AdamW>::with_options(&mut comm, &model.map, config.clone(), options)
                .await?;
        for step in 0..sampler.steps(2) {
            for name in ["statistic", "bias"] {
                for variable in [&alone.named[name], &model.named[name]] {
                    variable.set(&(variable.as_tensor() * 0.9)?)?;
                }
            }
            let share = sampler.share(step);
            for &sample in &share.samples {
                let loss = (model.loss(sample)? * (share.weight / share.samples.len() as f64))?;
                if sample % 2 == 0 {
                    parallel.accumulate(&loss)?
                } else {
                    parallel.add(&loss.backward()?)?
                }
            }
            let mut gradients = parallel.average().await?;
            let norm = parallel.clip(&mut gradients, 3.0).await?;
            parallel.step(&gradients).await?;

            let batch = comm.allgather_value(&share.samples).await?.concat();
            let mut gradients =
                (sum(batch.into_iter().map(|it| alone.loss(it)))? / BATCH as f64)?.backward()?;
            crate::assert_close(&[norm as f32], &[clip(&alone, &mut gradients, 3.0)?], 1e-3);
            plain.step(&gradients)?;
        }
        model.assert_like(&alone, 1e-4);
        let own = model.values();
        assert!(comm.allgather_value(&own).await?.iter().all(|theirs| *theirs == own));
    }
    Ok(())
}

/// This is the manual's loop, with more ranks than a batch has samples.
async fn the_mean_loss_of_an_empty_share_spoils_nothing(
    mut comm: Comm,
    device: Device,
) -> Result<()> {
    let inputs = random(1, &[2, 5], &device)?;
    let mean_loss = |model: &Model, samples: &[usize]| {
        let samples = Tensor::from_iter(samples.iter().map(|&it| it as u32), &device)?;
        let hidden = inputs.index_select(&samples, 0)?.matmul(&model.named["first"])?;
        let penalty = model.named["bias"].sqr()?.sum_all()?;
        hidden.broadcast_add(&model.named["bias"])?.sqr()?.mean_all()? + penalty
    };
    let (alone, model) = (Model::new(0, &device)?, Model::new(0, &device)?);
    SGD::new(alone.named.values().cloned().collect(), 0.1)?
        .backward_step(&mean_loss(&alone, &[0, 1])?)?;
    let mut optimizer = DataParallel::<SGD>::new(&mut comm, &model.map, 0.1).await?;
    let share = Sampler::new(&mut comm, 2, 2, 1).await?.share(0);
    if share.samples.is_empty() && device.is_cuda() {
        // For an empty tensor candle launches a grid of no blocks, which CUDA refuses.
        let gradients = optimizer.average().await?;
        optimizer.step(&gradients).await?;
    } else {
        optimizer.backward_step(&(mean_loss(&model, &share.samples)? * share.weight)?).await?;
    }
    model.assert_like(&alone, 1e-5);
    Ok(())
}

async fn buckets_can_be_applied_as_they_come(mut comm: Comm, device: Device) -> Result<()> {
    let alone = Model::new(0, &device)?;
    let loss = (sum((0..comm.size()).map(|rank| alone.loss(rank)))? / comm.size() as f64)?;
    SGD::new(alone.named.values().cloned().collect(), 0.1)?.backward_step(&loss)?;
    for is_sharded in [false, true] {
        let (model, options) = (Model::new(0, &device)?, Options::default().bucket_bytes(0));
        let mut parallel = DataParallel::<SGD>::with_options(
            &mut comm,
            &model.map,
            0.1,
            options.sharded(is_sharded),
        )
        .await?;
        parallel.accumulate(&model.loss(comm.rank())?)?;
        let (mut buckets, mut count) = (parallel.finish().await?, 0);
        while let Some(bucket) = buckets.try_next().await? {
            parallel.step(&bucket).await?;
            count += 1;
        }
        assert_eq!(count, 4, "one for each variable that has a gradient");
        model.assert_like(&alone, 1e-5);
    }
    Ok(())
}

async fn sharded_state_can_be_divided_and_gathered(mut comm: Comm, device: Device) -> Result<()> {
    let (model, state, root) = (Model::new(0, &device)?, Model::new(7, &device)?, comm.size() - 1);
    for is_sharded in [false, true] {
        let options = Options::default().sharded(is_sharded);
        let mut parallel =
            DataParallel::<SGD>::with_options(&mut comm, &model.map, 0.1, options).await?;
        let parts = parallel.names().map(|name| parallel.part_of(name, &state.named[name]));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let held: usize = parts.iter().map(Tensor::elem_count).sum();
        assert!(held.abs_diff(284 / if is_sharded { comm.size() } else { 1 }) <= 3, "{held}");

        assert_says(parallel.gather(&parts[1..], root).await.unwrap_err(), &["tensors"]);
        assert_says(parallel.part_of("first", &state.named["bias"]).unwrap_err(), &["[5, 40]"]);
        assert_says(parallel.part_of("other", &state.named["bias"]).unwrap_err(), &["\"other\""]);
        let wholes: HashMap<_, _> = parallel.gather(&parts, root).await?;
        assert_eq!(wholes.len(), if comm.rank() == root { 5 } else { 0 });
        wholes.iter().for_each(|(name, whole)| assert_like(whole, &state.named[&**name], 0.0));
    }
    Ok(())
}

#[test]
fn compressed_training_stays_alike_on_all_ranks_and_near_the_exact() {
    let train = |options| {
        // In a task, which shows that the futures are `Send`.
        on_hosts("aab", async move |mut comm| {
            let task = tokio::spawn(async move {
                let model = Model::new(0, &Device::Cpu)?;
                let mut parallel =
                    DataParallel::<SGD>::with_options(&mut comm, &model.map, 0.02, options).await?;
                for step in 0..4 {
                    parallel.backward_step(&model.loss(3 * step + comm.rank())?).await?;
                }
                Result::Ok(model.values())
            });
            task.await.unwrap().unwrap()
        })
    };
    let exact = train(Options::default()).remove(0);
    for (compression, is_sharded) in [(Compression::Bf16, false), (Compression::Int8, true)] {
        let all = train(Options::default().compression(compression).sharded(is_sharded));
        assert!(all.iter().all(|own| *own == all[0]) && all[0] != exact);
        crate::assert_close(&all[0], &exact, 2e-3);
    }
}

#[test]
fn models_that_differ_are_refused() {
    ranks(2, async |mut comm| {
        let model = Model::new(0, &Device::Cpu).unwrap();
        if comm.rank() == 1 {
            model.map.data().lock().unwrap().remove("rare");
        }
        let error = DataParallel::<SGD>::new(&mut comm, &model.map, 0.1).await.unwrap_err();
        assert_says(error, &["rank 0", "\"rare\"", "rank 1", "\"second\", [40, 1] × f64"]);
        let error = DataParallel::<SGD>::new(&mut comm, &VarMap::new(), 0.1).await.unwrap_err();
        assert_says(error, &["Build the model first"]);
    });
}

#[test]
fn no_step_follows_one_that_was_dropped_with_the_weights_half_updated() {
    ranks(2, async |mut comm| {
        let (model, options) = (Model::new(0, &Device::Cpu).unwrap(), Options::default());
        let making =
            DataParallel::<SGD>::with_options(&mut comm, &model.map, 0.1, options.sharded(true));
        let mut parallel = making.await.unwrap();
        parallel.accumulate(&model.loss(1).unwrap()).unwrap();
        let gradients = parallel.average().await.unwrap();
        if comm.rank() == 0 {
            assert!(parallel.step(&gradients).now_or_never().is_none());
            let next = parallel.backward_step(&model.loss(2).unwrap()).await;
            assert_says(next.unwrap_err(), &["dropped halfway"]);
        }
        comm.barrier().await.unwrap();
    });
}

/// A model of one variable, with four zeros.
fn one_variable(dtype: DType, device: &Device) -> Result<(VarMap, Var)> {
    let (map, variable) = (VarMap::new(), Var::zeros(4, dtype, device)?);
    map.data().lock().unwrap().insert("only".into(), variable.clone());
    Ok((map, variable))
}

/// A loss whose gradient is `slope` in every element of `variable`.
fn sloped(variable: &Var, slope: f64) -> Result<Tensor> {
    (variable.as_tensor() * slope)?.sum_all()
}

async fn micro_batches_of_narrow_floats_add_up_in_f32(
    mut comm: Comm,
    device: Device,
) -> Result<()> {
    // 0.3 is 0.30078125 as a bf16, and 0.30004883 as an f16.
    for (dtype, expected) in [(DType::BF16, 38.5), (DType::F16, 38.40625)] {
        for is_sharded in [false, true] {
            let (map, variable) = one_variable(dtype, &device)?;
            let options = Options::default().sharded(is_sharded);
            let mut parallel =
                DataParallel::<SGD>::with_options(&mut comm, &map, 1.0, options).await?;
            for count in 0..128 {
                let loss = sloped(&variable, 0.3)?;
                match count % 2 {
                    0 => parallel.accumulate(&loss)?,
                    _ => parallel.add(&loss.backward()?)?,
                }
            }
            let gradients = parallel.average().await?;
            parallel.step(&gradients).await?;
            assert_eq!(values(&variable), [-expected; 4]);
        }
    }
    Ok(())
}

async fn narrow_gradients_are_clipped_in_f32(mut comm: Comm, device: Device) -> Result<()> {
    let (map, variable) = one_variable(DType::F16, &device)?;
    let mut parallel = DataParallel::<SGD>::new(&mut comm, &map, 1.0).await?;
    parallel.accumulate(&sloped(&variable, 32768.0)?)?;
    let mut gradients = parallel.average().await?;
    // The factor is 2^-26, which is zero as an f16.
    assert_eq!(parallel.clip(&mut gradients, 1.0 / 1024.0).await?, 65536.0);
    assert_eq!(values(gradients.get(&variable).unwrap()), [1.0 / 2048.0; 4]);
    Ok(())
}

#[test]
fn a_variable_that_is_made_too_late_is_an_error_and_changes_nothing() {
    ranks(1, async |mut comm| {
        let (map, variable) = one_variable(DType::F32, &Device::Cpu).unwrap();
        let mut parallel = DataParallel::<SGD>::new(&mut comm, &map, 1.0).await.unwrap();
        let late = Var::zeros(4, DType::F32, &Device::Cpu).unwrap();
        map.data().lock().unwrap().insert("late".into(), late.clone());
        let loss = sum([sloped(&variable, 1.0), sloped(&late, 1.0)]).unwrap();
        assert_says(parallel.accumulate(&loss).unwrap_err(), &["\"late\"", "Build the model"]);

        parallel.backward_step(&sloped(&variable, 2.0).unwrap()).await.unwrap();
        assert_eq!(values(&variable), [-2.0; 4]);
    });
}

#[test]
fn adam_refuses_a_step_for_each_bucket() {
    ranks(2, async |mut comm| {
        let (model, options) = (Model::new(0, &Device::Cpu).unwrap(), Options::default());
        let config = ParamsAdamW::default();
        let making = DataParallel::<AdamW>::with_options(&mut comm, &model.map, config, options);
        let mut parallel = making.await.unwrap();
        parallel.accumulate(&model.loss(0).unwrap()).unwrap();
        let buckets: Vec<_> = parallel.finish().await.unwrap().try_collect().await.unwrap();
        parallel.step(&buckets[0]).await.unwrap();
        assert_says(parallel.step(&buckets[1]).await.unwrap_err(), &["AdamW", "`average`"]);
        parallel.backward_step(&model.loss(1).unwrap()).await.unwrap();
    });
}

#[test]
fn no_gathering_follows_one_that_was_dropped() {
    ranks(2, async |mut comm| {
        let (map, _) = one_variable(DType::F32, &Device::Cpu).unwrap();
        let options = Options::default().sharded(true);
        let making = DataParallel::<SGD>::with_options(&mut comm, &map, 1.0, options);
        let mut parallel = making.await.unwrap();
        if comm.rank() == 0 {
            let parts = [Tensor::zeros(2, DType::F32, &Device::Cpu).unwrap()];
            assert!(parallel.gather(&parts, 0).now_or_never().is_none());
            let again = parallel.gather(&parts, 0).now_or_never().expect("it waits for no peer");
            assert_says(again.unwrap_err(), &["dropped halfway"]);
        }
        let _ = comm.barrier().await;
    });
}

/// One epoch of this rank's batches, with a call of `join` for each step.
async fn train_with_join(
    comm: &mut Comm,
    config: ParamsAdamW,
    options: Options,
    micro_batches: usize,
) -> Result<Model> {
    let model = Model::new(comm.rank(), &Device::Cpu)?;
    let mut parallel =
        DataParallel::<AdamW>::with_options(comm, &model.map, config, options).await?;
    let batches = Vec::from_iter(join::batches(comm.rank()));
    let mut steps = batches.chunks(micro_batches);
    while let Some(joined) = parallel.join(steps.next()).await? {
        for &batch in joined.batch.unwrap_or_default() {
            parallel.accumulate(&model.loss(batch)?)?;
        }
        let mut gradients = parallel.average().await?;
        parallel.clip(&mut gradients, 20.0).await?;
        parallel.step(&gradients).await?;
    }
    Ok(model)
}

#[test]
fn ranks_with_uneven_batches_learn_what_one_rank_does() {
    // With so large an epsilon, Adam's step depends on the scale of the gradient.
    let config = ParamsAdamW { lr: 0.02, eps: 1.0, ..Default::default() };
    on_hosts("aabb", async move |mut comm| {
        // In a task, which shows that the futures are `Send`.
        let task = tokio::spawn(async move {
            for micro_batches in [1, 2] {
                let alone = Model::new(0, &Device::Cpu)?;
                let variables = alone.named.values().cloned().collect();
                let mut plain = AdamW::new(variables, config.clone())?;
                for (batches, ranks) in join::steps(micro_batches) {
                    let loss = (sum(batches.into_iter().map(|it| alone.loss(it)))? / ranks as f64)?;
                    let mut gradients = loss.backward()?;
                    clip(&alone, &mut gradients, 20.0)?;
                    plain.step(&gradients)?;
                }
                for (options, tolerance) in Vec::from_iter(join::exchanges()) {
                    let model =
                        train_with_join(&mut comm, config.clone(), options, micro_batches).await?;
                    model.assert_like(&alone, tolerance / 10.0);
                    let own = model.values();
                    assert!(comm.allgather_value(&own).await?.iter().all(|theirs| *theirs == own));
                }
            }
            Result::Ok(())
        });
        task.await.unwrap().unwrap();
    });
}

async fn a_narrow_mean_is_over_the_ranks_with_data(mut comm: Comm, device: Device) -> Result<()> {
    // The smallest f16, of which a third is zero.
    let slope = 2_f64.powi(-24);
    let (map, variable) = one_variable(DType::F16, &device)?;
    let mut parallel = DataParallel::<SGD>::new(&mut comm, &map, 1.0).await?;
    let joined = parallel.join((comm.rank() == 1).then_some(())).await?.expect("rank 1 has data");
    let added = parallel.accumulate(&sloped(&variable, slope)?);
    match joined.batch {
        Some(()) => added?,
        None => assert_says(added.unwrap_err(), &["no batch"]),
    }
    assert_eq!(values(parallel.average().await?.get(&variable).unwrap()), [slope as f32; 4]);
    assert!(parallel.join(None::<()>).await?.is_none());
    Ok(())
}

#[test]
fn an_optimiser_from_before_a_shrink_takes_no_further_step() {
    for is_sharded in [false, true] {
        ranks(2, async move |mut comm| {
            let (map, variable) = one_variable(DType::F32, &Device::Cpu).unwrap();
            let options = Options::default().sharded(is_sharded);
            let making = DataParallel::<SGD>::with_options(&mut comm, &map, 1.0, options);
            let mut parallel = making.await.unwrap();
            // No rank ends the team while another still makes its optimiser.
            let _ = comm.barrier().await;
            let mut comm = comm.shrink().await.unwrap();
            assert!(parallel.backward_step(&sloped(&variable, 1.0).unwrap()).await.is_err());
            assert_eq!(values(&variable), [0.0; 4]);
            comm.barrier().await.unwrap();
        });
    }
}
