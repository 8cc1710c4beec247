//! Which addresses a job uses.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::Path;

use super::launch_id::LaunchId;
use super::{Address, Credentials, Launch, PeerInfo};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::os::variable;

/// Where a job's ranks meet, and how they reach each other's doors.
#[derive(Clone)]
pub(crate) struct Meeting {
    /// The rendezvous, to dial.
    pub address: Address,
    /// For a job on several machines: the address to listen on, for the rendezvous and for doors.
    listen_on: Option<IpAddr>,
    /// Ranks that exchanged peer infos by their own means have none.
    pub has_rendezvous: bool,
    pub(super) launch: LaunchId,
    /// Whether the launcher starts this rank again if it fails.
    pub(super) is_restartable: bool,
}

impl Meeting {
    /// Looks the host up, which may block.
    pub fn of(launch: &Launch, config: &Config) -> Result<Meeting> {
        let meeting = |address, listen_on| Meeting {
            address,
            listen_on,
            has_rendezvous: true,
            launch: launch.id.clone(),
            is_restartable: launch.is_restartable,
        };
        let Some(rendezvous) = &launch.rendezvous else {
            return Ok(meeting(Address::of_job(&launch.job), None));
        };
        let unusable = |cause: String| {
            Error::config(
                "UNISONO_RENDEZVOUS",
                format!("cannot use {rendezvous:?}: {cause}. Write HOST:PORT"),
            )
        };
        let found = rendezvous.to_socket_addrs().map_err(|error| unusable(error.to_string()))?;
        let address =
            found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| unusable("no address".into()))?;
        let listen_on = listening_address(rendezvous, address.ip());
        // On loopback the launcher's hosts can only all be this machine.
        if launch.spans_machines && !listen_on.is_loopback() {
            require_named(config, [address.ip()])?;
        }
        let address = Address::Tcp(address, Credentials::new(config, &launch.job)?);
        Ok(meeting(address, Some(listen_on)))
    }

    /// For ranks that have each other's peer infos. `None` if they all share a machine.
    pub fn without_rendezvous(infos: &[PeerInfo], config: &Config) -> Result<Option<Meeting>> {
        if share_a_machine(infos) {
            return Ok(None);
        }
        let ip = interface_address(config)?;
        let address =
            Address::Tcp((ip, 0).into(), Credentials::new(config, &infos[0].identity.to_string())?);
        Ok(Some(Meeting {
            address,
            listen_on: Some(ip),
            has_rendezvous: false,
            launch: LaunchId::default(),
            is_restartable: false,
        }))
    }

    /// The address on which to open a door to other machines, if there are any.
    pub fn listening(&self, port: u16) -> Option<Address> {
        self.at(self.listen_on?, port)
    }

    /// The door of a rank on another machine.
    pub fn door_of(&self, info: &PeerInfo) -> Option<Address> {
        self.at(info.ip.or(self.ip())?, info.port?)
    }

    /// Whether that rank is on the machine where newcomers call.
    pub fn can_be_held_by(&self, info: &PeerInfo) -> bool {
        self.has_rendezvous && (info.ip.is_none() || info.ip == self.ip())
    }

    /// The address on which to hold the rendezvous.
    pub(super) fn holding(&self) -> Address {
        self.socket()
            .and_then(|it| self.listening(it.port()))
            .unwrap_or_else(|| self.address.clone())
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.socket().map(|socket| socket.ip())
    }

    /// This rank's address for its peer info. At a rendezvous the holder fills in the one that it sees.
    pub fn own_ip(&self) -> Option<IpAddr> {
        self.listen_on.filter(|_| !self.has_rendezvous)
    }

    fn socket(&self) -> Option<SocketAddr> {
        let Address::Tcp(socket, _) = &self.address else { return None };
        Some(*socket)
    }

    fn at(&self, ip: IpAddr, port: u16) -> Option<Address> {
        let Address::Tcp(_, credentials) = &self.address else { return None };
        Some(Address::Tcp((ip, port).into(), credentials.clone()))
    }
}

fn share_a_machine(infos: &[PeerInfo]) -> bool {
    infos.iter().all(|info| info.machine == infos[0].machine)
}

/// Many machines resolve their own name to loopback, where others cannot reach them. So only an
/// address that was written as one, or `localhost`, is taken at its word.
pub(crate) fn is_written_as_loopback(rendezvous: &str) -> bool {
    rendezvous.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_loopback())
        || rendezvous.to_lowercase().starts_with("localhost:")
}

fn listening_address(written: &str, resolved: IpAddr) -> IpAddr {
    match resolved {
        _ if resolved.is_loopback() && is_written_as_loopback(written) => resolved,
        // Others may know the name by either kind of address.
        _ if resolved.is_loopback() && has_ipv6() => Ipv6Addr::UNSPECIFIED.into(),
        _ => unspecified(resolved),
    }
}

fn unspecified(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn has_ipv6() -> bool {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.iter().any(|it| it.ip().is_ipv6() && !it.is_loopback())
}

/// Fails if the ranks span machines and UCX has not been told which network it may trust.
pub(crate) fn require_network(
    config: &Config,
    infos: &[PeerInfo],
    rendezvous: Option<IpAddr>,
) -> Result<()> {
    let others = rendezvous.into_iter().chain(infos.iter().filter_map(|info| info.ip));
    if share_a_machine(infos) { Ok(()) } else { require_named(config, others) }
}

/// Fails unless a network is named, suggesting the interface that reaches the first of `towards`.
pub(crate) fn require_named(
    config: &Config,
    towards: impl IntoIterator<Item = IpAddr>,
) -> Result<()> {
    if config.network.is_some() || variable("UCX_NET_DEVICES").is_some() {
        return Ok(());
    }
    let suggest = |address| Some(format!("; {} reaches {address}", interface_towards(address)?));
    let suggestion = towards.into_iter().find_map(suggest);
    let problem = format!(
        "this job spans machines, but no network is named. Whoever reaches UCX's ports can write to \
         this process's memory, so name interfaces that you trust{}",
        suggestion.unwrap_or_default()
    );
    Err(Error::config("UNISONO_NETWORK", problem))
}

/// Fails if this machine has none of the named devices. UCX would start, and then reach nobody.
pub(crate) fn check_devices(config: &Config) -> Result<()> {
    // Lists that exclude, or that have ranges, are for UCX to read.
    let Some(names) = config.network.as_ref().filter(|it| !it.contains(['^', '['])) else {
        return Ok(());
    };
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let interfaces = BTreeSet::from_iter(interfaces.iter().map(|it| it.name.as_str()));
    let is_rdma =
        |device: &str| Path::new(&format!("/sys/class/infiniband/{device}/ports")).exists();
    let exists = |name: &str| {
        name == "all"
            || interfaces.contains(name)
            || name.split_once(':').is_some_and(|it| is_rdma(it.0))
    };
    if names.split(',').any(exists) {
        return Ok(());
    }
    let problem = format!(
        "this machine has no device {names:?}. Name an interface ({}), or an RDMA device with its \
         port, such as mlx5_0:1",
        Vec::from_iter(interfaces).join(", ")
    );
    Err(Error::config("UNISONO_NETWORK", problem))
}

fn interface_towards(address: IpAddr) -> Option<String> {
    // Connecting a UDP socket picks the route and sends nothing.
    let socket = UdpSocket::bind((unspecified(address), 0)).ok()?;
    let local = socket.connect((address, 9)).and_then(|()| socket.local_addr()).ok()?.ip();
    let mut interfaces = if_addrs::get_if_addrs().ok()?.into_iter();
    interfaces.find(|it| it.ip() == local && !it.is_loopback()).map(|interface| interface.name)
}

/// The address of the first interface that the user has named.
fn interface_address(config: &Config) -> Result<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let mut names = config.network.iter().flat_map(|names| names.split(','));
    let address = names.find_map(|name| {
        interfaces.iter().filter(|it| it.name == name).map(|it| it.ip()).min_by_key(IpAddr::is_ipv6)
    });
    let problem = "this job spans machines. Name an interface that has an IP address";
    address.ok_or_else(|| Error::config("UNISONO_NETWORK", problem))
}

#[cfg(test)]
mod tests {
    use super::listening_address;

    #[test]
    fn a_name_that_resolves_to_loopback_does_not_hide_the_rendezvous() {
        for (written, resolved, listening) in [
            ("node7:29500", "127.0.1.1", if super::has_ipv6() { "::" } else { "0.0.0.0" }),
            ("node7:29500", "10.0.0.7", "0.0.0.0"),
            ("node7:29500", "fd00::7", "::"),
            ("127.0.0.1:29500", "127.0.0.1", "127.0.0.1"),
            ("localhost:29500", "127.0.0.1", "127.0.0.1"),
            ("[::1]:29500", "::1", "::1"),
        ] {
            assert_eq!(
                listening_address(written, resolved.parse().unwrap()).to_string(),
                listening
            );
        }
    }
}
