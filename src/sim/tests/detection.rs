//! The simulator itself: it must catch what it claims to, and keep time as its model says.

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;

use super::default_case;
use crate::buffer::{Region, Span};
use crate::call::Collective::{Allreduce, Broadcast};
use crate::coll::{CollectiveContext, Part, SCRATCH};
use crate::error::Fallible;
use crate::sim::case::Case;
use crate::sim::cluster::Cluster;
use crate::sim::fold::Fold;
use crate::sim::memory::Memory;
use crate::sim::model::Model;
use crate::sim::{Failure, Simulated, simulate};

const INPUT: Span = Span { region: Region(0), offset: 0, len: 12 };

type Program = fn(Simulated) -> LocalBoxFuture<Fallible>;

/// Runs `program` on two ranks that each have one element at `INPUT`.
fn pair(eager_below: usize, program: Program) -> Result<(), Failure> {
    let memories = [0, 1].map(|rank| {
        let mut memory = Memory::new(false);
        let input = memory.allocate(INPUT.len);
        memory.store(input, bytemuck::bytes_of(&Fold::Sum.element(rank)));
        memory
    });
    let cluster =
        Mutex::new(Cluster::new(memories.into(), Model::erratic(eager_below), Fold::Sum, 0));
    simulate(&cluster, program)
}

/// Asserts that the block, run by each `$rank` with eager sends, is reported as `$what`.
macro_rules! assert_misuse {
    ($what:literal, |$rank:ident, $peer:pat_param| $body:block) => {
        let program: Program = |$rank| {
            let $peer = 1 - $rank.rank();
            async move { Ok($body) }.boxed_local()
        };
        let result = pair(usize::MAX, program);
        assert!(matches!(result, Err(Failure::Misuse { what: $what, .. })), "{result:?}");
    };
}

#[test]
fn sending_first_deadlocks_unless_sends_are_eager() {
    let program: Program = |rank| {
        let peer = 1 - rank.rank();
        async move {
            rank.send(peer, INPUT).await?;
            rank.recv(peer, rank.scratch(12)?).await
        }
        .boxed_local()
    };
    assert_eq!(pair(13, program), Ok(()));
    assert_eq!(pair(12, program), Err(Failure::Deadlock { ranks: vec![0, 1] }));
}

#[test]
fn messages_on_different_lanes_do_not_match() {
    let result = pair(0, |rank| match rank.rank() {
        0 => rank.send(1, Span::EMPTY).boxed_local(),
        _ => rank.lane(1).recv(0, Span::EMPTY).boxed_local(),
    });
    assert_eq!(result, Err(Failure::Deadlock { ranks: vec![0, 1] }));
}

#[test]
fn misuse_of_memory_is_caught() {
    assert_misuse!("wrote outside output and scratch", |rank, peer| {
        rank.recv(peer, INPUT).await?
    });
    assert_misuse!("read bytes that were never written", |rank, peer| {
        rank.send(peer, rank.scratch(1)?).await?
    });
    assert_misuse!("wrote bytes that are being read", |rank, peer| {
        let scratch = rank.scratch(12)?;
        rank.copy(INPUT, scratch).await;
        let send = rank.send(peer, scratch);
        rank.copy(INPUT, scratch).await;
        send.await?
    });
    assert_misuse!("used bytes that are being written", |rank, peer| {
        let scratch = rank.scratch(12)?;
        let receive = rank.recv(peer, scratch);
        rank.copy(INPUT, scratch).await;
        receive.await?
    });
    assert_misuse!("took too much scratch", |rank, _| {
        rank.scratch(SCRATCH + 1)?;
    });
}

#[test]
fn misuse_of_messages_and_folds_is_caught() {
    assert_misuse!("sent what nobody received", |rank, peer| { rank.send(peer, INPUT).await? });
    assert_misuse!("left without awaiting a transfer", |rank, peer| {
        let _unawaited = rank.send(peer, INPUT);
    });
    assert_misuse!("gave a part the wrong weight", |rank, _| {
        rank.fold(&[Part { span: INPUT, ranks: 2 }], rank.scratch(12)?).await
    });
    assert_misuse!("folded uneven or split elements", |rank, _| {
        rank.fold(&[Part { span: INPUT.slice(0..8), ranks: 1 }], rank.scratch(8)?).await
    });
}

#[test]
fn the_trace_tells_order_and_grouping_apart() {
    let [a, b, c] = [1, 2, 3].map(|value| bytemuck::bytes_of(&Fold::Trace.element(value)).to_vec());
    let fold = |parts: &[&[u8]]| Fold::Trace.vectors(parts);
    let flat = fold(&[&a, &b, &c]);
    assert_ne!(flat[..8], fold(&[&b, &a, &c])[..8]);
    assert_ne!(flat[..8], fold(&[&fold(&[&a, &b]), &c])[..8]);
}

#[test]
fn one_message_costs_what_the_model_says() {
    let Model { latency, overhead, .. } = Model::FABRIC;
    let time = |bytes: usize| default_case(Broadcast, 2, bytes / 2).measure().time();
    assert_eq!(time(1_000), overhead + latency + 80);
    assert_eq!(time(100_000), overhead + 3 * latency + 8_000);
}

#[test]
fn the_seed_fixes_the_run() {
    let case = Case { model: Model::erratic(0), ..default_case(Allreduce, 9, 3) };
    let times_in_call = |schedule| Case { schedule, ..case }.check().times_in_call;
    assert_eq!(times_in_call(1), times_in_call(1));
    assert_ne!(times_in_call(1), times_in_call(2));
}
