//! Loading NVRTC, and compiling the sources in kernels/ with it. cudarc's own loader is not used,
//! because it does not find the NVRTC that pip installs, and panics if it finds none.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::Library;
use parking_lot::Mutex;

use super::driver;
use super::wheels::wheel_folders;
use crate::error::{Error, LibraryError, Result};
use crate::os::library::{OptionalLibrary, file_of, function_table};

/// Each file's name and text, as build.rs lists them.
const SOURCES: &[(&CStr, &CStr)] = include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

const NVRTC_13: OptionalLibrary = OptionalLibrary {
    name: "NVRTC",
    file: "libnvrtc.so.13",
    setting: "UNISONO_NVRTC_LIBRARY",
    remedy: "Install it (nvidia-cuda-nvrtc with pip, cuda-nvrtc on conda-forge)",
};

const NVRTC_12: OptionalLibrary = OptionalLibrary {
    file: "libnvrtc.so.12",
    remedy: "Install it (nvidia-cuda-nvrtc-cu12 with pip, cuda-nvrtc on conda-forge)",
    ..NVRTC_13
};

/// `NVRTC_ERROR_INVALID_OPTION`, which NVRTC returns for an architecture that it does not support.
const INVALID_OPTION: c_int = 5;

type Program = *mut c_void;
type Text = *const c_char;

function_table!(Nvrtc {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    fn nvrtcGetErrorString(c_int) -> Text;
    fn nvrtcCreateProgram(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int;
    fn nvrtcCompileProgram(Program, c_int, *const Text) -> c_int;
    fn nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
    fn nvrtcGetProgramLog(Program, *mut u8) -> c_int;
    fn nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
    fn nvrtcGetCUBIN(Program, *mut u8) -> c_int;
    fn nvrtcDestroyProgram(*mut Program) -> c_int;
});

/// Loads the library, once for the process. NVRTC 13 is skipped under a CUDA 12 driver, because a
/// driver runs no code from a newer major version.
pub(super) fn load(chosen: Option<&Path>) -> Result<&'static Nvrtc> {
    static LOADED: Mutex<Option<&'static Nvrtc>> = Mutex::new(None);
    let mut loaded = LOADED.lock();
    if let Some(nvrtc) = *loaded {
        return Ok(nvrtc);
    }
    let toolkit = vec![PathBuf::from("/usr/local/cuda/lib64")];
    let folders = [wheel_folders("cu13"), wheel_folders("cuda_nvrtc"), toolkit].concat();
    let open = |wanted: &OptionalLibrary| {
        Nvrtc::new(wanted.open(chosen, &folders)?).map_err(|it| wanted.unavailable(it))
    };
    let nvrtc = match driver::version() {
        Ok([..13, _]) => open(&NVRTC_12),
        _ => open(&NVRTC_13).or_else(|error| open(&NVRTC_12).or(Err(error))),
    };
    let nvrtc = loaded.insert(Box::leak(Box::new(nvrtc?)));
    std::mem::forget(nvrtc.open_builtins());
    Ok(nvrtc)
}

/// The version of the library that would be used.
pub(crate) fn describe(chosen: Option<&Path>) -> Result<String> {
    let [major, minor] = load(chosen)?.version();
    Ok(format!("{major}.{minor}"))
}

impl Nvrtc {
    fn version(&self) -> [c_int; 2] {
        let [mut major, mut minor] = [0; 2];
        // SAFETY: the call writes two integers.
        unsafe { (self.nvrtcVersion)(&mut major, &mut minor) };
        [major, minor]
    }

    /// Preloads libnvrtc-builtins. NVRTC opens that library by name, which fails in pip's folder
    /// unless it is already loaded. If it is missing, the first compilation reports that.
    fn open_builtins(&self) -> Option<Library> {
        let [major, minor] = self.version();
        let file = file_of(self.nvrtcVersion as *const c_void)?;
        let file = file.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: the library is a part of NVRTC.
        unsafe { Library::new(file) }.ok()
    }

    /// All that the result of [`compile`](Self::compile) depends on.
    pub fn cache_key(&self, file: &str, options: &[&str]) -> String {
        format!("{:?}", (self.version(), file, options, SOURCES))
    }

    /// Machine code for one of the files in kernels/.
    pub fn compile(&self, file: &str, options: &[&str]) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).expect("it has no NUL");
        let main = text(&format!("#include \"{file}\""));
        let (names, sources): (Vec<_>, Vec<_>) =
            SOURCES.iter().map(|(name, source)| (name.as_ptr(), source.as_ptr())).unzip();
        let options: Vec<_> = options.iter().copied().map(text).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = ptr::null_mut();
        // SAFETY: the arrays are as long as stated and hold live C strings, and the program is
        // destroyed once, after its last use.
        unsafe {
            self.check((self.nvrtcCreateProgram)(
                &mut program,
                main.as_ptr(),
                ptr::null(),
                SOURCES.len() as c_int,
                sources.as_ptr(),
                names.as_ptr(),
            ))?;
            let code = self.build(program, file, &options);
            (self.nvrtcDestroyProgram)(&mut program);
            code
        }
    }

    /// # Safety
    /// `program` must be alive, and `options` be C strings.
    unsafe fn build(&self, program: Program, file: &str, options: &[Text]) -> Result<Vec<u8>> {
        // SAFETY: the caller vouches for the arguments, and each getter is paired with its own
        // size.
        let (status, log) = unsafe {
            match (self.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()) {
                0 => return self.fetch(program, self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN),
                status => (
                    status,
                    self.fetch(program, self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog)?,
                ),
            }
        };
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches(['\0', '\n']);
        if status != INVALID_OPTION {
            return Err(Error::system(format_args!("compiling {file}"), log));
        }
        let ([major, minor], OptionalLibrary { name, setting, .. }) = (self.version(), NVRTC_13);
        let problem = format!(
            "version {major}.{minor} cannot compile for this GPU ({log}). \
             Set {setting} to the path of one that supports it"
        );
        Err(Error::unavailable(name, problem))
    }

    /// # Safety
    /// `program` must be alive, and `get` write as many bytes as `measure` says.
    unsafe fn fetch(
        &self,
        program: Program,
        measure: unsafe extern "C" fn(Program, *mut usize) -> c_int,
        get: unsafe extern "C" fn(Program, *mut u8) -> c_int,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the call writes one integer.
        self.check(unsafe { measure(program, &mut len) })?;
        let mut bytes = vec![0; len];
        // SAFETY: the caller vouches for the length.
        self.check(unsafe { get(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the function returns a static C string for any status.
        let message = unsafe { CStr::from_ptr((self.nvrtcGetErrorString)(status)) };
        let message = message.to_string_lossy().into();
        let failure = LibraryError { library: "NVRTC", code: status, message };
        Err(Error::system("a call to NVRTC", failure))
    }
}
