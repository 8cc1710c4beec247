//! A team that only its members make, as with `MPI_Comm_create_group`.

use std::fmt;
use std::sync::Arc;

use super::Comm;
use super::teams::check_list;
use crate::digest;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::fault::Origin;
use crate::team::RankContext;

/// A rank that is ready to hear from the other members of a team that it has yet to form. See
/// [`Comm::prepare_subteam`].
pub struct PreparedSubteam {
    engine: Arc<Engine<RankContext>>,
    parent: u64,
    ranks: Vec<usize>,
}

impl Comm {
    /// The first of two steps that make a team of the listed ranks, in that order. Unlike
    /// [`subteam`](Self::subteam) they are not collective, and the other ranks take no part.
    ///
    /// Between the steps the members must synchronise by their own means, such as messages in this
    /// team: none may [`form`](PreparedSubteam::form) the team until all have prepared it. Calls in
    /// a team that was formed too early end with [`Error::Timeout`].
    ///
    /// ```
    /// let comms = unisono::Comm::local(3)?;
    /// let (first, second) = (comms[2].prepare_subteam(&[2, 0])?, comms[0].prepare_subteam(&[2, 0])?);
    /// let (mut first, mut second) = (first.form(7)?, second.form(7)?);
    /// let sent = first.broadcast(vec![5], 0);
    /// assert_eq!(second.broadcast(vec![0], 0).wait()?, sent.wait()?);
    /// # unisono::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless the list has this rank, and ranks of this team once each.
    pub fn prepare_subteam(&self, ranks: &[usize]) -> Result<PreparedSubteam> {
        let is_listed = ranks.contains(&self.rank).then_some(());
        let listed = is_listed.ok_or_else(|| format!("it is not among the ranks {ranks:?}"));
        let checked = check_list(ranks, self.size).and(listed);
        checked.map_err(|problem| Error::invalid(self.rank, "prepare_subteam", problem))?;
        self.with_team(|team| team.context.keep_early_messages())?;
        Ok(PreparedSubteam { engine: self.engine.clone(), parent: self.id, ranks: ranks.into() })
    }
}

impl PreparedSubteam {
    /// Forms the team, without waiting for its other members. All of them give the same `key`, which
    /// none has given for the same list and parent before. A random one will do.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if this rank has left the parent, and [`Error::System`] if it has no
    /// shared memory for the team.
    pub fn form(self, key: u64) -> Result<Comm> {
        self.engine.unless_forked()?.update(|context| {
            let parent = context.teams.by_id(self.parent).filter(|team| !team.has_left());
            let has_left =
                || Error::unavailable("the parent of this subteam", "this rank has left it");
            let parent = &parent.ok_or_else(has_left)?.group;
            let members = self.ranks.iter().map(|&rank| parent.peer(rank).cloned()).collect();
            let id = digest::chain(parent.id, (key, &self.ranks));
            let team = context.form_announced(id, members, Origin::DerivedFrom(parent.id))?;
            Ok(Comm::of(context, team))
        })
    }
}

impl Drop for PreparedSubteam {
    fn drop(&mut self) {
        if !self.engine.generation.is_inherited() {
            self.engine.with(|context| context.end_forming());
        }
    }
}

impl fmt::Debug for PreparedSubteam {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreparedSubteam").field("ranks", &self.ranks).finish_non_exhaustive()
    }
}
