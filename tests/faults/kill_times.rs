//! How soon a kill is noticed, and the team shrunk:
//!
//! ```sh
//! cargo test --release --test faults -- --ignored --nocapture --test-threads 1 kill_times | grep figures:
//! ```

use std::cell::RefCell;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use unisono::Comm;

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
