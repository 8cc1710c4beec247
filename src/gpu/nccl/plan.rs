//! Translating a collective into a list of steps on one stream.
//!
//! A collective that NCCL has becomes that one call. Any other data movement becomes a group of
//! sends and receives. For any other reduction, each rank sends its input to the ranks that need
//! it, and those fold the inputs in rank order with our own kernel. Such a reduction runs in
//! rounds, so that vectors of any length pass through scratch of a fixed size.

use std::ops::Range;

use smallvec::SmallVec;

use super::library::Arithmetic;
use crate::buffer::{Blocks, Region, Span};
use crate::call::{Call, Collective};
use crate::element::Kind;
use crate::reduce::Reduce;

/// The region of a plan's scratch. Regions 0 and 1 are the call's buffers.
pub(crate) const SCRATCH: Region = Region(2);
pub(crate) const SCRATCH_LEN: usize = 32 << 20;
/// Vectors are cut at multiples of this, which the size of every foldable element divides.
const PIECE_ALIGNMENT: usize = 256;

/// Each peer, with the span that is sent to it or received from it.
type Transfers = Vec<(usize, Span)>;

pub(crate) enum Step {
    Nccl(NcclCall),
    Copy {
        from: Span,
        into: Span,
    },
    /// Folds `inputs` vectors, which lie `stride` bytes apart from the start of scratch.
    Fold {
        inputs: usize,
        stride: usize,
        into: Span,
    },
}

pub(crate) enum NcclCall {
    Broadcast { data: Span, root: usize },
    Allgather { from: Span, into: Span },
    Allreduce { from: Span, into: Span, by: Arithmetic },
    Reduce { from: Span, into: Span, by: Arithmetic, root: usize },
    ReduceScatter { from: Span, into: Span, by: Arithmetic },
    Exchange { sends: Transfers, receives: Transfers },
}

/// The steps of one rank.
pub(crate) struct Plan {
    pub steps: SmallVec<[Step; 1]>,
    pub needs_scratch: bool,
    rank: usize,
    size: usize,
}

impl Plan {
    pub fn new(call: &Call, operator: Option<(Kind, Reduce)>, rank: usize, size: usize) -> Plan {
        let mut plan = Plan { steps: SmallVec::new(), needs_scratch: false, rank, size };
        match operator.map(|(kind, reduce)| Arithmetic::of(kind, reduce, call.width)) {
            None => plan.movement(call),
            Some(Some(by)) if !call.folds_once && !is_scan(call) => plan.reduction(call, by),
            Some(_) => plan.folding(call),
        }
        plan
    }

    /// The bytes that this rank sends to each peer, and the bytes that it expects from each.
    pub fn lengths(&self) -> (Vec<usize>, Vec<usize>) {
        let (mut sent, mut expected) = (vec![0; self.size], vec![0; self.size]);
        for step in &self.steps {
            if let Step::Nccl(NcclCall::Exchange { sends, receives }) = step {
                sends.iter().for_each(|&(peer, span)| sent[peer] += span.len);
                receives.iter().for_each(|&(peer, span)| expected[peer] += span.len);
            }
        }
        (sent, expected)
    }

    fn movement(&mut self, call: &Call) {
        use Collective::*;
        let Call { root, ref input, ref output, .. } = *call;
        let (from, into) = (input.whole, output.whole);
        match call.collective {
            Broadcast => self.nccl(from, NcclCall::Broadcast { data: into, root }),
            Allgather => self.nccl(from, NcclCall::Allgather { from, into }),
            Allgatherv => self.exchange(|_| from, |peer| output.get(peer)),
            Gather | Gatherv => self.exchange(only(root, from), |peer| output.get(peer)),
            Scatter | Scatterv => self.exchange(|peer| input.get(peer), only(root, into)),
            Alltoall | Alltoallv => self.exchange(|peer| input.get(peer), |peer| output.get(peer)),
            AlltoallInPlace => self.swap(output),
            other => unreachable!("{other} moves no data"),
        }
    }

    fn reduction(&mut self, call: &Call, by: Arithmetic) {
        let (from, into) = (call.input.whole, call.output.whole);
        match call.collective {
            Collective::Allreduce => self.nccl(from, NcclCall::Allreduce { from, into, by }),
            Collective::Reduce => {
                self.nccl(from, NcclCall::Reduce { from, into, by, root: call.root })
            }
            Collective::ReduceScatter => {
                self.nccl(from, NcclCall::ReduceScatter { from, into, by })
            }
            Collective::ReduceScatterv => {
                for root in 0..self.size {
                    let (from, into) = (call.input.get(root), only(self.rank, into)(root));
                    self.nccl(from, NcclCall::Reduce { from, into, by, root });
                }
            }
            other => unreachable!("NCCL has no {other}"),
        }
    }

    fn folding(&mut self, call: &Call) {
        use Collective::*;
        let (rank, size) = (self.rank, self.size);
        let (from, into) = (call.input.whole, call.output.whole);
        match call.collective {
            Allreduce => {
                let block = from.len.div_ceil(size).next_multiple_of(PIECE_ALIGNMENT);
                let own = into.piece(rank, block);
                self.fold(|peer| from.piece(peer, block), size, own);
                self.exchange(|_| own, |peer| into.piece(peer, block));
            }
            Reduce => self.fold(only(call.root, from), size, into),
            ReduceScatter | ReduceScatterv => self.fold(|peer| call.input.get(peer), size, into),
            Scan => self.fold(among(rank..size, from), rank + 1, into),
            ExclusiveScan => self.fold(among(rank + 1..size, from), rank, into),
            other => unreachable!("{other} folds nothing"),
        }
    }

    /// Sends each rank `part(rank)`, and folds what the first `inputs` ranks send into `into`.
    fn fold(&mut self, part: impl Fn(usize) -> Span, inputs: usize, into: Span) {
        let longest = (0..self.size).map(|peer| part(peer).len).fold(into.len, usize::max);
        let stride = self.stride();
        for round in 0..longest.div_ceil(stride) {
            let into = into.piece(round, stride);
            self.exchange(
                |peer| part(peer).piece(round, stride),
                |peer| among(0..inputs, slot(peer, stride, into.len))(peer),
            );
            if inputs > 0 && !into.is_empty() {
                self.steps.push(Step::Fold { inputs, stride, into });
                self.needs_scratch = true;
            }
        }
    }

    /// Swaps each block with its rank. The incoming block goes to scratch first.
    fn swap(&mut self, blocks: &Blocks) {
        let (rank, stride) = (self.rank, self.stride());
        for round in 0..blocks.longest().div_ceil(stride) {
            let piece = |peer| match peer == rank {
                true => Span::EMPTY,
                false => blocks.get(peer).piece(round, stride),
            };
            let arrival = |peer| slot(peer, stride, piece(peer).len);
            self.exchange(piece, arrival);
            (0..self.size).for_each(|peer| self.copy(arrival(peer), piece(peer)));
            self.needs_scratch = true;
        }
    }

    fn exchange(&mut self, send: impl Fn(usize) -> Span, receive: impl Fn(usize) -> Span) {
        let (rank, size) = (self.rank, self.size);
        let transfers = |span: &dyn Fn(usize) -> Span| -> Transfers {
            let all = (0..size).map(|peer| (peer, span(peer)));
            all.filter(|(peer, span)| *peer != rank && !span.is_empty()).collect()
        };
        let (sends, receives) = (transfers(&send), transfers(&receive));
        self.copy(send(rank), receive(rank));
        if !sends.is_empty() || !receives.is_empty() {
            self.steps.push(Step::Nccl(NcclCall::Exchange { sends, receives }));
        }
    }

    fn copy(&mut self, from: Span, into: Span) {
        assert_eq!(from.len, into.len);
        if from != into && !into.is_empty() {
            self.steps.push(Step::Copy { from, into });
        }
    }

    fn nccl(&mut self, input: Span, nccl_call: NcclCall) {
        if !input.is_empty() {
            self.steps.push(Step::Nccl(nccl_call));
        }
    }

    /// Each rank's share of scratch.
    fn stride(&self) -> usize {
        SCRATCH_LEN / self.size / PIECE_ALIGNMENT * PIECE_ALIGNMENT
    }
}

fn is_scan(call: &Call) -> bool {
    matches!(call.collective, Collective::Scan | Collective::ExclusiveScan)
}

fn slot(peer: usize, stride: usize, len: usize) -> Span {
    Span { region: SCRATCH, offset: peer * stride, len }
}

/// `span` for these ranks, and nothing for the others.
fn among(ranks: Range<usize>, span: Span) -> impl Fn(usize) -> Span {
    move |peer| if ranks.contains(&peer) { span } else { Span::EMPTY }
}

fn only(rank: usize, span: Span) -> impl Fn(usize) -> Span {
    among(rank..rank + 1, span)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The spans that a plan sends to `peer`, and those that it receives from it, in order.
    fn between(plan: &Plan, peer: usize) -> [Vec<Span>; 2] {
        let mut spans = [Vec::new(), Vec::new()];
        for step in &plan.steps {
            if let Step::Nccl(NcclCall::Exchange { sends, receives }) = step {
                for (spans, transfers) in spans.iter_mut().zip([sends, receives]) {
                    spans.extend(transfers.iter().filter(|it| it.0 == peer).map(|it| it.1));
                }
            }
        }
        spans
    }

    /// A wrong plan would hang NCCL or overrun a buffer, perhaps only in teams that are too large
    /// to test on one GPU.
    #[test]
    fn in_rounds_each_send_meets_a_receive_of_its_length_within_the_scratch() {
        use Collective::*;
        let sum = Some((Kind::U16, super::Reduce::Sum));
        for size in [2, 3, 7, 64] {
            for len in [2, 1000, SCRATCH_LEN + 2] {
                let whole = |len| Span { region: Region(0), offset: 0, len };
                let (vector, blocks) =
                    (Blocks::single(whole(len)), Blocks::even(whole(len * size), len));
                for collective in [Allreduce, Scan, ExclusiveScan, ReduceScatter, AlltoallInPlace] {
                    let (input, output, operator) = match collective {
                        AlltoallInPlace => (&blocks, &blocks, None),
                        ReduceScatter => (&blocks, &vector, sum),
                        _ => (&vector, &vector, sum),
                    };
                    let call = Call::moving(collective, 0, input.clone(), output.clone());
                    let plans = Vec::from_iter(
                        (0..size).map(|rank| Plan::new(&call, operator, rank, size)),
                    );
                    for (from, to) in [(0, 1), (1, 0), (0, size - 1), (size - 1, size - 2)] {
                        let ([sent, _], [_, received]) =
                            (between(&plans[from], to), between(&plans[to], from));
                        assert!(sent.iter().map(|it| it.len).eq(received.iter().map(|it| it.len)));
                        assert!(from != 0 || len < 1000 * size || !sent.is_empty());
                        assert!(received.iter().all(|it| it.region != SCRATCH || it.offset + it.len <= SCRATCH_LEN));
                    }
                }
            }
        }
    }
}
