//! Generating in rounds, each of which adds a token to every request that is under way.
//!
//! Only rank 0 knows of clients. Before each round it tells all ranks which sequences are in it and
//! what they are fed. So a client can come or go only between rounds, and only for all ranks at once.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use candle_nn::VarBuilder;
use example_support::ranks::ChildRanks;
use tokio::sync::oneshot;
use unisono::train::candle::TensorParallel;
use unisono::{Comm, Located, Reduce};
use unisono_llm::model::{Cache, Gpt2, Sizes};

/// The requests in a round. Each holds a cache on every rank.
const MAX_ACTIVE: usize = 16;
const MAX_WAITING: usize = 256;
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
    /// The sender is dropped without an answer if the ranks have failed, or if too many requests wait.
    pub answer: oneshot::Sender<Vec<u32>>,
}

/// The queue from the HTTP handlers to rank 0. The ranks stop when it is dropped.
pub struct Queue {
    pub requests: SyncSender<Request>,
    pub failure: Arc<OnceLock<String>>,
}

/// One rank's part of the model.
pub struct Rank {
    team: TensorParallel,
    model: Gpt2,
    caches: HashMap<u64, Cache>,
}

impl Rank {
    pub fn new(comm: Comm, sizes: Sizes, weights: &VarBuilder) -> Result<Rank> {
        let team = TensorParallel::new(comm);
        Ok(Rank {
            model: Gpt2::new(sizes, weights, Some(team.clone()))?,
            team,
            caches: HashMap::new(),
        })
    }

    /// The ranks' process ids, once all have loaded the model.
    pub fn processes(&mut self) -> Result<Vec<u32>> {
        Ok(self.team.comm().allgather_value(&std::process::id()).wait()?)
    }

    pub fn follow(mut self) -> Result<()> {
        while self.run_round(None)?.is_some() {}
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
        let scores = self.model.advance(&mut sequences)?.to_vec2::<f32>()?;
        self.caches
            .extend(feeds.iter().zip(sequences).map(|(feed, sequence)| (feed.0, sequence.1)));

        // Each rank scores its part of the vocabulary, so only its best token need travel.
        let best = Vec::from_iter(scores.into_iter().map(|row| {
            let tokens = row.into_iter().zip(self.model.vocabulary.start as u32..);
            let tokens = tokens.map(|(value, index)| Located { value, index });
            let worst = Located { value: f32::NEG_INFINITY, index: 0 };
            tokens.fold(worst, |best, it| if it.value > best.value { it } else { best })
        }));
        let best = self.team.comm().allreduce(best, Reduce::MaxLoc).wait()?;
        Ok(Some(best.iter().map(|it| it.index).collect()))
    }
}

/// Starts rank 0's thread, which keeps the model's arithmetic off the runtime.
pub fn lead(
    rank: Rank,
    end_of_text: u32,
    followers: ChildRanks,
) -> Result<(Queue, JoinHandle<Result<()>>)> {
    let ((requests, waiting), failure) = (mpsc::sync_channel(MAX_WAITING), Arc::default());
    let queue = Queue { requests, failure: Arc::clone(&failure) };
    let thread = thread::Builder::new().spawn(move || {
        let mut leader =
            Leader { rank, end_of_text, active: Vec::new(), backlog: VecDeque::new(), admitted: 0 };
        let Err(error) = leader.run(&waiting) else {
            ensure!(followers.all_succeed()?, "a rank has failed while it stopped");
            return Ok(());
        };
        let cause = example_support::describe(&error);
        eprintln!("serve: answering 503 from now on: {cause}");
        failure.get_or_init(|| cause);
        drop((followers, leader));
        waiting.into_iter().for_each(drop);
        Err(anyhow!("stopped, after the ranks had failed"))
    })?;
    Ok((queue, thread))
}

struct Leader {
    rank: Rank,
    end_of_text: u32,
    active: Vec<Sequence>,
    /// The waiting requests. They are taken out of the channel so that abandoned ones can be removed.
    backlog: VecDeque<Request>,
    admitted: u64,
}

struct Sequence {
    number: u64,
    request: Request,
    generated: Vec<u32>,
}

impl Leader {
    fn run(&mut self, waiting: &Receiver<Request>) -> Result<()> {
        while self.admit(waiting) {
            let feeds = self.active.iter().map(|Sequence { number, request, generated }| {
                (*number, generated.last().map_or_else(|| request.prompt.clone(), |&it| vec![it]))
            });
            let tokens = self.rank.run_round(Some(&Some(feeds.collect())))?.unwrap_or_default();
            for (mut sequence, token) in std::mem::take(&mut self.active).into_iter().zip(tokens) {
                sequence.generated.extend((token != self.end_of_text).then_some(token));
                if token == self.end_of_text
                    || sequence.generated.len() == sequence.request.max_tokens
                {
                    // Its client may have gone during the round.
                    let _ = sequence.request.answer.send(sequence.generated);
                } else {
                    self.active.push(sequence);
                }
            }
        }
        self.rank.run_round(Some(&None)).map(drop)
    }

    /// Drops the requests whose clients have gone, and admits new ones. Returns false once the service
    /// has stopped.
    fn admit(&mut self, waiting: &Receiver<Request>) -> bool {
        self.active.retain(|sequence| !sequence.request.answer.is_closed());
        let is_idle = self.active.is_empty() && self.backlog.is_empty();
        match waiting.recv_timeout(if is_idle { IDLE_ROUND } else { Duration::ZERO }) {
            Ok(request) => self.backlog.push_back(request),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return false,
        }
        self.backlog.extend(waiting.try_iter().take(MAX_WAITING));
        self.backlog.retain(|request| !request.answer.is_closed());
        while self.active.len() < MAX_ACTIVE
            && let Some(request) = self.backlog.pop_front()
        {
            self.admitted += 1;
            self.active.push(Sequence { number: self.admitted, request, generated: Vec::new() });
        }
        self.backlog.truncate(MAX_WAITING);
        true
    }
}
