//! A deterministic simulator of the collective algorithms. It runs a whole team on one thread, in
//! virtual time, behind [`CollectiveContext`].
//!
//! The simulator enforces the whole contract of that trait: it tracks which bytes have a value and
//! which are in use by a transfer, lets sends wait for their receives, and reorders whatever a
//! network may reorder. An algorithm that passes here therefore does not rely on anything that a
//! real transport merely happens to do. The same seed always gives the same run.

mod case;
mod cluster;
mod fold;
mod hierarchy;
mod memory;
mod model;
mod tests;

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;

use crate::buffer::Span;
use crate::coll::{CollectiveContext, Part};
use crate::error::{Fallible, Fault};
use cluster::{Cluster, TaskKey};

/// Why a simulation did not end well.
#[derive(Debug, PartialEq)]
enum Failure {
    /// A rank's program returned an error.
    Fault { rank: usize, fault: Box<Fault> },
    /// A rank broke the contract of the context.
    Misuse { rank: usize, what: &'static str },
    /// These ranks are waiting, and no event is left that could wake them.
    Deadlock { ranks: Vec<usize> },
}

/// Runs `program` on every rank until all are done.
fn simulate<'w>(
    cluster: &'w Mutex<Cluster>,
    program: impl Fn(Simulated<'w>) -> LocalBoxFuture<'w, Fallible>,
) -> Result<(), Failure> {
    let size = cluster.lock().ranks.len();
    let start = |rank| Some(program(Simulated { cluster, rank, size, lane: 0 }));
    let mut programs: Vec<_> = (0..size).map(start).collect();
    // The cluster knows whom each event concerns, so it needs no waker.
    let mut cx = Context::from_waker(Waker::noop());
    loop {
        let Some(rank) = cluster.lock().next_to_run()? else { break };
        let Some(running) = &mut programs[rank] else { continue };
        if let Poll::Ready(result) = running.as_mut().poll(&mut cx) {
            result.map_err(|fault| Failure::Fault { rank, fault })?;
            programs[rank] = None;
            cluster.lock().leave(rank);
        }
    }
    let ranks: Vec<_> = (0..size).filter(|&rank| programs[rank].is_some()).collect();
    if ranks.is_empty() { cluster.lock().check_quiet() } else { Err(Failure::Deadlock { ranks }) }
}

/// One rank's context.
#[derive(Clone, Copy)]
struct Simulated<'w> {
    cluster: &'w Mutex<Cluster>,
    rank: usize,
    size: usize,
    lane: u8,
}

/// A transfer, a copy or a fold that is under way.
struct Pending<'w> {
    cluster: &'w Mutex<Cluster>,
    task_key: TaskKey,
}

impl Future for Pending<'_> {
    type Output = Fallible;

    fn poll(self: Pin<&mut Self>, _: &mut Context) -> Poll<Fallible> {
        self.cluster.lock().poll(self.task_key)
    }
}

impl<'w> Simulated<'w> {
    fn start(&self, action: impl FnOnce(&mut Cluster) -> TaskKey) -> Pending<'w> {
        Pending { cluster: self.cluster, task_key: action(&mut self.cluster.lock()) }
    }
}

impl<'w> CollectiveContext for Simulated<'w> {
    type Transfer = Pending<'w>;

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn lane(&self, lane: u8) -> Self {
        Simulated { lane, ..*self }
    }

    fn send(&self, peer: usize, data: Span) -> Pending<'w> {
        self.start(|cluster| cluster.send((self.rank, peer, self.lane), data))
    }

    fn recv(&self, peer: usize, into: Span) -> Pending<'w> {
        self.start(|cluster| cluster.recv((peer, self.rank, self.lane), into))
    }

    async fn copy(&self, from: Span, into: Span) {
        self.start(|cluster| cluster.copy(self.rank, from, into))
            .await
            .expect("only receives fail");
    }

    async fn fold(&self, parts: &[Part], into: Span) {
        self.start(|cluster| cluster.fold(self.rank, parts, into))
            .await
            .expect("only receives fail");
    }

    fn scratch(&self, len: usize) -> Fallible<Span> {
        Ok(self.cluster.lock().scratch(self.rank, len))
    }
}
