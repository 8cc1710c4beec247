//! What checkpoints, recovery and sharded layers cost for the `f32` weights of SmolLM2-135M.
//! The files go to the folder for temporary files. meshes_dcp.py times PyTorch's loading likewise.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use common::timing::{median_of, median_time};
use unisono::train::{
    Checkpoints, Mesh, MeshGradients, Options, Parameter, Part, ShardedLayers, Source, Target,
};

const WIDTH: usize = 576;
const BLOCKS: usize = 30;

/// The shapes in a block: two norms, the attention's four matrices, and the perceptron's three.
const BLOCK: [&[usize]; 9] = [
    &[WIDTH],
    &[WIDTH],
    &[WIDTH, WIDTH],
    &[192, WIDTH],
    &[192, WIDTH],
    &[WIDTH, WIDTH],
    &[1536, WIDTH],
    &[1536, WIDTH],
    &[WIDTH, 1536],
];

/// The embedding, the last norm and then the blocks. A matrix is divided along `dimension`.
fn model(dimension: usize) -> Vec<Parameter> {
    let shapes = [&[49152, WIDTH][..], &[WIDTH]].into_iter().chain(BLOCK.repeat(BLOCKS));
    let parameters = shapes.enumerate().map(|(at, shape)| {
        Parameter::new(at.to_string(), shape).divided("shard", dimension.min(shape.len() - 1))
    });
    parameters.collect()
}

/// This rank's parts of the model, and their values.
struct State(Vec<Part>, Vec<Vec<f32>>);

impl State {
    fn new(mesh: &Mesh, dimension: usize, value: f32) -> Result<State> {
        let parts =
            model(dimension).iter().map(|it| mesh.part(it)).collect::<Result<Vec<_>, _>>()?;
        let values = parts.iter().map(|part| vec![value; part.len()]).collect();
        Ok(State(parts, values))
    }

    fn sources(&self) -> Vec<Source<'_>> {
        self.0.iter().zip(&self.1).map(|(part, values)| part.source(values)).collect()
    }

    fn targets(&mut self) -> Vec<Target<'_>> {
        self.0.iter().zip(&mut self.1).map(|(part, values)| part.target(values)).collect()
    }

    fn check(&self) -> Result<()> {
        ensure!(self.1.iter().flatten().all(|&it| it == 1.0), "a value is wrong");
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let comm = &mut common::timing::connect(env!("CARGO_BIN_EXE_unisono")).await?;
    let (rank, size) = (comm.rank(), comm.size());
    ensure!(size % 2 == 0, "start an even number of ranks");
    let mut mesh = comm.mesh([("shard", size)]).await?;
    let report = |work: &str, time: Duration| {
        if rank == 0 {
            println!("{size} ranks, {work}: {time:.1?}");
        }
    };
    let rows = State::new(&mesh, 0, 1.0)?;
    let mut copy = State::new(&mesh, 0, 2.0)?;
    let copying = median_time(comm, async |_| {
        copy.1.iter_mut().zip(&rows.1).for_each(|(copy, values)| copy.copy_from_slice(values));
        Ok(())
    });
    report("one copy of a rank's state", copying.await?);
    copy.check()?;

    let (folder, _kept) = common::shared_folder(comm).await;
    let mut checkpoints = Checkpoints::open(comm, folder).await?;
    let pausing = median_of(comm, async |comm| {
        comm.barrier().await?;
        let start = Instant::now();
        checkpoints.save(1, &rows.sources(), []).await?;
        let pause = start.elapsed();
        checkpoints.flush().await?;
        Ok(pause)
    });
    report("the pause for a checkpoint", pausing.await?);

    for (shards, dimension) in [(size / 2, 0), (size, 1), (1, 0)] {
        let other = comm.mesh([("data", size / shards), ("shard", shards)]).await?;
        let mut state = State::new(&other, dimension, 2.0)?;
        let loading = median_time(comm, async |comm| {
            let latest = checkpoints.latest().await?.expect("one has been saved");
            Ok(latest.load(comm, &mut state.targets()).await?)
        });
        report(&format!("loading it as {shards} shards of dimension {dimension}"), loading.await?);
        state.check()?;
    }

    let replicas = comm.mesh([("data", size), ("shard", 1)]).await?;
    let mut whole = State::new(&replicas, 0, if rank == 0 { 2.0 } else { 1.0 })?;
    let restoring = median_time(comm, async |comm| {
        comm.restore(&mut (rank > 0).then_some(1), &mut whole.targets()).await?;
        Ok(())
    });
    report("restoring one rank's whole model", restoring.await?);
    whole.check()?;

    let model = model(0);
    let blocks = (0..BLOCKS).map(|block| Vec::from_iter(2 + 9 * block..11 + 9 * block));
    let layers = Vec::from_iter([vec![0]].into_iter().chain(blocks).chain([vec![1, 0]]));
    let mut gradients = MeshGradients::register(&mut mesh, &model, Options::default()).await?;
    let mut shards = ShardedLayers::<f32>::new(&mut mesh, "shard", &model).await?;
    let stepping = median_time(comm, async |_| {
        shards.forward(&rows.1, &layers, async |_, _| anyhow::Ok(())).await?;
        shards.backward(&rows.1, &layers, &mut gradients, async |_, _, _| anyhow::Ok(())).await?;
        gradients.finish_clipped(1.0).await?;
        Ok(())
    });
    report("a sharded step without its arithmetic", stepping.await?);
    Ok(comm.barrier().await?)
}
