//! [`Catalog`]: which boxes of which tensors can be had from which ranks, and the choice among them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::views::{Dtype, TypedPart};
use crate::permute::bounds::{difference, intersection, is_empty};
use crate::train::Part;
use crate::train::part::Bounds;

/// All ranks make the same catalog, so a block's number means the same on each.
#[derive(Default)]
pub(in crate::train) struct Catalog {
    pub tensors: BTreeMap<String, Tensor>,
    pub blocks: Vec<Block>,
}

pub(in crate::train) struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// The numbers of its blocks, which may overlap and may leave gaps.
    pub blocks: Vec<usize>,
}

/// A box of a tensor that is stored in one piece, in row-major order.
pub(in crate::train) struct Block {
    pub bounds: Bounds,
    /// The bytes of an element.
    pub width: usize,
    /// The ranks that can read it, in ascending order.
    pub holders: Arc<[usize]>,
}

impl Catalog {
    /// The catalog of the parts that each rank has, from the ranks that `is_offered`. The other
    /// ranks' parts only name tensors. For each rank, it also gives the place in that rank's list
    /// of each block that the rank holds.
    pub fn of_parts(
        ranks: &[Vec<TypedPart>],
        is_offered: impl Fn(usize) -> bool,
    ) -> Result<(Catalog, Vec<HashMap<usize, usize>>), String> {
        let (mut catalog, mut places) = (Catalog::default(), vec![HashMap::new(); ranks.len()]);
        let (mut numbers, mut holders) = (HashMap::new(), Vec::<Vec<usize>>::new());
        for (rank, parts) in ranks.iter().enumerate() {
            for (place, typed @ TypedPart { part, dtype }) in parts.iter().enumerate() {
                if !catalog.tensors.contains_key(&part.name) {
                    catalog.add_tensor(&part.name, *dtype, &part.shape);
                }
                let differs = |problem| format!("the ranks differ: on rank {rank}, {problem}");
                catalog.find(typed).map_err(differs)?;
                let Some(bounds) = part.bounds().filter(|it| !is_empty(it) && is_offered(rank))
                else {
                    continue;
                };
                let block = *numbers.entry((&part.name, bounds)).or_insert_with(|| {
                    holders.push(Vec::new());
                    catalog.add_block(&part.name, bounds.into(), Arc::default())
                });
                if places[rank].insert(block, place).is_some() {
                    return Err(format!("rank {rank} lists {:?} twice. List it once", part.name));
                }
                holders[block].push(rank);
            }
        }
        catalog.blocks.iter_mut().zip(holders).for_each(|(block, it)| block.holders = it.into());
        Ok((catalog, places))
    }

    pub fn add_tensor(&mut self, name: &str, dtype: Dtype, shape: &[usize]) {
        self.tensors.insert(name.into(), Tensor { dtype, shape: shape.into(), blocks: Vec::new() });
    }

    /// Adds a block to a tensor that has been added, and returns the block's number.
    pub fn add_block(&mut self, name: &str, bounds: Bounds, holders: Arc<[usize]>) -> usize {
        let tensor = self.tensors.get_mut(name).expect("the tensor has been added");
        tensor.blocks.push(self.blocks.len());
        self.blocks.push(Block { bounds, width: tensor.dtype.width(), holders });
        self.blocks.len() - 1
    }

    /// The tensor of which this is a part. Fails if there is none of that name, shape and type.
    pub fn find(&self, TypedPart { part, dtype }: &TypedPart) -> Result<&Tensor, String> {
        let Part { name, shape, .. } = part;
        match self.tensors.get(name) {
            None => Err(format!("there is no tensor {name:?} to take values from. Check the name")),
            Some(tensor) if (&tensor.shape, tensor.dtype) == (shape, *dtype) => Ok(tensor),
            Some(tensor) => Err(format!(
                "{name:?} is given as {shape:?} × {dtype:?}, but is {:?} × {:?}. Give it one \
                 type, and the shape of the whole tensor",
                tensor.shape, tensor.dtype
            )),
        }
    }

    /// Divides `wanted` into disjoint regions, each with the number of a block that contains it.
    /// Where blocks overlap, the one that comes first in `blocks` is used. The error is a region that
    /// is in no block.
    pub fn cover(&self, wanted: &Bounds, blocks: &[usize]) -> Result<Vec<(usize, Bounds)>, Bounds> {
        let mut missing = Vec::from_iter((!is_empty(wanted)).then(|| wanted.clone()));
        let mut regions = Vec::new();
        for &block in blocks {
            for gap in std::mem::take(&mut missing) {
                let Some(common) = intersection(&gap, &self.blocks[block].bounds) else {
                    missing.push(gap);
                    continue;
                };
                missing.extend(difference(&gap, &common));
                regions.push((block, common));
            }
        }
        missing.pop().map_or(Ok(regions), Err)
    }
}
