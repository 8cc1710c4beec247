//! The command line of `unisono run`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use clap::builder::RangedU64ValueParser;

use super::hosts::{self, Hosts};
use super::job::{Job, MAX_RANKS, Part};
use super::launcher::{launch, run_supervisor};
use super::link::Order;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("over_ssh").args(["hosts", "hostfile"])))]
#[command(group(ArgGroup::new("several_hosts").args(["hosts", "hostfile", "nodes"])))]
pub struct Options {
    /// How many ranks to start on this host, or on each host that gives no number of its own
    #[arg(short = 'n', long, required_unless_present = "over_ssh")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_RANKS as u64))]
    ranks: Option<usize>,
    /// Start the ranks over ssh, on hosts such as a,user@b:4,[fd00::1]:4,node[01-16]
    #[arg(short = 'H', long, visible_alias = "host", value_name = "[USER@]HOST[:RANKS],...")]
    hosts: Vec<String>,
    /// The same for the hosts in a file, one on each line
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// OpenSSH's client, with options such as "ssh -p 2222" [default: ssh]
    #[arg(long, value_name = "COMMAND", requires = "over_ssh")]
    ssh: Option<String>,
    /// How many hosts the job has, if each runs this command itself. They may start in any order
    #[arg(long, value_name = "N", requires_all = ["node_rank", "rendezvous"])]
    nodes: Option<u16>,
    /// Which of them this is, from 0
    #[arg(long, value_name = "I", requires = "nodes", conflicts_with = "over_ssh")]
    node_rank: Option<u16>,
    /// Where the ranks meet: a free port on the first host. With --hosts, one is found by default
    #[arg(long, value_name = "HOST:PORT", requires = "several_hosts")]
    rendezvous: Option<String>,
    #[command(flatten)]
    job: Job,
}

impl Options {
    /// Runs the job to its end, and returns the status to exit with.
    pub fn run(self) -> Result<ExitCode> {
        let Options { ranks, mut hosts, hostfile, ssh, nodes, node_rank, rendezvous, job } = self;
        if let Some(path) = &hostfile {
            let text = std::fs::read_to_string(path);
            hosts.push(text.with_context(|| format!("cannot read {}", path.display()))?);
        }
        if !hosts.is_empty() {
            let ssh = shlex::split(ssh.as_deref().unwrap_or("ssh")).filter(|it| !it.is_empty());
            let ssh = ssh.context("--ssh: write a command as a shell would take it")?;
            let hosts = Hosts { list: hosts::parse(&hosts.join("\n"), ranks)?, ssh, rendezvous };
            return run_supervisor(Order::RunOnHosts(job.into(), hosts));
        }
        let mut job = Job { ranks: ranks.unwrap_or_default(), ..job };
        if let Some((count, host)) = nodes.zip(node_rank) {
            ensure!(
                host < count,
                "there is no host {host} among {count}; --node-rank counts from 0"
            );
            let (host, world_size) = (usize::from(host), usize::from(count) * job.ranks);
            let first_rank = host * job.ranks;
            job.part =
                Some(Part { host, first_rank, world_size, rendezvous, coordinated_as: None });
        }
        launch(job)
    }
}
