//! Opening shared libraries at run time.

use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::Library;

use crate::error::{Error, Result};

/// A library that the crate can use if it is there.
pub(crate) struct OptionalLibrary {
    /// Its name in messages.
    pub name: &'static str,
    /// The file that the loader knows it by.
    pub file: &'static str,
    /// The variable by which users name another file.
    pub setting: &'static str,
    /// How to install it.
    pub remedy: &'static str,
}

impl OptionalLibrary {
    /// Opens `chosen` if the user named a file. Otherwise asks the loader, then tries the active
    /// conda environment and `elsewhere`.
    pub fn open(&self, chosen: Option<&Path>, elsewhere: &[PathBuf]) -> Result<Library> {
        let conda = std::env::var_os("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib"));
        // A relative one would have code loaded from wherever the program was started.
        let conda = conda.filter(|folder| folder.is_absolute());
        let folders = conda.iter().chain(elsewhere).map(|folder| folder.join(self.file));
        let candidates = match chosen {
            Some(file) => vec![file.to_owned()],
            None => std::iter::once(self.file.into()).chain(folders).collect(),
        };
        let mut refusals = Vec::new();
        for candidate in candidates {
            // SAFETY: this runs the initialisers of a library that the user installed for this use.
            match unsafe { Library::new(&candidate) } {
                Ok(library) => return Ok(library),
                Err(error) => refusals.push(reason(&error)),
            }
        }
        Err(self.unavailable(&refusals.join("; ")))
    }

    /// The error for a library that is missing or will not do.
    pub fn unavailable(&self, problem: &str) -> Error {
        let OptionalLibrary { name, file, setting, remedy } = self;
        let problem = format!("{problem}. {remedy}, or set {setting} to the path of {file}");
        Error::unavailable(name, problem)
    }
}

/// The loader's own words, which libloading keeps as the error's source.
pub(crate) fn reason(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}

/// Declares a table of a C library's functions, which keeps the library loaded. Those that only
/// `later` versions have are options.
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

/// UCX takes over these signals as it loads: SIGHUP to switch on logging, the others to print
/// backtraces. The program would survive a hang-up, and Rust could not report a stack overflow.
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
