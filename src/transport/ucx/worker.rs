//! A UCX worker: starting it, receiving, progress and shutting down.
//!
//! **The worker must not be progressed after it has closed an endpoint with unsent data to a live peer.**
//! Closing a TCP
//! endpoint keeps its socket open for receiving, and goes on writing a segment that was partly sent. If
//! the peer closes too, one epoll event can say both that the peer's last packet has come and that the
//! socket is writable. `uct_tcp_iface_handle_events` then frees the endpoint for the first and uses it
//! for the second, in every version from 1.13 to 1.22. So an endpoint that is no longer needed stays open
//! until UCX reports it failed, or until the worker is destroyed. The exception is a peer that may be
//! frozen, whose endpoint would hold buffers and block every flush.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::context::{self, check_descriptors, devices_here, user_setting};
use super::devices::UcxDevices;
use super::events::Events;
use super::request::{Direction, Owner, Requests, immediate_status};
use super::sys::{self, Ucp};
use super::{library, settings};
use crate::config::Config;
use crate::engine::{Alarm, Source};
use crate::error::{Error, Reason, Result};
use crate::os::socket::claim_port;
use crate::transport::transfer::{Outcome, Transfer, TransferTable};

/// How long a worker that is dropped with unfinished transfers waits for its peers to read.
const LAST_FLUSH: Duration = Duration::from_millis(250);
/// With how many ports UCX is started, as another process may take a port before UCX binds it.
const PORT_ATTEMPTS: usize = 3;

pub(crate) struct Worker {
    pub(super) ucp: &'static Ucp,
    context: context::Context,
    pub(super) handle: sys::ucp_worker_h,
    events: Events,
    alarm: Arc<Alarm>,
    pub(super) requests: Requests,
    /// Endpoints that are no longer needed, each with the flag that its error handler sets.
    retired: RefCell<Vec<(sys::ucp_ep_h, Rc<Cell<bool>>)>>,
    /// Counts the events that UCX has handled.
    pub(super) activity: Cell<u64>,
    pub(super) has_rdma: bool,
}

impl Worker {
    /// The worker's events ring `alarm` while the worker is [armed](Source::arm).
    pub fn new(config: &Config, alarm: Arc<Alarm>) -> Result<Rc<Worker>> {
        let (ucp, devices) = (library::load(config.ucx_library.as_deref())?, devices_here(config));
        check_descriptors(devices.list.split(',').count().max(devices.rdma.len()))?;
        let start = |port| {
            Worker::start(ucp, config, &devices, port, alarm.clone()).map(Rc::new).map_err(
                |cause| {
                    let advice =
                        "Check UNISONO_NETWORK and the UCX_* variables against `ucx_info -d`";
                    Error::system(
                        "starting UCX",
                        cause.reword(|cause| format!("{cause}. {advice}")),
                    )
                },
            )
        };
        if config.ports.is_none() || !devices.have_interface() {
            return start(None);
        }
        // Given a range, UCX would look for a free port in it for ever. So it is given one port.
        let mut outcome = Err(config.no_port(std::io::ErrorKind::AddrInUse.into()));
        for (port, _claim) in config.ports_to_try().filter_map(claim_port).take(PORT_ATTEMPTS) {
            outcome = start(Some(port));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn start(
        ucp: &'static Ucp,
        config: &Config,
        devices: &UcxDevices,
        port: Option<u16>,
        alarm: Arc<Alarm>,
    ) -> Result<Worker, Reason> {
        let changes = settings::changes(config, devices, port, ucp.version(), user_setting);
        let has_events = devices.have_events();
        let mut worker = Worker {
            ucp,
            context: context::Context::new(ucp, has_events, &changes)?,
            handle: ptr::null_mut(),
            events: if has_events { Events::Descriptor(-1) } else { Events::timer()? },
            alarm,
            requests: Requests::new(ucp, devices.list.clone()),
            retired: RefCell::default(),
            activity: Cell::new(0),
            has_rdma: !devices.rdma.is_empty(),
        };
        let parameters = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let Worker { context, handle, events, .. } = &mut worker;
        // SAFETY: each call gets what the one before made, and `drop` frees what exists.
        unsafe {
            ucp.check(ucp.ucp_worker_create(context.handle, &parameters, handle))?;
            if let Events::Descriptor(descriptor) = events {
                ucp.check(ucp.ucp_worker_get_efd(*handle, descriptor))?;
            }
        }
        worker.alarm.add(worker.events.descriptor())?;
        Ok(worker)
    }

    /// Whether this version's `ucp_request_send_state_ff` asserts that UCX never gives up an answer
    /// in its wireup exchange, which it does when the peer dies.
    pub(super) fn has_fragile_wireup(&self) -> bool {
        self.ucp.version() < [1, 14, 0]
    }

    /// Whether this UCX was built for CUDA, and its transports for CUDA are in use.
    pub fn reaches_gpus(&self) -> bool {
        let field_mask = sys::UCP_ATTR_FIELD_MEMORY_TYPES.into();
        let mut attributes = sys::ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: the context is live, and UCX writes the field that it is asked for.
        let status = unsafe { self.ucp.ucp_context_query(self.context.handle, &mut attributes) };
        status == sys::UCS_OK && attributes.memory_types >> sys::UCS_MEMORY_TYPE_CUDA & 1 == 1
    }

    /// Starts receiving at most `len` bytes under `tag`, from any sender.
    ///
    /// # Safety
    /// `owner` must keep the `len` bytes at `into` valid.
    #[inline]
    pub unsafe fn recv(
        self: &Rc<Self>,
        tag: u64,
        into: *mut u8,
        len: usize,
        owner: Owner,
    ) -> Transfer {
        self.requests.start(self.clone(), Direction::Receive, len, owner, |parameters| {
            // SAFETY: the worker is live, and the caller vouches for the bytes. UCX matches fastest
            // with a full mask.
            unsafe { self.ucp.ucp_tag_recv_nbx(self.handle, into.cast(), len, tag, !0, parameters) }
        })
    }

    /// Ends once UCX has sent all that it holds, such as its answers to the peers' long messages.
    pub(super) fn flush(self: &Rc<Self>) -> Transfer {
        self.requests.start(self.clone(), Direction::Send, 0, Owner::Caller, |parameters| {
            // SAFETY: the worker is live.
            unsafe { self.ucp.ucp_worker_flush_nbx(self.handle, parameters) }
        })
    }

    /// What a peer needs to make a connection to this worker.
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

    /// Closes `endpoint` once `has_failed` is set, or when the worker is dropped.
    ///
    /// # Safety
    /// `endpoint` must be a live endpoint of this worker, which the caller does not use again.
    pub(super) unsafe fn close_when_failed(
        &self,
        endpoint: sys::ucp_ep_h,
        has_failed: Rc<Cell<bool>>,
    ) {
        self.retired.borrow_mut().push((endpoint, has_failed));
        self.close_retired(Cell::get);
    }

    /// Closes the chosen ones by force, which ends their unfinished sends.
    #[inline]
    fn close_retired(&self, is_chosen: impl Fn(&Cell<bool>) -> bool) {
        for (endpoint, _flag) in
            self.retired.borrow_mut().extract_if(.., |(_, flag)| is_chosen(flag))
        {
            let parameters = sys::ucp_request_param_t {
                op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
                flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
                ..Default::default()
            };
            // SAFETY: the endpoint is live, and has left the only list that had it.
            unsafe { self.ucp.free_request(self.ucp.ucp_ep_close_nbx(endpoint, &parameters)) };
        }
    }

    /// Receives the unexpected messages that match, into no buffer. That completes their sends, and
    /// keeps UCX from warning about them when the worker is destroyed.
    pub(super) fn discard_unexpected(&self, tag: u64, mask: u64) {
        let mut info = sys::ucp_tag_recv_info_t::default();
        // SAFETY: a message that the probe removed is received once, and nothing is written.
        unsafe {
            while let message = self.ucp.ucp_tag_probe_nb(self.handle, tag, mask, 1, &mut info)
                && !message.is_null()
            {
                let (nowhere, plain) = (ptr::null_mut(), Default::default());
                let request =
                    self.ucp.ucp_tag_msg_recv_nbx(self.handle, nowhere, 0, message, &plain);
                self.ucp.free_request(request);
            }
        }
    }
}

impl TransferTable for Worker {
    fn poll(&self, id: u64, cx: &mut Context<'_>) -> Poll<Outcome> {
        self.requests.poll(id as usize, cx)
    }

    fn release(&self, id: u64) {
        self.requests.release(id as usize, self.handle);
    }
}

impl Source for Worker {
    #[inline]
    fn progress(&self) -> bool {
        // SAFETY: the engine's lock serialises all calls, and no callback calls UCX.
        let events = unsafe { self.ucp.ucp_worker_progress(self.handle) };
        self.close_retired(Cell::get);
        self.requests.reap_orphans();
        self.activity.update(|count| count + u64::from(events));
        events > 0
    }

    fn arm(&self) -> bool {
        // SAFETY: as for `progress`, which UCX wants called until it finds nothing before arming.
        let arm = || unsafe { self.ucp.ucp_worker_arm(self.handle) } == sys::UCS_OK;
        !self.progress()
            && (self.events.start_timer(self.activity.get()) || arm())
            && self.alarm.listen_once(self.events.descriptor()).is_ok()
    }

    /// A finished send may still sit in UCX's buffer, and peers wait for its acknowledgements.
    fn lingers(&self) -> bool {
        true
    }
}

impl Worker {
    /// Finishes the work that needs no peer, which takes a few rounds. An orphan may outlast any number.
    fn settle(&self) {
        self.discard_unexpected(0, 0);
        let _ = (0..1000).find(|_| !self.progress() && !self.requests.reap_orphans());
        self.discard_unexpected(0, 0);
    }

    /// Blocks until UCX has sent all that it holds, for at most [`LAST_FLUSH`]. Returns whether it has.
    fn flush_now(&self) -> bool {
        unsafe extern "C" fn on_flushed(_: *mut c_void, _: sys::ucs_status_t, flag: *mut c_void) {
            // SAFETY: the flag outlives the request's callback.
            unsafe { &*flag.cast::<Cell<bool>>() }.set(true);
        }
        let (has_ended, start) = (Cell::new(false), Instant::now());
        let mut parameters = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA,
            user_data: (&raw const has_ended).cast_mut().cast(),
            ..Default::default()
        };
        parameters.cb.send = Some(on_flushed);
        // SAFETY: the worker is live.
        let request = unsafe { self.ucp.ucp_worker_flush_nbx(self.handle, &parameters) };
        has_ended.set(immediate_status(request).is_some());
        while !has_ended.get() && start.elapsed() < LAST_FLUSH {
            if !self.progress() {
                std::thread::yield_now();
            }
        }
        // SAFETY: the request is freed once, and UCX does not call its callback after that.
        unsafe { self.ucp.free_request(request) };
        has_ended.get()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: connections and transfers hold the worker, so none is left. What orphaned requests
        // point to is in `requests`, which is dropped after this.
        unsafe {
            if !self.handle.is_null() {
                self.settle();
                // Some orphans end only in a round after their endpoint has closed. That round is
                // safe if no segment is partly written. Without it, UCX warns of a leaked request.
                let may_progress = self.requests.reap_orphans() && self.flush_now();
                self.close_retired(|_| true);
                if may_progress {
                    self.settle();
                }
                self.requests.abandon_orphans();
                self.ucp.ucp_worker_destroy(self.handle);
            }
        }
    }
}
