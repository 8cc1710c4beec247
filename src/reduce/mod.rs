//! Reduction operators, and the kernels that apply them to host memory.
//!
//! A *fold* combines any number of input buffers into one output, element by element and from left
//! to right. It reads each input once and writes the output once, where a chain of two-input
//! reductions such as `MPI_Reduce_local` would pass over the output once for each input.
//! Collectives see only a [`Reducer`], which is an [`Operator`] without its element type.
//!
//! All built-in operators share one generic loop, in `loops`. A *lane* is one element's position in
//! a SIMD register, and a *row* is the 64 bytes of lanes that the loop handles together. `ops` and
//! `mean` say what each operator does to a row, and `float` how a float format is widened for
//! arithmetic. `dispatch` and `x86` compile the loop for each instruction set, and `table` lists
//! the compiled kernels by element type and operator.
//!
//! All instruction sets give the same bits, so ranks on different processors agree on a result.

mod built_in;
mod convert;
mod dispatch;
mod float;
mod isa;
mod loops;
mod mean;
mod operands;
mod ops;
mod table;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt::{self, Debug, Display};
use std::marker::PhantomData;
use std::sync::Arc;

use strum::VariantArray;

pub use self::built_in::Reduce;
use self::dispatch::IsaLevel;
pub(crate) use self::dispatch::best_isa;
use self::operands::Operands;
use self::table::Compiled;
use crate::element::{Element, Kind};

/// How to combine elements of type `T`: a [`Reduce`], or a function of your own.
#[derive(Clone)]
pub struct Operator<T> {
    erased: AnyOperator,
    element: PhantomData<fn(T, T) -> T>,
}

/// An [`Operator`] without its element type.
#[derive(Clone)]
pub(crate) enum AnyOperator {
    BuiltIn(Reduce),
    User(&'static str, UserKernel),
}

/// The user's function, wrapped in a loop over the operands.
type UserKernel = Arc<dyn Fn(&Operands) + Send + Sync>;

impl<T: Element> Operator<T> {
    /// An operator that applies `combine` from left to right in rank order, so that it need be
    /// neither commutative nor associative.
    ///
    /// Ranks compare `name` to check that they use the same operator. If `combine` panics, the
    /// operation fails on every rank.
    ///
    /// `combine` runs on a thread of the library's, so it may block, and may call back into the
    /// library. That costs a copy of the data and tens of microseconds for each chunk of it.
    ///
    /// ```
    /// let saturating = unisono::Operator::new("saturating sum", u8::saturating_add);
    /// ```
    pub fn new(name: &'static str, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        let kernel = Arc::new(move |operands: &Operands| loops::with_function(operands, &combine));
        Operator { erased: AnyOperator::User(name, kernel), element: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn erase(self) -> AnyOperator {
        self.erased
    }
}

impl AnyOperator {
    #[inline(always)]
    pub fn name(&self) -> OperatorName {
        match *self {
            AnyOperator::BuiltIn(reduce) => OperatorName::BuiltIn(reduce),
            AnyOperator::User(name, _) => OperatorName::Own(name),
        }
    }

    /// `None` for a user's function, and for an operator that does not apply to the type.
    #[inline(always)]
    pub fn built_in(&self, kind: Option<Kind>) -> Option<Reducer> {
        let AnyOperator::BuiltIn(reduce) = *self else { return None };
        Reducer::built_in(kind?, reduce, IsaLevel::best())
    }

    /// The kernel for an element type, or why the operator does not apply to that type.
    pub fn reducer(&self, kind: Option<Kind>, type_name: &str) -> Result<Reducer, String> {
        match self {
            AnyOperator::User(_, kernel) => Ok(Reducer(Method::User(kernel.clone()))),
            AnyOperator::BuiltIn(reduce) => {
                self.built_in(kind).ok_or_else(|| refusal(*reduce, kind, type_name))
            }
        }
    }
}

#[cfg(test)]
impl<T: Element> Operator<T> {
    pub(crate) fn reducer(self) -> Result<Reducer, String> {
        self.erased.reducer(Kind::of::<T>(), std::any::type_name::<T>())
    }
}

impl<T> From<Reduce> for Operator<T> {
    #[inline]
    fn from(reduce: Reduce) -> Self {
        Operator { erased: AnyOperator::BuiltIn(reduce), element: PhantomData }
    }
}

impl<T: Element> Debug for Operator<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Operator({})", self.erased.name())
    }
}

/// The message for an operator that does not apply to a type. It lists the operators that do.
#[cold]
fn refusal(reduce: Reduce, kind: Option<Kind>, type_name: &str) -> String {
    let Some(kind) = kind else {
        return format!(
            "{reduce} is not defined for {type_name}. \
             Cast the buffer to a number type, or give your own function to Operator::new"
        );
    };
    let applies = |other: &&Reduce| table::find(kind, **other, IsaLevel::best()).is_some();
    let defined = Reduce::VARIANTS.iter().filter(applies);
    let defined = defined.map(Reduce::to_string).collect::<Vec<_>>().join(", ");
    let needs = match reduce {
        Reduce::Sum | Reduce::Prod | Reduce::Avg => "numbers",
        Reduce::Min | Reduce::Max => "integers or floats",
        Reduce::MinLoc | Reduce::MaxLoc => "Located values",
        _ => "integers",
    };
    format!(
        "{reduce} is for {needs}, not {kind}. \
         Use one of {defined}, or give your own function to Operator::new"
    )
}

/// What ranks compare to check that they use the same operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OperatorName {
    BuiltIn(Reduce),
    Own(&'static str),
}

impl Display for OperatorName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            OperatorName::BuiltIn(reduce) => Display::fmt(reduce, formatter),
            // Quoted, so that an operator named "Sum" reads differently from the built-in one.
            OperatorName::Own(name) => Debug::fmt(name, formatter),
        }
    }
}

/// An operator with its element type erased.
#[derive(Clone)]
pub(crate) struct Reducer(Method);

#[derive(Clone)]
enum Method {
    BuiltIn(&'static Compiled),
    User(UserKernel),
}

impl Reducer {
    /// Whether the running total is more exact than the result, as in a mean or a sum of narrow
    /// floats. Folding the inputs in several passes would then give other bits than one pass.
    pub fn keeps_more_bits(&self) -> bool {
        self.is_mean() || self.origin().is_some_and(|(kind, _)| kind.is_narrow_float())
    }

    pub fn is_mean(&self) -> bool {
        matches!(self.origin(), Some((_, Reduce::Avg)))
    }

    /// The element type and the operator of a built-in reducer.
    #[inline]
    pub fn origin(&self) -> Option<(Kind, Reduce)> {
        let Method::BuiltIn(compiled) = self.0 else { return None };
        Some((compiled.kind, compiled.reduce))
    }

    /// Whether the operator is a user's function. Such a function may block or panic, and may own
    /// anything, so it must neither run nor be dropped under the engine's lock.
    #[inline]
    pub fn is_user_defined(&self) -> bool {
        matches!(self.0, Method::User(_))
    }

    #[inline]
    fn built_in(kind: Kind, reduce: Reduce, level: IsaLevel) -> Option<Reducer> {
        table::find(kind, reduce, level).map(Method::BuiltIn).map(Reducer)
    }

    /// Whether partial results cannot be combined, so that each element must come from a single
    /// fold over all ranks.
    #[inline]
    pub fn folds_once(&self) -> bool {
        self.origin().is_none_or(|(kind, reduce)| reduce == Reduce::Avg && kind.is_integer())
    }

    /// Folds `inputs` into `output`, element by element and from left to right, in one pass.
    ///
    /// Only a mean of floats uses `weights`: input `i` is then the partial mean of `weights[i]`
    /// ranks, which is at least one. `None` gives the same bits as all ones.
    ///
    /// # Safety
    ///
    /// There are from 1 to 2^21 inputs, and `bytes` is a whole number of elements. Each input is
    /// readable for `bytes`, and `output` is writable for as many. `output` either equals an input
    /// or does not overlap it. No pointer need be aligned.
    #[inline]
    pub unsafe fn fold(
        &self,
        inputs: &[*const u8],
        weights: Option<&[u32]>,
        output: *mut u8,
        bytes: usize,
    ) {
        // SAFETY: the caller's promises are those that `Operands::new` asks for.
        let operands = unsafe { Operands::new(inputs, weights, output, bytes) };
        match &self.0 {
            Method::BuiltIn(compiled) => {
                let kernel = if weights.is_some() { compiled.weighted } else { compiled.plain };
                // SAFETY: the kernel was chosen by an `IsaLevel`, so this processor can run it.
                unsafe { kernel(&operands) }
            }
            Method::User(kernel) => kernel(&operands),
        }
    }

    /// A closure that folds `inputs` with a user's function. The closure owns its data, so it can
    /// run on the callback thread while the operation is cancelled and its buffers are freed.
    pub fn on_copies(&self, mut inputs: Vec<Vec<u8>>) -> impl FnOnce() -> Vec<u8> + Send + use<> {
        let reducer = self.clone();
        move || {
            let bytes = inputs[0].len();
            assert!(reducer.is_user_defined() && inputs.iter().all(|input| input.len() == bytes));
            let addresses =
                Vec::from_iter(inputs.iter_mut().map(|it| it.as_mut_ptr().cast_const()));
            // SAFETY: the inputs are of one length, and the output is the first of them. A user's
            // kernel leaves out an incomplete last element.
            unsafe { reducer.fold(&addresses, None, addresses[0].cast_mut(), bytes) };
            inputs.swap_remove(0)
        }
    }
}

impl Debug for Reducer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Reducer").finish_non_exhaustive()
    }
}
