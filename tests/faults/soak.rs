//! Long runs, which also print figures:
//!
//! ```sh
//! cargo test --release --test faults -- --ignored --nocapture --test-threads 1 soak | grep figures:
//! ```

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use unisono::{Comm, Op, Reduce};

use crate::namespaces::{on_hosts, over_both};
use crate::support::*;
use common::{self, Ending};

/// Prints the time, by a clock that all processes share.
fn mark(event: &str) {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
    println!("\n{event} {}", now.as_secs_f64() * 1e3);
}

/// The milliseconds from the kill until the last survivor had noticed, and until it had shrunk.
fn delays(endings: &[Ending]) -> [f64; 2] {
    let last = |event: &str| {
        let lines = endings.iter().flat_map(|ending| ending.output.lines());
        lines.filter_map(|line| line.strip_prefix(event)?.parse().ok()).reduce(f64::max).unwrap()
    };
    let killed = endings.iter().position(|ending| ending.output.contains("\nkilled "));
    assert_lost(endings, &[killed.unwrap()]);
    [last("noticed ") - last("killed "), last("shrunk ") - last("killed ")]
}

async fn lose_a_rank(mut comm: Comm) {
    let victim = comm.broadcast(vec![fastrand::usize(..comm.size())], 0).await.unwrap()[0];
    pids(&mut comm).await;
    if comm.rank() == victim {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
            mark("killed");
            die()
        });
    }
    assert_peer_lost(&work_until_failure(&mut comm).await, victim);
    mark("noticed");
    let mut survivors = comm.shrink().await.unwrap();
    mark("shrunk");
    assert!(old_ranks(&survivors).iter().copied().eq((0..comm.size()).filter(|&it| it != victim)));
    add_up(&mut survivors, 1000).await.unwrap();
}

fn print_figures(name: &str, delays: &[[f64; 2]]) {
    for (index, event) in ["noticed", "shrunk"].into_iter().enumerate() {
        let mut times = Vec::from_iter(delays.iter().map(|delays| delays[index]));
        times.sort_by(f64::total_cmp);
        let [median, high, most] =
            [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
        let kills = times.len();
        println!(
            "figures: {name}, {kills} kills, {event}: median {median:.1} ms, 99% {high:.1} ms, most {most:.1} ms"
        );
    }
}

#[test]
#[ignore = "takes minutes"]
fn a_thousand_kills_at_random_moments() {
    for (layout, kills) in LAYOUTS.into_iter().chain([common::TCP]).zip([250; 4]) {
        let all = RefCell::new(Vec::new());
        let jobs = common::jobs(vec![4; kills]).variants([layout]);
        jobs.run_and_check(common::on_tokio(lose_a_rank), |it| all.borrow_mut().push(delays(it)));
        print_figures(layout, &all.take());
    }
}

#[test]
#[ignore = "takes a minute, and needs user namespaces"]
fn kills_across_hosts() {
    let all = RefCell::new(Vec::new());
    on_hosts(4, &over_both(&[""; 30]), lose_a_rank, |it| all.borrow_mut().push(delays(it)));
    // Only the copy of this test that is inside the namespaces has any.
    for (name, delays) in ["TCP", "UCX"].into_iter().zip(all.take().chunks(30)) {
        print_figures(&format!("separate hosts over {name}"), delays);
    }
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

#[test]
#[ignore = "takes minutes"]
fn ten_million_mixed_operations_with_drops_and_delays() {
    let layouts = common::ALL_LAYOUTS.into_iter().chain([common::TCP]);
    let counts = layouts.zip([10_000_000, 1_000_000, 500_000, 500_000]);
    let variants = counts.map(|(layout, count)| format!("{layout} OPERATIONS={count}"));
    common::jobs([3]).variants(variants).run(async |mut comm| {
        let count: usize = std::env::var("OPERATIONS").unwrap().parse().unwrap();
        let [mut shared, mut own] = [0, 1 + comm.rank() as u64].map(fastrand::Rng::with_seed);
        let (start, mut pending, mut resident) = (Instant::now(), VecDeque::new(), Vec::new());
        for number in 1..=count {
            let longest = if shared.u16(..4000) == 0 { 100_000 } else { 24 };
            let (kind, len) = (shared.u8(..=RECEIVE), shared.usize(..longest));
            let (op, expected) = some_call(&mut comm, kind, len, number);
            if own.u8(..10) != 0 {
                pending.push_back((op, expected));
            } else if kind == RECEIVE {
                // A dropped receive leaves its message for the next.
                drop(op);
                pending.push_back((comm.recv(vec![0; len], common::ring(&comm).1, 0), expected));
            }
            if own.u16(..20_000) == 0 {
                std::thread::sleep(Duration::from_micros(1 << own.u8(..16)));
            }
            while pending.len() > own.usize(..32) || number == count && !pending.is_empty() {
                let (op, expected) = pending.pop_front().unwrap();
                assert!(op.await.unwrap() == expected, "a wrong result before operation {number}");
            }
            if number % (count / 10) == 0 {
                resident.push(memory("VmRSS") >> 20);
            }
        }
        println!(
            "figures: {count} operations in {:.0?}, MiB at each tenth: {resident:?}",
            start.elapsed()
        );
        assert!(resident[9] <= resident[4] + 16, "memory grows");
        comm.close().await.unwrap();
    });
}
