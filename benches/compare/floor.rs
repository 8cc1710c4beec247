//! Measures the machine's latency and copy speed, and estimates from them a floor for each time.
//!
//! A collective needs at least one cache line to go from core to core, and each rank must fetch the
//! bytes that it lacks from cores that have just written them.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::table::{Cell, Table, size, time};
use crate::{Options, median};

/// How far apart the first two CPUs are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Distance {
    /// The distance was not measured.
    Any,
    /// A cache line takes under 150 ns, so the CPUs share a cache.
    Near,
    Far,
}

impl Distance {
    /// Repeats `measure` until the distance is the same before and after it.
    pub fn during<T>(mut measure: impl FnMut() -> T) -> (Distance, T) {
        let now = || if line() < 0.15 { Distance::Near } else { Distance::Far };
        loop {
            let (distance, figures) = (now(), measure());
            if distance == now() {
                return (distance, figures);
            }
        }
    }
}

pub struct Floor {
    ranks: usize,
    /// Microseconds for one line to be written on one core and seen on another.
    line: f64,
    /// For each size, microseconds for every rank to copy that much from its neighbour at once.
    copies: Vec<(u32, f64)>,
}

#[derive(Default)]
#[repr(align(128))]
struct Flag(AtomicUsize);

impl Flag {
    fn raise(&self, count: usize) {
        self.0.store(count, Release); // pairs with `wait`
    }

    fn wait(&self, count: usize) {
        while self.0.load(Acquire) < count {
            std::hint::spin_loop();
        }
    }
}

impl Floor {
    pub fn measure(options: &Options) -> Floor {
        let copies =
            options.bytes.iter().map(|&bytes| (bytes, copy(options.ranks, bytes as usize)));
        Floor { ranks: options.ranks, line: line(), copies: copies.collect() }
    }

    fn of(&self, collective: &str, bytes: u32) -> f64 {
        let lacking = (self.ranks - 1) as f64 / self.ranks as f64;
        let share = match collective {
            "allreduce" | "iallreduce" => 2.0 * lacking,
            "broadcast" | "sendrecv" => 1.0,
            _ => lacking,
        };
        self.line + self.copies.iter().find(|it| it.0 == bytes).map_or(0.0, |it| it.1 * share)
    }

    pub fn beside(&self, table: &Table) -> String {
        let copies =
            self.copies.iter().map(|&(bytes, it)| format!("{} µs for {}", time(it), size(bytes)));
        let show = |collective: &str, cell: &Cell| {
            let floor = self.of(collective, cell.bytes);
            format!("{} ({:.2})", time(floor), cell.time / floor)
        };
        format!(
            "A cache line takes {:.0} ns from core to core. With all ranks copying, a copy takes {}.\n\n\
             {}: the floor in µs, and our time over that\n\n{}",
            self.line * 1e3,
            copies.collect::<Vec<_>>().join(", "),
            table.title,
            table.markdown(&[], show, |_| Vec::new()),
        )
    }
}

/// Runs `work` on so many CPUs at once, and returns the largest result.
fn on_cpus(count: usize, work: impl Fn(usize) -> f64 + Sync) -> f64 {
    let allowed = sched_getaffinity(None).expect("a thread may ask for its own CPUs");
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(count);
    let pinned = |index, cpu| {
        let mut set = CpuSet::new();
        set.set(cpu);
        sched_setaffinity(None, &set).expect("it is one of the thread's own CPUs");
        work(index)
    };
    std::thread::scope(|scope| {
        let start = |(index, cpu)| scope.spawn(move || pinned(index, cpu));
        let threads: Vec<_> = cpus.enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).fold(0.0, f64::max)
    })
}

fn microseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e6
}

/// Microseconds for one cache line to go from core to core.
fn line() -> f64 {
    const TRIPS: usize = 1000;
    let flags = [Flag::default(), Flag::default()];
    on_cpus(2, |me| {
        let trip = |count| {
            flags[1 - me].wait(count - 1 + me);
            flags[me].raise(count);
        };
        let batch = |batch| microseconds(|| (1..=TRIPS).for_each(|it| trip(batch * TRIPS + it)));
        median((0..21).map(batch)) / (2 * TRIPS) as f64
    })
}

fn copy(ranks: usize, bytes: usize) -> f64 {
    let flags: Vec<_> = (0..ranks).map(|_| Flag::default()).collect();
    let buffers: Vec<_> = (0..ranks).map(|_| Mutex::new(vec![0u8; bytes])).collect();
    on_cpus(ranks, |me| {
        let barrier = |count| {
            flags[me].raise(count);
            flags.iter().for_each(|flag| flag.wait(count));
        };
        let mut copy = vec![1u8; bytes];
        median((0..((64 << 20) / bytes).clamp(5, 501)).map(|round| {
            buffers[me].lock().unwrap().iter_mut().step_by(64).for_each(|it| *it = round as u8);
            barrier(2 * round + 1);
            let theirs = buffers[(me + 1) % ranks].lock().unwrap();
            let time = microseconds(|| std::hint::black_box(&mut copy).copy_from_slice(&theirs));
            drop(theirs);
            barrier(2 * round + 2);
            time - microseconds(|| ())
        }))
    })
}
