//! What this process would use if it started a job now: the library's part of `unisono doctor`.

use std::fmt::{self, Display};

use strum::IntoEnumIterator;

use crate::bootstrap::{Launch, describe_interface, is_rank_taken, launcher, require_named};
use crate::call::Collective;
use crate::coll::ucc;
use crate::config::{Config, TransportChoice};
use crate::error::{Error, Result};
use crate::notation::show_size;
use crate::reduce;
use crate::select::{
    Division, Implementation, InterHost, Interface, Link, Query, Topology, has_agreed_size, select,
};
use crate::transport::ucx;

/// The libraries found, the launcher, the settings in force and the algorithms that would be
/// chosen, with the remedy for whatever is missing. Print it, as `unisono doctor` does.
///
/// ```
/// let diagnosis = unisono::Diagnosis::new(4);
/// assert!(diagnosis.to_string().contains("UNISONO_TIMEOUT"));
/// ```
#[derive(Clone, Debug)]
pub struct Diagnosis {
    /// Each heading, and its rows.
    sections: Vec<(String, Vec<Row>)>,
    problems: Vec<Error>,
}

/// A name, and what was found under it.
type Row = (String, String);

impl Diagnosis {
    /// Examines this process and its environment, for a team of `ranks`. It loads the libraries
    /// that it finds, and contacts nobody.
    pub fn new(ranks: usize) -> Diagnosis {
        let (config, problems) = Config::from_env_leniently();
        let mut diagnosis = Diagnosis { sections: Vec::new(), problems };
        let (settings, config) = (settings(&config), config.with_merged_rules());
        let uses_ucx = config.transport == TransportChoice::Ucx;
        let shares_memory = config.transport == TransportChoice::Auto;
        // The hierarchy needs ranks that share memory, and a host or a domain with more than one.
        let halves = Division { parts: 2, smallest: ranks / 2, largest: ranks.div_ceil(2) };
        let halves = (shares_memory && ranks > 2).then_some(halves);
        let uses_rdma = config.transport != TransportChoice::Tcp
            && matches!(ucx::Rdma::here(&config), ucx::Rdma::Usable(_));
        let interface = describe_interface(&config, uses_rdma, None);
        let link = config.algorithms.link(Link::among(interface.into_iter()));
        let algorithms = |shares_memory, division, link, layout: &str| {
            let topology =
                Topology { size: ranks, shares_memory, division, link, ..Topology::default() };
            (format!("Algorithms for a team of {ranks} {layout}"), algorithms(&config, &topology))
        };
        let launch = Launch::from_env(&config);
        let spans_machines =
            launch.as_ref().is_ok_and(|launch| launch.spans_machines == Some(true));
        if spans_machines {
            diagnosis.problems.extend(require_named(&config).err());
        }
        diagnosis.problems.extend(config.check_network().err());
        diagnosis.sections = vec![
            ("Backends".into(), diagnosis.backends(&config, uses_ucx)),
            ("Launcher".into(), diagnosis.launch(launch)),
            ("Settings".into(), settings),
            ("Link between hosts".into(), link_rows(interface, link)),
            algorithms(shares_memory, halves, Link::LOOPBACK, "on one host"),
            algorithms(false, None, link, "over the network, one rank a host"),
        ];
        diagnosis.sections.extend(halves.map(|_| algorithms(false, halves, link, "on two hosts")));
        diagnosis
    }

    /// What would keep a job from starting. A missing library counts only if the job needs it.
    pub fn problems(&self) -> &[Error] {
        &self.problems
    }

    /// This process's rank, and the settings with which `unisono doctor` meets the other doctors of its
    /// launch. `None` if there are no others, or if a process of the job itself has this rank. The job's
    /// name is changed, so that a doctor never takes the place of such a process.
    #[doc(hidden)]
    pub fn place_among_doctors() -> Option<(usize, Config)> {
        let config = Config::from_env().ok()?;
        let launch =
            Launch::from_env(&config).ok().filter(|it| it.size > 1 && !is_rank_taken(it))?;
        let job = Some(format!("{} (doctor)", launch.job));
        Some((launch.rank, Config { job, join: false, ..config }))
    }

    /// One row for each backend and each library that it needs.
    fn backends(&mut self, config: &Config, needs_ucx: bool) -> Vec<Row> {
        let wants_ucx = needs_ucx || config.ucx_library.is_some();
        let ucc = ucc::load_if_selected(config);
        let mut rows = vec![
            ("shared memory".into(), format!("built in, reducing with {}", reduce::best_isa())),
            self.library("UCX", ucx::describe(config.ucx_library.as_deref()), wants_ucx),
        ];
        let ucc = ucc.and_then(|()| ucc::describe(config.ucc_library.as_deref()));
        rows.push(("RDMA".into(), ucx::Rdma::here(config).to_string()));
        rows.push(self.library("UCC", ucc, config.algorithms.name_ucc()));
        let gpus = crate::gpu::describe_libraries(config).into_iter();
        rows.extend(gpus.map(|(name, version, is_wanted)| self.library(name, version, is_wanted)));
        rows
    }

    fn library(&mut self, name: &str, version: Result<String>, is_wanted: bool) -> Row {
        let finding = match version {
            Ok(version) => version,
            Err(error) if is_wanted => self.report(error),
            Err(Error::Unavailable { problem, .. }) => format!("absent, and optional: {problem}"),
            Err(error) => error.to_string(),
        };
        (name.into(), finding)
    }

    fn launch(&mut self, launch: Result<Launch>) -> Vec<Row> {
        let name = launcher().unwrap_or("none. Start several ranks with `unisono run`");
        let place = match launch {
            Ok(Launch { rank, size, rendezvous: Some(rendezvous), .. }) => {
                format!("rank {rank} of {size}, meeting at {rendezvous}")
            }
            Ok(Launch { rank, size, .. }) => format!("rank {rank} of {size}, on one host"),
            Err(error) => self.report(error),
        };
        vec![("detected".into(), name.into()), ("this process".into(), place)]
    }

    /// Keeps a problem for the end, and returns what its row says.
    fn report(&mut self, problem: Error) -> String {
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
        "unusable: see Problems".into()
    }
}

fn settings(config: &Config) -> Vec<Row> {
    let defaults = Config::default();
    let rows = config.variables().zip(defaults.variables()).map(|((name, value), (_, default))| {
        let finding = match value.as_str() {
            "" => "(unset)".into(),
            _ if value == default => format!("{value} (default)"),
            _ => value,
        };
        (name.into(), finding)
    });
    rows.collect()
}

/// The model from which the defaults between hosts follow, if the other hosts are like this one.
fn link_rows(interface: Option<Interface>, link: Link) -> Vec<Row> {
    let is_set = link != Link::among(interface.into_iter());
    let source = if is_set { "as the rules set it" } else { "assumed; `unisono tune` measures it" };
    let interface = interface.map_or("not known until a job starts".into(), |it| it.to_string());
    vec![("interface".into(), interface), ("model".into(), format!("{link}, {source}"))]
}

fn algorithms(config: &Config, topology: &Topology) -> Vec<Row> {
    let row = |collective: Collective| (collective.to_string(), plan(config, collective, topology));
    let rows: Vec<Row> = Collective::iter().map(row).collect();
    match rows.iter().all(|(_, plan)| *plan == rows[0].1) {
        true => vec![("every collective".into(), rows[0].1.clone())],
        false => rows,
    }
}

/// What the selector answers for one collective as its size grows: `knomial; from 8K ring`.
fn plan(config: &Config, collective: Collective, topology: &Topology) -> String {
    let describe = |bytes| {
        let query = Query::new(collective, bytes).reproducible(config.reproducible);
        match select(&config.algorithms, &query, topology) {
            Implementation::Hierarchy(form, InterHost::Ucc) => {
                format!("{form} with ucc between hosts")
            }
            Implementation::Hierarchy(form, _) if topology.shares_memory => {
                let undivided = Topology { division: None, ..*topology };
                let flat = select(&config.algorithms, &query, &undivided);
                format!("{form} if ranks span sockets, NUMA nodes or caches, else {flat}")
            }
            other => other.to_string(),
        }
    };
    // An empty call runs as a barrier, so the first size that matters is one byte.
    let has_size = has_agreed_size(collective);
    let bounds = config.algorithms.bounds().into_iter().filter(|&bytes| has_size && bytes > 1);
    let mut steps = vec![(0, describe(usize::from(has_size)))];
    steps.extend(bounds.map(|bytes| (bytes, describe(bytes))));
    steps.dedup_by(|next, last| next.1 == last.1);
    let steps = steps.into_iter().map(|(bytes, choice)| match bytes {
        0 => choice,
        _ => format!("from {} {choice}", show_size(bytes)),
    });
    steps.collect::<Vec<_>>().join("; ")
}

impl Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, rows) in &self.sections {
            writeln!(f, "{heading}")?;
            rows.iter().try_for_each(|(name, finding)| writeln!(f, "  {name:<21} {finding}"))?;
            writeln!(f)?;
        }
        writeln!(f, "{}", if self.problems.is_empty() { "No problems found" } else { "Problems" })?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "  {problem}"))
    }
}
