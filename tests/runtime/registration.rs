//! UCX caches what it has registered with a NIC by address, and learns from its hooks in libc when
//! the pages behind an address go. It must learn that of a `SharedBuf` too.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Mutex;

use common::jobs;
use unisono::Comm;

const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;

static UNMAPPED: Mutex<[Range<usize>; 256]> = Mutex::new([const { 0..0 }; 256]);

/// It runs inside libc's calls, so it allocates nothing.
extern "C" fn on_unmapped(_: c_int, event: &[usize; 2], _: *mut c_void) {
    let ([address, len], mut unmapped) = (*event, UNMAPPED.lock().unwrap());
    unmapped.rotate_right(1);
    unmapped[0] = address..address + len;
}

fn was_unmapped(address: usize) -> bool {
    let unmapped = std::mem::replace(&mut *UNMAPPED.lock().unwrap(), [const { 0..0 }; 256]);
    unmapped.iter().any(|range| range.contains(&address))
}

#[test]
fn ucx_hears_when_the_pages_of_a_shared_buffer_go() {
    type Handler = extern "C" fn(c_int, &[usize; 2], *mut c_void);
    type SetHandler = unsafe extern "C" fn(c_int, c_int, Handler, *mut c_void) -> i8;
    jobs([1]).variants(["UNISONO_TRANSPORT=ucx"]).run_each(|| {
        let comm = Comm::local(1).unwrap().remove(0);
        // SAFETY: UCX has loaded the library already, and ucm/api/ucm.h declares the function so.
        unsafe {
            let ucm = libloading::Library::new("libucm.so.0").unwrap();
            let set_handler = ucm.get::<SetHandler>("ucm_set_event_handler").unwrap();
            assert_eq!(set_handler(UCM_EVENT_VM_UNMAPPED, 0, on_unmapped, std::ptr::null_mut()), 0);
        }
        let buffer = comm.alloc::<u8>(1 << 20).unwrap();
        let address = buffer.as_ptr() as usize;
        assert!(!was_unmapped(address));
        drop(buffer);
        assert!(was_unmapped(address), "the buffer was freed unseen");
        drop(comm);
        common::process::eventually("the segment is unmapped", || was_unmapped(address));
    });
}
