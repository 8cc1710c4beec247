//! A deterministic simulator that runs the real [`Machine`](super::Machine) for whole jobs.
//!
//! Time is virtual, and a seed fixes the order of all steps and the faults between them. Every run
//! checks that all ranks which decide do so alike (`World::check_decision`), that they form the same
//! successor (`World::check_successor`), and that every rank which is not frozen for good comes to an
//! end (`Job::tick`). Most runs have no deadline, so that detection alone has to end each wait.
//!
//! A failure names its seed. `FAULT_SEEDS=100000` runs more schedules than the default, and
//! `FAULT_FIRST_SEED` says where they begin.

mod job;
mod process;
mod scale;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use self::job::Fault::{self, *};
use self::job::Job;
use self::process::Phase;
use self::world::{FIRST_TEAM, TIMEOUT};
use super::agreement::Decision;
use crate::error::{Error, Loss};
use crate::random::Random;

const ALL_FAULTS: [Fault; 12] = [
    Kill, Reset, Freeze, Lateness, Delay, Isolation, Partition, Healing, Expulsion, Abort,
    Mismatch, Join,
];

fn for_seeds(count: u64, run: impl Fn(Random)) {
    let count = std::env::var("FAULT_SEEDS").map_or(count, |it| it.parse().expect("a number"));
    let first = std::env::var("FAULT_FIRST_SEED").map_or(0, |it| it.parse().expect("a number"));
    for seed in first..first + count {
        assert!(
            catch_unwind(AssertUnwindSafe(|| run(Random::new(seed)))).is_ok(),
            "seed {seed} fails"
        );
    }
}

/// Inflicts up to four of `faults`, with up to `pause` steps before each, and runs the job to its end.
fn inject(job: &mut Job, faults: &[Fault], pause: usize) {
    for _ in 0..=job.random.below(4) {
        (0..job.random.below(pause)).all(|_| job.step());
        let fault = job.random.pick(faults);
        job.inflict(fault);
    }
    job.finish();
}

/// A whole job of up to seven ranks, with sparse or full links, that has suffered some of `faults`.
fn whole_job(mut random: Random, faults: &[Fault]) -> Job {
    let (size, is_sparse) = (2 + random.below(6), random.below(2) == 0);
    let deadline = random.pick(&[4 * TIMEOUT, Duration::MAX, Duration::MAX]);
    let mut job = Job::new(random, size, 2, is_sparse, deadline);
    inject(&mut job, faults, 4 * size * size);
    job
}

/// A job whose ranks all call `shrink` at once, after different numbers of collectives, and then stop.
/// It is sparse if it has more than seven.
fn shrinking_job(random: Random, size: usize, before: impl FnOnce(&mut Job)) -> Job {
    let mut job = Job::new(random, size, 0, size > 7, Duration::MAX);
    job.world.stops_at_decision = true;
    before(&mut job);
    for process in &mut job.processes {
        if job.world.ends[process.id].is_none() && job.frozen_until[process.id] == 0 {
            process.shrink_after(&mut job.world, job.random.below(3) as u64);
        }
    }
    job
}

/// The survivors of the first team, and the ranks that it has expelled.
fn decision(job: &Job) -> Option<[Vec<usize>; 2]> {
    let Decision { survivors, expelled, .. } = job.world.decisions.get(&FIRST_TEAM)?;
    Some([survivors, expelled].map(|it| it.find(0..job.world.first_joiner, true).collect()))
}

fn is_expulsion(error: &Error) -> bool {
    matches!(error, Error::Expelled { .. })
}

#[test]
fn no_schedule_of_a_whole_job_gives_two_successors_or_a_hang() {
    for_seeds(2000, |random| drop(whole_job(random, &ALL_FAULTS)));
}

#[test]
fn deaths_aborts_and_joins_never_get_a_living_rank_expelled() {
    for_seeds(500, |random| {
        let job = whole_job(random, &[Kill, Reset, Abort, Mismatch, Join]);
        assert!(!job.processes.iter().flat_map(|process| &process.errors).any(is_expulsion));
    });
}

#[test]
fn a_job_that_only_grows_has_no_error() {
    for_seeds(100, |random| {
        whole_job(random, &[Join]).processes.iter().for_each(|it| assert_eq!(it.errors, []));
    });
}

/// Rank 0 has begun the last collective, and is cut off before the others' data for it has arrived.
/// The others have left in good order by then, but the ends of their channels never reach rank 0.
#[test]
fn a_rank_does_not_wait_for_ever_for_ranks_that_have_left_and_are_cut_off() {
    for_seeds(10, |random| {
        let mut job = Job::new(random, 3, 0, false, Duration::MAX);
        while !job.processes[0].is_in_last_collective() {
            job.step();
        }
        job.late_until[0] = 20;
        while job.living().skip(1).any(|it| !matches!(it.phase, Phase::Leaving(_)))
            || !job.world.steps.is_empty()
        {
            job.step();
        }
        (job.world.sides[0], job.world.is_lossy) = (1, true);
        job.finish();
        assert!(!job.processes[0].errors.is_empty());
    });
}

/// No program runs, so no rank sends a query or aborts. Only gossip can spread the failure.
#[test]
fn a_death_reaches_every_idle_rank_of_a_sparse_team() {
    for_seeds(10, |random| {
        let mut job = Job::new(random, 40, 0, true, Duration::MAX);
        job.late_until.fill(u32::MAX);
        job.kill(7, Loss::Ended);
        while !job.world.steps.is_empty() {
            job.step();
        }
        assert!(job.living().all(|process| process.main_team().limit == 0));
    });
}

#[test]
fn all_name_the_stragglers_of_a_sparse_team() {
    let mut job = Job::new(Random::new(0), 40, 0, true, 4 * TIMEOUT);
    (job.late_until[3], job.late_until[20]) = (240, 240);
    while job.living().filter(|process| !process.errors.is_empty()).count() < 38 {
        job.step();
    }
    for error in job.living().flat_map(|process| &process.errors) {
        assert!(matches!(error, Error::Timeout { ranks, .. } if ranks == &[3, 20]), "{error}");
    }
}

#[test]
fn the_living_all_survive_however_many_die() {
    for_seeds(1500, |mut random| {
        let size = 2 + random.below(4);
        let mut job = shrinking_job(random, size, |_| {});
        inject(&mut job, &[Kill, Reset], 4 * size * size);
        for process in job.living() {
            assert_eq!(process.errors, []);
            assert!(decision(&job).unwrap()[0].contains(&process.id));
        }
    });
}

#[test]
fn no_mix_of_faults_gives_two_decisions_or_a_hang() {
    for_seeds(1500, |mut random| {
        let size = 2 + random.below(4);
        let faults = [Kill, Reset, Isolation, Partition, Delay, Freeze, Healing, Expulsion];
        inject(&mut shrinking_job(random, size, |_| {}), &faults, 4 * size * size);
    });
}

#[test]
fn only_the_larger_side_of_a_partition_goes_on() {
    for_seeds(150, |mut random| {
        let size = 2 + random.below(5);
        let mut job = shrinking_job(random, size, |job| job.inflict(Partition));
        job.finish();
        let side = |side| Vec::from_iter((0..size).filter(|&rank| job.world.sides[rank] == side));
        let majority = [side(0), side(1)].into_iter().find(|side| 2 * side.len() > size);
        assert_eq!(decision(&job).map(|[survivors, _]| survivors), majority);
    });
}

#[test]
fn of_two_ranks_that_have_broken_with_each_other_only_one_goes_on() {
    for_seeds(200, |mut random| {
        let size = 3 + random.below(9);
        let one = random.below(size);
        let other = (one + 1 + random.below(size - 1)) % size;
        let mut job =
            shrinking_job(random, size, |job| job.processes[one].expel(&mut job.world, other));
        job.finish();
        let [_, expelled] = decision(&job).unwrap();
        assert!(expelled == [one] || expelled == [other], "{expelled:?} for {one} and {other}");
    });
}

#[test]
fn ranks_that_died_before_it_began_need_not_be_outvoted() {
    for_seeds(30, |random| {
        let mut job = shrinking_job(random, 5, |job| {
            job.kill(0, Loss::Ended);
            job.kill(1, Loss::Ended);
            job.world.sides[2] = 1;
        });
        job.finish();
        assert_eq!(decision(&job), Some([vec![3, 4], vec![2]]));
    });
}

/// Ranks 0 and 1 see two dead ranks and one silent one, which is running in a team of its own.
#[test]
fn a_minority_does_not_go_on_when_the_majority_has_dwindled() {
    for_seeds(30, |random| {
        let mut job = shrinking_job(random, 5, |job| job.world.sides = vec![0, 0, 1, 1, 1]);
        job.frozen_until[..2].fill(u32::MAX);
        job.finish();
        job.frozen_until.fill(0);
        job.kill(2, Loss::Reset);
        job.kill(3, Loss::Reset);
        job.world.sides = vec![0, 0, 0, 0, 1];
        job.finish();
        assert_eq!(decision(&job).unwrap()[0], [2, 3, 4]);
    });
}
