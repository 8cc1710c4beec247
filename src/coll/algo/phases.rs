//! The phases from which the algorithms over k-nomial [`Groups`] are composed. Each phase works on
//! one segment.
//!
//! The groups cover a *core* of the team, whose size has no prime factor above the radix. Each of
//! the other ranks is an *extra*, for which a *proxy* in the core acts.

use super::prelude::*;

/// Each extra sends its input to its proxy, which folds it with its own into `work`.
/// Returns where this rank's value now lies.
pub(super) async fn absorb_extras(
    lane: &Lane<'_, impl CollectiveContext>,
    groups: &Groups,
    input: Span,
    work: Span,
    scratch: Span,
) -> Fallible<Span> {
    if let Some(extra) = groups.extra() {
        let theirs = scratch.slice(0..input.len);
        lane.recv(extra, theirs).await?;
        lane.fold(&[input, theirs].map(|span| Part { span, ranks: 1 }), work).await;
        return Ok(work);
    }
    if let Some(proxy) = groups.proxy() {
        lane.send(proxy, input).await?;
    }
    Ok(input)
}

/// Each proxy sends the result to its extra.
pub(super) async fn serve_extras(
    lane: &Lane<'_, impl CollectiveContext>,
    groups: &Groups,
    result: Span,
) -> Fallible {
    match (groups.extra(), groups.proxy()) {
        (Some(extra), _) => lane.send(extra, result).await,
        (_, Some(proxy)) => lane.recv(proxy, result).await,
        _ => Ok(()),
    }
}

/// In each round a rank sends the other members their pieces of what it is still responsible for,
/// and folds its own piece. Each rank of the core ends with its piece of the result in `work`.
pub(super) async fn scatter_reduce(
    lane: &Lane<'_, impl CollectiveContext>,
    groups: &Groups,
    input: Span,
    work: Span,
    scratch: Span,
) -> Fallible {
    let mut value = absorb_extras(lane, groups, input, work, scratch).await?;
    for (group, cut) in groups.cuts(input.len, lane.grain) {
        let mine = cut.piece(group.position);
        let (own, into) = (value.slice(mine.clone()), work.slice(mine));
        let mut inbox = Inbox::open(lane, group.members(), own, into, scratch);
        let mut sends = Transfers::start(
            group.others().map(|other| lane.send(group.rank(other), value.slice(cut.piece(other)))),
        );
        inbox.fold().await?;
        sends.finish().await?;
        value = work;
    }
    Ok(())
}

/// How the pieces of a vector came to their ranks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// Each rank computed its own piece.
    Reduced,
    /// The pieces came from the root, so the ranks that forwarded a piece already have it.
    Scattered,
}

/// The rounds in reverse: the members of each group swap their pieces, until all have the vector.
pub(super) async fn allgather(
    lane: &Lane<'_, impl CollectiveContext>,
    groups: &Groups,
    vector: Span,
    origin: Origin,
) -> Fallible {
    for (group, cut) in groups.cuts(vector.len, lane.grain).rev() {
        let piece = |position| vector.slice(cut.piece(position));
        let lacks = |position| !(origin == Origin::Scattered && group.is_rooted() && position == 0);
        let senders = group.others().filter(|_| lacks(group.position));
        let mut receives =
            Transfers::start(senders.map(|other| lane.recv(group.rank(other), piece(other))));
        let takers = group.others().filter(|&other| lacks(other));
        Transfers::start(takers.map(|other| lane.send(group.rank(other), piece(group.position))))
            .finish()
            .await?;
        receives.finish().await?;
    }
    serve_extras(lane, groups, vector).await
}
