//! Making a UCX context, and finding out beforehand what UCX can do on this machine.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr;

use parking_lot::Mutex;

use super::devices::{UcxDevices, names};
use super::sys::{self, Ucp};
use super::{library, settings};
use crate::config::{Config, NamedDevices, TransportChoice};
use crate::error::{Error, Reason, Result};
use crate::os::network::{Devices, RdmaPort, can_open_rdma_devices};
use crate::os::{machine, process, variable};

/// How many free descriptors UCX must find as it starts, and how many more for each device.
const DESCRIPTORS: [usize; 2] = [16, 8];

pub(super) struct Context {
    ucp: &'static Ucp,
    pub handle: sys::ucp_context_h,
}

impl Context {
    /// `changes` are keys and values of UCX's configuration.
    pub fn new(
        ucp: &'static Ucp,
        has_events: bool,
        changes: &[(&str, String)],
    ) -> Result<Context, Reason> {
        let wakeup = if has_events { sys::UCP_FEATURE_WAKEUP } else { 0 };
        let parameters = sys::ucp_params_t {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES.into(),
            features: (sys::UCP_FEATURE_TAG | wakeup).into(),
            ..Default::default()
        };
        let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
        let (mut options, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: each call gets what the one before made.
        unsafe {
            ucp.check(ucp.ucp_config_read(ptr::null(), ptr::null(), &mut options))?;
            let started = adjust(ucp, options, changes).and_then(|()| {
                Ok(ucp.check(ucp.ucp_init_version(
                    major,
                    minor,
                    &parameters,
                    options,
                    &mut handle,
                ))?)
            });
            ucp.ucp_config_release(options);
            started.map(|()| Context { ucp, handle })
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: a worker owns its context, and is destroyed first.
        unsafe { self.ucp.ucp_cleanup(self.handle) };
    }
}

/// # Safety
/// `options` must be a live configuration of `ucp`.
unsafe fn adjust(
    ucp: &Ucp,
    options: *mut sys::ucp_config_t,
    changes: &[(&str, String)],
) -> Result<(), Reason> {
    for (key, value) in changes {
        let refused =
            |cause: Reason| cause.reword(|cause| format!("it refuses {key}={value:?} ({cause})"));
        let text = |text: &str| CString::new(text).map_err(|it| refused(it.to_string().into()));
        let (key, value) = (text(key)?, text(value)?);
        // SAFETY: the caller vouches for the options, and UCX copies the strings.
        let status = unsafe { ucp.ucp_config_modify(options, key.as_ptr(), value.as_ptr()) };
        ucp.check(status).map_err(|cause| refused(cause.into()))?;
    }
    Ok(())
}

/// The value of the user's variable for one of UCX's keys.
pub(super) fn user_setting(key: &str) -> Option<String> {
    variable(&format!("UCX_{key}"))
}

/// Fails unless UCX will find the descriptors to start on so many devices. UCX 1.13 aborts the process
/// if it runs out of them halfway.
pub(super) fn check_descriptors(devices: usize) -> Result<()> {
    process::check_free_descriptors(DESCRIPTORS[0] + devices * DESCRIPTORS[1])
        .map_err(|error| Error::system("starting UCX", error))
}

pub(super) fn devices_here(config: &Config) -> UcxDevices {
    let all = Devices::here();
    let numa_node = (all.rdma.len() > 1).then(machine::numa_node).flatten();
    UcxDevices::among(all, config, numa_node, |ports| check_rdma(config, ports).is_ok())
}

/// The devices that UCX may use, as a value for `UCX_NET_DEVICES`.
pub(crate) fn device_list(config: &Config) -> String {
    devices_here(config).list
}

/// Whether UCX gives this rank RDMA to other machines. It displays as a sentence for the user.
#[derive(strum::Display)]
pub(crate) enum Rdma {
    #[strum(to_string = "this machine has no active port")]
    Absent,
    #[strum(to_string = "unused. It needs UNISONO_NETWORK to name one of {0}, and no encryption")]
    Unnamed(String),
    #[strum(to_string = "the RDMA of {ports} is unused, and TCP takes its place: {cause}")]
    Unusable { ports: String, cause: String },
    #[strum(to_string = "through UCX, on {0}")]
    Usable(String),
}

impl Rdma {
    /// UCX is loaded only if a network that it may use has an RDMA port.
    pub fn here(config: &Config) -> Rdma {
        let list = |ports: &[RdmaPort]| Vec::from_iter(names(ports)).join(", ");
        let mut all = Devices::here();
        all.rdma.retain(|port| port.is_active);
        let named = match (config.unencrypted_network(), &config.network) {
            (Some(network), Some(_)) => NamedDevices::among(&all, &network).devices.rdma,
            _ => devices_here(config).rdma,
        };
        match (named.is_empty(), all.rdma.is_empty()) {
            (true, true) => Rdma::Absent,
            (true, false) => Rdma::Unnamed(list(&all.rdma)),
            _ => match check_rdma(config, &named) {
                Ok(()) => Rdma::Usable(list(&named)),
                Err(cause) => Rdma::Unusable { ports: list(&named), cause },
            },
        }
    }

    /// As [`here`](Self::here), if the job's choice of a transport rests on it.
    pub fn if_relevant(config: &Config) -> Option<Rdma> {
        let may_use = config.transport == TransportChoice::Auto && !config.is_on_one_machine;
        (may_use && config.unencrypted_network().is_some()).then(|| Rdma::here(config))
    }
}

/// Fails unless UCX can use one of `ports`. That sysfs lists them does not show it: a container may lack
/// the device files, and UCX may have been built without InfiniBand. So a context is made for them alone.
fn check_rdma(config: &Config, ports: &[RdmaPort]) -> Result<(), String> {
    static KNOWN: Mutex<BTreeMap<String, Result<(), String>>> = Mutex::new(BTreeMap::new());
    if !can_open_rdma_devices() {
        return Err("this process lacks the files in /dev/infiniband".into());
    }
    if !settings::allows_rdma(user_setting("TLS").as_deref()) {
        return Err("UCX_TLS rules it out".into());
    }
    let ucp =
        check_descriptors(ports.len()).and_then(|()| library::load(config.ucx_library.as_deref()));
    let ucp = ucp.map_err(|error| error.to_string())?;
    let try_out = |list: &String| {
        let made = Context::new(ucp, false, &[("TLS", "ib".into()), ("NET_DEVICES", list.clone())]);
        made.map(drop).map_err(|cause| format!("UCX cannot open it ({cause}). See `ucx_info -d`"))
    };
    KNOWN.lock().entry(Vec::from_iter(names(ports)).join(",")).or_insert_with_key(try_out).clone()
}
