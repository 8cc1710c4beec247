//! Running a [`Schedule`] on host memory: the choice of exchange, and the one by `alltoallv`.

use super::Operation;
use crate::buffer::Span;
use crate::call::{Call, Collective};
use crate::coll::shm::ShmCollective;
use crate::error::Fallible;
use crate::permute::{Exchange, HostTiling, LocalStep, Permute, Rounds, Schedule};

impl Operation<'_> {
    /// `arrays` are the input and the output, each as long as the schedule says.
    pub(super) async fn permute(&self, schedule: &Schedule, arrays: [Span; 2]) -> Fallible {
        let Operation { memory, fingerprint, .. } = *self;
        match (&schedule.alltoall, self.team.control_block.get()) {
            (Some(rounds), _) => self.permute_in_rounds(rounds, arrays, schedule.host_tiling).await,
            (None, Some(control_block)) if schedule.exchange == Exchange::Direct => {
                let coll =
                    ShmCollective { control_block, memory: &**memory, reducer: None, fingerprint };
                coll.permute(schedule, arrays).await
            }
            (None, _) => self.permute_in_parcels(schedule, arrays).await,
        }
    }

    async fn permute_in_rounds(
        &self,
        rounds: &Rounds,
        [input, output]: [Span; 2],
        tiling: HostTiling,
    ) -> Fallible {
        let spans = [input, output, self.memory.scratch(rounds.scratch)?];
        for round in &rounds.rounds {
            self.do_chores(&round.before, spans, tiling).await;
            let [sends, receives] = round.blocks(spans);
            self.run(&Call::moving(Collective::Alltoallv, 0, sends, receives)).await?;
            self.do_chores(&round.after, spans, tiling).await;
        }
        self.do_chores(&rounds.own, spans, tiling).await;
        Ok(())
    }

    async fn do_chores(&self, chores: &[LocalStep], spans: [Span; 3], tiling: HostTiling) {
        for (copy, from, into) in chores.iter().filter_map(LocalStep::as_permute) {
            self.permute_locally(copy, [from, into].map(|it| spans[it as usize]), tiling).await;
        }
    }

    pub(super) async fn permute_locally(
        &self,
        copy: &Permute,
        [from, into]: [Span; 2],
        tiling: HostTiling,
    ) {
        for slice in copy.quanta() {
            self.memory.permute(&slice, from, into, tiling);
            if slice.is_long() {
                self.team.executor().yield_now().await;
            }
        }
    }
}
