//! What comes through a rank's doors. All of it runs on the progress thread.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{calling, linking};
use crate::bootstrap::rendezvous::{Roster, late};
use crate::bootstrap::timer::timeout;
use crate::bootstrap::{Address, Door, PeerId, PeerInfo, Socket, ancestor_ids};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::team::{RankContext, Report};

pub(super) type Shared = Arc<Engine<RankContext>>;

/// To how many ranks each passes the roster on.
const HEIRS: usize = 8;
/// How long the process that has a rank gets to say so.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(2);

/// What a visitor to a rank's door wants.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// A link, and each other's shared memory.
    Share(Box<PeerInfo>),
    Report,
    /// A link with a rank that counts as another host's.
    Call {
        from: Box<PeerInfo>,
        to: PeerId,
    },
    Roster(Roster),
}

/// Opens a door, and answers it for as long as the rank context lasts. Returns its port, if it has one.
pub(super) fn keep_door(engine: &Shared, address: &Address) -> Result<Option<u16>> {
    let door = Door::open(address)
        .map_err(|error| Error::system(format_args!("listening on {address}"), error))?;
    let port = door.port();
    serve(engine, door);
    Ok(port)
}

/// Marks this process's rank as taken by listening at `address`, for as long as the rank context lasts.
///
/// A program that a rank starts inherits the rank's variables. At the rendezvous it would wait in vain,
/// or fail the job as a second claim to the rank, so it is refused here. An unrelated process that
/// comes before the team has formed does go on to the rendezvous: the two may belong to jobs that
/// nothing tells apart, and then neither must form. The same process may connect again.
pub(super) async fn claim_rank(engine: &Shared, address: &Address) -> Result<()> {
    let owner = async {
        loop {
            match Door::open(address) {
                Ok(door) => serve(engine, door),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    if let Ok(report) = ask_for_report(address).await {
                        return Ok(Some(report));
                    }
                    // The owner is ending, and its address is about to be free.
                    sleep(Duration::from_millis(2)).await;
                    continue;
                }
                Err(error) => {
                    return Err(Error::system(format_args!("listening on {address}"), error));
                }
            }
            return Ok(None);
        }
    };
    let owner = timeout(CLAIM_TIMEOUT, owner).await.unwrap_or(Ok(None))?;
    let Some(Report { info: PeerInfo { rank, pid, .. }, teams, .. }) = owner else { return Ok(()) };
    if pid == std::process::id() || (teams.is_empty() && ancestor_ids().all(|it| it != pid)) {
        return Ok(());
    }
    let problem = format!(
        "rank {rank} is taken by process {pid}, whose launcher's variables this process has too. \
         Start it without them, use `Comm::local`, or give its job another name in UNISONO_JOB"
    );
    Err(Error::config("RANK", problem))
}

pub(super) async fn ask_for_report(address: &Address) -> io::Result<Report> {
    let socket = address.dial().await?;
    socket.send(&Request::Report).await?;
    socket.receive().await
}

fn serve(engine: &Shared, mut door: Door<Request>) {
    let engine_for_door = engine.clone();
    engine.lock().state.spawn(async move {
        let engine = engine_for_door;
        loop {
            match door.next().await {
                Ok(visit) => {
                    engine.lock().state.spawn(answer(engine.clone(), visit.socket, visit.request))
                }
                Err(error) => {
                    engine.update(|context| {
                        let rank = context.info.borrow().rank;
                        let action = format!("taking a connection on rank {rank}");
                        context.fail_to_link(Error::system(action, error));
                    });
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    });
}

async fn answer(engine: Shared, socket: Socket, request: Request) {
    match request {
        Request::Share(info) => {
            let linked = linking::share(&engine, socket, *info).await;
            engine.lock().state.note_linking(linked);
        }
        Request::Report => {
            let report = engine.lock().state.report();
            let _ = socket.send(&report).await;
        }
        Request::Call { from, to } => calling::answer(engine, socket, *from, to).await,
        Request::Roster(roster) => drop(engine.lock().state.roster.send_replace(Some(roster))),
    }
}

pub(super) fn door_of(engine: &Shared, info: &PeerInfo) -> io::Result<Address> {
    let context = &engine.lock().state;
    if info.machine == context.info.borrow().machine {
        return Ok(Address::of_rank(info));
    }
    let door = context.meeting.borrow().as_ref().and_then(|meeting| meeting.door_of(info));
    door.ok_or(io::ErrorKind::AddrNotAvailable.into())
}

/// Passes the roster down a tree. If rank 0 gave it to all, its work would grow with the square of
/// the job. The other ranks have none yet, and wait for it.
pub(super) async fn spread_roster(
    engine: &Shared,
    roster: Option<Roster>,
    rank: usize,
    patience: Duration,
) -> Result<Roster> {
    let roster = match roster {
        Some(roster) => roster,
        None => {
            let inbox = engine.lock().state.roster.clone();
            let _ = timeout(patience, inbox.subscribe().wait_for(Option::is_some)).await;
            let giver = rank.saturating_sub(1) / HEIRS;
            inbox.send_replace(None).ok_or_else(|| late(vec![giver], patience))?
        }
    };
    let request = Request::Roster(roster.clone());
    let hand_to = async |info: &PeerInfo| door_of(engine, info)?.dial().await?.send(&request).await;
    let heirs_of = |rank: usize| {
        let heirs = roster.infos.iter().skip(HEIRS * rank + 1).take(HEIRS);
        heirs.map(|info| timeout(patience, hand_to(info)).map(move |handed| (info, handed)))
    };
    let mut handing = FuturesUnordered::from_iter(heirs_of(rank));
    while let Some((heir, handed)) = handing.next().await {
        match handed.map_err(|_| late(vec![heir.rank], patience))? {
            Ok(()) => {}
            // It has died, which the ranks find out when they link up.
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                handing.extend(heirs_of(heir.rank));
            }
            Err(error) => return Err(linking::lost(heir, error)),
        }
    }
    drop(handing);
    Ok(roster)
}
