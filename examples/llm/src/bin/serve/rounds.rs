//! Generating in rounds, each of which adds a token to every request that is under way.
//!
//! Only rank 0 knows of clients. Before each round it tells all ranks which sequences are in it and
//! what they are fed. So a client can come or go only between rounds, and only for all ranks at once.
//!
//! A lost rank takes its part of every cache with it. So once it has been replaced, rank 0 starts the
//! requests that were under way over, and they get the tokens that they would have got.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use example_support::ranks::ChildRanks;
use tokio::sync::oneshot;
use unisono::train::candle::TensorParallel;
use unisono::{Comm, Located, Reduce};
use unisono_llm::model::layout::Layout;
use unisono_llm::model::{Cache, Model};
use unisono_llm::pretrained::Pretrained;

use crate::recovery::{Outage, Wait, has_lost_a_rank, make_whole};

/// The requests in a round. Each holds a cache on every rank.
const MAX_ACTIVE: usize = 16;
const MAX_WAITING: usize = 256;
/// A request that has been through so many losses fails, as it may be their cause.
const MOST_LOSSES: u8 = 3;
/// An idle server runs an empty round this often. That finds a lost rank before a client does, and
/// keeps the other ranks from reporting rank 0 as a straggler.
const IDLE_ROUND: Duration = Duration::from_millis(250);

/// The sequences in a round, each with its number and its new tokens. `None` ends the service.
type Round = Option<Vec<(u64, Vec<u32>)>>;

pub struct Request {
    /// Never empty.
    pub prompt: Vec<u32>,
    /// Never zero.
    pub max_tokens: usize,
    /// The tokens, or why the ranks have failed. The sender is dropped if too many requests wait.
    pub answer: oneshot::Sender<Result<Vec<u32>, String>>,
}

/// The queue from the HTTP handlers to rank 0. The ranks stop when it is dropped.
pub struct Queue {
    pub requests: SyncSender<Request>,
    /// Why the team is short, for as long as it is.
    pub failure: Arc<Mutex<Option<String>>>,
}

/// One rank's part of the model.
pub struct Rank {
    team: TensorParallel,
    model: Model,
    weights: Vec<Tensor>,
    caches: HashMap<u64, Cache>,
}

impl Rank {
    pub fn new(
        mut comm: Comm,
        pretrained: &Pretrained,
        device: &Device,
        dtype: DType,
    ) -> Result<Rank> {
        // A replacement may have come before those of other ranks.
        if comm.size() < comm.job().size() {
            make_whole(&mut comm, &mut Wait)?;
        }
        let team = TensorParallel::new(comm);
        let model =
            Model::new(&pretrained.config, Layout::for_serving, team.clone(), device, dtype)?;
        let stored = pretrained.weights()?;
        let weights = model.layout.weights.iter().map(|weight| {
            let dtype = if weight.shape.len() == 2 { dtype } else { DType::F32 };
            Ok(stored
                .read(&weight.name, &weight.bounds_on(team.rank()), dtype)?
                .to_device(device)?)
        });
        Ok(Rank { weights: weights.collect::<Result<_>>()?, model, team, caches: HashMap::new() })
    }

    /// The ranks' process ids, once all have loaded the model.
    pub fn processes(&mut self) -> Result<Vec<u32>> {
        Ok(self.team.comm().allgather_value(&std::process::id()).wait()?)
    }

    /// Goes on after `error` if that came from the loss of a rank. Returns the ranks' process ids, once
    /// the replacements have loaded the model.
    pub fn recover(
        &mut self,
        mut error: anyhow::Error,
        outage: &mut dyn Outage,
    ) -> Result<Vec<u32>> {
        self.caches.clear();
        while has_lost_a_rank(&mut self.team.comm()) {
            make_whole(&mut self.team.comm(), outage)?;
            match self.processes() {
                Ok(processes) => return Ok(processes),
                Err(next) => error = next,
            }
        }
        Err(error)
    }

    pub fn follow(mut self) -> Result<()> {
        loop {
            match self.run_round(None) {
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(error) => _ = self.recover(error, &mut Wait)?,
            }
        }
        // This shows rank 0 that every rank has heard of the end. A loss no longer matters here.
        _ = self.team.comm().barrier().wait();
        Ok(())
    }

    /// Runs the round that rank 0 gives, and returns each sequence's likeliest next token.
    fn run_round(&mut self, round: Option<&Round>) -> Result<Option<Vec<u32>>> {
        let Some(feeds) = self.team.comm().broadcast_value(round, 0).wait()? else {
            return Ok(None);
        };
        // The caches of sequences that are not in this round are dropped.
        let mut caches = std::mem::take(&mut self.caches);
        let mut sequences = Vec::from_iter(
            feeds
                .iter()
                .map(|(number, tokens)| (&tokens[..], caches.remove(number).unwrap_or_default())),
        );
        if sequences.is_empty() {
            self.team.comm().barrier().wait()?;
            return Ok(Some(Vec::new()));
        }
        // On a GPU the layers do not wait for their sums. Those are checked before a token is chosen.
        let scores = self.team.step(|| self.model.advance(&self.weights, &mut sequences))?;
        self.caches
            .extend(feeds.iter().zip(sequences).map(|(feed, sequence)| (feed.0, sequence.1)));

        // Each rank scores its part of the vocabulary, so only its best token need travel.
        let best = Vec::from_iter(scores.to_vec2::<f32>()?.into_iter().map(|row| {
            let tokens = row.into_iter().zip(self.model.vocabulary().start as u32..);
            let tokens = tokens.map(|(value, index)| Located { value, index });
            let worst = Located { value: f32::NEG_INFINITY, index: 0 };
            tokens.fold(worst, |best, it| if it.value > best.value { it } else { best })
        }));
        let best = self.team.comm().allreduce(best, Reduce::MaxLoc).wait()?;
        Ok(Some(best.iter().map(|it| it.index).collect()))
    }
}

/// Starts rank 0's thread, which keeps the model's arithmetic off the runtime. It replaces those of the
/// lost ranks that are among `followers`, and drops `is_running` when it ends.
pub fn lead(
    mut rank: Rank,
    ends_of_text: Vec<u32>,
    followers: ChildRanks,
    is_running: oneshot::Sender<()>,
) -> Result<(Queue, JoinHandle<Result<()>>)> {
    let ((requests, waiting), failure) = (mpsc::sync_channel(MAX_WAITING), Arc::default());
    let queue = Queue { requests, failure: Arc::clone(&failure) };
    let thread = thread::Builder::new().spawn(move || {
        let (_is_running, (active, backlog)) = (is_running, Default::default());
        let mut leader =
            Leader { ends_of_text, followers, waiting, failure, active, backlog, admitted: 0 };
        let ended = leader.run(&mut rank);
        ended.inspect_err(|error| leader.fail_requests(&example_support::describe(error)))?;
        ensure!(leader.followers.all_succeed()?, "a rank has failed while it stopped");
        Ok(())
    })?;
    Ok((queue, thread))
}

struct Leader {
    ends_of_text: Vec<u32>,
    followers: ChildRanks,
    waiting: Receiver<Request>,
    failure: Arc<Mutex<Option<String>>>,
    active: Vec<Sequence>,
    /// The waiting requests. They are taken out of the channel so that abandoned ones can be removed.
    backlog: VecDeque<Request>,
    admitted: u64,
}

struct Sequence {
    number: u64,
    request: Request,
    generated: Vec<u32>,
    losses: u8,
}

impl Outage for Leader {
    fn watch(&mut self, present: &[usize]) -> Result<()> {
        self.followers.replace_absent(present)
    }

    fn drags_on(&mut self) -> Result<()> {
        let cause = self.failure.lock().expect("no thread panics").clone().unwrap_or_default();
        self.fail_requests(&cause);
        ensure!(self.admit(), "stopped while a rank was missing");
        Ok(())
    }
}

impl Leader {
    fn run(&mut self, rank: &mut Rank) -> Result<()> {
        while self.admit() {
            if let Err(error) = self.advance(rank) {
                self.recover(rank, error)?;
            }
        }
        rank.run_round(Some(&None))?;
        Ok(rank.team.comm().barrier().wait()?)
    }

    /// Runs one round, and answers the requests that it finishes.
    fn advance(&mut self, rank: &mut Rank) -> Result<()> {
        let feeds = self.active.iter().map(|Sequence { number, request, generated, .. }| {
            (*number, generated.last().map_or_else(|| request.prompt.clone(), |&it| vec![it]))
        });
        let tokens = rank.run_round(Some(&Some(feeds.collect())))?.unwrap_or_default();
        for (mut sequence, token) in std::mem::take(&mut self.active).into_iter().zip(tokens) {
            let is_end = self.ends_of_text.contains(&token);
            sequence.generated.extend((!is_end).then_some(token));
            if is_end || sequence.generated.len() == sequence.request.max_tokens {
                // Its client may have gone during the round.
                let _ = sequence.request.answer.send(Ok(sequence.generated));
            } else {
                self.active.push(sequence);
            }
        }
        Ok(())
    }

    fn recover(&mut self, rank: &mut Rank, error: anyhow::Error) -> Result<()> {
        let cause = example_support::describe(&error);
        eprintln!("serve: recovering: {cause}");
        for sequence in &mut self.active {
            sequence.generated.clear();
            sequence.losses += 1;
        }
        for sequence in self.active.extract_if(.., |it| it.losses == MOST_LOSSES) {
            let _ = sequence.request.answer.send(Err(cause.clone()));
        }
        *self.failure.lock().expect("no thread panics") = Some(cause);
        let processes = rank.recover(error, self)?;
        *self.failure.lock().expect("no thread panics") = None;
        eprintln!("serve: whole again, in processes {processes:?}");
        Ok(())
    }

    fn fail_requests(&mut self, cause: &str) {
        let active = self.active.drain(..).map(|sequence| sequence.request);
        for request in active.chain(self.backlog.drain(..)).chain(self.waiting.try_iter()) {
            let _ = request.answer.send(Err(cause.into()));
        }
    }

    /// Drops the requests whose clients have gone, and admits new ones. Returns false once the service
    /// has stopped.
    fn admit(&mut self) -> bool {
        self.active.retain(|sequence| !sequence.request.answer.is_closed());
        let is_idle = self.active.is_empty() && self.backlog.is_empty();
        match self.waiting.recv_timeout(if is_idle { IDLE_ROUND } else { Duration::ZERO }) {
            Ok(request) => self.backlog.push_back(request),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return false,
        }
        self.backlog.extend(self.waiting.try_iter().take(MAX_WAITING));
        self.backlog.retain(|request| !request.answer.is_closed());
        while self.active.len() < MAX_ACTIVE
            && let Some(request) = self.backlog.pop_front()
        {
            self.admitted += 1;
            let (number, generated) = (self.admitted, Vec::new());
            self.active.push(Sequence { number, request, generated, losses: 0 });
        }
        self.backlog.truncate(MAX_WAITING);
        true
    }
}
