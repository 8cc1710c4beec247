//! Reduction operators, and the kernels that apply them to host memory.
//!
//! `walk` holds the one loop, over the memory of a `job`.
//! `rules` and `mean` say what it does to each lane, and `float` converts the narrow floats. `isa`
//! and `x86` compile it for each instruction set, and `table` lists the results by element type and
//! operator.

mod float;
mod isa;
mod job;
mod mean;
mod rules;
mod table;
#[cfg(test)]
mod tests;
mod walk;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::any::type_name;
use std::fmt::{self, Debug, Display};
use std::marker::PhantomData;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use self::isa::Level;
pub(crate) use self::isa::best_isa;
use self::job::Job;
use self::table::Compiled;
use crate::element::{Element, Kind};

/// The built-in ways to combine the ranks' elements.
///
/// | Elements | Operators |
/// |---|---|
/// | integers | all but `MinLoc` and `MaxLoc` |
/// | floats | `Sum`, `Prod`, `Min`, `Max`, `Avg` |
/// | [`Complex`](crate::Complex) | `Sum`, `Prod`, `Avg` |
/// | [`Located`](crate::Located) | `MinLoc`, `MaxLoc` |
///
/// Floats of 16 and 8 bits are combined in `f32` and then rounded to nearest even. Rounding to
/// 8 bits saturates at the largest finite value, as `float8` does. A NaN in the result is always
/// the type's `NAN` constant. Where NCCL does a reduction, the arithmetic is NCCL's, whose `Min` and
/// `Max` pass over a NaN.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, VariantArray,
)]
pub enum Reduce {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The least value. Any NaN wins, and -0.0 is less than 0.0.
    Min,
    /// The greatest value. Any NaN wins, and 0.0 is greater than -0.0.
    Max,
    /// The mean, even where the sum would overflow. Integers round toward zero.
    Avg,
    /// The bits that are set on all ranks.
    BitAnd,
    /// The bits that are set on any rank.
    BitOr,
    /// The bits that are set on an odd number of ranks.
    BitXor,
    /// 1 if no value is zero, else 0.
    And,
    /// 1 if any value is not zero, else 0.
    Or,
    /// 1 if an odd number of values are not zero, else 0.
    Xor,
    /// As `Min`, with the lowest index at which that value occurs.
    MinLoc,
    /// As `Max`, with the lowest index at which that value occurs.
    MaxLoc,
}

/// How to combine elements of type `T`: a [`Reduce`], or a function of your own.
#[derive(Clone)]
pub struct Operator<T> {
    source: Source,
    element: PhantomData<fn(T, T) -> T>,
}

#[derive(Clone)]
enum Source {
    BuiltIn(Reduce),
    Own(&'static str, OwnKernel),
}

/// The user's function inside its loop. To call it takes a [`Job`], which vouches for the memory.
type OwnKernel = Arc<dyn Fn(&Job) + Send + Sync>;

impl<T: Element> Operator<T> {
    /// An operator that applies `combine` from left to right in rank order, so that it need be
    /// neither commutative nor associative.
    ///
    /// Ranks compare `name` to check that they use the same operator. If `combine` panics, the
    /// operation fails on every rank.
    ///
    /// `combine` runs on a thread of the library's, so it may block, and may call back into the
    /// library. That costs a copy of the data and some ten microseconds for each chunk of it.
    ///
    /// ```
    /// let saturating = unisono::Operator::new("saturating sum", u8::saturating_add);
    /// ```
    pub fn new(name: &'static str, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        let kernel = Arc::new(move |job: &Job| walk::with_function(job, &combine));
        Operator { source: Source::Own(name, kernel), element: PhantomData }
    }

    #[inline]
    pub(crate) fn name(&self) -> OperatorName {
        match self.source {
            Source::BuiltIn(reduce) => OperatorName::BuiltIn(reduce),
            Source::Own(name, _) => OperatorName::Own(name),
        }
    }

    /// `None` for a user's function, and for an operator that does not apply to the type.
    #[inline(always)]
    pub(crate) fn built_in(&self) -> Option<Reducer> {
        let Source::BuiltIn(reduce) = self.source else { return None };
        Reducer::built_in(Kind::of::<T>()?, reduce, Level::best())
    }

    /// Erases the element type, or says why the operator does not apply to it.
    pub(crate) fn reducer(self) -> Result<Reducer, String> {
        match self.source {
            Source::Own(_, kernel) => Ok(Reducer(Method::Own(kernel))),
            Source::BuiltIn(reduce) => {
                self.built_in().ok_or_else(|| refusal(reduce, Kind::of::<T>(), type_name::<T>()))
            }
        }
    }
}

impl<T> From<Reduce> for Operator<T> {
    #[inline]
    fn from(reduce: Reduce) -> Self {
        Operator { source: Source::BuiltIn(reduce), element: PhantomData }
    }
}

impl<T: Element> Debug for Operator<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Operator({})", self.name())
    }
}

#[cold]
fn refusal(reduce: Reduce, kind: Option<Kind>, type_name: &str) -> String {
    let Some(kind) = kind else {
        return format!(
            "{reduce} is not defined for {type_name}. \
             Cast the buffer to a number type, or give your own function to Operator::new"
        );
    };
    let applies = |other: &&Reduce| table::find(kind, **other, Level::best()).is_some();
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
    Own(OwnKernel),
}

impl Reducer {
    /// Whether a fold carries more from input to input than its result shows, so that folding the
    /// result again with the next input would give other bits.
    pub fn keeps_more_bits(&self) -> bool {
        self.is_mean() || matches!(self.0, Method::BuiltIn(Compiled { is_narrow: true, .. }))
    }

    pub fn is_mean(&self) -> bool {
        matches!(self.0, Method::BuiltIn(Compiled { is_mean: true, .. }))
    }

    /// The element type and the operator, if it is built in.
    pub fn origin(&self) -> Option<(Kind, Reduce)> {
        let Method::BuiltIn(compiled) = self.0 else { return None };
        compiled.origin
    }

    /// Whether it is a user's function, which may panic and may own anything.
    #[inline]
    pub fn is_user_defined(&self) -> bool {
        matches!(self.0, Method::Own(_))
    }

    #[inline]
    fn built_in(kind: Kind, reduce: Reduce, level: Level) -> Option<Reducer> {
        table::find(kind, reduce, level).map(Method::BuiltIn).map(Reducer)
    }

    /// Whether partial results cannot be combined, so that each element must come from a single
    /// fold over all ranks.
    #[inline]
    pub fn folds_once(&self) -> bool {
        match self.0 {
            Method::BuiltIn(compiled) => compiled.folds_once,
            Method::Own(_) => true,
        }
    }

    /// Folds `inputs` into `output`, element by element and from left to right, in one pass.
    ///
    /// Only a mean of floats heeds `weights`: input `i` is then the mean of `weights[i]` ranks,
    /// which is at least one. `None` gives the same bits as all ones.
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
        // SAFETY: the caller promises what a job needs.
        let job = unsafe { Job::new(inputs, weights, output, bytes) };
        match &self.0 {
            Method::BuiltIn(compiled) => {
                let kernel = if weights.is_some() { compiled.weighted } else { compiled.plain };
                // SAFETY: the kernel was chosen by a `Level`, so this processor can run it.
                unsafe { kernel(&job) }
            }
            Method::Own(kernel) => kernel(&job),
        }
    }
}

impl Reducer {
    /// The fold of `inputs`, as work that owns its data and so can be given to another thread.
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
