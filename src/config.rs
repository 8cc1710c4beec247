//! Settings, and the `UNISONO_*` variables that fill them.

use std::fmt::{self, Display};
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use strum::{EnumString, VariantNames};

use crate::algo::Rules;
use crate::error::{Error, Result};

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
    /// How an allreduce crosses between pods.
    pub pod_allreduce: PodAllreduce,
    /// Ranks with different names here act as different hosts.
    pub host: Option<String>,
    /// The rank's place within its host, outermost first, such as `socket1/cache5`. By default it is
    /// the socket, NUMA node and level 3 cache of the CPUs that the rank is bound to.
    pub domain: Option<String>,
    /// The interfaces on which UCX may listen, separated by commas. Without them it keeps to
    /// loopback: whoever reaches its ports can write to this process's memory.
    pub network: Option<String>,
    /// How long a rank may be silent, or take to connect, before it counts as lost. Default 30 s.
    pub timeout: Duration,
    /// How long an operation may wait for ranks that are alive but late. Default 30 minutes.
    pub deadline: Duration,
    /// Fold each element once, in rank order, so that its bits do not depend on the algorithm or
    /// on the length of its buffer. Shared memory always does.
    pub reproducible: bool,
    /// Overrides for the choice of algorithm.
    pub algorithms: Rules,
    /// Rules for the calls that none of `algorithms` fits. Its variable names a file, such as
    /// `unisono tune` writes and [`Rules::from_file`] reads.
    pub tuning: Rules,
    /// Let UCC use SHARP and multicast in the calls that `algorithms` gives it. A rank's death may then
    /// end the other ranks' processes too.
    pub in_network: bool,
    /// The longest message, in bytes, whose length the receiver does not know. Default 1 GiB.
    pub max_message: usize,
    /// What ranks on different machines prove to each other. By default, the contents of
    /// `~/.config/unisono/secret`, which is made on first use.
    pub secret: Option<Secret>,
    /// `host:port` on rank 0's machine, where the ranks of a job on several machines meet.
    pub rendezvous: Option<String>,
    /// Tells this job from others of the same user. Launchers provide it.
    pub job: Option<String>,
    /// Join a running team when it next [grows](crate::Comm::grow), instead of forming one.
    pub join: bool,
    /// A file to which the ranks of a host append a timeline of their calls, for Perfetto.
    pub trace: Option<PathBuf>,
    /// The path of `libucp.so.0`. A process loads UCX once, so the first path that works stays.
    pub ucx_library: Option<PathBuf>,
    /// The path of `libucc.so.1`, likewise.
    pub ucc_library: Option<PathBuf>,
    /// The path of `libnccl.so.2`, likewise.
    pub nccl_library: Option<PathBuf>,
    /// The path of `libnvrtc.so.13` or `libnvrtc.so.12`, likewise.
    pub nvrtc_library: Option<PathBuf>,
}

/// How ranks on one host reach each other. Between hosts it is always UCX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum TransportChoice {
    /// Through shared memory, which needs nothing installed.
    #[default]
    Auto,
    /// Through UCX.
    Ucx,
}

/// How collectives on device memory are carried out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum GpuChoice {
    /// The best way that is available.
    #[default]
    Auto,
    /// Through NCCL.
    Nccl,
    /// By this crate's own algorithms.
    Native,
}

/// Which of a team's GPUs form a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum PodSize {
    /// All of them where NCCL can join them all, and else those of a host.
    #[default]
    Auto,
    /// Those of a host.
    Host,
    /// Those of so many consecutive ranks. The last pod may have fewer.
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

/// How an allreduce crosses between pods of GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum PodAllreduce {
    /// `Replicate` up to 1 MiB, and `Split` above.
    #[default]
    Auto,
    /// Every rank carries all of its pod's result, which saves a step. Pods of different sizes
    /// split instead.
    Replicate,
    /// Every rank carries a slice.
    Split,
    /// A pod's first rank carries it all.
    Coalesce,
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
        }
    }
}

struct Variable {
    name: &'static str,
    read: fn(&mut Config, &str) -> Result<(), String>,
    show: fn(&Config) -> String,
    must_agree: bool,
}

/// Each row: the variable, its field, how to read and to show it, and whether ranks must agree.
macro_rules! variables {
    ($($name:literal $field:ident $read:ident $show:ident $must_agree:literal;)*) => {
        &[$(Variable {
            name: concat!("UNISONO_", $name),
            read: |config, text| $read(text).map(|value| config.$field = value),
            show: |config| $show(&config.$field),
            must_agree: $must_agree,
        }),*]
    };
}

const VARIABLES: &[Variable] = variables! {
    "TRANSPORT"    transport    choice   plain    true;
    "GPU"          gpu          choice   plain    true;
    "POD_SIZE"     pod_size     parsed   plain    true;
    "POD_ALLREDUCE" pod_allreduce choice plain    true;
    "HOST"         host         text     optional false;
    "DOMAIN"       domain       text     optional false;
    "NETWORK"      network      list     optional false;
    "TIMEOUT"      timeout      duration time     false;
    "DEADLINE"     deadline     duration time     false;
    "REPRODUCIBLE" reproducible switch   plain    true;
    "ALGORITHMS"   algorithms   parsed   plain    true;
    "IN_NETWORK"   in_network   switch   plain    true;
    "TUNING"       tuning       rules    plain    true;
    "MAX_MESSAGE"  max_message  size     plain    true;
    "SECRET"       secret       text     optional false;
    "RENDEZVOUS"   rendezvous   text     optional false;
    "JOB"          job          text     optional false;
    "JOIN"         join         switch   plain    false;
    "TRACE"        trace        text     optional false;
    "UCX_LIBRARY"  ucx_library  text     optional false;
    "UCC_LIBRARY"  ucc_library  text     optional false;
    "NCCL_LIBRARY" nccl_library text     optional false;
    "NVRTC_LIBRARY" nvrtc_library text   optional false;
};

impl Config {
    /// The defaults, changed by the `UNISONO_*` variables. An empty variable counts as unset.
    ///
    /// # Errors
    /// [`Error::Config`] for a value that cannot be read, or a variable that does not exist.
    pub fn from_env() -> Result<Config> {
        let (config, problems) = Config::from_env_leniently();
        problems.into_iter().next().map_or(Ok(config), Err)
    }

    /// What the good variables make of the defaults, and an error for each bad one.
    pub(crate) fn from_env_leniently() -> (Config, Vec<Error>) {
        let (mut config, mut problems) = (Config::default(), Vec::new());
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy();
            if name.to_ascii_uppercase().starts_with("UNISONO_") {
                let value = value.to_str().ok_or_else(|| Error::config(&name, "it is not UTF-8"));
                problems.extend(value.and_then(|value| config.set(&name, value)).err());
            }
        }
        (config, problems)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let Some(variable) = VARIABLES.iter().find(|variable| variable.name == name) else {
            let names = VARIABLES.iter().map(|variable| variable.name);
            let nearest =
                names.min_by_key(|it| strsim::osa_distance(it, &name.to_ascii_uppercase()));
            let nearest = nearest.unwrap_or_default();
            return Err(Error::config(name, format!("no such setting. Did you mean {nearest}?")));
        };
        match value.trim() {
            "" => Ok(()),
            value => (variable.read)(self, value)
                .map_err(|problem| Error::config(name, format!("cannot use {value:?}: {problem}"))),
        }
    }

    /// Each variable's name and the value in force, but for the secret.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        VARIABLES.iter().map(|variable| (variable.name, (variable.show)(self)))
    }

    /// With all its rules in `algorithms`.
    pub(crate) fn tuned(mut self) -> Config {
        self.algorithms.append(&std::mem::take(&mut self.tuning));
        self
    }

    /// The variables on which ranks must agree.
    pub(crate) fn terms(&self) -> Vec<(String, String)> {
        let agreed = VARIABLES.iter().filter(|variable| variable.must_agree);
        agreed.map(|variable| (variable.name.into(), (variable.show)(self))).collect()
    }
}

fn choice<T: FromStr + VariantNames>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("write {}", T::VARIANTS.join(" or ")))
}

fn parsed<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

fn text<T: From<String>>(text: &str) -> Result<Option<T>, String> {
    Ok(Some(text.to_owned().into()))
}

fn rules(path: &str) -> Result<Rules, String> {
    Rules::read(path.as_ref())
}

fn list(text: &str) -> Result<Option<String>, String> {
    Ok(Some(text.split(',').map(str::trim).collect::<Vec<_>>().join(",")))
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "no" | "n" | "off" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    // To humantime a capital M means months.
    match humantime::parse_duration(&text.to_ascii_lowercase()) {
        Ok(Duration::ZERO) => Err("write a time above zero, such as 30s or 1000h".into()),
        other => other.map_err(|_| "write a time with its unit, such as 500ms, 30s or 2h".into()),
    }
}

fn size(text: &str) -> Result<usize, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    bytes.map(|bytes| bytes as usize).map_err(|_| "write a size such as 4096, 64K or 1GiB".into())
}

fn plain(value: &impl Display) -> String {
    value.to_string()
}

fn optional(value: &Option<impl fmt::Debug>) -> String {
    value.as_ref().map(|value| format!("{value:?}")).unwrap_or_default()
}

fn time(value: &Duration) -> String {
    humantime::format_duration(*value).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Config, String> {
        let mut config = Config::default();
        config.set(name, value).map(|()| config).map_err(|error| error.to_string())
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        assert_eq!(with("UNISONO_TRANSPORT", " UCX\r\n").unwrap().transport, TransportChoice::Ucx);
        assert_eq!(with("UNISONO_TRANSPORT", "").unwrap().transport, TransportChoice::Auto);
        assert_eq!(with("UNISONO_TIMEOUT", "2M").unwrap().timeout, Duration::from_secs(120));
        assert_eq!(
            with("UNISONO_DEADLINE", "1.5 s").unwrap().deadline,
            Duration::from_millis(1500)
        );
        assert_eq!(with("UNISONO_NETWORK", "eth0, eth1").unwrap().network.unwrap(), "eth0,eth1");
        for (text, shown) in [("Host", "host"), ("08", "8")] {
            assert_eq!(with("UNISONO_POD_SIZE", text).unwrap().pod_size.to_string(), shown);
        }
        assert!(with("UNISONO_REPRODUCIBLE", "Yes").unwrap().reproducible);
        for size in ["64M", "64MiB", "64 mb", "67108864"] {
            assert_eq!(with("UNISONO_MAX_MESSAGE", size).unwrap().max_message, 64 << 20);
        }
    }

    #[test]
    fn a_bad_setting_is_named_with_the_remedy() {
        for (name, value, message) in [
            (
                "UNISONO_TRANSPORT",
                "tcp",
                "UNISONO_TRANSPORT: cannot use \"tcp\": write auto or ucx",
            ),
            ("UNISONO_TIMEOUT", "30", "write a time with its unit"),
            ("UNISONO_TIMEOUT", "0s", "above zero"),
            ("UNISONO_POD_SIZE", "0", "write auto, host or a number"),
            ("UNISONO_MAX_MESSAGE", "-1", "write a size"),
            ("UNISONO_TIMEOTU", "1s", "Did you mean UNISONO_TIMEOUT?"),
            ("unisono_gpu", "nccl", "Did you mean UNISONO_GPU?"),
        ] {
            let error = with(name, value).unwrap_err();
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn the_secret_is_never_shown() {
        let config = with("UNISONO_SECRET", "hunter2").unwrap();
        let shown = format!("{config:?} {:?}", config.variables().collect::<Vec<_>>());
        assert!(shown.contains("(hidden)") && !shown.contains("hunter2"), "{shown}");
    }
}
