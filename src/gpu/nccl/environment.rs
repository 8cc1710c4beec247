//! The settings that NCCL takes only from environment variables, and reads once for the process.

use std::sync::Once;

use parking_lot::Mutex;

use crate::config::{Config, NamedDevices};
use crate::error::{Error, Result};
use crate::os::environment::set_default;
use crate::os::network::Devices;
use crate::os::{variable, warn_user};

const INTERFACES: &str = "NCCL_SOCKET_IFNAME";
/// In NCCL's lists, `=` asks for whole names in place of prefixes.
const LOOPBACK: &str = "=lo";
/// All interfaces but those that NCCL would pass over by itself.
const ANY: &str = "^docker,lo,virbr";

/// Before this version, ranks of one process access each other's buffers directly. That fails for
/// cudarc's slices, because other GPUs have no access to memory from a stream-ordered pool.
const KEEPS_TO_OWN_BUFFERS: i32 = 22300;

/// From this version on, any thread may finish a nonblocking call that another has begun.
const SHARES_CALLS_AMONG_THREADS: i32 = 22700;

/// NCCL would register the buffers of a captured call. Its behaviour is then undefined unless all
/// ranks have the same kind of memory, which nothing checks.
const GRAPH_REGISTER: &str = "NCCL_GRAPH_REGISTER";

/// Sets the variables before NCCL first reads them. NCCL's ports are unauthenticated, and by
/// default it would open them on an interface of its own choice.
///
/// # Errors
/// NCCL would have no interface, or one that this job may not listen on. Or a variable forces a mode
/// on NCCL in which this version is not safe.
pub(super) fn prepare(version: i32, config: &Config, spans_machines: bool) -> Result<()> {
    static GIVEN: Mutex<Option<String>> = Mutex::new(None);
    check_modes(version, number)?;
    let mut given = GIVEN.lock();
    set_default(GRAPH_REGISTER, "0");
    if version < KEEPS_TO_OWN_BUFFERS {
        set_default("NCCL_P2P_DIRECT_DISABLE", "1");
    }
    let wanted = if spans_machines { interfaces(config) } else { Some(LOOPBACK.into()) };
    if wanted.as_ref().is_some_and(|list| set_default(INTERFACES, list)) {
        given.clone_from(&wanted);
    }
    let cause = if variable(INTERFACES).is_none() {
        "it needs an IP address, which none of the named network's devices has"
    } else if given.is_some() && wanted != *given {
        "an earlier job of this process has given it other interfaces, and it reads them only once"
    } else {
        return Ok(());
    };
    let problem = format!("{cause}. Set {INTERFACES} to an interface that you trust");
    Err(Error::unavailable("NCCL", problem))
}

/// Fails with the message for the user if NCCL would register the buffers of a captured call.
pub(crate) fn check_capture() -> Result<(), &'static str> {
    let problem = "with NCCL_GRAPH_REGISTER set, NCCL is undefined on captured buffers of \
                   different kinds. Unset it, or set it to 0";
    (number(GRAPH_REGISTER).unwrap_or(0) == 0).then_some(()).ok_or(problem)
}

/// Looks for variables that override the modes of a [`Parent`](super::Parent) and its child.
fn check_modes(version: i32, number: impl Fn(&str) -> Option<i64>) -> Result<()> {
    let blocking = number("NCCL_COMM_BLOCKING");
    if blocking == Some(0) && version < SHARES_CALLS_AMONG_THREADS {
        let problem = "before version 2.27 it can crash with NCCL_COMM_BLOCKING=0. Unset that";
        return Err(Error::unavailable("NCCL", problem));
    }
    let cause = match (blocking, number("NCCL_COMM_SPLIT_SHARE_RESOURCES")) {
        (_, Some(0)) => "NCCL_COMM_SPLIT_SHARE_RESOURCES=0",
        (Some(1), _) => "NCCL_COMM_BLOCKING=1",
        _ => return Ok(()),
    };
    static SAID: Once = Once::new();
    SAID.call_once(|| {
        warn_user(format_args!(
            "with {cause}, a thread that waits in NCCL for a dead peer may never return. Unset it"
        ))
    });
    Ok(())
}

fn number(name: &str) -> Option<i64> {
    variable(name)?.trim().parse().ok()
}

fn interfaces(config: &Config) -> Option<String> {
    among(config.unencrypted_network().as_deref().unwrap_or("lo"), &Devices::here())
}

/// Translates a list of UCX devices into a value of `NCCL_SOCKET_IFNAME`. An RDMA device, such as
/// `mlx5_0:1`, stands for its IP interfaces.
fn among(named: &str, all: &Devices) -> Option<String> {
    let names = |list| {
        let interfaces = NamedDevices::among(all, list).devices.interfaces.into_iter();
        Vec::from_iter(interfaces.map(|it| it.name))
    };
    match named.strip_prefix('^') {
        _ if named == "all" => Some(ANY.into()),
        Some(excluded) => Some([vec![ANY.into()], names(excluded)].concat().join(",")),
        None => Some(format!("={}", names(named).join(","))).filter(|list| list != "="),
    }
}

#[cfg(test)]
mod tests {
    use super::{ANY, LOOPBACK, among, check_modes};
    use crate::os::network::{Devices, Interface, RdmaPort};

    #[test]
    fn old_versions_are_not_used_for_nonblocking_collectives() {
        let forced = |name: &str| (name == "NCCL_COMM_BLOCKING").then_some(0);
        let error = check_modes(22605, forced).unwrap_err().to_string();
        assert!(error.contains("NCCL_COMM_BLOCKING=0"), "{error}");
        assert!(check_modes(22703, forced).is_ok() && check_modes(21801, |_| None).is_ok());
    }

    #[test]
    fn nccl_gets_the_named_devices_that_have_an_address() {
        let interfaces = ["lo", "eth0", "ib0"].map(|it| Interface { name: it.into(), ips: vec![] });
        let rdma = [0, 1].map(|number| RdmaPort {
            name: format!("mlx5_{number}:1"),
            interfaces: vec![format!("ib{number}")],
            ..RdmaPort::default()
        });
        let all = Devices { interfaces: interfaces.into(), rdma: rdma.into() };
        let list = |named| among(named, &all);
        assert_eq!(list("lo").unwrap(), LOOPBACK);
        assert_eq!(list("eth0,mlx5_0:1,mlx5_1:1").unwrap(), "=eth0,ib0");
        assert_eq!(list("mlx5_1:1"), None);
        assert_eq!(list("all").unwrap(), ANY);
        assert_eq!(list("^mlx5_0:1,eth0").unwrap(), "^docker,lo,virbr,ib0,eth0");
    }
}
