//! What each rank does: it prepares, trains, and goes on with the survivors when a rank is lost.

use std::fmt::Display;
use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use unisono::train::candle::team_error;
use unisono::{Comm, Error, Reduce};
use unisono_llm::pretrained::Pretrained;

use crate::checkpoint::Output;
use crate::trainer::{State, Trainer};
use crate::{Options, tokens};

const DEFAULT_CONTEXT: usize = 128;

/// What stays the same when the team changes.
pub struct Job<'a> {
    pub options: &'a Options,
    pub pretrained: Pretrained,
    pub device: Device,
    tokens: Vec<u32>,
    context: usize,
    output: Output,
}

/// An error that all ranks have, and that rank 0 prints.
#[derive(Debug, thiserror::Error)]
#[error("see rank 0")]
pub struct Reported;

pub async fn run_rank(options: &Options) -> Result<()> {
    let mut comm = Comm::from_env().await?;
    let job = Job::prepare(&mut comm, options).await?;
    let (mut kept, first_size) = (None, comm.size());
    loop {
        let has_shrunk = comm.size() < first_size;
        let Err(error) = job.train(&mut comm, &mut kept, has_shrunk).await else { break };
        let cause = error.downcast_ref().or_else(|| team_error(error.downcast_ref()?));
        let Some(Error::PeerLost { .. }) = cause else { return Err(error) };
        let size = comm.size();
        comm = comm.shrink().await?;
        say(&comm, format_args!("{error}\ngoing on with {} of {size} ranks", comm.size()));
    }
    // The model has been saved, so a rank that is lost now is no failure.
    let _ = comm.close().await;
    Ok(())
}

impl<'a> Job<'a> {
    async fn prepare(comm: &mut Comm, options: &'a Options) -> Result<Job<'a>> {
        let (size, local_rank) = (comm.size(), comm.split_by_host().await?.rank());
        let first = async {
            let is_right = options.ranks.is_none_or(|ranks| usize::from(ranks) == size);
            ensure!(is_right, "the launcher has started {size} ranks. Leave out --ranks");
            // One rank of a host downloads the model, and the others find it in the cache.
            let pretrained =
                if local_rank == 0 { Some(Pretrained::open(&options.model).await?) } else { None };
            Ok((pretrained, unisono_llm::device(options.gpu, local_rank)?))
        };
        let (pretrained, device) = fail_together(comm, first.await).await?;
        let pretrained = match pretrained {
            Some(pretrained) => pretrained,
            None => Pretrained::open(&options.model).await?,
        };

        let tokens =
            if comm.rank() == 0 { tokens::read(options, &pretrained) } else { Ok(Vec::new()) };
        let mut tokens = fail_together(comm, tokens).await?;
        tokens.resize(comm.broadcast_value(Some(&tokens.len()), 0).await?, 0);
        let tokens = comm.broadcast(tokens, 0).await?;
        let context = fail_together(comm, context(options, &pretrained, tokens.len())).await?;

        let text = Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes()));
        let identity = [
            ("model", pretrained.digest()?.to_string()),
            ("text", blake3::hash(&text).to_string()),
            ("--context", context.to_string()),
            ("--batch", options.batch.to_string()),
            ("--seed", options.seed.to_string()),
        ];
        let Options { steps, rate, checkpoint_every, .. } = options;
        let all = comm
            .allgather_value(&format!("{identity:?}, {:?}", (steps, rate, checkpoint_every)))
            .await?;
        if let Some(other) = all.iter().position(|it| *it != all[0]) {
            return Err(print_once(
                comm,
                anyhow!("rank {other} has another model or other options than rank 0"),
            ));
        }
        let mut output = Output::new(&options.output, identity);
        fail_together(comm, output.check()).await?;
        fail_together(comm, if comm.rank() == 0 { output.claim() } else { Ok(()) }).await?;
        fail_together(comm, output.hold()).await?;

        let job = Job { options, pretrained, device, tokens, context, output };
        let (count, windows) = (job.tokens.len(), job.windows());
        say(comm, format_args!("text: {count} tokens, in {windows} windows of {context}"));
        Ok(job)
    }

    /// Trains to the end with this team. If that fails, `kept` has what this rank could save of it.
    async fn train(
        &self,
        comm: &mut Comm,
        kept: &mut Option<State>,
        has_shrunk: bool,
    ) -> Result<()> {
        let state = fail_together(comm, kept.clone().map_or_else(|| self.stored(), Ok)).await?;
        let mut trainer = Trainer::new(comm, self, &state).await?;
        drop((state, kept.take()));
        if has_shrunk && self.options.sharded && trainer.steps_taken() == 0 {
            say(comm, "starting again from step 0: no rank that is left finds a checkpoint");
        }
        let trained = self.take_steps(comm, &mut trainer).await;
        // With sharding, the lost rank's shard is gone, so training must go back to the checkpoint.
        if trained.is_err() && !self.options.sharded {
            let tensors = trainer.tensors(comm.rank()).await?;
            let tensors = VarBuilder::from_tensors(tensors, DType::F32, &self.device);
            *kept = Some(State { step: trainer.steps_taken(), tensors });
        }
        trained
    }

    fn stored(&self) -> Result<State> {
        match self.output.load(&self.device)? {
            Some(checkpoint) => Ok(checkpoint),
            None => Ok(State { step: 0, tensors: self.pretrained.weights(&self.device)? }),
        }
    }

    async fn take_steps(&self, comm: &mut Comm, trainer: &mut Trainer<'_>) -> Result<()> {
        let processes = comm.allgather_value(&std::process::id()).await?;
        say(comm, format_args!("ranks: {}, in processes {processes:?}", comm.size()));
        let (taken, last) = (trainer.steps_taken(), trainer.last_step());
        if taken >= last {
            say(comm, format_args!("{taken} steps are done already. For more, raise --steps"));
        } else if taken > 0 {
            say(comm, format_args!("resuming after step {taken}"));
        }
        for step in taken + 1..=last {
            let start = Instant::now();
            let (loss, norm) = trainer.step(comm).await?;
            if !norm.is_finite() {
                return Err(print_once(
                    comm,
                    anyhow!("training has diverged at step {step}. Lower --rate"),
                ));
            }
            let seconds = start.elapsed().as_secs_f32();
            say(
                comm,
                format_args!("step {step}/{last}  loss {loss:.6}  norm {norm:.4}  {seconds:.2} s"),
            );
            if step < last && step.is_multiple_of(self.options.checkpoint_every) {
                self.save(comm, trainer).await?;
            }
        }
        self.save(comm, trainer).await?;

        let traffic = trainer.optimizer.traffic();
        let bytes = comm.allreduce(vec![traffic.sent, traffic.uncompressed], Reduce::Sum).await?;
        if let [sent @ (1..), whole] = bytes[..] {
            say(comm, format_args!("gradients between hosts: {sent} bytes in place of {whole}"));
        }
        let exported = match comm.rank() {
            0 => self.output.export(&self.pretrained, &trainer.weights()),
            _ => Ok(()),
        };
        let folder = &self.options.output;
        let exported = exported.map(|()| say(comm, format_args!("the model is in {folder:?}")));
        fail_together(comm, exported).await
    }

    async fn save(&self, comm: &mut Comm, trainer: &mut Trainer<'_>) -> Result<()> {
        let (step, tensors) = (trainer.steps_taken(), trainer.tensors(0).await?);
        fail_together(
            comm,
            if comm.rank() == 0 { self.output.save(step, &tensors) } else { Ok(()) },
        )
        .await?;
        say(comm, format_args!("saved a checkpoint after step {step}"));
        Ok(())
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
    let positions = pretrained.sizes.positions;
    let fitting = DEFAULT_CONTEXT.min(positions).min(tokens.saturating_sub(1)).max(1);
    let context = options.context.map_or(fitting, |context| context as usize);
    ensure!(context <= positions, "the model takes {positions} tokens at most. Lower --context");
    ensure!(
        context < tokens,
        "the text has only {tokens} tokens. Name more files, or lower --context"
    );
    Ok(context)
}

/// Fails on all ranks if `own` has on any. A rank that failed alone would look like a lost one, and
/// the others would go on into the same failure.
pub async fn fail_together<T>(comm: &mut Comm, own: Result<T>) -> Result<T> {
    let problems = comm.allgather_value(&own.as_ref().err().map(example_support::describe)).await?;
    match problems.into_iter().enumerate().find_map(|(rank, problem)| Some((rank, problem?))) {
        None => own,
        Some((0, problem)) => Err(print_once(comm, anyhow!(problem))),
        Some((rank, problem)) => Err(print_once(comm, anyhow!("on rank {rank}: {problem}"))),
    }
}

/// Keeps an error that every rank has on rank 0, and replaces it with [`Reported`] on the others.
fn print_once(comm: &Comm, error: anyhow::Error) -> anyhow::Error {
    if comm.rank() == 0 { error } else { Reported.into() }
}

fn say(comm: &Comm, line: impl Display) {
    if comm.rank() == 0 {
        // Training is worth finishing even if nobody reads this any more.
        let _ = writeln!(stdout(), "{line}");
    }
}
