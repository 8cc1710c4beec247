//! Where we want UCX to depart from its defaults. Whatever the user has set is left alone.

use std::ffi::CString;

use super::sys::{UCS_OK, Ucp, ucp_config_t};
use crate::config::{Config, TransportChoice};

/// # Safety
/// `handle` must be a live configuration of `ucp`.
pub(super) unsafe fn apply(ucp: &Ucp, handle: *mut ucp_config_t, config: &Config) {
    let set = |key: &str, value: &str| {
        let (Ok(key), Ok(value)) = (CString::new(key), CString::new(value)) else { return false };
        // SAFETY: the caller vouches for the handle, and UCX copies the strings.
        unsafe { ucp.ucp_config_modify(handle, key.as_ptr(), value.as_ptr()) == UCS_OK }
    };
    let is_users = |key: &str| std::env::var_os(format!("UCX_{key}")).is_some();
    let prefer = |key: &str, value: &str| is_users(key) || set(key, value);

    // UCX's ports are unauthenticated, so they stay on loopback unless a network is named.
    match &config.network {
        Some(interfaces) => set("NET_DEVICES", interfaces),
        None => prefer("NET_DEVICES", "lo"),
    };
    match config.transport {
        // Only ranks that count as remote come through UCX, even if they share this machine.
        TransportChoice::Auto => prefer("TLS", "^sm"),
        // Endpoints that report a lost peer would otherwise pass over shared memory for TCP.
        TransportChoice::Ucx => prefer("MM_ERROR_HANDLING", "y"),
    };
    // The default of 8 KiB halves TCP's bandwidth. Old versions take these keys without a prefix.
    if !is_users("TCP_TX_SEG_SIZE") && !is_users("TCP_RX_SEG_SIZE") {
        for key in ["TX_SEG_SIZE", "RX_SEG_SIZE"] {
            let _ = set(key, "256K") || set(&format!("TCP_{key}"), "256K");
        }
    }
}
