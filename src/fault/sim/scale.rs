//! Jobs so large that few pairs of ranks are connected, and what their recovery costs.

use std::time::Duration;

use super::job::Fault::{self, *};
use super::job::Job;
use super::process::Phase;
use super::world::TIMEOUT;
use super::{ALL_FAULTS, decision, for_seeds, inject, is_expulsion, shrinking_job};
use crate::error::{Error, Loss};
use crate::random::Random;

const HOST_FAULTS: [Fault; 4] = [HostKill, HostFreeze, HostIsolation, Encirclement];

fn sparse_size(random: &mut Random) -> usize {
    10 + random.below(40)
}

/// Checks that no rank has had more than `connections`, or sent more than `messages`, for each level of
/// a binary tree of the ranks.
fn assert_logarithmic(job: &Job, what: &str, connections: usize, messages: usize) {
    let (size, sent) = (job.world.first_joiner, &job.world.sent);
    let most = job.most_connections();
    let (most_sent, bytes) = sent.iter().fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)));
    println!("figures: {what}, {size} ranks: {most} connections, {most_sent} messages, {bytes} B");
    assert!(most <= connections * size.ilog2() as usize);
    assert!(most_sent <= messages * size.ilog2() as usize);
}

#[test]
fn no_schedule_of_a_sparse_job_gives_two_successors_or_a_hang() {
    for_seeds(30, |mut random| {
        let (size, deadline) =
            (sparse_size(&mut random), random.pick(&[4 * TIMEOUT, Duration::MAX]));
        let faults = [&ALL_FAULTS[..], &HOST_FAULTS].concat();
        inject(&mut Job::new(random, size, 3, true, deadline), &faults, 60 * size);
    });
}

#[test]
fn no_mix_of_faults_in_a_sparse_agreement_gives_two_decisions_or_a_hang() {
    for_seeds(60, |mut random| {
        let size = sparse_size(&mut random);
        let faults = [Kill, Reset, Isolation, Partition, Delay, Freeze, Healing];
        let faults = [&faults[..], &HOST_FAULTS].concat();
        inject(&mut shrinking_job(random, size, |_| {}), &faults, 15 * size);
    });
}

#[test]
fn deaths_alone_expel_nobody_from_a_sparse_job() {
    for_seeds(20, |mut random| {
        let size = sparse_size(&mut random);
        let mut job = Job::new(random, size, 3, true, Duration::MAX);
        inject(&mut job, &[Kill, Reset, HostKill, Abort, Mismatch, Join], 60 * size);
        assert!(!job.processes.iter().flat_map(|process| &process.errors).any(is_expulsion));
    });
}

/// No roll call means that the tree has found its way round the dead.
#[test]
fn the_living_of_a_sparse_team_survive_any_deaths_without_waiting() {
    for_seeds(100, |mut random| {
        let (size, share) = (sparse_size(&mut random), random.below(10));
        let mut job = shrinking_job(random, size, |job| {
            let victims = Vec::from_iter((0..size).filter(|_| job.random.below(10) < share));
            victims.into_iter().for_each(|victim| job.kill(victim, Loss::Ended));
        });
        job.world.pace = 256;
        inject(&mut job, &[Kill, Reset, HostKill], 10 * size);
        let survivors = decision(&job).unwrap_or_default();
        assert!(job.living().all(|process| survivors[0].contains(&process.id)));
        assert!(!job.world.has_had_roll_call);
    });
}

#[test]
fn all_of_the_larger_side_of_a_partition_go_on_and_no_others() {
    for_seeds(30, |mut random| {
        let size = sparse_size(&mut random);
        let fault = random.pick(&[Partition, HostIsolation]);
        let mut job = shrinking_job(random, size, |job| job.inflict(fault));
        job.finish();
        let side =
            |it: usize| Vec::from_iter((0..size).filter(|&rank| job.world.sides[rank] == it));
        let majority = job.world.sides.iter().map(|&it| side(it)).find(|it| 2 * it.len() > size);
        assert_eq!(decision(&job).map(|[survivors, _]| survivors), majority);
    });
}

#[test]
fn a_rank_whose_neighbours_have_all_died_or_frozen_goes_on_with_the_rest() {
    for_seeds(10, |random| {
        let mut job = shrinking_job(random, 40, |job| job.inflict(Encirclement));
        job.finish();
        let running = job.living().map(|it| it.id).filter(|&id| job.frozen_until[id] == 0);
        assert!(running.eq(decision(&job).unwrap()[0].iter().copied()));
    });
}

/// The ranks that are cut off give all others up, and say so when they are heard again.
#[test]
fn a_host_that_was_cut_off_cannot_have_others_expelled() {
    for_seeds(10, |random| {
        let mut job = Job::new(random, 30, 0, true, Duration::MAX);
        job.world.stops_at_decision = true;
        job.late_until.fill(u32::MAX);
        job.world.sides[8..12].fill(1);
        job.processes[8..12].iter_mut().for_each(|it| it.shrink_after(&mut job.world, 0));
        while job.processes[8..12].iter().any(|it| it.phase != Phase::Idle) {
            job.step();
        }
        job.inflict(Healing);
        for process in job.processes.iter_mut().filter(|it| it.phase != Phase::Idle) {
            process.shrink_after(&mut job.world, 0);
        }
        job.finish();
        let [survivors, _] = decision(&job).unwrap();
        assert!((0..8).chain(12..30).all(|rank| survivors.contains(&rank)));
    });
}

#[test]
fn four_thousand_ranks_start_and_shrink_round_a_dead_host_with_few_connections() {
    let mut job = shrinking_job(Random::new(0), 4096, |job| {
        assert_logarithmic(job, "start-up", 1, 0);
        (0..8).for_each(|victim| job.kill(victim, Loss::Ended));
    });
    job.finish();
    assert_eq!(decision(&job), Some([(8..4096).collect(), Vec::new()]));
    assert_logarithmic(&job, "shrink", 3, 30);
}

/// The program loses a rank, shrinks, splits, grows, splits again and closes.
fn lives_with_few_connections(size: usize) {
    let mut job = Job::new(Random::new(0), size, 1, true, Duration::MAX);
    job.kill(size / 3, Loss::Ended);
    job.inflict(Join);
    job.finish();
    let is_loss = |error: &Error| matches!(error, Error::PeerLost { .. });
    assert!(job.processes.iter().flat_map(|it| &it.errors).all(is_loss));
    assert_eq!(job.world.decisions.len(), 2);
    assert_logarithmic(&job, "kill, shrink, grow, two splits and close", 8, 200);
}

/// A frozen host makes the ranks flood their stances, until it has been silent for the timeout.
fn expels_with_few_connections(size: usize) {
    let mut job = shrinking_job(Random::new(0), size, |job| job.frozen_until[..8].fill(u32::MAX));
    job.finish();
    assert_eq!(decision(&job), Some([(8..size).collect(), (0..8).collect()]));
    assert_logarithmic(&job, "shrink round a frozen host", 4, 200);
}

fn names_stragglers_with_few_connections(size: usize) {
    let (mut job, late) = (Job::new(Random::new(0), size, 0, true, 2 * TIMEOUT), [5, size / 2]);
    job.world.stops_at_decision = true;
    late.iter().for_each(|&rank| job.late_until[rank] = u32::MAX);
    while job.processes[0].errors.is_empty() {
        job.step();
    }
    assert!(matches!(&job.processes[0].errors[0], Error::Timeout { ranks, .. } if *ranks == late));
    assert_logarithmic(&job, "a stall until the deadline", 3, 100);
}

const SCENARIOS: [fn(usize); 3] = [
    lives_with_few_connections,
    expels_with_few_connections,
    names_stragglers_with_few_connections,
];

#[test]
fn hundreds_of_ranks_need_few_connections_whatever_happens() {
    SCENARIOS.iter().for_each(|run| run(256));
}

#[test]
#[ignore = "takes minutes"]
fn thousands_of_ranks_need_few_connections_whatever_happens() {
    SCENARIOS.iter().for_each(|run| run(4096));
}
