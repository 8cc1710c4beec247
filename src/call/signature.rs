//! What ranks must agree on in a call.
//!
//! A collective's *fingerprint* chains the digest of its [`Signature`] onto the fingerprint of the
//! team's previous collective. Every flag and tag of the collective bears the fingerprint, so ranks
//! whose calls differ, now or earlier, never take each other's data.

use std::fmt::{self, Display};

use crate::call::Collective;
use crate::digest::{self, Digest};
use crate::element::{Element, Kind};
use crate::reduce::OperatorName;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OperationKind {
    Collective(Collective),
    /// A composite operation, or a send or receive, by the name of its method.
    Named(&'static str),
    /// A call with bad arguments. It keeps its place in the order, so the team goes on if all
    /// ranks were refused, and finds a mismatch if only some were.
    Refused,
}

impl OperationKind {
    pub fn name(self) -> &'static str {
        match self {
            OperationKind::Collective(collective) => collective.into(),
            OperationKind::Named(name) => name,
            OperationKind::Refused => "a collective with bad arguments",
        }
    }
}

/// An element type as a run-time value. It displays as the type's name.
#[derive(Clone, Copy, Debug)]
pub struct ElementType {
    pub(crate) width: usize,
    /// `None` for a type that the built-in operators do not know.
    pub(crate) kind: Option<Kind>,
    pub(super) path: &'static str,
}

impl ElementType {
    /// The value that stands for `T`.
    #[inline]
    pub fn of<T: Element>() -> ElementType {
        ElementType {
            width: size_of::<T>(),
            kind: Kind::of::<T>(),
            path: std::any::type_name::<T>(),
        }
    }

    /// A number that is the same for this type on all ranks: its kind's discriminant, or else a
    /// digest of its name and size with the top bit set.
    #[inline(always)]
    pub(crate) fn code(&self) -> u64 {
        match self.kind {
            Some(kind) => kind as u64,
            None => own_code(self.width, self.path),
        }
    }

    pub(crate) fn name_of(code: u64) -> String {
        let kind = Kind::ALL.iter().find(|&&kind| kind as u64 == code);
        kind.map_or("a type of its own".into(), Kind::to_string)
    }
}

#[cold]
fn own_code(width: usize, path: &str) -> u64 {
    digest::chain(width as u64, digest::plain_type_name(path)) | 1 << 63
}

impl Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Some(kind) => kind.fmt(f),
            None => f.write_str(self.path),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Signature {
    pub kind: OperationKind,
    pub element: Option<ElementType>,
    /// The number of elements in the vector, in one block, or in all of the listed blocks.
    pub count: Option<usize>,
    pub operator: Option<OperatorName>,
    pub root: Option<usize>,
    /// A digest of the lists that ranks must agree on, or zero.
    pub lists: u64,
    pub is_on_device: bool,
}

impl Signature {
    #[inline]
    pub fn new(kind: OperationKind) -> Signature {
        Signature {
            kind,
            element: None,
            count: None,
            operator: None,
            root: None,
            lists: 0,
            is_on_device: false,
        }
    }

    /// The fields that are constants on the fast path come first, so that the compiler digests those.
    #[inline(always)]
    pub fn digest(&self) -> u64 {
        let Signature { kind, element, count, operator, root, lists, is_on_device } = *self;
        let kind = match kind {
            OperationKind::Collective(collective) => collective as u64,
            other => digest::chain(0, other.name()),
        };
        let operator = match operator {
            Some(OperatorName::BuiltIn(reduce)) => reduce as u64,
            Some(OperatorName::Own(name)) => digest::chain(0, name),
            None => 0,
        };
        let element = element.map_or(0, |element| element.code());
        let known = Digest::default().add(kind).add(element).add(operator).add(is_on_device.into());
        known.add(lists).add(root.unwrap_or(0) as u64).add(count.unwrap_or(0) as u64).finish()
    }

    /// The fingerprint of a call with this signature, if the call before it has `previous`.
    #[inline(always)]
    pub fn fingerprint_after(&self, previous: u64) -> u64 {
        digest::chain_word(previous, self.digest())
    }

    /// Whether a rank that has finished the call knows that all ranks made it.
    #[inline]
    pub fn synchronises(&self) -> bool {
        use Collective::*;
        matches!(
            self.kind,
            OperationKind::Collective(
                Barrier | Allreduce | Allgather | ReduceScatter | Alltoall | AlltoallInPlace
            )
        )
    }
}

impl Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = self.element.map(|element| match self.count {
            Some(count) => format!("{count} × {element}"),
            None => element.to_string(),
        });
        let arguments: Vec<_> = [
            data,
            self.is_on_device.then(|| "on a GPU".into()),
            (self.lists != 0).then(|| format!("list #{:04x}", self.lists as u16)),
            self.operator.map(|operator| operator.to_string()),
            self.root.map(|root| format!("root {root}")),
        ]
        .into_iter()
        .flatten()
        .collect();
        match arguments.is_empty() {
            true => f.write_str(self.kind.name()),
            false => write!(f, "{}({})", self.kind.name(), arguments.join(", ")),
        }
    }
}
