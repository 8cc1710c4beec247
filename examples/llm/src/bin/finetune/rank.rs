//! What each rank does: it trains with one team after another, until the last step.
//!
//! A team ends when it loses a rank, or when a replacement waits to join it. The next team goes on from
//! the state that its ranks have between them, and from the checkpoint only if a part of that is gone.

use std::future::ready;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures::{FutureExt, StreamExt};
use unisono::service::MembershipChange::Waiting;
use unisono::train::Checkpoints;
use unisono::train::candle::team_error;
use unisono::{Comm, Error, Reduce};

use crate::Options;
use crate::export::export;
use crate::job::Job;
use crate::state::{Parts, State};
use crate::team::{fail_together, first_rank, print_once, say, say_on};
use crate::trainer::{Plan, Trainer};

/// For how long a mesh that needs all of its ranks waits for replacements, before it takes another shape.
const PATIENCE: Duration = Duration::from_secs(10);
/// For how long a team waits for further replacements, once one is there.
const ADMISSION: Duration = Duration::from_secs(1);

enum Ending {
    Finished,
    ReplacementWaits,
}

pub async fn run(options: &Options) -> Result<()> {
    let mut comm = Comm::from_env().await?;
    let (mut job, mut state) = (None, None);
    loop {
        let error = match train(&mut comm, options, &mut job, &mut state).await {
            Ok(Ending::Finished) => break,
            Ok(Ending::ReplacementWaits) => {
                comm = comm.recover(ADMISSION).await?;
                continue;
            }
            Err(error) => error,
        };
        let cause = error.downcast_ref().or_else(|| team_error(error.downcast_ref()?));
        let Some(Error::PeerLost { .. } | Error::Aborted { .. }) = cause else { return Err(error) };
        let (size, needs_all) =
            (comm.size(), options.mesh.is_some_and(|it| it.replica_ranks() > 1));
        comm = if needs_all { comm.recover(PATIENCE).await? } else { comm.shrink().await? };
        let survivor = comm.succession().and_then(|it| it.survivors().next()).unwrap_or(0);
        say_on(
            &comm,
            survivor,
            format_args!("{error}\ngoing on with {} of {size} ranks", comm.size()),
        );
    }
    // The model has been saved, so a rank that is lost now is no failure.
    let _ = comm.close().await;
    Ok(())
}

/// Trains with one team. `job` and `state` are what this rank keeps for the next.
async fn train<'a>(
    comm: &mut Comm,
    options: &'a Options,
    job: &mut Option<Job<'a>>,
    state: &mut Option<State>,
) -> Result<Ending> {
    let prepared = Job::prepare(comm, options, job.as_ref()).await?;
    let job = &*job.insert(prepared);
    let mut saver =
        Saver { checkpoints: Checkpoints::open(comm, &options.output).await?, step: None };
    let trained = async {
        let axes = job.axes(comm.size());
        let plan = Plan::new(comm, job, axes).await?;
        let state = resume(comm, job, &plan.parts()?, &mut saver.checkpoints, state).await?;
        let trainer = Trainer::new(job, plan, state).await?;
        let processes = comm.allgather_value(&std::process::id()).await?;
        say(comm, format_args!("ranks: {}, in processes {processes:?}", comm.size()));
        if options.mesh.is_some() {
            say(comm, format_args!("mesh: {axes}"));
        }
        anyhow::Ok((take_steps(comm, job, trainer, state, &mut saver).await?, state))
    };
    let trained = trained.await;
    saver.abandon();
    if let (Ending::Finished, state) = trained? {
        export(comm, &options.output, &job.pretrained, state).await?;
        say(comm, format_args!("the model is in {:?}", options.output));
        return Ok(Ending::Finished);
    }
    Ok(Ending::ReplacementWaits)
}

/// Gives this rank its `parts` of the latest state: from the ranks, a checkpoint, or the model's files.
async fn resume<'a>(
    comm: &mut Comm,
    job: &Job<'_>,
    parts: &Parts,
    checkpoints: &mut Checkpoints,
    kept: &'a mut Option<State>,
) -> Result<&'a mut State> {
    let has_trained =
        first_rank(comm, kept.as_ref().is_some_and(|it| it.step.is_some())).await?.is_some();
    let state = kept.take().map_or_else(|| State::new(parts, &job.device), Ok);
    let state = kept.insert(state?);
    if has_trained && state.restore(comm, parts, &job.device).await? {
        return Ok(state);
    }
    state.reset(parts, &job.device)?;
    let loaded = match job.output.latest(comm, checkpoints).await? {
        Some((checkpoint, step)) => {
            if has_trained {
                say(comm, "going back to the checkpoint: a part of the state has no live replica");
            }
            state.load(comm, &checkpoint, step).await
        }
        None => {
            if has_trained {
                say(comm, "starting again from step 0: no rank that is left finds a checkpoint");
            }
            state.start(&job.pretrained)
        }
    };
    fail_together(comm, loaded).await.map(|()| state)
}

async fn take_steps(
    comm: &mut Comm,
    job: &Job<'_>,
    mut trainer: Trainer<'_>,
    state: &mut State,
    saver: &mut Saver,
) -> Result<Ending> {
    let (taken, last) = (state.step.expect("it has been resumed"), trainer.last_step());
    if taken >= last {
        say(comm, format_args!("{taken} steps are done already. For more, raise --steps"));
    } else if taken > 0 {
        say(comm, format_args!("resuming after step {taken}"));
    }
    let is_short = comm.size() < comm.job().size();
    let mut joiners = comm.job().membership().filter(|it| ready(matches!(it, Waiting { .. })));
    for step in taken + 1..=last {
        // The ranks hear of a replacement at different moments, and must stop at the same step.
        if is_short && first_rank(comm, joiners.next().now_or_never().is_some()).await?.is_some() {
            saver.finish(comm).await?;
            return Ok(Ending::ReplacementWaits);
        }
        let start = Instant::now();
        let (loss, norm) = trainer.step(comm, state).await?;
        if !norm.is_finite() {
            saver.finish(comm).await?;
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
        saver.report(comm).await?;
        if step < last && step.is_multiple_of(job.options.checkpoint_every) {
            saver.start(comm, job, state).await?;
        }
    }
    let traffic = trainer.traffic();
    // The gradients' memory is freed before the last checkpoint takes its own.
    drop(trainer);
    saver.start(comm, job, state).await?;
    saver.finish(comm).await?;
    let bytes = comm.allreduce(vec![traffic.sent, traffic.uncompressed], Reduce::Sum).await?;
    if let [sent @ (1..), whole] = bytes[..] {
        say(comm, format_args!("gradients between hosts: {sent} bytes in place of {whole}"));
    }
    Ok(Ending::Finished)
}

/// Saves checkpoints in the background, and says when each is safe. Its calls are collective.
struct Saver {
    checkpoints: Checkpoints,
    /// The step of the checkpoint that is being written.
    step: Option<u64>,
}

impl Saver {
    async fn start(&mut self, comm: &mut Comm, job: &Job<'_>, state: &State) -> Result<()> {
        self.finish(comm).await?;
        let started = state.save(&mut self.checkpoints, &job.output.identity).await;
        self.step = state.step.filter(|_| started.is_ok());
        fail_together(comm, started).await
    }

    /// As `finish`, but only if the writing has ended on some rank, and so is about to on all.
    async fn report(&mut self, comm: &mut Comm) -> Result<()> {
        if self.step.is_some() {
            let ended = self.checkpoints.flush().now_or_never();
            if first_rank(comm, ended.is_some()).await?.is_some() {
                return self.conclude(comm, ended).await;
            }
        }
        Ok(())
    }

    /// Waits for the checkpoint that is being written, if there is one.
    async fn finish(&mut self, comm: &mut Comm) -> Result<()> {
        self.conclude(comm, None).await
    }

    async fn conclude(
        &mut self,
        comm: &mut Comm,
        ended: Option<unisono::Result<()>>,
    ) -> Result<()> {
        let Some(step) = self.step.take() else { return Ok(()) };
        let saved = ended.unwrap_or(Ok(())).and(self.checkpoints.flush().await);
        fail_together(comm, saved.map_err(Into::into)).await?;
        say(comm, format_args!("saved a checkpoint after step {step}"));
        Ok(())
    }

    /// Leaves a checkpoint whose team has failed to another thread, as recovery need not wait for a disk.
    fn abandon(mut self) {
        if self.step.is_some() {
            let wait =
                move || unisono_llm::runtime().map(|it| it.block_on(self.checkpoints.flush()));
            drop(std::thread::Builder::new().spawn(wait));
        }
    }
}
