//! Which addresses a job uses.
//!
//! A job that may span machines listens on all interfaces, which is safe because every connection is
//! authenticated. No rank can know at which of its addresses another reaches it: machines may have
//! several interfaces, differ in address family, or meet through a forwarded port. So a rank lists them
//! all in its peer info. A peer tries them in turn, beginning with the one from which the rank came to
//! the rendezvous, and remembers for each machine which has worked.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use futures::channel::oneshot;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::info::PeerInfo;
use super::interface::describe_interface;
use super::launch::{Launch, listening_address};
use super::launch_id::LaunchId;
use super::names;
use crate::config::{Config, EncryptChoice, NamedDevices, TransportChoice};
use crate::control::{Address, Credentials, Listener, Reached, Route};
use crate::error::{Error, Result};
use crate::os::network::{any_address, interfaces};

/// How many addresses a rank lists, in all and for one interface. A node of Kubernetes may have
/// thousands.
const MOST_IPS: [usize; 2] = [16, 4];

/// Where a job's rendezvous is, and how its ranks reach each other's listeners between machines.
#[derive(Clone)]
pub(crate) struct AddressBook {
    /// The address at which ranks dial the rendezvous.
    pub(super) rendezvous: Address,
    /// In a job that may span machines, the address to which the holder binds the rendezvous. Ranks
    /// bind their own listeners to its IP address.
    listen_on: Option<SocketAddr>,
    /// False if the ranks exchanged their peer infos by the user's own means. `rendezvous` then only
    /// holds the credentials.
    has_rendezvous: bool,
    /// For each machine, the address at which a listener there was last reached.
    reached: Arc<Mutex<HashMap<String, Reached>>>,
    /// The launch of the job that this rank is in. A joiner learns it from the team.
    pub(super) launch: Arc<Mutex<LaunchId>>,
}

impl AddressBook {
    /// The addresses of a launched job. Reading the secret can block for seconds, so that happens on a
    /// thread of its own.
    pub async fn resolve(launch: &Launch, config: &Config) -> Result<AddressBook> {
        let on_one_machine = AddressBook {
            rendezvous: names::rendezvous(&launch.job),
            listen_on: None,
            has_rendezvous: true,
            reached: Arc::default(),
            launch: Arc::new(launch.id.clone().into()),
        };
        let Some(host_and_port) = &launch.rendezvous else { return Ok(on_one_machine) };
        let listen_on = Some(listening_address(host_and_port)?);
        let (job, config) = (launch.job.clone(), config.clone());
        let (sender, credentials) = oneshot::channel();
        let thread = std::thread::Builder::new().name("unisono-secret".into());
        let started = thread.spawn(move || drop(sender.send(Credentials::new(&config, &job))));
        started.map_err(|error| Error::system("reading the secret", error))?;
        let credentials = credentials.await.expect("reading the secret does not panic")?;
        let rendezvous = Address::Tcp(Route::named(host_and_port), credentials);
        Ok(AddressBook { rendezvous, listen_on, ..on_one_machine })
    }

    /// The addresses of ranks that have each other's peer infos. `None` if they all share a machine.
    pub fn without_rendezvous(infos: &[PeerInfo], config: &Config) -> Result<Option<AddressBook>> {
        if share_a_machine(infos) {
            return Ok(None);
        }
        let listen_on = SocketAddr::new(any_address(), 0);
        let credentials = Credentials::new(config, &infos[0].identity.to_string())?;
        Ok(Some(AddressBook {
            rendezvous: Address::Tcp(listen_on.into(), credentials),
            listen_on: Some(listen_on),
            has_rendezvous: false,
            reached: Arc::default(),
            launch: Arc::default(),
        }))
    }

    /// Opens the TCP listener of the rank `own` if the job may span machines, and enters its port and
    /// addresses in `own`. The holders of `key` pass too. Must be called within the progress thread's runtime.
    pub fn listen<T: DeserializeOwned + Send + 'static>(
        &self,
        own: &mut PeerInfo,
        key: [u8; 32],
        config: &Config,
    ) -> Result<Option<Listener<T>>> {
        let (Some(rendezvous), Some(credentials)) = (self.listen_on, self.credentials_of(own))
        else {
            return Ok(None);
        };
        let addresses = config.ports_to_try().map(|port| (rendezvous.ip(), port).into());
        let listener = Listener::open_at_any(addresses, credentials.or_key(key))
            .map_err(|error| config.no_port(error))?;
        own.port = listener.port();
        if !rendezvous.ip().is_loopback() {
            own.ips = own_ips(config);
            let uses_rdma = own.uses_rdma || config.transport == TransportChoice::Ucx;
            own.interface = describe_interface(config, uses_rdma, None);
        }
        Ok(Some(listener))
    }

    pub fn has_rendezvous(&self) -> bool {
        self.has_rendezvous
    }

    /// Whether the rank with `info` is on the machine where joiners dial the rendezvous.
    pub fn can_hold_rendezvous(&self, info: &PeerInfo) -> bool {
        self.has_rendezvous && info.ip.is_none()
    }

    /// The address on which the holder of the rendezvous listens.
    pub(super) fn rendezvous_listener(&self) -> Address {
        match (&self.rendezvous, self.listen_on) {
            (Address::Tcp(_, credentials), Some(it)) => {
                Address::Tcp(it.into(), credentials.clone())
            }
            (address, _) => address.clone(),
        }
    }

    pub(super) fn listen_error(&self, error: std::io::Error) -> Error {
        Error::system(format_args!("listening on {}", self.rendezvous_listener()), error)
    }

    /// The address at which a holder on this machine is reached, wherever the rendezvous's name leads.
    pub(super) fn local_rendezvous(&self) -> Address {
        match (&self.rendezvous, self.listen_on) {
            (Address::Tcp(_, credentials), Some(it)) => Address::Tcp(
                SocketAddr::new(self.loopback(), it.port()).into(),
                credentials.clone(),
            ),
            (address, _) => address.clone(),
        }
    }

    pub(super) fn is_on_loopback(&self) -> bool {
        self.listen_on.is_some_and(|it| it.ip().is_loopback())
    }

    /// Whether the rendezvous's name has an address of this machine.
    pub(super) async fn leads_to_this_machine(&self) -> bool {
        let own = Vec::from_iter(interfaces().into_iter().flat_map(|it| it.ips));
        let found = tokio::net::lookup_host(self.rendezvous.to_string()).await;
        found.into_iter().flatten().any(|it| it.ip().is_loopback() || own.contains(&it.ip()))
    }

    /// The address at which a rank looks for waiting joiners, if that is not the rendezvous itself.
    pub(super) fn monitor(&self) -> Option<Address> {
        let Address::Unix(name) = &self.rendezvous else { return None };
        Some(names::monitor(name))
    }

    /// The address at which ranks of this machine reach this rank's TCP listener.
    pub(super) fn loopback(&self) -> IpAddr {
        let bound = self.listen_on.map(|it| it.ip()).filter(IpAddr::is_loopback);
        bound.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// The credentials for the TCP listener of `rank`.
    fn credentials_of(&self, rank: &PeerInfo) -> Option<Credentials> {
        let Address::Tcp(_, credentials) = &self.rendezvous else { return None };
        Some(credentials.for_rank(rank.identity))
    }

    /// The ways from the rank `own` to the listener of `peer`, which is on another machine.
    pub(super) fn route_to(&self, peer: &PeerInfo, own: &PeerInfo) -> Option<Route> {
        let (Address::Tcp(rendezvous, _), Some(port)) = (&self.rendezvous, peer.port) else {
            return None;
        };
        let reached = self.reached.lock().entry(peer.machine.clone()).or_default().clone();
        let (ips, is_first_sure) = match *reached.lock() {
            Some(address) => (vec![address.ip()], true),
            None => candidates(peer.ip.or(rendezvous.reached.lock().map(|it| it.ip())), peer, own),
        };
        let addresses = ips.into_iter().map(|ip| (ip, port).into()).collect();
        Some(Route::any_of(addresses, is_first_sure).remembered_in(reached))
    }
}

/// The addresses at which to try `peer`, and whether the first is sure to be the peer's. The address at
/// which it was `seen` is not if a router or a proxy stands in between.
fn candidates(seen: Option<IpAddr>, peer: &PeerInfo, own: &PeerInfo) -> (Vec<IpAddr>, bool) {
    // An address that both machines have, such as that of Docker's bridge, leads to this one.
    let mut ips = Vec::from_iter(peer.ips.iter().copied().filter(|ip| !own.ips.contains(ip)));
    let is_seen_own = seen.is_some_and(|seen| ips.contains(&seen));
    match is_seen_own {
        true => ips.sort_by_key(|&ip| Some(ip) != seen),
        false => ips.extend(seen),
    }
    (ips, is_seen_own)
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
    Some(Address::Tcp(addresses?.route_to(peer, own)?, addresses?.credentials_of(peer)?))
}

/// This machine's addresses beyond loopback. Those on the named network come first.
fn own_ips(config: &Config) -> Vec<IpAddr> {
    let named = NamedDevices::here(config.named_network().as_deref()).devices.interfaces;
    let others = interfaces().into_iter().filter(|it| !named.contains(it));
    let all = named.iter().cloned().chain(others);
    let ips = all.flat_map(|it| it.ips.into_iter().take(MOST_IPS[1]));
    ips.filter(|ip| !ip.is_loopback()).take(MOST_IPS[0]).collect()
}

fn share_a_machine(infos: &[PeerInfo]) -> bool {
    infos.iter().all(|info| info.machine == infos[0].machine)
}

/// Fails if the ranks with `infos` cannot exchange data over the networks that `config` allows.
pub(crate) fn require_network(config: &Config, infos: &[PeerInfo]) -> Result<()> {
    if !infos.iter().all(|info| info.is_shm_peer(&infos[0], config)) && infos.len() > 1 {
        config.check_network()?;
    }
    if share_a_machine(infos) {
        return Ok(());
    }
    if let Some(PeerInfo { rank, .. }) = infos.iter().find(|info| info.ips.is_empty()) {
        let problem = format!(
            "this job spans machines, but rank {rank} listens on loopback alone. Give it a \
             rendezvous that is not written as loopback, such as the name of rank 0's machine"
        );
        return Err(Error::config("UNISONO_RENDEZVOUS", problem));
    }
    require_named(config)?;
    match (unprotected_library(config), infos.iter().find(|info| !info.has_network)) {
        (Some(library), Some(PeerInfo { rank, .. })) => {
            let problem = format!(
                "this job spans machines and {library}, but on rank {rank} no network is named, or \
                 UNISONO_ENCRYPT is true. Set both alike on all ranks"
            );
            Err(Error::config("UNISONO_NETWORK", problem))
        }
        _ => Ok(()),
    }
}

/// The words for a setting that asks for a library which neither authenticates nor encrypts.
fn unprotected_library(config: &Config) -> Option<&'static str> {
    match config.transport {
        TransportChoice::Ucx => Some("UNISONO_TRANSPORT asks for UCX"),
        _ => config.algorithms.name_ucc().then_some("a rule asks for UCC"),
    }
}

/// Fails if the settings ask for UCX or UCC between machines, but allow them no network.
pub(crate) fn require_named(config: &Config) -> Result<()> {
    let Some(library) =
        unprotected_library(config).filter(|_| config.unencrypted_network().is_none())
    else {
        return Ok(());
    };
    if config.encrypt == EncryptChoice::True {
        let problem =
            format!("it is true, but {library}, which cannot encrypt. Drop one of the two");
        return Err(Error::config("UNISONO_ENCRYPT", problem));
    }
    let names = interfaces().into_iter().filter(|it| !it.ips[0].is_loopback()).map(|it| it.name);
    let problem = format!(
        "this job spans machines and {library}, but no network is named. Whoever reaches UCX's ports \
         can write to this process's memory, so name interfaces that you trust. This machine has {}",
        Vec::from_iter(names).join(", ")
    );
    Err(Error::config("UNISONO_NETWORK", problem))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_resolves_to_loopback_does_not_hide_the_rendezvous() {
        for written in ["node7:29500", "10.0.0.7:29500", "[fd00::7]:29500"] {
            assert_eq!(listening_address(written).unwrap(), (any_address(), 29500).into());
        }
        for (written, listening) in
            [("127.0.0.1:9", "127.0.0.1:9"), ("LocalHost:9", "127.0.0.1:9"), ("[::1]:9", "[::1]:9")]
        {
            assert_eq!(listening_address(written).unwrap().to_string(), listening);
        }
        assert!(listening_address("node7").is_err());
    }

    #[test]
    fn a_peer_is_tried_first_where_it_was_seen_unless_that_was_a_proxy() {
        let [a, b, bridge, proxy] = [1, 2, 3, 4].map(|it| IpAddr::from([10, 0, 0, it]));
        let mut own = PeerInfo::new(&Config::default(), 0, 2).unwrap();
        let mut peer = own.clone();
        (own.ips, peer.ips) = (vec![bridge], vec![bridge, a, b]);
        assert_eq!(candidates(Some(b), &peer, &own), (vec![b, a], true));
        assert_eq!(candidates(Some(proxy), &peer, &own), (vec![a, b, proxy], false));
        assert_eq!(candidates(None, &peer, &own), (vec![a, b], false));
    }
}
