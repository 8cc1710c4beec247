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
    // UCX stripes over two devices at most, and over one where it sends without RDMA.
    let rails = devices(config).split(',').count();
    if rails > 1 {
        prefer("MAX_RNDV_RAILS", &rails.to_string());
        prefer("MAX_EAGER_RAILS", &rails.to_string());
    }
    match config.transport {
        // Only ranks that count as remote come through UCX, even if they share this machine.
        TransportChoice::Auto => prefer("TLS", "^sm"),
        // Endpoints that report a lost peer would otherwise pass over shared memory for TCP.
        TransportChoice::Ucx => {
            allows(&["sm", "shm", "mm", "posix", "sysv"]) && prefer("MM_ERROR_HANDLING", "y")
        }
    };
    // Old versions take these keys without a prefix, and new ones refuse them so.
    let set_tcp = |key: &str, value: &str| set(key, value) || set(&format!("TCP_{key}"), value);
    if may_use_tcp(config) {
        // The default of 8 KiB halves TCP's bandwidth.
        if !is_users("TCP_TX_SEG_SIZE") && !is_users("TCP_RX_SEG_SIZE") {
            // The old protocols stripe by whole segments, so a message must have several.
            let needs_several = rails > 1 && ucp.version() < [1, 18, 0];
            set_tcp("TX_SEG_SIZE", if needs_several { "64K" } else { "256K" });
            set_tcp("RX_SEG_SIZE", "256K");
        }
        // No zero-copy sends. When the peer dies in the middle of one, `uct_tcp_ep_sendv` completes
        // it twice, which corrupts a request or trips an assertion. Without a prefix the key would
        // also disable cross-memory attach.
        if !is_users("TCP_MAX_IOV") && !is_users("CMA_MEMORY_INVALIDATE") {
            set_tcp("MAX_IOV", "0");
        }
        // If the peer dies right after a blocking connect, `uct_tcp_ep_connect` returns an endpoint
        // that it has already queued for destruction. A nonblocking one fails later, and cleanly.
        if !is_users("TCP_CONN_NB") {
            set_tcp("CONN_NB", "y");
        }
        // In these the new protocols trip an assertion when they give up a long send of that kind.
        if matches!(ucp.version(), [1, 16 | 17, _]) {
            prefer("PROTO_ENABLE", "n");
        }
    }
}

/// Whether the user's `UCX_TLS` leaves a transport in, under any of its `names`. UCX warns of a key
/// that no transport takes.
fn allows(names: &[&str]) -> bool {
    std::env::var("UCX_TLS").ok().filter(|list| list != "all").is_none_or(|list| {
        let is_listed = list.trim_start_matches('^').split(',').any(|name| names.contains(&name));
        is_listed != list.starts_with('^')
    })
}

fn devices(config: &Config) -> String {
    config.network.clone().or(std::env::var("UCX_NET_DEVICES").ok()).unwrap_or_default()
}

fn may_use_tcp(config: &Config) -> bool {
    // An RDMA device is named with its port, as in `mlx5_0:1`.
    allows(&["tcp"]) && devices(config).split(',').any(|device| !device.contains(':'))
}
