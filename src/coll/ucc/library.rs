//! Loading libucc.

use std::ffi::{CStr, c_uint};
use std::path::Path;
use std::ptr;

use parking_lot::Mutex;

use super::sys::{self, Handle, Status, Ucc};
use crate::error::{LibraryError, Reason, Result};
use crate::os::library::{OptionalLibrary, keeping_signal_handlers};
use crate::os::variable;

const UCC: OptionalLibrary = OptionalLibrary {
    name: "UCC",
    file: "libucc.so.1",
    setting: "UNISONO_UCC_LIBRARY",
    remedy: "Install UCC 1.5 or later (ucc on conda-forge, or HPC-X) with the UCX it was built for",
};

/// The oldest version that can be told which network interfaces to use.
const OLDEST: [u32; 2] = [1, 5];

pub(crate) struct Library {
    pub(super) ucc: Ucc,
    /// Whichever thread drives an engine calls UCC, and a process may have several engines. So this
    /// instance of the library is for any number of threads.
    pub(super) handle: Handle,
    /// An instance without locks, if the user has asked for multicast, which UCC starts in no other.
    /// That is safe because one thread at a time uses a context, and the parts that all instances share
    /// keep the locks that the first gave them.
    pub(super) for_multicast: Option<Handle>,
}

// SAFETY: the handles are only used to make contexts, which does not change their instances.
unsafe impl Sync for Library {}

/// The process's one copy of the library, which is never unloaded. It brings the UCX that it was
/// built for, unless another has been loaded.
pub(crate) fn load(chosen: Option<&Path>) -> Result<&'static Library> {
    static LOADED: Mutex<Option<&'static Library>> = Mutex::new(None);
    let mut loaded = LOADED.lock();
    if let Some(library) = *loaded {
        return Ok(library);
    }
    let ucc = open(chosen)?;
    let initialise = |thread_mode| {
        keeping_signal_handlers(|| ucc.initialise(thread_mode)).map_err(|cause| {
            UCC.unavailable(cause.reword(|it| format!("it does not start ({it})")))
        })
    };
    let handle = initialise(sys::THREAD_MULTIPLE)?;
    // Making an instance resets tables that all share, so it cannot wait until one is in use.
    let for_multicast =
        variable("UCC_TL_MLX5_MCAST_ENABLE").map(|_| initialise(sys::THREAD_SINGLE));
    let for_multicast = for_multicast.transpose()?;
    Ok(loaded.insert(Box::leak(Box::new(Library { ucc, handle, for_multicast }))))
}

/// The version of the library that would be used.
pub(crate) fn describe(chosen: Option<&Path>) -> Result<String> {
    let ucc = std::mem::ManuallyDrop::new(open(chosen)?);
    let [major, minor, patch] = ucc.version();
    Ok(format!("{major}.{minor}.{patch}"))
}

fn open(chosen: Option<&Path>) -> Result<Ucc> {
    let library = keeping_signal_handlers(|| UCC.open(chosen, &[]))?;
    let ucc = Ucc::new(library).map_err(|error| UCC.unavailable(error))?;
    match ucc.version() {
        [major, minor, _] if major == OLDEST[0] && minor >= OLDEST[1] => Ok(ucc),
        [major, minor, _] => Err(UCC.unavailable(format!("found version {major}.{minor}"))),
    }
}

impl Ucc {
    fn version(&self) -> [u32; 3] {
        let [mut major, mut minor, mut patch] = [0; 3];
        // SAFETY: it writes three integers.
        unsafe { (self.ucc_get_version)(&mut major, &mut minor, &mut patch) };
        [major, minor, patch]
    }

    fn initialise(&self, thread_mode: c_uint) -> Result<Handle, Reason> {
        let mask = sys::LIB_PARAM_FIELD_THREAD_MODE;
        let parameters = sys::LibParams { mask, thread_mode, rest: Default::default() };
        let ([major, minor], mut options, mut handle) = (OLDEST, ptr::null_mut(), ptr::null_mut());
        // SAFETY: each call gets what the one before made.
        unsafe {
            self.check((self.ucc_lib_config_read)(ptr::null(), ptr::null(), &mut options))?;
            let status = (self.ucc_init_version)(major, minor, &parameters, options, &mut handle);
            (self.ucc_lib_config_release)(options);
            self.check(status).map(|()| handle)
        }
    }

    pub(super) fn check(&self, status: Status) -> Result<(), Reason> {
        // SAFETY: for any status it returns a static C string.
        let text = || unsafe { CStr::from_ptr((self.ucc_status_string)(status)) };
        if status >= sys::OK {
            return Ok(());
        }
        let message = text().to_string_lossy().into_owned();
        Err(LibraryError { library: "UCC", code: status, message }.into())
    }
}

/// Loads UCC if a rule names it. A process has only one UCX, so UCC's own must be loaded before the
/// transport's, unless the user has chosen one.
pub(crate) fn load_if_selected(config: &crate::config::Config) -> Result<()> {
    if config.algorithms.name_ucc() {
        if let Some(chosen) = &config.ucx_library {
            crate::transport::ucx::describe(Some(chosen))?;
        }
        load(config.ucc_library.as_deref())?;
    }
    Ok(())
}
