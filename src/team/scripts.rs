//! Small collectives on the engine's own data, from which composite operations are written.

use bytemuck::Pod;
use bytes::Bytes;

use super::Operation;
use crate::buffer::{Blocks, Span};
use crate::call::OperationKind;
use crate::call::{Call, Collective};
use crate::error::{Error, Fallible, Result};

impl Operation<'_> {
    /// Every rank's `value`, in rank order.
    pub async fn allgather<T: Pod>(&self, value: T) -> Fallible<Vec<T>> {
        let mine = self.memory.scratch_from(bytemuck::bytes_of(&value))?;
        let all = self.memory.scratch(mine.len * self.team.size())?;
        self.run(&Call::moving(
            Collective::Allgather,
            0,
            Blocks::single(mine),
            Blocks::even(all, mine.len),
        ))
        .await?;
        let mut values = vec![T::zeroed(); self.team.size()];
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
        self.team.counters.count_bytes(OperationKind::Named(name), len);
        let is_root = self.team.rank == root;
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
        self.team.counters.count_bytes(OperationKind::Named(name), lengths.iter().sum());
        let ranges = Blocks::packed(&lengths).collect();
        let (mine, all) = (self.memory.hold(bytes), self.memory.adopt(lengths.iter().sum())?);
        self.run(&Call::moving(
            Collective::Allgatherv,
            0,
            Blocks::single(mine),
            Blocks::listed(all, ranges),
        ))
        .await?;
        let all = Bytes::from(self.memory.disown(all));
        Ok(Ok(Blocks::packed(&lengths).map(|range| all.slice(range)).collect()))
    }

    fn check_size(&self, operation: &str, rank: usize, bytes: usize) -> Result<()> {
        let limit = self.team.context.config.max_message;
        match bytes <= limit {
            true => Ok(()),
            false => Err(Error::TooLarge { rank, operation: operation.into(), bytes, limit }),
        }
    }
}
