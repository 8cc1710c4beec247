//! A user's code that blocks or calls back into the library, and output that nobody reads.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use bytes::Bytes;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use unisono::codec::{Codec, Corrupt, Length};
use unisono::pencil::{Layout, Plan};
use unisono::{Comm, Error, Operator};

use crate::support::*;
use common::process::eventually;
use common::{assert_says, jobs};

/// Longer than the timeout that `SILENCE` sets.
const TOO_LONG: Duration = Duration::from_secs(6);

fn block_for_ever() -> ! {
    loop {
        std::thread::park();
    }
}

#[test]
fn an_operator_may_abort_its_own_team() {
    job(2).run(async |mut comm| {
        let handle = comm.abort_handle();
        let aborting = Operator::new("aborting", move |a: u8, _| {
            handle.abort("an input is out of range");
            a
        });
        let error = comm.allreduce(vec![1; 2], aborting).await.unwrap_err();
        assert!(matches!(error, Error::Aborted { .. }), "{error}");
        assert_says(&error, &["an input is out of range"]);
    });
}

#[test]
fn an_operator_may_read_statistics() {
    job(3).run(async |mut comm| {
        let other = comm.duplicate().await.unwrap();
        let sum = Operator::new("sum", move |a: u64, b| a + b + other.stats().network_bytes);
        assert_eq!(comm.allreduce(vec![1; 99], sum.clone()).await.unwrap(), [3; 99]);
        assert_eq!(comm.scan(vec![1; 9999], sum).await.unwrap(), [comm.rank() as u64 + 1; 9999]);
    });
}

/// Rank 0 finishes and exits, while rank 1 is still in its operator.
#[test]
fn a_slow_operator_is_neither_a_frozen_rank_nor_lost_data() {
    job_with(2, SILENCE).run(async |mut comm| {
        let is_slow = comm.rank() == 1;
        let slow = Operator::new("slow", move |a: u8, b| {
            std::thread::sleep(TOO_LONG * is_slow.into());
            a + b
        });
        let [mut waiting, mut leaving] = [(); 2].map(|()| comm.duplicate().wait().unwrap());
        assert_eq!(waiting.allreduce(vec![1], slow.clone()).await.unwrap(), [2]);
        waiting.barrier().await.unwrap();
        assert_eq!(leaving.allreduce(vec![1], slow).await.unwrap(), [2]);
    });
}

#[test]
fn a_deadline_ends_a_call_whose_operator_never_returns() {
    job(2).run(async |mut comm| {
        let stuck = Operator::new("stuck", |_: u8, _| block_for_ever());
        let call = comm.allreduce(vec![1], stuck).deadline(Duration::from_millis(500));
        let error = call.await.unwrap_err();
        assert!(matches!(error, Error::Timeout { .. }), "{error}");
        add_up(&mut comm.shrink().await.unwrap(), 10).await.unwrap();
    });
}

/// A codec whose methods all read a team's statistics, and whose encoding may never end.
struct Meddling {
    team: Comm,
    is_stuck: bool,
}

impl std::fmt::Debug for Meddling {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Meddling")
    }
}

impl Codec<u32> for Meddling {
    fn length(&self, count: usize) -> Length {
        self.team.stats();
        Length::AtMost(count)
    }

    fn encode(&self, values: &[u32], code: &mut [u8]) -> usize {
        self.team.stats();
        if self.is_stuck {
            block_for_ever();
        }
        values.iter().zip(code).map(|(&value, byte)| *byte = value as u8).count()
    }

    fn decode(&self, code: &[u8], values: &mut [u32]) -> Result<(), Corrupt> {
        self.team.stats();
        values.iter_mut().zip(code).for_each(|(value, &byte)| *value = byte.into());
        Ok(())
    }
}

#[test]
fn a_codec_may_read_statistics_and_is_held_to_the_deadline() {
    jobs([2]).variants(["UNISONO_HOST={rank}"]).run(async |mut comm| {
        let halves =
            [[[0..150, 0..200], [150..300, 0..200]], [[0..300, 0..100], [0..300, 100..200]]];
        let layouts = halves.map(|boxes| Layout::from_boxes([300, 200], boxes).unwrap());
        for is_stuck in [false, true] {
            let codec = Meddling { team: comm.subteam(&[0, 1]).await.unwrap().unwrap(), is_stuck };
            let plan = Plan::<u32>::new(&comm, &layouts[0], &layouts[1]).unwrap().with_codec(codec);
            let (input, output) = (vec![7; 30_000], vec![0; 30_000]);
            let deadline = if is_stuck { Duration::from_millis(500) } else { AMPLE };
            match plan.run(&mut comm, input, output).deadline(deadline).await {
                Ok((_, output)) => assert!(!is_stuck && output == [7; 30_000]),
                Err(error) => {
                    assert!(is_stuck && matches!(error, Error::Timeout { .. }), "{error}")
                }
            }
        }
    });
}

struct SlowToDrop(Vec<u8>, Arc<AtomicBool>);

impl AsRef<[u8]> for SlowToDrop {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for SlowToDrop {
    fn drop(&mut self) {
        self.1.store(true, SeqCst);
        std::thread::sleep(TOO_LONG);
    }
}

#[test]
fn a_slow_destructor_of_a_detached_buffer_is_not_a_frozen_rank() {
    job_with(2, SILENCE).run(async |mut comm| {
        if comm.rank() == 0 {
            let is_dropping = Arc::new(AtomicBool::new(false));
            let owner = SlowToDrop(vec![1; 1 << 20], is_dropping.clone());
            drop(comm.send(Bytes::from_owner(owner), 1, 0));
            drop(comm.send(vec![0_u8], 1, 1));
            eventually("the buffer is dropped", || is_dropping.load(SeqCst));
            std::thread::sleep(TOO_LONG);
        } else {
            comm.recv(vec![0_u8], 0, 1).await.unwrap();
            comm.recv(vec![0_u8; 1 << 20], 0, 0).await.unwrap();
        }
        comm.barrier().await.unwrap();
    });
}

/// Fills a pipe that nobody reads, and makes it this process's standard error.
fn pause_stderr() -> std::io::PipeReader {
    let (reader, mut writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(&[0]).is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false).unwrap();
    // SAFETY: it replaces one open descriptor by another.
    assert_eq!(unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&writer), 2) }, 2);
    reader
}

/// Rank 0 warns of its receive, and rank 1 then needs it to answer for longer than the timeout.
async fn outlast_a_warning(mut comm: Comm) {
    if comm.rank() == 0 {
        let pending = comm.recv(vec![0_u8], 1, 0);
        std::thread::sleep(2 * TOO_LONG);
        comm.barrier().await.unwrap();
        assert_eq!(pending.await.unwrap(), [5]);
    } else {
        comm.barrier().await.unwrap();
        comm.send(vec![5_u8], 0, 0).await.unwrap();
    }
    comm.close().await.unwrap();
}

#[test]
fn a_warning_that_nobody_reads_is_not_a_frozen_rank() {
    jobs([2]).variants([SILENCE]).run(async |comm| {
        let _paused = (comm.rank() == 0).then(pause_stderr);
        outlast_a_warning(comm).await;
    });
}

/// A subscriber that reads a team's statistics in every method, and never returns from an event.
struct Subscribing(mpsc::Sender<()>);

static WATCHED: OnceLock<Comm> = OnceLock::new();

fn read_statistics() {
    WATCHED.get().unwrap().stats();
}

impl Subscriber for Subscribing {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        read_statistics();
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        read_statistics();
        Id::from_u64(1)
    }

    fn event(&self, _: &Event<'_>) {
        read_statistics();
        self.0.send(()).unwrap();
        block_for_ever();
    }

    fn enter(&self, _: &Id) {
        read_statistics();
    }

    fn exit(&self, _: &Id) {
        read_statistics();
    }

    fn try_close(&self, _: Id) -> bool {
        read_statistics();
        true
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
}

#[test]
fn a_subscriber_may_block_and_read_statistics() {
    jobs([2]).variants([SILENCE]).run(async |mut comm| {
        WATCHED.set(comm.duplicate().await.unwrap()).unwrap();
        let (sender, events) = mpsc::channel();
        tracing::subscriber::set_global_default(Subscribing(sender)).unwrap();
        outlast_a_warning(comm).await;
        events.recv_timeout(AMPLE).unwrap();
    });
}
