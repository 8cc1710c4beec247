//! A rank's UCX context and worker, as a source of events for its engine.

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use super::request::{Direction, Requests, Transfer};
use super::sys::{self, Ucp};
use super::{library, settings};
use crate::config::Config;
use crate::engine::{Alarm, Source};
use crate::error::{Error, Result};
use crate::os::variable;

pub(crate) struct Worker {
    pub(super) ucp: &'static Ucp,
    pub(super) context: sys::ucp_context_h,
    pub(super) handle: sys::ucp_worker_h,
    events: i32,
    alarm: Arc<Alarm>,
    /// Mixed into the tags that this rank sends, to tell them from other senders'.
    pub(super) identity: u64,
    pub(super) requests: RefCell<Requests>,
    /// The devices that it uses, as the user has named them.
    pub(super) network: String,
    /// Set whenever UCX has moved anything.
    pub has_moved: Cell<bool>,
}

impl Worker {
    pub fn new(config: &Config, identity: u64, alarm: Arc<Alarm>) -> Result<Rc<Worker>> {
        let ucp = library::load(config.ucx_library.as_deref())?;
        let (context, handle, requests) = (ptr::null_mut(), ptr::null_mut(), RefCell::default());
        let (network, has_moved) = (settings::devices(config, users), Cell::default());
        let mut worker = Worker {
            ucp,
            context,
            handle,
            events: -1,
            alarm,
            identity,
            requests,
            network,
            has_moved,
        };
        worker.start(config).map_err(|cause| {
            let advice = "Check UNISONO_NETWORK and the UCX_* variables against `ucx_info -d`";
            Error::system("starting UCX", format_args!("{cause}. {advice}"))
        })?;
        Ok(Rc::new(worker))
    }

    fn start(&mut self, config: &Config) -> Result<(), String> {
        let ucp = self.ucp;
        let context = sys::ucp_params_t {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES.into(),
            features: (sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_WAKEUP).into(),
            ..Default::default()
        };
        let worker = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
        // SAFETY: each call gets what the one before made, and `drop` frees what exists.
        unsafe {
            let mut options = ptr::null_mut();
            ucp.check(ucp.ucp_config_read(ptr::null(), ptr::null(), &mut options))?;
            let started = adjust(ucp, options, config).and_then(|()| {
                ucp.check(ucp.ucp_init_version(major, minor, &context, options, &mut self.context))
            });
            ucp.ucp_config_release(options);
            started?;
            ucp.check(ucp.ucp_worker_create(self.context, &worker, &mut self.handle))?;
            ucp.check(ucp.ucp_worker_get_efd(self.handle, &mut self.events))?;
        }
        self.alarm.add(self.events()).map_err(|error| error.to_string())
    }

    fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the worker.
        unsafe { BorrowedFd::borrow_raw(self.events) }
    }

    /// Whether `ucp_request_send_state_ff` asserts that no answer in a handshake is ever given up.
    pub fn has_brittle_handshake(&self) -> bool {
        self.ucp.version() < [1, 14, 0]
    }

    /// Ends once UCX has sent all that it holds, such as its answers to the peers' long messages.
    pub fn flush(self: &Rc<Self>) -> Transfer {
        // SAFETY: the worker is live.
        let flush =
            |parameters: &_| unsafe { self.ucp.ucp_worker_flush_nbx(self.handle, parameters) };
        Transfer::start(self, None, Direction::Send, flush)
    }

    /// What a peer needs to make an endpoint to this worker.
    pub fn address(&self) -> Result<Vec<u8>> {
        let (mut address, mut len) = (ptr::null_mut(), 0);
        // SAFETY: on success UCX has filled in `len` bytes at `address`, ours until released.
        unsafe {
            let status = self.ucp.ucp_worker_get_address(self.handle, &mut address, &mut len);
            self.ucp
                .check(status)
                .map_err(|cause| Error::system("getting UCX's address", cause))?;
            let bytes = std::slice::from_raw_parts(address.cast(), len).to_vec();
            self.ucp.ucp_worker_release_address(self.handle, address);
            Ok(bytes)
        }
    }

    /// Receives, into nothing, the messages that a failed team left unmatched. UCX would complain.
    pub(super) fn discard_unmatched(&self, tag: u64, mask: u64) {
        let mut info = sys::ucp_tag_recv_info_t::default();
        // SAFETY: a message that the probe removed is received once, and nothing is written.
        unsafe {
            while let message = self.ucp.ucp_tag_probe_nb(self.handle, tag, mask, 1, &mut info)
                && !message.is_null()
            {
                let (nowhere, plain) = (ptr::null_mut(), Default::default());
                self.release(self.ucp.ucp_tag_msg_recv_nbx(
                    self.handle,
                    nowhere,
                    0,
                    message,
                    &plain,
                ));
            }
        }
    }
}

/// The value of the user's variable for one of UCX's keys.
fn users(key: &str) -> Option<String> {
    variable(&format!("UCX_{key}"))
}

/// # Safety
/// `options` must be a live configuration of `ucp`.
unsafe fn adjust(
    ucp: &Ucp,
    options: *mut sys::ucp_config_t,
    config: &Config,
) -> Result<(), String> {
    settings::changes(config, ucp.version(), users).into_iter().try_for_each(|(key, value)| {
        let refused = |cause| format!("it refuses {key}={value:?} ({cause})");
        let text = |text: &str| CString::new(text).map_err(|error| refused(error.to_string()));
        let (key, value) = (text(key)?, text(&value)?);
        // SAFETY: the caller vouches for the options, and UCX copies the strings.
        ucp.check(unsafe { ucp.ucp_config_modify(options, key.as_ptr(), value.as_ptr()) })
            .map_err(refused)
    })
}

impl Source for Worker {
    #[inline]
    fn progress(&self) -> bool {
        // SAFETY: the engine's lock serialises all calls, and no callback calls UCX.
        let events = unsafe { self.ucp.ucp_worker_progress(self.handle) };
        if self.has_orphans() {
            // SAFETY: it is not the last time.
            unsafe { self.reap_orphans(false) };
        }
        self.has_moved.update(|has_moved| has_moved || events > 0);
        events > 0
    }

    fn arm(&self) -> bool {
        // SAFETY: as for `progress`, which UCX wants called until it finds nothing before arming.
        !self.progress()
            && unsafe { self.ucp.ucp_worker_arm(self.handle) } == sys::UCS_OK
            && self.alarm.listen_once(self.events()).is_ok()
    }

    /// A finished send may still sit in UCX's buffer, and peers wait for its acknowledgements.
    fn lingers(&self) -> bool {
        true
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: endpoints and transfers hold the worker, so none is left. What orphaned requests
        // point to is in `requests`, which is dropped after this.
        unsafe {
            if !self.handle.is_null() {
                self.discard_unmatched(0, 0);
                // Closing is local work that takes a few rounds. An orphan may outlast any number.
                let _ = (0..1000).find(|_| !self.progress() && !self.has_orphans());
                // Those rounds may have brought more.
                self.discard_unmatched(0, 0);
                self.reap_orphans(true);
                self.ucp.ucp_worker_destroy(self.handle);
            }
            if !self.context.is_null() {
                self.ucp.ucp_cleanup(self.context);
            }
        }
    }
}
