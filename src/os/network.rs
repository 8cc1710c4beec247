//! This machine's network devices: IP interfaces, and the ports of RDMA devices as sysfs reports them.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::cpu::{entries, first_number};

/// An interface that has IP addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Interface {
    pub name: String,
    /// IPv4 first. Link-local IPv6 addresses are left out, as they mean nothing on another machine.
    pub ips: Vec<IpAddr>,
}

/// A port of an InfiniBand, RoCE or EFA device.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RdmaPort {
    /// The device and the port's number, as UCX writes them: `mlx5_0:1`.
    pub name: String,
    /// The IP interfaces that run over the port.
    pub interfaces: Vec<String>,
    pub is_active: bool,
    /// The kernel's driver for the device, such as `mlx5_core` or `efa`.
    pub driver: String,
    pub numa_node: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Devices {
    pub interfaces: Vec<Interface>,
    /// In the order of their names.
    pub rdma: Vec<RdmaPort>,
}

impl Devices {
    pub fn here() -> Devices {
        Devices { interfaces: interfaces(), rdma: rdma_ports(Path::new("/sys/class/infiniband")) }
    }
}

pub(crate) fn interfaces() -> Vec<Interface> {
    let mut interfaces = Vec::<Interface>::new();
    for found in if_addrs::get_if_addrs().unwrap_or_default() {
        match interfaces.iter_mut().find(|it| it.name == found.name) {
            Some(interface) => interface.ips.push(found.ip()),
            None => interfaces.push(Interface { ips: vec![found.ip()], name: found.name }),
        }
    }
    interfaces.iter_mut().for_each(|it| it.ips.sort_by_key(IpAddr::is_ipv6));
    interfaces
}

/// The address to bind for all interfaces, and for both families unless the kernel lacks IPv6.
pub(crate) fn any_address() -> IpAddr {
    let (family, flags) = (AddressFamily::INET6, SocketFlags::CLOEXEC);
    match rustix::net::socket_with(family, SocketType::STREAM, flags, None) {
        Err(Errno::AFNOSUPPORT | Errno::ACCESS | Errno::PERM) => Ipv4Addr::UNSPECIFIED.into(),
        _ => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// Whether this process has the files through which RDMA devices are used. A container sees its host's
/// devices in sysfs, but has these only if it was given them.
pub(crate) fn can_open_rdma_devices() -> bool {
    entries(Path::new("/dev/infiniband")).any(|it| it.to_string_lossy().contains("uverbs"))
}

/// The ports of the devices in `class`, which is sysfs's folder of RDMA devices.
pub(crate) fn rdma_ports(class: &Path) -> Vec<RdmaPort> {
    let ports = entries(class).flat_map(|device| {
        entries(&device.join("ports")).filter_map(move |port| RdmaPort::read(&device, &port))
    });
    let mut ports = Vec::from_iter(ports);
    ports.sort_by(|a, b| a.name.cmp(&b.name));
    ports
}

impl RdmaPort {
    fn read(device: &Path, port: &Path) -> Option<RdmaPort> {
        let name_of = |path: &Path| Some(path.file_name()?.to_str()?.to_owned());
        let number: usize = name_of(port)?.parse().ok()?;
        // IP over InfiniBand appears under the PCI device, and counts the ports from 0.
        let on_device = entries(&device.join("device/net"))
            .filter(|it| first_number(it.join("dev_port")).unwrap_or(0) + 1 == number)
            .filter_map(|it| name_of(&it));
        // RoCE names the interface of each of its addresses, which may be a bond or a VLAN.
        let of_addresses = entries(&port.join("gid_attrs/ndevs"))
            .filter_map(|it| Some(fs::read_to_string(it).ok()?.trim().to_owned()));
        let mut interfaces = Vec::from_iter(on_device.chain(of_addresses));
        interfaces.sort();
        interfaces.dedup();
        let driver = fs::read_link(device.join("device/driver")).ok().and_then(|it| name_of(&it));
        Some(RdmaPort {
            name: format!("{}:{number}", name_of(device)?),
            interfaces,
            is_active: fs::read_to_string(port.join("state")).is_ok_and(|it| it.contains("ACTIVE")),
            driver: driver.unwrap_or_default(),
            numa_node: first_number(device.join("device/numa_node")),
        })
    }
}
