//! New teams from an old one.

use bytemuck::{Pod, Zeroable};

use super::issue::{Issued, Issuing, as_made};
use super::{Comm, Op};
use crate::call::OperationKind;
use crate::call::Signature;
use crate::call::check_rank;
use crate::coll::Operation;
use crate::digest;
use crate::error::{Error, Fallible, Result};
use crate::fault::{Origin, Series};
use crate::gpu::PendingSplit;
use crate::team::Team;

/// What each rank tells the others in a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    /// `NO_TEAM`, or a `u32`.
    color: u64,
    key: u64,
    /// Where its part of the new team's control block is, if that team turns out to have one.
    rank_block: usize,
}

const NO_TEAM: u64 = u64::MAX;

/// Where a team's ranks are, as one of them sees it.
pub(crate) struct Surroundings {
    pub shares_memory: bool,
    pub is_on_another_host: Vec<bool>,
}

/// # Teams
///
/// These are collective. A new team has its own order of calls, and fails apart from its parent
/// unless a rank that they share is lost, or the parent is [shrunk](Comm::shrink). Errors are as described [above](Comm#errors). Dropping
/// the [`Op`] detaches it, and this rank then leaves the new team at once.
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
        // Where that fails, so does the call that needs it.
        let is_far = self.surroundings().map(|it| it.is_on_another_host).unwrap_or_default();
        is_far.into_iter().take_while(|&is_far| is_far).count() as u32
    }

    /// As `split`, for a team in which the library makes calls of its own. It shares this team's
    /// fate and statistics, and its errors count ranks as this team does.
    #[track_caller]
    pub(crate) fn split_internal(&mut self, color: u32) -> Op<Comm> {
        self.divide("split for the library", color.into(), 0, true)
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
        let mut is_listed = vec![false; self.size];
        let checked = ranks.iter().try_for_each(|&rank| {
            check_rank("rank", rank, is_listed.len())?;
            match std::mem::replace(&mut is_listed[rank], true) {
                true => Err(format!("rank {rank} is listed twice. List each once")),
                false => Ok(()),
            }
        });
        let place = ranks.iter().position(|&rank| rank == self.rank);
        let (color, key) = place.map_or((NO_TEAM, 0), |place| (0, place as u64));
        let signature = Signature {
            lists: digest::chain(1, ranks),
            ..Signature::new(OperationKind::Named("subteam"))
        };
        self.issue_making(as_made, |call| match checked {
            Ok(()) => enqueue(call, signature, color, key, false),
            Err(problem) => call.refuse("subteam", problem),
        })
    }

    /// This rank's number and the team's size, which follow the team through `shrink` and `grow`.
    pub(crate) fn series(&self) -> Result<std::sync::Arc<Series>> {
        if self.engine.generation.is_inherited() {
            return Err(Error::forked());
        }
        Ok(self.engine.lock().state.team(self.team).series().clone())
    }

    #[cfg(feature = "candle")]
    pub(crate) fn team_id(&self) -> u64 {
        self.id
    }

    pub(crate) fn surroundings(&self) -> Result<Surroundings> {
        if self.engine.generation.is_inherited() {
            return Err(Error::forked());
        }
        let core = self.engine.lock();
        let team = core.state.team(self.team);
        let is_on_another_host = (0..self.size).map(|it| team.is_on_another_host(it)).collect();
        Ok(Surroundings { shares_memory: team.shares_memory(), is_on_another_host })
    }

    #[track_caller]
    fn divide(&mut self, name: &'static str, color: u64, key: u64, is_internal: bool) -> Op<Comm> {
        let finish = |made| Ok(as_made::<Option<Comm>>(made)?.expect("every color has a team"));
        let signature = Signature::new(OperationKind::Named(name));
        self.issue_making(finish, |call| enqueue(call, signature, color, key, is_internal))
    }
}

fn enqueue(call: Issuing, signature: Signature, color: u64, key: u64, is_internal: bool) -> Issued {
    let (parent, split) = (call.team.clone(), call.team.gpu.begin_split());
    call.script(signature, move |operation| {
        Box::pin(async move { divide(operation, &parent, split, color, key, is_internal).await })
    })
}

async fn divide(
    operation: Operation<'_>,
    parent: &Team,
    split: PendingSplit,
    color: u64,
    key: u64,
    is_internal: bool,
) -> Fallible<Result<Option<Comm>>> {
    let context = &parent.context;
    let _forming = context.begin_forming();
    let shm_peers = (0..parent.size())
        .filter(|&rank| parent.peer(rank).is_none_or(|peer| peer.shm_peer().is_some()));
    let rank_block =
        (color != NO_TEAM).then(|| context.new_rank_block(shm_peers.count())).transpose()?;
    let choices = operation
        .allgather(Choice {
            color,
            key,
            rank_block: rank_block.as_ref().map_or(0, |it| it.offset()),
        })
        .await?;
    let mut ranks: Vec<_> = (0..parent.size())
        .filter(|&rank| color != NO_TEAM && choices[rank].color == color)
        .collect();
    ranks.sort_by_key(|&rank| choices[rank].key);
    let communicator = split.split_communicator(&ranks).await?;
    let Some(rank_block) = rank_block else { return Ok(Ok(None)) };

    let members: Vec<_> = ranks.iter().map(|&rank| parent.peer(rank).cloned()).collect();
    let has_control_block = context.are_all_shm_peers(&members);
    if !has_control_block {
        rank_block.retire();
    }
    let origin = (Origin::DerivedFrom(parent.id), is_internal.then(|| parent.owner_for(&ranks)));
    let id = digest::chain(operation.fingerprint, color);
    let team = context.form(id, members, origin, has_control_block.then_some(rank_block));
    for (rank, &old) in ranks.iter().enumerate().filter(|_| has_control_block) {
        context.team(team).set_rank_block(rank, choices[old].rank_block);
    }
    context.team(team).gpu.inherit(communicator);
    Ok(Ok(Some(Comm::of(context, team))))
}
