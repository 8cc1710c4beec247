//! Calling a rank on another host, when there is first something for it.

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use super::doors::{Request, Shared, door_of};
use super::linking::{listen, lost};
use crate::bootstrap::socket::is_shortage;
use crate::bootstrap::{Link, PeerId, PeerInfo, Socket};
use crate::error::Error;
use crate::fault::Loss;
use crate::team::{RankContext, Reply};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Calls each peer whose identity is sent, for as long as there is a sender.
pub(super) fn start_caller(engine: &Shared, context: &RankContext) -> UnboundedSender<PeerId> {
    let ((caller, mut wanted), engine) = (unbounded_channel(), engine.clone());
    context.spawn(async move {
        while let Some(identity) = wanted.recv().await {
            let context = &engine.lock().state;
            if let Some(peer) = context.peer(identity) {
                context.spawn(call(engine.clone(), peer.info.clone()));
            }
        }
    });
    caller
}

/// It has no time limit: whoever waits for the peer finds it silent in due course.
async fn call(engine: Shared, info: PeerInfo) {
    let is_wanted =
        |context: &RankContext| context.peer(info.identity).is_some_and(|it| it.is_being_called());
    let vanish = |reason: String| {
        engine.update(|context| {
            if is_wanted(context) {
                context.lose(info.identity, Loss::Reset, reason);
            }
        })
    };
    let has_ended = || vanish("its process has ended, or has left the job".into());
    let mut pause = FIRST_PAUSE;
    while is_wanted(&engine.lock().state) {
        match ring(&engine, &info).await {
            Ok((socket, Reply::Linked)) => {
                let link = Link::new(socket);
                engine.update(|context| context.attach(info.identity, &link));
                return listen(engine, link, info).await;
            }
            Ok((_, Reply::NotNow)) => {}
            Ok((_, Reply::WrongRank)) => has_ended(),
            Err(error) => match (error.kind(), error.raw_os_error()) {
                (ErrorKind::ConnectionRefused, _) => has_ended(),
                // Whoever has its door does not pass the greeting.
                (ErrorKind::PermissionDenied, None) => {
                    let reason = error.to_string();
                    engine.lock().state.note_linking(Err(lost(&info, error)));
                    vanish(reason);
                }
                _ if is_shortage(&error) => engine.update(|context| {
                    let action = format!("connecting rank {}", context.info.borrow().rank);
                    context.fail_to_link(Error::system(action, error));
                }),
                _ => engine
                    .lock()
                    .executor
                    .log
                    .debug(|| format!("cannot reach rank {}: {error}", info.rank)),
            },
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

async fn ring(engine: &Shared, info: &PeerInfo) -> io::Result<(Socket, Reply)> {
    let from = engine.lock().state.info.borrow().clone().into();
    let socket = door_of(engine, info)?.dial().await?;
    socket.send(&Request::Call { from, to: info.identity }).await?;
    let reply = socket.receive().await?;
    Ok((socket, reply))
}

pub(super) async fn answer(engine: Shared, socket: Socket, from: PeerInfo, to: PeerId) {
    let link = Link::new(socket);
    if engine.update(|context| context.take_call(&from, to, &link)) {
        listen(engine, link, from).await;
    }
}
