//! The mesh that `--mesh` asks for, and where the model's weights lie on it.

use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use unisono::Comm;
use unisono::train::{Mesh, Parameter};
use unisono_llm::config::Config;
use unisono_llm::model::layout::Layout;

const NAMES: [&str; 4] = ["data", "shard", "tensor", "pipeline"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axes {
    pub data: usize,
    pub shard: usize,
    pub tensor: usize,
    pub pipeline: usize,
}

impl Axes {
    pub const ONE_RANK: Axes = Axes { data: 1, shard: 1, tensor: 1, pipeline: 1 };

    pub fn ranks(&self) -> usize {
        self.data * self.replica_ranks()
    }

    /// The ranks that have one copy of the state between them.
    pub fn replica_ranks(&self) -> usize {
        self.shard * self.tensor * self.pipeline
    }

    /// The mesh for the ranks that are left: fewer replicas if that is possible, and otherwise one that
    /// is sharded over all, which suits any number and takes the least memory.
    pub fn fitted_to(self, ranks: usize) -> Axes {
        match ranks.is_multiple_of(self.replica_ranks()) {
            true => Axes { data: ranks / self.replica_ranks(), ..self },
            false => Axes { shard: ranks, ..Axes::ONE_RANK },
        }
    }

    pub fn check(&self, config: &Config) -> Result<()> {
        let (layers, stages) = (config.layers, self.pipeline);
        let refusal = |problem, axis| anyhow!("--mesh {self} cannot work: {problem}. Lower {axis}");
        config.check_tensor_ranks(self.tensor).map_err(|it| refusal(it.to_string(), "tensor"))?;
        let problem = format!("the model has only {layers} layers to share among {stages} stages");
        ensure!(stages <= layers, refusal(problem, "pipeline"));
        Ok(())
    }

    /// The axes with the most traffic come last, and so stay within a host where they can. The one of
    /// size 1 lets them span hosts where they cannot.
    pub async fn mesh(&self, comm: &mut Comm) -> Result<Mesh> {
        let Axes { data, shard, tensor, pipeline } = *self;
        let axes = [("pipeline", pipeline), ("data", data), ("shard", shard), ("tensor", tensor)];
        Ok(comm.mesh(axes.into_iter().chain([("host", 1)])).await?)
    }

    /// The stage of a transformer block. The last stage also scores the vocabulary, so it is never
    /// one of those with a block more.
    pub fn stage(&self, block: usize, config: &Config) -> usize {
        block * self.pipeline / config.layers
    }

    /// The placements of each weight. One that layers of two stages use is tied.
    pub fn place(&self, layout: &Layout, config: &Config) -> Vec<Parameter> {
        let placed = layout.weights.iter().enumerate().map(|(place, weight)| {
            let users = layout.layers.iter().filter(|layer| layer.weights.contains(&place));
            let name = format!("{}{:?}", weight.name, weight.bounds);
            let mut parameter = Parameter::new(name, lengths(&weight.bounds))
                .only_on("pipeline", users.map(|layer| self.stage(layer.block, config)));
            if let Some((dimension, ranges)) = &weight.division {
                parameter = parameter.divided_into("tensor", *dimension, lengths(ranges));
            }
            parameter.divided("shard", 0)
        });
        placed.collect()
    }
}

fn lengths(ranges: &[Range<usize>]) -> Vec<usize> {
    ranges.iter().map(Range::len).collect()
}

impl FromStr for Axes {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Axes> {
        /// The product of four such sizes does not overflow.
        const SIZES: RangeInclusive<usize> = 1..=u16::MAX as usize;
        let mut sizes = [None; NAMES.len()];
        for axis in text.split(',') {
            let (name, size) = axis.split_once('=').context("write it as data=2,tensor=4")?;
            let place = NAMES.iter().position(|it| *it == name.trim());
            let place = place
                .with_context(|| format!("there is no axis {name:?}. Name some of {NAMES:?}"))?;
            let size = size.trim().parse().ok().filter(|it| SIZES.contains(it));
            let size =
                size.with_context(|| format!("give {name} a size from 1 to {}", SIZES.end()))?;
            ensure!(sizes[place].replace(size).is_none(), "it has {name} twice");
        }
        let [data, shard, tensor, pipeline] = sizes.map(|size| size.unwrap_or(1));
        Ok(Axes { data, shard, tensor, pipeline })
    }
}

impl fmt::Display for Axes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = NAMES.iter().zip([self.data, self.shard, self.tensor, self.pipeline]);
        let used =
            Vec::from_iter(all.filter(|it| it.1 > 1).map(|(name, size)| format!("{name}={size}")));
        f.write_str(&if used.is_empty() { "data=1".into() } else { used.join(",") })
    }
}
