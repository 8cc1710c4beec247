//! Giving each side of a call the one run of bytes that the library needs.
//!
//! A contiguous tensor is used where it lies. A list of tensors, a strided tensor, an input that must
//! be scaled, and an input that overlaps its output go through a *staging tensor*.

use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::IntoPyDict;
use smallvec::SmallVec;
use unisono::raw::Collective;

use crate::plan::{Data, Kind, Place, Plan};
use crate::tensor::{Device, Tensor, Torch};

/// Up to this many bytes, a copy takes less time than asking PyTorch for it.
const SHORT_COPY: usize = 64 << 10;

/// Bytes, and the tensor that keeps them alive.
pub struct Buffer {
    pub bytes: Range<usize>,
    pub owner: Py<PyAny>,
}

/// A plan's one or two buffers, in the order in which a descriptor takes them.
#[derive(Default)]
pub struct Staged {
    pub buffers: SmallVec<[Buffer; 2]>,
    pub copy_back: Option<CopyBack>,
}

/// A staging tensor, and the user's tensors that get its elements once the call has succeeded.
pub struct CopyBack {
    staging: Py<PyAny>,
    outputs: Vec<Py<PyAny>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Pack,
    Unpack,
}

pub fn stage(plan: &Plan, place: Place) -> PyResult<Staged> {
    let factor = plan.reduction.as_ref().and_then(|it| it.factor.as_ref());
    let mut staged = Staged::default();
    match &plan.data {
        Data::None => {}
        Data::One { tensor, is_read, is_written } => {
            let list = std::slice::from_ref(tensor);
            let buffer = match in_place(list).filter(|_| factor.is_none()) {
                Some(buffer) => buffer,
                None => {
                    let staging =
                        if *is_read { pack(list, factor)? } else { allocate(tensor, list)? };
                    staged.copy_back = is_written.then(|| CopyBack::new(&staging, list));
                    whole(staging)
                }
            };
            staged.buffers.push(buffer);
        }
        Data::Two { inputs, outputs } => {
            let model = inputs.first().unwrap_or_else(|| &outputs[0]);
            let nothing = || Buffer { bytes: 0..0, owner: model.object.clone().unbind() };
            let output = match in_place(outputs) {
                Some(buffer) => buffer,
                None if outputs.is_empty() => nothing(),
                None => {
                    let staging = allocate(model, outputs)?;
                    staged.copy_back = Some(CopyBack::new(&staging, outputs));
                    whole(staging)
                }
            };
            let (is, apart) =
                (|it| plan.kind == Kind::Collective(it), |it: &Buffer| it.is_apart(&output));
            match in_place(inputs).filter(|_| factor.is_none()) {
                Some(input) if apart(&input) => staged.buffers.extend([input, output]),
                Some(input) if is(Collective::Allgather) && input.is_own_block(&output, place) => {
                    staged.buffers.push(output)
                }
                Some(input)
                    if is(Collective::ReduceScatter) && output.is_own_block(&input, place) =>
                {
                    staged.buffers.push(input)
                }
                None if inputs.is_empty() => staged.buffers.extend([nothing(), output]),
                _ => staged.buffers.extend([whole(pack(inputs, factor)?), output]),
            }
        }
    }
    Ok(staged)
}

impl Buffer {
    fn is_apart(&self, other: &Buffer) -> bool {
        self.bytes.start.max(other.bytes.start) >= self.bytes.end.min(other.bytes.end)
    }

    /// Whether this is the rank's even share of `all`.
    fn is_own_block(&self, all: &Buffer, Place { rank, size }: Place) -> bool {
        let len = self.bytes.len();
        all.bytes.len() == len * size && self.bytes.start == all.bytes.start + len * rank
    }
}

/// The tensors as they lie, if that is one after the other, as the chunks of one tensor do.
fn in_place(list: &[Tensor]) -> Option<Buffer> {
    let (first, rest) = list.split_first()?;
    let join = |all: Range<usize>, next: &Tensor| {
        next.bytes.as_ref().filter(|it| it.start == all.end).map(|it| all.start..it.end)
    };
    let bytes = rest.iter().try_fold(first.bytes.clone()?, join)?;
    let owner = match rest {
        [] => first.object.clone(),
        // Neighbours in memory need not be views of one tensor, so all of them are kept.
        _ => Vec::from_iter(list.iter().map(|it| &it.object))
            .into_pyobject(first.object.py())
            .ok()?,
    };
    Some(Buffer { bytes, owner: owner.unbind() })
}

fn whole(staging: Tensor) -> Buffer {
    let bytes = staging.bytes.expect("`allocate` has checked the staging tensor");
    Buffer { bytes, owner: staging.object.unbind() }
}

/// A staging tensor with room for `list`, of `model`'s type and on its device.
fn allocate<'py>(model: &Tensor<'py>, list: &[Tensor]) -> PyResult<Tensor<'py>> {
    let (py, len) = (model.object.py(), list.iter().map(|it| it.len).sum::<usize>());
    let device = model.object.getattr(intern!(py, "device"))?;
    let named =
        [(intern!(py, "dtype"), model.dtype.object.bind(py)), (intern!(py, "device"), &device)];
    let torch = Torch::get(py)?.module.bind(py);
    let staging =
        torch.call_method(intern!(py, "empty"), (len,), Some(&named.into_py_dict(py)?))?;
    let problem = "under this tensor mode, new tensors have no memory to send or to receive in";
    let staging = Some(Tensor::read(staging)?).filter(|it| it.bytes.is_some());
    staging.ok_or_else(|| crate::failure::invalid(problem))
}

fn pack<'py>(list: &[Tensor<'py>], factor: Option<&Bound<PyAny>>) -> PyResult<Tensor<'py>> {
    let staging = allocate(&list[0], list)?;
    copy(&staging, list, Direction::Pack)?;
    if let Some(factor) = factor {
        helpers(factor.py())?.call_method1("scale", (&staging.object, factor))?;
    }
    Ok(staging)
}

fn copy(staging: &Tensor, list: &[Tensor], direction: Direction) -> PyResult<()> {
    let (py, mut offset) = (staging.object.py(), 0);
    for tensor in list.iter().filter(|it| it.len > 0) {
        let (width, is_on_host) = (staging.dtype.width, tensor.device == Device::Cpu);
        let fits = tensor.dtype.width == width && offset + tensor.len <= staging.len;
        match (&staging.bytes, &tensor.bytes) {
            (Some(all), Some(own)) if is_on_host && fits && own.len() <= SHORT_COPY => {
                let (part, own, len) = (all.start + offset * width, own.start, own.len());
                let (from, to) =
                    if direction == Direction::Pack { (own, part) } else { (part, own) };
                // SAFETY: both tensors are alive, are on the host, and have these bytes. The staging
                // tensor is a new allocation, so the two do not overlap.
                unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
            }
            _ => {
                let helper = if direction == Direction::Pack { "pack" } else { "unpack" };
                helpers(py)?.call_method1(helper, (&staging.object, offset, &tensor.object))?;
            }
        }
        offset += tensor.len;
    }
    Ok(())
}

fn helpers(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("unisono._staging").map(Bound::unbind))?.bind(py))
}

impl CopyBack {
    fn new(staging: &Tensor, outputs: &[Tensor]) -> CopyBack {
        let keep = |it: &Tensor| it.object.clone().unbind();
        CopyBack { staging: keep(staging), outputs: outputs.iter().map(keep).collect() }
    }

    /// The tensors are read again, because the user may have given one other memory since the call.
    pub fn run(&self, py: Python) -> PyResult<()> {
        let read = |it: &Py<PyAny>| Tensor::read(it.bind(py).clone());
        let outputs = self.outputs.iter().map(read).collect::<PyResult<Vec<_>>>()?;
        copy(&read(&self.staging)?, &outputs, Direction::Unpack)
    }

    /// An event behind the copy that has just been made, if that is on a GPU.
    pub fn record_event(&self, py: Python) -> PyResult<Option<Py<PyAny>>> {
        let Device::Cuda(index) = Tensor::read(self.staging.bind(py).clone())?.device else {
            return Ok(None);
        };
        Ok(Some(py.import("unisono._cuda")?.call_method1("record_event", (index,))?.unbind()))
    }
}
