//! [`BucketPlan`]: where each parameter lies in the buckets, and which rank updates which part.
//!
//! A bucket is a flat buffer of consecutive parameters that is averaged with one collective. If the
//! optimiser is sharded, each bucket is cut into a block for each rank, whatever the borders of its
//! parameters, and a rank *owns* the elements in its block. Otherwise every rank owns all elements.

use std::collections::HashSet;
use std::ops::Range;

use super::checks::{check_agreement, count_elements, invalid};
use super::{Options, Parameter};
use crate::{Comm, Result};

/// The type of a parameter's elements. All parameters in a bucket have the same.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct DataType {
    pub name: &'static str,
    pub width: usize,
}

/// A parameter's place in its bucket.
pub(super) struct Entry {
    pub parameter: usize,
    /// The parameter's elements in the bucket.
    pub span: Range<usize>,
}

#[derive(Default)]
pub(super) struct BucketLayout {
    /// At least one entry, with no gaps between entries.
    pub entries: Vec<Entry>,
    pub len: usize,
    /// The elements of the bucket that this rank owns.
    pub own: Range<usize>,
}

pub(super) struct BucketPlan {
    pub parameters: Vec<Parameter>,
    /// The buckets in the order in which they start. The first holds the last parameters, because a
    /// backward pass computes their gradients first.
    pub buckets: Vec<BucketLayout>,
    /// Each parameter's bucket, and its index among that bucket's entries.
    positions: Vec<(usize, usize)>,
    pub is_sharded: bool,
}

impl BucketPlan {
    /// Checks that all ranks have the same arguments, and fills the buckets. Collective.
    pub async fn new(
        comm: &mut Comm,
        call: &str,
        parameters: Vec<(Parameter, DataType)>,
        options: Options,
    ) -> Result<BucketPlan> {
        let described =
            parameters.iter().enumerate().map(|(index, (it, data))| it.describe(index, data.name));
        check_agreement(
            comm,
            call,
            [format!("{options:?}")].into_iter().chain(described).collect(),
        )
        .await?;
        let listed = parameters.iter().map(|(parameter, _)| parameter);
        if let Some(Parameter { name, .. }) = listed.clone().find(|it| !it.placements.is_empty()) {
            let problem = format!("{name:?} is placed on a mesh. Register it with `MeshGradients`");
            return Err(invalid(comm, call, problem));
        }
        let lengths = lengths(listed).map_err(|problem| invalid(comm, call, problem))?;

        let (mut buckets, mut positions) =
            (Vec::<BucketLayout>::new(), vec![(0, 0); parameters.len()]);
        let mut open_type = None;
        for (parameter, (&(_, data), len)) in parameters.iter().zip(lengths).enumerate().rev() {
            let fits = |it: &BucketLayout| (it.len + len) * data.width <= options.bucket_bytes;
            if open_type.replace(data) != Some(data) || !buckets.last().is_some_and(fits) {
                buckets.push(BucketLayout::default());
            }
            let index = buckets.len() - 1;
            let bucket = &mut buckets[index];
            positions[parameter] = (index, bucket.entries.len());
            bucket.entries.push(Entry { parameter, span: bucket.len..bucket.len + len });
            bucket.len += len;
        }
        let (part, parts) = if options.is_sharded { (comm.rank(), comm.size()) } else { (0, 1) };
        buckets.iter_mut().for_each(|bucket| bucket.own = block(bucket.len, part, parts));
        let parameters = parameters.into_iter().map(|(parameter, _)| parameter).collect();
        Ok(BucketPlan { parameters, buckets, positions, is_sharded: options.is_sharded })
    }

    /// The index of a parameter's bucket, and the parameter's entry in that bucket.
    pub fn entry(&self, parameter: usize) -> (usize, &Entry) {
        let (bucket, index) = self.positions[parameter];
        (bucket, &self.buckets[bucket].entries[index])
    }

    /// The elements of a parameter that this rank updates.
    pub fn own(&self, parameter: usize) -> Range<usize> {
        let (bucket, entry) = self.entry(parameter);
        entry.part(&self.buckets[bucket].own)
    }
}

impl Entry {
    /// The parameter's elements that lie in `range` of the bucket, counted from its first element.
    pub fn part(&self, range: &Range<usize>) -> Range<usize> {
        let Range { start, end } = self.span;
        range.start.clamp(start, end) - start..range.end.clamp(start, end) - start
    }
}

/// The number of elements of each parameter. Fails if the list is empty, or repeats a name.
pub(super) fn lengths<'a>(
    parameters: impl IntoIterator<Item = &'a Parameter>,
) -> Result<Vec<usize>, String> {
    let mut names = HashSet::new();
    let checked = parameters.into_iter().map(|Parameter { name, shape, .. }| {
        if !names.insert(name) {
            return Err(format!("{name:?} is listed twice. List a shared parameter once"));
        }
        count_elements(name, shape)
    });
    let lengths: Vec<_> = checked.collect::<Result<_, _>>()?;
    if lengths.is_empty() {
        return Err("there are no parameters. Build the model first".into());
    }
    Ok(lengths)
}

/// Block `part` of `0..len`. All blocks are as long as the first, except those that `len` cuts
/// short.
pub(super) fn block(len: usize, part: usize, parts: usize) -> Range<usize> {
    let step = len.div_ceil(parts);
    len.min(part * step)..len.min((part + 1) * step)
}
