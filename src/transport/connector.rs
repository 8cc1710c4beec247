//! The tasks that make and serve a rank's connections on the progress thread.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{mpsc, watch};

use super::peers::{PeerEvents, Peers};
use crate::bootstrap::{PeerInfo, Request, connect_timeout, listener_of, lost_while_connecting};
use crate::control::timer::timeout;
use crate::control::{self, Address, Channel, Connection, DialError, Inbox, PeerId, Reply, Socket};
use crate::engine::{Engine, State};
use crate::error::{Error, Loss, Result};
use crate::os::socket::is_shortage;

/// How many peers on its host a starting rank dials at once.
const DIALS_AT_ONCE: usize = 32;

/// A handle to a rank's [`Peers`] from outside the engine's lock. `S` is the engine's state.
pub(crate) struct Connector<S>(pub Arc<Engine<S>>);

impl<S: State + PeerEvents> Connector<S> {
    fn update<T: Send>(&self, change: impl FnOnce(&Peers) -> T + Send) -> T {
        self.0.update(|state| change(state.peers()))
    }

    fn listener_of(&self, peer: &PeerInfo) -> Option<Address> {
        self.0.with(|state| {
            listener_of(peer, &state.peers().own_info(), state.peers().addresses.get())
        })
    }

    /// A channel that dials `peer` on first use.
    fn channel_to(&self, peers: &Peers, peer: PeerId) -> Channel {
        let (engine, tasks) = (Arc::downgrade(&self.0), peers.tasks.clone());
        let links = peers.links.clone();
        Channel::new(move || {
            links.update(|count| count + 1);
            tasks.spawn(Self::dial(engine.clone(), peer))
        })
    }

    async fn dial(engine: Weak<Engine<S>>, to: PeerId) {
        let Some(this) = engine.upgrade().map(Connector) else { return };
        let infos = this.update(|peers| Some((peers.own_info(), peers.get(to)?.info.clone())));
        let Some((own, info)) = infos else { return };
        let is_wanted = |peers: &Peers| peers.get(to).is_some_and(|peer| peer.is_dialing());
        let report = |error: io::Error| {
            this.update(|peers| {
                if is_shortage(&error) {
                    let error = Error::system(format_args!("connecting rank {}", own.rank), error);
                    peers.fail_to_connect(peers.get(to).as_deref(), error);
                } else {
                    let log = &peers.transports.resources.executor.log;
                    log.debug(|| format!("cannot reach rank {}: {error}", info.rank));
                }
            })
        };
        let (address, request) =
            (this.listener_of(&info), Request::Connect { from: own.clone().into(), to });
        let dialing = control::dial(address.as_ref(), &request, || this.update(is_wanted), report);
        let reason = match dialing.await {
            Ok(connection) => {
                this.update(|peers| {
                    peers.get(to).inspect(|peer| peer.channel.note_dialed());
                    peers.attach(to, &connection)
                });
                return this.serve(&connection, &info).await;
            }
            Err(DialError::Unwanted) => return,
            Err(DialError::PeerEnded) => "its process has ended, or has left the job".into(),
            Err(DialError::Denied(error)) => {
                let reason = error.to_string();
                this.update(|peers| peers.signal(Err(lost_while_connecting(&info, error))));
                reason
            }
        };
        this.update(|peers| {
            // The peer's own dial may have succeeded meanwhile. That connection then tells its fate.
            if is_wanted(peers) {
                peers.lose(to, Loss::Reset, reason);
            }
        });
    }

    /// Answers a [`Request::Connect`], and serves the connection if it is accepted.
    pub async fn accept(&self, socket: Socket, from: &PeerInfo, to: PeerId) {
        let connection = Connection::new(socket);
        let is_accepted = self.update(|peers| {
            let reply = peers.reply_to(from, to, self.channel_to(peers, from.identity));
            reply.send(&connection);
            if reply == Reply::Accepted {
                peers.attach(from.identity, &connection);
            }
            reply == Reply::Accepted
        });
        if is_accepted {
            self.serve(&connection, from).await;
        }
    }

    /// Delivers the peer's messages until the connection ends.
    async fn serve(&self, connection: &Connection, peer: &PeerInfo) {
        let deliver = |message| self.update(|peers| peers.deliver(peer.identity, message));
        let (loss, reason) = connection.run(self.listener_of(peer), deliver).await;
        self.update(|peers| peers.lose(peer.identity, loss, reason));
    }

    /// Makes a peer of each rank in the member list `infos`. Waits for at most `limit` until this rank
    /// is connected with the ranks in `wanted`, and with those whose transport connects in advance.
    ///
    /// Of the latter it dials those that come after this rank in the list, and waits to be dialed by
    /// the others. Joiners come last, so a running team learns at once of a joiner that has died.
    pub async fn connect_all(
        &self,
        infos: &[PeerInfo],
        wanted: &[usize],
        limit: Duration,
    ) -> Result<()> {
        let (mut needed, mut to_dial) = (Vec::new(), Vec::new());
        let changes = self.update(|peers| {
            let (own, mut is_after_own) = (peers.own_info().identity, false);
            for (rank, info) in infos.iter().enumerate() {
                if info.identity == own {
                    is_after_own = true;
                    continue;
                }
                let peer = peers.add(info, self.channel_to(peers, info.identity))?;
                if peer.is_near() {
                    needed.push(rank);
                    to_dial.extend(is_after_own.then_some(rank));
                } else if wanted.contains(&rank) {
                    needed.push(rank);
                    peer.connect();
                }
            }
            Ok::<_, Error>(peers.changes.subscribe())
        })?;
        let connecting = async {
            let dials = stream::iter(to_dial).map(|rank| {
                self.update(|peers| {
                    peers.get(infos[rank].identity).iter().for_each(|it| it.connect())
                });
                self.endpoint_of(&infos[rank], changes.clone())
            });
            dials.buffer_unordered(DIALS_AT_ONCE).try_collect::<()>().await?;
            for &rank in &needed {
                self.endpoint_of(&infos[rank], changes.clone()).await?;
            }
            Ok(())
        };
        let outcome = timeout(limit, connecting).await;
        self.update(|peers| {
            needed.retain(|&rank| {
                peers.get(infos[rank].identity).is_some_and(|it| it.awaits_endpoint())
            });
            for &rank in &needed {
                peers.lose(infos[rank].identity, Loss::Silent, "it did not answer".into());
            }
        });
        outcome.unwrap_or_else(|_| Err(connect_timeout(needed, limit)))
    }

    /// Waits until the peer has its endpoint or is lost. The loss is an error only for a peer that
    /// connects in advance, without whose endpoint no team can form. The team finds any other loss.
    async fn endpoint_of(
        &self,
        info: &PeerInfo,
        mut changes: watch::Receiver<Result<()>>,
    ) -> Result<()> {
        loop {
            let last_failure = changes.borrow_and_update().clone();
            let outcome = self.update(|peers| {
                let peer = peers.get(info.identity).filter(|peer| !peer.awaits_endpoint())?;
                let loss = peer.loss().filter(|_| peer.is_near() && !peer.has_endpoint());
                Some(loss.map_or(Ok(()), |(_, reason)| Err(lost_while_connecting(info, reason))))
            });
            match outcome {
                Some(Ok(())) => return Ok(()),
                Some(lost) => return last_failure.and(lost),
                None => last_failure?,
            }
            let _ = changes.changed().await;
        }
    }

    /// Connects every pair of `ranks`, which are all in this process, without sockets.
    pub fn connect_in_process(ranks: &[Connector<S>], infos: &[PeerInfo]) -> Result<()> {
        let inboxes = Vec::from_iter(ranks.iter().map(Connector::open_inbox));
        for pair in (0..ranks.len()).flat_map(|a| (0..a).map(move |b| [(a, b), (b, a)])) {
            let [first, second] = pair.map(|(from, to)| {
                ranks[from].update(|peers| {
                    let channel = Channel::in_process(infos[from].identity, inboxes[to].clone());
                    peers.add(&infos[to], channel)?.transport.address(&infos[to])
                })
            });
            for ((from, to), address) in pair.into_iter().zip([first?, second?]) {
                ranks[to].update(|peers| {
                    peers.get(infos[from].identity).expect("it was added").open_endpoint(address)
                })?;
            }
        }
        Ok(())
    }

    fn open_inbox(&self) -> Inbox {
        let ((inbox, mut messages), this) = (mpsc::unbounded_channel(), Connector(self.0.clone()));
        let delivering = async move {
            while let Some((from, message)) = messages.recv().await {
                let delivered = this.update(|peers| peers.deliver(from, message));
                delivered.expect("a process can read its own messages");
            }
        };
        self.update(|peers| peers.tasks.spawn(delivering));
        inbox
    }
}
