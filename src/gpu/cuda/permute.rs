//! Launching kernels/permute.cu and kernels/codec.cu.

use std::collections::hash_map::Entry;
use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream};
use rustc_hash::FxHashMap;

use super::failure;
use super::kernel::Kernel;
use super::tiles::{Tiles, widened};
use crate::error::Result;
use crate::permute::{DeviceTiling, Permute};

/// The most elements in a launch. So a grid is never too long, and the kernel counts in 32 bits.
const AT_ONCE: usize = 1 << 30;
const CODEC_THREADS: usize = 256;
const CODEC_BLOCKS: usize = 1 << 16;

/// Work for a kernel, on addresses.
#[derive(Clone, Copy)]
pub(crate) enum Launch {
    /// Its offsets are addresses.
    Permute(Permute, DeviceTiling),
    Code {
        way: Coding,
        bits: usize,
        count: usize,
        values: CUdeviceptr,
        code: CUdeviceptr,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Coding {
    pub decodes: bool,
    pub is_double: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Variant {
    Permute(Tiles),
    Code(Coding),
}

/// The kernels that have been loaded. Use and drop it in its context.
pub(crate) struct Permuter {
    context: Arc<CudaContext>,
    nvrtc_library: Option<PathBuf>,
    kernels: FxHashMap<Variant, Kernel>,
}

impl Permuter {
    pub fn new(context: &Arc<CudaContext>, nvrtc_library: Option<PathBuf>) -> Permuter {
        Permuter { context: context.clone(), nvrtc_library, kernels: FxHashMap::default() }
    }

    /// Loads what `launch` needs. That can wait for the whole GPU.
    pub fn prepare(&mut self, launch: Launch) -> Result<()> {
        match launch {
            Launch::Permute(copy, tiling) => launches(copy, tiling)
                .try_for_each(|(_, tiles)| self.load(Variant::Permute(tiles)).map(drop)),
            Launch::Code { way, .. } => self.load(Variant::Code(way)).map(drop),
        }
    }

    /// # Safety
    /// All that the launch names is device memory, which is kept until `stream` has run it.
    /// A code and its values are aligned.
    pub unsafe fn launch(&mut self, stream: &CudaStream, launch: Launch) -> Result<()> {
        let failed = failure("launching a kernel");
        match launch {
            Launch::Permute(copy, tiling) => {
                launches(copy, tiling).try_for_each(|(copy, tiles)| {
                    let (extent, blocks) = tiles.cover(&copy);
                    let parameters = [erased(&copy.from), erased(&copy.into), erased(&extent)];
                    let kernel = self.load(Variant::Permute(tiles))?;
                    // SAFETY: these are its parameters, and the caller vouches for the memory.
                    unsafe { kernel.launch(stream, (blocks, tiles.threads), parameters) }
                        .map_err(failed)
                })
            }
            Launch::Code { way, bits, count, values, code } => {
                let (bits, blocks) = (bits as u32, count.div_ceil(CODEC_THREADS).min(CODEC_BLOCKS));
                let parameters = [erased(&values), erased(&code), erased(&count), erased(&bits)];
                let kernel = self.load(Variant::Code(way))?;
                // SAFETY: as above.
                unsafe { kernel.launch(stream, (blocks, CODEC_THREADS), parameters) }
                    .map_err(failed)
            }
        }
    }

    fn load(&mut self, variant: Variant) -> Result<&Kernel> {
        let place = match self.kernels.entry(variant) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let (function, macros) = match variant {
            Variant::Permute(tiles) => (("permute.cu", c"permute"), tiles.macros()),
            Variant::Code(Coding { decodes, is_double }) => (
                ("codec.cu", if decodes { c"decode" } else { c"encode" }),
                format!("SCALAR={}", if is_double { "double" } else { "float" }),
            ),
        };
        let library = self.nvrtc_library.as_deref();
        Ok(place.insert(Kernel::load(&self.context, function, &macros, library)?))
    }
}

fn launches(copy: Permute, tiling: DeviceTiling) -> impl Iterator<Item = (Permute, Tiles)> {
    let copy = widened(copy);
    copy.slices(AT_ONCE * copy.width).map(move |slice| (slice, Tiles::of(&slice, tiling)))
}

fn erased<T>(value: &T) -> *const std::ffi::c_void {
    ptr::from_ref(value).cast()
}
