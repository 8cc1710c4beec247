//! Opening shared libraries at run time.

use std::path::{Path, PathBuf};

use libloading::Library;

use crate::error::{Error, Result};

/// A library that the crate can use if it is there.
pub(crate) struct Wanted {
    /// Its name in messages.
    pub name: &'static str,
    /// The file that the loader knows it by.
    pub file: &'static str,
    /// The variable by which users name another file.
    pub setting: &'static str,
    /// How to install it.
    pub remedy: &'static str,
}

impl Wanted {
    /// Opens `chosen` if the user named a file. Otherwise asks the loader, then tries the active
    /// conda environment and `elsewhere`.
    pub fn open(&self, chosen: Option<&Path>, elsewhere: &[PathBuf]) -> Result<Library> {
        let conda = std::env::var_os("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib"));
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
        let Wanted { name, file, setting, remedy } = self;
        let problem = format!("{problem}. {remedy}, or set {setting} to the path of {file}");
        Error::Unavailable { what: (*name).into(), problem }
    }
}

/// The loader's own words, which libloading keeps as the error's source.
pub(crate) fn reason(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}
