//! Checking a collective's arguments, and turning them into a [`Call`].

use std::hint::cold_path;
use std::mem::ManuallyDrop;

use super::issue::{Buffers, Issued, Issuing};
use super::{Comm, Counts, Op};
use crate::buffer::{Blocks, CallerBuffers, Span};
use crate::call::Call;
use crate::call::Collective::{self, *};
use crate::call::ElementType;
use crate::call::OperationKind;
use crate::call::Signature;
use crate::element::Element;
use crate::reduce::{Operator, OperatorName, Reducer};
use crate::select::folds;
use crate::team::Task;

/// The widest element that can be folded: a step in shared memory has room for one for each rank.
const WIDEST: usize = 16 << 10;

/// A collective call as the user wrote it, but for its buffers and its operator.
#[derive(Clone, Copy)]
pub(super) struct Arguments<'a> {
    pub collective: Collective,
    element: Option<ElementType>,
    root: Option<usize>,
    send_counts: Option<&'a Counts>,
    recv_counts: Option<&'a Counts>,
}

/// An operator, or why it makes no sense for the type.
pub(super) type Folding = (OperatorName, Result<Reducer, String>);

impl<'a> Arguments<'a> {
    #[inline(always)]
    pub fn signal(collective: Collective) -> Self {
        Arguments { collective, element: None, root: None, send_counts: None, recv_counts: None }
    }

    #[inline(always)]
    pub fn of<T: Element>(collective: Collective) -> Self {
        Arguments { element: Some(ElementType::of::<T>()), ..Arguments::signal(collective) }
    }

    #[inline(always)]
    pub fn root(self, root: usize) -> Self {
        Arguments { root: Some(root), ..self }
    }

    #[inline(always)]
    pub fn sending(self, counts: &'a Counts) -> Self {
        Arguments { send_counts: Some(counts), ..self }
    }

    #[inline(always)]
    pub fn receiving(self, counts: &'a Counts) -> Self {
        Arguments { recv_counts: Some(counts), ..self }
    }

    /// Tries the call with no request, job or task. Whatever is unusual is left to `submit`.
    #[inline(always)]
    #[track_caller]
    fn attempt(
        self,
        comm: &Comm,
        buffers: &mut impl Buffers,
        folding: Option<(OperatorName, &Reducer)>,
    ) -> bool {
        let (views, (operator, reducer)) = (buffers.views(), folding.unzip());
        // SAFETY: the call holds its buffers until this returns.
        let Some((memory, spans)) = (unsafe { CallerBuffers::new(&views) }) else { return false };
        let Ok((input, output, agreed)) =
            self.check(comm.rank, comm.size, spans, views[1].is_none())
        else {
            cold_path();
            return false;
        };
        // Only the v-forms' calls own anything. Dropping the others would keep them out of registers.
        let call = ManuallyDrop::new(self.call(input, output));
        let is_done = comm.may_attempt() && {
            let core = comm.engine.lock();
            let (signature, spins) =
                (self.signature(agreed, operator), core.executor.pace.get().spins());
            core.state.team(comm.team).attempt(
                (&signature, comm.caller()),
                &call,
                reducer,
                &memory,
                spins,
            )
        };
        if self.send_counts.or(self.recv_counts).is_some() {
            drop(ManuallyDrop::into_inner(call));
        }
        is_done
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
        let checked = self.check(team.rank, team.size(), issuing.spans, issuing.is_in_place);
        let (input, output, agreed) = checked.inspect_err(|_| {
            // A user's operator may own anything, so its last handle must go outside the lock.
            issuing.memory.keep([Box::new(reducer.clone()) as _]);
        })?;
        let is_reproducible = team.context.config.reproducible;
        let folds_once = reducer.as_ref().is_some_and(|it| is_reproducible || it.folds_once());
        let call = Call { folds_once, ..self.call(input, output) };
        Ok((self.signature(agreed, operator), call, reducer))
    }

    #[inline(always)]
    fn width(self) -> usize {
        self.element.map_or(1, |element| element.width)
    }

    #[inline(always)]
    fn call(self, input: Blocks, output: Blocks) -> Call {
        let (collective, root) = (self.collective, self.root.unwrap_or(0));
        Call { collective, root, width: self.width(), input, output, folds_once: false }
    }

    #[inline(always)]
    fn signature(self, agreed: Option<usize>, operator: Option<OperatorName>) -> Signature {
        let Arguments { collective, element, root, send_counts, recv_counts } = self;
        let (count, lists) = match (collective, send_counts.or(recv_counts)) {
            (Allgatherv | ReduceScatterv, Some(counts)) => (Some(counts.total), counts.digest),
            _ => (agreed.map(|len| len / self.width()), 0),
        };
        Signature {
            element,
            count,
            operator,
            root,
            lists,
            ..Signature::new(OperationKind::Collective(collective))
        }
    }

    /// The call's input and output, and the length that all ranks must agree on.
    #[inline(always)]
    fn check(
        self,
        rank: usize,
        size: usize,
        [send, recv]: [Span; 2],
        is_in_place: bool,
    ) -> Result<(Blocks, Blocks, Option<usize>), String> {
        // Nothing below may take the address of these, or they stop being constants to the compiler.
        let Arguments { collective, send_counts, recv_counts, .. } = self;
        let (root, width) = (self.root.unwrap_or(0), self.width());
        check_rank("root", root, size)?;
        if width == 0 || width > WIDEST && folds(collective) {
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
fn unusable_width(width: usize) -> String {
    format!("elements are {width} bytes wide. Use a type of 1 to {WIDEST} bytes")
}

#[inline(always)]
pub(super) fn check_rank(role: &str, rank: usize, size: usize) -> Result<(), String> {
    match rank < size {
        true => Ok(()),
        false => Err(stranger(role, rank, size)),
    }
}

#[cold]
fn stranger(role: &str, rank: usize, size: usize) -> String {
    format!("{role} {rank} is not in this team. Its ranks are 0 to {}", size - 1)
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

    #[inline(always)]
    fn listed(self, name: &str, buffer: Span, counts: Option<&Counts>) -> Result<Blocks, String> {
        let (counts, len) = (counts.expect("a v-form has counts"), buffer.len / self.width);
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

impl Comm {
    #[inline(always)]
    #[track_caller]
    pub(super) fn collective<B: Buffers>(&mut self, mut buffers: B, arguments: Arguments) -> Op<B> {
        if arguments.attempt(self, &mut buffers, None) {
            return Op::done(buffers);
        }
        cold_path();
        self.submit(buffers, (arguments, None))
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn reduction<B: Buffers, T: Element>(
        &mut self,
        mut buffers: B,
        arguments: Arguments,
        operator: Operator<T>,
    ) -> Op<B> {
        // A user's function may panic, which only the engine catches.
        if let Some(reducer) = &*ManuallyDrop::new(operator.built_in())
            && arguments.attempt(self, &mut buffers, Some((operator.name(), reducer)))
        {
            return Op::done(buffers);
        }
        cold_path();
        self.submit(buffers, (arguments, Some((operator.name(), operator.reducer()))))
    }

    #[inline(never)]
    #[track_caller]
    fn submit<B: Buffers>(
        &mut self,
        #[cfg_attr(not(feature = "cuda"), expect(unused_mut))] mut buffers: B,
        // As a pair they are a copy, which leaves the caller's arguments in registers.
        (arguments, folding): (Arguments, Option<Folding>),
    ) -> Op<B> {
        #[cfg(feature = "cuda")]
        if let claims @ ([Some(_), _] | [_, Some(_)]) = buffers.claims() {
            return self.issue_on_gpu(buffers, claims, arguments, folding);
        }
        self.issue(buffers, |issuing| arguments.submit(issuing, folding))
    }
}
