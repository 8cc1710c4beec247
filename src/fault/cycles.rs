//! Finding out that ranks wait for each other in different calls.
//!
//! A rank answers each query with what it is waiting for in all its teams, and with what the ranks
//! that it waits for have said in turn. So after a few rounds of queries, a rank can follow the waits
//! from a straggler back to itself. Such a cycle is not yet a fault, because another task on one of
//! the ranks may still make the missing call. The warning and the timeout's error describe it.

use std::collections::VecDeque;
use std::fmt::Display;

use rustc_hash::FxHashSet;

use super::context::Context;
use super::members::Scope;
use super::message::Wait;
use crate::bootstrap::PeerId;

/// The most waits of its own, and the most in all, that a rank reports.
pub(super) const OWN_WAITS: usize = 8;
const ALL_WAITS: usize = 32;
/// The most ranks that one wait names.
const AWAITED: usize = 64;
/// A wait is forwarded at most so often, so that one that has ended is soon forgotten.
const HOPS: u8 = 16;

/// This rank's wait for `ranks` in `call`. If the list is cut short, `asker` stays on it.
pub(super) fn wait(scope: &Scope, call: &dyn Display, ranks: &[usize], asker: PeerId) -> Wait {
    let (waiter, job_rank) = (scope.cx.id, scope.own_name().in_job);
    let mut awaited =
        Vec::from_iter(ranks.iter().map(|&it| scope.id(it)).filter(|&id| id != waiter));
    awaited.sort_by_key(|&id| id != asker);
    awaited.truncate(AWAITED);
    Wait { waiter, job_rank, call: call.to_string(), awaited, is_stuck_shrink: false, hops: 0 }
}

/// Adds to this rank's own `waits` those that it has heard from the ranks that it waits for.
pub(super) fn add_forwarded(cx: &Context, waits: &mut Vec<Wait>, asker: PeerId) {
    let awaited = FxHashSet::from_iter(waits.iter().flat_map(|wait| &wait.awaited).copied());
    let mut heard = Vec::from_iter(awaited.into_iter().flat_map(|peer| cx.waits_of(peer)));
    heard.retain(|wait| wait.hops < HOPS && wait.waiter != cx.id && wait.waiter != asker);
    heard.sort_by_key(|wait| wait.hops);
    for wait in heard {
        let is_known = |it: &Wait| (it.waiter, &it.call) == (wait.waiter, &wait.call);
        if waits.len() < ALL_WAITS && !waits.iter().any(is_known) {
            waits.push(Wait { hops: wait.hops + 1, ..wait.clone() });
        }
    }
}

/// Describes the shortest chain of waits that leads from one of the `late` ranks back to this one.
pub(super) fn describe(scope: &Scope, late: &[usize]) -> Option<String> {
    let late = Vec::from_iter(late.iter().map(|&rank| scope.id(rank)));
    let known = Vec::from_iter(late.iter().flat_map(|&peer| scope.cx.waits_of(peer)));
    let waits_of = |waiter| known.iter().copied().filter(move |wait| wait.waiter == waiter);
    let mut chains =
        VecDeque::from_iter(late.iter().flat_map(|&it| waits_of(it)).map(|it| vec![it]));
    let mut seen = FxHashSet::from_iter(late);
    let chain = loop {
        let chain = chains.pop_front()?;
        let awaited = &chain[chain.len() - 1].awaited;
        if awaited.contains(&scope.cx.id) {
            break chain;
        }
        let nexts = awaited.iter().filter(|&&it| seen.insert(it)).flat_map(|&it| waits_of(it));
        chains.extend(nexts.map(|next| [&chain[..], &[next]].concat()));
    };
    let awaited = chain[1..].iter().map(|wait| wait.job_rank).chain([scope.own_name().in_job]);
    let steps = chain.iter().zip(awaited).map(|(Wait { job_rank, call, .. }, awaited)| {
        format!("rank {job_rank} waits for rank {awaited} in {call}")
    });
    Some(format!("The ranks wait for each other: {}", Vec::from_iter(steps).join(", and ")))
}

/// One of the `late` ranks that has long been waiting for this rank to join a `shrink`.
pub(super) fn stuck_shrinker(scope: &Scope, late: &[usize]) -> Option<usize> {
    let is_stuck =
        |it: &Wait| it.is_stuck_shrink && it.hops == 0 && it.awaited.contains(&scope.cx.id);
    late.iter().copied().find(|&rank| scope.cx.waits_of(scope.id(rank)).iter().any(is_stuck))
}
