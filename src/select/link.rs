//! The model of the network between a team's hosts, and how it follows from their interfaces.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

const MEGABIT: u64 = 1_000_000;
const GIGABIT: u64 = 1_000_000_000;

/// What it costs to send messages between hosts. All ranks of a team have the same link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    /// The one-way delay, during which neither rank is busy.
    pub latency: Duration,
    /// The processor's time for sending one message and receiving one.
    pub overhead: Duration,
    /// The bits a second that a host can send, and receive meanwhile. Its ranks share them.
    pub bandwidth: u64,
}

/// What a rank reports at start-up about the interface through which it reaches other machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Interface {
    Loopback,
    /// A network card that carries TCP, with its speed in Mbit/s.
    Ethernet(u32),
    /// A network card that is used through RDMA, with its speed in Mbit/s.
    Rdma(u32),
    WirelessOrTunnel,
    /// A card that gives no speed, as on most clouds, or a virtual device such as a veth, whose
    /// speed says nothing about the path behind it.
    Unknown,
}

/// The figures that the user's rules or the tuning file put in place of the interfaces' own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LinkSettings {
    pub latency: Option<Duration>,
    pub overhead: Option<Duration>,
    pub bandwidth: Option<u64>,
}

impl Link {
    /// Ranks of one machine. Only their processors limit what they send.
    pub const LOOPBACK: Link = Link::new(2_000, 5_000, 1000 * GIGABIT);
    /// The link behind such an interface may be anything from a data centre's to one between
    /// cities. These figures lie between the two, so that neither steps nor bytes are wasted.
    pub const UNKNOWN: Link = Link::new(100_000, 5_000, 3 * GIGABIT);

    const fn new(latency_ns: u64, overhead_ns: u64, bandwidth: u64) -> Link {
        let (latency, overhead) =
            (Duration::from_nanos(latency_ns), Duration::from_nanos(overhead_ns));
        Link { latency, overhead, bandwidth }
    }

    /// The link among ranks with these `interfaces`. A collective waits for its slowest rank, so
    /// each figure is the worst of any of them. The order of the ranks does not matter.
    pub fn among(interfaces: impl Iterator<Item = Interface>) -> Link {
        let worse = |a: Link, b: Link| Link {
            latency: a.latency.max(b.latency),
            overhead: a.overhead.max(b.overhead),
            bandwidth: a.bandwidth.min(b.bandwidth),
        };
        interfaces.map(Interface::link).reduce(worse).unwrap_or(Link::UNKNOWN)
    }

    pub fn with(self, settings: LinkSettings) -> Link {
        Link {
            latency: settings.latency.unwrap_or(self.latency),
            overhead: settings.overhead.unwrap_or(self.overhead),
            bandwidth: settings.bandwidth.unwrap_or(self.bandwidth),
        }
    }
}

impl Default for Link {
    fn default() -> Link {
        Link::UNKNOWN
    }
}

impl Interface {
    /// The typical link behind such an interface.
    pub fn link(self) -> Link {
        let bits = |speed: u32| u64::from(speed.max(1)) * MEGABIT;
        match self {
            Interface::Loopback => Link::LOOPBACK,
            Interface::Ethernet(speed) => Link::new(40_000, 5_000, bits(speed)),
            Interface::Rdma(speed) => Link::new(1_500, 400, bits(speed)),
            Interface::WirelessOrTunnel => Link::new(2_000_000, 10_000, 300 * MEGABIT),
            Interface::Unknown => Link::UNKNOWN,
        }
    }
}

impl LinkSettings {
    /// These settings, with those of `later` where they have none.
    pub fn or(self, later: LinkSettings) -> LinkSettings {
        LinkSettings {
            latency: self.latency.or(later.latency),
            overhead: self.overhead.or(later.overhead),
            bandwidth: self.bandwidth.or(later.bandwidth),
        }
    }
}

impl Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let speed = show_rate(self.link().bandwidth);
        match self {
            Interface::Loopback => f.write_str("loopback"),
            Interface::Ethernet(_) => write!(f, "Ethernet at {speed}"),
            Interface::Rdma(_) => write!(f, "RDMA at {speed}"),
            Interface::WirelessOrTunnel => f.write_str("wireless or a tunnel"),
            Interface::Unknown => f.write_str("virtual, or of unknown speed"),
        }
    }
}

/// The rule that sets all three figures.
impl Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (latency, overhead, bandwidth) =
            (Some(self.latency), Some(self.overhead), Some(self.bandwidth));
        LinkSettings { latency, overhead, bandwidth }.fmt(f)
    }
}

/// The rule that parses back to these settings.
impl Display for LinkSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time: Duration| {
            in_units(time.as_nanos() as u64, [(1_000_000, "ms"), (1_000, "us"), (1, "ns")])
        };
        let figures = [
            self.latency.map(|it| format!("latency={}", time(it))),
            self.overhead.map(|it| format!("overhead={}", time(it))),
            self.bandwidth.map(|it| format!("bandwidth={}", show_rate(it))),
        ];
        write!(f, "link({})", Vec::from_iter(figures.into_iter().flatten()).join(","))
    }
}

fn show_rate(bits: u64) -> String {
    in_units(bits, [(GIGABIT, "Gbit/s"), (MEGABIT, "Mbit/s"), (1, "bit/s")])
}

/// Writes `value` in the first unit that keeps it exact. The last unit must be 1.
fn in_units(value: u64, units: [(u64, &str); 3]) -> String {
    let (size, name) = units.into_iter().find(|it| value.is_multiple_of(it.0)).unwrap_or(units[2]);
    format!("{}{name}", value / size)
}
