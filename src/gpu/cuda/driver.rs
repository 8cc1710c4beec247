//! Finding the driver and its GPUs. cudarc panics if there is no driver, so this module checks for
//! one first.

use std::sync::{Arc, LazyLock};

use cudarc::driver::{CudaContext, DriverError, result, sys};
use libloading::Library;

use crate::error::{Error, Reason, Result};

/// The oldest CUDA version that has every function used here. cudarc panics at a missing one.
const OLDEST: [i32; 2] = [11, 7];

/// The primary context of GPU number `ordinal`: `CudaContext::new`, with an error where that
/// panics.
///
/// # Errors
/// [`Error::Unavailable`] if there is no driver or no such GPU, and [`Error::System`] if the GPU
/// takes no further process.
pub fn open(ordinal: usize) -> Result<Arc<CudaContext>> {
    let count = count()?;
    if ordinal >= count {
        let problem = format!(
            "this process sees {count} GPUs, numbered from 0. \
             Choose one of those, or look at CUDA_VISIBLE_DEVICES"
        );
        return Err(Error::unavailable(format!("GPU {ordinal}"), problem));
    }
    CudaContext::new(ordinal).map_err(failure("opening a GPU"))
}

/// Makes `context` the calling thread's current context.
///
/// cudarc's `bind_to_thread` refuses to do so if a destructor has recorded an error in the context,
/// and it consumes that error, which the user's program should see.
pub(crate) fn make_current(context: &CudaContext) -> Result<(), DriverError> {
    if result::ctx::get_current()? == Some(context.cu_ctx()) {
        return Ok(());
    }
    // SAFETY: the context is alive.
    unsafe { result::ctx::set_current(context.cu_ctx()) }
}

/// The newest CUDA that the driver supports, as major and minor version.
pub(super) fn version() -> Result<[i32; 2]> {
    // SAFETY: this runs the initialisers of the driver, which cudarc is about to load anyway.
    static DRIVER: LazyLock<Result<Library, Reason>> =
        LazyLock::new(|| Ok(unsafe { Library::new("libcuda.so.1") }?));
    DRIVER.as_ref().map_err(|reason| {
        let advise =
            |it: &str| format!("{it}. Install NVIDIA's driver, or give the container a GPU");
        Error::unavailable("the CUDA driver", reason.clone().reword(advise))
    })?;
    let mut version = 0;
    // SAFETY: the call writes one integer.
    let status = unsafe { sys::cuDriverGetVersion(&mut version) };
    status.result().map_err(failure("asking for the CUDA driver's version"))?;
    Ok([version / 1000, version % 1000 / 10])
}

/// How many GPUs this process sees, which is at least one.
///
/// # Errors
/// [`Error::Unavailable`] if the driver is missing or too old, or there is no GPU.
pub fn count() -> Result<usize> {
    if version()? < OLDEST {
        let problem = format!("it is for {}. Install version 515 or later", describe_driver()?);
        return Err(Error::unavailable("the CUDA driver", problem));
    }
    let count = CudaContext::device_count().map_err(|error| {
        let problem = format!("{}. Look at nvidia-smi and CUDA_VISIBLE_DEVICES", explain(error));
        Error::unavailable("a GPU", Reason::new(problem, error))
    })?;
    Ok(count as usize)
}

pub(crate) fn describe_driver() -> Result<String> {
    version().map(|[major, minor]| format!("CUDA {major}.{minor}"))
}

/// The names of the visible GPUs. This creates no context.
pub(crate) fn describe_gpus() -> Result<String> {
    let name = |ordinal| result::device::get_name(result::device::get(ordinal as i32)?);
    let names: Result<Vec<_>, _> = (0..count()?).map(name).collect();
    Ok(names.map_err(failure("listing the GPUs"))?.join(", "))
}

/// Returns a function that turns a driver error into an [`Error`] that names `operation`.
pub(crate) fn failure(operation: &'static str) -> impl Fn(DriverError) -> Error + Copy {
    move |error| Error::system(operation, Reason::new(explain(error), error))
}

/// [`failure`] for the driver calls that enqueue or query a call's work.
pub(crate) fn gpu_error(error: DriverError) -> Error {
    failure("an operation on the GPU")(error)
}

fn explain(error: DriverError) -> String {
    let message = error.error_string().unwrap_or(c"an unknown error").to_string_lossy();
    format!("{message} ({:?})", error.0)
}
