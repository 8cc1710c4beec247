//! The line of the user's program that a call comes from, for errors, traces and `unisono status`.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::{ffi, intern};
use rustc_hash::{FxHashMap, FxHashSet};

/// A program that compiles code as it runs has no end of code objects, so the cache starts afresh at
/// this size.
const MOST_CODES: usize = 4096;

/// No Python code runs while this is locked, so its holder keeps the GIL and cannot be forked away.
static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Cache {
    /// By the address of the code object.
    codes: FxHashMap<usize, Code>,
    /// The library wants labels that last for ever, so each is leaked once.
    labels: FxHashSet<&'static str>,
}

struct Code {
    /// Keeps another code object from getting the address.
    _object: Py<PyAny>,
    /// `None` for the code of PyTorch, of this package, and of the wrappers that they use.
    file: Option<String>,
    /// By the offset of the instruction, which is quicker to get than the line.
    labels: FxHashMap<i32, &'static str>,
}

fn cache() -> MutexGuard<'static, Cache> {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The file and the line of the innermost frame that is the user's, such as `train.py:12`.
pub fn label(py: Python) -> PyResult<&'static str> {
    // SAFETY: this thread holds the GIL, and the result is a borrowed reference or null.
    let mut next = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    while let Some(frame) = next {
        if let Some(label) = label_of(&frame)? {
            return Ok(label);
        }
        next = Some(frame.getattr(intern!(py, "f_back"))?).filter(|it| !it.is_none());
    }
    Ok("a thread of PyTorch's")
}

fn label_of(frame: &Bound<PyAny>) -> PyResult<Option<&'static str>> {
    let (py, pointer) = (frame.py(), frame.as_ptr().cast());
    // SAFETY: `frame` is a frame, whose code is never null and is returned as a new reference.
    let code = unsafe { Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(pointer).cast()) };
    let key = code.as_ptr().addr();
    let is_users = cache().codes.get(&key).map(|it| it.file.is_some());
    if !is_users.map_or_else(|| learn(&code), Ok)? {
        return Ok(None);
    }
    let offset = frame.getattr(intern!(py, "f_lasti"))?.extract()?;
    let Cache { codes, labels } = &mut *cache();
    let Some(Code { file: Some(file), labels: known, .. }) = codes.get_mut(&key) else {
        return Ok(None);
    };
    Ok(Some(known.entry(offset).or_insert_with(|| {
        // SAFETY: `frame` is a frame.
        let label = format!("{file}:{}", unsafe { ffi::PyFrame_GetLineNumber(pointer) });
        let label = labels.get(&*label).copied().unwrap_or_else(|| label.leak());
        labels.insert(label);
        label
    })))
}

/// Enters a code object in the cache. Returns whether it is the user's.
#[cold]
fn learn(code: &Bound<PyAny>) -> PyResult<bool> {
    let frames = code.py().import("unisono._frames")?;
    let file: Option<String> = frames.call_method1("users_file", (code,))?.extract()?;
    let is_users = file.is_some();
    let entry = Code { _object: code.clone().unbind(), file, labels: FxHashMap::default() };
    // What leaves the cache is dropped after the lock has been released.
    let _evicted = {
        let codes = &mut cache().codes;
        let all = (codes.len() >= MOST_CODES).then(|| std::mem::take(codes));
        (all, codes.insert(code.as_ptr().addr(), entry))
    };
    Ok(is_users)
}
