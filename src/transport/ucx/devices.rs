//! Which of this machine's network devices UCX gets.
//!
//! Users name interfaces, such as `ib0`, but given only that name UCX sends over TCP. So the RDMA ports
//! under the named interfaces are added to the list. The interfaces stay on it, for peers without RDMA.
//!
//! UCX before 1.16 pairs two hosts' TCP interfaces in the order in which `/sys/class/net` lists them.
//! Containers can differ in that order, and one link may then carry everything.

use crate::config::{Config, NamedDevices};
use crate::os::network::{Devices, RdmaPort};

pub(super) struct UcxDevices {
    /// The value for `UCX_NET_DEVICES`.
    pub list: String,
    /// The active RDMA ports among them.
    pub rdma: Vec<RdmaPort>,
    /// Over how many devices a long message is striped.
    pub rails: usize,
}

impl UcxDevices {
    /// `has_rdma` says whether UCX can use the given ports. `numa_node` is that of the rank's CPUs, if
    /// they all have the same.
    pub fn among(
        mut all: Devices,
        config: &Config,
        numa_node: Option<usize>,
        has_rdma: impl FnOnce(&[RdmaPort]) -> bool,
    ) -> UcxDevices {
        // UCX's ports are unauthenticated, so they stay on loopback unless a network is named.
        let mut list = config.unencrypted_network().unwrap_or("lo".into());
        all.rdma.retain(|port| port.is_active);
        let active = all.rdma.clone();
        let below_interfaces = NamedDevices::among(&all, &list).devices.rdma;
        all.rdma.iter_mut().for_each(|port| port.interfaces.clear());
        let NamedDevices { devices: Devices { mut rdma, .. }, is_explicit } =
            NamedDevices::among(&all, &list);
        let is_listed = |port: &RdmaPort| rdma.iter().any(|it| it.name == port.name);
        let unlisted = Vec::from_iter(below_interfaces.into_iter().filter(|it| !is_listed(it)));
        if config.is_on_one_machine {
            list = names(&rdma).chain(["lo"]).collect::<Vec<_>>().join(",");
        } else if let Some(exceptions) = list.strip_prefix('^').filter(|_| config.network.is_some())
        {
            // An interface that is not trusted takes its port with it.
            let barred = NamedDevices::among(&Devices { rdma: active, ..all }, exceptions);
            for port in rdma.extract_if(.., |it| names(&barred.devices.rdma).any(|b| b == it.name))
            {
                list = format!("{list},{}", port.name);
            }
        } else if config.network.is_some() && !unlisted.is_empty() && has_rdma(&unlisted) {
            // `UCX_NET_DEVICES` itself keeps the meaning that it has for UCX.
            list = [&*list].into_iter().chain(names(&unlisted)).collect::<Vec<_>>().join(",");
            rdma.extend(unlisted);
        }
        // UCX ranks devices by their distance from the rank's CPUs. With as many rails as there are near
        // ports it therefore uses those, and can still reach a peer that only has another.
        let near =
            rdma.iter().filter(|it| numa_node.is_some() && it.numa_node == numa_node).count();
        let rails = match (near, rdma.len()) {
            _ if !is_explicit => 0,
            (0, 0) => list.split(',').count(),
            (0, all) => all,
            (near, _) => near,
        };
        UcxDevices { list, rdma, rails }
    }

    /// Whether all devices can wake a sleeping rank. Amazon's EFA cannot, and UCX passes it over in a
    /// context that asks for events.
    pub fn have_events(&self) -> bool {
        self.rdma.iter().all(|port| port.driver != "efa")
    }

    /// Whether the list may have an IP interface. An RDMA device is named with its port: `mlx5_0:1`.
    pub fn have_interface(&self) -> bool {
        self.list.starts_with('^') || self.list.split(',').any(|it| !it.contains(':'))
    }
}

pub(super) fn names(ports: &[RdmaPort]) -> impl Iterator<Item = &str> {
    ports.iter().map(|port| port.name.as_str())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::EncryptChoice;
    use crate::os::network::{Interface, rdma_ports};

    /// InfiniBand with two ports on node 0; on node 1 RoCE under a VLAN, a port that is down, and EFA.
    fn machine() -> Devices {
        let class = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("mlx4_0/device/numa_node", "0\n"),
            ("mlx4_0/device/net/ib0/dev_port", "0\n"),
            ("mlx4_0/device/net/ib1/dev_port", "1\n"),
            ("mlx4_0/ports/1/state", "4: ACTIVE\n"),
            ("mlx4_0/ports/2/state", "4: ACTIVE\n"),
            ("mlx5_1/device/numa_node", "1\n"),
            ("mlx5_1/device/net/eth1/dev_port", "0\n"),
            ("mlx5_1/ports/1/gid_attrs/ndevs/2", "eth1.7\n"),
            ("mlx5_1/ports/1/state", "4: ACTIVE\n"),
            ("mlx5_2/device/net/eth2/dev_port", "0\n"),
            ("mlx5_2/ports/1/state", "1: DOWN\n"),
            ("rdmap0s6/device/numa_node", "-1\n"),
            ("rdmap0s6/ports/1/state", "4: ACTIVE\n"),
        ] {
            let path = class.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let driver = class.path().join("rdmap0s6/device/driver");
        std::os::unix::fs::symlink("../../../bus/pci/drivers/efa", driver).unwrap();
        let interfaces = ["lo", "eth0", "eth1.7", "eth2", "ib0", "ib1"]
            .map(|name| Interface { name: name.into(), ips: vec![[10, 0, 0, 1].into()] });
        Devices { interfaces: interfaces.into(), rdma: rdma_ports(class.path()) }
    }

    fn naming(network: &str) -> Config {
        Config { network: Some(network.into()), ..Config::default() }
    }

    #[test]
    fn an_interface_brings_its_rdma_port_and_the_near_ports_set_the_rails() {
        for (network, node, list, rails) in [
            ("eth0", Some(0), "eth0", 1),
            ("eth0,eth2", None, "eth0,eth2", 2),
            ("ib1", None, "ib1,mlx4_0:2", 1),
            ("eth1.7,mlx5_1:1", None, "eth1.7,mlx5_1:1", 1),
            ("ib0,ib1,eth1.7", None, "ib0,ib1,eth1.7,mlx4_0:1,mlx4_0:2,mlx5_1:1", 3),
            ("mlx4_0:1,mlx4_0:2,mlx5_1:1", Some(0), "mlx4_0:1,mlx4_0:2,mlx5_1:1", 2),
            ("mlx4_0:[1-2],mlx5_1", Some(1), "mlx4_0:[1-2],mlx5_1", 1),
            ("^ib0", None, "^ib0,mlx4_0:1", 0),
            ("all", Some(0), "all", 0),
        ] {
            let devices = UcxDevices::among(machine(), &naming(network), node, |_| true);
            assert_eq!((&*devices.list, devices.rails), (list, rails), "{network}");
        }
        assert_eq!(UcxDevices::among(machine(), &naming("ib0"), None, |_| false).list, "ib0");
    }

    #[test]
    fn an_rdma_port_names_its_interfaces() {
        for (list, expected) in [
            ("mlx5_1:1,eth0,mlx4_0:2", "eth1.7 eth0 ib1"),
            ("^mlx4_0,lo", "eth0 eth1.7 eth2"),
            ("rdmap0s6:1", ""),
        ] {
            let interfaces = NamedDevices::among(&machine(), list).devices.interfaces;
            assert_eq!(
                Vec::from_iter(interfaces.into_iter().map(|it| it.name)).join(" "),
                expected
            );
        }
    }

    #[test]
    fn no_interface_but_loopback_is_given_on_one_machine_or_if_all_must_be_encrypted() {
        let list = |config| UcxDevices::among(machine(), &config, None, |_| true).list;
        assert_eq!(list(Config { encrypt: EncryptChoice::True, ..naming("ib0") }), "lo");
        assert_eq!(list(Config { is_on_one_machine: true, ..naming("ib0") }), "lo");
        assert_eq!(list(Config { is_on_one_machine: true, ..naming("mlx5_1:1") }), "mlx5_1:1,lo");
    }

    #[test]
    fn efa_has_no_events() {
        for (network, have_events) in [("ib0", true), ("eth0,rdmap0s6:1", false), ("all", false)] {
            let devices = UcxDevices::among(machine(), &naming(network), None, |_| true);
            assert_eq!(devices.have_events(), have_events, "{network}");
        }
    }
}
