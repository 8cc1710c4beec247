//! UCC's contexts. A context is never destroyed, because destroying one spins until every peer has
//! answered, and in the middle of a collective it touches freed tasks. A context that a rank made
//! alone is kept for that rank's next team.

use std::ffi::{CStr, CString};
use std::ptr;

use parking_lot::Mutex;

use super::library::Library;
use super::sys::{self, Handle, Oob};
use crate::config::Config;
use crate::error::Reason;
use crate::os::environment::set_default;
use crate::os::socket::claim_port;
use crate::os::variable;
use crate::transport::ucx;

const PORTS: &str = "UCX_TCP_PORT_RANGE";

static IDLE: Mutex<Vec<Context>> = Mutex::new(Vec::new());

pub(super) struct Context {
    pub handle: Handle,
    /// The network interfaces that the context uses.
    network: String,
    /// Whether the ranks of one team made the context together, which ties it to that team.
    pub is_joint: bool,
}

// SAFETY: UCC ties a context to no thread, and nothing else has the handle.
unsafe impl Send for Context {}

impl Context {
    /// An idle context, or a new one. SHARP and multicast need a joint context, and making one
    /// blocks until all ranks do so. But UCC lets UCX report a lost peer only in a context that is
    /// not joint, so that kind is the default.
    ///
    /// # Safety
    /// For a joint context, `oob` must stay valid for ever.
    pub unsafe fn get(library: &Library, config: &Config, oob: Oob) -> Result<Context, Reason> {
        // UCC has a UCX context of its own, whose ports are as open as the crate's.
        let network = variable("UCC_NET_DEVICES").filter(|_| !config.is_on_one_machine);
        let network = network.unwrap_or_else(|| ucx::device_list(config));
        let is_joint = config.in_network;
        if let Some(idle) =
            IDLE.lock().extract_if(.., |it| !is_joint && it.network == network).next()
        {
            return Ok(idle);
        }
        // UCC has no call by which to change the settings of its UCX, which only reads the environment.
        if let Some(ports) = config.ports.as_ref().filter(|_| variable(PORTS).is_none()) {
            // UCX would look for a free port for ever.
            let free = config.ports_to_try().find_map(claim_port);
            free.ok_or_else(|| config.no_port(std::io::ErrorKind::AddrInUse.into()))?;
            set_default(PORTS, &format!("{}-{}", ports.start(), ports.end()));
        }
        let instance = library.for_multicast.filter(|_| is_joint).unwrap_or(library.handle);
        let mask = if is_joint { sys::CONTEXT_PARAM_FIELD_OOB } else { 0 };
        let parameters = sys::ContextParams { mask, before: 0, oob, rest: [0; 3] };
        let (ucc, [mut options, mut handle]) = (&library.ucc, [ptr::null_mut(); 2]);
        // SAFETY: each call gets what the one before made, and the caller vouches for `oob`.
        unsafe {
            ucc.check((ucc.ucc_context_config_read)(instance, ptr::null(), &mut options))?;
            let made = adjust(library, options, &network).and_then(|()| {
                ucc.check((ucc.ucc_context_create)(instance, &parameters, options, &mut handle))
            });
            (ucc.ucc_context_config_release)(options);
            made.map(|()| Context { handle, network, is_joint })
        }
    }

    /// Keeps the context for reuse. It must have no team, and no message may be on its way to it.
    pub fn give_back(self) {
        IDLE.lock().push(self);
    }
}

/// Changes those of UCC's defaults that do not suit this crate.
///
/// # Safety
/// `options` must be a live configuration for a context of `library`.
unsafe fn adjust(library: &Library, options: Handle, network: &str) -> Result<(), Reason> {
    let set = |component: Option<&CStr>, key: &CStr, value: &str| {
        let value = CString::new(value).map_err(|error| Reason::new(error.clone(), error))?;
        let (component, ucc) = (component.map_or(ptr::null(), CStr::as_ptr), &library.ucc);
        // SAFETY: the caller vouches for the options, and UCC copies the strings.
        ucc.check(unsafe {
            (ucc.ucc_context_config_modify)(options, component, key.as_ptr(), value.as_ptr())
        })
    };
    set(None, c"NET_DEVICES", network)?;
    // A rank that has finished may still hold data for the others.
    set(None, c"THROTTLE_PROGRESS", "0")?;
    // UCC's service worker would listen on every interface, whatever `NET_DEVICES` says.
    set(Some(c"tl/ucp"), c"SERVICE_WORKER", "n")
        .map_err(|cause| cause.reword(|it| format!("{it}. Keep ucp in UCC_CL_BASIC_TLS")))?;
    // In UCC's default allreduce for short vectors each rank adds in a different order, so the
    // ranks would get different bits.
    if variable("UCC_TL_UCP_TUNE").is_none() {
        set(Some(c"tl/ucp"), c"TUNE", "allreduce:@sra_knomial")?;
    }
    Ok(())
}
