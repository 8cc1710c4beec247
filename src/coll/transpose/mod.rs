//! Running a [`Schedule`] on host memory: the exchange behind array transposes and halo updates.
//!
//! The plan that made the schedule has chosen one of three exchanges. `Alltoall` packs the blocks
//! and calls `alltoallv`. `Direct` lets each rank copy its blocks straight
//! out of its peers' shared memory. `Pipelined` sends chunks as messages, and also stands in for
//! `Direct` in a team that does not share memory.

mod pipelined;

use super::backends::Backends;
use super::host_context::HostContext;
use crate::buffer::Span;
use crate::call::{Call, Collective};
use crate::error::Fallible;
use crate::permute::{Exchange, LocalStep, Schedule};

/// `arrays` are the input and the output, each as long as the schedule says.
pub(super) async fn run(
    context: &HostContext<'_>,
    backends: &Backends,
    schedule: &Schedule,
    arrays @ [input, output]: [Span; 2],
) -> Fallible {
    let Some(alltoall) = &schedule.alltoall else {
        return match backends.shared_memory.control_block() {
            Some(control_block) if schedule.exchange == Exchange::Direct => {
                context.on(control_block).transpose(schedule, arrays).await
            }
            _ => pipelined::run(context, schedule, arrays).await,
        };
    };
    let spans = [input, output, context.memory.scratch(alltoall.scratch)?];
    let run_locally = async |steps: &[LocalStep]| {
        for &LocalStep(ref copy, from, into) in steps {
            let arrays = [from, into].map(|it| spans[it as usize]);
            context.permute_locally(copy, arrays, schedule.host_tiling).await;
        }
    };
    run_locally(&alltoall.before).await;
    let [sends, receives] = alltoall.blocks(spans);
    backends.run(context, &Call::moving(Collective::Alltoallv, 0, sends, receives)).await?;
    run_locally(&alltoall.after).await;
    Ok(())
}
