//! The exchange of cards: one rank holds the rendezvous, and the others visit it.

use std::io::ErrorKind::{AddrInUse, ConnectionRefused, PermissionDenied};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::socket::is_shortage;
use super::{Card, Door, Meeting, Socket};
use crate::error::{Error, Result};

/// Between two tries to reach the rendezvous.
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// A team's members in rank order, and its name.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub team: u64,
    pub cards: Vec<Card>,
}

/// What a visitor is told. `None` means that all have come, and the roster will reach its door.
type Answer = Result<Option<Roster>>;

#[derive(Serialize, Deserialize)]
struct Arrival {
    card: Card,
    is_newcomer: bool,
}

/// Ranks that have come and wait for their answer.
#[derive(Default)]
pub(crate) struct Visitors {
    pub cards: Vec<Card>,
    sockets: Vec<Socket>,
}

impl Visitors {
    pub async fn answer(self, answer: &Answer, patience: Duration) {
        // One that has gone meanwhile is missed when the ranks link up.
        let sends = self.sockets.iter().map(|socket| timeout(patience, socket.send(answer)));
        futures::future::join_all(sends).await;
    }

    /// Takes in the next rank that has come for this kind of rendezvous. The others will call again.
    async fn admit(&mut self, door: &mut Door<Arrival>, newcomers: bool) -> Result<&Card> {
        loop {
            let visit = door
                .next()
                .await
                .map_err(|error| Error::system("holding the rendezvous", error))?;
            let Arrival { mut card, is_newcomer } = visit.request;
            if is_newcomer == newcomers {
                card.ip =
                    visit.from.map(|from| from.ip().to_canonical()).filter(|ip| !ip.is_loopback());
                self.sockets.push(visit.socket);
                return Ok(self.cards.push_mut(card));
            }
        }
    }
}

/// Forms a job's first team. Only rank 0 gets the roster here.
pub(crate) async fn meet(meeting: &Meeting, card: &Card, patience: Duration) -> Answer {
    if card.size == 1 {
        return Ok(Some(Roster { team: card.identity, cards: vec![card.clone()] }));
    }
    if card.rank != 0 {
        return visit(meeting, card, false, patience).await;
    }
    let start = Instant::now();
    let door = loop {
        let error = match Door::open(&meeting.holding()) {
            Ok(door) => break door,
            Err(error) => error,
        };
        let Some(left) =
            patience.checked_sub(start.elapsed()).filter(|_| error.kind() == AddrInUse)
        else {
            return Err(Error::system(format_args!("listening on {}", meeting.holding()), error));
        };
        match timeout(left, meeting.address.dial()).await {
            // Some program's outgoing connection has the port, and may soon be done.
            Ok(Err(error)) if error.kind() == ConnectionRefused => sleep(LONGEST_PAUSE).await,
            Err(_) => {}
            // If it is another rank 0, that one will tell both.
            Ok(_) => return visit(meeting, card, false, patience).await,
        }
    };
    let mut visitors = Visitors::default();
    let roster = gather(door, card, &mut visitors, patience).await;
    visitors.answer(&roster.as_ref().map(|_| None).map_err(Error::clone), patience).await;
    roster.map(Some)
}

/// Closes the door before anyone is answered, so that the address is free for the next team.
async fn gather(
    mut door: Door<Arrival>,
    own: &Card,
    visitors: &mut Visitors,
    patience: Duration,
) -> Result<Roster> {
    let mut cards = vec![None; own.size];
    cards[0] = Some(own.clone());
    let mut expiry = std::pin::pin!(sleep(patience));
    for _ in 1..own.size {
        let card = tokio::select! {
            card = visitors.admit(&mut door, false) => card?,
            () = &mut expiry => {
                return Err(late((0..own.size).filter(|&rank| cards[rank].is_none()).collect(), patience));
            }
        };
        let Card { rank, size, .. } = *card;
        if size != own.size || rank >= size {
            let problem = format!("it is {} on rank 0 but {size} on rank {rank}", own.size);
            return Err(Error::config("WORLD_SIZE", problem));
        }
        if let Some(twin) = cards[rank].replace(card.clone()) {
            let [one, other] =
                [&twin, card].map(|it| format!("process {} on {}", it.pid, it.hostname));
            let problem = format!("both {one} and {other} claim rank {rank}. Give each its own");
            return Err(Error::config("RANK", problem));
        }
    }
    let cards: Vec<_> = cards.into_iter().flatten().collect();
    Card::check_terms(&cards)?;
    Ok(Roster { team: own.identity, cards })
}

/// Holds the rendezvous again, until `most` newcomers have come or `patience` has run out.
pub(crate) async fn receive_newcomers(
    meeting: &Meeting,
    own: &Card,
    most: usize,
    patience: Duration,
) -> Result<Visitors> {
    let listening =
        |error| Error::system(format_args!("listening on {}", meeting.holding()), error);
    let mut door = Door::open(&meeting.holding()).map_err(listening)?;
    let (mut admitted, mut expiry) = (Visitors::default(), std::pin::pin!(sleep(patience)));
    while admitted.cards.len() < most {
        let card = tokio::select! {
            card = admitted.admit(&mut door, true) => card?,
            () = &mut expiry => break,
        };
        if let Err(error) = Card::check_terms(&[own.clone(), card.clone()]) {
            let refused =
                Visitors { sockets: Vec::from_iter(admitted.sockets.pop()), cards: Vec::new() };
            admitted.cards.pop();
            refused.answer(&Err(error), patience).await;
        }
    }
    Ok(admitted)
}

/// Calls until the rendezvous is open, then waits there.
pub(crate) async fn visit(
    meeting: &Meeting,
    card: &Card,
    is_newcomer: bool,
    patience: Duration,
) -> Answer {
    let (start, arrival) = (Instant::now(), Arrival { card: card.clone(), is_newcomer });
    while let Some(left) = patience.checked_sub(start.elapsed()) {
        match timeout(left, meeting.address.dial()).await {
            Ok(Ok(socket)) => {
                // The holder's own patience began earlier, so it answers first, with the names.
                let answer = async { socket.send(&arrival).await.and(socket.receive().await) };
                if let Ok(Ok(answer)) =
                    timeout(patience.saturating_add(Duration::from_secs(1)), answer).await
                {
                    return answer;
                }
            }
            Ok(Err(error)) if error.kind() == PermissionDenied || is_shortage(&error) => {
                let operation =
                    format_args!("connecting rank {} to {}", card.rank, meeting.address);
                return Err(Error::system(operation, error));
            }
            _ => {}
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
