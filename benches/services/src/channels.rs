//! The round trip and the one-way rate of a channel, with values of 100 bytes.

use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use unisono::Job;
use unisono::service::Message;

use crate::quantile;

const ROUND_TRIPS: usize = 100_000;
const ONE_WAY_MESSAGES: usize = 1_000_000;

pub async fn run(job: &Job) -> Result<()> {
    let raw = measure(job, "raw", Bytes::from(vec![7; 100])).await?;
    let encoded = measure(job, "encoded", "7".repeat(100)).await?;
    if job.rank() == 0 {
        println!("{:<46}{:>10}{:>10}", "100 B on a channel", "Bytes", "String");
        let rows = ["round trip, median µs", "round trip, p99 µs", "one way, 1000 messages/s"];
        for (row, (raw, encoded)) in rows.iter().zip(raw.iter().zip(encoded)) {
            println!("  {row:<44}{raw:>10.2}{encoded:>10.2}");
        }
    }
    Ok(())
}

async fn measure<T: Message>(job: &Job, name: &str, value: T) -> Result<[f64; 3]> {
    let (channel, is_sender, peer) = (job.channel::<T>(name), job.rank() == 0, 1 - job.rank());
    // The sender sends `count` messages, and its peer answers the last. This returns the seconds.
    let exchange = async |count| {
        let start = Instant::now();
        for _ in 0..count {
            match is_sender {
                true => channel.send(peer, &value).await?,
                false => drop(channel.recv().await?),
            }
        }
        match is_sender {
            true => drop(channel.recv().await?),
            false => channel.send(peer, &value).await?,
        }
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    let mut microseconds = Vec::new();
    for _ in 0..ROUND_TRIPS {
        microseconds.push(exchange(1).await? * 1e6);
    }
    let rate = ONE_WAY_MESSAGES as f64 / exchange(ONE_WAY_MESSAGES).await?;
    Ok([quantile(&mut microseconds, 0.5), quantile(&mut microseconds, 0.99), rate / 1e3])
}
