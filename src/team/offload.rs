//! Handing a collective to [UCC](crate::coll::ucc), for the whole team or along a rail between hosts.
//!
//! It stands between two barriers of the crate's own. The first bears the call's fingerprint, so
//! UCC sees only calls that agree, and a late rank is awaited asleep. The second keeps every rank
//! driving UCC until none needs it, as UCC has no descriptor that could wake one later.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{join_all, select};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::unbounded_channel;

use super::{Operation, Team};
use crate::buffer::{Blocks, Span};
use crate::call::{Call, Collective};
use crate::coll::CollectiveContext;
use crate::coll::algo;
use crate::coll::ucc::{self, Event, Exchange, Plan, Session};
use crate::engine::progress_thread::WATCH;
use crate::engine::{Executor, Source, until};
use crate::error::{Fallible, Fault};

/// How long the engine stays awake for one piece. After that a rank must be frozen or cut off, and
/// the progress thread's looks are enough.
const VIGIL: Duration = Duration::from_secs(1);
/// How long a rank that leaves waits for a thread to come out of UCC. It is not safe to exit meanwhile.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Offload {
    /// By rail, or `None` for the whole team. One that is at work is with its operation.
    sessions: RefCell<FxHashMap<Option<usize>, Session>>,
    /// Each ends with a thread that is inside UCC.
    threads: RefCell<Vec<oneshot::Receiver<()>>>,
}

impl Operation<'_> {
    /// Whether the rules give the call to UCC.
    #[inline]
    pub(super) fn is_for_ucc(&self, call: &Call, bytes: usize) -> bool {
        let Operation { team, .. } = self;
        team.control_block.get().is_none()
            && team.context.config.algorithms.offloads(call.collective, bytes, team.size())
    }

    /// Has UCC carry out `call` among `group`. Returns false, on all ranks, if it is not one for UCC.
    pub(super) async fn offload(
        &self,
        rail: Option<usize>,
        group: &impl CollectiveContext,
        call: &Call,
    ) -> Fallible<bool> {
        let Some(plan) = Plan::of(call, self.reducer, group.rank(), group.size()) else {
            return Ok(false);
        };
        let (sessions, barrier) = (&self.team.offload.sessions, Call::signal(Collective::Barrier));
        // From here on a peer may send to it, so after a failure it must not be used again.
        let session = sessions.borrow_mut().remove(&rail);
        self.run_among(group, &barrier).await?;
        let mut session = match session {
            Some(session) => session,
            None => self.open_session(group).await?,
        };
        for index in 0..plan.block.div_ceil(plan.piece) {
            let piece = |blocks: &Blocks, rank| blocks.get(rank).piece(index, plan.piece);
            let len = piece(&call.input, 0).len;
            let [given, _] = session.buffers(&plan, len);
            for (rank, bytes) in given.chunks_mut(len).enumerate() {
                self.memory.read_into(piece(&call.input, rank), bytes);
            }
            if let Err(cause) = self.run_piece(&mut session, &plan, len).await {
                // Most likely a rank has died, and the news is on its way.
                select(until(|| self.team.health.has_fault()), self.team.context.after(5 * WATCH))
                    .await;
                return Err(Fault::system("run it in UCC", cause));
            }
            let [_, got] = session.buffers(&plan, len);
            for (rank, bytes) in got.chunks(len).enumerate() {
                self.memory.write(piece(&call.output, rank), bytes);
            }
            self.team.executor().yield_now().await;
        }
        let (_awake, mut ending) = (self.stay_awake(), pin!(self.run_among(group, &barrier)));
        poll_fn(|cx| {
            // Only a collective can fail, and there is none.
            let _ = session.advance();
            ending.poll_unpin(cx)
        })
        .await?;
        sessions.borrow_mut().insert(rail, session);
        Ok(true)
    }

    async fn run_piece(
        &self,
        session: &mut Session,
        plan: &Plan,
        len: usize,
    ) -> Result<(), String> {
        let _awake = self.stay_awake();
        session.start(plan, len)?;
        poll_fn(|_| match session.advance() {
            Ok(false) => Poll::Pending,
            ended => Poll::Ready(ended.map(drop)),
        })
        .await
    }

    async fn run_among(&self, group: &impl CollectiveContext, call: &Call) -> Fallible {
        let algorithm = self.team.context.config.algorithms.over_network(call, group.size());
        Box::pin(algo::run(group, call, algorithm)).await
    }

    async fn open_session(&self, group: &impl CollectiveContext) -> Fallible<Session> {
        let config = self.team.context.config.clone();
        let library = ucc::load(config.ucc_library.as_deref())?;
        let doorbell = self.team.executor().alarm.doorbell.clone();
        let ((events, mut inbox), (running, ended)) = (unbounded_channel(), oneshot::channel());
        let (rank, size) = (group.rank(), group.size());
        let exchange = Arc::new(Exchange { rank, size, events, doorbell });
        let open = move || {
            let opened = Session::open(library, &config, exchange.clone());
            drop(running);
            exchange.post(Event::Opened(opened));
        };
        let thread = std::thread::Builder::new().name("unisono ucc".into()).spawn(open);
        thread.map_err(|error| Fault::system("start a thread for UCC", error))?;
        self.team.offload.threads.borrow_mut().push(ended);
        loop {
            match poll_fn(|_| inbox.try_recv().map_or(Poll::Pending, Poll::Ready)).await {
                Event::Allgather(mine, reply) => {
                    let all = self.allgather_among(group, &mine).await?;
                    // It fails only if UCC has given up, which the next event says.
                    let _ = reply.send(self.memory.read(all));
                }
                Event::Opened(opened) => {
                    let advice = "UCC says why on stdout. Check the UCC_* variables";
                    return opened
                        .map_err(|cause| Fault::system("start UCC", format!("{cause}. {advice}")));
                }
            }
        }
    }

    async fn allgather_among(&self, group: &impl CollectiveContext, mine: &[u8]) -> Fallible<Span> {
        let (all, len) = (group.scratch(mine.len() * group.size())?, mine.len());
        let mine = Blocks::single(self.memory.scratch_from(mine)?);
        let call = Call::moving(Collective::Allgather, 0, mine, Blocks::even(all, len));
        self.run_among(group, &call).await.map(|()| all)
    }

    fn stay_awake(&self) -> Awake<'_> {
        let (executor, vigil) = (self.team.executor(), Rc::new(Vigil(Instant::now() + VIGIL)));
        executor.add_source(vigil.clone());
        Awake(executor, vigil)
    }
}

impl Team {
    /// Closes this team's sessions, as the rank leaves it.
    pub(super) async fn release_ucc(&self) {
        self.offload.sessions.take().into_values().for_each(Session::close);
        select(join_all(self.offload.threads.take()), self.context.after(PATIENCE)).await;
    }
}

/// Keeps the engine from parking until a given time.
struct Vigil(Instant);

impl Source for Vigil {
    fn arm(&self) -> bool {
        Instant::now() > self.0
    }
}

struct Awake<'a>(&'a Executor, Rc<Vigil>);

impl Drop for Awake<'_> {
    fn drop(&mut self) {
        self.0.remove_source(&*self.1);
    }
}
