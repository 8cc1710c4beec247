//! The kind and speed of the interface through which this rank reaches other machines. The rank
//! reports that once, in its peer info, and each team derives its link from its members' reports.

use std::net::IpAddr;

use crate::config::{Config, NamedDevices};
use crate::os::interface::{NetDevice, rdma_speed};
use crate::os::network::interfaces;
use crate::select::Interface;

/// Describes the named network. Without one it describes the interface with the address `local`, or
/// else the machine's only interface. `None` if there are several, and any of them may be used.
pub(crate) fn describe_interface(
    config: &Config,
    uses_rdma: bool,
    local: Option<IpAddr>,
) -> Option<Interface> {
    let describe = |name: &str| NetDevice::find(name).map_or(Interface::Unknown, |it| kind_of(&it));
    let NamedDevices { devices, is_explicit } =
        NamedDevices::here(config.named_network().as_deref());
    let ports = devices.rdma.iter().filter(|it| it.is_active && uses_rdma);
    let rdma = ports.filter_map(|port| rdma_speed(&port.name)).map(Interface::Rdma);
    let named = devices.interfaces.iter().filter(|_| is_explicit).map(|it| describe(&it.name));
    rdma.reduce(side_by_side).or_else(|| named.reduce(side_by_side)).or_else(|| {
        let mut possible = interfaces();
        possible
            .retain(|it| !it.ips[0].is_loopback() && local.is_none_or(|ip| it.ips.contains(&ip)));
        (possible.len() == 1).then(|| describe(&possible[0].name))
    })
}

fn kind_of(device: &NetDevice) -> Interface {
    match device.speed() {
        _ if device.is_loopback() => Interface::Loopback,
        _ if device.is_wireless_or_tunnel() => Interface::WirelessOrTunnel,
        Some(speed) => Interface::Ethernet(speed),
        None => Interface::Unknown,
    }
}

/// Long messages are striped over all named interfaces, so the speeds of like cards add up.
fn side_by_side(first: Interface, second: Interface) -> Interface {
    use Interface::*;
    match (first, second) {
        (Ethernet(first), Ethernet(second)) => Ethernet(first.saturating_add(second)),
        (Rdma(first), Rdma(second)) => Rdma(first.saturating_add(second)),
        (Loopback, other) | (other, Loopback) => other,
        _ => std::cmp::max_by_key(first, second, |it| it.link().latency),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_card_is_believed_about_its_speed() {
        use Interface::*;
        for (entries, expected) in [
            ("type=1 speed=25000 device/x=", Ethernet(25_000)),
            ("type=32 speed=100000 device/x=", Ethernet(100_000)),
            ("type=1 speed=2000 lower_bond0/lower_eno1/device/x=", Ethernet(2_000)),
            ("type=1 speed=10000", Unknown),
            ("type=1 speed=10000 lower_veth0/type=1", Unknown),
            ("type=1 speed=-1 device/x=", Unknown),
            ("type=1 device/x= phy80211/x=", WirelessOrTunnel),
            ("type=65534 speed=10000", WirelessOrTunnel),
            ("type=772", Loopback),
        ] {
            let folder = tempfile::tempdir().unwrap();
            for (name, text) in entries.split(' ').filter_map(|it| it.split_once('=')) {
                let path = folder.path().join(name);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, format!("{text}\n")).unwrap();
            }
            assert_eq!(kind_of(&NetDevice::at(folder.path().into())), expected, "{entries}");
        }
    }

    #[test]
    fn like_cards_add_up_and_unlike_ones_count_as_the_slower() {
        use Interface::*;
        assert_eq!(side_by_side(Ethernet(1000), Ethernet(2500)), Ethernet(3500));
        assert_eq!(side_by_side(Loopback, Rdma(100_000)), Rdma(100_000));
        assert_eq!(side_by_side(Ethernet(1000), WirelessOrTunnel), WirelessOrTunnel);
    }
}
