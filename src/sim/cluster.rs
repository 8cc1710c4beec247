//! The state of a simulated team: clocks, links, messages, and the events still to come.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::task::Poll;

use slab::Slab;

use super::Failure;
use super::fold::{Element, Fold, elements};
use super::memory::{Access, Checked, Memory};
use super::model::{Model, Time};
use crate::buffer::Span;
use crate::coll::Part;
use crate::coll::SCRATCH;
use crate::error::{Fallible, Fault};
use crate::random::Random;

/// Sender, receiver and lane.
pub type Route = (usize, usize, u8);

/// Names a [`Task`].
pub type TaskKey = usize;

pub struct Cluster {
    /// Whether weights may count hosts and not ranks, as they do in a leader group. They must then
    /// be in the right proportion only for a mean.
    pub counts_hosts: bool,
    pub ranks: Vec<Rank>,
    /// The bytes sent from one rank to another.
    pub traffic: HashMap<(usize, usize), usize>,
    model: Model,
    fold: Fold,
    random: Random,
    /// Ordered by time, and then by a random number.
    events: BinaryHeap<Reverse<(Time, u64, Event)>>,
    tasks: Slab<Task>,
    messages: Slab<Message>,
    misuse: Option<Failure>,
}

#[derive(Default)]
pub struct Rank {
    pub memory: Memory,
    pub entered: Time,
    /// When its processor is next free. At the end, when the rank left.
    pub clock: Time,
    pub scratch: usize,
    /// When the link of the host with this number is next free, in each direction.
    outbound_free: Time,
    inbound_free: Time,
    /// Messages to this rank of which only one end has been started, oldest first.
    unmatched: VecDeque<usize>,
    open_tasks: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Run { rank: usize },
    Arrive { message: usize },
}

/// A send, receive, copy or fold. It holds its spans until its rank has seen it end.
struct Task {
    rank: usize,
    spans: Vec<Span>,
    end: Option<Time>,
    result: Fallible,
    is_awaited: bool,
}

struct Message {
    route: Route,
    send: Option<End>,
    recv: Option<End>,
    bytes: Vec<u8>,
    arrived: Option<Time>,
}

#[derive(Clone, Copy)]
struct End {
    task_key: TaskKey,
    span: Span,
    started: Time,
}

impl Cluster {
    pub fn new(memories: Vec<Memory>, model: Model, fold: Fold, seed: u64) -> Cluster {
        let ranks = memories.into_iter().map(|memory| Rank { memory, ..Rank::default() }).collect();
        let (events, tasks, messages) = Default::default();
        let random = Random::new(seed);
        let mut cluster = Cluster {
            counts_hosts: false,
            traffic: HashMap::new(),
            ranks,
            model,
            fold,
            random,
            events,
            tasks,
            messages,
            misuse: None,
        };
        for rank in 0..cluster.ranks.len() {
            let entered = 10 * cluster.delay();
            cluster.ranks[rank].entered = entered;
            cluster.schedule(entered, Event::Run { rank });
        }
        cluster
    }

    /// Lets time pass until a rank can go on.
    pub fn next_to_run(&mut self) -> Result<Option<usize>, Failure> {
        self.misuse.take().map_or(Ok(()), Err)?;
        while let Some(Reverse((now, _, event))) = self.events.pop() {
            match event {
                Event::Arrive { message } => self.arrive(message, now),
                Event::Run { rank } => {
                    self.ranks[rank].clock = now.max(self.ranks[rank].clock);
                    return Ok(Some(rank));
                }
            }
        }
        Ok(None)
    }

    pub fn leave(&mut self, rank: usize) {
        self.require(rank, self.ranks[rank].open_tasks == 0, "left without awaiting a transfer");
    }

    /// To be called once all ranks have left.
    pub fn check_quiet(&self) -> Result<(), Failure> {
        self.messages.iter().next().map_or(Ok(()), |(_, message)| {
            Err(Failure::Misuse { rank: message.route.0, what: "sent what nobody received" })
        })
    }

    pub fn poll(&mut self, task_key: TaskKey) -> Poll<Fallible> {
        let task = &mut self.tasks[task_key];
        let rank = &mut self.ranks[task.rank];
        if task.end.is_some_and(|end| end <= rank.clock) {
            task.spans.iter().for_each(|&span| rank.memory.release(span));
            rank.open_tasks -= 1;
            return Poll::Ready(self.tasks.remove(task_key).result);
        }
        if !std::mem::replace(&mut task.is_awaited, true)
            && let Some(end) = task.end
        {
            let rank = task.rank;
            self.schedule(end, Event::Run { rank });
        }
        Poll::Pending
    }

    pub fn send(&mut self, route: Route, data: Span) -> TaskKey {
        let end = self.start_transfer(route.0, route.1, data, Access::Read);
        *self.traffic.entry((route.0, route.1)).or_default() += data.len;
        let key = self.find(route, |message| message.send.is_none());
        self.messages[key].bytes = self.load(route.0, data);
        self.messages[key].send = Some(end);
        if data.len < self.model.eager_below {
            let gone = self.depart(key, end, end.started);
            let is_copy = self.model.is_within_a_host(route.0, route.1);
            self.finish(end.task_key, if is_copy { gone } else { end.started });
        } else {
            self.try_rendezvous(key);
        }
        end.task_key
    }

    pub fn recv(&mut self, route: Route, into: Span) -> TaskKey {
        let end = self.start_transfer(route.1, route.0, into, Access::Write);
        let key = self.find(route, |message| message.recv.is_none());
        self.messages[key].recv = Some(end);
        self.try_rendezvous(key);
        self.try_deliver(key);
        end.task_key
    }

    pub fn copy(&mut self, rank: usize, from: Span, into: Span) -> TaskKey {
        self.require(rank, from.len == into.len, "copied between different lengths");
        let bytes = self.load(rank, from);
        self.compute(rank, &[from], into, &bytes)
    }

    pub fn fold(&mut self, rank: usize, parts: &[Part], into: Span) -> TaskKey {
        let spans: Vec<_> = parts.iter().map(|part| part.span).collect();
        let whole = |bytes: usize| bytes.is_multiple_of(size_of::<Element>());
        let fits = |span: &Span| span.len == into.len && whole(span.offset) && whole(span.len);
        self.require(
            rank,
            fits(&into) && spans.iter().all(fits),
            "folded uneven or split elements",
        );
        let values: Vec<_> = spans.iter().map(|&span| self.load(rank, span)).collect();
        let mut result = Vec::new();
        if self.misuse.is_none() {
            let ranks = |value| elements(value).iter().map(|element| u32::from(element.ranks));
            let unit = match ranks(&values[0]).next() {
                Some(first) if self.counts_hosts => first / parts[0].ranks,
                _ => 1,
            };
            let weighs_right = (parts.iter().zip(&values))
                .all(|(part, value)| ranks(value).all(|ranks| ranks == part.ranks * unit));
            let may_differ = self.counts_hosts && self.fold != Fold::Mean;
            self.require(rank, weighs_right || may_differ, "gave a part the wrong weight");
            result = self.fold.vectors(&Vec::from_iter(values.iter().map(Vec::as_slice)));
        }
        self.compute(rank, &spans, into, &result)
    }

    pub fn scratch(&mut self, rank: usize, len: usize) -> Span {
        self.ranks[rank].scratch += len;
        self.require(rank, self.ranks[rank].scratch <= SCRATCH, "took too much scratch");
        let span = self.ranks[rank].memory.allocate(len);
        self.ranks[rank].memory.allow_writing(span);
        span
    }

    /// A copy or a fold. It ends a little later, as it would on a GPU, so that the other lane can
    /// run meanwhile.
    fn compute(&mut self, rank: usize, sources: &[Span], into: Span, result: &[u8]) -> TaskKey {
        let reads = sources.iter().filter(|&&span| span != into).map(|&span| (span, Access::Read));
        let task_key = self.start_task(rank, reads.chain([(into, Access::Write)]));
        self.ranks[rank].memory.store(into, result);
        self.ranks[rank].clock += self.model.in_memory(sources.len() * into.len);
        let end = self.ranks[rank].clock + self.delay();
        self.finish(task_key, end);
        task_key
    }

    fn start_transfer(&mut self, rank: usize, peer: usize, span: Span, access: Access) -> End {
        self.require(rank, peer != rank, "took itself for a peer");
        let is_near = self.model.is_within_a_host(rank, peer);
        self.ranks[rank].clock += if is_near { 0 } else { self.model.overhead };
        let task_key = self.start_task(rank, [(span, access)].into_iter());
        End { task_key, span, started: self.ranks[rank].clock }
    }

    fn start_task(&mut self, rank: usize, uses: impl Iterator<Item = (Span, Access)>) -> TaskKey {
        let mut spans = Vec::new();
        for (span, access) in uses {
            let held = self.ranks[rank].memory.hold(span, access);
            self.check(rank, held);
            spans.push(span);
        }
        self.ranks[rank].open_tasks += 1;
        self.tasks.insert(Task { rank, spans, end: None, result: Ok(()), is_awaited: false })
    }

    fn finish(&mut self, task_key: TaskKey, end: Time) {
        let task = &mut self.tasks[task_key];
        task.end = Some(end);
        if task.is_awaited {
            let rank = task.rank;
            self.schedule(end, Event::Run { rank });
        }
    }

    /// The oldest message on `route` that lacks the end being started, or else a new one.
    fn find(&mut self, route: Route, lacks: fn(&Message) -> bool) -> usize {
        let (unmatched, messages) = (&mut self.ranks[route.1].unmatched, &mut self.messages);
        let waiting =
            unmatched.iter().position(|&key| messages[key].route == route && lacks(&messages[key]));
        waiting.and_then(|index| unmatched.remove(index)).unwrap_or_else(|| {
            let blank = Message { route, send: None, recv: None, bytes: Vec::new(), arrived: None };
            *unmatched.push_back_mut(messages.insert(blank))
        })
    }

    /// A long message leaves once its announcement has met the receive, and the answer is back.
    fn try_rendezvous(&mut self, key: usize) {
        if let Message { send: Some(send), recv: Some(recv), .. } = self.messages[key]
            && send.span.len >= self.model.eager_below
        {
            let met = recv.started.max(send.started + self.model.latency);
            let gone = self.depart(key, send, met + self.model.latency) + self.delay();
            self.finish(send.task_key, gone);
        }
    }

    /// Queues a message on the sender's link. Returns when its last byte has left.
    fn depart(&mut self, key: usize, send: End, ready: Time) -> Time {
        let (from, to, _) = self.messages[key].route;
        if self.model.is_within_a_host(from, to) {
            let copied = ready + self.model.in_memory(send.span.len);
            self.schedule(copied, Event::Arrive { message: key });
            return copied;
        }
        let free = &mut self.ranks[(self.model.host_of)(from)].outbound_free;
        let start = ready.max(*free);
        *free = start + self.model.on_link(send.span.len);
        let (gone, arrival) = (*free, start + self.model.latency + self.delay());
        self.schedule(arrival, Event::Arrive { message: key });
        gone
    }

    /// Queues a message on the receiver's link.
    fn arrive(&mut self, key: usize, now: Time) {
        let message = &mut self.messages[key];
        let ((from, to, _), len) = (message.route, message.send.map_or(0, |send| send.span.len));
        message.arrived = Some(now);
        if !self.model.is_within_a_host(from, to) {
            let free = &mut self.ranks[(self.model.host_of)(to)].inbound_free;
            *free = now.max(*free) + self.model.on_link(len);
            message.arrived = Some(*free);
        }
        self.try_deliver(key);
    }

    fn try_deliver(&mut self, key: usize) {
        let Message { route, send: Some(send), recv: Some(recv), arrived: Some(arrived), .. } =
            self.messages[key]
        else {
            return;
        };
        self.ranks[route.1].memory.store(recv.span, &self.messages.remove(key).bytes);
        let (sent, expected) = (send.span.len, recv.span.len);
        if sent != expected {
            let fault = Fault::Length { peer: route.0, sent, expected };
            self.tasks[recv.task_key].result = Err(Box::new(fault));
        }
        self.finish(recv.task_key, arrived.max(recv.started));
    }

    fn schedule(&mut self, time: Time, event: Event) {
        self.events.push(Reverse((time, self.random.number(), event)));
    }

    /// A random delay. It is often zero or short, and now and then long enough for other ranks to
    /// get several rounds ahead.
    fn delay(&mut self) -> Time {
        let scale = self.random.pick(&[0, 0, 0, 1, 1, 1, 1, 30]);
        self.random.number() % (scale * self.model.jitter + 1)
    }

    fn load(&mut self, rank: usize, span: Span) -> Vec<u8> {
        let bytes = self.ranks[rank].memory.load(span);
        self.check(rank, bytes)
    }

    fn require(&mut self, rank: usize, holds: bool, what: &'static str) {
        self.check(rank, if holds { Ok(()) } else { Err(what) })
    }

    /// Records the first misuse, which ends the simulation when its rank next waits.
    fn check<T: Default>(&mut self, rank: usize, result: Checked<T>) -> T {
        result.unwrap_or_else(|what| {
            self.misuse.get_or_insert(Failure::Misuse { rank, what });
            T::default()
        })
    }
}
