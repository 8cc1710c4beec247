//! Loading libucp.

use std::ffi::CStr;
use std::path::Path;

use parking_lot::Mutex;

use super::sys::{self, Ucp};
use crate::error::{Error, LibraryError, Result};
use crate::os::library::{OptionalLibrary, keeping_signal_handlers};
use crate::os::process::check_free_descriptors;

pub(super) const UCX: OptionalLibrary = OptionalLibrary {
    name: "UCX",
    file: "libucp.so.0",
    setting: "UNISONO_UCX_LIBRARY",
    remedy: "Install UCX 1.13 or later (libucx0 on Debian and Ubuntu, ucx on conda-forge)",
};

/// The process's one copy of the library, which is never unloaded.
pub(super) fn load(chosen: Option<&Path>) -> Result<&'static Ucp> {
    static LOADED: Mutex<Option<&'static Ucp>> = Mutex::new(None);
    let mut loaded = LOADED.lock();
    if let Some(ucp) = *loaded {
        return Ok(ucp);
    }
    // The loader's error for a lack of descriptors would read as if UCX were not installed.
    check_free_descriptors(1).map_err(|error| Error::system("loading UCX", error))?;
    let library = keeping_signal_handlers(|| UCX.open(chosen, &[]))?;
    // SAFETY: the bindings describe these symbols in every version that passes the check below.
    let ucp = unsafe { Ucp::from_library(library) }.map_err(|it| UCX.unavailable(it))?;
    let ucp = Box::leak(Box::new(ucp));
    match ucp.version() {
        [sys::UCP_API_MAJOR, minor, _] if minor >= sys::UCP_API_MINOR => Ok(loaded.insert(ucp)),
        [major, minor, _] => Err(UCX.unavailable(format!("found version {major}.{minor}"))),
    }
}

/// The version of the library that would be used.
pub(crate) fn describe(chosen: Option<&Path>) -> Result<String> {
    let [major, minor, patch] = load(chosen)?.version();
    Ok(format!("{major}.{minor}.{patch}"))
}

impl Ucp {
    pub(super) fn version(&self) -> [u32; 3] {
        let [mut major, mut minor, mut patch] = [0; 3];
        // SAFETY: it writes three integers.
        unsafe { self.ucp_get_version(&mut major, &mut minor, &mut patch) };
        [major, minor, patch]
    }

    pub(super) fn explain(&self, status: sys::ucs_status_t) -> String {
        // SAFETY: for any status it returns a static C string.
        unsafe { CStr::from_ptr(self.ucs_status_string(status)) }.to_string_lossy().into_owned()
    }

    pub(super) fn check(&self, status: sys::ucs_status_t) -> Result<(), LibraryError> {
        if status == sys::UCS_OK {
            return Ok(());
        }
        Err(LibraryError { library: "UCX", code: status.into(), message: self.explain(status) })
    }
}
