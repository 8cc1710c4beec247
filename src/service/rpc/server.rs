//! The server's side of a remote call.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures::future::abortable;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handlers::{self, CallId};
use super::protocol::{self, Procedure, Reply, Request, Sending};
use crate::api::{Address, encoding};
use crate::engine::{panic_text, yield_now};
use crate::error::Error;
use crate::p2p::Delivery;

/// A stream whose replies are always ready lets the server's other work run after so many.
const REPLIES_IN_A_TURN: usize = 32;

/// Runs `handler` for each request. It gives the replies, each with whether it is known to be the last.
pub(super) async fn serve<Q, R, S>(
    procedure: Arc<Procedure>,
    mut handler: impl FnMut(usize, Q) -> S,
) where
    Q: DeserializeOwned,
    R: Serialize,
    S: Stream<Item = (R, bool)>,
{
    let mut running = FuturesUnordered::new();
    let (mut changes, mut next_request) = (procedure.job.later_changes(), None);
    poll_fn(|cx| {
        loop {
            // Handlers come first, because waiting for a request spins for a moment.
            while let Poll::Ready(Some(_)) = running.poll_next_unpin(cx) {}
            let receive = || procedure.job.recv(procedure.address, None);
            let Poll::Ready(request) = next_request.get_or_insert_with(receive).poll_unpin(cx)
            else {
                break;
            };
            next_request = None;
            let Ok(request) = request else { return Poll::Ready(()) };
            let Some((mut responder, query)) = accept::<Q>(&procedure, request) else { continue };
            let call = responder.call;
            match catch_unwind(AssertUnwindSafe(|| handler(call.rank, query))) {
                Ok(replies) => {
                    let (answering, abort) = abortable(responder.answer(replies));
                    handlers::insert(call, abort);
                    running.push(answering);
                }
                Err(panic) => responder.fail(format!("it panicked ({})", panic_text(&*panic))),
            }
        }
        while !running.is_empty()
            && let Poll::Ready(Some(change)) = changes.poll_next_unpin(cx)
        {
            handlers::cancel_orphans(&procedure.job, change.rank());
        }
        Poll::Pending
    })
    .await;
}

/// Returns the query of a new call that needs a handler. Any other request is dealt with here.
fn accept<Q: DeserializeOwned>(
    procedure: &Arc<Procedure>,
    request: Delivery,
) -> Option<(Responder, Q)> {
    let (Procedure { job, types, .. }, rank) = (&**procedure, request.receipt.source);
    let (Request { caller, reply_tag, is_cancellation }, query) =
        postcard::take_from_bytes(&request.allocated).ok()?;
    let call = CallId { server: job.identity(), rank, caller, reply_tag };
    if is_cancellation {
        handlers::cancel(call);
        return None;
    }
    // If the caller has gone, nobody would take the reply, and nobody would cancel the handler.
    job.holder_of(rank).filter(|&holder| holder == caller)?;
    let address = Address { tag: reply_tag, ..procedure.address };
    let mut responder = Responder { procedure: procedure.clone(), call, address, is_over: false };
    if !encoding::sent_name(query).is_some_and(|sent| encoding::are_alike(sent, types)) {
        responder.finish(&Reply::WrongTypes(types.clone()));
        return None;
    }
    let query = encoding::decode(query, types).map_err(|error| responder.fail(error.to_string()));
    Some((responder, query.ok()?))
}

/// The duty to answer one call. If it is dropped before the last reply, the caller gets an error.
struct Responder {
    procedure: Arc<Procedure>,
    call: CallId,
    address: Address,
    is_over: bool,
}

impl Responder {
    async fn answer<R: Serialize>(mut self, replies: impl Stream<Item = (R, bool)>) {
        let encode = |(reply, is_last): (R, bool)| {
            (encoding::encode(protocol::begin(&Reply::Value { is_last }), "", &reply), is_last)
        };
        let mut replies = pin!(AssertUnwindSafe(replies.map(encode)).catch_unwind());
        let mut sent = 0;
        while !self.is_over {
            sent += 1;
            if sent % REPLIES_IN_A_TURN == 0 {
                yield_now().await;
            }
            let (message, is_last) = match replies.next().await {
                Some(Ok((Ok(message), is_last))) => (message, is_last),
                Some(Ok((Err(problem), _))) => return self.fail(problem),
                Some(Err(panic)) => {
                    return self.fail(format!("it panicked ({})", panic_text(&*panic)));
                }
                None => return self.finish(&Reply::End),
            };
            let mut sending =
                Sending::start(&self.procedure.job, self.address, self.call.rank, message);
            match sending.op.as_mut().expect("the send has just started").await {
                Ok(()) => self.is_over = is_last,
                Err(error @ Error::TooLarge { .. }) => self.fail(error.to_string()),
                // The caller has gone, or this rank has.
                Err(_) => self.is_over = true,
            }
        }
    }

    fn fail(&mut self, reason: String) {
        self.finish(&Reply::Failed(reason));
    }

    fn finish(&mut self, reply: &Reply) {
        self.is_over = true;
        drop(protocol::send(
            &self.procedure.job,
            self.address,
            self.call.rank,
            protocol::begin(reply),
        ));
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        // A cancellation takes the entry out, and then nobody waits for an answer.
        if handlers::remove(self.call) && !self.is_over {
            self.fail("its rank has stopped serving".into());
        }
    }
}
