//! Checking a [`Descriptor`], and turning that of a collective into a [`Call`] and a [`Signature`].
//!
//! The fast path runs these checks too. They are inlined there, so that the compiler keeps only the
//! few that apply to the collective at hand, and the code that writes the messages is kept apart.

use super::Collective::{self, *};
use super::{Call, CallKind, Counts, Descriptor, OperationKind, Route, Signature};
use crate::buffer::{Blocks, Span};
use crate::reduce::Reducer;

/// The widest element that can be folded: a step in shared memory has room for one for each rank.
const WIDEST: usize = 16 << 10;

impl Descriptor<'_> {
    /// Checks what the signature of a typed method ensures: that the call has the arguments which
    /// its kind takes, and no others, and that its buffers are distinct arrays of its elements.
    pub(crate) fn check_form(&self) -> Result<(), String> {
        let is = |collectives: &[Collective]| matches!(self.kind, CallKind::Collective(it) if collectives.contains(&it));
        let (allowed, in_words) = match self.kind {
            CallKind::Collective(Barrier | Fanin | Fanout) => (0..=0, "none"),
            CallKind::Collective(Broadcast | Scan | ExclusiveScan | AlltoallInPlace)
            | CallKind::Message(Route { to: None, .. } | Route { from: None, .. }) => {
                (1..=1, "one")
            }
            CallKind::Collective(Reduce | Allreduce | Allgather | ReduceScatter) => {
                (1..=2, "one or two")
            }
            _ => (2..=2, "two"),
        };
        let count = self.buffers.iter().flatten().count();
        if !allowed.contains(&count) {
            return Err(format!("the number of buffers is {count}. Give it {in_words}"));
        }
        let folds = matches!(self.kind, CallKind::Collective(it) if it.folds());
        let has_root = matches!(self.kind, CallKind::Collective(it) if it.has_root());
        // Missing counts are left to `check`, which knows whether this rank is the root.
        let (sends_blocks, receives_blocks) =
            (self.send_counts.is_some(), self.recv_counts.is_some());
        for (name, is_given, is_taken) in [
            ("element type", self.element.is_some(), count > 0),
            ("operator", self.operator.is_some(), folds),
            ("root", self.root.is_some(), has_root),
            (
                "send counts",
                sends_blocks,
                sends_blocks && is(&[ReduceScatterv, Scatterv, Alltoallv]),
            ),
            (
                "recv counts",
                receives_blocks,
                receives_blocks && is(&[Allgatherv, Gatherv, Alltoallv]),
            ),
        ] {
            match (is_given, is_taken) {
                (false, true) => return Err(format!("it has no {name}. Give it one")),
                (true, false) => return Err(format!("it takes no {name}. Leave that out")),
                _ => {}
            }
        }
        let width = self.width();
        match &self.buffers {
            [Some(send), Some(recv)] if send.overlaps(recv) => {
                Err("send and recv overlap. Keep them apart, or use one buffer in place".into())
            }
            buffers => match buffers.iter().flatten().find(|it| !it.len.is_multiple_of(width)) {
                Some(buffer) => Err(format!(
                    "a buffer has {} bytes. It needs a multiple of {width}, the size of an element",
                    buffer.len
                )),
                None => Ok(()),
            },
        }
    }

    /// The kernel of the call's operator, or why the operator does not apply to the element type.
    pub(crate) fn reducer(&self) -> Result<Option<Reducer>, String> {
        let folding = self.operator.as_ref().zip(self.element);
        folding.map(|(operator, element)| operator.reducer(element.kind, element.path)).transpose()
    }

    /// The collective on the blocks that [`check`](Self::check) has given.
    #[inline(always)]
    pub(crate) fn call(&self, collective: Collective, input: Blocks, output: Blocks) -> Call {
        let (root, width, resume) = (self.root.unwrap_or(0), self.width(), self.resume);
        Call { collective, root, width, input, output, folds_once: false, resume }
    }

    /// `agreed` is the length that [`check`](Self::check) has given.
    #[inline(always)]
    pub(crate) fn signature(&self, collective: Collective, agreed: Option<usize>) -> Signature {
        let (count, lists) = match (collective, self.send_counts.or(self.recv_counts)) {
            (Allgatherv | ReduceScatterv, Some(counts)) => (Some(counts.total), counts.digest),
            _ => (agreed.map(|len| len / self.width()), 0),
        };
        Signature {
            element: self.element,
            count,
            operator: self.operator.as_ref().map(|operator| operator.name()),
            root: self.root,
            lists,
            ..Signature::new(OperationKind::Collective(collective))
        }
    }

    #[inline(always)]
    fn width(&self) -> usize {
        self.element.map_or(1, |element| element.width)
    }

    /// Checks a collective's root and lengths for rank `rank` of `size`. The spans are the send buffer
    /// and the receive buffer, which are the same span if the call is in place.
    ///
    /// Returns the call's input and output, and the length in bytes that all ranks must agree on.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        collective: Collective,
        (rank, size): (usize, usize),
        [send, recv]: [Span; 2],
        is_in_place: bool,
    ) -> Result<(Blocks, Blocks, Option<usize>), String> {
        let Descriptor { send_counts, recv_counts, .. } = *self;
        let (root, width) = (self.root.unwrap_or(0), self.width());
        check_rank("root", root, size)?;
        if width == 0 || width > WIDEST && collective.folds() {
            return Err(unusable_width(width));
        }
        let shape = Shape { size, width };
        let is_root = rank == root;
        let (single, nothing) = (Blocks::single, || Blocks::single(Span::EMPTY));

        Ok(match collective {
            Barrier | Fanin | Fanout => (nothing(), nothing(), None),
            Reduce if !is_root => (single(send), nothing(), Some(send.len)),
            Broadcast | Reduce | Allreduce | Scan | ExclusiveScan => (
                single(send),
                single(shape.exactly("recv", recv, send.len, "as send has")?),
                Some(send.len),
            ),
            Allgather if is_in_place => {
                let blocks = shape.divided("the buffer", recv)?;
                (single(blocks.get(rank)), blocks.clone(), Some(blocks.longest()))
            }
            Gather if !is_root => (single(send), nothing(), Some(send.len)),
            Allgather | Gather => {
                (single(send), shape.one_each("recv", recv, send.len)?, Some(send.len))
            }
            ReduceScatter if is_in_place => {
                let blocks = shape.divided("the buffer", send)?;
                (blocks.clone(), single(blocks.get(rank)), Some(blocks.longest()))
            }
            Scatter if !is_root => (nothing(), single(recv), Some(recv.len)),
            ReduceScatter | Scatter => {
                (shape.one_each("send", send, recv.len)?, single(recv), Some(recv.len))
            }
            Alltoall | AlltoallInPlace => {
                let blocks = shape.divided("send", send)?;
                let len = blocks.longest();
                (
                    blocks,
                    Blocks::even(shape.exactly("recv", recv, send.len, "as send has")?, len),
                    Some(len),
                )
            }
            Gatherv if !is_root => (single(send), nothing(), None),
            Allgatherv | Gatherv => {
                let blocks = shape.disjoint("recv", recv, recv_counts)?;
                (
                    single(shape.exactly(
                        "send",
                        send,
                        blocks.get(rank).len,
                        "this rank's count",
                    )?),
                    blocks,
                    None,
                )
            }
            Scatterv if !is_root => (nothing(), single(recv), None),
            ReduceScatterv | Scatterv => {
                let blocks = shape.listed("send", send, send_counts)?;
                let own = shape.exactly("recv", recv, blocks.get(rank).len, "this rank's count")?;
                (blocks, single(own), None)
            }
            Alltoallv => {
                let (input, output) = (
                    shape.listed("send", send, send_counts)?,
                    shape.disjoint("recv", recv, recv_counts)?,
                );
                shape.exactly(
                    "this rank's block of recv",
                    output.get(rank),
                    input.get(rank).len,
                    "as in send",
                )?;
                (input, output, None)
            }
        })
    }
}

#[cold]
fn no_counts(buffer: &str) -> String {
    format!("it has no {buffer} counts. Give it those")
}

#[cold]
fn unusable_width(width: usize) -> String {
    format!("elements are {width} bytes wide. Use a type of 1 to {WIDEST} bytes")
}

#[inline(always)]
pub(crate) fn check_rank(role: &str, rank: usize, size: usize) -> Result<(), String> {
    match rank < size {
        true => Ok(()),
        false => Err(not_a_member(role, rank, size)),
    }
}

#[cold]
fn not_a_member(role: &str, rank: usize, size: usize) -> String {
    format!("{role} {rank} is not in this team. Its ranks are 0 to {}", size - 1)
}

/// The checks on a buffer's length. They compare bytes, and their messages count elements.
#[derive(Clone, Copy)]
struct Shape {
    size: usize,
    width: usize,
}

impl Shape {
    #[inline(always)]
    fn exactly(self, name: &str, buffer: Span, len: usize, why: &str) -> Result<Span, String> {
        match buffer.len == len {
            true => Ok(buffer),
            false => Err(self.wrong_length(name, buffer, len, why)),
        }
    }

    #[cold]
    fn wrong_length(self, name: &str, buffer: Span, len: usize, why: &str) -> String {
        format!(
            "{name} has {} elements. It needs {}, {why}",
            buffer.len / self.width,
            len / self.width
        )
    }

    #[inline(always)]
    fn one_each(self, name: &str, buffer: Span, block: usize) -> Result<Blocks, String> {
        let len = block.saturating_mul(self.size);
        if buffer.len != len {
            let why = format!("which is {} for each of {} ranks", block / self.width, self.size);
            return Err(self.wrong_length(name, buffer, len, &why));
        }
        Ok(Blocks::even(buffer, block))
    }

    #[inline(always)]
    fn divided(self, name: &str, buffer: Span) -> Result<Blocks, String> {
        let Shape { size, width } = self;
        match buffer.len.is_multiple_of(width * size) {
            true => Ok(Blocks::even(buffer, buffer.len / size)),
            false => Err(format!(
                "{name} has {} elements, which {size} ranks cannot share evenly. \
                 Pad it, or use the form that takes counts",
                buffer.len / width
            )),
        }
    }

    #[inline(always)]
    fn listed(self, name: &str, buffer: Span, counts: Option<&Counts>) -> Result<Blocks, String> {
        let Some(counts) = counts else { return Err(no_counts(name)) };
        let len = buffer.len / self.width;
        if counts.ranges.len() != self.size || counts.reach > len {
            return Err(counts.misfit(name, len, self.size));
        }
        Ok(Blocks::listed_elements(buffer, counts.ranges.clone(), self.width))
    }

    #[inline(always)]
    fn disjoint(self, name: &str, buffer: Span, counts: Option<&Counts>) -> Result<Blocks, String> {
        let blocks = self.listed(name, buffer, counts)?;
        match counts.and_then(|counts| counts.overlap) {
            Some([a, b]) => {
                Err(format!("the blocks of ranks {a} and {b} overlap in {name}. Keep them apart"))
            }
            None => Ok(blocks),
        }
    }
}
