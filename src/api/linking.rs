//! Making peers of ranks whose peer infos are known. All of it runs on the progress thread.

use std::io;
use std::io::ErrorKind::{ConnectionRefused, ConnectionReset, UnexpectedEof};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{RemoteHandle, try_join};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::calling::start_caller;
use super::doors::{Request, Shared, door_of};
use crate::bootstrap::rendezvous::late;
use crate::bootstrap::socket::is_shortage;
use crate::bootstrap::timer::timeout;
use crate::bootstrap::{Address, Link, PeerInfo, Socket};
use crate::engine::Doorbell;
use crate::error::{Error, Rank, Result};
use crate::fault::Loss;
use crate::os::Segment;
use crate::team::{Line, Offer, RankContext};

/// How many links a rank makes at once.
const AT_ONCE: usize = 32;
/// How long a machine gets to say that a door has gone.
const KNOCK: Duration = Duration::from_millis(500);

/// Runs `work` where sockets work. Dropping the handle cancels it.
pub(super) fn on_progress_thread<F>(
    context: &RankContext,
    work: impl FnOnce(Shared) -> F,
) -> RemoteHandle<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let engine = context.engine.upgrade().expect("the context is reached through its engine");
    let (work, result) = work(engine.clone()).remote_handle();
    // An operation that awaits the result sees it in the next pass.
    context.spawn(work.map(move |()| engine.update(|_| ())));
    result
}

/// Makes a peer of each rank, and links up with its host's and with the `called` ones.
///
/// On a host it dials the ranks after this one, and waits for those before it. So a running team
/// learns at once of a newcomer that has died. Ranks that are peers already stay so.
pub(super) async fn link_up(
    engine: &Shared,
    infos: &[PeerInfo],
    called: Vec<usize>,
    patience: Duration,
) -> Result<()> {
    let (own, mut news, near) = engine.update(|context| {
        context.add_remotes(infos, &start_caller(engine, context))?;
        called.iter().flat_map(|&rank| context.peer(infos[rank].identity)).for_each(|it| it.call());
        let near = (0..infos.len()).filter(|&rank| context.is_shm_peer(&infos[rank]));
        let own = context.info.borrow().clone();
        Ok::<_, Error>((own, context.linking.subscribe(), Vec::from_iter(near)))
    })?;
    let is_missing = |&rank: &usize| {
        let (identity, context) = (infos[rank].identity, &engine.lock().state);
        identity != own.identity && context.peer(identity).is_none_or(|peer| peer.is_yet_to_meet())
    };
    let later = near.iter().copied().skip_while(|&rank| infos[rank].identity != own.identity);
    let dials = Vec::from_iter(later.filter(is_missing).map(|it| dial(engine, &own, &infos[it])));
    let mut needed = [near, called].concat();
    needed.sort();
    needed.dedup();
    let linking = async {
        stream::iter(dials).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        for rank in &needed {
            while is_missing(rank) {
                news.borrow_and_update().clone()?;
                let _ = news.changed().await;
            }
        }
        Ok(())
    };
    timeout(patience, linking).await.unwrap_or_else(|_| {
        let missing = Vec::from_iter(needed.into_iter().filter(is_missing));
        for &rank in &missing {
            let reason = "it did not answer".into();
            engine.update(|context| context.lose(infos[rank].identity, Loss::Silent, reason));
        }
        Err(late(missing, patience))
    })
}

async fn dial(engine: &Shared, own: &PeerInfo, info: &PeerInfo) -> Result<()> {
    let socket = Address::of_rank(info).dial().await.map_err(|error| lost(info, error))?;
    socket.send(&Request::Share(own.clone().into())).await.map_err(|error| lost(info, error))?;
    share(engine, socket, info.clone()).await
}

/// The same on both ends: exchange shared memory, then listen.
pub(super) async fn share(engine: &Shared, socket: Socket, info: PeerInfo) -> Result<()> {
    let offer = engine.update(|context| context.offer_to(&info));
    let theirs = exchange(&socket, &offer).await;
    let theirs = offer.and(theirs.map_err(|error| lost(&info, error)))??;
    let link = Link::new(socket);
    engine.update(|context| {
        context.add_shm_peer(info.clone(), Line::Link(link.clone()), theirs)?;
        context.spawn(listen(engine.clone(), link, info));
        Ok(())
    })
}

/// Passes on whatever a peer says until it has gone.
pub(super) async fn listen(engine: Shared, link: Arc<Link>, info: PeerInfo) {
    let deliver = |message| engine.update(|context| context.receive(info.identity, message));
    let error = link.run(deliver).await;
    let loss = diagnose(&error, door_of(&engine, &info).ok()).await;
    let reason = match loss {
        Loss::Ended | Loss::Reset => "its process ended without closing its Comm".into(),
        Loss::Silent => format!("the connection to it broke ({error})"),
    };
    engine.update(|context| context.lose(info.identity, loss, reason));
}

/// What the end of a link says about the rank at `door`.
async fn diagnose(error: &io::Error, door: Option<Address>) -> Loss {
    match (error.kind(), door) {
        (UnexpectedEof, _) | (ConnectionReset, Some(Address::Unix(_))) => Loss::Ended,
        // Either it died with words unread, or its machine has forgotten a link that was long cut.
        (ConnectionReset, Some(door)) => match timeout(KNOCK, door.dial()).await {
            Ok(Err(error)) if error.kind() == ConnectionRefused => Loss::Reset,
            _ => Loss::Silent,
        },
        _ => Loss::Silent,
    }
}

async fn exchange(socket: &Socket, offer: &Result<Offer>) -> io::Result<Result<Offer>> {
    Ok(try_join(send_offer(socket, offer), receive_offer(socket)).await?.1)
}

async fn send_offer(socket: &Socket, offer: &Result<Offer>) -> io::Result<()> {
    socket.send(&offer.as_ref().map(|offer| offer.introduction)).await?;
    let Ok(Offer { segment, doorbell, .. }) = offer else { return Ok(()) };
    socket.send_descriptors([segment.as_fd(), doorbell.0.as_fd()]).await
}

async fn receive_offer(socket: &Socket) -> io::Result<Result<Offer>> {
    Ok(match socket.receive().await? {
        Ok(introduction) => {
            let [segment, doorbell] = socket.receive_descriptors().await?;
            let (segment, doorbell) = (Segment::open(segment).into(), Doorbell(doorbell).into());
            Ok(Offer { segment, doorbell, introduction })
        }
        Err(error) => Err(error),
    })
}

pub(super) fn lost(info: &PeerInfo, error: io::Error) -> Error {
    match is_shortage(&error) {
        true => Error::system("connecting", error),
        false => Error::lost(Rank { in_team: info.rank, in_job: info.rank }, "connecting", error),
    }
}
