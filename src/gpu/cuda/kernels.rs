//! The kernels in kernels/: compiling them for the GPU at hand, loading them and launching them.
//!
//! Each source file is a template that macros specialise, for example by element type. A
//! specialisation is a [`Variant`], and NVRTC compiles it on first use. To add a kernel, add its
//! file to kernels/, a `Variant` that names it, and a method of [`Kernels`] that launches it.

use std::collections::hash_map::Entry;
use std::ffi::{CStr, c_void};
use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaContext, CudaStream, result};
use rustc_hash::FxHashMap;

use super::driver::{failure, make_current};
use super::tiles::{Tiles, widened};
use super::{cache, nvrtc};
use crate::element::Kind;
use crate::error::Result;
use crate::permute::{DeviceTiling, Permute};
use crate::reduce::Reduce;

/// The threads in a block of the fold and of the codec.
const THREADS: usize = 256;
/// The bytes that one thread folds, which is one pack in kernels/reduce.cu.
const FOLD_BYTES_PER_THREAD: usize = 16;
const CODEC_MAX_BLOCKS: usize = 1 << 16;
/// The most elements that one launch permutes, so that the grid fits and indices have 32 bits.
const PERMUTE_MAX_ELEMENTS: usize = 1 << 30;

/// A fold of `inputs` vectors in one pass.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Fold {
    pub kind: Kind,
    pub reduce: Reduce,
    pub inputs: usize,
}

/// The kernels of kernels/collective.cu for a team of `ranks`. Without an operator they only move.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CollectiveVariant {
    pub ranks: usize,
    pub operator: Option<(Kind, Reduce)>,
}

impl CollectiveVariant {
    /// Where a workspace's slots begin, behind its headers and packets.
    pub fn slots_at(ranks: usize) -> usize {
        (ranks + 1) * (272 << 10)
    }
}

/// The functions of one [`CollectiveVariant`]. They are valid as long as their [`Kernels`].
#[derive(Clone, Copy)]
pub(crate) struct CollectiveKernels {
    pub packets: sys::CUfunction,
    pub staged: sys::CUfunction,
    pub direct: sys::CUfunction,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for CollectiveKernels {}

/// One direction of the fixed-rate codec.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Coding {
    pub decodes: bool,
    pub is_double: bool,
}

/// One launch of the kernels that pack and unpack arrays.
#[derive(Clone, Copy)]
pub(crate) enum ArrayKernel {
    /// The offsets of the copy are device addresses.
    Permute(Permute, DeviceTiling),
    Code {
        coding: Coding,
        bits: usize,
        count: usize,
        values: CUdeviceptr,
        code: CUdeviceptr,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Variant {
    Collective(CollectiveVariant),
    Fold(Fold),
    Permute(Tiles),
    Code(Coding),
}

impl Variant {
    /// The file, its functions, and the macros as words of the form `NAME=value`.
    fn source(self) -> (&'static str, &'static [&'static CStr], String) {
        match self {
            Variant::Collective(CollectiveVariant { ranks, operator }) => {
                let slots_at = CollectiveVariant::slots_at(ranks);
                let fold = operator
                    .map(|(kind, by)| format!("INPUTS={ranks} ELEMENT={kind:?} OPERATOR={by:?}"));
                let macros =
                    format!("RANKS={ranks} SLOTS_AT={slots_at} {}", fold.unwrap_or_default());
                ("collective.cu", &[c"packets", c"staged", c"direct"], macros)
            }
            Variant::Fold(Fold { kind, reduce, inputs }) => {
                let macros = format!("INPUTS={inputs} ELEMENT={kind:?} OPERATOR={reduce:?}");
                ("reduce.cu", &[c"fold"], macros)
            }
            Variant::Permute(tiles) => ("permute.cu", &[c"permute"], tiles.macros()),
            Variant::Code(Coding { decodes, is_double }) => {
                let macros = format!("SCALAR={}", if is_double { "double" } else { "float" });
                ("codec.cu", if decodes { &[c"decode"] } else { &[c"encode"] }, macros)
            }
        }
    }

    /// The file, and NVRTC's options for a GPU of this compute capability.
    fn options(self, (major, minor): (i32, i32)) -> (&'static str, Vec<String>) {
        let (file, _, macros) = self.source();
        let fixed = [
            &format!("--gpu-architecture=sm_{major}{minor}"),
            "--std=c++17",
            "--device-as-default-execution-space",
            "--device-int128",
            // The host rounds after each multiplication, and the results must have the same bits.
            "--fmad=false",
        ];
        let macros = macros.split_whitespace().map(|it| format!("-D{it}"));
        (file, macros.chain(fixed.map(String::from)).collect())
    }
}

/// The kernels that have been loaded into a context, which must be current when this is used.
///
/// Loading a kernel can wait for all work on the GPU, including NCCL's kernels, which in turn wait
/// for other ranks. So a caller loads what a collective needs before it enqueues any part of it.
pub(crate) struct Kernels {
    context: Arc<CudaContext>,
    nvrtc_library: Option<PathBuf>,
    loaded: FxHashMap<Variant, (sys::CUmodule, Vec<sys::CUfunction>)>,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for Kernels {}

impl Kernels {
    pub fn new(context: &Arc<CudaContext>, nvrtc_library: Option<PathBuf>) -> Kernels {
        Kernels { context: context.clone(), nvrtc_library, loaded: FxHashMap::default() }
    }

    pub fn load_collective(&mut self, variant: CollectiveVariant) -> Result<CollectiveKernels> {
        let functions = self.load(Variant::Collective(variant))?;
        Ok(CollectiveKernels { packets: functions[0], staged: functions[1], direct: functions[2] })
    }

    pub fn has_fold(&self, fold: Fold) -> bool {
        self.loaded.contains_key(&Variant::Fold(fold))
    }

    pub fn load_fold(&mut self, fold: Fold) -> Result<()> {
        self.load(Variant::Fold(fold)).map(drop)
    }

    pub fn load_array_kernel(&mut self, kernel: ArrayKernel) -> Result<()> {
        match kernel {
            ArrayKernel::Permute(copy, tiling) => launches(copy, tiling)
                .try_for_each(|(_, tiles)| self.load(Variant::Permute(tiles)).map(drop)),
            ArrayKernel::Code { coding, .. } => self.load(Variant::Code(coding)).map(drop),
        }
    }

    /// Folds vectors of `bytes` into `output`, which may be one of the inputs.
    ///
    /// # Safety
    /// There are `fold.inputs` inputs. All vectors hold whole, aligned elements, and stay allocated
    /// until `stream` has run the kernel.
    pub unsafe fn fold(
        &mut self,
        stream: &CudaStream,
        fold: Fold,
        inputs: &[CUdeviceptr],
        (output, bytes): (CUdeviceptr, usize),
    ) -> Result<()> {
        let grid = (bytes.div_ceil(THREADS * FOLD_BYTES_PER_THREAD), THREADS);
        let parameters = &mut [erased(&output), erased(&bytes), erased(inputs)];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { self.launch(stream, Variant::Fold(fold), grid, parameters) }
    }

    /// # Safety
    /// All addresses in `kernel` are of device memory that stays allocated until `stream` has run
    /// the kernel. A code and its values are aligned.
    pub unsafe fn run(&mut self, stream: &CudaStream, kernel: ArrayKernel) -> Result<()> {
        match kernel {
            ArrayKernel::Permute(copy, tiling) => {
                launches(copy, tiling).try_for_each(|(copy, tiles)| {
                    let (shape, blocks) = tiles.cover(&copy);
                    let grid = (blocks, tiles.threads);
                    let parameters = &mut [erased(&copy.from), erased(&copy.into), erased(&shape)];
                    // SAFETY: these are the kernel's parameters, and the caller vouches for them.
                    unsafe { self.launch(stream, Variant::Permute(tiles), grid, parameters) }
                })
            }
            ArrayKernel::Code { coding, bits, count, values, code } => {
                let grid = (count.div_ceil(THREADS).min(CODEC_MAX_BLOCKS), THREADS);
                let bits = bits as u32;
                let parameters =
                    &mut [erased(&values), erased(&code), erased(&count), erased(&bits)];
                // SAFETY: these are the kernel's parameters, and the caller vouches for them.
                unsafe { self.launch(stream, Variant::Code(coding), grid, parameters) }
            }
        }
    }

    /// # Safety
    /// `parameters` point to the kernel's parameters, and the memory that those name is valid.
    unsafe fn launch(
        &mut self,
        stream: &CudaStream,
        variant: Variant,
        (blocks, threads): (usize, usize),
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        let function = self.load(variant)?[0];
        // CUDA refuses an empty grid.
        if blocks == 0 {
            return Ok(());
        }
        let (grid, block) = ((blocks as u32, 1, 1), (threads as u32, 1, 1));
        // SAFETY: the caller vouches for the parameters.
        unsafe { result::launch_kernel(function, grid, block, 0, stream.cu_stream(), parameters) }
            .map_err(failure("launching a kernel"))
    }

    /// Blocks for as long as the compiler takes, unless the disk cache has the code.
    fn load(&mut self, variant: Variant) -> Result<&[sys::CUfunction]> {
        let entry = match self.loaded.entry(variant) {
            Entry::Occupied(loaded) => return Ok(&loaded.into_mut().1),
            Entry::Vacant(entry) => entry,
        };
        let failed = failure("loading a kernel");
        let (file, options) = variant.options(self.context.compute_capability().map_err(failed)?);
        let options = Vec::from_iter(options.iter().map(String::as_str));
        let nvrtc = nvrtc::load(self.nvrtc_library.as_deref())?;
        let key = nvrtc.cache_key(file, &options);
        let code = cache::get_or_make(&key, || nvrtc.compile(file, &options))?;
        // SAFETY: the code is NVRTC's whole output, and the module is loaded when it is searched.
        unsafe {
            let module = result::module::load_data(code.as_ptr().cast()).map_err(failed)?;
            let find = |&name: &&CStr| result::module::get_function(module, name.into());
            let functions: Result<_, _> = variant.source().1.iter().map(find).collect();
            Ok(&entry.insert((module, functions.map_err(failed)?)).1)
        }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // An error means that the context has stopped all of its work.
        let _ = make_current(&self.context);
        for &(module, _) in self.loaded.values() {
            // SAFETY: this value loaded the module, and unloads it once.
            let _ = unsafe { result::module::unload(module) };
        }
    }
}

/// Cuts a copy into the boxes that one launch can take, each with its kernel variant.
fn launches(copy: Permute, tiling: DeviceTiling) -> impl Iterator<Item = (Permute, Tiles)> {
    let copy = widened(copy);
    let slices = copy.slices(PERMUTE_MAX_ELEMENTS * copy.width);
    slices.map(move |slice| (slice, Tiles::of(&slice, tiling)))
}

fn erased<T: ?Sized>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast::<c_void>().cast_mut()
}
