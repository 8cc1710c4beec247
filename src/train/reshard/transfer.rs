//! Running a [`Plan`], with a bounded number of staging buffers.
//!
//! Each rank first sends its requests to the ranks that they are for. The data then moves in shifts:
//! a rank sends all it has for the next rank, then for the one after that, and so on, while it
//! receives in the mirrored order. So the unfinished message with the smallest shift is always among
//! the first of both its sender and its receiver, and a small window cannot deadlock.

use std::ops::Range;

use futures::stream::FuturesOrdered;
use futures::{StreamExt, TryFutureExt};

use super::plan::{Message, Plan};
use super::{Moved, Target};
use crate::permute::bounds::{copy, volume};
use crate::{Comm, Result};

/// How many messages a rank has under way in each direction.
const WINDOW: usize = 4;
const REQUESTS: u64 = 0;
const DATA: u64 = 1;

/// A row-major array that is being filled: its bytes, and its box.
pub(in crate::train) type Array<'a> = (&'a mut [u8], &'a [Range<usize>]);

/// Fills `targets`, and serves the other ranks. Collective, in a team that only the library uses.
/// `read(block, region, array)` copies a region of a block that this rank holds into an array.
pub(in crate::train) async fn transfer(
    team: &mut Comm,
    Plan(mut needed): Plan,
    targets: &mut [Target<'_>],
    mut read: impl FnMut(usize, &[Range<usize>], Array<'_>),
) -> Result<Moved> {
    let (rank, size) = (team.rank(), team.size());
    let own = needed.remove(&rank).unwrap_or_default();
    let asks = Vec::from_iter((0..size).map(|peer| u8::from(needed.contains_key(&peer))));
    let (_, is_asked) = team.alltoall(asks, vec![0; size]).await?;
    for (&peer, messages) in &needed {
        // A failure of the send also shows in the receives of the data.
        drop(team.send_value(messages, peer, REQUESTS));
    }
    let mut outgoing = Vec::new();
    for peer in (1..size).map(|shift| (rank + shift) % size).filter(|&it| is_asked[it] != 0) {
        let messages: Vec<Message> = team.recv_value(peer, REQUESTS).await?;
        outgoing.extend(messages.into_iter().map(|message| (peer, message)));
    }
    let mut incoming = Vec::new();
    for peer in (1..size).map(|shift| (rank + size - shift) % size) {
        incoming.extend(needed.remove(&peer).into_iter().flatten().map(|message| (peer, message)));
    }
    let total = |list: &[(usize, Message)]| list.iter().map(|it| len(&it.1) as u64).sum();
    let moved = Moved { sent: total(&outgoing), received: total(&incoming) };

    let (mut outgoing, mut incoming) = (outgoing.into_iter(), incoming.into_iter());
    let (mut sends, mut receives) = (FuturesOrdered::new(), FuturesOrdered::new());
    let mut spare = Vec::new();
    loop {
        for (peer, message) in incoming.by_ref().take(WINDOW - receives.len()) {
            let receive = team.recv(staging(&mut spare, &message), peer, DATA);
            receives.push_back(receive.map_ok(|buffer| (buffer, message)));
        }
        for (peer, message) in outgoing.by_ref().take(WINDOW - sends.len()) {
            let mut buffer = staging(&mut spare, &message);
            let mut rest = &mut buffer[..];
            for it in &message {
                let bytes = rest.split_off_mut(..it.bytes).expect("the buffer holds the message");
                read(it.block, &it.region, (bytes, &it.region));
            }
            sends.push_back(team.send(buffer, peer, DATA));
        }
        tokio::select! {
            Some(sent) = sends.next() => spare.push(sent?),
            Some(received) = receives.next() => {
                let (buffer, message) = received?;
                unpack(&buffer, &message, targets);
                spare.push(buffer);
            }
            else => break,
        }
    }
    for request in own.into_iter().flatten() {
        read(request.block, &request.region, array_of(&mut targets[request.target]));
    }
    Ok(moved)
}

fn len(message: &Message) -> usize {
    message.iter().map(|request| request.bytes).sum()
}

fn staging(spare: &mut Vec<Vec<u8>>, message: &Message) -> Vec<u8> {
    let mut buffer = spare.pop().unwrap_or_default();
    buffer.reserve_exact(len(message).saturating_sub(buffer.len()));
    buffer.resize(len(message), 0);
    buffer
}

fn unpack(mut buffer: &[u8], message: &Message, targets: &mut [Target<'_>]) {
    for it in message {
        let bytes = buffer.split_off(..it.bytes).expect("the buffer holds the message");
        let width = it.bytes / volume(&it.region);
        copy(&it.region, (bytes, &it.region), array_of(&mut targets[it.target]), width);
    }
}

fn array_of<'a>(target: &'a mut Target<'_>) -> Array<'a> {
    (target.bytes, target.typed.part.bounds().expect("only a part with a box is requested"))
}
