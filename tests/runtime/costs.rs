//! What waiting and calling cost: processor time, memory and spans.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use common::process::{eventually, shared_bytes};
use common::{BOTH_TRANSPORTS, block_on, jobs, ring};
use futures::future::try_join_all;
use rustix::time::{ClockId, clock_gettime};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use unisono::{Comm, Reduce};

#[test]
fn a_rank_that_waits_sleeps_and_lets_timers_tick() {
    const LATE: Duration = Duration::from_secs(3);
    jobs([2]).run(async |mut comm| {
        let mut teams = try_join_all((0..8).map(|_| comm.duplicate())).await.unwrap();
        if comm.rank() == 1 {
            std::thread::sleep(LATE);
        }
        let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (before, mut ticks) = (used(), 0);
        let mut sums = try_join_all(teams.iter_mut().map(|it| it.allreduce(vec![1], Reduce::Sum)));
        let sums = loop {
            tokio::select! {
                sums = &mut sums => break sums.unwrap(),
                () = tokio::time::sleep(LATE / 100) => ticks += 1,
            }
        };
        assert_eq!(sums, [[2]; 8]);
        // A rank that spun would use nearly all of the time, and one that blocked would not tick.
        assert!(used() - before < LATE / 10, "waiting took {:?} of a core", used() - before);
        assert!(comm.rank() == 1 || ticks >= 10, "the timer ticked {ticks} times");
    });
}

#[test]
fn calls_that_end_at_once_let_other_tasks_run() {
    jobs([1]).run(async |mut comm| {
        let other = tokio::spawn(async {});
        for _ in 0..1000 {
            comm.barrier().await.unwrap();
        }
        assert!(other.is_finished());
    });
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        PEAK.fetch_max(IN_USE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(address, layout) }
    }
}

/// Both ranks are on this thread, so that neither has to sleep however busy the machine is.
#[test]
fn small_calls_allocate_nothing_once_warm() {
    jobs([1]).variants([BOTH_TRANSPORTS[0]]).run_each(|| {
        let [mut first, mut second] = Comm::local(2).unwrap().try_into().unwrap();
        let (mut owned, mut shared) = (vec![0_f32; 16], second.alloc::<f32>(16).unwrap());
        let mut counts = Vec::with_capacity(2);
        block_on(async {
            for _ in 0..2 {
                let before = ALLOCATIONS.get();
                for _ in 0..500 {
                    let ops = (
                        first.allreduce(owned, Reduce::Sum),
                        second.allreduce(shared, Reduce::Sum),
                    );
                    (owned, shared) = (ops.0.await.unwrap(), ops.1.await.unwrap());
                    let ops =
                        (first.broadcast(&mut owned[..], 1), second.broadcast(&mut shared[..], 1));
                    ops.1.await.and(ops.0.await).unwrap();
                    let ops = (first.barrier(), second.barrier());
                    ops.0.wait().and(ops.1.wait()).unwrap();
                }
                counts.push(ALLOCATIONS.get() - before);
            }
        });
        assert_eq!(counts[1], 0, "after {} while warming up", counts[0]);
    });
}

#[test]
fn plans_and_halos_allocate_nothing_once_warm() {
    use unisono::pencil::{Exchange, Halo, Layout, Plan};
    jobs([1]).variants([BOTH_TRANSPORTS[0]]).run_each(|| {
        let [x, _, z] = Layout::pencils([20; 3], 2).unwrap();
        let (x, mut comms) = (x.with_halo([1; 3]).unwrap(), Comm::local(2).unwrap());
        for exchange in [Exchange::Direct, Exchange::Pipelined, Exchange::Alltoall] {
            let rank = async |comm: &mut Comm| {
                let plan = Plan::<f64>::new(comm, &x, &z).unwrap().with_exchange(exchange);
                let halo = Halo::new(comm, &x, [true; 3]).unwrap().with_exchange(exchange);
                let (mut input, mut output) = (comm.alloc(6000).unwrap(), vec![0.0; 4000]);
                let mut counts = [0; 100];
                for count in &mut counts {
                    input = halo.run(comm, input).await.unwrap();
                    halo.start(comm, &input).finish(&mut input).await.unwrap();
                    (input, output) = plan.run(comm, input, output).await.unwrap();
                    comm.barrier().await.unwrap();
                    *count = ALLOCATIONS.get();
                }
                assert_eq!(counts[70], counts[98], "{exchange:?} allocates: {counts:?}");
            };
            // With no runtime, as that allocates for a task that yields.
            let mut ranks = futures::future::join_all(comms.iter_mut().map(&rank));
            while futures::FutureExt::now_or_never(&mut ranks).is_none() {}
        }
    });
}

/// UCX's own pools are not counted.
#[test]
fn scratch_is_bounded_whatever_the_size_of_owned_buffers() {
    const LEN: usize = 6 << 20;
    jobs([3]).run(async |mut comm| {
        let (long, other, block) = (vec![1_u64; LEN], vec![2_u64; LEN], vec![3_u64; LEN / 3]);
        PEAK.store(IN_USE.load(Relaxed), Relaxed);
        let peak = || PEAK.load(Relaxed) + shared_bytes();
        let before = peak();
        let long = comm.allreduce(long, Reduce::Sum).await.unwrap();
        let long = comm.reduce(long, Reduce::Sum, 1).await.unwrap();
        let long = comm.scan(long, Reduce::Sum).await.unwrap();
        let long = comm.broadcast(long, 1).await.unwrap();
        let long = comm.alltoall_in_place(long).await.unwrap();
        let (long, other) = comm.alltoall(long, other).await.unwrap();
        let (_long, block) = comm.reduce_scatter(long, block, Reduce::Sum).await.unwrap();
        let _buffers = comm.allgather(block, other).await.unwrap();
        assert!(peak() - before <= 32 << 20, "{} more bytes were in use", peak() - before);
    });
}

#[test]
fn teams_that_come_and_go_leave_nothing_on_the_heap() {
    async fn churn(comm: &mut Comm) -> usize {
        for _ in 0..500 {
            let (mut team, (peer, _)) = (comm.duplicate().await.unwrap(), ring(comm));
            team.sendrecv(&[1; 99], peer, &mut [0; 99], peer, 0).await.unwrap();
            drop(team.recv(vec![0; 99], peer, 1));
        }
        comm.barrier().await.unwrap();
        IN_USE.load(Relaxed)
    }
    jobs([2]).run(async |mut comm| {
        let before = churn(&mut comm).await;
        churn(&mut comm).await;
        // A team takes kilobytes, and tables may have grown a little.
        eventually("the teams are freed", || IN_USE.load(Relaxed) < before + 100_000);
        comm.barrier().await.unwrap();
    });
}

/// Each span's name and fields, and whether it has been entered and closed.
static SPANS: Mutex<Vec<(String, bool, bool)>> = Mutex::new(Vec::new());

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("unisono")
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let (mut text, mut spans) = (span.metadata().name().to_owned(), SPANS.lock().unwrap());
        span.record(&mut |field: &Field, value: &dyn Debug| {
            write!(text, " {field}={value:?}").unwrap()
        });
        spans.push((text, false, false));
        Id::from_u64(spans.len() as u64)
    }

    fn enter(&self, span: &Id) {
        SPANS.lock().unwrap()[span.into_u64() as usize - 1].1 = true;
    }

    fn try_close(&self, span: Id) -> bool {
        SPANS.lock().unwrap()[span.into_u64() as usize - 1].2 = true;
        true
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn each_operation_has_one_span() {
    jobs([2]).run(async |mut comm| {
        tracing::subscriber::set_global_default(Recorder).unwrap();
        let (rank, (peer, _)) = (comm.rank(), ring(&comm));
        comm.allreduce(vec![1_f32; 100_000], Reduce::Avg).await.unwrap();
        comm.barrier().await.unwrap();
        comm.allgather_value(&rank).await.unwrap();
        comm.sendrecv(&[1_u8], peer, &mut [0], peer, 9).await.unwrap();
        let spans = SPANS.lock().unwrap().clone();
        let calls =
            ["allreduce(100000 × f32, Avg)", "barrier", "allgather_value", "sendrecv(1 × u8"];
        assert_eq!(spans.len(), calls.len(), "{spans:?}");
        for ((text, is_entered, is_closed), call) in spans.iter().zip(calls) {
            assert!(text.contains(&format!("rank={rank} size=2 call={call}")), "{text}");
            assert!(*is_entered && *is_closed, "{spans:?}");
        }
    });
}
