//! One request of a team, while it runs.

use std::rc::Rc;

use bytemuck::Pod;
use bytes::Bytes;

use super::backends::Backends;
use super::host_context::HostContext;
use super::transpose;
use crate::buffer::{Blocks, Memory, Span};
use crate::call::{Call, Collective, OperationKind};
use crate::engine::outlined;
use crate::error::{Error, Fallible, Result};
use crate::group::Group;
use crate::permute::Schedule;
use crate::reduce::Reducer;

/// Runs collectives on host memory for the request at the head of a team's work queue.
///
/// Most requests are one call. Others, such as `split` or a collective on a GPU, are written as
/// several calls in a row, for which there are helpers that exchange the engine's own values.
#[derive(Clone, Copy)]
pub(crate) struct Operation<'a> {
    context: HostContext<'a>,
    backends: &'a Backends,
}

impl<'a> std::ops::Deref for Operation<'a> {
    type Target = HostContext<'a>;

    fn deref(&self) -> &HostContext<'a> {
        &self.context
    }
}

impl<'a> Operation<'a> {
    /// An operation without an operator, on elements of `width` bytes.
    pub fn new(
        group: &'a Group,
        backends: &'a Backends,
        memory: &'a Rc<Memory>,
        fingerprint: u64,
        width: usize,
    ) -> Self {
        let context = HostContext { group, memory, fingerprint, reducer: None, width, lane: 0 };
        Operation { context, backends }
    }

    pub fn with_reducer(self, reducer: Option<&'a Reducer>) -> Self {
        Operation { context: HostContext { reducer, ..self.context }, ..self }
    }

    /// The same operation on other buffers, such as the pinned copies of device buffers.
    pub fn with_memory(self, memory: &'a Rc<Memory>) -> Self {
        Operation { context: HostContext { memory, ..self.context }, ..self }
    }

    /// Carries out one collective, with the implementation that the selector chooses.
    pub fn run(&self, call: &Call) -> impl Future<Output = Fallible> {
        outlined(self.backends.run(&self.context, call))
    }

    /// Carries out an array transpose from the first of `arrays` into the second.
    pub async fn permute(&self, schedule: &Schedule, arrays: [Span; 2]) -> Fallible {
        outlined(transpose::run(&self.context, self.backends, schedule, arrays)).await
    }

    /// Returns once all ranks are known to have made the same calls up to this one.
    pub async fn agree(&self) -> Fallible {
        self.run(&Call::signal(Collective::Barrier)).await
    }

    /// Every rank's `value`, in rank order.
    pub async fn allgather<T: Pod>(&self, value: T) -> Fallible<Vec<T>> {
        let mine = self.memory.scratch_from(bytemuck::bytes_of(&value))?;
        let all = self.memory.scratch(mine.len * self.group.size())?;
        let (input, output) = (Blocks::single(mine), Blocks::even(all, mine.len));
        self.run(&Call::moving(Collective::Allgather, 0, input, output)).await?;
        let mut values = vec![T::zeroed(); self.group.size()];
        self.memory.read_into(all, bytemuck::cast_slice_mut(&mut values));
        Ok(values)
    }

    async fn broadcast_span(&self, span: Span, root: usize) -> Fallible {
        let block = || Blocks::single(span);
        self.run(&Call::moving(Collective::Broadcast, root, block(), block())).await
    }

    /// The root's `value`.
    pub async fn broadcast<T: Pod>(&self, mut value: T, root: usize) -> Fallible<T> {
        let span = self.memory.scratch_from(bytemuck::bytes_of(&value))?;
        self.broadcast_span(span, root).await?;
        self.memory.read_into(span, bytemuck::bytes_of_mut(&mut value));
        Ok(value)
    }

    /// The root's `bytes`. All ranks get the inner error, which leaves the team usable.
    pub async fn broadcast_bytes(
        &self,
        name: &'static str,
        bytes: Bytes,
        root: usize,
    ) -> Fallible<Result<Bytes>> {
        let len = self.broadcast(bytes.len(), root).await?;
        if let Err(error) = self.check_size(name, root, len) {
            return Ok(Err(error));
        }
        self.group.counters.count_bytes(OperationKind::Named(name), len);
        let is_root = self.group.rank == root;
        let span =
            if is_root { self.memory.hold(bytes.clone()) } else { self.memory.adopt(len)? };
        self.broadcast_span(span, root).await?;
        Ok(Ok(if is_root { bytes } else { self.memory.disown(span).into() }))
    }

    /// Every rank's `bytes`, in rank order. The inner error is as for `broadcast_bytes`.
    pub async fn allgather_bytes(
        &self,
        name: &'static str,
        bytes: Bytes,
    ) -> Fallible<Result<Vec<Bytes>>> {
        let lengths = self.allgather(bytes.len()).await?;
        if let Err(error) =
            lengths.iter().enumerate().try_for_each(|(rank, &len)| self.check_size(name, rank, len))
        {
            return Ok(Err(error));
        }
        self.group.counters.count_bytes(OperationKind::Named(name), lengths.iter().sum());
        let ranges = Blocks::packed(&lengths).collect();
        let (mine, all) = (self.memory.hold(bytes), self.memory.adopt(lengths.iter().sum())?);
        let (input, output) = (Blocks::single(mine), Blocks::listed(all, ranges));
        self.run(&Call::moving(Collective::Allgatherv, 0, input, output)).await?;
        let all = Bytes::from(self.memory.disown(all));
        Ok(Ok(Blocks::packed(&lengths).map(|range| all.slice(range)).collect()))
    }

    fn check_size(&self, operation: &str, rank: usize, bytes: usize) -> Result<()> {
        let limit = self.group.local.config.max_message;
        match bytes <= limit {
            true => Ok(()),
            false => Err(Error::TooLarge { rank, operation: operation.into(), bytes, limit }),
        }
    }
}
