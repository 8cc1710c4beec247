//! Collectives whose buffers are on a GPU: the same checks as on the host, then a plan for NCCL.

use super::arguments::{Folding, Request};
use super::issue::{Buffers, Issuing};
use super::{Comm, Op};
use crate::buffer::{Region, Span};
use crate::config::GpuChoice;
use crate::cuda::{Claim, OffHelper};
use crate::nccl::Plan;
use crate::reduce::OperatorName;
use crate::team::{Claims, Operation, Signature, Task};

impl Comm {
    /// `claims` is of those `buffers` that are on a GPU.
    #[track_caller]
    pub(super) fn issue_on_gpu<B: Buffers>(
        &mut self,
        buffers: B,
        claims: [Option<Claim>; 2],
        request: Request,
        folding: Option<Folding>,
    ) -> Op<B> {
        let claims: Claims = OffHelper::new(claims.into_iter().flatten().collect());
        // A user's function may own anything, so it is dropped here, outside the engine's lock.
        let folding = folding.map(|(name, reducer)| match name {
            OperatorName::BuiltIn(_) => (name, reducer),
            OperatorName::Own(_) => (
                name,
                Err(format!(
                    "operator {name} is a Rust function, which cannot run on a GPU. \
                 Use a Reduce, or copy the buffer to the host"
                )),
            ),
        });
        self.issue(buffers, |mut issuing| match plan(&mut issuing, &claims, request, folding) {
            Ok((signature, plan)) => {
                let collective = request.collective;
                let task = Task::Script(Some(Box::new(move |operation: Operation| {
                    Box::pin(async move {
                        operation.run_on_gpu(collective, plan, claims).await.map(|()| None)
                    })
                })));
                issuing.enqueue(signature, task)
            }
            Err(problem) => issuing.refuse(request.collective.into(), problem),
        })
    }
}

fn plan(
    issuing: &mut Issuing,
    claims: &[Claim],
    request: Request,
    folding: Option<Folding>,
) -> Result<(Signature, Plan), String> {
    check_places(issuing, claims)?;
    let whole = |index: usize| Span { region: Region(index), offset: 0, len: claims[index].len };
    issuing.spans = [whole(0), whole(claims.len() - 1)];
    let (signature, call, _) = request.resolve(issuing, folding)?;
    let operator = match (signature.element.and_then(|element| element.kind), signature.operator) {
        (Some(kind), Some(OperatorName::BuiltIn(reduce))) => Some((kind, reduce)),
        _ => None,
    };
    let team = issuing.team;
    team.gpu.context.get_or_init(|| claims[0].context.cu_ctx());
    let plan = Plan::new(&call, operator, team.rank, team.size());
    Ok((Signature { is_on_device: true, ..signature }, plan))
}

fn check_places(issuing: &Issuing, claims: &[Claim]) -> Result<(), &'static str> {
    let team = issuing.team;
    let context = team.gpu.context.get().copied().unwrap_or(claims[0].context.cu_ctx());
    if !issuing.is_in_place && claims.len() == 1 {
        Err("one buffer is on a GPU and the other is not. Put both in the same place")
    } else if claims.iter().any(|claim| claim.context.cu_ctx() != context) {
        Err("a buffer is on another GPU, or in another context, than this team's first. \
             Use one Comm for each, from Comm::duplicate")
    } else if team.world.config.gpu == GpuChoice::Native {
        Err("UNISONO_GPU is native, but device memory works only through NCCL. Set it to auto")
    } else {
        Ok(())
    }
}
