//! [`Survey`]: the checkpoints that all ranks see between them, and where a new one fits in.

use std::collections::BTreeMap;
use std::path::Path;

use super::folder::{self, Name, failed};
use crate::train::checks::share;
use crate::{Comm, Result};

/// Each checkpoint that any rank sees, and whether any rank sees its index.
pub(super) struct Survey(BTreeMap<Name, bool>);

impl Survey {
    /// Lists every rank's `folder`. Collective.
    pub async fn take(team: &mut Comm, folder: &Path) -> Result<Survey> {
        let own = folder::list(folder).map_err(|error| failed(team, "listing", folder, error));
        let mut found = BTreeMap::new();
        for (name, has_index) in share(team, own).await?.concat() {
            *found.entry(name).or_default() |= has_index;
        }
        Ok(Survey(found))
    }

    /// The committed checkpoints, the latest first.
    pub fn committed(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().rev().filter(|it| *it.1).map(|it| it.0)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().filter(|it| !*it.1).map(|it| it.0)
    }

    /// The latest name, or one before all names. An unfinished checkpoint counts, because the team
    /// that this one has replaced may yet commit it.
    pub fn last(&self) -> Name {
        self.0.keys().next_back().copied().unwrap_or_default()
    }

    /// Why saving `step` would put another job's work at risk. `known` is the latest checkpoint that
    /// the saver has seen or made, if it has looked.
    pub fn conflict(&self, known: Option<Name>, step: u64) -> Option<String> {
        let latest = self.committed().next()?;
        match known {
            Some(known) if *latest > known => Some(format!(
                "has got {latest} from another job, and each job would remove the other's \
                 checkpoints. Give each its own folder"
            )),
            None if latest.step > step => Some(format!(
                "has {latest}, which saves from step {step} on would remove. \
                 Resume from `latest`, or name another folder"
            )),
            _ => None,
        }
    }

    /// The name for a new checkpoint in `folder`. Collective.
    pub async fn next_name(&self, team: &mut Comm, folder: &Path, step: u64) -> Result<Name> {
        let random = getrandom::u32().map_err(std::io::Error::from);
        let random = random.map_err(|error| failed(team, "naming", folder, error));
        let random = share(team, random).await?[0];
        Ok(Name { serial: self.last().serial.saturating_add(1), step, random })
    }
}
