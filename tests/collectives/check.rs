//! Making a case's call on some kind of buffer, and comparing it with the reference.

use std::sync::Arc;

use common::case::{Case, Values, assert_same};
use common::random::number;
use strum::VariantArray;
use unisono::{Comm, Element, Operator, Reduce, SharedBuf};

#[derive(Clone, Copy, Debug, VariantArray)]
pub enum Kind {
    Vec,
    Boxed,
    Slice,
    BorrowedVec,
    Shared,
    /// Pieces of one `SharedBuf`, which start on no cache line.
    SharedPieces,
    /// From a `Comm` that the peers know nothing of.
    SharedElsewhere,
}

/// An operator, and what it should make of the ranks' elements.
pub struct Fold<T> {
    pub operator: Operator<T>,
    pub reference: Reference<T>,
}

type Reference<T> = Box<dyn Fn(&[T]) -> T>;

impl<T: Element> Fold<T> {
    pub fn new(operator: impl Into<Operator<T>>, reference: impl Fn(&[T]) -> T + 'static) -> Self {
        Fold { operator: operator.into(), reference: Box::new(reference) }
    }

    /// The reference applies `combine` from left to right.
    pub fn pairwise(operator: impl Into<Operator<T>>, combine: fn(T, T) -> T) -> Self {
        Fold::new(operator, move |column| column.iter().copied().reduce(combine).unwrap())
    }

    pub async fn check(&self, comm: &mut Comm, case: Case, values: &Values<T>) {
        let [send, recv] = case.inputs(comm.rank(), values);
        let found = case.call(comm, send, recv, self.operator.clone()).await;
        self.compare(comm.rank(), case, values, found, Kind::Vec);
    }

    pub async fn check_on(&self, kind: Kind, comm: &mut Comm, case: Case, values: &Values<T>) {
        let [send, mut recv] = case.inputs(comm.rank(), values);
        let operator = self.operator.clone();
        let found = match kind {
            Kind::Vec => case.call(comm, send, recv, operator).await,
            Kind::Boxed => {
                case.call(comm, Arc::<[T]>::from(send), recv.into_boxed_slice(), operator).await
            }
            Kind::Slice => case.call(comm, &send[..], &mut recv[..], operator).await,
            Kind::BorrowedVec => case.call(comm, &send, &mut recv, operator).await,
            Kind::Shared | Kind::SharedPieces | Kind::SharedElsewhere => {
                let [send, recv] = share(kind, comm, &send, &recv);
                case.call(comm, send, recv, operator).await
            }
        };
        self.compare(comm.rank(), case, values, found, kind);
    }

    pub fn compare(
        &self,
        rank: usize,
        case: Case,
        values: &Values<T>,
        found: unisono::Result<[Vec<T>; 2]>,
        kind: Kind,
    ) {
        let context = (case, kind, std::any::type_name::<T>(), &self.operator);
        let [send, recv] = found.unwrap_or_else(|error| panic!("{context:?}: {error}"));
        assert_same(&send, &case.inputs(rank, values)[0], ("send", context));
        assert_same(&recv, &case.expected(rank, values, &self.reference), ("recv", context));
    }
}

pub fn shared<T: Element>(comm: &Comm, elements: &[T]) -> SharedBuf<T> {
    let mut buffer = comm.alloc(elements.len()).unwrap();
    buffer.copy_from_slice(elements);
    buffer
}

fn share<T: Element>(kind: Kind, comm: &Comm, send: &[T], recv: &[T]) -> [SharedBuf<T>; 2] {
    match kind {
        Kind::SharedPieces => {
            let mut pieces = shared(comm, &[&[T::zeroed(); 3], send, recv].concat()).split_off(3);
            [pieces.split_to(send.len()), pieces]
        }
        Kind::SharedElsewhere => {
            let other = Comm::local_with([unisono::Config::default()]).unwrap().remove(0);
            [shared(&other, send), shared(&other, recv)]
        }
        _ => [shared(comm, send), shared(comm, recv)],
    }
}

/// Wrapping sums of random words, in which any element out of place shows.
pub struct Sums {
    fold: Fold<u64>,
    values: Values<u64>,
}

impl Sums {
    pub fn new() -> Sums {
        let values = Values::new(|random| random as u64);
        Sums { fold: Fold::pairwise(Reduce::Sum, u64::wrapping_add), values }
    }

    pub async fn check_on(&self, kind: Kind, comm: &mut Comm, case: Case) {
        self.fold.check_on(kind, comm, case, &self.values).await;
    }

    /// Each rank takes a kind of buffer of its own.
    pub async fn check(&self, comm: &mut Comm, case: Case) {
        let kind = Kind::VARIANTS[number((case, comm.rank())) % Kind::VARIANTS.len()];
        self.check_on(kind, comm, case).await;
    }

    pub async fn check_all(&self, comm: &mut Comm, cases: impl Iterator<Item = Case>) {
        for case in cases {
            self.check(comm, case).await;
        }
    }

    pub async fn sweep(&self, comm: &mut Comm, bytes: &[usize], seed: usize) {
        self.check_all(comm, common::suites::sweep(comm.size(), bytes, seed)).await;
    }
}
