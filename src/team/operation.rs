//! An operation together with its team, for the scripts that need more than a `Group`.

use super::Team;
use crate::coll;

#[derive(Clone, Copy)]
pub(crate) struct Operation<'a> {
    pub team: &'a Team,
    pub inner: coll::Operation<'a>,
}

impl<'a> std::ops::Deref for Operation<'a> {
    type Target = coll::Operation<'a>;

    fn deref(&self) -> &coll::Operation<'a> {
        &self.inner
    }
}
