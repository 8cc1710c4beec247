//! Reading environment variables, and adding some while other threads may be reading.

use std::env;
use std::ffi::{CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use parking_lot::Mutex;

use crate::notation::bare;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// The [`bare`] value of an environment variable. A blank one counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?;
    Some(bare(&value.to_string_lossy()).to_owned()).filter(|value| !value.is_empty())
}

/// Sets a variable unless it has a value, and returns whether it did.
///
/// `setenv` may free the list of variables while another thread's `getenv` reads it. This function
/// leaves the old list in place and leaks a new one, so it should be called only a few times.
pub(crate) fn set_default(name: &str, value: &str) -> bool {
    static WRITING: Mutex<()> = Mutex::new(());
    let _alone = WRITING.lock();
    if variable(name).is_some() {
        return false;
    }
    let entries =
        env::vars_os().filter(|entry| entry.0 != name).chain([(name.into(), value.into())]);
    let list = entries.map(|(name, value)| entry(&name, &value)).chain([ptr::null_mut()]);
    let list = Vec::from_iter(list).leak().as_mut_ptr();
    // SAFETY: POSIX lets a program replace `environ`, and a reader finds either the old list or the
    // new one, complete. At worst, a concurrent `setenv` in another thread has its change lost.
    let published = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    published.store(list, Ordering::Release); // pairs with a reader's loads through the pointer
    true
}

fn entry(name: &OsStr, value: &OsStr) -> *mut c_char {
    let text = [name.as_bytes(), b"=", value.as_bytes()].concat();
    CString::new(text).expect("a variable has no NUL").into_raw()
}

#[cfg(test)]
mod tests {
    use std::env::{var, var_os};

    use super::set_default;

    #[test]
    fn a_blank_value_counts_as_unset() {
        assert!(set_default("A_BLANK_IN_A_TEST", " "));
        assert!(set_default("A_BLANK_IN_A_TEST", "lo"));
        assert_eq!(var("A_BLANK_IN_A_TEST").unwrap(), "lo");
    }

    #[test]
    fn a_default_joins_the_environment_and_replaces_nothing() {
        let path = var_os("PATH");
        assert!(set_default("A_DEFAULT_IN_A_TEST", "=first"));
        assert!(!set_default("A_DEFAULT_IN_A_TEST", "second"));
        assert_eq!(var("A_DEFAULT_IN_A_TEST").unwrap(), "=first");
        assert_eq!(var_os("PATH"), path);
    }
}
