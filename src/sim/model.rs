//! What things cost, in nanoseconds of virtual time.

pub type Time = u64;

/// Ranks on a switch that never blocks, each with one processor and one full-duplex link.
#[derive(Clone, Copy, Debug)]
pub struct Model {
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
        latency: 1_500,
        overhead: 200,
        bandwidth: 12.5,
        memory_bandwidth: 20.0,
        eager_below: 8 << 10,
        jitter: 0,
    };

    /// A network that reorders all that it may.
    pub fn erratic(eager_below: usize) -> Model {
        Model { eager_below, jitter: 3_000, ..Model::FABRIC }
    }

    pub fn on_link(&self, bytes: usize) -> Time {
        (bytes as f64 / self.bandwidth) as Time
    }

    pub fn in_memory(&self, bytes: usize) -> Time {
        (bytes as f64 / self.memory_bandwidth) as Time
    }
}
