//! Sorting the arguments of a collective, and reading its options.

use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDelta, PyDict, PyInt, PyList, PyTuple};
use smallvec::SmallVec;
use unisono::Reduce;

use crate::failure::invalid;
use crate::tensor::{Arithmetic, Dtype, Torch};

/// An object such as `AllreduceOptions`, or else a root, an operator and a timeout.
#[derive(Default)]
pub struct Options<'py> {
    object: Option<Bound<'py, PyAny>>,
    root: Option<Bound<'py, PyAny>>,
    operator: Option<Bound<'py, PyAny>>,
    timeout: Option<Bound<'py, PyAny>>,
}

/// An operator, and the factor by which `PREMUL_SUM` multiplies this rank's input.
pub struct Reduction<'py> {
    pub operator: Reduce,
    pub factor: Option<Bound<'py, PyAny>>,
}

/// The arguments of a collective, from a tuple and a dictionary.
///
/// `ProcessGroup`'s methods are overloaded, and the types of the arguments tell the forms apart.
#[derive(Default)]
pub struct Arguments<'py> {
    /// Tensors, and lists of tensors or of split sizes. An output comes before its input.
    pub data: SmallVec<[Bound<'py, PyAny>; 4]>,
    pub options: Options<'py>,
}

impl<'py> FromPyObject<'_, 'py> for Arguments<'py> {
    type Error = PyErr;

    fn extract(both: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (listed, named): (Bound<PyTuple>, Bound<PyDict>) = both.extract()?;
        let mut named = Vec::from_iter(named.iter().map(|(name, it)| (name.to_string(), it)));
        named.sort_by_key(|(name, _)| (name.contains("split"), name.starts_with("input")));
        let (py, mut arguments) = (both.py(), Arguments::default());
        let Arguments { data, options } = &mut arguments;
        for value in
            listed.iter().chain(named.into_iter().map(|it| it.1)).filter(|it| !it.is_none())
        {
            if value.is_instance_of::<PyList>() || Torch::get(py)?.is_tensor(&value)? {
                data.push(value);
            } else if value.is_instance_of::<PyInt>() {
                options.root = Some(value);
            } else if value.get_type().hasattr(intern!(py, "asyncOp"))? {
                options.object = Some(value);
            } else if value.is_instance_of::<PyDelta>() {
                options.timeout = Some(value);
            } else if matches!(value.get_type().name()?.to_str()?, "ReduceOp" | "RedOpType") {
                options.operator = Some(value);
            } else {
                data.push(value);
            }
        }
        Ok(arguments)
    }
}

impl<'py> Options<'py> {
    /// Whether the caller wants a `Work`, and not the result.
    pub fn is_async(&self) -> PyResult<bool> {
        let Some(object) = &self.object else { return Ok(true) };
        object.getattr(intern!(object.py(), "asyncOp"))?.is_truthy()
    }

    pub fn root(&self) -> PyResult<usize> {
        let root: i64 = match (&self.root, &self.object) {
            (Some(root), _) => root.extract()?,
            (None, Some(object)) => object.getattr(intern!(object.py(), "rootRank"))?.extract()?,
            (None, None) => 0,
        };
        root.try_into().map_err(|_| invalid(format!("root {root} is not a rank")))
    }

    /// PyTorch writes "no timeout" as a negative time, which a `Duration` cannot hold.
    pub fn timeout(&self) -> Option<Duration> {
        let of_object = |it: &Bound<'py, PyAny>| it.getattr(intern!(it.py(), "timeout")).ok();
        let timeout = self.timeout.clone().or_else(|| of_object(self.object.as_ref()?))?;
        let is_negative = timeout.getattr(intern!(timeout.py(), "days")).ok()?.lt(0).ok()?;
        (!is_negative).then(|| timeout.extract().ok())?.filter(|it: &Duration| !it.is_zero())
    }

    pub fn reduction(&self, dtype: &Dtype) -> PyResult<Reduction<'py>> {
        use Reduce::*;
        const PREMUL_SUM: usize = 8;
        /// In the order of `RedOpType`.
        const OPERATORS: [Reduce; 9] = [Sum, Avg, Prod, Min, Max, BitAnd, BitOr, BitXor, Sum];
        let given = match (&self.operator, &self.object) {
            (Some(operator), _) => Some(operator.clone()),
            (None, Some(object)) => Some(object.getattr(intern!(object.py(), "reduceOp"))?),
            (None, None) => None,
        };
        // The hash of a `ReduceOp` is the number of its `RedOpType`, as is that type's own.
        let number = given.as_ref().map_or(Ok(0), |it| it.hash())? as usize;
        let operator = OPERATORS.get(number).ok_or_else(|| invalid("the operator is unknown"))?;
        let factor = given.filter(|_| number == PREMUL_SUM).map(|it| factor_of(&it)).transpose()?;
        let operator = match (dtype.arithmetic, operator) {
            (Arithmetic::Numeric, &operator) => operator,
            (Arithmetic::Boolean, Sum | Max | BitOr) if factor.is_none() => Or,
            (Arithmetic::Boolean, Prod | Min | BitAnd) => And,
            (Arithmetic::Boolean, BitXor) => Xor,
            _ => {
                let dtype = &dtype.object;
                return Err(invalid(format!(
                    "this operator does not apply to {dtype}. Convert it"
                )));
            }
        };
        Ok(Reduction { operator, factor })
    }
}

fn factor_of<'py>(operator: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let factor = operator.call_method0("__getstate__").and_then(|state| state.get_item(1));
    factor.ok().filter(|it| !it.is_none()).ok_or_else(|| invalid("PREMUL_SUM needs a factor"))
}
