//! The backend that runs the [point-to-point algorithms](algo) over the team's transports.

use crate::call::Call;
use crate::coll::hier::Subset;
use crate::coll::{Backend, HostContext, algo};
use crate::error::Fallible;
use crate::select::Implementation;

#[derive(Default)]
pub(crate) struct Messages;

impl<'a> Backend<HostContext<'a>> for Messages {
    async fn run(&self, context: &HostContext<'a>, call: &Call, how: Implementation) -> Fallible {
        let Implementation::Messages(algorithm) = how else { unreachable!() };
        algo::run(&Subset::whole(*context), call, algorithm).await
    }
}
