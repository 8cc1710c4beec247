//! What the binding reads of a tensor.

use std::fmt::{self, Display};
use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;
use unisono::raw::ElementType;
use unisono::{Complex, Element, F8E4M3, F8E5M2, bf16, f16};

use crate::failure::invalid;

/// The objects of PyTorch that each call needs.
pub struct Torch {
    pub module: Py<PyModule>,
    /// `Tensor` and `Parameter`. Any other subclass may keep its elements elsewhere, or not have them yet.
    plain_types: [Py<PyAny>; 2],
    dtypes: Vec<Dtype>,
}

pub struct Dtype {
    pub object: Py<PyAny>,
    pub element: ElementType,
    pub width: usize,
    pub arithmetic: Arithmetic,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arithmetic {
    Numeric,
    Boolean,
    /// The library has no such type, and moves it as an unsigned integer.
    Unknown,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let module = py.import("torch")?;
            let (tensor, dtype) = (module.getattr("Tensor")?, module.getattr("dtype")?);
            let parameter = module.getattr("nn")?.getattr("Parameter")?;
            let mut dtypes = Vec::new();
            for object in module.dict().values() {
                if object.get_type().is(&dtype) {
                    dtypes.extend(Dtype::describe(object)?);
                }
            }
            dtypes.sort_by_key(|it| it.arithmetic == Arithmetic::Unknown);
            let plain_types = [tensor.unbind(), parameter.unbind()];
            Ok(Torch { module: module.unbind(), plain_types, dtypes })
        })
    }

    fn is_plain(&self, object: &Bound<PyAny>) -> bool {
        self.plain_types.iter().any(|it| it.as_ptr() == object.get_type_ptr().cast())
    }

    pub fn is_tensor(&self, object: &Bound<PyAny>) -> PyResult<bool> {
        let tensor = self.plain_types[0].bind(object.py());
        Ok(self.is_plain(object) || object.get_type().is_subclass(tensor)?)
    }
}

impl Dtype {
    fn describe(object: Bound<PyAny>) -> PyResult<Option<Dtype>> {
        use Arithmetic::*;
        fn of<T: Element>(arithmetic: Arithmetic) -> (ElementType, Arithmetic) {
            (ElementType::of::<T>(), arithmetic)
        }
        let (name, width) = (object.to_string(), object.getattr("itemsize")?.extract()?);
        let (element, arithmetic) = match (name.trim_start_matches("torch."), width) {
            ("bool", _) => of::<u8>(Boolean),
            ("int8", _) => of::<i8>(Numeric),
            ("int16", _) => of::<i16>(Numeric),
            ("int32", _) => of::<i32>(Numeric),
            ("int64", _) => of::<i64>(Numeric),
            ("uint8", _) => of::<u8>(Numeric),
            ("uint16", _) => of::<u16>(Numeric),
            ("uint32", _) => of::<u32>(Numeric),
            ("uint64", _) => of::<u64>(Numeric),
            ("float8_e4m3fn", _) => of::<F8E4M3>(Numeric),
            ("float8_e5m2", _) => of::<F8E5M2>(Numeric),
            ("float16", _) => of::<f16>(Numeric),
            ("bfloat16", _) => of::<bf16>(Numeric),
            ("float32", _) => of::<f32>(Numeric),
            ("float64", _) => of::<f64>(Numeric),
            ("complex64", _) => of::<Complex<f32>>(Numeric),
            ("complex128", _) => of::<Complex<f64>>(Numeric),
            // The bytes of a quantized tensor mean nothing without its scale.
            (name, _) if name.starts_with('q') => return Ok(None),
            (_, 1) => of::<u8>(Unknown),
            (_, 2) => of::<u16>(Unknown),
            (_, 4) => of::<u32>(Unknown),
            _ => return Ok(None),
        };
        Ok(Some(Dtype { object: object.unbind(), element, width, arithmetic }))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => f.write_str("cpu"),
            Device::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

#[derive(Clone)]
pub struct Tensor<'py> {
    pub object: Bound<'py, PyAny>,
    pub dtype: &'static Dtype,
    pub device: Device,
    /// In elements.
    pub len: usize,
    /// The addresses of its bytes, if the elements lie there in row-major order. Ranks may differ in
    /// their strides, so no other order can be sent as it lies.
    pub bytes: Option<Range<usize>>,
}

pub type Tensors<'py> = SmallVec<[Tensor<'py>; 1]>;

impl<'py> Tensor<'py> {
    pub fn read(object: Bound<'py, PyAny>) -> PyResult<Tensor<'py>> {
        let py = object.py();
        let torch = Torch::get(py)?;
        let is_plain = torch.is_plain(&object);
        if !torch.is_tensor(&object)? {
            return Err(invalid(format!("it needs a tensor, not a {}", object.get_type().name()?)));
        }
        // The result of a functional collective makes only one stream wait for it, at its first use.
        // That must be the user's stream, and not the side stream on which it would be copied.
        if !is_plain && object.hasattr("trigger_wait")? {
            object.call_method0("trigger_wait")?;
        }
        let dtype = object.getattr(intern!(py, "dtype"))?;
        let known = torch.dtypes.iter().find(|it| it.object.is(&dtype));
        let dtype = known.ok_or_else(|| invalid(format!("it takes no tensor of {dtype}")))?;
        let device = if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            Device::Cpu
        } else if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            Device::Cuda(object.call_method0(intern!(py, "get_device"))?.extract()?)
        } else {
            let device = object.getattr("device")?;
            return Err(invalid(format!("a tensor is on {device}. Move it to the CPU or to CUDA")));
        };
        let len: usize = object.call_method0(intern!(py, "numel"))?.extract()?;
        let is = |method| object.call_method0(method)?.is_truthy();
        // A negated or conjugated view has other values than its memory holds.
        let is_in_order = is_plain
            && is(intern!(py, "is_contiguous")).unwrap_or(false)
            && !is(intern!(py, "is_neg"))?
            && !is(intern!(py, "is_conj"))?;
        let mut bytes = None;
        if is_in_order {
            let address: usize = object.call_method0(intern!(py, "data_ptr"))?.extract()?;
            if address == 0 && len > 0 {
                return Err(invalid("a tensor has elements, but its storage has been freed"));
            }
            bytes = Some(address..address + len * dtype.width);
        } else {
            let layout = object.getattr(intern!(py, "layout"))?;
            if !layout.is(torch.module.getattr(py, intern!(py, "strided"))?) {
                return Err(invalid(format!(
                    "it takes no tensor of layout {layout}. Make it dense"
                )));
            }
        }
        Ok(Tensor { object, dtype, device, len, bytes })
    }

    /// The tensors of an argument that is a tensor, a list of them, or a list of such lists.
    pub fn read_all(argument: &Bound<'py, PyAny>) -> PyResult<Tensors<'py>> {
        let mut tensors = Tensors::new();
        let mut add =
            |item: Bound<'py, PyAny>| Tensor::read_all(&item).map(|it| tensors.extend(it));
        if let Ok(list) = argument.cast::<PyList>() {
            list.iter().try_for_each(&mut add)?;
        } else if let Ok(tuple) = argument.cast::<PyTuple>() {
            tuple.iter().try_for_each(&mut add)?;
        } else {
            tensors.push(Tensor::read(argument.clone())?);
        }
        Ok(tensors)
    }

    /// The tensor of an argument that is one, or a list of just one.
    pub fn read_one(argument: &Bound<'py, PyAny>) -> PyResult<Tensor<'py>> {
        let one = Tensor::read_all(argument)?.into_inner();
        one.map(|[it]| it).map_err(|all| invalid(format!("it takes one tensor, not {}", all.len())))
    }

    /// The length of the first dimension. A scalar counts as one row.
    pub fn rows(&self) -> PyResult<usize> {
        let shape = self.object.getattr(intern!(self.object.py(), "shape"))?;
        shape.cast::<PyTuple>()?.iter().next().map_or(Ok(1), |rows| rows.extract())
    }
}
