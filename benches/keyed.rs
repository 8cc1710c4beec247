//! What a keyed team costs beside a standing one, and how the time for many teams grows with their
//! number. The two ranks are threads of this process.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use unisono::{Comm, Reduce, Result};

const CALLS: u32 = 20_000;
const REPEATS: usize = 15;
const LATE: Duration = Duration::from_secs(2);

fn main() -> Result<()> {
    let [first, second] = Comm::local(2)?.try_into().expect("there are two");
    let peer = std::thread::spawn(|| run(second));
    run(first)?;
    peer.join().expect("it does not panic")
}

fn run(mut comm: Comm) -> Result<()> {
    let (keyed, is_first) = (comm.keyed(), comm.rank() == 0);
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..REPEATS {
        times[0].push(per_call(|_| sum(&mut comm))?);
        times[1].push(per_call(|key| sum(&mut keyed.team(key)))?);
        // Even keys all have rank 0 as their coordinator, so no two calls overlap.
        times[2].push(per_call(|key| sum(&mut keyed.team(2 * key)))?);
    }
    let [standing, consecutive, even] = times.map(|mut times| {
        times.sort();
        times[REPEATS / 2]
    });
    if is_first {
        println!("allreduce of 8 B, median of {REPEATS} × {CALLS} calls");
        println!("  standing team                {standing:?}");
        for (name, time) in [("consecutive", consecutive), ("even       ", even)] {
            println!(
                "  new team, {name} keys   {time:?}, {:?} more",
                time.saturating_sub(standing)
            );
        }
        println!("teams with an allreduce each, in opposite orders");
    }
    for count in [1_000, 5_000, 10_000] {
        let teams = (0..count).map(|_| comm.duplicate().wait()).collect::<Result<_>>()?;
        let ordinary = in_opposite_orders(&mut comm, teams)?;
        let keyed = in_opposite_orders(&mut comm, (0..count).map(|it| keyed.team(it)).collect())?;
        if is_first {
            println!("  {count:>6}: {ordinary:.1?} for duplicates, {keyed:.1?} for keys");
        }
    }
    let teams = (0..5_000).map(|_| comm.duplicate().wait()).collect::<Result<_>>()?;
    let ordinary = while_waiting(teams)?;
    let keyed = while_waiting((0..10_000).map(|key| keyed.team(key)).collect())?;
    if !is_first {
        println!("share of a core while calls wait for a late rank");
        println!("  {ordinary:.1}% for 5,000 duplicates, {keyed:.1}% for 10,000 keys");
    }
    comm.close().wait()
}

fn sum(team: &mut Comm) -> Result<()> {
    let mut value = [1.0_f64];
    team.allreduce(&mut value[..], Reduce::Sum).wait()?;
    assert_eq!(value, [2.0]);
    Ok(())
}

fn per_call(call: impl FnMut(u64) -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    (0..CALLS.into()).try_for_each(call)?;
    Ok(start.elapsed() / CALLS)
}

fn in_opposite_orders(parent: &mut Comm, mut teams: Vec<Comm>) -> Result<Duration> {
    if parent.rank() == 1 {
        teams.reverse();
    }
    parent.barrier().wait()?;
    let start = Instant::now();
    let sums = Vec::from_iter(teams.iter_mut().map(|team| team.allreduce(vec![1], Reduce::Sum)));
    for sum in sums {
        assert_eq!(sum.wait()?, [2]);
    }
    Ok(start.elapsed())
}

/// On rank 1, which is late, the percentage of a core that the process uses while rank 0 waits.
fn while_waiting(mut teams: Vec<Comm>) -> Result<f64> {
    let cpu_time =
        || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    let mut share = 0.0;
    if teams[0].rank() == 1 {
        std::thread::sleep(LATE / 4);
        let before = cpu_time();
        std::thread::sleep(LATE);
        share = (cpu_time() - before).div_duration_f64(LATE) * 100.0;
    }
    Vec::from_iter(teams.iter_mut().map(Comm::barrier)).into_iter().try_for_each(|it| it.wait())?;
    Ok(share)
}
