//! Opening streams. That takes a handshake, so it happens on the progress thread, which then hands
//! the sockets to the engine.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::bootstrap::{DataStream, PeerInfo, StreamAddress, Streams};
use crate::control::PeerId;
use crate::engine::Doorbell;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// A new stream with `peer`, or why this rank has failed to dial it. The main stream has number 0.
pub(super) struct Arrival {
    pub peer: PeerId,
    pub number: u64,
    pub stream: io::Result<DataStream>,
}

/// Dials and accepts a rank's streams, and keeps them until the engine's next pass.
pub(super) struct Dialer {
    pub streams: Streams,
    arrivals: Mutex<Vec<Arrival>>,
    /// Saves the engine from taking the lock in every pass.
    has_arrivals: AtomicBool,
    doorbell: Arc<Doorbell>,
}

impl Dialer {
    pub fn new(streams: Streams, doorbell: Arc<Doorbell>) -> Arc<Dialer> {
        Arc::new(Dialer {
            streams,
            arrivals: Mutex::default(),
            has_arrivals: false.into(),
            doorbell,
        })
    }

    pub async fn accept_all(self: Arc<Self>) {
        loop {
            let (peer, number, stream) = self.streams.accept().await;
            self.hand_over(Arrival { peer, number, stream: Ok(stream) });
        }
    }

    /// Dials the main stream until that succeeds. Any other is tried once, as the ranks can do without it.
    pub async fn dial(self: Arc<Self>, peer: PeerInfo, address: StreamAddress, number: u64) {
        let mut pause = FIRST_PAUSE;
        loop {
            let stream = self.streams.open(&peer, &address, number as usize, number).await;
            let is_last = stream.is_ok() || number > 0;
            self.hand_over(Arrival { peer: peer.identity, number, stream });
            if is_last {
                return;
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    fn hand_over(&self, arrival: Arrival) {
        let mut arrivals = self.arrivals.lock();
        arrivals.push(arrival);
        self.has_arrivals.store(true, Release);
        self.doorbell.ring();
    }

    #[inline]
    pub fn take_arrivals(&self) -> Option<Vec<Arrival>> {
        self.has_arrivals.load(Acquire).then(|| {
            let mut arrivals = self.arrivals.lock();
            self.has_arrivals.store(false, Release);
            std::mem::take(&mut *arrivals)
        })
    }
}
