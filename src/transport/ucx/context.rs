//! Making a UCX context, and finding out beforehand what UCX can do on this machine.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr;

use parking_lot::Mutex;

use super::devices::{UcxDevices, names};
use super::sys::{self, Ucp};
use super::{library, settings};
use crate::config::Config;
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
    UcxDevices::among(all, config, numa_node, |ports| has_rdma(config, ports))
}

/// The devices that UCX may use, as a value for `UCX_NET_DEVICES`.
pub(crate) fn device_list(config: &Config) -> String {
    devices_here(config).list
}

/// Whether the job may have other machines, and UCX has RDMA on a network that it may use. UCX is loaded
/// only if that network has an RDMA port.
pub(crate) fn gives_rdma(config: &Config) -> bool {
    let may_use = !config.is_on_one_machine && config.unencrypted_network().is_some();
    may_use && has_rdma(config, &devices_here(config).rdma)
}

/// Whether UCX can use one of `ports`. That sysfs lists them does not show it: a container may lack the
/// device files, and UCX may have been built without InfiniBand. So a context is made for them alone.
fn has_rdma(config: &Config, ports: &[RdmaPort]) -> bool {
    static KNOWN: Mutex<BTreeMap<String, bool>> = Mutex::new(BTreeMap::new());
    let is_possible = !ports.is_empty()
        && can_open_rdma_devices()
        && settings::allows_rdma(user_setting("TLS").as_deref())
        && check_descriptors(ports.len()).is_ok();
    let Some(Ok(ucp)) = is_possible.then(|| library::load(config.ucx_library.as_deref())) else {
        return false;
    };
    *KNOWN.lock().entry(Vec::from_iter(names(ports)).join(",")).or_insert_with_key(|list| {
        Context::new(ucp, false, &[("TLS", "ib".into()), ("NET_DEVICES", list.clone())]).is_ok()
    })
}
