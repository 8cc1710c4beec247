//! All features at once, through kills, freezes and cut links.
//!
//! In each round the ranks mix collectives, messages, keyed teams, channels and remote calls, drop some
//! of their calls, and check every result. Then a fault strikes at a random moment, and they recover.
//! Each rank's process is restarted by its parent, as a pod is. Rank 1 is spared, and watches its memory.
//!
//! The variables give the rounds of each job, and the calls that a rank makes in one before its fault:
//!
//! ```sh
//! SOAK_ROUNDS=200 SOAK_CALLS=2500 UNISONO_TIMEOUT=1s TEST_LIMIT=3600 cargo test --release --test faults -- \
//!     --include-ignored --nocapture --test-threads 1 soak:: | grep figures:
//! ```

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::Shutdown;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use unisono::service::{Channel, Rpc};
use unisono::{Comm, Config, Error, Op, Reduce, Result, TransportChoice};

use crate::namespaces::{NETWORKS, as_hosts, plug};
use crate::support::*;
use common::process::{descriptors, mappings, shared_bytes};
use common::{Ending, block_on};

const SIZE: usize = 4;
const SPARED: usize = 1;
/// The status with which a rank exits when it has been expelled.
const EXPELLED: i32 = 3;

#[test]
fn over_shared_memory() {
    on_one_machine(LAYOUTS[0]);
}

#[test]
fn over_tcp_with_encryption() {
    on_one_machine(common::TCP);
}

#[test]
fn over_ucx() {
    on_one_machine(LAYOUTS[1]);
}

#[test]
fn over_hosts_of_two_ranks() {
    on_one_machine(LAYOUTS[2]);
}

#[test]
#[ignore = "needs user namespaces"]
fn between_namespaces_over_tcp() {
    as_hosts(SIZE, &[settings(NETWORKS[0])], keep_restarting, check);
}

#[test]
#[ignore = "needs user namespaces"]
fn between_namespaces_over_ucx() {
    as_hosts(SIZE, &[settings(NETWORKS[1])], keep_restarting, check);
}

fn on_one_machine(layout: &str) {
    common::jobs([SIZE]).variants([settings(layout)]).run_and_check(keep_restarting, check);
}

/// A wait that would never end fails at the deadline.
fn settings(layout: &str) -> String {
    let silence = if std::env::var_os("UNISONO_TIMEOUT").is_some() { "" } else { SILENCE };
    format!("{layout} {silence} UNISONO_DEADLINE=1m UNISONO_START_TIMEOUT=1m")
}

fn check(endings: &[Ending]) {
    assert_lost(endings, &[]);
}

fn number(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |it| it.parse().expect("a number"))
}

/// Runs this rank as a child until that succeeds, and wakes it whenever it has frozen.
fn keep_restarting() {
    if std::env::var_os("SOAK_IS_CHILD").is_some() {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        return block_on(take_part());
    }
    loop {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let mut child =
            command.args(std::env::args_os().skip(1)).env("SOAK_IS_CHILD", "1").spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            if is_frozen(Pid::from_child(&child)) {
                sleep(outage());
                kill_process(Pid::from_child(&child), Signal::CONT).unwrap();
            }
            sleep(Duration::from_millis(5));
        }
        let status = child.wait().unwrap();
        if status.signal() != Some(libc::SIGKILL) && status.code() != Some(EXPELLED) {
            return assert!(status.success(), "{status}");
        }
    }
}

/// The length of a freeze or a cut. Around the timeout, only some ranks have given the victim up when it
/// comes back. The higher of two such ranks is expelled, so a rank below the spared one stays away longer.
fn outage() -> Duration {
    let timeouts = if launch_rank() < SPARED { 2.5 } else { 0.7 + fastrand::f64() };
    Config::from_env().unwrap().timeout.mul_f64(timeouts)
}

async fn take_part() {
    let mut comm = Comm::from_env().await.unwrap();
    let (mut services, start) = (Services::start(&comm), Instant::now());
    let (mut round, mut calls, mut uncounted, mut usage) = (0, 0, 0, Vec::new());
    loop {
        let mut fault = None;
        let outcome: Result<()> = async {
            let latest = comm.allreduce(vec![round, calls], Reduce::Max).await?;
            let new_calls = comm.allreduce(vec![std::mem::take(&mut uncounted)], Reduce::Sum);
            (round, calls) = (latest[0], latest[1] + new_calls.await?[0]);
            usage.push([
                memory("RssAnon") >> 10,
                shared_bytes() >> 10,
                descriptors().len(),
                mappings().len(),
            ]);
            if round == number("SOAK_ROUNDS", 3) {
                return Ok(());
            }
            round += 1;
            Err(work(&mut comm, &mut services, round, &mut uncounted, &mut fault).await)
        }
        .await;
        let Err(error) = outcome else { break };
        assert!(matches!(error, Error::PeerLost { .. } | Error::Aborted { .. }), "{error}");
        println!("round {round}, after {:.2?}: {error}", start.elapsed());
        let recovered = comm.recover(AMPLE).await;
        fault.into_iter().for_each(|fault| fault.join().unwrap());
        if let Err(error @ Error::Expelled { .. }) = &recovered {
            println!("{error}");
            std::process::exit(EXPELLED);
        }
        comm = recovered.unwrap();
        assert_eq!((comm.rank(), comm.size()), (comm.job().rank(), SIZE));
    }
    if comm.rank() == SPARED {
        println!("figures: {round} rounds and {calls} calls in {:.0?}", start.elapsed());
        assert_flat(&usage);
    }
    comm.close().await.unwrap();
}

/// Buffers for reuse fill up in the first rounds, and an expelled rank's memory stays for a moment. So
/// this compares the least of the last quarter with the most of the second.
fn assert_flat(usage: &[[usize; 4]]) {
    let names = ["KiB private", "KiB shared", "descriptors", "mappings"];
    for (index, (name, slack)) in names.into_iter().zip([2048, 512, 2, 8]).enumerate() {
        let quarters =
            usage.chunks(usage.len().div_ceil(4)).map(|it| it.iter().map(|it| it[index]));
        let ranges =
            Vec::from_iter(quarters.map(|it| it.clone().min().unwrap()..=it.max().unwrap()));
        println!("figures: {name} in each quarter of {} rounds: {ranges:?}", usage.len() - 1);
        assert!(usage.len() < 40 || *ranges[3].start() <= ranges[1].end() + slack, "{name} grow");
    }
}

/// Makes calls until the team fails, and counts those that have given the right result.
async fn work(
    comm: &mut Comm,
    services: &mut Services,
    round: usize,
    right: &mut usize,
    fault: &mut Option<JoinHandle<()>>,
) -> Error {
    // The job's name is random, so each run makes other calls.
    let seed = BuildHasherDefault::<DefaultHasher>::new()
        .hash_one((std::env::var("UNISONO_JOB").unwrap(), round));
    let (mut shared, mut pending) = (fastrand::Rng::with_seed(seed), VecDeque::new());
    let (victim, keyed) = ([0, 2, 3][shared.usize(..3)], comm.keyed());
    let (last, mut failure) = (number("SOAK_CALLS", 300), None);
    for seed in 0.. {
        if seed == last && comm.rank() == victim {
            *fault = Some(strike(comm, round));
        }
        let longest = if shared.u16(..500) == 0 { 100_000 } else { 24 };
        let (kind, len) = (shared.u8(..10), shared.usize(..longest));
        let call = match kind {
            ..=RECEIVE => checked(some_call(comm, kind, len, seed)),
            6 => checked(some_call(&mut keyed.team(seed as u64), shared.u8(..RECEIVE), len, seed)),
            _ => services.some_call(kind - 7, len),
        };
        if fastrand::u8(..10) != 0 {
            pending.push_back(call);
        } else if kind == RECEIVE {
            // A dropped receive leaves its message for the next.
            drop(call);
            let previous = common::ring(comm).1;
            pending.push_back(checked((
                comm.recv(vec![0; len], previous, 0),
                vec![seed + previous; len],
            )));
        }
        while pending.len() > if failure.is_some() { 0 } else { fastrand::usize(..32) } {
            match pending.pop_front().unwrap().await {
                Ok(is_done) => *right += usize::from(is_done),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        if failure.is_some() {
            break;
        }
    }
    failure.unwrap()
}

/// Inflicts the round's fault on this rank from another thread. Most are kills, as the others take the
/// timeout to be noticed. If this rank is still in its team afterwards, it ends the round itself.
fn strike(comm: &Comm, round: usize) -> JoinHandle<()> {
    let (abort, config) = (comm.abort_handle(), Config::from_env().unwrap());
    std::thread::spawn(move || {
        sleep(Duration::from_micros(fastrand::u64(..5000)));
        match (round % 20, std::env::var("TEST_PORT"), fastrand::choice(streams())) {
            (1, ..) => freeze(),
            (2, Ok(port), _) => {
                plug(&port, "island");
                sleep(outage());
                plug(&port, "main");
            }
            (2, _, Some(stream))
                if config.transport != TransportChoice::Ucx && launch_rank() > SPARED =>
            {
                _ = stream.shutdown(Shutdown::Both);
                sleep(outage());
            }
            _ => die(),
        }
        abort.abort("the round is over");
    })
}

/// A call that checks its result. It gives false if it was to a rank that has been lost.
type Checked = LocalBoxFuture<'static, Result<bool>>;

fn checked((op, expected): (Op<Vec<usize>>, Vec<usize>)) -> Checked {
    op.map(move |result| result.map(|it| assert!(it == expected, "a wrong result")).map(|()| true))
        .boxed_local()
}

/// The last kind of [`some_call`].
const RECEIVE: u8 = 5;

/// Some call on `len` elements that depend on `seed`, and what it must give.
fn some_call(comm: &mut Comm, kind: u8, len: usize, seed: usize) -> (Op<Vec<usize>>, Vec<usize>) {
    let (rank, size, root) = (comm.rank(), comm.size(), seed % comm.size());
    let (own, sum_of) = (vec![seed + rank; len], |ranks: usize| (seed..seed + ranks).sum());
    let blocks =
        |value: &dyn Fn(usize) -> usize| Vec::from_iter((0..size * len).map(|it| value(it / len)));
    match kind {
        0 => (comm.allreduce(own, Reduce::Sum), vec![sum_of(size); len]),
        1 => (comm.broadcast(own, root), vec![seed + root; len]),
        2 => (comm.scan(own, Reduce::Sum), vec![sum_of(rank + 1); len]),
        3 => (comm.allgather_in_place(blocks(&|_| seed + rank)), blocks(&|from| seed + from)),
        4 => {
            let sent = blocks(&|to| seed + rank * size + to);
            (comm.alltoall_in_place(sent), blocks(&|from| seed + from * size + rank))
        }
        _ => {
            let (next, previous) = common::ring(comm);
            drop(comm.send(own, next, 0));
            (comm.recv(vec![0; len], previous, 0), vec![seed + previous; len])
        }
    }
}

/// A rank's channels and remote calls, which go on through all rounds.
struct Services {
    /// Each note has its sender's process, its number, and a [`filler`] of that number.
    notes: Channel<(u32, usize, Bytes)>,
    sent: [usize; SIZE],
    fill: Rpc<(usize, usize), Bytes>,
    count: Rpc<usize, usize>,
}

fn filler(seed: usize, len: usize) -> Bytes {
    vec![seed as u8; 8 * len].into()
}

impl Services {
    fn start(comm: &Comm) -> Services {
        let job = comm.job();
        let services = Services {
            notes: job.channel("notes"),
            sent: [0; SIZE],
            fill: job.rpc("fill"),
            count: job.rpc("count"),
        };
        let (mut notes, mut last) = (services.notes.clone(), [(0, 0); SIZE]);
        let reading = async move {
            while let Some((from, (process, number, data))) = notes.try_next().await.unwrap() {
                let before = std::mem::replace(&mut last[from], (process, number));
                assert!(before.0 != process || before.1 + 1 == number, "{number} after {before:?}");
                assert!(data == filler(number, data.len() / 8), "a wrong note");
            }
        };
        let tasks = async move { futures::join!(reading, job.membership().count()) };
        // A panic in a task would otherwise go unnoticed.
        tokio::spawn(tokio::spawn(tasks).map(|it| it.map_err(|_| std::process::exit(1))));
        tokio::spawn(services.fill.serve(async |_, (seed, len)| filler(seed, len)));
        tokio::spawn(services.count.serve_streaming(|_, from| stream::iter(from..from + 3)));
        services
    }

    fn some_call(&mut self, kind: u8, len: usize) -> Checked {
        let (to, seed) = (fastrand::usize(..SIZE), fastrand::usize(..1 << 40));
        let call = match kind {
            0 => {
                self.sent[to] += 1;
                let note = (std::process::id(), self.sent[to], filler(self.sent[to], len));
                self.notes.send(to, &note).map(|sent| sent.map(|()| true)).boxed_local()
            }
            1 => {
                let call = self.fill.call(to, &(seed, len));
                async move { Ok(call.await? == filler(seed, len)) }.boxed_local()
            }
            _ => {
                let replies = self.count.call_streaming(to, &seed).try_collect::<Vec<_>>();
                async move { Ok(replies.await?.into_iter().eq(seed..seed + 3)) }.boxed_local()
            }
        };
        let check = move |result| match result {
            Err(Error::PeerLost { rank, .. }) if rank == to => Ok(false),
            Ok(true) => Ok(true),
            other => panic!("a call to rank {to} gave {other:?}"),
        };
        call.map(check).boxed_local()
    }
}
