//! A rank's settings.

mod variables;

use std::fmt;
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use strum::{EnumString, VariantNames};

use crate::select::{PodAllreduce, Rules};

/// A rank's settings. Start from [`Config::from_env`] or [`Config::default`] and change fields.
///
/// Each field has a variable of its name, such as `UNISONO_MAX_MESSAGE=64MiB`. Ranks must agree on
/// `transport`, `gpu`, `pod_size`, `pod_allreduce`, `reproducible`, `algorithms`, `tuning`, `in_network` and
/// `max_message`, or they do not connect.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// How ranks on one host reach each other.
    pub transport: TransportChoice,
    /// How collectives on device memory are carried out.
    pub gpu: GpuChoice,
    /// Which GPUs form a pod. Collectives use NCCL or CUDA IPC inside one, and UCX between them.
    pub pod_size: PodSize,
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

impl Default for Config {
    fn default() -> Config {
        Config {
            transport: TransportChoice::default(),
            gpu: GpuChoice::default(),
            pod_size: PodSize::default(),
            pod_allreduce: PodAllreduce::default(),
            host: None,
            domain: None,
            network: None,
            timeout: Duration::from_secs(30),
            deadline: Duration::from_secs(30 * 60),
            reproducible: false,
            algorithms: Rules::default(),
            tuning: Rules::default(),
            in_network: false,
            max_message: 1 << 30,
            secret: None,
            rendezvous: None,
            job: None,
            join: false,
            trace: None,
            ucx_library: None,
            ucc_library: None,
            nccl_library: None,
            nvrtc_library: None,
            is_local: false,
        }
    }
}

impl Config {
    /// Moves the rules of `tuning` behind those of `algorithms`, so that one list decides.
    pub(crate) fn tuned(mut self) -> Config {
        self.algorithms.append(&std::mem::take(&mut self.tuning));
        self
    }
}
