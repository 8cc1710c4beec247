//! An echo of 100 bytes, by `rpc` and by tonic. Both use the same two processes and runtimes, and
//! take turns, so that a drift in the machine's speed affects both alike.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::future::try_join_all;
use unisono::Comm;
use unisono::service::Rpc;

use crate::{grpc, quantile};

const PAYLOAD: Bytes = Bytes::from_static(&[7; 100]);
const CALLERS: usize = 64;
const ROUNDS: usize = 5;
const TURN: Duration = Duration::from_millis(250);

#[derive(Clone)]
enum Client {
    Unisono(Rpc<Bytes, Bytes>),
    Tonic(grpc::Client),
}

#[derive(Default)]
struct Samples {
    microseconds: Vec<f64>,
    calls_per_second: Vec<f64>,
}

pub async fn run(comm: &mut Comm, runtime: &str) -> Result<()> {
    let echo = comm.job().rpc::<Bytes, Bytes>("echo");
    let finished = comm.job().channel::<()>("finished");
    if comm.rank() == 1 {
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("tonic");
        grpc::spawn_server(&socket)?;
        tokio::spawn(echo.serve(async |_, query| query));
        comm.broadcast_value(Some(&socket), 1).await?;
        return Ok(finished.recv().await.map(drop)?);
    }
    let socket: PathBuf = comm.broadcast_value(None, 1).await?;
    let clients = [Client::Unisono(echo), Client::Tonic(grpc::Client::connect(&socket).await?)];
    let mut samples: [Samples; 2] = Default::default();
    for client in &clients {
        client.turn(CALLERS).await?;
    }
    for _ in 0..ROUNDS {
        for (client, samples) in clients.iter().zip(&mut samples) {
            samples.microseconds.extend(client.turn(1).await?.0);
            samples.calls_per_second.push(client.turn(CALLERS).await?.1);
        }
    }
    print(runtime, samples);
    Ok(finished.send(1, &()).await?)
}

impl Client {
    /// Calls from that many tasks. Returns each call's microseconds, and the calls in a second.
    async fn turn(&self, callers: usize) -> Result<(Vec<f64>, f64)> {
        let start = Instant::now();
        let tasks = (0..callers).map(|_| tokio::spawn(self.clone().call_until(start + TURN)));
        let (times, elapsed) = (try_join_all(tasks).await?, start.elapsed());
        let times = times.into_iter().collect::<Result<Vec<_>>>()?.concat();
        let rate = times.len() as f64 / elapsed.as_secs_f64();
        Ok((times, rate))
    }

    async fn call_until(mut self, end: Instant) -> Result<Vec<f64>> {
        let (mut times, mut start) = (Vec::new(), Instant::now());
        while start < end {
            let reply = match &mut self {
                Client::Unisono(rpc) => rpc.call(1, &PAYLOAD).await?,
                Client::Tonic(client) => client.call(PAYLOAD).await?,
            };
            ensure!(reply == PAYLOAD, "the echo differs from the query");
            let now = Instant::now();
            times.push((now - start).as_secs_f64() * 1e6);
            start = now;
        }
        Ok(times)
    }
}

fn print(runtime: &str, samples: [Samples; 2]) {
    let [ours, theirs] = samples.map(|Samples { mut microseconds, mut calls_per_second }| {
        let [median, p99] = [0.5, 0.99].map(|share| quantile(&mut microseconds, share));
        [median, p99, quantile(&mut calls_per_second, 0.5) / 1e3]
    });
    let heading = format!("100 B echo, {runtime} runtime");
    println!("{heading:<46}{:>10}{:>10}{:>10}", "unisono", "tonic", "ratio");
    let rows = ["1 caller, median µs", "1 caller, p99 µs", "64 callers, 1000 calls/s"];
    for (row, (ours, theirs)) in rows.iter().zip(ours.iter().zip(theirs)) {
        println!("  {row:<44}{ours:>10.2}{theirs:>10.2}{:>10.3}", ours / theirs);
    }
}
