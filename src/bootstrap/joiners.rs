//! How a running team finds the processes that wait at its [rendezvous](super::rendezvous).
//!
//! A team that takes joiners in has one of its ranks [admit] them. That rank holds the rendezvous if it
//! can, and otherwise has the holder relay for it. It gives each joiner a rank in the job, and answers
//! with the member list.
//!
//! A rank that only wants to know who is waiting [looks](look) in the same way for a moment, and answers
//! nobody. On one machine it has an address of its own for that, which joiners dial too. Between
//! machines joiners know only the rendezvous, at which only one process can listen. So a rank that
//! admits first waits for a look to end, and that does not count against its time.

use std::collections::BTreeSet;
use std::io::ErrorKind::AddrInUse;
use std::pin::pin;
use std::time::Duration;

use tokio::time::sleep;

use super::info::{MemberList, PeerInfo};
use super::launch_id::LaunchId;
use super::network::AddressBook;
use super::rendezvous::holder::Holder;
use super::rendezvous::messages::{Answer, Hello, Registration, TeamRequest, WaitingList};
use super::rendezvous::pause;
use crate::control::timer::{expiry, timeout};
use crate::control::{PeerId, Socket};
use crate::error::Result;
use crate::os::socket::address_in_use;

/// For how long a look listens on one machine, and between machines. Joiners dial meanwhile.
const LOOK: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(200)];
/// For how long at least a rank that admits waits for the address, if another process has it. A look
/// holds the address for at most half of this.
const LONGEST_LOOK: Duration = Duration::from_secs(2);
/// How long a dial to a holder on another machine may take, however short the wait for joiners is.
const SHORTEST_DIAL: Duration = Duration::from_millis(500);

/// A running rank's access to the rendezvous.
enum Access {
    Held(Box<Holder>),
    /// The connection to the holder, and its last list.
    Relayed(Socket, Vec<Registration>),
}

impl Access {
    /// Tries once to hold the rendezvous, or else to reach its holder.
    async fn try_open(
        addresses: &AddressBook,
        own: &PeerInfo,
        launch: &LaunchId,
    ) -> Result<Option<Access>> {
        let mut address = addresses.rendezvous.clone();
        if addresses.can_hold_rendezvous(own) {
            match Holder::open(&addresses.rendezvous_listener(), own) {
                Ok(holder) => return Ok(Some(Access::Held(holder.into()))),
                Err(error) if error.kind() == AddrInUse => address = addresses.local_rendezvous(),
                Err(error) => return Err(addresses.listen_error(error)),
            }
        }
        let dialing = async {
            let socket = address.connect().await.ok()?;
            socket.send(&Hello::Team(launch.clone())).await.ok()?;
            let waiting = socket.receive::<WaitingList>().await.ok()??;
            Some(Access::Relayed(socket, waiting))
        };
        Ok(dialing.await)
    }

    /// Waits a little, or until the next process has come. Returns false if the holder has gone.
    async fn update(&mut self, launch: &LaunchId, limit: Duration) -> Result<bool> {
        match self {
            Access::Held(holder) => {
                timeout(pause(1), holder.accept(launch)).await.ok().transpose().map(|_| true)
            }
            Access::Relayed(socket, waiting) => {
                sleep(pause(1)).await;
                let asking = async {
                    socket.send(&TeamRequest::WhoWaits).await?;
                    socket.receive::<WaitingList>().await
                };
                let Ok(Ok(list)) = timeout(limit, asking).await else { return Ok(false) };
                list.into_iter().for_each(|list| *waiting = list);
                Ok(true)
            }
        }
    }

    /// The processes that wait and may join a team of `launch`.
    fn waiting(&mut self, launch: &LaunchId) -> Vec<PeerInfo> {
        let waiting = match self {
            Access::Held(holder) => holder.waiting(),
            Access::Relayed(_, waiting) => waiting.clone(),
        };
        waiting.into_iter().filter(|it| it.check_launch(launch).is_ok()).map(|it| it.info).collect()
    }

    async fn answer(&mut self, identities: Vec<PeerId>, answer: Answer, limit: Duration) {
        match self {
            Access::Held(holder) => holder.answer(&identities, &answer, limit).await,
            Access::Relayed(socket, waiting) => {
                waiting.retain(|it| !identities.contains(&it.info.identity));
                _ = timeout(limit, socket.send(&TeamRequest::Answer(identities, answer))).await;
            }
        }
    }

    /// Gives a last answer, and leaves the rendezvous.
    async fn close(mut self, identities: Vec<PeerId>, answer: Answer, limit: Duration) {
        if let Access::Held(holder) = self {
            return holder.close().answer(&identities, &answer, limit).await;
        }
        self.answer(identities, answer, limit).await;
        // Closing with a list unread would reset the connection, and the holder might miss the answer.
        if let Access::Relayed(socket, _) = self {
            _ = timeout(limit, socket.close()).await;
        }
    }
}

/// What a team that takes joiners in offers them.
pub(crate) struct Offer {
    /// The next team, so far without the joiners.
    pub list: MemberList,
    pub room: usize,
    pub wait: Duration,
}

/// Waits at the rendezvous until the offer's room is full or its wait has passed. Sends the joiners the
/// list with themselves appended, within `limit`, and returns them. `live_ranks` gives the ranks of the
/// job that processes hold at that moment.
pub(crate) async fn admit(
    addresses: &AddressBook,
    own: &PeerInfo,
    Offer { mut list, room, wait }: Offer,
    live_ranks: impl Fn() -> BTreeSet<usize>,
    limit: Duration,
) -> Result<Vec<PeerInfo>> {
    let launch = addresses.launch.lock().clone();
    let try_open = || Access::try_open(addresses, own, &launch);
    let open = || async {
        loop {
            match try_open().await.transpose() {
                Some(opened) => return opened,
                None => sleep(pause(1)).await,
            }
        }
    };
    let mut access = match addresses.can_hold_rendezvous(own) {
        true => {
            let opened = timeout(wait.max(LONGEST_LOOK), open()).await;
            Some(opened.map_err(|_| addresses.listen_error(address_in_use()))??)
        }
        false => timeout(SHORTEST_DIAL, try_open()).await.unwrap_or(Ok(None))?,
    };
    let (mut expiry, mut is_over) = (pin!(expiry(wait)), false);
    let joiners = loop {
        let mut joiners = Vec::new();
        if let Some(access) = &mut access {
            // Those for whom the team has no place go on waiting, and later dial again.
            joiners = access.waiting(&launch);
            let taken = live_ranks().into_iter().chain(list.infos.iter().map(|it| it.rank));
            let offered = list.survivors.is_some().then_some(&list.vacancies[..]);
            assign_ranks(&mut joiners, taken.collect(), offered);
            let refusal =
                |it: &PeerInfo| PeerInfo::check_settings(&[own.clone(), it.clone()]).err();
            if let Some((identity, error)) =
                joiners.iter().find_map(|it| Some((it.identity, refusal(it)?)))
            {
                access.answer(vec![identity], Answer::Refused(error.into()), limit).await;
                continue;
            }
        }
        if is_over || joiners.len() >= room {
            joiners.truncate(room);
            break joiners;
        }
        let updating = async {
            match &mut access {
                Some(current) => {
                    if !current.update(&launch, limit).await? {
                        access = None;
                    }
                }
                None => access = Some(open().await?),
            }
            Result::<()>::Ok(())
        };
        tokio::select! {
            biased;
            () = &mut expiry => is_over = true,
            updated = updating => updated?,
        }
    };
    if let Some(access) = access.filter(|_| !joiners.is_empty()) {
        list.infos.extend_from_slice(&joiners);
        let identities = joiners.iter().map(|it| it.identity).collect();
        access.close(identities, Answer::Admitted(list.into(), launch.clone()), limit).await;
    }
    Ok(joiners)
}

/// Returns the processes that wait at the rendezvous and could be admitted. Finds nobody while another
/// rank admits or looks.
pub(crate) async fn look(addresses: &AddressBook, own: &PeerInfo) -> Vec<PeerInfo> {
    let launch = addresses.launch.lock().clone();
    let access = match addresses.monitor() {
        Some(monitor) => Holder::open(&monitor, own).ok().map(|it| Access::Held(it.into())),
        None if !addresses.has_rendezvous() => None,
        None => timeout(LONGEST_LOOK, Access::try_open(addresses, own, &launch))
            .await
            .ok()
            .and_then(Result::ok)
            .flatten(),
    };
    let Some(mut access) = access else { return Vec::new() };
    if let Access::Held(holder) = &mut access {
        let time = LOOK[usize::from(addresses.monitor().is_none())];
        holder.accept_for(&launch, time, LONGEST_LOOK / 2).await;
    }
    let mut waiting = access.waiting(&launch);
    waiting.retain(|info| PeerInfo::check_settings(&[own.clone(), info.clone()]).is_ok());
    waiting
}

/// Gives each joiner a rank in the job that is not `taken`. A joiner keeps the rank that its launcher
/// gave it if that is free, and otherwise gets the lowest that is, unless it takes no other.
/// If only some ranks are `offered`, it must be one of them. This removes the joiners that get no rank.
pub(crate) fn assign_ranks(
    joiners: &mut Vec<PeerInfo>,
    mut taken: BTreeSet<usize>,
    offered: Option<&[usize]>,
) {
    let is_offered = |rank: &usize| offered.is_none_or(|ranks| ranks.contains(rank));
    let displaced = Vec::from_iter(joiners.extract_if(.., |joiner| !taken.insert(joiner.rank)));
    joiners.retain(|joiner| is_offered(&joiner.rank));
    let last = offered.map_or(usize::MAX, |ranks| ranks.iter().copied().max().unwrap_or(0));
    let free = (0..=last).filter(|rank| !taken.contains(rank) && is_offered(rank));
    for (mut joiner, rank) in displaced.into_iter().filter(|it| !it.keeps_rank).zip(free) {
        joiner.rank = rank;
        joiners.push(joiner);
    }
}
