//! Where we want UCX to depart from its defaults. Whatever the user has set is left alone.

use super::devices::UcxDevices;
use crate::config::{Config, TransportChoice};

const SHARED_MEMORY: [&str; 6] = ["all", "sm", "shm", "mm", "posix", "sysv"];

/// What the names of UCX's transports over RDMA begin with.
const RDMA: [&str; 6] = ["all", "ib", "rc", "dc", "ud", "srd"];

/// Whether that value of `UCX_TLS` leaves UCX a transport over RDMA.
pub(super) fn allows_rdma(transports: Option<&str>) -> bool {
    let transports = transports.unwrap_or("all");
    match transports.strip_prefix('^') {
        Some(excluded) => excluded.split(',').all(|name| name != "ib"),
        None => transports.split(',').any(|name| RDMA.iter().any(|it| name.starts_with(it))),
    }
}

/// The keys and values for `ucp_config_modify` in that `version`. `user_setting` gives the value of the
/// user's variable for a key. `port` is the one on which TCP is to listen.
pub(super) fn changes(
    config: &Config,
    devices: &UcxDevices,
    port: Option<u16>,
    version: [u32; 3],
    user_setting: impl Fn(&str) -> Option<String>,
) -> Vec<(&'static str, String)> {
    let mut defaults = Vec::new();

    // UCX stripes over two devices at most, and over one where it sends without RDMA.
    let rails = devices.rails;
    if rails > 1 || rails == 1 && devices.rdma.len() > 1 {
        defaults.extend(["MAX_RNDV_RAILS", "MAX_EAGER_RAILS"].map(|key| (key, rails.to_string())));
    }

    // A rank that is killed while it writes to UCX's shared memory blocks the reader for good.
    let transports =
        user_setting("TLS").unwrap_or(if config.is_in_process { "all" } else { "^sm" }.into());
    let (is_exclusion, mut names) =
        (transports.starts_with('^'), transports.trim_start_matches('^').split(','));
    let has_tcp = names.clone().any(|name| ["all", "tcp"].contains(&name)) != is_exclusion;
    let asks_to_share = !is_exclusion && names.any(|name| SHARED_MEMORY.contains(&name));
    if asks_to_share && config.transport == TransportChoice::Ucx {
        // Endpoints that report a lost peer would otherwise pass it over.
        defaults.push(("MM_ERROR_HANDLING", "y".into()));
    }
    defaults.push(("TLS", transports));

    // UCX warns of a key that no transport takes.
    if has_tcp && devices.have_interface() {
        defaults.extend(port.map(|port| ("TCP_PORT_RANGE", port.to_string())));
        defaults
            .extend(for_tcp(version, rails, &user_setting).map(|(key, value)| (key, value.into())));
    }
    defaults.retain(|(key, _)| user_setting(key).is_none());
    defaults.push(("NET_DEVICES", devices.list.clone()));

    // Each version accepts only one spelling, and up to 1.20.0 the other is not refused but ignored.
    if version < [1, 17, 0] {
        defaults.iter_mut().for_each(|(key, _)| *key = key.trim_start_matches("TCP_"));
    }
    defaults
}

fn for_tcp(
    version: [u32; 3],
    rails: usize,
    user_setting: impl Fn(&str) -> Option<String>,
) -> impl Iterator<Item = (&'static str, &'static str)> {
    // A blocking connect to a host that is cut off holds the engine for minutes. And if the peer dies
    // right after one, `uct_tcp_ep_connect` returns an endpoint that it has queued for destruction.
    let mut defaults = vec![("TCP_CONN_NB", "y")];
    // The default of 8 KiB halves TCP's bandwidth.
    if user_setting("TCP_TX_SEG_SIZE").or(user_setting("TCP_RX_SEG_SIZE")).is_none() {
        // The old protocols stripe by whole segments, so a message must have several.
        let sent = if rails > 1 && version < [1, 18, 0] { "64K" } else { "256K" };
        defaults.extend([("TCP_TX_SEG_SIZE", sent), ("TCP_RX_SEG_SIZE", "256K")]);
    }
    // No zero-copy sends. When the peer dies in the middle of one, `uct_tcp_ep_sendv` completes it
    // twice, which corrupts a request or trips an assertion. Without its prefix the key would also
    // disable cross-memory attach.
    if version >= [1, 17, 0] || user_setting("CMA_MEMORY_INVALIDATE").is_none() {
        defaults.push(("TCP_MAX_IOV", "0"));
    }
    // In these the new protocols trip an assertion when they give up a long send of that kind.
    if matches!(version, [1, 16 | 17, _]) {
        defaults.push(("PROTO_ENABLE", "n"));
    }
    defaults.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asserts that the changes for a user's `variables` have each of `expected`, or lack those
    /// that begin with `!`.
    #[track_caller]
    fn check(config: &Config, minor: u32, variables: &str, expected: &str) {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        let user_setting = |key: &str| pairs().find(|pair| pair.0 == key).map(|pair| pair.1.into());
        let network = user_setting("NET_DEVICES").or(Some("lo".into()));
        let named = Config { network, ..Config::default() };
        let devices = UcxDevices::among(Default::default(), &named, None, |_| false);
        let changes = changes(config, &devices, Some(7000), [1, minor, 0], user_setting);
        let changes = Vec::from_iter(changes.iter().map(|(key, value)| format!("{key}={value}")));
        for word in expected.split(' ') {
            let is_there = changes.iter().any(|it| it.starts_with(word.trim_start_matches('!')));
            assert_ne!(is_there, word.starts_with('!'), "{word}: {changes:?}");
        }
    }

    #[test]
    fn each_version_gets_the_spelling_that_it_heeds() {
        let config = Config::default();
        check(&config, 13, "", "MAX_IOV=0 CONN_NB=y PORT_RANGE=7000 !TCP_ NET_DEVICES=lo");
        check(&config, 16, "TCP_CONN_NB=n", "MAX_IOV=0 !CONN_NB PROTO_ENABLE=n");
        check(&config, 17, "", "TCP_MAX_IOV=0 TCP_CONN_NB=y TCP_TX_SEG_SIZE=256K !MAX_IOV");
    }

    #[test]
    fn tcp_is_adjusted_wherever_it_may_be_used() {
        for (variables, expected) in [
            ("TLS=rc,sm", "!TCP_"),
            ("TLS=^tcp", "!TCP_"),
            ("NET_DEVICES=mlx5_0:1,mlx5_1:1", "!TCP_ MAX_RNDV_RAILS=2"),
            ("NET_DEVICES=^mlx5_0:1,mlx5_1:1", "TCP_MAX_IOV !MAX_RNDV_RAILS"),
            ("TLS=all", "TCP_MAX_IOV !TLS"),
        ] {
            check(&Config::default(), 22, variables, expected);
        }
    }

    #[test]
    fn the_users_transports_may_rule_rdma_out() {
        assert!([None, Some("rc_x,sm"), Some("^tcp"), Some("srd")].into_iter().all(allows_rdma));
        assert!(![Some("tcp,self"), Some("^ib,sm")].into_iter().any(allows_rdma));
    }

    #[test]
    fn shared_memory_is_left_out_unless_it_is_asked_for_or_no_rank_can_be_killed_alone() {
        let config = Config { transport: TransportChoice::Ucx, ..Config::default() };
        check(&config, 22, "", "TLS=^sm !MM_");
        check(&config, 22, "TLS=^cuda", "!TLS !MM_");
        check(&config, 22, "TLS=sm,self", "MM_ERROR_HANDLING=y");
        check(&Config { is_in_process: true, ..config }, 22, "", "TLS=all MM_ERROR_HANDLING=y");
    }
}
