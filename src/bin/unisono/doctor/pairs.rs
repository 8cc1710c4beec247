//! Checking and timing the way between each pair of a job's hosts.
//!
//! The first rank of each host speaks for it. These ranks first all greet each other, under a time limit
//! that ends before the library would give a rank up. So every pair that cannot talk is found, and the
//! team is still there to report them. If there is none, the pairs are timed in rounds, in each of which
//! a host has one partner.
//!
//! A collective might need a pair that cannot talk. So reports go from a rank to the first of its host,
//! and from there to rank 0.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::{join_all, try_join};
use serde::Serialize;
use serde::de::DeserializeOwned;
use unisono::Comm;
use unisono::internal::{HostOfRank, hosts_of_ranks, route};

const REPORT_TAG: u64 = 0;
const GREETING_TAG: u64 = 1;
const TIMING_TAG: u64 = 2;
/// Each figure is measured for about this long, or for a few round trips if that is longer.
const TIME_FOR_A_FIGURE: f64 = 0.1;
const LONGEST_MESSAGE: usize = 32 << 20;

pub struct Survey {
    comm: Comm,
    hosts: Vec<HostOfRank>,
    /// The first rank of each host.
    speakers: Vec<usize>,
    /// The ranks next to this one on the way of the reports.
    parent: Option<usize>,
    children: Vec<usize>,
}

impl Survey {
    pub fn new(comm: Comm) -> Survey {
        let (hosts, own) = (hosts_of_ranks(&comm), comm.rank());
        let speakers = Vec::from_iter((0..hosts.len()).filter(|&it| hosts[it].first_rank == it));
        let parent_of = |rank: usize| match hosts[rank].first_rank {
            first if first == rank => (rank != 0).then_some(0),
            first => Some(first),
        };
        let children = (0..hosts.len()).filter(|&rank| parent_of(rank) == Some(own)).collect();
        Survey { parent: parent_of(own), children, comm, hosts, speakers }
    }

    /// Has rank 0 print the findings, and returns whether all pairs can talk. A pair gets `limit` for that.
    pub async fn run(mut self, limit: Duration) -> Result<bool> {
        // No greeting's time may run while a rank is still connecting.
        self.gather::<()>(Vec::new()).await?;
        self.spread(true).await?;
        let silent = self.greet(limit).await;
        let silent = BTreeSet::from_iter(self.gather(silent).await?);
        if !silent.is_empty() && self.parent.is_none() {
            let limit = humantime::format_duration(limit);
            let line = |&(one, other): &(usize, usize)| {
                let [one, other] = [one, other].map(|rank| self.name(rank));
                format!("  {one} and {other} cannot talk: no message has passed within {limit}\n")
            };
            crate::print(&format!(
                "\nProblems between hosts\n{}",
                String::from_iter(silent.iter().map(line))
            ))?;
        }
        if !self.spread(silent.is_empty()).await? {
            // Leaving the team would wait for the greetings.
            std::mem::forget(self);
            return Ok(false);
        }
        let rows = self.time_all().await?;
        let mut rows = self.gather(rows).await?;
        if self.parent.is_none() {
            rows.sort();
            let lines = String::from_iter(rows.into_iter().map(|(_, line)| line));
            crate::print(&match self.speakers.len() {
                1 => format!("\nAll {} ranks have met, on one host\n", self.hosts.len()),
                _ => format!("\nBetween hosts: one-way latency, bandwidth and route\n{lines}"),
            })?;
        }
        self.spread(true).await?;
        Ok(self.comm.close().await.map(|()| true)?)
    }

    fn name(&self, rank: usize) -> String {
        format!("{} (rank {rank})", self.hosts[rank].name)
    }

    /// Returns `own` and all that the ranks below this one have, which goes on to the parent.
    async fn gather<T: Serialize + DeserializeOwned + Send + 'static>(
        &mut self,
        mut own: Vec<T>,
    ) -> Result<Vec<T>> {
        for child in self.children.clone() {
            let theirs = self.comm.recv_value::<Vec<T>>(child, REPORT_TAG).await;
            own.extend(theirs.with_context(|| self.waiting_for(child))?);
        }
        if let Some(parent) = self.parent {
            let sent = self.comm.send_value(&own, parent, REPORT_TAG).await;
            sent.with_context(|| self.waiting_for(parent))?;
        }
        Ok(own)
    }

    /// Returns rank 0's `value`.
    async fn spread(&mut self, mut value: bool) -> Result<bool> {
        if let Some(parent) = self.parent {
            let received = self.comm.recv_value(parent, REPORT_TAG).await;
            value = received.with_context(|| self.waiting_for(parent))?;
        }
        for child in self.children.clone() {
            let sent = self.comm.send_value(&value, child, REPORT_TAG).await;
            sent.with_context(|| self.waiting_for(child))?;
        }
        Ok(value)
    }

    fn waiting_for(&self, peer: usize) -> String {
        format!("{} was waiting for {}", self.name(self.comm.rank()), self.name(peer))
    }

    /// Returns the pairs of this rank and another that could not exchange a message.
    async fn greet(&mut self, limit: Duration) -> Vec<(usize, usize)> {
        let own = self.comm.rank();
        let peers = self.speakers.iter().filter(|&&it| it != own && self.speakers.contains(&own));
        let greetings = Vec::from_iter(peers.map(|&peer| {
            let sending = self.comm.send(vec![0u8], peer, GREETING_TAG);
            let both = try_join(sending, self.comm.recv(vec![0u8], peer, GREETING_TAG));
            async move {
                let has_passed = matches!(tokio::time::timeout(limit, both).await, Ok(Ok(_)));
                (!has_passed).then_some((own.min(peer), own.max(peer)))
            }
        }));
        join_all(greetings).await.into_iter().flatten().collect()
    }

    /// Returns a line for the way from this rank to each other host, with the pair to sort it by.
    async fn time_all(&mut self) -> Result<Vec<((usize, usize), String)>> {
        let (own, count, mut rows) = (self.comm.rank(), self.speakers.len(), Vec::new());
        let Some(index) = self.speakers.iter().position(|&it| it == own) else { return Ok(rows) };
        for round in 0..count {
            let peer = self.speakers[(count + round - index) % count];
            if peer == own {
                continue;
            }
            let comm = &mut self.comm;
            let figures = async {
                if own < peer {
                    let figures = time(comm, peer).await?;
                    acknowledge(comm, peer).await.map(|()| figures)
                } else {
                    acknowledge(comm, peer).await?;
                    time(comm, peer).await
                }
            };
            let (latency, bandwidth) = figures.await.with_context(|| self.waiting_for(peer))?;
            let (micros, gigabits) = (latency * 1e6, bandwidth * 8e-9);
            let (from, to, route) = (self.name(own), self.name(peer), route(&self.comm, peer));
            rows.push((
                (own, peer),
                format!("  {from} -> {to} {micros:>9.1} µs {gigabits:>8.3} Gbit/s  {route}\n"),
            ));
        }
        Ok(rows)
    }
}

/// The one-way latency to `peer` in seconds, and the bandwidth in bytes a second. The latency is half the
/// median round trip of one byte, and the bandwidth is that of one long message.
async fn time(comm: &mut Comm, peer: usize) -> unisono::Result<(f64, f64)> {
    let mut round_trip = async |len: usize| {
        let (message, start) = (vec![1u8; len], Instant::now());
        let _kept = comm.send(message, peer, TIMING_TAG).await?;
        comm.recv(vec![0u8], peer, TIMING_TAG).await.map(|_| start.elapsed().as_secs_f64())
    };
    // The first waits until the peer has finished its last round.
    round_trip(1).await?;
    let mut times = Vec::new();
    while times.len() < 5 || times.len() < 1000 && times.iter().sum::<f64>() < TIME_FOR_A_FIGURE {
        times.push(round_trip(1).await?);
    }
    times.sort_by(f64::total_cmp);
    let (shortest, median) = (times[0], times[times.len() / 2]);

    let mut len = 64 << 10;
    while len < LONGEST_MESSAGE && round_trip(len).await? < TIME_FOR_A_FIGURE.max(8.0 * median) {
        len *= 2;
    }
    let long = round_trip(len).await?.min(round_trip(len).await?);
    round_trip(0).await?;
    Ok((median / 2.0, len as f64 / (long - shortest).max(long / 2.0)))
}

/// Answers each message of a peer that is in [`time`], up to the empty one.
async fn acknowledge(comm: &mut Comm, peer: usize) -> unisono::Result<()> {
    let mut buffer = vec![1u8; LONGEST_MESSAGE];
    loop {
        let received = comm.recv_up_to(buffer, peer, TIMING_TAG).await?;
        comm.send(vec![0u8], peer, TIMING_TAG).await?;
        if received.len == 0 {
            return Ok(());
        }
        buffer = received.buffer;
    }
}
