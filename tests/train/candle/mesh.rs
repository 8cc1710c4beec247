//! Meshes, sharded layers, experts, master weights and batch normalisation, against one rank.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, ModuleT, Result, Tensor, Var};
use candle_nn::{AdamW, Init, Optimizer, ParamsAdamW, SGD, VarBuilder, VarMap};
use unisono::Comm;
use unisono::train::candle::{
    DataParallel, Layer, Layers, MeshParallel, SyncBatchNorm, TensorParallel,
};
use unisono::train::{Checkpoints, Options, Parameter, Part};

use super::{assert_like, random, values};
use crate::{assert_close, assert_says};

on_each_device! {
    layers_on_any_mesh_learn_as_on_one_rank: [6],
    dropout_in_a_layer_that_is_computed_twice_is_an_error: [2],
    variables_that_are_taken_over_start_as_their_first_replica: [2],
    a_mixture_learns_as_on_one_rank: [1, 3],
    narrow_weights_have_masters: [1, 2],
    batch_normalisation_is_one_model: [4],
    candles_own_batch_normalisation_is_one_model: [4],
    candle_reads_a_ranks_checkpoint_file: [1],
}

/// The part of a whole tensor.
fn cut(part: &Part, whole: &Tensor) -> Result<Tensor> {
    let mut ranges = part.bounds().unwrap().iter().enumerate();
    ranges.try_fold(whole.clone(), |tensor, (dim, range)| {
        tensor.narrow(dim, range.start, range.len())
    })
}

/// Parameters are named by their numbers, which seed their first values.
fn first_values(shapes: &[&[usize]], device: &Device) -> Result<Vec<Var>> {
    let whole = |(seed, shape): (usize, &&[usize])| Var::from_tensor(&random(seed, shape, device)?);
    shapes.iter().enumerate().map(whole).collect()
}

/// Blocks of two matrices each, of which the last block has those of the first.
async fn layers_on_any_mesh_learn_as_on_one_rank(mut comm: Comm, device: Device) -> Result<()> {
    let (shapes, blocks): ([&[usize]; 4], _) = ([&[4, 7], &[7, 4], &[4, 7], &[7, 4]], [0, 2, 0]);
    let term = |input: &Tensor, up: &Tensor, down: &Tensor| input.matmul(up)?.tanh()?.matmul(down);
    let (batch, size) = (random(9, &[12, 4], &device)?, comm.size());
    let (first, trained) = (first_values(&shapes, &device)?, first_values(&shapes, &device)?);
    let mut reference = SGD::new(trained.clone(), 0.02)?;
    let mut losses = Vec::new();
    for _ in 0..2 {
        let block = |input, &it: &usize| term(&input, &trained[it], &trained[it + 1]);
        let loss = blocks.iter().try_fold(batch.clone(), block)?.sqr()?.mean_all()?;
        reference.backward_step(&loss)?;
        losses.push(loss.to_scalar::<f32>()?);
    }

    let mixed = [[1, 1, 3, 2], [3, 1, 2, 1], [2, 3, 1, 1], [2, 1, 1, 3]];
    let all = mixed.into_iter().chain([[1, 1, size, 1], [size, 1, 1, 1], [1, 1, 1, size]]);
    for sizes in all.filter(|it| it.iter().product::<usize>() == size && it[0] <= 3) {
        let axes = ["pipeline", "data", "shard", "tensor"].into_iter().zip(sizes);
        let mut mesh = comm.mesh(axes).await?;
        let stage_of = |block: usize| block * sizes[0] / 3;
        let parameters = Vec::from_iter(shapes.iter().enumerate().map(|(at, shape)| {
            let stages = (0..3).filter(|&it| blocks[it] == at / 2 * 2).map(stage_of);
            let parameter = Parameter::new(at.to_string(), *shape).only_on("pipeline", stages);
            parameter.divided("tensor", 1 - at % 2).divided("shard", 0)
        }));
        let stage = mesh.index("pipeline")?;
        let own = Vec::from_iter((0..3).filter(|&it| stage_of(it) == stage));
        let listed = own.iter().map(|&it| vec![blocks[it], blocks[it] + 1]).collect();
        let initial = |part: &Part| cut(part, &first[part.name().parse::<usize>().unwrap()]);
        let mut optimizer = MeshParallel::<SGD>::new(&mut mesh, &parameters, initial, 0.02).await?;
        let mut layers = Layers::new(&mut mesh, "shard", "pipeline", &parameters, listed).await?;
        let team = TensorParallel::new(mesh.split(&["tensor"]).await?);
        let data = mesh.split(&["data", "shard"]).await?;
        let samples = batch.chunk(data.size(), 0)?[data.rank()].chunk(2, 0)?;

        for expected in &losses {
            let model = |Layer { number, micro_batch, weights, input, .. }: Layer| {
                let input = team.replicate(input.unwrap_or(&samples[micro_batch]))?;
                let output = team.sum(&term(&input, &weights[0], &weights[1])?)?;
                if own[number] < 2 { Ok(output) } else { output.sqr()?.mean_all()? / 2.0 }
            };
            let loss;
            if *expected == losses[0] {
                loss = layers.accumulate(&mut optimizer, 2, model).await?;
                optimizer.step(f64::INFINITY).await?;
            } else {
                let variables = (0..4).map(|it| optimizer.variable(it).ok().cloned());
                let (variables, options) = (Vec::from_iter(variables), Options::default());
                let kept = variables.clone();
                let mut plain =
                    MeshParallel::of_variables(&mut mesh, &parameters, variables, kept, options)
                        .await?;
                layers = layers.recomputing(false);
                loss = layers.accumulate_last(&mut plain, 2, model).await?;
                let update = |kept: &mut Vec<Option<Var>>, at: usize, gradient: Tensor| {
                    let variable = kept[at].as_ref().unwrap();
                    variable.set(&(variable.as_tensor() - gradient * 0.02)?)
                };
                plain.step_with(f64::INFINITY, update).await?;
            }
            let sum: f64 = comm.allgather_value(&loss).await?.iter().sum();
            assert_close(&[sum as f32 / (size / sizes[0]) as f32], &[*expected], 1e-4);
        }
        for (at, parameter) in parameters.iter().enumerate() {
            match mesh.part(parameter)? {
                part if part.bounds().is_none() => assert!(optimizer.variable(at).is_err()),
                part => assert_like(optimizer.variable(at)?, &cut(&part, &trained[at])?, 1e-4),
            }
        }
    }
    let mut mesh = comm.mesh([("pipeline", size), ("shard", 1)]).await?;
    let model = [Parameter::new("norm", [4])];
    let unplaced = Layers::new(&mut mesh, "shard", "pipeline", &model, vec![vec![0]]).await;
    assert_says(unplaced.unwrap_err(), &["\"norm\" has no stage"]);
    Ok(())
}

/// No token chooses expert 0, which is all that the first of three ranks has. The experts divide their
/// rows by their norms, which no row of zeros would survive.
async fn a_mixture_learns_as_on_one_rank(mut comm: Comm, device: Device) -> Result<()> {
    let shapes: [&[usize]; 2] = [&[3, 3], &[4, 3, 2]];
    let (batch, choices) = (random(9, &[6, 3], &device)?, [3, 1, 1, 2, 3, 3]);
    let (first, trained) = (first_values(&shapes, &device)?, first_values(&shapes, &device)?);
    let config = ParamsAdamW { lr: 0.05, weight_decay: 0.1, ..ParamsAdamW::default() };
    let mut reference = AdamW::new(trained.clone(), config.clone())?;
    let norm_of = |gradients: &GradStore| {
        let all = trained.iter().flat_map(|it| values(gradients.get(it).unwrap()));
        all.map(|it| it * it).sum::<f32>().sqrt()
    };
    let apply = |rows: &Tensor, weights: Tensor| {
        rows.broadcast_div(&rows.sqr()?.sum_keepdim(1)?.sqrt()?)?.matmul(&weights)?.tanh()
    };

    let mut mesh = comm.mesh([("expert", comm.size())]).await?;
    let model =
        [Parameter::new("0", shapes[0]), Parameter::new("1", shapes[1]).experts("expert", 0)];
    let initial = |part: &Part| cut(part, &first[part.name().parse::<usize>().unwrap()]);
    let mut optimizer = MeshParallel::<AdamW>::new(&mut mesh, &model, initial, config).await?;
    let team = TensorParallel::new(mesh.split(&["expert"]).await?);
    let (len, start) = (6 / team.size(), 6 / team.size() * team.rank());
    for _ in 0..3 {
        let hidden = batch.matmul(&trained[0])?;
        let row = |row: usize| apply(&hidden.narrow(0, row, 1)?, trained[1].get(choices[row])?);
        let loss =
            Tensor::cat(&(0..6).map(row).collect::<Result<Vec<_>>>()?, 0)?.sqr()?.mean_all()?;
        let gradients = loss.backward()?;
        let norm = norm_of(&gradients);
        reference.step(&gradients)?;

        let hidden = batch.narrow(0, start, len)?.matmul(optimizer.variable(0)?)?;
        let own = optimizer.variable(1)?;
        let expert = |index, rows: &Tensor| apply(rows, own.get(index)?);
        let outputs = team.mixture(&hidden, 4, &choices[start..][..len], expert)?;
        optimizer.accumulate(&outputs.sqr()?.mean_all()?)?;
        assert_close(&[optimizer.step(1e9).await? as f32], &[norm], 1e-4);
    }
    for (at, parameter) in model.iter().enumerate() {
        assert_like(optimizer.variable(at)?, &cut(&mesh.part(parameter)?, &trained[at])?, 1e-4);
    }
    // Rank 1 has no token. The GPU leaves this out, as a kernel cannot be launched on nothing.
    if device.is_cpu() {
        let tokens = batch.narrow(0, 0, 2)?;
        let alone = apply(&tokens.matmul(&trained[0])?, trained[1].get(1)?)?.sum_all()?;
        let (len, own) = (if team.rank() == 1 { 0 } else { 2 }, optimizer.variable(1)?);
        let hidden = tokens.narrow(0, 0, len)?.matmul(optimizer.variable(0)?)?;
        let expert = |index, rows: &Tensor| apply(rows, own.get(index)?);
        optimizer.accumulate(&team.mixture(&hidden, 4, &[1, 1][..len], expert)?.sum_all()?)?;
        let share = (team.size() - 1).max(1) as f32 / team.size() as f32;
        assert_close(
            &[optimizer.step(1e9).await? as f32],
            &[share * norm_of(&alone.backward()?)],
            1e-3,
        );
    }
    let misfit = team.mixture(&batch, 4, &[0], |_, rows| Ok(rows.clone()));
    assert_says(misfit.unwrap_err(), &["a matrix of 1 rows"]);
    Ok(())
}

async fn dropout_in_a_layer_that_is_computed_twice_is_an_error(
    mut comm: Comm,
    device: Device,
) -> Result<()> {
    let mut mesh = comm.mesh([("pipeline", 1), ("shard", comm.size())]).await?;
    let model = [Parameter::new("weight", [4096]).divided("shard", 0)];
    let initial = |part: &Part| Tensor::ones(part.extents(), DType::F32, &device);
    let mut optimizer = MeshParallel::<SGD>::new(&mut mesh, &model, initial, 0.1).await?;
    let compute = |layer: Layer| match layer.input {
        None => candle_nn::ops::dropout(&layer.weights[0], 0.1),
        Some(input) => input.mean_all(),
    };
    let listed = vec![vec![0], Vec::new()];
    let mut layers =
        Layers::new(&mut mesh, "shard", "pipeline", &model, listed).await?.recomputing(false);
    layers.accumulate(&mut optimizer, 1, compute).await?;
    let error = layers.recomputing(true).accumulate(&mut optimizer, 1, compute).await.unwrap_err();
    assert_says(error, &["layer 0 gave other values", "recomputing(false)"]);
    Ok(())
}

async fn variables_that_are_taken_over_start_as_their_first_replica(
    mut comm: Comm,
    device: Device,
) -> Result<()> {
    let (rank, mut mesh) = (comm.rank(), comm.mesh([("data", comm.size())]).await?);
    let model =
        [Parameter::new("same", [3]), Parameter::new("own", [3 * comm.size()]).divided("data", 0)];
    let variable = || Var::from_tensor(&random(rank, &[3], &device)?).map(Some);
    let (variables, options) = (vec![variable()?, variable()?], Options::default());
    let optimizer = MeshParallel::of_variables(&mut mesh, &model, variables, (), options).await?;
    assert_like(optimizer.variable(0)?, &random(0, &[3], &device)?, 0.0);
    assert_like(optimizer.variable(1)?, &random(rank, &[3], &device)?, 0.0);
    Ok(())
}

async fn narrow_weights_have_masters(mut comm: Comm, device: Device) -> Result<()> {
    for is_sharded in [false, true] {
        let varmap = VarMap::new();
        let weight = varmap.get(3, "weight", Init::Const(1.0), DType::BF16, &device)?;
        let config = ParamsAdamW { weight_decay: 0.0, ..ParamsAdamW::default() };
        let options = Options::default().sharded(is_sharded);
        let mut optimizer =
            DataParallel::<AdamW>::with_options(&mut comm, &varmap, config, options).await?;
        for _ in 0..100 {
            optimizer.backward_step(&weight.sum_all()?).await?;
        }
        assert_eq!(values(&weight), [0.8984375; 3]);

        // The user's own change of a weight holds, and state of the masters' type can be saved.
        Var::from_tensor(&weight)?.set(&(weight.ones_like()? * 2.0)?)?;
        optimizer.backward_step(&weight.sum_all()?).await?;
        assert_eq!(values(&weight), [2.0; 3]);
        let state = random(1, &[3], &device)?;
        let part = optimizer.part_of("weight", &state)?;
        assert_eq!(optimizer.part_of("weight", &weight)?.dtype(), DType::F32);
        if let Some(whole) = optimizer.gather(&[part], 0).await?.get("weight") {
            assert_like(whole, &state, 0.0);
        }
    }
    Ok(())
}

/// The ranks have different numbers of samples.
async fn batch_normalisation_is_one_model(mut comm: Comm, device: Device) -> Result<()> {
    let (batch, targets) = (random(1, &[10, 3, 2], &device)?, random(2, &[10, 3, 2], &device)?);
    let loss = |scale: &Tensor, norm: &dyn ModuleT, start, len, is_training| {
        let input = batch.narrow(0, start, len)?.broadcast_mul(scale)?.tanh()?;
        (norm.forward_t(&input, is_training)? - targets.narrow(0, start, len))?.sqr()?.mean_all()
    };
    let maps = [VarMap::new(), VarMap::new()];
    let [alone, shared] =
        maps.each_ref().map(|it| VarBuilder::from_varmap(it, DType::F32, &device));
    let scales =
        [&alone, &shared].map(|it| it.get_with_hints((3, 1), "scale", Init::Const(1.0)).unwrap());
    let plain = candle_nn::batch_norm(3, 1e-5, alone)?;
    let synced =
        SyncBatchNorm::new(&TensorParallel::new(comm.duplicate().await?), 3, 1e-5, shared)?;
    let mut reference = SGD::new(maps[0].all_vars(), 0.5)?;
    let mut optimizer = DataParallel::<SGD>::new(&mut comm, &maps[1], 0.5).await?;
    let border = |rank: usize| {
        10 * rank * rank / comm.size().pow(2) + usize::from(!rank.is_multiple_of(comm.size()))
    };
    let (start, len) = (border(comm.rank()), border(comm.rank() + 1) - border(comm.rank()));
    for _ in 0..5 {
        reference.backward_step(&loss(&scales[0], &plain, 0, 10, true)?)?;
        let weight = (len * comm.size()) as f64 / 10.0;
        optimizer.backward_step(&(loss(&scales[1], &synced, start, len, true)? * weight)?).await?;
    }
    assert_like(&scales[1], &scales[0], 1e-5);
    let evaluated = loss(&scales[1], &synced, 0, 10, false)?;
    assert_like(&evaluated, &loss(&scales[0], &plain, 0, 10, false)?, 1e-5);
    let evaluated = evaluated.to_scalar::<f32>()?;
    assert_eq!(comm.allgather_value(&evaluated).await?, vec![evaluated; comm.size()]);

    let samples = if comm.rank() == 1 { 0 } else { 2 };
    let refused = synced.forward_t(&batch.narrow(0, 0, samples)?, true);
    assert_says(refused.unwrap_err(), &["Give every rank a sample"]);
    Ok(())
}

/// The layer is the first, and the shares are equal, so its running mean is that of one rank too.
async fn candles_own_batch_normalisation_is_one_model(
    mut comm: Comm,
    device: Device,
) -> Result<()> {
    let batch = random(1, &[12, 3], &device)?;
    let own = &batch.chunk(comm.size(), 0)?[comm.rank()];
    for is_sharded in [false, true] {
        let maps = [VarMap::new(), VarMap::new()];
        let [alone, shared] = maps.each_ref().map(|it| {
            let variables = VarBuilder::from_varmap(it, DType::F32, &device);
            candle_nn::batch_norm(3, 1e-5, variables.pp("norm")).unwrap()
        });
        let options = Options::default().sharded(is_sharded);
        let mut optimizer =
            DataParallel::<SGD>::with_options(&mut comm, &maps[1], 0.1, options).await?;
        for _ in 0..3 {
            alone.forward_t(&batch, true)?;
            optimizer
                .backward_step(&(shared.forward_t(own, true)? - own)?.sqr()?.mean_all()?)
                .await?;
        }
        assert_like(shared.running_mean(), alone.running_mean(), 1e-6);
        let evaluated = values(&shared.forward_t(&batch, false)?);
        assert_eq!(comm.allgather_value(&evaluated).await?, vec![evaluated; comm.size()]);
    }
    Ok(())
}

async fn candle_reads_a_ranks_checkpoint_file(mut comm: Comm, _: Device) -> Result<()> {
    let (folder, _kept) = common::shared_folder(&mut comm).await;
    let mut checkpoints = Checkpoints::open(&mut comm, &folder).await?;
    let (bytes, scalar) = (Part::whole("bytes", [1, 3])?, Part::whole("scalar", [])?);
    checkpoints.save(1, &[bytes.source(&[1_u8, 2, 3]), scalar.source(&[0.5_f64])], []).await?;
    let (saved, mut tensors) = (folder.join(&checkpoints.list().await?[0]), Vec::new());
    for rank in 0..comm.size() {
        let file = saved.join(format!("rank-{rank:05}.safetensors"));
        tensors.extend(candle_core::safetensors::load(file, &Device::Cpu)?);
    }
    tensors.sort_by(|first, second| first.0.cmp(&second.0));
    assert_eq!(tensors[0].1.to_vec2::<u8>()?, [[1, 2, 3]]);
    assert_eq!(tensors[1].1.to_scalar::<f64>()?, 0.5);
    Ok(comm.barrier().await?)
}
