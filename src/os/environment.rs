//! Adding to the environment while other threads may be reading it.

use std::env;
use std::ffi::{CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use parking_lot::Mutex;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Sets a variable unless it has a value, and returns whether it did.
///
/// `setenv` may free the list under a `getenv` in another thread. This leaves the old list as it
/// is and leaks a new one, so call it only a few times.
pub(crate) fn set_default(name: &str, value: &str) -> bool {
    static WRITING: Mutex<()> = Mutex::new(());
    let _alone = WRITING.lock();
    if super::variable(name).is_some() {
        return false;
    }
    let entries =
        env::vars_os().filter(|entry| entry.0 != name).chain([(name.into(), value.into())]);
    let list = entries.map(|(name, value)| entry(&name, &value)).chain([ptr::null_mut()]);
    let list = Vec::from_iter(list).leak().as_mut_ptr();
    // SAFETY: a program may replace the list, and a reader finds either one whole. A writer in
    // another thread could at worst have its change lost.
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
    fn a_blank_value_gives_way() {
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
