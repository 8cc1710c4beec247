//! A deterministic simulator: whole teams in one thread, in virtual time, behind [`CollectiveContext`].
//!
//! It holds an algorithm to everything that the trait asks of it, so that what passes here does not
//! depend on the kindness of a real backend. One seed gives one run.

mod case;
mod fold;
mod levels;
mod memory;
mod model;
mod random;
mod tests;
mod world;

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;

use crate::buffer::Span;
use crate::coll::{CollectiveContext, Part};
use crate::error::{Fallible, Fault};
pub(crate) use random::Random;
use world::{Ticket, World};

/// Why a simulation did not end well.
#[derive(Debug, PartialEq)]
enum Failure {
    /// A rank's program returned an error.
    Fault { rank: usize, fault: Box<Fault> },
    /// A rank broke the contract of the context.
    Misuse { rank: usize, what: &'static str },
    /// These ranks wait, and nothing is left to happen.
    Deadlock { ranks: Vec<usize> },
}

/// Runs `program` on every rank until all are done.
fn simulate<'w>(
    world: &'w Mutex<World>,
    program: impl Fn(Simulated<'w>) -> LocalBoxFuture<'w, Fallible>,
) -> Result<(), Failure> {
    let size = world.lock().ranks.len();
    let start = |rank| Some(program(Simulated { world, rank, size, lane: 0 }));
    let mut programs: Vec<_> = (0..size).map(start).collect();
    // The world knows whom each event concerns, so it needs no waker.
    let mut cx = Context::from_waker(Waker::noop());
    loop {
        let Some(rank) = world.lock().next_to_run()? else { break };
        let Some(running) = &mut programs[rank] else { continue };
        if let Poll::Ready(result) = running.as_mut().poll(&mut cx) {
            result.map_err(|fault| Failure::Fault { rank, fault })?;
            programs[rank] = None;
            world.lock().leave(rank);
        }
    }
    let ranks: Vec<_> = (0..size).filter(|&rank| programs[rank].is_some()).collect();
    if ranks.is_empty() { world.lock().check_quiet() } else { Err(Failure::Deadlock { ranks }) }
}

/// One rank's context.
#[derive(Clone, Copy)]
struct Simulated<'w> {
    world: &'w Mutex<World>,
    rank: usize,
    size: usize,
    lane: u8,
}

/// A transfer, a copy or a fold that is under way.
struct Pending<'w> {
    world: &'w Mutex<World>,
    ticket: Ticket,
}

impl Future for Pending<'_> {
    type Output = Fallible;

    fn poll(self: Pin<&mut Self>, _: &mut Context) -> Poll<Fallible> {
        self.world.lock().poll(self.ticket)
    }
}

impl<'w> Simulated<'w> {
    fn start(&self, action: impl FnOnce(&mut World) -> Ticket) -> Pending<'w> {
        Pending { world: self.world, ticket: action(&mut self.world.lock()) }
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
        self.start(|world| world.send((self.rank, peer, self.lane), data))
    }

    fn recv(&self, peer: usize, into: Span) -> Pending<'w> {
        self.start(|world| world.recv((peer, self.rank, self.lane), into))
    }

    async fn copy(&self, from: Span, into: Span) {
        self.start(|world| world.copy(self.rank, from, into)).await.expect("only receives fail");
    }

    async fn fold(&self, parts: &[Part], into: Span) {
        self.start(|world| world.fold(self.rank, parts, into)).await.expect("only receives fail");
    }

    fn scratch(&self, len: usize) -> Fallible<Span> {
        Ok(self.world.lock().scratch(self.rank, len))
    }
}
