//! What things cost, in nanoseconds of virtual time.

use crate::select::Link;

pub type Time = u64;

/// Hosts on a switch that never blocks. Each has one full-duplex link, and a processor for each of
/// its ranks. Between those a message takes as long as a copy.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// Gives a rank's host, which is a number below the size of the team.
    pub host_of: fn(usize) -> usize,
    /// From the first byte's leaving to its arrival.
    pub latency: Time,
    /// The processor's time for one send or receive.
    pub overhead: Time,
    /// Bytes per nanosecond, or GB/s, through a link in each direction.
    pub bandwidth: f64,
    /// Bytes per nanosecond that a copy or a fold reads.
    pub memory_bandwidth: f64,
    /// Shorter messages leave at once. The others wait for their receive, and pay a round trip.
    pub eager_below: usize,
    /// The scale of random delays to every start, delivery and step. Zero for none.
    pub jitter: Time,
}

impl Model {
    /// A quiet 100 Gbit/s fabric.
    pub const FABRIC: Model = Model {
        host_of: |rank| rank,
        latency: 1_500,
        overhead: 200,
        bandwidth: 12.5,
        memory_bandwidth: 20.0,
        eager_below: 8 << 10,
        jitter: 0,
    };

    /// The network that the selector takes `link` for. As with TCP, no message waits for its receive.
    pub fn of(link: Link) -> Model {
        Model {
            latency: link.latency.as_nanos() as Time,
            overhead: link.overhead.as_nanos() as Time / 2,
            bandwidth: link.bandwidth as f64 / 8e9,
            memory_bandwidth: 10.0,
            eager_below: usize::MAX,
            ..Model::FABRIC
        }
    }

    /// A network that reorders all that it may.
    pub fn erratic(eager_below: usize) -> Model {
        Model { eager_below, jitter: 3_000, ..Model::FABRIC }
    }

    pub fn is_within_a_host(&self, from: usize, to: usize) -> bool {
        (self.host_of)(from) == (self.host_of)(to)
    }

    pub fn on_link(&self, bytes: usize) -> Time {
        (bytes as f64 / self.bandwidth) as Time
    }

    pub fn in_memory(&self, bytes: usize) -> Time {
        (bytes as f64 / self.memory_bandwidth) as Time
    }
}
