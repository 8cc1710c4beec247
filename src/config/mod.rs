//! A rank's settings.

mod network;
mod variables;

use std::fmt;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use strum::{EnumString, VariantNames};

pub(crate) use self::network::NamedDevices;
use crate::select::{PodAllreduce, Rules};

/// A rank's settings. Start from [`Config::from_env`] or [`Config::default`] and change fields.
///
/// Each field but `rank` and `size` has a variable of its name, such as `UNISONO_MAX_MESSAGE=64MiB`.
/// Ranks must agree on
/// `transport`, `gpu`, `pod_size`, `pod_allreduce`, `reproducible`, `algorithms`, `tuning`, `in_network` and
/// `max_message`, or they do not connect.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// What carries the data between ranks.
    pub transport: TransportChoice,
    /// How collectives on device memory are carried out.
    pub gpu: GpuChoice,
    /// Which GPUs form a pod. Collectives use NCCL or mapped memory inside one, and the network between them.
    pub pod_size: PodSize,
    /// How an allreduce crosses between pods.
    pub pod_allreduce: PodAllreduce,
    /// Ranks with different names here act as different hosts.
    pub host: Option<String>,
    /// The rank's place within its host, outermost first, such as `socket1/cache5`. By default it is
    /// the socket, NUMA node and level 3 cache of the CPUs that the rank is bound to.
    pub domain: Option<String>,
    /// The interfaces or RDMA devices that are trusted, separated by commas. Data takes them and travels
    /// plain, and UCX, UCC and NCCL may open their unauthenticated ports on them.
    /// It overrides `UCX_NET_DEVICES`.
    ///
    /// Long messages are striped over the devices in the list. `all`, and a list of exceptions such as
    /// `^docker0,eth0`, say only what is trusted, and give TCP nothing to stripe over. An interface and the
    /// RDMA port under it are one network, so `ib0` gives UCX `mlx5_0:1` too, and the reverse.
    pub network: Option<String>,
    /// Whether data that travels over TCP is encrypted.
    pub encrypt: EncryptChoice,
    /// The TCP ports on which ranks may listen, besides the rendezvous's. By default the kernel chooses.
    pub ports: Option<RangeInclusive<u16>>,
    /// How long a rank may be silent before it counts as lost. Default 30 s.
    pub timeout: Duration,
    /// How long a starting rank waits for the others, or for its running team to take it in again.
    /// Default 10 minutes, or [`timeout`](Self::timeout) if that is longer.
    pub start_timeout: Option<Duration>,
    /// How long an operation may wait for ranks that are alive but late. Default 30 minutes.
    pub deadline: Duration,
    /// Reduce each element in a single pass in rank order, so that its bits depend neither on the
    /// algorithm nor on the length of its buffer. Collectives in shared memory always do.
    pub reproducible: bool,
    /// Overrides for the choice of algorithm.
    pub algorithms: Rules,
    /// Rules for the calls that no rule of `algorithms` matches. `UNISONO_TUNING` names a file of
    /// them, such as `unisono tune` writes and [`Rules::from_file`] reads.
    pub tuning: Rules,
    /// Let UCC use SHARP and multicast in the calls that `algorithms` gives it. A rank's death may then
    /// end the other ranks' processes too.
    pub in_network: bool,
    /// The longest message, in bytes, whose length the receiver does not know. Default 1 GiB.
    pub max_message: usize,
    /// The secret with which ranks on different machines authenticate each other. By default it is
    /// the contents of `~/.config/unisono/secret`, which is made on first use.
    pub secret: Option<Secret>,
    /// `host:port` on rank 0's machine, where the ranks of a job on several machines meet.
    pub rendezvous: Option<String>,
    /// A name that distinguishes this job from the same user's other jobs. It replaces the
    /// identifier that a launcher provides, so ranks from different launches can form one job.
    pub job: Option<String>,
    /// This process's rank, from 0. Together with [`size`](Self::size) it takes the place of all of a
    /// launcher's variables, and the ranks then need a [`job`](Self::job) name or a
    /// [`rendezvous`](Self::rendezvous) to find each other. It has no variable.
    pub rank: Option<usize>,
    /// The number of ranks in the job. Set it if and only if [`rank`](Self::rank) is set.
    pub size: Option<usize>,
    /// Join a running team of any launch when it next [grows](crate::Comm::grow), with any rank that is
    /// free. A rank that is started again as it was at first does not need this.
    /// A joiner needs the job's rendezvous, secret and [name](Self::job), and waits up to
    /// [`deadline`](Self::deadline).
    pub join: bool,
    /// A file to which the ranks of a host append a timeline of their calls, for Perfetto.
    pub trace: Option<PathBuf>,
    /// The path of `libucp.so.0`. A process loads UCX once, so the first path that works stays.
    pub ucx_library: Option<PathBuf>,
    /// The path of `libucc.so.1`. It too is loaded once.
    pub ucc_library: Option<PathBuf>,
    /// The path of `libnccl.so.2`. It too is loaded once.
    pub nccl_library: Option<PathBuf>,
    /// The path of `libnvrtc.so.13` or `libnvrtc.so.12`. It too is loaded once.
    pub nvrtc_library: Option<PathBuf>,
    /// Whether all ranks share this process, so that none can be killed alone.
    pub(crate) is_in_process: bool,
    /// Whether the job is known to stay on this machine, so that nothing may listen beyond loopback.
    pub(crate) is_on_one_machine: bool,
}

/// What carries the data between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum TransportChoice {
    /// Shared memory within a host. Between hosts UCX, if it gives every rank RDMA on the named
    /// network, and otherwise TCP. Only UCX needs anything installed.
    #[default]
    Auto,
    /// UCX, within a host too.
    Ucx,
    /// This crate's own TCP transport, within a host too.
    Tcp,
}

/// Whether data that travels over TCP is encrypted. If two ranks differ, their data is. Control
/// connections always are, and every connection is authenticated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum EncryptChoice {
    /// Everywhere but on the [named network](Config::network).
    #[default]
    Auto,
    /// Everywhere. UCX, UCC and NCCL cannot encrypt, and so are not used between machines.
    True,
    /// Nowhere. UCX, UCC and NCCL still need a named network.
    False,
}

/// How collectives on device memory are carried out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum GpuChoice {
    /// Through NCCL where it is available and can join the team's GPUs, and otherwise natively.
    #[default]
    Auto,
    /// Through NCCL.
    Nccl,
    /// By this crate's own algorithms.
    Native,
}

/// Which of a team's GPUs form a pod: a set with fast links among its GPUs, such as an NVLink
/// domain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum PodSize {
    /// All of the team's GPUs if NCCL can join them all, and otherwise the GPUs of each host.
    #[default]
    Auto,
    /// The GPUs of each host.
    Host,
    /// The GPUs of this many consecutive ranks. The last pod may have fewer.
    #[strum(to_string = "{0}")]
    Ranks(NonZero<usize>),
}

impl FromStr for PodSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<PodSize, &'static str> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(PodSize::Auto),
            "host" => Ok(PodSize::Host),
            ranks => {
                ranks.parse().map(PodSize::Ranks).or(Err("write auto, host or a number above zero"))
            }
        }
    }
}

/// A shared secret. It is never printed or sent.
#[derive(Clone)]
pub struct Secret(pub(crate) String);

impl From<String> for Secret {
    fn from(text: String) -> Secret {
        Secret(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

impl Config {
    pub(crate) fn start_limit(&self) -> Duration {
        self.start_timeout.unwrap_or(self.timeout.max(Duration::from_mins(10)))
    }

    /// Moves the rules of `tuning` behind those of `algorithms`, so that one list decides.
    pub(crate) fn with_merged_rules(mut self) -> Config {
        self.algorithms.append(&std::mem::take(&mut self.tuning));
        self
    }
}
