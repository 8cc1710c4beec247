//! What checkpoints, recovery and sharded layers cost for the `f32` weights of SmolLM2-135M.
//! The files go to the folder for temporary files.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use common::timing::{median_of, median_time};
use unisono::train::{
    Checkpoints, Mesh, MeshGradients, Options, Parameter, Part, ShardedLayers, Source, Target,
};

const WIDTH: usize = 576;
const BLOCKS: usize = 30;

/// The embedding and then the matrices of each block, all divided along `dimension` if there is one.
fn model(dimension: Option<usize>) -> Vec<Parameter> {
    let block = [WIDTH, 192, 192, WIDTH, 1536, 1536].map(|rows| [rows, WIDTH]);
    let blocks = (0..BLOCKS).flat_map(|_| block.into_iter().chain([[WIDTH, 1536]]));
    let parameters = [[49152, WIDTH]].into_iter().chain(blocks).enumerate().map(|(at, shape)| {
        let parameter = Parameter::new(at.to_string(), shape);
        dimension.into_iter().fold(parameter, |it, dimension| it.divided("shard", dimension))
    });
    parameters.collect()
}

/// This rank's parts of the model, and their values.
struct State(Vec<Part>, Vec<Vec<f32>>);

impl State {
    fn new(mesh: &Mesh, dimension: Option<usize>, value: f32) -> Result<State> {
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
    let mut mesh = comm.mesh([("shard", size)]).await?;
    let report = |work: &str, time: Duration| {
        if rank == 0 {
            println!("{size} ranks, {work}: {time:.1?}");
        }
    };
    let rows = State::new(&mesh, Some(0), 1.0)?;
    let mut copy = State::new(&mesh, Some(0), 2.0)?;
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

    for (layout, dimension) in [("by rows", Some(0)), ("by columns", Some(1)), ("whole", None)] {
        let mut state = State::new(&mesh, dimension, 2.0)?;
        let loading = median_time(comm, async |comm| {
            let latest = checkpoints.latest().await?.expect("one has been saved");
            Ok(latest.load(comm, &mut state.targets()).await?)
        });
        report(&format!("loading it {layout}"), loading.await?);
        state.check()?;
    }

    let mut whole = State::new(&mesh, None, if rank == 0 && size > 1 { 2.0 } else { 1.0 })?;
    let restoring = median_time(comm, async |comm| {
        comm.restore(&mut (rank > 0).then_some(1), &mut whole.targets()).await?;
        Ok(())
    });
    report("restoring one rank's whole model", restoring.await?);
    whole.check()?;

    let model = model(Some(0));
    let blocks = (0..BLOCKS).map(|block| Vec::from_iter(1 + 7 * block..8 + 7 * block));
    let layers = Vec::from_iter([vec![0]].into_iter().chain(blocks).chain([vec![0]]));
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
