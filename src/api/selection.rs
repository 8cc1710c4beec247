//! Asking the selector about a running team, for `unisono tune` and for the tests.

use super::Comm;
use crate::call::Collective;
use crate::select::{Query, Rules, select};

impl Comm {
    /// The name of the implementation that `rules` would give a call of `bytes` on this team's host
    /// memory, as it appears in [`Stats::algorithms`](crate::Stats::algorithms). A reduction is
    /// taken to be a sum of `f32`. Not collective.
    #[doc(hidden)]
    pub fn selection(&self, rules: &Rules, collective: Collective, bytes: usize) -> String {
        let (topology, is_reproducible) = self
            .with_team(|team| {
                (team.backends.topology(&team.group), team.group.local.config.reproducible)
            })
            .unwrap_or_default();
        let query = Query::new(collective, bytes).reproducible(is_reproducible);
        select(rules, &query, &topology).to_string()
    }
}
