//! Which parameter lies where in which bucket, and which rank updates it.

use std::collections::HashSet;
use std::ops::Range;

use super::Compression;
use super::checks::{agree, invalid};
use crate::{Comm, Result};

/// One tensor of a model. Calls name it by its place in the list that was registered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
}

impl Parameter {
    /// Ranks compare the name and the shape, and errors show them.
    pub fn new(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Parameter {
        Parameter { name: name.into(), shape: shape.into() }
    }

    fn len(&self) -> Option<usize> {
        self.shape.iter().try_fold(1_usize, |len, &extent| len.checked_mul(extent))
    }
}

/// How gradients are exchanged. All ranks must choose alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    bucket_bytes: usize,
    pub(super) is_sharded: bool,
    pub(super) compression: Option<Compression>,
}

impl Default for Options {
    /// Buckets of 4 MiB, whole on every rank and not compressed.
    fn default() -> Options {
        Options { bucket_bytes: 4 << 20, is_sharded: false, compression: None }
    }
}

impl Options {
    /// The most that a bucket holds. A longer parameter gets a bucket to itself.
    #[must_use]
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Options {
        Options { bucket_bytes, ..self }
    }

    /// Whether each of N ranks gets only 1/N of the mean gradient, and so keeps only 1/N of the
    /// optimiser's state. The optimiser must treat each element apart, as SGD and Adam do.
    #[must_use]
    pub fn sharded(self, is_sharded: bool) -> Options {
        Options { is_sharded, ..self }
    }

    /// How gradients are rounded on their way between hosts. A team on one host rounds nothing.
    #[must_use]
    pub fn compression(self, compression: impl Into<Option<Compression>>) -> Options {
        Options { compression: compression.into(), ..self }
    }
}

/// The type of a parameter's elements. A bucket holds one.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Kind {
    pub name: &'static str,
    pub width: usize,
}

/// A parameter in its bucket.
pub(super) struct Member {
    pub parameter: usize,
    /// Where it lies in the bucket.
    pub span: Range<usize>,
}

pub(super) struct Layout {
    /// With no gaps between them, and never none.
    pub members: Vec<Member>,
    pub len: usize,
    /// The part that this rank gets the mean of.
    pub own: Range<usize>,
}

pub(super) struct Plan {
    pub parameters: Vec<Parameter>,
    /// In the order in which they start: the last parameters first, as a backward pass goes.
    pub buckets: Vec<Layout>,
    /// Each parameter's bucket, and its place among that bucket's members.
    pub homes: Vec<(usize, usize)>,
    pub is_sharded: bool,
}

impl Plan {
    /// Collective. It checks that all ranks have the same arguments.
    pub async fn new(
        comm: &mut Comm,
        call: &str,
        parameters: Vec<(Parameter, Kind)>,
        options: Options,
    ) -> Result<Plan> {
        let described = parameters.iter().enumerate().map(|(index, (parameter, kind))| {
            let Parameter { name, shape } = parameter;
            format!("parameter {index} as {name:?}, {shape:?} × {}", kind.name)
        });
        agree(comm, call, [format!("{options:?}")].into_iter().chain(described).collect()).await?;
        let lengths = lengths(&parameters).map_err(|problem| invalid(comm, call, problem))?;

        let (mut buckets, mut homes) = (Vec::<Layout>::new(), vec![(0, 0); parameters.len()]);
        let (mut open_kind, mut filled) = (None, 0);
        for (parameter, (&(_, kind), len)) in parameters.iter().zip(lengths).enumerate().rev() {
            if open_kind != Some(kind) || (filled + len) * kind.width > options.bucket_bytes {
                buckets.push(Layout { members: Vec::new(), len: 0, own: 0..0 });
                (open_kind, filled) = (Some(kind), 0);
            }
            let last = buckets.len() - 1;
            homes[parameter] = (last, buckets[last].members.len());
            buckets[last].members.push(Member { parameter, span: filled..filled + len });
            filled += len;
            buckets[last].len = filled;
        }
        let (part, parts) = if options.is_sharded { (comm.rank(), comm.size()) } else { (0, 1) };
        buckets.iter_mut().for_each(|bucket| bucket.own = block(bucket.len, part, parts));
        let parameters = parameters.into_iter().map(|(parameter, _)| parameter).collect();
        Ok(Plan { parameters, buckets, homes, is_sharded: options.is_sharded })
    }

    /// The elements of a parameter that this rank updates.
    pub fn own(&self, parameter: usize) -> Range<usize> {
        let (bucket, place) = self.homes[parameter];
        let bucket = &self.buckets[bucket];
        bucket.members[place].part(&bucket.own)
    }
}

impl Member {
    /// Its elements, counted from its first, that lie in this range of the bucket.
    pub fn part(&self, range: &Range<usize>) -> Range<usize> {
        let Range { start, end } = self.span;
        range.start.clamp(start, end) - start..range.end.clamp(start, end) - start
    }
}

fn lengths(parameters: &[(Parameter, Kind)]) -> Result<Vec<usize>, String> {
    if parameters.is_empty() {
        return Err("there are no parameters. Build the model first".into());
    }
    let mut names = HashSet::new();
    let checked = parameters.iter().map(|(parameter, _)| {
        let Parameter { name, shape } = parameter;
        if !names.insert(name) {
            return Err(format!("{name:?} is listed twice. List a shared parameter once"));
        }
        // Far above any memory, and low enough that no sum of lengths in bytes overflows.
        let len = parameter.len().filter(|&len| len < 1 << 48);
        len.ok_or_else(|| format!("no memory holds {name:?}, of shape {shape:?}. Check the shape"))
    });
    checked.collect()
}

/// Block `part` of `0..len`. All are as long as the first, but for those that `len` cuts short.
pub(super) fn block(len: usize, part: usize, parts: usize) -> Range<usize> {
    let step = len.div_ceil(parts);
    len.min(part * step)..len.min((part + 1) * step)
}
