//! Making peers of ranks whose cards are known. All of it runs on the helper.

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
use crate::bootstrap::{Address, Card, Link, Socket};
use crate::engine::Doorbell;
use crate::error::{Error, Rank, Result};
use crate::sys::Segment;
use crate::team::{Line, Loss, Offer, World};

/// How many links a rank makes at once.
const AT_ONCE: usize = 32;
/// How long a machine gets to say that a door has gone.
const KNOCK: Duration = Duration::from_millis(500);

/// Runs `work` where sockets work. Dropping the handle cancels it.
pub(super) fn on_helper<F>(world: &World, work: impl FnOnce(Shared) -> F) -> RemoteHandle<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let engine = world.engine.upgrade().expect("the world is reached through its engine");
    let (work, result) = work(engine.clone()).remote_handle();
    // An operation that awaits the result sees it in the next pass.
    world.spawn(work.map(move |()| engine.update(|_| ())));
    result
}

/// Makes a peer of each rank, and links up with its host's and with the `called` ones.
///
/// On a host it dials the ranks after this one, and waits for those before it. So a running team
/// learns at once of a newcomer that has died. Ranks that are peers already stay so.
pub(super) async fn link_up(
    engine: &Shared,
    cards: &[Card],
    called: Vec<usize>,
    patience: Duration,
) -> Result<()> {
    let (own, mut news, near) = engine.update(|world| {
        world.add_remotes(cards, &start_caller(engine, world))?;
        called.iter().flat_map(|&rank| world.peer(cards[rank].identity)).for_each(|it| it.call());
        let near = (0..cards.len()).filter(|&rank| world.is_neighbour(&cards[rank]));
        let own = world.card.borrow().clone();
        Ok::<_, Error>((own, world.linking.subscribe(), Vec::from_iter(near)))
    })?;
    let is_missing = |&rank: &usize| {
        let (identity, world) = (cards[rank].identity, &engine.lock().state);
        identity != own.identity && world.peer(identity).is_none_or(|peer| peer.is_yet_to_meet())
    };
    let later = near.iter().copied().skip_while(|&rank| cards[rank].identity != own.identity);
    let dials = Vec::from_iter(later.filter(is_missing).map(|it| dial(engine, &own, &cards[it])));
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
            engine.update(|world| world.lose(cards[rank].identity, Loss::Silent, reason));
        }
        Err(late(missing, patience))
    })
}

async fn dial(engine: &Shared, own: &Card, card: &Card) -> Result<()> {
    let socket = Address::of_rank(card).dial().await.map_err(|error| lost(card, error))?;
    socket.send(&Request::Share(own.clone().into())).await.map_err(|error| lost(card, error))?;
    share(engine, socket, card.clone()).await
}

/// The same on both ends: exchange shared memory, then listen.
pub(super) async fn share(engine: &Shared, socket: Socket, card: Card) -> Result<()> {
    let offer = engine.update(|world| world.offer_to(&card));
    let theirs = exchange(&socket, &offer).await;
    let theirs = offer.and(theirs.map_err(|error| lost(&card, error)))??;
    let link = Link::new(socket);
    engine.update(|world| {
        world.add_neighbour(card.clone(), Line::Link(link.clone()), theirs)?;
        world.spawn(listen(engine.clone(), link, card));
        Ok(())
    })
}

/// Passes on whatever a peer says until it has gone.
pub(super) async fn listen(engine: Shared, link: Arc<Link>, card: Card) {
    let deliver = |message| engine.update(|world| world.receive(card.identity, message));
    let error = link.run(deliver).await;
    let loss = diagnose(&error, door_of(&engine, &card).ok()).await;
    let reason = match loss {
        Loss::Ended | Loss::Reset => "its process ended without closing its Comm".into(),
        Loss::Silent => format!("the connection to it broke ({error})"),
    };
    engine.update(|world| world.lose(card.identity, loss, reason));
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

pub(super) fn lost(card: &Card, error: io::Error) -> Error {
    match is_shortage(&error) {
        true => Error::system("connecting", error),
        false => Error::lost(Rank { in_team: card.rank, in_job: card.rank }, "connecting", error),
    }
}
