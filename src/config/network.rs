//! What the settings say about networks: which are trusted, and which ports may be opened.

use std::io;

use super::{Config, EncryptChoice};
use crate::error::{Error, Reason, Result};
use crate::os::network::{Devices, Interface, RdmaPort};
use crate::os::socket::is_shortage;
use crate::os::{random, variable};

impl Config {
    /// The devices that the user has named as trusted, as a list in UCX's notation.
    pub(crate) fn named_network(&self) -> Option<String> {
        self.network.clone().or_else(|| variable("UCX_NET_DEVICES"))
    }

    /// The devices beyond loopback that UCX, UCC and NCCL may use. These libraries neither
    /// authenticate nor encrypt.
    pub(crate) fn unencrypted_network(&self) -> Option<String> {
        self.named_network().filter(|_| self.encrypt != EncryptChoice::True)
    }

    /// Fails if this machine has none of the devices in [`network`](Self::network).
    pub(crate) fn check_network(&self) -> Result<()> {
        let Some(names) = &self.network else { return Ok(()) };
        let devices = Devices::here();
        if NamedDevices::among(&devices, names).devices != Devices::default() {
            return Ok(());
        }
        let problem = format!(
            "this machine has no device {names:?}. Name an interface ({}), or an RDMA device with \
             its port, such as mlx5_0:1",
            Vec::from_iter(devices.interfaces.iter().map(|it| it.name.as_str())).join(", ")
        );
        Err(Error::config("UNISONO_NETWORK", problem))
    }

    /// The ports that a listener may take, where zero leaves the choice to the kernel. They start at a
    /// random one, so that the ranks of a host seldom try the same.
    pub(crate) fn ports_to_try(&self) -> impl Iterator<Item = u16> + use<> {
        let ports = self.ports.clone().unwrap_or(0..=0);
        let start = u32::from_ne_bytes(random()) as usize % ports.len().max(1);
        let rendezvous =
            self.rendezvous.as_ref().and_then(|it| it.rsplit_once(':')?.1.parse().ok());
        let all = ports.clone().cycle().skip(start).take(ports.len());
        all.filter(move |&port| port == 0 || Some(port) != rendezvous)
    }

    /// The error for a listener that could have none of those ports.
    pub(crate) fn no_port(&self, error: io::Error) -> Error {
        let Some(ports) = self.ports.as_ref().filter(|_| !is_shortage(&error)) else {
            return Error::system("listening for other ranks", error);
        };
        let problem = format!(
            "no port from {} to {} can be had ({error}). Allow one for each rank of a host and one \
             for each use of UCX, besides the rendezvous's",
            ports.start(),
            ports.end()
        );
        Error::config("UNISONO_PORTS", Reason::new(problem, error))
    }
}

/// The devices of one machine that a list of names stands for.
#[derive(Default)]
pub(crate) struct NamedDevices {
    /// An interface and the RDMA port under it are one network, so naming either names both.
    pub devices: Devices,
    /// Whether the list names the devices one by one, which then come in its order. `all`, and a list
    /// of exceptions, also take in devices that lead nowhere, such as a container engine's bridge.
    pub is_explicit: bool,
}

impl NamedDevices {
    /// Those of this machine. With no list there are none.
    pub fn here(list: Option<&str>) -> NamedDevices {
        list.map(|list| NamedDevices::among(&Devices::here(), list)).unwrap_or_default()
    }

    pub fn among(all: &Devices, list: &str) -> NamedDevices {
        let names = Vec::from_iter(list.trim_start_matches('^').split(',').map(str::trim));
        let place = |name: &str| names.iter().position(|pattern| matches(pattern, name));
        let of_rdma = |port: &RdmaPort| {
            let device = port.name.rsplit_once(':').map(|(device, _)| device);
            place(&port.name).or(device.and_then(place))
        };
        let of_port = |port: &RdmaPort| {
            of_rdma(port).or(port.interfaces.iter().filter_map(|it| place(it)).min())
        };
        let of_interface = |Interface { name, .. }: &Interface| {
            let below = all.rdma.iter().filter(|port| port.interfaces.contains(name));
            place(name).or(below.filter_map(of_rdma).min())
        };
        let is_exclusion = list.starts_with('^');
        let devices = Devices {
            interfaces: chosen(&all.interfaces, of_interface, is_exclusion),
            rdma: chosen(&all.rdma, of_port, is_exclusion),
        };
        NamedDevices { devices, is_explicit: !is_exclusion && !names.contains(&"all") }
    }
}

/// The `devices` that have a `place` in a list, in its order, or else those that have none.
fn chosen<T: Clone>(
    devices: &[T],
    place: impl Fn(&T) -> Option<usize>,
    is_exclusion: bool,
) -> Vec<T> {
    let is_chosen = |device: &&T| place(device).is_some() != is_exclusion;
    let mut chosen = Vec::from_iter(devices.iter().filter(is_chosen).cloned());
    chosen.sort_by_key(place);
    chosen
}

/// A pattern is `all`, a name, or a name with a range of numbers, such as `mlx5_[0-3]:1`.
fn matches(pattern: &str, name: &str) -> bool {
    let in_range = || {
        let (prefix, rest) = pattern.split_once('[')?;
        let (range, suffix) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let number: u32 = name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()?;
        Some((first.parse().ok()?..=last.parse().ok()?).contains(&number))
    };
    pattern == name || pattern == "all" || in_range() == Some(true)
}
