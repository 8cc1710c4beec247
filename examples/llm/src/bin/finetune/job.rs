//! What stays the same when the team changes: the model's files, the text and the output folder.

use std::rc::Rc;

use anyhow::{Result, anyhow, ensure};
use candle_core::Device;
use unisono::Comm;
use unisono_llm::pretrained::Pretrained;

use crate::axes::Axes;
use crate::output::Output;
use crate::team::{fail_together, first_rank, print_once, say};
use crate::{Options, tokens};

const DEFAULT_CONTEXT: usize = 128;

#[derive(Clone)]
pub struct Job<'a> {
    pub options: &'a Options,
    pub pretrained: Rc<Pretrained>,
    pub device: Device,
    pub output: Rc<Output>,
    tokens: Rc<Vec<u32>>,
    pub context: usize,
}

impl<'a> Job<'a> {
    /// Collective. The survivors of an earlier team have their `earlier` job, and give it to the others.
    pub async fn prepare(
        comm: &mut Comm,
        options: &'a Options,
        earlier: Option<&Job<'a>>,
    ) -> Result<Job<'a>> {
        let survivor = first_rank(comm, earlier.is_some()).await?;
        if let (None, Some(job)) = (first_rank(comm, earlier.is_none()).await?, earlier) {
            return Ok(job.clone());
        }
        let (size, local_rank) = (comm.job().size(), comm.split_by_host().await?.rank());
        let open = async || match earlier {
            Some(job) => Ok((job.pretrained.clone(), job.device.clone())),
            None => {
                let is_right = options.ranks.is_none_or(|ranks| usize::from(ranks) == size);
                ensure!(is_right, "the launcher has started {size} ranks. Leave out --ranks");
                let pretrained = Pretrained::open(&options.model).await?;
                if let Some(axes) = options.mesh {
                    let ranks = axes.ranks();
                    ensure!(
                        ranks == size,
                        "--mesh {axes} has {ranks} ranks, but the launcher has started {size}"
                    );
                    axes.check(&pretrained.config)?;
                }
                Ok((Rc::new(pretrained), unisono_llm::device(options.gpu, local_rank)?))
            }
        };
        // One rank of a host downloads the model, and the others find it in the cache.
        let opened = if local_rank == 0 { open().await.map(Some) } else { Ok(None) };
        let opened = match fail_together(comm, opened).await? {
            Some(opened) => Ok(opened),
            None => open().await,
        };
        let (pretrained, device) = fail_together(comm, opened).await?;

        let root = survivor.unwrap_or(0);
        let tokens = match earlier {
            _ if comm.rank() != root => Ok(Vec::new()),
            Some(job) => Ok(job.tokens.to_vec()),
            None => tokens::read(options, &pretrained),
        };
        let mut tokens = fail_together(comm, tokens).await?;
        tokens.resize(comm.broadcast_value(Some(&tokens.len()), root).await?, 0);
        let tokens = Rc::new(comm.broadcast(tokens, root).await?);
        let context = fail_together(comm, context(options, &pretrained, tokens.len())).await?;

        let text = Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes()));
        let identity = [
            ("model", pretrained.digest()?.to_string()),
            ("text", blake3::hash(&text).to_string()),
            ("--context", context.to_string()),
            ("--batch", options.batch.to_string()),
            ("--seed", options.seed.to_string()),
        ];
        let Options { steps, rate, checkpoint_every, micro_batch, dtype, .. } = options;
        // Only replicas of the whole model can differ in their numbers of micro-batches.
        let micro_batch = (options.mesh.is_some() || options.sharded).then_some(micro_batch);
        let others = (steps, rate, checkpoint_every, micro_batch, dtype);
        let all = comm.allgather_value(&format!("{identity:?}, {others:?}")).await?;
        if let Some(other) = all.iter().position(|it| *it != all[0]) {
            let error = anyhow!("rank {other} has another model or other options than rank 0");
            return Err(print_once(comm, error));
        }
        let mut output = Output::new(&options.output, identity);
        fail_together(comm, output.check()).await?;
        let is_first = comm.rank() == 0 && survivor.is_none();
        fail_together(comm, if is_first { output.claim() } else { Ok(()) }).await?;
        fail_together(comm, output.hold()).await?;

        let job = Job { options, pretrained, device, output: Rc::new(output), tokens, context };
        let (count, windows) = (job.tokens.len(), job.windows());
        if survivor.is_none() {
            say(comm, format_args!("text: {count} tokens, in {windows} windows of {context}"));
        }
        Ok(job)
    }

    /// The mesh for a team of so many ranks.
    pub fn axes(&self, ranks: usize) -> Axes {
        match self.options.sharded {
            true => Axes { shard: ranks, ..Axes::ONE_RANK },
            false => self.options.mesh.unwrap_or(Axes::ONE_RANK).fitted_to(ranks),
        }
    }

    pub fn windows(&self) -> usize {
        (self.tokens.len() - 1).div_ceil(self.context)
    }

    /// The tokens to learn from, and one more to predict. The last window ends with the text.
    pub fn window(&self, number: usize) -> &[u32] {
        let start = (number * self.context).min(self.tokens.len() - 1 - self.context);
        &self.tokens[start..=start + self.context]
    }
}

fn context(options: &Options, pretrained: &Pretrained, tokens: usize) -> Result<usize> {
    let positions = pretrained.config.positions;
    let fitting = DEFAULT_CONTEXT.min(positions).min(tokens.saturating_sub(1)).max(1);
    let context = options.context.map_or(fitting, |context| context as usize);
    ensure!(context <= positions, "the model takes {positions} tokens at most. Lower --context");
    ensure!(
        context < tokens,
        "the text has only {tokens} tokens. Name more files, or lower --context"
    );
    Ok(context)
}
