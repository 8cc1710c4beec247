//! Both ranks send to each other as fast as they can, and print their resident memory.
//!
//! Sends, channel messages and cancelled calls each go to a slow receiver and to an absent one. The
//! absent receivers use up the allowance at once, so the slow ones also show that a full tag holds
//! up no other.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};
use unisono::{Comm, TransportChoice};

/// These lengths take the eager, the pushed and the rendezvous protocol.
const LENGTHS: [usize; 6] = [8, 100, 8 << 10, 8, 200_000, 3 << 20];
/// The time that a slow receiver takes for each message.
const PAUSE: Duration = Duration::from_millis(1);
const REPORTS: u32 = 10;

pub async fn run(comm: Comm, transport: TransportChoice, duration: Duration) -> Result<()> {
    let (job, peer, comm) = (comm.job(), 1 - comm.rank(), RefCell::new(comm));
    let data = Bytes::from(vec![7; 3 << 20]);
    let payload = |index: usize| data.slice(..LENGTHS[index % LENGTHS.len()]);
    let counts: [Cell<usize>; 3] = Default::default();
    let [sends, messages, calls] = &counts;
    let (slow_tag, absent_tag, deadline) = (0, 1, 2 * duration + Duration::from_secs(60));

    let send = |tag| {
        let comm = &comm;
        repeat(async move |index| {
            let sending = comm.borrow_mut().send(payload(index), peer, tag);
            sending.deadline(deadline).await?;
            sends.update(|it| it + 1);
            Ok(())
        })
    };
    let receive_slowly = repeat(async |index| {
        let receiving = comm.borrow_mut().recv(vec![0u8; payload(index).len()], peer, slow_tag);
        receiving.await?;
        sleep(PAUSE).await;
        Ok(())
    });

    let send_on = |name| {
        let channel = job.channel::<Bytes>(name);
        repeat(async move |index| {
            channel.send(peer, &payload(index)).await?;
            messages.update(|it| it + 1);
            Ok(())
        })
    };
    let slow_channel = job.channel::<Bytes>("slow");
    let read_slowly = repeat(async |index| {
        ensure!(slow_channel.recv().await?.1 == payload(index), "message {index} is out of order");
        sleep(PAUSE).await;
        Ok(())
    });

    let call_and_cancel = |name| {
        let rpc = job.rpc::<Bytes, Bytes>(name);
        repeat(async move |index| {
            // Most calls are dropped at once, and some while their handler runs or replies.
            let call = rpc.call(peer, &payload(index % 5));
            if index % 16 == 0 {
                timeout(PAUSE * (index % 3) as u32, call).await.ok().transpose()?;
            }
            calls.update(|it| it + 1);
            Ok(())
        })
    };
    tokio::spawn(job.rpc::<Bytes, Bytes>("slow").serve(async |_, query| {
        sleep(PAUSE).await;
        query
    }));

    let transport = if transport == TransportChoice::Ucx { "UCX" } else { "shared memory" };
    let name = format!("{transport:>13}, rank {}", job.rank());
    let report = async {
        for report in 1..=REPORTS {
            sleep(duration / REPORTS).await;
            let (seconds, [sends, messages, calls]) =
                ((duration * report / REPORTS).as_secs(), counts.each_ref().map(Cell::get));
            println!(
                "{name}: {:6.1} MiB at {seconds:3} s, after {sends} sends, {messages} channel \
                 messages and {calls} calls",
                resident_mib()?
            );
        }
        anyhow::Ok(())
    };
    let flood = async {
        tokio::try_join!(
            send(slow_tag),
            send(absent_tag),
            receive_slowly,
            send_on("slow"),
            send_on("absent"),
            read_slowly,
            call_and_cancel("slow"),
            call_and_cancel("absent"),
        )
    };
    tokio::select! {
        reported = report => reported?,
        Err(error) = flood => return Err(error),
    }
    // `close` would wait for the sends to the absent receivers, so both ranks abort the team instead.
    // The first to do so may fail the other's barrier.
    let mut comm = comm.into_inner();
    _ = comm.barrier().await;
    comm.abort_handle().abort("the flood is over");
    Ok(())
}

/// Runs `step` with 0, 1, 2 and so on, until it fails.
async fn repeat(step: impl AsyncFn(usize) -> Result<()>) -> Result<Infallible> {
    let mut index = 0;
    loop {
        step(index).await?;
        index += 1;
        yield_now().await;
    }
}

fn resident_mib() -> Result<f64> {
    let sizes = std::fs::read_to_string("/proc/self/statm")?;
    let pages: usize = sizes.split(' ').nth(1).context("statm has no resident size")?.parse()?;
    Ok((pages * rustix::param::page_size()) as f64 / (1 << 20) as f64)
}
