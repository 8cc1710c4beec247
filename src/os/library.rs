//! Opening shared libraries at run time.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::Library;

use crate::error::{Error, Reason, Result};

/// A shared library that is loaded on first use, so that neither building the crate nor a job that
/// does not use the library needs it installed.
pub(crate) struct OptionalLibrary {
    /// The library's name in error messages.
    pub name: &'static str,
    /// The file name that the dynamic loader searches for.
    pub file: &'static str,
    /// The variable by which users name another file.
    pub setting: &'static str,
    /// Advice on how to install the library.
    pub remedy: &'static str,
}

impl OptionalLibrary {
    /// Opens `chosen` if the user named a file. Otherwise asks the loader, then tries the active
    /// conda environment and `elsewhere`.
    pub fn open(&self, chosen: Option<&Path>, elsewhere: &[PathBuf]) -> Result<Library> {
        let conda = std::env::var_os("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib"));
        // A relative prefix would load code from whichever folder the program was started in.
        let conda = conda.filter(|folder| folder.is_absolute());
        let folders = conda.iter().chain(elsewhere).map(|folder| folder.join(self.file));
        let candidates = match chosen {
            Some(file) => vec![file.to_owned()],
            None => std::iter::once(self.file.into()).chain(folders).collect(),
        };
        let mut errors = Vec::new();
        for candidate in candidates {
            // SAFETY: this runs the initialisers of a library that the user installed for this use.
            match unsafe { Library::new(&candidate) } {
                Ok(library) => return Ok(library),
                Err(error) => errors.push(error),
            }
        }
        let messages = Vec::from_iter(errors.iter().map(reason)).join("; ");
        Err(self.unavailable(Reason::new(messages, errors.swap_remove(0))))
    }

    /// The error for a library that is missing or unusable, with advice on what to do.
    pub fn unavailable(&self, problem: impl Into<Reason>) -> Error {
        let OptionalLibrary { name, file, setting, remedy } = self;
        let advise =
            |text: &str| format!("{text}. {remedy}, or set {setting} to the path of {file}");
        Error::unavailable(name, problem.into().reword(advise))
    }
}

impl From<libloading::Error> for Reason {
    fn from(error: libloading::Error) -> Reason {
        Reason::new(reason(&error), error)
    }
}

/// The dynamic loader's own message, which libloading keeps as the error's source.
fn reason(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}

/// The file of the loaded library that holds `address`.
pub(crate) fn file_of(address: *const c_void) -> Option<PathBuf> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: on success `dladdr` fills in the structure, whose path is a C string.
    let file = unsafe {
        (libc::dladdr(address, found.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(found.assume_init().dli_fname))?
    };
    Some(file.to_str().ok()?.into())
}

/// Declares a struct of a C library's function pointers, which keeps the library loaded. The
/// functions in the `later` block exist only in newer versions of the library, and are `Option`s.
macro_rules! function_table {
    (
        $table:ident { $(fn $function:ident($($argument:ty),*) -> $result:ty;)* }
        $(later { $(fn $later:ident($($takes:ty),*) -> $gives:ty;)* })?
    ) => {
        #[allow(non_snake_case, reason = "these are the library's names")]
        pub(crate) struct $table {
            $(pub $function: unsafe extern "C" fn($($argument),*) -> $result,)*
            $($(pub $later: Option<unsafe extern "C" fn($($takes),*) -> $gives>,)*)?
            _library: libloading::Library,
        }

        impl $table {
            pub(crate) fn new(library: libloading::Library) -> Result<$table, libloading::Error> {
                Ok($table {
                    // SAFETY: the declarations agree with the library's header.
                    $($function: *unsafe { library.get(stringify!($function)) }?,)*
                    // SAFETY: as above.
                    $($($later: unsafe { library.get(stringify!($later)) }.ok().map(|it| *it),)*)?
                    _library: library,
                })
            }
        }
    };
}

pub(crate) use function_table;

/// Runs `load`, and then restores the program's signal handlers.
///
/// UCX installs handlers as it loads: for SIGHUP to switch on logging, and for the other signals to
/// print backtraces. With those the program would survive a hang-up, and Rust could not report a
/// stack overflow.
pub(crate) fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    let signals = [libc::SIGHUP, libc::SIGILL, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV];
    let actions = signals.map(|signal| {
        let mut action = MaybeUninit::zeroed();
        // SAFETY: this only reads the action of a valid signal.
        unsafe { libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) };
        (signal, action)
    });
    let loaded = load();
    for (signal, action) in actions {
        // SAFETY: this is the action that the program had installed.
        unsafe { libc::sigaction(signal, action.as_ptr(), ptr::null_mut()) };
    }
    loaded
}
