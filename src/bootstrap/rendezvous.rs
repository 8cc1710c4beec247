//! The exchange of peer infos: one rank holds the rendezvous, and the others visit it.

use std::collections::BTreeMap;
use std::io::ErrorKind::{AddrInUse, ConnectionRefused, PermissionDenied};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::launch_id::LaunchId;
use super::socket::is_shortage;
use super::timer::{expiry, timeout};
use super::{Door, Meeting, PeerInfo, Socket};
use crate::error::{Error, Result};

/// Between two tries to reach the rendezvous.
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// A team's members in rank order, and its name.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub team: u64,
    pub infos: Vec<PeerInfo>,
}

/// What a visitor is told. `None` means that all have come, and the roster will reach its door.
type Answer = Result<Option<Roster>>;

#[derive(Serialize, Deserialize)]
struct Arrival {
    info: PeerInfo,
    is_newcomer: bool,
    launch: LaunchId,
    is_restartable: bool,
}

/// Ranks that have come and wait for their answer.
#[derive(Default)]
pub(crate) struct Visitors {
    pub infos: Vec<PeerInfo>,
    connections: Vec<Connection>,
}

struct Connection {
    socket: Socket,
    is_restartable: bool,
}

impl Visitors {
    pub async fn answer(self, answer: &Answer, patience: Duration) {
        // One that has gone meanwhile is missed when the ranks link up.
        let sends = self.connections.iter().map(|it| timeout(patience, it.socket.send(answer)));
        futures::future::join_all(sends).await;
    }

    /// Takes in the next rank that has come for this kind of rendezvous. A rank of another launch is
    /// refused, and the others will call again.
    async fn admit(
        &mut self,
        door: &mut Door<Arrival>,
        launch: &LaunchId,
        newcomers: bool,
    ) -> Result<&PeerInfo> {
        loop {
            let visit = door
                .next()
                .await
                .map_err(|error| Error::system("holding the rendezvous", error))?;
            let Arrival { mut info, is_newcomer, launch: theirs, is_restartable } = visit.request;
            if let Err(refusal) = launch.check(&theirs) {
                // The message fits in the empty socket, so the caller cannot hold the job up.
                let _ = visit.socket.send(&Answer::Err(refusal)).await;
            } else if is_newcomer == newcomers {
                info.ip =
                    visit.from.map(|from| from.ip().to_canonical()).filter(|ip| !ip.is_loopback());
                self.connections.push(Connection { socket: visit.socket, is_restartable });
                return Ok(self.infos.push_mut(info));
            }
        }
    }

    /// Forgets the ranks that have died while they waited, and that their launcher starts again.
    fn forget_restarted(&mut self) {
        let all = self.infos.drain(..).zip(self.connections.drain(..));
        (self.infos, self.connections) =
            all.filter(|(_, it)| !(it.is_restartable && it.socket.is_closed())).unzip();
    }
}

/// Forms a job's first team. Only rank 0 gets the roster here.
pub(crate) async fn meet(meeting: &Meeting, info: &PeerInfo, patience: Duration) -> Answer {
    if info.size == 1 {
        return Ok(Some(Roster { team: info.identity, infos: vec![info.clone()] }));
    }
    if info.rank != 0 {
        return visit(meeting, info, false, patience).await;
    }
    let failed = |error| Error::system(format_args!("listening on {}", meeting.holding()), error);
    let opening = async {
        loop {
            match Door::open(&meeting.holding()) {
                Err(error) if error.kind() == AddrInUse => {}
                opened => return opened.map(Some),
            }
            match meeting.address.dial().await {
                // Some program's outgoing connection has the port, and may soon be done.
                Err(error) if error.kind() == ConnectionRefused => sleep(LONGEST_PAUSE).await,
                _ => return Ok(None),
            }
        }
    };
    let in_use = |_| Err(rustix::io::Errno::ADDRINUSE.into());
    let Some(door) = timeout(patience, opening).await.unwrap_or_else(in_use).map_err(failed)?
    else {
        // If another rank 0 holds the rendezvous, that one will say what is wrong.
        return visit(meeting, info, false, patience).await;
    };
    let mut visitors = Visitors::default();
    let roster = gather(door, &meeting.launch, info, &mut visitors, patience).await;
    visitors.answer(&roster.as_ref().map(|_| None).map_err(Error::clone), patience).await;
    roster.map(Some)
}

/// Closes the door before anyone is answered, so that the address is free for the next team.
async fn gather(
    mut door: Door<Arrival>,
    launch: &LaunchId,
    own: &PeerInfo,
    visitors: &mut Visitors,
    patience: Duration,
) -> Result<Roster> {
    let mut infos = BTreeMap::from([(0, own.clone())]);
    let mut expiry = std::pin::pin!(expiry(patience));
    while infos.len() < own.size {
        let info = tokio::select! {
            info = visitors.admit(&mut door, launch, false) => info?,
            () = &mut expiry => {
                return Err(late((0..own.size).filter(|it| !infos.contains_key(it)).collect(), patience));
            }
        };
        let PeerInfo { rank, size, .. } = *info;
        if size != own.size || rank >= size {
            let problem = format!("it is {} on rank 0 but {size} on rank {rank}", own.size);
            return Err(Error::config("WORLD_SIZE", problem));
        }
        if infos.insert(rank, info.clone()).is_some() || infos.len() == own.size {
            visitors.forget_restarted();
            infos = by_rank([own].into_iter().chain(&visitors.infos))?;
        }
    }
    let infos = Vec::from_iter(infos.into_values());
    PeerInfo::check_terms(&infos)?;
    Ok(Roster { team: own.identity, infos })
}

/// Fails if two processes claim one rank.
fn by_rank<'a>(infos: impl Iterator<Item = &'a PeerInfo>) -> Result<BTreeMap<usize, PeerInfo>> {
    let mut ranks = BTreeMap::new();
    for info @ PeerInfo { rank, .. } in infos {
        if let Some(twin) = ranks.insert(*rank, info.clone()) {
            let [one, other] =
                [&twin, info].map(|it| format!("process {} on {}", it.pid, it.hostname));
            let problem = format!("both {one} and {other} claim rank {rank}. Give each its own");
            return Err(Error::config("RANK", problem));
        }
    }
    Ok(ranks)
}

/// Holds the rendezvous again, until `most` newcomers have come or `patience` has run out.
pub(crate) async fn receive_newcomers(
    meeting: &Meeting,
    own: &PeerInfo,
    most: usize,
    patience: Duration,
) -> Result<Visitors> {
    let listening =
        |error| Error::system(format_args!("listening on {}", meeting.holding()), error);
    let mut door = Door::open(&meeting.holding()).map_err(listening)?;
    let (mut admitted, mut expiry) = (Visitors::default(), std::pin::pin!(expiry(patience)));
    while admitted.infos.len() < most {
        let info = tokio::select! {
            info = admitted.admit(&mut door, &meeting.launch, true) => info?,
            () = &mut expiry => break,
        };
        if let Err(error) = PeerInfo::check_terms(&[own.clone(), info.clone()]) {
            let refused = Visitors {
                connections: Vec::from_iter(admitted.connections.pop()),
                infos: Vec::new(),
            };
            admitted.infos.pop();
            refused.answer(&Err(error), patience).await;
        }
    }
    Ok(admitted)
}

/// Calls until the rendezvous is open, then waits there.
pub(crate) async fn visit(
    meeting: &Meeting,
    info: &PeerInfo,
    is_newcomer: bool,
    patience: Duration,
) -> Answer {
    let (launch, is_restartable) = (meeting.launch.clone(), meeting.is_restartable);
    let arrival = Arrival { info: info.clone(), is_newcomer, launch, is_restartable };
    let (start, mut expiry) = (Instant::now(), std::pin::pin!(expiry(patience)));
    loop {
        let dialled = tokio::select! {
            biased;
            () = &mut expiry => break,
            dialled = meeting.address.dial() => dialled,
        };
        match dialled {
            Ok(socket) => {
                // The holder's own patience began earlier, so it answers first, with the names.
                let answer = async { socket.send(&arrival).await.and(socket.receive().await) };
                match timeout(patience.saturating_add(Duration::from_secs(1)), answer).await {
                    Ok(Ok(answer)) => return answer,
                    Ok(Err(_)) => {}
                    Err(_) => break,
                }
            }
            Err(error) if error.kind() == PermissionDenied || is_shortage(&error) => {
                let operation =
                    format_args!("connecting rank {} to {}", info.rank, meeting.address);
                return Err(Error::system(operation, error));
            }
            Err(_) => {}
        }
        sleep((start.elapsed() / 4).min(LONGEST_PAUSE)).await;
    }
    if !is_newcomer {
        return Err(late(vec![0], patience));
    }
    Err(Error::late(vec![0], "joining a team that calls `grow`", patience, "UNISONO_DEADLINE"))
}

pub(crate) fn late(ranks: Vec<usize>, waited: Duration) -> Error {
    Error::late(ranks, "connecting", waited, "UNISONO_TIMEOUT")
}
