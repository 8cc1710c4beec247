//! Checking a collective's arguments, and turning them into a [`Call`].

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use super::issue::{Buffers, Issued, Issuing};
use super::{Comm, Op};
use crate::buffer::{AtHand, Blocks, Span, View};
use crate::call::{Call, Collective};
use crate::element::Element;
use crate::reduce::{Operator, OperatorName, Reducer};
use crate::sys::digest;
use crate::team::{ElementType, Signature, Task, Verb};

/// The widest element that can be folded: a step in shared memory has room for one for each rank.
const WIDEST: usize = 16 << 10;

/// Where each rank's block lies in a buffer, in elements.
///
/// A list of lengths converts into this, for blocks that follow each other from the start. Use
/// [`Counts::at`] for what MPI calls displacements. The buffer may be longer than the blocks.
/// Converting allocates, so for many calls make a `Counts` once and pass a reference to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counts(Arc<[Range<usize>]>);

impl Counts {
    /// Blocks at these ranges, one for each rank. They may leave gaps and come in any order.
    /// Blocks that are written must not overlap.
    pub fn at(ranges: impl IntoIterator<Item = Range<usize>>) -> Counts {
        Counts(ranges.into_iter().collect())
    }
}

impl From<&Counts> for Counts {
    fn from(counts: &Counts) -> Counts {
        counts.clone()
    }
}

impl<L: AsRef<[usize]>> From<L> for Counts {
    fn from(lengths: L) -> Counts {
        Counts::at(Blocks::packed(lengths.as_ref()))
    }
}

/// A collective call as the user wrote it, but for its buffers and its operator.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub collective: Collective,
    element: Option<ElementType>,
    root: Option<usize>,
    send_counts: Option<&'a Counts>,
    recv_counts: Option<&'a Counts>,
}

/// An operator, or why it makes no sense for the type.
pub(super) type Folding = (OperatorName, Result<Reducer, String>);

impl<'a> Request<'a> {
    #[inline(always)]
    pub fn signal(collective: Collective) -> Self {
        Request { collective, element: None, root: None, send_counts: None, recv_counts: None }
    }

    #[inline(always)]
    pub fn of<T: Element>(collective: Collective) -> Self {
        Request { element: Some(ElementType::of::<T>()), ..Request::signal(collective) }
    }

    #[inline(always)]
    pub fn root(self, root: usize) -> Self {
        Request { root: Some(root), ..self }
    }

    #[inline(always)]
    pub fn sending(self, counts: &'a Counts) -> Self {
        Request { send_counts: Some(counts), ..self }
    }

    #[inline(always)]
    pub fn receiving(self, counts: &'a Counts) -> Self {
        Request { recv_counts: Some(counts), ..self }
    }

    /// Tries the call with no ticket, job or task. Whatever is unusual is left to `submit`.
    #[inline(always)]
    fn attempt(
        self,
        comm: &Comm,
        views: &[Option<View>; 2],
        folding: Option<(OperatorName, &Reducer)>,
        caller: &'static Location,
    ) -> bool {
        if comm.engine.birth.is_inherited() {
            return false;
        }
        // Locking comes first, as the compiler forgets across it what is constant in the call.
        let core = comm.engine.lock();
        // SAFETY: the call holds its buffers until this returns.
        let Some((memory, spans)) = (unsafe { AtHand::new(views) }) else { return false };
        let (operator, reducer) = folding.unzip();
        let Ok((signature, call)) =
            self.check(comm.rank, comm.size, spans, views[1].is_none(), operator)
        else {
            return false;
        };
        core.state.team(comm.team).attempt(
            (&signature, caller),
            &call,
            reducer,
            &memory,
            core.executor.pace.get().spins(),
        )
    }

    fn submit(self, issuing: Issuing, folding: Option<Folding>) -> Issued {
        match self.resolve(&issuing, folding) {
            Ok((signature, call, reducer)) => issuing.enqueue(signature, Task::Call(call, reducer)),
            Err(problem) => issuing.refuse(self.collective.into(), problem),
        }
    }

    pub fn resolve(
        self,
        issuing: &Issuing,
        folding: Option<Folding>,
    ) -> Result<(Signature, Call, Option<Reducer>), String> {
        let (team, (operator, reducer)) = (issuing.team, folding.unzip());
        let reducer = reducer.transpose()?;
        let checked =
            self.check(team.rank, team.size(), issuing.spans, issuing.is_in_place, operator);
        let (signature, mut call) = checked.inspect_err(|_| {
            // A user's operator may own anything, so its last handle must go outside the lock.
            issuing.memory.keep([Box::new(reducer.clone()) as _]);
        })?;
        let is_reproducible = team.world.config.reproducible;
        call.folds_once = reducer.as_ref().is_some_and(|it| is_reproducible || it.folds_once());
        Ok((signature, call, reducer))
    }

    #[inline(always)]
    fn check(
        self,
        rank: usize,
        size: usize,
        [send, recv]: [Span; 2],
        is_in_place: bool,
        operator: Option<OperatorName>,
    ) -> Result<(Signature, Call), String> {
        use Collective::*;
        // Nothing below may take the address of these, or they stop being constants to the compiler.
        let Request { collective, element, root: named_root, send_counts, recv_counts } = self;
        let root = named_root.unwrap_or(0);
        let width = element.map_or(1, |element| element.width);
        check_rank("root", root, size)?;
        if width == 0 || width > WIDEST && operator.is_some() {
            return Err(unusable_width(width));
        }
        let shape = Shape { size, width };
        let is_root = rank == root;
        let (single, nothing) = (Blocks::single, || Blocks::single(Span::EMPTY));
        let sent = move || shape.listed("send", send, send_counts);
        let received = move || shape.disjoint(shape.listed("recv", recv, recv_counts)?);

        // The last of the three is the length that all ranks must agree on.
        let (input, output, agreed) = match collective {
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
                let blocks = received()?;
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
                let blocks = sent()?;
                let own = shape.exactly("recv", recv, blocks.get(rank).len, "this rank's count")?;
                (blocks, single(own), None)
            }
            Alltoallv => {
                let (input, output) = (sent()?, received()?);
                shape.exactly(
                    "this rank's block of recv",
                    output.get(rank),
                    input.get(rank).len,
                    "as in send",
                )?;
                (input, output, None)
            }
        };
        let mut signature = Signature {
            element,
            operator,
            root: named_root,
            ..Signature::new(Verb::Collective(collective))
        };
        signature.count = agreed.map(|len| len / width);
        if let (Allgatherv | ReduceScatterv, Some(counts)) =
            (collective, send_counts.or(recv_counts))
        {
            let lengths = || counts.0.iter().map(Range::len);
            (signature.count, signature.lists) =
                (Some(lengths().sum()), lengths().fold(1, digest::chain));
        }
        Ok((signature, Call { collective, root, width, input, output, folds_once: false }))
    }
}

#[cold]
fn unusable_width(width: usize) -> String {
    format!("elements are {width} bytes wide. Use a type of 1 to {WIDEST} bytes")
}

#[inline]
pub(super) fn check_rank(role: &str, rank: usize, size: usize) -> Result<(), String> {
    match rank < size {
        true => Ok(()),
        false => Err(format!("{role} {rank} is not in this team. Its ranks are 0 to {}", size - 1)),
    }
}

/// The checks on a buffer's length. They count in bytes and speak in elements.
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

    fn listed(self, name: &str, buffer: Span, counts: Option<&Counts>) -> Result<Blocks, String> {
        let counts = counts.expect("a v-form has counts");
        let (ranges, len) = (&counts.0, buffer.len / self.width);
        if ranges.len() != self.size {
            return Err(format!(
                "{name} has {} counts. It needs one for each of {} ranks",
                ranges.len(),
                self.size
            ));
        }
        if let Some((rank, range)) =
            ranges.iter().enumerate().find(|(_, it)| it.start > it.end || it.end > len)
        {
            return Err(format!(
                "rank {rank}'s block is at {range:?}, but {name} has {len} elements. Check the counts"
            ));
        }
        Ok(Blocks::listed_elements(buffer, counts.0.clone(), self.width))
    }

    fn disjoint(self, blocks: Blocks) -> Result<Blocks, String> {
        let spans =
            (0..self.size).map(|rank| (blocks.get(rank), rank)).filter(|it| !it.0.is_empty());
        let mut spans: smallvec::SmallVec<[_; 16]> = spans.collect();
        spans.sort_unstable_by_key(|(span, _)| span.offset);
        match spans.array_windows().find(|[(a, _), (b, _)]| a.offset + a.len > b.offset) {
            Some([(_, a), (_, b)]) => {
                Err(format!("the blocks of ranks {a} and {b} overlap in recv. Keep them apart"))
            }
            None => Ok(blocks),
        }
    }
}

impl Comm {
    #[inline(always)]
    #[track_caller]
    pub(super) fn collective<B: Buffers>(&mut self, buffers: B, request: Request) -> Op<B> {
        self.attempt_or_issue(buffers, request, None)
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn reduction<B: Buffers, T: Element>(
        &mut self,
        buffers: B,
        request: Request,
        operator: Operator<T>,
    ) -> Op<B> {
        self.attempt_or_issue(buffers, request, Some((operator.name(), operator.reducer())))
    }

    #[inline(always)]
    #[track_caller]
    fn attempt_or_issue<B: Buffers>(
        &mut self,
        mut buffers: B,
        request: Request,
        folding: Option<Folding>,
    ) -> Op<B> {
        #[cfg(feature = "cuda")]
        if let claims @ ([Some(_), _] | [_, Some(_)]) = buffers.claims() {
            return self.issue_on_gpu(buffers, claims, request, folding);
        }
        let sensible = match &folding {
            Some((name, reducer)) => reducer.as_ref().ok().map(|reducer| Some((*name, reducer))),
            None => Some(None),
        };
        if let Some(folding) = sensible
            && !tracing::span_enabled!(tracing::Level::DEBUG)
            && request.attempt(self, &buffers.views(), folding, Location::caller())
        {
            return Op::done(buffers);
        }
        self.submit(buffers, request, folding)
    }

    #[inline(never)]
    #[track_caller]
    fn submit<B: Buffers>(
        &mut self,
        buffers: B,
        request: Request,
        folding: Option<Folding>,
    ) -> Op<B> {
        self.issue(buffers, |issuing| request.submit(issuing, folding))
    }
}
