//! What sysfs says about network interfaces and RDMA devices.

use std::fs;
use std::path::{Path, PathBuf};

/// The hardware types in `linux/if_arp.h` of Ethernet and of InfiniBand. Tunnels have others.
const ARPHRD_CARDS: [u32; 2] = [1, 32];
const ARPHRD_LOOPBACK: u32 = 772;
/// A VLAN on a bridge on a bond on a card has this many devices below it.
const DEEPEST_STACK: usize = 3;

/// One directory of `/sys/class/net`.
pub(crate) struct NetDevice(PathBuf);

impl NetDevice {
    pub fn at(folder: PathBuf) -> NetDevice {
        NetDevice(folder)
    }

    /// `None` unless sysfs has that interface under its true index. It shows the network namespace in
    /// which it was mounted, and that may not be this process's.
    pub fn find(name: &str) -> Option<NetDevice> {
        let index = if_addrs::get_if_addrs().ok()?.into_iter().find(|it| it.name == name)?.index;
        let device = NetDevice::at(Path::new("/sys/class/net").join(name));
        (index.is_some() && device.number("ifindex") == index).then_some(device)
    }

    pub fn is_loopback(&self) -> bool {
        self.number("type") == Some(ARPHRD_LOOPBACK)
    }

    pub fn is_wireless_or_tunnel(&self) -> bool {
        ["wireless", "phy80211"].iter().any(|it| self.0.join(it).exists())
            || self.number("type").is_some_and(|it| !ARPHRD_CARDS.contains(&it))
    }

    /// The speed in Mbit/s, if it is that of a card. A veth or a tap gives a constant instead, and
    /// a driver that does not know its speed gives -1.
    pub fn speed(&self) -> Option<u32> {
        self.number("speed").filter(|&speed| speed > 0 && self.rests_on_a_card(DEEPEST_STACK))
    }

    fn rests_on_a_card(&self, depth: usize) -> bool {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut lower =
            entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"lower_"));
        self.0.join("device").exists()
            || depth > 0 && lower.any(|it| NetDevice::at(it.path()).rests_on_a_card(depth - 1))
    }

    fn number(&self, attribute: &str) -> Option<u32> {
        fs::read_to_string(self.0.join(attribute)).ok()?.trim().parse().ok()
    }
}

/// The speed in Mbit/s of an RDMA device's port, which is named as in `mlx5_0:1`.
pub(crate) fn rdma_speed(name: &str) -> Option<u32> {
    let (device, port) = name.rsplit_once(':')?;
    // The file reads as `100 Gb/sec (4X EDR)`.
    let rate =
        fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/{port}/rate")).ok()?;
    Some((rate.split(' ').next()?.parse::<f64>().ok()? * 1000.0) as u32)
}
