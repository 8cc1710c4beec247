//! Mocks that let one GPU play the part of several.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;

use common::is_rank;
use common::process::mappings;
use tempfile::TempDir;
use unisono::cuda::cudarc::driver::{CudaContext, sys};

/// The real driver with some functions replaced. The test's own process builds it for its ranks.
pub struct Driver(Option<TempDir>);

impl Driver {
    /// `functions` are in C.
    pub fn with(functions: &str) -> Driver {
        if is_rank() {
            return Driver(None);
        }
        let folder = tempfile::tempdir().unwrap();
        unisono::cuda::count().unwrap();
        let mapping = mappings().into_iter().find(|line| line.contains("/libcuda.so")).unwrap();
        let real = &mapping[mapping.find('/').unwrap()..];
        let mut compiler = Command::new("cc")
            .args(["-shared", "-fPIC", "-Wl,--no-as-needed", real, "-x", "c", "-", "-o"])
            .arg(folder.path().join("libcuda.so"))
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        compiler.stdin.take().unwrap().write_all(functions.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
        Driver(Some(folder))
    }

    /// The setting that makes a job load this driver.
    pub fn setting(&self) -> String {
        let rest = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
        let setting = |it: &TempDir| format!("LD_LIBRARY_PATH={}:{rest}", it.path().display());
        self.0.as_ref().map(setting).unwrap_or_default()
    }
}

/// A context that is not the primary one. cudarc can create one only for some versions of CUDA.
pub fn second_context(primary: &CudaContext) -> Arc<CudaContext> {
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> i32;
    let (device, mut context) = (primary.cu_device(), std::ptr::null_mut());
    // SAFETY: the declaration agrees with cuda.h, and nothing else owns the new context.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        assert_eq!(driver.get::<Create>("cuCtxCreate_v2").unwrap()(&mut context, 0, device), 0);
        CudaContext::from_raw_context(0, device, context).unwrap()
    }
}
