//! The process that ssh starts on each host. It is the parent of that host's supervisor.

use std::env;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use tokio::io::{BufReader, Stdin};
use tokio::net::TcpSocket;
use tokio::time::timeout;
use unisono::internal::{hostname, machine_id};

use super::tunnel::Tunnel;
use super::{Assignment, FromAgent, GREETING, LOGIN_TIMEOUT, Location, ToAgent, VERSION};
use crate::os::{Signal, signals};
use crate::run::job::Job;
use crate::run::launcher::SupervisorProcess;
use crate::run::link::Order;
use crate::run::trace::TraceFile;

/// Runs the part of a job that a coordinator sends to stdin.
pub fn serve_as_agent() -> Result<ExitCode> {
    crate::block_on(async {
        let greeting = format!("\n{GREETING}{VERSION}\n").into();
        let (tunnel, writing) = Tunnel::open(tokio::io::stdout(), greeting);
        let input = BufReader::new(tokio::io::stdin());
        let mut agent = Agent { tunnel, input, timeout: LOGIN_TIMEOUT };
        if let Some(outcome) = agent.run().await.transpose() {
            agent.tunnel.send(FromAgent::Ended(outcome.map_err(|error| format!("{error:#}"))));
            let limit = agent.timeout.max(LOGIN_TIMEOUT);
            drop(agent);
            _ = timeout(limit, writing).await;
        }
        Ok(ExitCode::SUCCESS)
    })
}

struct Agent {
    tunnel: Tunnel<FromAgent>,
    input: BufReader<Stdin>,
    timeout: Duration,
}

impl Agent {
    /// Returns the supervisor's status, or `None` if the coordinator has gone.
    async fn run(&mut self) -> Result<Option<u8>> {
        let Some(ToAgent::Prepare(assignment)) = self.receive().await else { return Ok(None) };
        let Assignment { mut job, directory, ports, timeout } = *assignment;
        self.timeout = timeout;
        if let Err(error) = env::set_current_dir(&directory) {
            let (host, directory) = (hostname(), Path::new(&directory).display());
            let instead = env::current_dir()?.display().to_string();
            eprintln!("unisono: {host} cannot enter {directory}: {error}; starting in {instead}");
        }
        let reserved = ports.map(reserve_port).transpose()?;
        let port = reserved.as_ref().map(TcpSocket::local_addr).transpose()?.map(|it| it.port());
        // The variable holds the client's address and port, and then the server's.
        let connection = env::var("SSH_CONNECTION").unwrap_or_default();
        let ip = |index| connection.split(' ').nth(index)?.parse::<IpAddr>().ok();
        let (hostname, machine) = (hostname(), machine_id()?);
        let location = Location { hostname, machine, client_ip: ip(0), server_ip: ip(2), port };
        self.tunnel.send(FromAgent::Ready(location));

        let Some(ToAgent::Start { rendezvous }) = self.receive().await else { return Ok(None) };
        job.part.as_mut().context("the job has no part for this host")?.rendezvous = rendezvous;
        let trace = TraceFile::begin_for(&mut job)?;
        let status = self.supervise(job).await;
        trace.into_iter().for_each(TraceFile::finish);
        status
    }

    async fn receive(&mut self) -> Option<ToAgent> {
        self.tunnel.receive(&mut self.input, &[], self.timeout).await.ok()
    }

    /// Relays between the tunnel and a supervisor until that exits.
    async fn supervise(&mut self, job: Job) -> Result<Option<u8>> {
        let mut signals = signals::listen()?;
        let mut supervisor = SupervisorProcess::start(&Order::Run(job.into()), |command| {
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped())
        })?;
        let (Agent { tunnel, input, timeout }, child) = (self, &mut supervisor.child);
        let piped = "the supervisor's files are pipes";
        let sinks = [tunnel.sink(0, child.stdin.take().expect(piped)).0];
        let outputs = [
            tunnel.send_stream(0, child.stdout.take().expect(piped)),
            tunnel.send_stream(1, child.stderr.take().expect(piped)),
        ];
        let next = async |mut input| match tunnel.receive(&mut input, &sinks, *timeout).await {
            Ok(ToAgent::Order(order)) => Some((order, input)),
            _ => None,
        };
        let mut orders = std::pin::pin!(futures::stream::unfold(input, next));
        let (link, mut is_alone) = (&mut supervisor.link, false);
        let status = loop {
            tokio::select! {
                status = child.wait() => break status?,
                Some(report) = link.receive() => tunnel.send(FromAgent::Report(report)),
                Some(signal) = signals.next() => link.send(&Order::Signal(signal.as_raw())),
                order = orders.next(), if !is_alone => {
                    is_alone = order.is_none();
                    link.send(&order.unwrap_or(Order::Signal(Signal::KILL.as_raw())));
                }
            }
        };
        let status = supervisor.clean_up(status);
        while let Some(report) = supervisor.link.receive().await {
            tunnel.send(FromAgent::Report(report));
        }
        tunnel.lift_limits();
        futures::future::join_all(outputs).await;
        status.map(|status| (!is_alone).then_some(status))
    }
}

/// Binds a socket to one of `ports`, and does not listen. That keeps the kernel from giving the port
/// to another socket, but lets a rank listen on it.
fn reserve_port(ports: RangeInclusive<u16>) -> Result<TcpSocket> {
    for port in ports.clone() {
        let (socket, any) = match TcpSocket::new_v6() {
            Ok(socket) => (socket, IpAddr::from(Ipv6Addr::UNSPECIFIED)),
            Err(_) => (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()),
        };
        if socket.bind((any, port).into()).is_ok() {
            socket.set_reuseaddr(true)?;
            return Ok(socket);
        }
    }
    bail!("no port from {} to {} is free for the rendezvous", ports.start(), ports.end())
}
