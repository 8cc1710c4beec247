//! Loading libnccl, and the part of nccl.h that the crate uses.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr;
use std::sync::Once;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUdeviceptr as Address, CUstream as Stream};
use parking_lot::Mutex;

use super::environment::prepare;
use crate::config::GpuChoice;
use crate::element::Kind;
use crate::error::{Error, Result};
use crate::gpu::cuda::wheel_folders;
use crate::os::library::{OptionalLibrary, function_table};
use crate::os::warn_user;
use crate::reduce::Reduce;

const NCCL: OptionalLibrary = OptionalLibrary {
    name: "NCCL",
    file: "libnccl.so.2",
    setting: "UNISONO_NCCL_LIBRARY",
    remedy: "Install NCCL 2.18 or later (nvidia-nccl-cu13 or -cu12 with pip, nccl on conda-forge)",
};

/// The first version with `ncclCommSplit`.
const OLDEST: c_int = 21800;

pub(super) type Handle = *mut c_void;
pub(super) type Status = c_int;
pub(super) const SUCCESS: Status = 0;
pub(super) const INVALID_USAGE: Status = 5;
pub(super) const IN_PROGRESS: Status = 7;

function_table!(Nccl {
    fn ncclGetVersion(*mut c_int) -> Status;
    fn ncclGetErrorString(Status) -> *const c_char;
    fn ncclGetLastError(Handle) -> *const c_char;
    fn ncclGetUniqueId(*mut UniqueId) -> Status;
    fn ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status;
    fn ncclCommGetAsyncError(Handle, *mut Status) -> Status;
    fn ncclCommCount(Handle, *mut c_int) -> Status;
    fn ncclCommAbort(Handle) -> Status;
    fn ncclGroupStart() -> Status;
    fn ncclGroupEnd() -> Status;
    fn ncclSend(Address, usize, DataType, c_int, Handle, Stream) -> Status;
    fn ncclRecv(Address, usize, DataType, c_int, Handle, Stream) -> Status;
    fn ncclBroadcast(Address, Address, usize, DataType, c_int, Handle, Stream) -> Status;
    fn ncclAllGather(Address, Address, usize, DataType, Handle, Stream) -> Status;
    fn ncclAllReduce(Address, Address, usize, DataType, c_int, Handle, Stream) -> Status;
    fn ncclReduce(Address, Address, usize, DataType, c_int, c_int, Handle, Stream) -> Status;
    fn ncclReduceScatter(Address, Address, usize, DataType, c_int, Handle, Stream) -> Status;
} later {
    fn ncclCommSplit(Handle, c_int, c_int, *mut Handle, *mut Config) -> Status;
    fn ncclMemAlloc(*mut Address, usize) -> Status;
    fn ncclMemFree(Address) -> Status;
    fn ncclCommRegister(Handle, Address, usize, *mut Handle) -> Status;
    fn ncclCommDeregister(Handle, Handle) -> Status;
});

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct UniqueId([u8; 128]);

/// `ncclConfig_t` as the oldest supported version has it. Later versions read only `size` bytes.
#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size_and_block_limits: [c_int; 3],
    network: *const c_char,
    shares_with_children: c_int,
}

impl Config {
    pub(super) const PARENT: Config = Config {
        size: size_of::<Config>(),
        magic: 0xcafe_beef,
        version: OLDEST as c_uint,
        blocking: 0,
        cluster_size_and_block_limits: [c_int::MIN; 3],
        network: ptr::null(),
        shares_with_children: 1,
    };
    pub(super) const CHILD: Config = Config { blocking: 1, ..Config::PARENT };
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) enum DataType {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
}

/// An element type and an operator that NCCL can reduce by itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arithmetic {
    pub data: DataType,
    pub operator: c_int,
    pub width: usize,
}

impl Arithmetic {
    pub fn of(kind: Kind, reduce: Reduce, width: usize) -> Option<Arithmetic> {
        let data = match kind {
            Kind::I8 => DataType::I8,
            Kind::U8 => DataType::U8,
            Kind::I32 => DataType::I32,
            Kind::U32 => DataType::U32,
            Kind::I64 | Kind::Isize => DataType::I64,
            Kind::U64 | Kind::Usize => DataType::U64,
            Kind::F16 => DataType::F16,
            Kind::F32 => DataType::F32,
            Kind::F64 => DataType::F64,
            Kind::Bf16 => DataType::Bf16,
            _ => return None,
        };
        let operators = [Reduce::Sum, Reduce::Prod, Reduce::Max, Reduce::Min, Reduce::Avg];
        let operator = operators.iter().position(|&it| it == reduce)? as c_int;
        Some(Arithmetic { data, operator, width })
    }
}

/// Loads the library, once for the process. It is never unloaded.
pub(crate) fn load(chosen: Option<&Path>) -> Result<&'static Nccl> {
    static LOADED: Mutex<Option<&'static Nccl>> = Mutex::new(None);
    let mut loaded = LOADED.lock();
    if let Some(nccl) = *loaded {
        return Ok(nccl);
    }
    let library = NCCL.open(chosen, &wheel_folders("nccl"))?;
    let nccl = Nccl::new(library).map_err(|it| NCCL.unavailable(it))?;
    match nccl.version() {
        OLDEST.. => Ok(loaded.insert(Box::leak(Box::new(nccl)))),
        version => Err(NCCL.unavailable(format!("found version {}", dotted(version)))),
    }
}

/// Loads and prepares the library for a job in `context`. Returns `None` if the settings choose the
/// native path, or if NCCL is unusable and the settings do not demand it.
pub(crate) fn load_as_chosen(
    config: &crate::Config,
    context: &CudaContext,
    spans_machines: bool,
) -> Result<Option<&'static Nccl>> {
    let nccl = match (config.gpu, config.nccl_library.as_deref()) {
        (GpuChoice::Native, _) => None,
        (GpuChoice::Auto, None) => load(None).ok(),
        (_, chosen) => Some(load(chosen)?),
    };
    let Some(nccl) = nccl else { return Ok(None) };
    match require_primary(context).and_then(|()| prepare(nccl.version(), config, spans_machines)) {
        Ok(()) => Ok(Some(nccl)),
        Err(error) if config.gpu == GpuChoice::Nccl => Err(error),
        Err(error) => {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                warn_user(format_args!("GPUs take the native path, which may be slower: {error}"))
            });
            Ok(None)
        }
    }
}

/// NCCL's threads work in a GPU's primary context, whichever its caller is in.
fn require_primary(context: &CudaContext) -> Result<()> {
    let problem = "it works only in a GPU's primary context. \
                   Use unisono::cuda::open, or set UNISONO_GPU to auto";
    let error = || Error::unavailable(NCCL.name, problem);
    context.is_primary().then_some(()).ok_or_else(error)
}

/// The version of the library that would be used.
pub(crate) fn describe(chosen: Option<&Path>) -> Result<String> {
    Ok(dotted(load(chosen)?.version()))
}

fn dotted(version: c_int) -> String {
    format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
}

impl Nccl {
    fn version(&self) -> c_int {
        let mut version = 0;
        // SAFETY: the call writes one integer.
        unsafe { (self.ncclGetVersion)(&mut version) };
        version
    }

    pub(super) fn explain(&self, status: Status) -> String {
        // SAFETY: both return static C strings, and the second ignores its argument.
        let texts = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        texts.join(". ").trim_end_matches(['.', ' ', '\n']).into()
    }
}
