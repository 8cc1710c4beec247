//! The `UNISONO_*` variables, which fill a [`Config`].

use std::fmt::{Debug, Display};
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use strum::VariantNames;

use super::{Config, EncryptChoice};
use crate::error::{Error, Reason, Result};
use crate::notation::{bare, parse_size, parse_time, show_size};
use crate::select::Rules;

const PREFIX: &str = "UNISONO_";

/// One row of [`VARIABLES`].
struct Variable {
    name: &'static str,
    read: fn(&mut Config, &str) -> Result<(), Reason>,
    show: fn(&Config) -> String,
    must_agree: bool,
}

/// Declares [`VARIABLES`] and `Config::default`. A row has the variable's name, its field in
/// [`Config`], the functions that read and show its value, whether all ranks must have the same
/// value, and the default if that is not the type's own.
macro_rules! variables {
    ($($name:literal $field:ident $read:ident $show:ident $agree:literal $($default:expr)?;)*) => {
        const VARIABLES: &[Variable] = &[$(Variable {
            name: concat!("UNISONO_", $name),
            read: |config, text| {
                config.$field = $read(text)?;
                Ok(())
            },
            show: |config| $show(&config.$field),
            must_agree: $agree,
        }),*];

        impl Default for Config {
            fn default() -> Config {
                let mut config = Config {
                    $($field: Default::default(),)*
                    rank: None,
                    size: None,
                    is_in_process: false,
                    is_on_one_machine: false,
                };
                $($(config.$field = $default;)?)*
                config
            }
        }
    };
}

variables! {
    "TRANSPORT"     transport     choice     plain    true;
    "GPU"           gpu           choice     plain    true;
    "POD_SIZE"      pod_size      parsed     plain    true;
    "POD_ALLREDUCE" pod_allreduce choice     plain    true;
    "HOST"          host          text       optional false;
    "DOMAIN"        domain        text       optional false;
    "NETWORK"       network       list       optional false;
    "ENCRYPT"       encrypt       encryption plain    false;
    "PORTS"         ports         ports      range    false;
    "TIMEOUT"       timeout       limit      time     false Duration::from_secs(30);
    "START_TIMEOUT" start_timeout some_limit some_time false;
    "DEADLINE"      deadline      limit      time     false Duration::from_mins(30);
    "REPRODUCIBLE"  reproducible  switch     plain    true;
    "ALGORITHMS"    algorithms    parsed     plain    true;
    "IN_NETWORK"    in_network    switch     plain    true;
    "TUNING"        tuning        rules      plain    true;
    "MAX_MESSAGE"   max_message   parse_size size     true  1 << 30;
    "SECRET"        secret        text       optional false;
    "RENDEZVOUS"    rendezvous    address    optional false;
    "JOB"           job           text       optional false;
    "JOIN"          join          switch     plain    false;
    "TRACE"         trace         text       optional false;
    "UCX_LIBRARY"   ucx_library   text       optional false;
    "UCC_LIBRARY"   ucc_library   text       optional false;
    "NCCL_LIBRARY"  nccl_library  text       optional false;
    "NVRTC_LIBRARY" nvrtc_library text       optional false;
}

impl Config {
    /// The defaults, changed by the `UNISONO_*` variables. An empty variable counts as unset.
    ///
    /// # Errors
    /// [`Error::Config`] for a value that cannot be read, or a variable that does not exist.
    pub fn from_env() -> Result<Config> {
        let (config, problems) = Config::from_env_leniently();
        problems.into_iter().next().map_or(Ok(config), Err)
    }

    /// As [`from_env`](Self::from_env), but skips each invalid variable and returns its error.
    pub(crate) fn from_env_leniently() -> (Config, Vec<Error>) {
        let (mut config, mut problems) = (Config::default(), Vec::new());
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy();
            let name = bare(&name);
            if name.to_ascii_uppercase().starts_with(PREFIX) {
                let value = value.to_str().ok_or_else(|| Error::config(name, "it is not UTF-8"));
                problems.extend(value.and_then(|value| config.set(name, value)).err());
            }
        }
        (config, problems)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let problem = match (VARIABLES.iter().find(|it| it.name == name), bare(value)) {
            (_, "") => return Ok(()),
            (Some(variable), value) => match (variable.read)(self, value) {
                Ok(()) => return Ok(()),
                Err(problem) => problem.reword(|text| format!("cannot use {value:?}: {text}")),
            },
            (None, value) if is_service_link(name, value) => return Ok(()),
            (None, _) => format!("no such setting. Did you mean {}?", nearest(name)).into(),
        };
        Err(Error::config(name, problem))
    }

    /// Each variable's name and the value in force. The secret is hidden.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        VARIABLES.iter().map(|variable| (variable.name, (variable.show)(self)))
    }

    /// The names and values of the variables that must be the same on all ranks.
    pub(crate) fn shared_settings(&self) -> Vec<(String, String)> {
        let agreed = VARIABLES.iter().filter(|variable| variable.must_agree);
        agreed.map(|variable| (variable.name.into(), (variable.show)(self))).collect()
    }
}

/// Whether Kubernetes has made the variable, as it does in every pod for each service of the
/// namespace. A service whose name starts with `unisono` gives `UNISONO_SERVICE_HOST` and more.
fn is_service_link(name: &str, value: &str) -> bool {
    let has_port_number = name.split("_PORT_").skip(1).any(|it| it.starts_with(char::is_numeric));
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || has_port_number
        || name.ends_with("_PORT") && value.contains("://")
}

/// The real variable that is most like `name`. Jaro-Winkler similarity favours a common prefix,
/// which suits because people shorten names as often as they mistype them.
fn nearest(name: &str) -> &'static str {
    let rest = name[PREFIX.len()..].to_ascii_uppercase();
    let likeness = |real: &str| strsim::jaro_winkler(&real[PREFIX.len()..], &rest);
    let names = VARIABLES.iter().map(|variable| variable.name);
    names.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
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

fn rules(path: &str) -> Result<Rules, Reason> {
    Rules::read(path.as_ref())
}

/// Reads a list of names, and separates them with single commas, as UCX expects.
fn list(text: &str) -> Result<Option<String>, String> {
    let text = text.replace([',', ';'], " ");
    let names = Vec::from_iter(text.split_whitespace());
    Ok((!names.is_empty()).then(|| names.join(",")))
}

fn address(text: &str) -> Result<Option<String>, String> {
    match text.rsplit_once(':').map(|(host, port)| (host, port.parse::<NonZero<u16>>())) {
        Some((host, Ok(_))) if !host.is_empty() && !host.contains('/') => Ok(Some(text.into())),
        _ => Err("write HOST:PORT, such as node0:29600 or [fd00::1]:29600".into()),
    }
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "no" | "n" | "off" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

fn encryption(text: &str) -> Result<EncryptChoice, &'static str> {
    match switch(text) {
        Ok(true) => Ok(EncryptChoice::True),
        Ok(false) => Ok(EncryptChoice::False),
        Err(_) if text.eq_ignore_ascii_case("auto") => Ok(EncryptChoice::Auto),
        Err(_) => Err("write auto, true or false"),
    }
}

/// Reads one port, or the first and the last of a range as firewalls write them.
fn ports(text: &str) -> Result<Option<RangeInclusive<u16>>, &'static str> {
    let range = ["-", ":", "..=", "..", "\u{2013}", " "].iter().find_map(|it| text.split_once(it));
    let (first, last) = range.unwrap_or((text, text));
    match [first, last].map(|port| port.trim().parse::<u16>()) {
        [Ok(first @ 1..), Ok(last)] if first <= last => Ok(Some(first..=last)),
        _ => Err("write the first and the last port, such as 29601-29700"),
    }
}

fn limit(text: &str) -> Result<Duration, String> {
    match parse_time(text)? {
        Duration::ZERO => Err("write a time above zero, such as 30s or 1000h".into()),
        time => Ok(time),
    }
}

fn some_limit(text: &str) -> Result<Option<Duration>, String> {
    limit(text).map(Some)
}

fn plain(value: &impl Display) -> String {
    value.to_string()
}

fn optional(value: &Option<impl Debug>) -> String {
    value.as_ref().map(|value| format!("{value:?}")).unwrap_or_default()
}

fn range(value: &Option<RangeInclusive<u16>>) -> String {
    value.as_ref().map(|it| format!("{}-{}", it.start(), it.end())).unwrap_or_default()
}

fn time(value: &Duration) -> String {
    humantime::format_duration(*value).to_string()
}

fn some_time(value: &Option<Duration>) -> String {
    value.as_ref().map(time).unwrap_or_default()
}

fn size(bytes: &usize) -> String {
    show_size(*bytes)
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
        for (name, value, shown) in [
            ("UNISONO_TRANSPORT", " UCX\r\n", "ucx"),
            ("UNISONO_TRANSPORT", "", "auto"),
            ("UNISONO_TRANSPORT", "\"\"", "auto"),
            ("UNISONO_TIMEOUT", "2M", "2m"),
            ("UNISONO_DEADLINE", "1.5 s", "1s 500ms"),
            ("UNISONO_NETWORK", "eth0, eth1,", "\"eth0,eth1\""),
            ("UNISONO_NETWORK", "'mlx5_0:1 mlx5_1:1'", "\"mlx5_0:1,mlx5_1:1\""),
            ("UNISONO_NETWORK", ",", ""),
            ("UNISONO_RENDEZVOUS", "\"[::1]:29600\"\r", "\"[::1]:29600\""),
            ("UNISONO_ENCRYPT", "Yes", "true"),
            ("UNISONO_ENCRYPT", "0", "false"),
            ("UNISONO_ENCRYPT", "AUTO", "auto"),
            ("UNISONO_PORTS", "29601 - 29700", "29601-29700"),
            ("UNISONO_PORTS", "29601:29700", "29601-29700"),
            ("UNISONO_PORTS", "29601", "29601-29601"),
            ("UNISONO_POD_SIZE", "Host", "host"),
            ("UNISONO_POD_SIZE", "08", "8"),
            ("UNISONO_REPRODUCIBLE", "\u{feff}Yes", "true"),
            ("UNISONO_MAX_MESSAGE", "64 mb", "64M"),
            ("UNISONO_ALGORITHMS", "'Allreduce = Ring;'", "allreduce=ring"),
        ] {
            let found = with(name, value).unwrap().variables().find(|it| it.0 == name);
            assert_eq!(found.unwrap().1, shown, "{name}={value:?}");
        }
        with("UNISONO_NO_SUCH_THING", "").unwrap();
        for name in ["SERVICE_HOST", "JOB_SERVICE_PORT_HTTP", "PORT", "PORT_80_TCP_ADDR"] {
            with(&format!("UNISONO_{name}"), "tcp://10.0.0.1:80").unwrap();
        }
    }

    #[test]
    fn a_bad_value_is_named_with_the_remedy() {
        for (name, value, remedy) in [
            ("UNISONO_TRANSPORT", "udp", "write auto or ucx or tcp"),
            ("UNISONO_TIMEOUT", "30", "write a time with its unit"),
            ("UNISONO_TIMEOUT", "0s", "write a time above zero"),
            ("UNISONO_ENCRYPT", "tls", "write auto, true or false"),
            ("UNISONO_PORTS", "29700-29601", "write the first and the last port"),
            ("UNISONO_PORTS", "0-70000", "write the first and the last port"),
            ("UNISONO_POD_SIZE", "0", "write auto, host or a number"),
            ("UNISONO_MAX_MESSAGE", "-1", "write a size"),
            ("UNISONO_RENDEZVOUS", "node0", "write HOST:PORT"),
            ("UNISONO_RENDEZVOUS", "node0:0", "write HOST:PORT"),
            ("UNISONO_RENDEZVOUS", "tcp://node0:29600", "write HOST:PORT"),
        ] {
            let error = with(name, value).unwrap_err();
            assert!(
                error.starts_with(&format!("{name}: cannot use {value:?}: {remedy}")),
                "{error}"
            );
        }
    }

    #[test]
    fn a_wrong_name_is_given_the_nearest_real_one() {
        for (name, real) in [
            ("UNISONO_TIMEOTU", "TIMEOUT"),
            ("unisono_gpu", "GPU"),
            ("UNISONO_ALGO", "ALGORITHMS"),
            ("UNISONO_NCCL", "NCCL_LIBRARY"),
            ("UNISONO_NET", "NETWORK"),
            ("UNISONO_JOB_ID", "JOB"),
            ("UNISONO_TUNING_FILE", "TUNING"),
            ("UNISONO_RANDEVOUS", "RENDEZVOUS"),
        ] {
            let error = with(name, "1").unwrap_err();
            assert!(error.ends_with(&format!("Did you mean UNISONO_{real}?")), "{error}");
        }
    }

    #[test]
    fn the_secret_is_never_shown() {
        let config = with("UNISONO_SECRET", "hunter2").unwrap();
        let shown = format!("{config:?} {:?}", config.variables().collect::<Vec<_>>());
        assert!(shown.contains("(hidden)") && !shown.contains("hunter2"), "{shown}");
    }
}
