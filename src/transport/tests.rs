//! The promises of the transport interface, between two ranks that have no team.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::FutureExt;

use super::transfer::Outcome;
use super::{Connector, Peer, PeerEvents, Peers, Resources, Transfer, TransferError};
use crate::bootstrap::PeerInfo;
use crate::buffer::{Heap, Memory, Span};
use crate::config::{Config, TransportChoice};
use crate::control::{Message, Tasks};
use crate::engine::progress_thread::ProgressThread;
use crate::engine::{Engine, State};
use crate::error::{Error, Loss};

struct Rank {
    peers: Peers,
    transfers: RefCell<Vec<(Transfer, Rc<Memory>, Span)>>,
}

impl State for Rank {
    fn watch(&self, _: Duration) {}
}

impl PeerEvents for Rank {
    fn peers(&self) -> &Peers {
        &self.peers
    }
    fn on_connected(&self, _: &Peer) {}
    fn on_message(&self, _: &Peer, _: &Message) -> io::Result<()> {
        Ok(())
    }
    fn on_lost(&self, _: &Peer, _: Loss, _: &str) {}
    fn on_connect_failure(&self, _: &Error) {}
}

/// Rank 0 sends and rank 1 receives.
struct Pair([Connector<Rank>; 2]);

impl Pair {
    /// Runs `test` over each transport.
    fn each(test: impl Fn(&Pair)) {
        let thread = ProgressThread::get().unwrap();
        for transport in [TransportChoice::Auto, TransportChoice::Tcp, TransportChoice::Ucx] {
            let config = Config { transport, network: Some("lo".into()), ..Config::default() };
            let infos = [0, 1].map(|rank| PeerInfo::new(&config, rank, 2).unwrap());
            let pair = Pair(infos.clone().map(|info| {
                let streams =
                    crate::bootstrap::Streams::new(info.identity, &config, &thread.runtime);
                let engine = Engine::new(&thread, |_, executor| {
                    let (config, info) = (config.clone(), Rc::new(info.into()));
                    let (executor, heap) = (executor.clone(), Heap::new().unwrap());
                    let tasks = Tasks::new(thread.runtime.clone()).into();
                    let peers =
                        Peers::new(Resources { config, info, executor, heap, streams, tasks });
                    Rank { peers, transfers: RefCell::default() }
                });
                Connector(engine.unwrap())
            }));
            Connector::connect_in_process(&pair.0, &infos).unwrap();
            test(&pair);
            pair.0.iter().for_each(|rank| rank.0.update(|state| state.peers.shut_down()));
        }
    }

    fn start(&self, rank: usize, key: u64, bytes: Vec<u8>) {
        self.0[rank].0.update(|state| {
            let memory = state.peers.transports.resources.executor.requests.new_memory();
            let (peer, span) = (&state.peers.all()[0], memory.scratch_from(&bytes).unwrap());
            let start = [Peer::send, Peer::recv][rank];
            state.transfers.borrow_mut().push((start(peer, key, &memory, span), memory, span));
        });
    }

    /// Waits for the oldest receive, and returns its outcome and its buffer.
    fn finish_receive(&self) -> (Outcome, Vec<u8>) {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < Duration::from_secs(60), "the receive did not end");
            self.0[0].0.update(|_| ());
            let ended = self.0[1].0.update(|state| {
                let transfers = &mut *state.transfers.borrow_mut();
                let outcome = (&mut transfers[0].0).now_or_never()?;
                let (_, memory, span) = transfers.remove(0);
                Some((outcome, memory.read(span)))
            });
            if let Some(ended) = ended {
                return ended;
            }
        }
    }
}

#[test]
fn a_short_message_gives_its_length_and_only_a_long_one_is_an_error() {
    Pair::each(|pair| {
        let lengths = [(0, 8), (5, 8), (8, 8), (9, 8), (1 << 20, 2 << 20), (2 << 20, 1 << 20)];
        for (key, (len, room)) in (16..).zip(lengths) {
            pair.start(0, key, vec![7; len]);
            pair.start(1, key, vec![0; room]);
            match pair.finish_receive() {
                (Ok(received), buffer) => {
                    assert_eq!(received, len);
                    assert!(buffer == [vec![7; len], vec![0; room - len]].concat());
                }
                (Err(TransferError::TooLong { sent, capacity }), _) if len > room => {
                    assert_eq!((sent, capacity), (len, room))
                }
                (Err(error), _) => panic!("{len} bytes into {room}: {error:?}"),
            }
        }
    });
}

/// With UCX 1.13 the first sends wait in the peer's queue.
#[test]
fn messages_keep_their_order_and_a_cancelled_receive_takes_none() {
    Pair::each(|pair| {
        pair.start(1, 16, vec![0]);
        pair.0[1].0.update(|state| state.transfers.borrow_mut().clear());
        (1..=50).for_each(|byte| pair.start(0, 16, vec![byte]));
        for byte in 1..=50 {
            pair.start(1, 16, vec![0]);
            assert_eq!(pair.finish_receive().1, [byte]);
        }
    });
}
