//! Which addresses and networks a job uses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use futures::channel::oneshot;

use super::info::PeerInfo;
use super::launch::Launch;
use super::launch_id::LaunchId;
use super::names;
use crate::config::Config;
use crate::control::{Address, Credentials};
use crate::error::{Error, Reason, Result};
use crate::os::variable;

/// Where a job's rendezvous is, and how its ranks reach each other's listeners between machines.
#[derive(Clone)]
pub(crate) struct AddressBook {
    /// The address at which ranks dial the rendezvous.
    pub(super) rendezvous: Address,
    /// In a job that spans machines, the address to which this rank binds its TCP listeners.
    listen_on: Option<IpAddr>,
    /// False if the ranks exchanged their peer infos by the user's own means. `rendezvous` then only
    /// holds the credentials.
    has_rendezvous: bool,
    pub(super) launch: LaunchId,
    /// Whether the launcher starts this rank again if it fails.
    pub(super) is_restartable: bool,
}

impl AddressBook {
    /// The addresses of a launched job. Looking a host up and reading the secret can block for
    /// seconds, so that happens on a thread of its own.
    pub async fn resolve(launch: &Launch, config: &Config) -> Result<AddressBook> {
        let on_one_machine = AddressBook {
            rendezvous: names::rendezvous(&launch.job),
            listen_on: None,
            has_rendezvous: true,
            launch: launch.id.clone(),
            is_restartable: launch.is_restartable,
        };
        let Some(host_and_port) = launch.rendezvous.clone() else { return Ok(on_one_machine) };
        let (job, spans_machines, config) =
            (launch.job.clone(), launch.spans_machines, config.clone());
        let look_up = move || {
            let address = look_up(&host_and_port)?;
            let listen_on = listening_address(&host_and_port, address.ip());
            // On loopback, the launcher's hosts can only all be this machine.
            if spans_machines && !listen_on.is_loopback() {
                require_named(&config, [address.ip()])?;
            }
            let rendezvous = Address::Tcp(address, Credentials::new(&config, &job)?);
            Ok(AddressBook { rendezvous, listen_on: Some(listen_on), ..on_one_machine })
        };
        let (sender, outcome) = oneshot::channel();
        let thread = std::thread::Builder::new().name("unisono-resolve".into());
        let started = thread.spawn(move || drop(sender.send(look_up())));
        started.map_err(|error| Error::system("looking up the rendezvous", error))?;
        outcome.await.expect("looking up an address does not panic")
    }

    /// The addresses of ranks that have each other's peer infos. `None` if they all share a machine.
    pub fn without_rendezvous(infos: &[PeerInfo], config: &Config) -> Result<Option<AddressBook>> {
        if share_a_machine(infos) {
            return Ok(None);
        }
        let ip = interface_address(config)?;
        let credentials = Credentials::new(config, &infos[0].identity.to_string())?;
        Ok(Some(AddressBook {
            rendezvous: Address::Tcp((ip, 0).into(), credentials),
            listen_on: Some(ip),
            has_rendezvous: false,
            launch: LaunchId::default(),
            is_restartable: false,
        }))
    }

    /// The address on which to listen for other machines, if the job has any.
    pub fn tcp_listener(&self, port: u16) -> Option<Address> {
        self.at(self.listen_on?, port)
    }

    /// Whether the rank with `info` is on the machine where joiners dial the rendezvous.
    pub fn can_hold_rendezvous(&self, info: &PeerInfo) -> bool {
        self.has_rendezvous && (info.ip.is_none() || info.ip == self.rendezvous_ip())
    }

    /// The address on which the holder of the rendezvous listens.
    pub(super) fn rendezvous_listener(&self) -> Address {
        let Address::Tcp(socket, _) = &self.rendezvous else { return self.rendezvous.clone() };
        self.tcp_listener(socket.port()).expect("a job with a TCP rendezvous listens on TCP")
    }

    /// The address at which a rank looks for waiting joiners, if that is not the rendezvous itself.
    pub(super) fn monitor(&self) -> Option<Address> {
        let Address::Unix(name) = &self.rendezvous else { return None };
        Some(names::monitor(name))
    }

    pub fn rendezvous_ip(&self) -> Option<IpAddr> {
        let Address::Tcp(socket, _) = &self.rendezvous else { return None };
        Some(socket.ip())
    }

    /// The address for this rank's peer info. A rendezvous fills in the one that it sees instead.
    pub fn own_ip(&self) -> Option<IpAddr> {
        self.listen_on.filter(|_| !self.has_rendezvous)
    }

    fn at(&self, ip: IpAddr, port: u16) -> Option<Address> {
        let Address::Tcp(_, credentials) = &self.rendezvous else { return None };
        Some(Address::Tcp((ip, port).into(), credentials.clone()))
    }
}

/// The address at which the rank `own` dials `peer`, if it has a way to the peer's machine.
pub(crate) fn listener_of(
    peer: &PeerInfo,
    own: &PeerInfo,
    addresses: Option<&AddressBook>,
) -> Option<Address> {
    if peer.machine == own.machine {
        return Some(names::rank_listener(peer));
    }
    addresses?.at(peer.ip.or(addresses?.rendezvous_ip())?, peer.port?)
}

/// Blocks. Prefers IPv4.
fn look_up(host_and_port: &str) -> Result<SocketAddr> {
    let unusable = |cause: Reason| {
        let advise =
            |cause: &str| format!("cannot use {host_and_port:?}: {cause}. Write HOST:PORT");
        Error::config("UNISONO_RENDEZVOUS", cause.reword(advise))
    };
    let found = host_and_port.to_socket_addrs().map_err(|error| unusable(error.into()))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| unusable("no address".into()))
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

pub(super) fn interface_towards(address: IpAddr) -> Option<String> {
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
