//! New teams from an old one.

use bytemuck::{Pod, Zeroable};

use super::issue::unbox;
use super::issuing::{Issued, Issuing};
use super::{Comm, Op};
use crate::call::{OperationKind, Signature, check_rank};
use crate::coll::Operation;
use crate::coll::shm::RankBlock;
use crate::digest;
use crate::error::{Fallible, Result};
use crate::fault::{Origin, Series};
use crate::team::Team;

/// What each rank tells the others in a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SplitArguments {
    /// `NO_TEAM`, or a `u32`.
    color: u64,
    key: u64,
    /// The offset of the rank's part of the new team's control block, in case that team has one.
    rank_block: usize,
}

const NO_TEAM: u64 = u64::MAX;

/// Where a team's ranks are, as one of them sees it.
pub(crate) struct Locality {
    pub shares_memory: bool,
    pub is_on_another_host: Vec<bool>,
}

/// # Teams
///
/// These are collective. A new team has its own order of calls, and fails apart from its parent
/// unless a rank that they share is lost, or the parent is [shrunk](Comm::shrink). Errors are as
/// described [above](Comm#errors). Dropping the [`Op`] [detaches](Op#cancel-safety) it, and this
/// rank then leaves the new team at once.
impl Comm {
    /// Divides the team into one team for each `color`, ordered by `key` and then by rank.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// let splits = unisono::Comm::local(4)?.into_iter().map(|mut comm| {
    ///     comm.split(comm.rank() as u32 % 2, 0)
    /// });
    /// let halves = futures::future::try_join_all(splits).await?;
    /// assert_eq!(Vec::from_iter(halves.iter().map(|half| half.rank())), [0, 0, 1, 1]);
    /// # unisono::Result::<()>::Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn split(&mut self, color: u32, key: u32) -> Op<Comm> {
        self.divide("split", color.into(), key.into(), false)
    }

    /// Divides the team into one team for each host, ordered by rank.
    #[track_caller]
    pub fn split_by_host(&mut self) -> Op<Comm> {
        self.divide("split_by_host", self.first_on_host().into(), 0, false)
    }

    /// The lowest rank on this rank's host.
    pub(crate) fn first_on_host(&self) -> u32 {
        // This fails only in a forked child, where the split that needs the answer fails too.
        let is_far = self.locality().map(|it| it.is_on_another_host).unwrap_or_default();
        is_far.into_iter().take_while(|&is_far| is_far).count() as u32
    }

    /// As `split`, for a team in which the library makes calls of its own. It shares this team's
    /// fate and statistics, and its errors count ranks as this team does.
    #[track_caller]
    pub(crate) fn split_internal(&mut self, color: u32) -> Op<Comm> {
        self.split_internal_by_key(color, 0)
    }

    /// As `split_internal`, ordered by `key` and then by rank.
    #[track_caller]
    pub(crate) fn split_internal_by_key(&mut self, color: u32, key: u32) -> Op<Comm> {
        self.divide("split for the library", color.into(), key.into(), true)
    }

    /// A second team of the same ranks, for calls that should not share this one's order.
    #[track_caller]
    pub fn duplicate(&mut self) -> Op<Comm> {
        self.divide("duplicate", 0, 0, false)
    }

    /// A team of the listed ranks, in that order. All ranks call it with the same list, and those
    /// that are not on it get `None`.
    #[track_caller]
    pub fn subteam(&mut self, ranks: &[usize]) -> Op<Option<Comm>> {
        let checked = check_list(ranks, self.size);
        let place = ranks.iter().position(|&rank| rank == self.rank);
        let (color, key) = place.map_or((NO_TEAM, 0), |place| (0, place as u64));
        let signature = Signature {
            lists: digest::chain(1, ranks),
            ..Signature::new(OperationKind::Named("subteam"))
        };
        self.issue_computing(unbox, |call| match checked {
            Ok(()) => enqueue(call, signature, color, key, false),
            Err(problem) => call.refuse("subteam", problem),
        })
    }

    /// This rank's number and the team's size, which follow the team through `shrink` and `grow`.
    pub(crate) fn series(&self) -> Result<std::sync::Arc<Series>> {
        self.with_team(|team| team.series.get().expect("the team has formed").clone())
    }

    pub(crate) fn team_id(&self) -> u64 {
        self.id
    }

    pub(crate) fn locality(&self) -> Result<Locality> {
        self.with_team(|Team { group, backends, .. }| Locality {
            shares_memory: backends.shared_memory.is_used(),
            is_on_another_host: (0..group.size()).map(|it| group.is_on_another_host(it)).collect(),
        })
    }

    #[track_caller]
    fn divide(&mut self, name: &'static str, color: u64, key: u64, is_internal: bool) -> Op<Comm> {
        let finish =
            |output| Ok(unbox::<Result<Option<Comm>>>(output)?.expect("every color has a team"));
        let signature = Signature::new(OperationKind::Named(name));
        self.issue_computing(finish, |call| enqueue(call, signature, color, key, is_internal))
    }
}

/// Checks that `ranks` lists ranks of a team of `size`, each at most once.
pub(super) fn check_list(ranks: &[usize], size: usize) -> Result<(), String> {
    let mut is_listed = vec![false; size];
    ranks.iter().try_for_each(|&rank| {
        check_rank("rank", rank, size)?;
        match std::mem::replace(&mut is_listed[rank], true) {
            true => Err(format!("rank {rank} is listed twice. List each once")),
            false => Ok(()),
        }
    })
}

fn enqueue(call: Issuing, signature: Signature, color: u64, key: u64, is_internal: bool) -> Issued {
    if call.key.is_some() {
        return call.dismiss(signature.kind.name(), super::keyed::UNSUPPORTED.into());
    }
    let parent = call.team.clone();
    call.script(signature, move |operation| {
        Box::pin(async move { divide(operation, &parent, color, key, is_internal).await })
    })
}

/// Every rank allocates a rank block before it knows who its new team is, so that one allgather is
/// enough to form the team. If the members turn out not to share memory, the block is freed.
async fn divide(
    operation: Operation<'_>,
    parent: &Team,
    color: u64,
    key: u64,
    is_internal: bool,
) -> Fallible<Result<Option<Comm>>> {
    let (context, parent) = (&parent.context, &parent.group);
    let _forming = context.begin_forming();
    let shm_peers = (0..parent.size())
        .filter(|&rank| parent.peer(rank).is_none_or(|peer| peer.shm_peer().is_some()));
    let rank_block = (color != NO_TEAM)
        .then(|| RankBlock::new(&context.local, shm_peers.count()))
        .transpose()?;
    let arguments = operation
        .allgather(SplitArguments {
            color,
            key,
            rank_block: rank_block.as_ref().map_or(0, |it| it.offset()),
        })
        .await?;
    let mut ranks: Vec<_> = (0..parent.size())
        .filter(|&rank| color != NO_TEAM && arguments[rank].color == color)
        .collect();
    ranks.sort_by_key(|&rank| arguments[rank].key);
    let Some(rank_block) = rank_block else { return Ok(Ok(None)) };

    let members: Vec<_> = ranks.iter().map(|&rank| parent.peer(rank).cloned()).collect();
    let has_control_block = members.iter().flatten().all(|peer| peer.shm_peer().is_some());
    if !has_control_block {
        rank_block.retire();
    }
    let origin = (Origin::DerivedFrom(parent.id), is_internal.then(|| parent.owner_for(&ranks)));
    let id = digest::chain(operation.fingerprint, color);
    let team = context.form(id, members, origin, has_control_block.then_some(rank_block));
    for (rank, &old) in ranks.iter().enumerate().filter(|_| has_control_block) {
        context.teams.get(team).set_rank_block(rank, arguments[old].rank_block);
    }
    Ok(Ok(Some(Comm::of(context, team))))
}
