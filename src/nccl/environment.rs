//! The defaults that NCCL takes only from the environment, and reads once for the process.

use std::sync::OnceLock;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::sys::environment::set_default;
use crate::sys::variable;

const INTERFACES: &str = "NCCL_SOCKET_IFNAME";
/// In NCCL's lists, `=` asks for whole names in place of prefixes.
const LOOPBACK: &str = "=lo";

/// Before this version, ranks of one process reach into each other's buffers from other GPUs. Those
/// have no access to a pool's memory, from which cudarc's slices are.
const KEEPS_TO_OWN_BUFFERS: i32 = 22300;

/// NCCL's ports are unauthenticated, and it would open them on an interface of its own choice.
///
/// # Errors
/// If this job has other machines, and an earlier one has confined the process's NCCL to this.
pub(super) fn prepare(version: i32, config: &Config, spans_machines: bool) -> Result<()> {
    static IS_CONFINED: OnceLock<bool> = OnceLock::new();
    let wanted = || match spans_machines {
        true => interfaces(config),
        false => Some(LOOPBACK.into()),
    };
    let is_confined = *IS_CONFINED.get_or_init(|| {
        if version < KEEPS_TO_OWN_BUFFERS {
            set_default("NCCL_P2P_DIRECT_DISABLE", "1");
        }
        wanted().is_some_and(|list| set_default(INTERFACES, &list) && list == LOOPBACK)
    });
    if is_confined && wanted().as_deref() != Some(LOOPBACK) {
        let problem = format!(
            "an earlier job of this process has kept it to loopback. \
             Set {INTERFACES} to an interface that reaches the other hosts"
        );
        return Err(Error::Unavailable { what: "NCCL".into(), problem });
    }
    Ok(())
}

fn interfaces(config: &Config) -> Option<String> {
    let named = config.network.clone().or(variable("UCX_NET_DEVICES"));
    let present = if_addrs::get_if_addrs().unwrap_or_default();
    among(named.as_deref().unwrap_or("lo"), |name| present.iter().any(|it| it.name == name))
}

/// Those of the `named` devices that have an IP address. If none has, NCCL must choose.
fn among(named: &str, has_address: impl Fn(&str) -> bool) -> Option<String> {
    if let Some(excluded) = named.strip_prefix('^') {
        // NCCL would pass over the first three by itself.
        return Some(format!("^docker,lo,virbr,{excluded}"));
    }
    let names = Vec::from_iter(named.split(',').filter(|name| has_address(name)));
    (!names.is_empty()).then(|| format!("={}", names.join(",")))
}

#[cfg(test)]
mod tests {
    use super::{LOOPBACK, among};

    #[test]
    fn nccl_gets_the_named_devices_that_have_an_address() {
        let list = |named| among(named, |name| ["lo", "eth0", "ib0"].contains(&name));
        assert_eq!(list("lo").unwrap(), LOOPBACK);
        assert_eq!(list("eth0,mlx5_0:1,ib0").unwrap(), "=eth0,ib0");
        assert_eq!(list("mlx5_0:1"), None);
        assert_eq!(list("^ib0,eth0").unwrap(), "^docker,lo,virbr,ib0,eth0");
    }
}
