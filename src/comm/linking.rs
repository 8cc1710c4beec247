//! Making peers of ranks whose cards are known. All of it runs on the helper.

use std::io;
use std::io::ErrorKind::{ConnectionRefused, ConnectionReset, UnexpectedEof};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use futures::future::RemoteHandle;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::bootstrap::rendezvous::late;
use crate::bootstrap::{Address, Card, Door, Link, Meeting, Socket};
use crate::engine::{Doorbell, Engine};
use crate::error::{Error, Result};
use crate::shm::Introduction;
use crate::sys::Segment;
use crate::team::{Line, Loss, Offer, SharedOffer, World};

type Shared = Arc<Engine<World>>;

/// How many links a rank makes at once.
const AT_ONCE: usize = 32;
/// How long a machine gets to say that a door has gone.
const KNOCK: Duration = Duration::from_millis(500);

/// What a visitor to a rank's door wants.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Link(Box<Card>),
    Report,
}

/// An [`Offer`] on the wire. The descriptors of a shared one follow it.
#[derive(Serialize, Deserialize)]
enum Terms {
    Shared(Introduction),
    Ucx(Vec<u8>),
}

/// Opens a door, and answers it for as long as the world lasts. Returns its port, if it has one.
pub(super) fn keep_door(engine: &Shared, address: &Address) -> Result<Option<u16>> {
    let mut door = Door::open(address)
        .map_err(|error| Error::system(format_args!("listening on {address}"), error))?;
    let (port, engine_for_door) = (door.port(), engine.clone());
    engine.lock().state.spawn(async move {
        let engine = engine_for_door;
        loop {
            match door.next().await {
                Ok(visit) => {
                    engine.lock().state.spawn(answer(engine.clone(), visit.socket, visit.request))
                }
                Err(error) => {
                    engine
                        .lock()
                        .state
                        .note_linking(Err(Error::system("taking a connection", error)));
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    });
    Ok(port)
}

async fn answer(engine: Shared, socket: Socket, request: Request) {
    match request {
        Request::Link(card) => {
            let linked = link(&engine, socket, *card).await;
            engine.lock().state.note_linking(linked);
        }
        Request::Report => {
            let report = engine.lock().state.report();
            let _ = socket.send(&report).await;
        }
    }
}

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

/// Dials the ranks after this one, and waits for those before it. So a running team learns at once
/// of a newcomer that has died. Ranks that are peers already stay so.
pub(super) async fn link_all(
    engine: &Shared,
    cards: &[Card],
    meeting: Option<&Meeting>,
    patience: Duration,
) -> Result<()> {
    let (own, mut news) =
        engine.update(|world| (world.card.borrow().clone(), world.linking.subscribe()));
    let is_missing = |card: &Card| {
        card.identity != own.identity && engine.lock().state.peer(card.identity).is_none()
    };
    let later = cards.iter().skip_while(|card| card.identity != own.identity);
    let dials: Vec<_> = later
        .filter(|card| is_missing(card))
        .map(|card| dial(engine, &own, card, meeting))
        .collect();
    let linking = async {
        stream::iter(dials).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        for card in cards {
            while is_missing(card) {
                news.borrow_and_update().clone()?;
                let _ = news.changed().await;
            }
        }
        Ok(())
    };
    let missing = || (0..cards.len()).filter(|&rank| is_missing(&cards[rank])).collect();
    timeout(patience, linking).await.unwrap_or_else(|_| Err(late(missing(), patience)))
}

fn door_of(card: &Card, own: &Card, meeting: Option<&Meeting>) -> Option<Address> {
    match card.machine == own.machine {
        true => Some(Address::of_rank(card)),
        false => meeting?.door_of(card),
    }
}

async fn dial(engine: &Shared, own: &Card, card: &Card, meeting: Option<&Meeting>) -> Result<()> {
    let address = door_of(card, own, meeting)
        .ok_or_else(|| lost(card, io::ErrorKind::AddrNotAvailable.into()))?;
    let socket = address.dial().await.map_err(|error| lost(card, error))?;
    socket.send(&Request::Link(own.clone().into())).await.map_err(|error| lost(card, error))?;
    link(engine, socket, card.clone()).await
}

/// The same on both ends: exchange offers, then pass on whatever the peer says until it has gone.
async fn link(engine: &Shared, socket: Socket, card: Card) -> Result<()> {
    let offer = engine.update(|world| world.offer_to(&card));
    let theirs = exchange(&socket, &offer).await;
    let theirs = offer.and(theirs.map_err(|error| lost(&card, error)))??;
    let (link, identity) = (Link::new(socket), card.identity);
    engine.update(|world| {
        world.add_peer(card.clone(), Line::Link(link.clone()), theirs)?;
        let engine = engine.clone();
        world.spawn(async move {
            let error =
                link.run(|message| engine.update(|world| world.receive(identity, message))).await;
            let door = engine.update(|world| {
                door_of(&card, &world.card.borrow(), world.meeting.borrow().as_ref())
            });
            let loss = diagnose(&error, door).await;
            let reason = match loss {
                Loss::Ended | Loss::Reset => "its process ended without closing its Comm".into(),
                Loss::Silent => format!("the connection to it broke ({error})"),
            };
            engine.update(|world| world.lose(identity, loss, reason));
        });
        Ok(())
    })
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
    let terms = offer.as_ref().map(|offer| match offer {
        Offer::Shared(offer) => Terms::Shared(offer.introduction),
        Offer::Ucx(address) => Terms::Ucx(address.clone()),
    });
    socket.send(&terms).await?;
    if let Ok(Offer::Shared(SharedOffer { segment, doorbell, .. })) = offer {
        socket.send_descriptors([segment.as_fd(), doorbell.0.as_fd()]).await?;
    }
    Ok(match socket.receive::<Result<Terms>>().await? {
        Ok(Terms::Shared(introduction)) => {
            let [segment, doorbell] = socket.receive_descriptors().await?;
            let (segment, doorbell) = (Segment::open(segment).into(), Doorbell(doorbell).into());
            Ok(Offer::Shared(SharedOffer { segment, doorbell, introduction }))
        }
        Ok(Terms::Ucx(address)) => Ok(Offer::Ucx(address)),
        Err(error) => Err(error),
    })
}

fn lost(card: &Card, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EMFILE) => Error::system("connecting", error),
        _ => Error::PeerLost {
            rank: card.rank,
            operation: "connecting".into(),
            reason: error.to_string(),
        },
    }
}
