//! The backend that hands a collective to [UCC](crate::coll::ucc).
//!
//! Each call to UCC stands between two of this crate's own barriers. The first barrier carries the
//! call's fingerprint, so UCC only ever sees calls on which all ranks agree, and a rank that is
//! early sleeps while it waits. During the second barrier every rank keeps driving UCC's progress
//! engine, because a rank that has finished may still hold data for the others, and UCC has no
//! file descriptor that could wake it later.
//!
//! Creating a UCC team can block, so that happens on a thread of its own. UCC needs an out-of-band
//! allgather for it, which the thread asks the engine to run.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, join_all, select};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::unbounded_channel;

use crate::buffer::Blocks;
use crate::call::{Call, Collective};
use crate::coll::hier::Subset;
use crate::coll::ucc::{self, OutOfBand, Plan, Session};
use crate::coll::{Backend, CollectiveContext, HostContext, algo};
use crate::engine::progress_thread::WATCH;
use crate::engine::{Executor, Source, until};
use crate::error::{Fallible, Fault};
use crate::group::Group;
use crate::select::{Implementation, Network, message_algorithm};

/// How long the engine polls without sleeping for one piece. If a piece takes longer, a rank must
/// be frozen or unreachable, and the progress thread's periodic passes are enough.
const POLLING_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a rank that leaves waits for a thread to return from UCC. The process cannot exit
/// safely while one is inside.
const THREAD_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Ucc {
    /// The idle sessions, one for each set of ranks that has used UCC.
    sessions: RefCell<FxHashMap<usize, Session>>,
    /// Each resolves when a thread that opens a session has returned from UCC.
    threads: RefCell<Vec<oneshot::Receiver<()>>>,
}

impl<'a> Backend<HostContext<'a>> for Ucc {
    async fn run(&self, context: &HostContext<'a>, call: &Call, _: Implementation) -> Fallible {
        let has_run = Box::pin(self.run_among(context, 0, &Subset::whole(*context), call)).await?;
        assert!(has_run, "the selector chooses UCC only for calls that it can run");
        Ok(())
    }

    async fn leave(&self, group: &Group) {
        self.sessions.take().into_values().for_each(Session::close);
        select(join_all(self.threads.take()), group.local.after(THREAD_TIMEOUT)).await;
    }
}

impl Ucc {
    /// Runs `call` among `ranks`, whose session is kept under `key`. Returns false, on all of those
    /// ranks, if UCC cannot run the call.
    pub(super) async fn run_among(
        &self,
        context: &HostContext<'_>,
        key: usize,
        ranks: &impl CollectiveContext,
        call: &Call,
    ) -> Fallible<bool> {
        let HostContext { group, memory, reducer, .. } = *context;
        let Some(plan) = Plan::of(call, reducer, ranks.rank(), ranks.size()) else {
            return Ok(false);
        };
        // From here on a peer may send to the session, so it must never be used after a failure.
        // Taking it out of the map ensures that.
        let session = self.sessions.borrow_mut().remove(&key);
        let barrier = Call::signal(Collective::Barrier);
        run_with_messages(group, ranks, &barrier).await?;
        let mut session = match session {
            Some(session) => session,
            None => self.open_session(context, ranks).await?,
        };
        for index in 0..plan.block.div_ceil(plan.piece) {
            let piece = |blocks: &Blocks, rank| blocks.get(rank).piece(index, plan.piece);
            let len = piece(&call.input, 0).len;
            let [input, _] = session.buffers(&plan, len);
            for (rank, bytes) in input.chunks_mut(len).enumerate() {
                memory.read_into(piece(&call.input, rank), bytes);
            }
            let polling = KeepPolling::start(group.executor());
            let outcome = session.run(&plan, len).await;
            drop(polling);
            if let Err(cause) = outcome {
                // Most likely a rank has died. The report of that is on its way, and says more.
                select(until(|| group.has_fault()), group.local.after(5 * WATCH)).await;
                return Err(Fault::system("run it in UCC", cause));
            }
            let [_, output] = session.buffers(&plan, len);
            for (rank, bytes) in output.chunks(len).enumerate() {
                memory.write(piece(&call.output, rank), bytes);
            }
            group.executor().yield_now().await;
        }
        let _polling = KeepPolling::start(group.executor());
        let mut closing = pin!(run_with_messages(group, ranks, &barrier));
        poll_fn(|cx| {
            // Only a collective can fail, and none is running in UCC.
            let _ = session.advance();
            closing.poll_unpin(cx)
        })
        .await?;
        self.sessions.borrow_mut().insert(key, session);
        Ok(true)
    }

    async fn open_session(
        &self,
        context: &HostContext<'_>,
        ranks: &impl CollectiveContext,
    ) -> Fallible<Session> {
        let HostContext { group, memory, .. } = *context;
        let config = group.local.config.clone();
        let library = ucc::load(config.ucc_library.as_deref())?;
        let doorbell = group.executor().alarm.doorbell.clone();
        let (requests, mut inbox) = unbounded_channel();
        let ((running, returned), (done, mut opened)) = (oneshot::channel(), oneshot::channel());
        let (rank, size) = (ranks.rank(), ranks.size());
        let out_of_band = Arc::new(OutOfBand { rank, size, requests, doorbell });
        let open = move || {
            let session = Session::open(library, &config, out_of_band.clone());
            drop((running, done.send(session)));
            out_of_band.doorbell.ring();
        };
        let thread = std::thread::Builder::new().name("unisono ucc".into()).spawn(open);
        thread.map_err(|error| Fault::system("start a thread for UCC", error))?;
        self.threads.borrow_mut().push(returned);
        let session = loop {
            let request = poll_fn(|_| inbox.try_recv().map_or(Poll::Pending, Poll::Ready));
            let (mine, reply) = match select(request, &mut opened).await {
                Either::Left((request, _)) => request,
                Either::Right((session, _)) => break session,
            };
            let all = Blocks::even(ranks.scratch(mine.len() * size)?, mine.len());
            let mine = Blocks::single(memory.scratch_from(&mine)?);
            let call = Call::moving(Collective::Allgather, 0, mine, all);
            run_with_messages(group, ranks, &call).await?;
            // The reply fails only if UCC has given up, and the thread then reports why.
            let _ = reply.send(memory.read(call.output.whole));
        };
        let advise = |it: &str| format!("{it}. UCC says why on stdout. Check the UCC_* variables");
        let session = session.unwrap_or_else(|_| Err("its thread panicked".into()));
        session.map_err(|cause| Fault::system("start UCC", cause.reword(advise)))
    }
}

async fn run_with_messages(group: &Group, ranks: &impl CollectiveContext, call: &Call) -> Fallible {
    let network = Network::new(group.link(), ranks.size());
    let algorithm = message_algorithm(&group.local.config.algorithms, call, &network, 0);
    Box::pin(algo::run(ranks, call, algorithm)).await
}

/// Keeps the engine from sleeping until this is dropped, or until [`POLLING_TIMEOUT`] has passed.
struct KeepPolling<'a>(&'a Executor, Rc<PollUntil>);

struct PollUntil(Instant);

impl Source for PollUntil {
    fn arm(&self) -> bool {
        Instant::now() > self.0
    }
}

impl<'a> KeepPolling<'a> {
    fn start(executor: &'a Executor) -> Self {
        let source = Rc::new(PollUntil(Instant::now() + POLLING_TIMEOUT));
        executor.add_source(source.clone());
        KeepPolling(executor, source)
    }
}

impl Drop for KeepPolling<'_> {
    fn drop(&mut self) {
        self.0.remove_source(&*self.1);
    }
}
