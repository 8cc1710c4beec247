//! What a team has in place of its GPU state in a build without the feature `cuda`. No buffer can
//! be on a GPU there, so there is never anything to do.

use std::rc::Rc;

use crate::config::Config;
use crate::error::Result;
use crate::group::Group;

pub(crate) struct TeamGpu;

impl TeamGpu {
    pub fn new(_: Rc<Group>) -> Rc<TeamGpu> {
        Rc::new(TeamGpu)
    }

    pub async fn reclaim_buffers(&self) {}

    pub async fn leave(&self) {}
}

pub(crate) fn describe_libraries(_: &Config) -> Vec<(&'static str, Result<String>, bool)> {
    vec![("GPUs", Ok("not built in. Enable feature `cuda`".into()), false)]
}
