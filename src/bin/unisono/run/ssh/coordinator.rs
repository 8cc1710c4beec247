//! The process that starts a job's hosts, and decides what concerns them all.
//!
//! Each host's supervisor reports the first failure there, with the rank that the failed one had lost,
//! if any. The coordinator ends the other hosts, and names the failure that was reported first, unless
//! the lost rank's host fails too. That one is then the cause.

use std::env;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::{OptionFuture, join_all};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};
use unisono::Config;

use super::session::{Session, THIS_HOST};
use super::tunnel::Tunnel;
use super::{Assignment, FromAgent, Location, ToAgent};
use crate::os::{Signal, descriptors, processes, signals};
use crate::run::ending::{finish_output, status_for, status_for_lost_output};
use crate::run::hosts::Hosts;
use crate::run::job::{Job, Part};
use crate::run::link::{Failure, Link, Order, Report};
use crate::run::output::Output;
use crate::run::spawner::{is_set_by_outer_launcher, random_id};

/// The ranks get the launcher's variables whose names start with one of these.
const FORWARDED: [&str; 6] = ["UNISONO_", "UCX_", "UCC_", "NCCL_", "RUST_LOG", "RUST_BACKTRACE"];
/// How long the hosts get to confirm that a second Ctrl-C has killed their ranks.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs `job` on `hosts`, and returns its status.
pub async fn coordinate(job: Job, hosts: Hosts, link: Link<Report, Order>) -> Result<u8> {
    let config = Config::from_env()?;
    descriptors::raise_limit(64 + 16 * hosts.list.len() as u64)?;
    let mut coordinator = Coordinator {
        hosts: Vec::new(),
        rendezvous: hosts.rendezvous.clone().or(config.rendezvous.clone()),
        keep_going: job.keep_going,
        link,
        output: Output::new(false)?,
        sessions: JoinSet::new(),
        writers: Vec::new(),
        has_started: false,
        failures: Vec::new(),
        status: None,
        stop_signals: Vec::new(),
        give_up_at: None,
    };
    let messages = coordinator.connect(job, &hosts, &config)?;
    coordinator.run(messages).await;
    coordinator.sessions.shutdown().await;
    processes::kill_descendants(&[])?;
    let Coordinator { output, writers, mut link, stop_signals, status, .. } = coordinator;
    let writing = async {
        join_all(writers).await;
        output.finish(None).await
    };
    let output_status = finish_output(writing, &mut link, stop_signals.last().copied()).await;
    Ok(status.or(output_status).unwrap_or(0))
}

struct Coordinator {
    hosts: Vec<Host>,
    /// The rendezvous that the user has chosen.
    rendezvous: Option<String>,
    keep_going: bool,
    link: Link<Report, Order>,
    output: Output,
    sessions: JoinSet<()>,
    /// The tasks that pass the hosts' output to `output`.
    writers: Vec<JoinHandle<()>>,
    has_started: bool,
    /// The first failure of each host that has one, with the host's number, in the order of arrival.
    failures: Vec<(usize, Failure)>,
    /// Set once the cause of the job's failure has been named, or the coordinator has ended the job.
    status: Option<u8>,
    /// The signals that have asked the job to end.
    stop_signals: Vec<Signal>,
    /// When to stop waiting for the hosts.
    give_up_at: Option<Instant>,
}

struct Host {
    name: String,
    ranks: Range<usize>,
    tunnel: Tunnel<ToAgent>,
    /// Known once the agent is ready.
    location: Option<Location>,
    /// These two are as the host has last reported them in [`Report::Waiting`].
    is_waiting: bool,
    has_succeeded: bool,
    has_ended: bool,
}

type Messages = mpsc::UnboundedReceiver<(usize, FromAgent)>;

impl Coordinator {
    /// Opens a session with each host, and sends it its part of the job.
    fn connect(&mut self, mut job: Job, hosts: &Hosts, config: &Config) -> Result<Messages> {
        let name = config.job.clone().filter(|_| !is_set_by_outer_launcher());
        let name = Some(name.map_or_else(random_id, Ok)?);
        job.variables = [forwarded_variables(config)?, job.variables].concat();
        let directory = env::current_dir().context("cannot find the working directory")?;
        let world_size = hosts.list.iter().map(|host| host.ranks).sum();
        let needs_port = hosts.list.len() > 1 && self.rendezvous.is_none();
        let (sender, messages) = mpsc::unbounded_channel();
        for (number, host) in hosts.list.iter().enumerate() {
            let (session, writers) =
                Session::open(&hosts.ssh, &host.destination, number, &mut self.output)?;
            let first_rank = self.hosts.last().map_or(0, |last| last.ranks.end);
            let coordinated_as = name.clone();
            let part =
                Part { host: number, first_rank, world_size, rendezvous: None, coordinated_as };
            let job = Job { ranks: host.ranks, part: Some(part), ..job.clone() };
            self.hosts.push(Host {
                name: host.destination.clone(),
                ranks: job.local_ranks(),
                tunnel: session.tunnel.clone(),
                location: None,
                is_waiting: false,
                has_succeeded: false,
                has_ended: false,
            });
            let ports = (number == 0 && needs_port).then(|| config.ports.clone().unwrap_or(0..=0));
            let (directory, timeout) = (directory.clone().into(), config.timeout);
            session
                .tunnel
                .send(ToAgent::Prepare(Assignment { job, directory, ports, timeout }.into()));
            let sender = sender.clone();
            self.sessions.spawn(session.run(timeout, move |it| _ = sender.send((number, it))));
            self.writers.extend(writers);
        }
        Ok(messages)
    }

    /// Returns when all hosts have ended, or when there is no point in waiting for them.
    async fn run(&mut self, mut messages: Messages) {
        while !self.hosts.iter().all(|host| host.has_ended) {
            tokio::select! {
                Some((host, message)) = messages.recv() => self.react(host, message),
                order = self.link.next_order() => order.signal().into_iter().for_each(|it| self.pass_on(it)),
                Some(error) = self.output.error() => {
                    self.status.get_or_insert(status_for_lost_output(&error));
                    self.end();
                }
                Some(()) = OptionFuture::from(self.give_up_at.map(sleep_until)) => break,
            }
            self.name_cause(true);
        }
        self.name_cause(false);
    }

    fn react(&mut self, number: usize, message: FromAgent) {
        let host = &mut self.hosts[number];
        match message {
            _ if host.has_ended => return,
            FromAgent::Ready(location) => {
                host.location = Some(location);
                return self.start_if_all_are_ready();
            }
            FromAgent::Report(Report::Failed(failure)) => {
                let description = format!("on {}, {}", host.name, failure.description);
                return self.fail(number, Failure { description, ..failure });
            }
            FromAgent::Report(Report::Waiting { is_waiting, has_succeeded }) => {
                (host.is_waiting, host.has_succeeded) = (is_waiting, has_succeeded);
            }
            FromAgent::Ended(outcome) => {
                host.has_ended = true;
                host.has_succeeded |= outcome == Ok(0) && !host.is_waiting;
                let (description, status) = match outcome {
                    Ok(status) => (format!("{} ended with status {status}", host.name), status),
                    Err(problem) => (format!("{}: {problem}", host.name), 1),
                };
                if status != 0 {
                    self.fail(number, Failure { description, status, lost_rank: None });
                }
            }
        }
        if self.hosts.iter().all(|host| host.has_ended || host.is_waiting) {
            let has_succeeded = self.hosts.iter().any(|host| host.has_succeeded);
            self.tell_all(|| Order::NoTeamIsLeft { has_succeeded });
        }
    }

    fn start_if_all_are_ready(&mut self) {
        let locations = self.hosts.iter().map(|host| host.location.as_ref());
        let Some(locations) = locations.collect::<Option<Vec<_>>>() else { return };
        if self.give_up_at.is_some() {
            return;
        }
        let is_first_here = self.hosts[0].name == THIS_HOST;
        let rendezvous =
            self.rendezvous.clone().or_else(|| rendezvous_on(&locations, is_first_here));
        for host in &self.hosts {
            host.tunnel.send(ToAgent::Start { rendezvous: rendezvous.clone() });
        }
        self.hosts[0].tunnel.send_stream(0, tokio::io::stdin());
        self.has_started = true;
    }

    fn fail(&mut self, host: usize, failure: Failure) {
        if self.failures.iter().all(|(other, _)| *other != host) {
            self.failures.push((host, failure));
        }
        if !self.keep_going || !self.has_started {
            self.end();
        }
    }

    fn end(&mut self) {
        match self.has_started {
            true => self.tell_all(|| Order::End),
            false => self.give_up_at = Some(Instant::now()),
        }
    }

    /// Prints the line that names the cause of the job's failure, if that is known and has not been
    /// named yet. With `may_wait`, it is not known while the host of a lost rank may yet fail.
    fn name_cause(&mut self, may_wait: bool) {
        let (None, Some((first_host, first))) = (self.status, self.failures.first()) else {
            return;
        };
        let host_of = |rank| self.hosts.iter().position(|host| host.ranks.contains(&rank));
        let suspect = first.lost_rank.and_then(host_of).filter(|host| host != first_host);
        let cause = match self.failures.iter().find(|(host, _)| Some(*host) == suspect) {
            Some((_, cause)) => cause,
            None if may_wait && suspect.is_some_and(|host| !self.hosts[host].has_ended) => return,
            None => first,
        };
        self.output.say(&cause.message());
        self.status = Some(cause.status);
    }

    fn pass_on(&mut self, signal: Signal) {
        let kills =
            signal == Signal::KILL || signal == Signal::INT && self.stop_signals.contains(&signal);
        if kills || signals::ENDING.contains(&signal) {
            self.stop_signals.push(signal);
            if kills || !self.has_started {
                self.name_cause(false);
                self.status.get_or_insert(status_for(signal));
                let patience = if self.has_started { KILL_TIMEOUT } else { Duration::ZERO };
                self.give_up_at.get_or_insert(Instant::now() + patience);
            }
        }
        if self.has_started {
            self.tell_all(|| Order::Signal(signal.as_raw()));
        }
    }

    fn tell_all(&self, order: impl Fn() -> Order) {
        self.hosts.iter().for_each(|host| host.tunnel.send(ToAgent::Order(order())));
    }
}

/// The launcher's settings, and a fresh secret unless the user has set one.
fn forwarded_variables(config: &Config) -> Result<Vec<(OsString, OsString)>> {
    let is_forwarded =
        |name: &[u8]| FORWARDED.iter().any(|start| name.starts_with(start.as_bytes()));
    let mut variables =
        Vec::from_iter(env::vars_os().filter(|it| is_forwarded(it.0.as_encoded_bytes())));
    if config.secret.is_none() {
        variables.push(("UNISONO_SECRET".into(), (random_id()? + &random_id()?).into()));
    }
    Ok(variables)
}

/// The address of the port that the first host has reserved, if it has.
///
/// The name that the user gave may be an alias in ssh's configuration, which the other hosts do not
/// know. So this takes the address at which ssh reached the host, or from which ssh reached the others.
fn rendezvous_on(hosts: &[&Location], is_first_here: bool) -> Option<String> {
    let (first, port) = (hosts[0], hosts[0].port?);
    if hosts.iter().all(|host| host.machine == first.machine) {
        return Some(format!("localhost:{port}"));
    }
    let seen_by_others = hosts.iter().filter(|_| is_first_here).filter_map(|host| host.client_ip);
    let mut addresses =
        first.server_ip.into_iter().chain(seen_by_others).map(|ip| ip.to_canonical());
    Some(match addresses.find(|ip: &IpAddr| !ip.is_loopback()) {
        Some(ip) => SocketAddr::new(ip, port).to_string(),
        None => format!("{}:{port}", first.hostname),
    })
}
