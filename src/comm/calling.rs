//! Calling a rank on another host, when there is first something for it.

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use super::doors::{Request, Shared, door_of};
use super::linking::{listen, lost};
use crate::bootstrap::socket::is_shortage;
use crate::bootstrap::{Card, Identity, Link, Socket};
use crate::error::Error;
use crate::team::{Loss, Reply, World};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Calls each peer whose identity is sent, for as long as there is a sender.
pub(super) fn start_caller(engine: &Shared, world: &World) -> UnboundedSender<Identity> {
    let ((caller, mut wanted), engine) = (unbounded_channel(), engine.clone());
    world.spawn(async move {
        while let Some(identity) = wanted.recv().await {
            let world = &engine.lock().state;
            if let Some(peer) = world.peer(identity) {
                world.spawn(call(engine.clone(), peer.card.clone()));
            }
        }
    });
    caller
}

/// It has no time limit: whoever waits for the peer finds it silent in due course.
async fn call(engine: Shared, card: Card) {
    let is_wanted =
        |world: &World| world.peer(card.identity).is_some_and(|it| it.is_being_called());
    let vanish = |reason: String| {
        engine.update(|world| {
            if is_wanted(world) {
                world.lose(card.identity, Loss::Reset, reason);
            }
        })
    };
    let has_ended = || vanish("its process has ended, or has left the job".into());
    let mut pause = FIRST_PAUSE;
    while is_wanted(&engine.lock().state) {
        match ring(&engine, &card).await {
            Ok((socket, Reply::Linked)) => {
                let link = Link::new(socket);
                engine.update(|world| world.attach(card.identity, &link));
                return listen(engine, link, card).await;
            }
            Ok((_, Reply::NotNow)) => {}
            Ok((_, Reply::WrongRank)) => has_ended(),
            Err(error) => match (error.kind(), error.raw_os_error()) {
                (ErrorKind::ConnectionRefused, _) => has_ended(),
                // Whoever has its door does not pass the greeting.
                (ErrorKind::PermissionDenied, None) => {
                    let reason = error.to_string();
                    engine.lock().state.note_linking(Err(lost(&card, error)));
                    vanish(reason);
                }
                _ if is_shortage(&error) => engine.update(|world| {
                    let action = format!("connecting rank {}", world.card.borrow().rank);
                    world.fail_to_link(Error::system(action, error));
                }),
                _ => engine
                    .lock()
                    .executor
                    .log
                    .debug(|| format!("cannot reach rank {}: {error}", card.rank)),
            },
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

async fn ring(engine: &Shared, card: &Card) -> io::Result<(Socket, Reply)> {
    let from = engine.lock().state.card.borrow().clone().into();
    let socket = door_of(engine, card)?.dial().await?;
    socket.send(&Request::Call { from, to: card.identity }).await?;
    let reply = socket.receive().await?;
    Ok((socket, reply))
}

pub(super) async fn answer(engine: Shared, socket: Socket, from: Card, to: Identity) {
    let link = Link::new(socket);
    if engine.update(|world| world.take_call(&from, to, &link)) {
        listen(engine, link, from).await;
    }
}
