//! Replacing lost ranks with `recover`.

use std::process::Child;
use std::time::Duration;

use common::block_on;
use futures::StreamExt;
use unisono::service::MembershipChange::{Joined, Lost, Waiting};
use unisono::train::Sampler;
use unisono::{Comm, Error};

use crate::support::*;

/// Starts a process with the launcher's variables of that rank.
fn start_replacement(rank: usize) -> Child {
    start_joiner(&[("RANK", &rank.to_string())])
}

async fn finish(comm: Comm, children: impl IntoIterator<Item = Child>) {
    comm.close().await.unwrap();
    children.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
}

/// Checks that the team is the whole job in its order, and that exactly `newcomers` are joiners.
async fn assert_whole(comm: &mut Comm, newcomers: &[usize]) {
    let job = comm.job();
    assert_eq!((comm.rank(), comm.size()), (job.rank(), job.size()));
    let all = comm.allgather_value(&(job.rank(), is_joiner())).await.unwrap();
    assert_eq!(all, Vec::from_iter((0..job.size()).map(|rank| (rank, newcomers.contains(&rank)))));
    add_up(comm, 100_000).await.unwrap();
}

/// Each rank's number in the team before this one.
fn former(comm: &Comm) -> Vec<Option<usize>> {
    (0..comm.size()).map(|rank| comm.succession().unwrap().old_rank(rank)).collect()
}

fn ranks_0_and_2_are_replaced(settings: &str) {
    job_with(4, settings).run_losing(&[0, 2], async |mut comm| {
        let mut children = Vec::new();
        if !is_joiner() {
            let sampler = Sampler::new(&mut comm, 60, 60, 0).await.unwrap();
            let share = sampler.share(0);
            pids(&mut comm).await;
            match comm.rank() {
                0 | 2 => die(),
                // The first has the variables of a live rank, and so gets the vacancy that is left.
                3 => children.extend([start_joiner(&[]), start_replacement(0)]),
                _ => {}
            }
            work_until_failure(&mut comm).await;
            comm = comm.recover(AMPLE).await.unwrap();
            assert_eq!(sampler.share(0), share);
        } else {
            assert_eq!(comm.rank(), if launch_rank() == 0 { 0 } else { 2 });
        }
        let succession = comm.succession().unwrap().clone();
        assert_eq!(
            (&succession.old_ranks[..], &succession.newcomers[..]),
            (&[1, 3][..], &[0, 2][..])
        );
        assert_eq!(Vec::from_iter(succession.survivors()), [1, 3]);
        assert_eq!((former(&comm), comm.collectives()), (vec![None, Some(1), None, Some(3)], 0));
        let counts = comm.allgather_value(&succession.completed).await.unwrap();
        assert!(counts.iter().all(|&count| count == counts[0] && count > 0));
        assert_whole(&mut comm, &[0, 2]).await;
        finish(comm, children).await;
    });
}

#[test]
fn replacements_take_the_places_of_the_lost_ranks() {
    ranks_0_and_2_are_replaced("");
}

#[test]
fn replacements_come_over_tcp_too() {
    ranks_0_and_2_are_replaced(&over_tcp());
}

#[test]
fn a_short_team_takes_a_late_replacement_and_so_does_a_replacement() {
    job(4).run_losing(&[1, 3], async |mut comm| {
        let mut children = Vec::new();
        let mut start = |comm: &Comm, rank| {
            children.extend((comm.rank() == 0).then(|| start_replacement(rank)));
        };
        if !is_joiner() {
            pids(&mut comm).await;
            if comm.rank() % 2 == 1 {
                die();
            }
            work_until_failure(&mut comm).await;
            comm = comm.recover(Duration::from_millis(30)).await.unwrap();
            assert_eq!(former(&comm), [Some(0), Some(2)]);
            comm = comm.shrink().await.unwrap();
            start(&comm, 1);
            while comm.size() < 3 {
                comm = comm.recover(Duration::from_millis(100)).await.unwrap();
            }
        }
        if comm.size() == 3 {
            assert_eq!(former(&comm), [Some(0), None, Some(1)]);
            assert_eq!((comm.job().size(), comm.job().present_ranks()), (4, vec![0, 1, 2]));
            start(&comm, 3);
            comm = comm.recover(AMPLE).await.unwrap();
        }
        assert_eq!(former(&comm), [Some(0), Some(1), Some(2), None]);
        assert_whole(&mut comm, &[1, 3]).await;
        finish(comm, children).await;
    });
}

#[test]
fn a_whole_team_does_not_wait_and_comes_back_in_the_order_of_the_job() {
    job(3).run(async |mut comm| {
        comm = comm.recover(Duration::MAX).await.unwrap();
        assert_whole(&mut comm, &[]).await;
        let mut reversed = comm.split(0, 9 - comm.rank() as u32).await.unwrap();
        let mut sorted = reversed.recover(Duration::MAX).await.unwrap();
        assert_eq!(old_ranks(&sorted), [2, 1, 0]);
        assert_whole(&mut sorted, &[]).await;
        assert!(matches!(reversed.recover(AMPLE).await, Err(Error::InvalidArgument { .. })));
        let mut part = comm.split(comm.rank() as u32 / 2, 0).await.unwrap();
        assert_eq!(part.recover(Duration::MAX).await.unwrap().size(), part.size());
    });
}

#[test]
fn a_team_without_a_rendezvous_only_shrinks() {
    let mut comms = Comm::local(3).unwrap();
    drop(comms.remove(1));
    let recoveries = Vec::from_iter(comms.iter_mut().map(|comm| comm.recover(Duration::MAX)));
    for (rank, recovery) in recoveries.into_iter().enumerate() {
        let comm = recovery.wait().unwrap();
        assert_eq!((comm.rank(), former(&comm)), (rank, vec![Some(0), Some(2)]));
    }
}

#[test]
fn the_holder_dies_during_the_wait_and_is_replaced_too() {
    job(4).run_losing(&[0, 2], async |mut comm| {
        let (job, mut children) = (comm.job(), Vec::new());
        if !is_joiner() {
            pids(&mut comm).await;
            if comm.rank() == 2 {
                die();
            }
            work_until_failure(&mut comm).await;
            let recovery = comm.recover(AMPLE);
            match comm.rank() {
                0 => die_after(Duration::from_millis(300)),
                3 => {
                    common::process::eventually("both are lost", || job.present_ranks() == [1, 3]);
                    children.extend([0, 2].map(start_replacement));
                }
                _ => {}
            }
            comm = recovery.await.unwrap();
        }
        assert_eq!(former(&comm), [None, Some(1), None, Some(3)]);
        assert_whole(&mut comm, &[0, 2]).await;
        finish(comm, children).await;
    });
}

#[test]
fn a_death_at_any_moment_of_admitting_costs_no_replacement() {
    let layouts = LAYOUTS.repeat(3).into_iter().map(|it| format!("{it} {SILENCE}"));
    let body = async || {
        let mut comm = Comm::from_env().await.unwrap();
        let mut children = Vec::new();
        if !is_joiner() {
            pids(&mut comm).await;
            match comm.rank() {
                0 => drop(std::thread::spawn(|| {
                    let job = std::env::var("UNISONO_JOB").unwrap();
                    while block_on(unisono::status(Some(&job))).unwrap()[0].newcomers() == 0 {}
                    die_after(Duration::from_micros(fastrand::u64(..15_000)));
                })),
                1 => die(),
                2 => children.push(start_replacement(1)),
                _ => {}
            }
        }
        let own = (launch_rank(), is_joiner());
        let whole = [(0, true), (1, true), (2, false), (3, false)];
        loop {
            match comm.allgather_value(&own).await {
                Ok(all) if all == whole => break,
                // The joiner may be admitted between two polls of the thread that watches for it.
                Ok(all) if own == (0, false) && all.contains(&(1, true)) => die(),
                Ok(all) if own == (2, false) && all[0].0 != 0 && children.len() == 1 => {
                    children.push(start_replacement(0));
                }
                _ => {}
            }
            comm = comm.recover(Duration::from_millis(200)).await.unwrap();
        }
        assert_whole(&mut comm, &[0, 1]).await;
        finish(comm, children).await;
    };
    common::jobs([4])
        .variants(layouts)
        .run_and_check(|| block_on(body()), |endings| assert_lost(endings, &[0, 1]));
}

/// Rank 0 is the first monitor, so the second must take over.
fn a_waiting_joiner_is_reported_once(settings: &str) {
    job_with(4, settings).run_losing(&[0], async |mut comm| {
        let (job, mut children) = (comm.job(), Vec::new());
        if !is_joiner() {
            let (mut changes, a_while) = (job.membership(), Duration::from_millis(700));
            assert!(tokio::time::timeout(a_while, changes.next()).await.is_err());
            pids(&mut comm).await;
            if comm.rank() == 0 {
                die();
            }
            assert!(matches!(changes.next().await, Some(Lost { rank: 0, .. })));
            comm = comm.recover(Duration::ZERO).await.unwrap();
            children.extend((job.rank() == 3).then(|| start_joiner(&[])));
            assert!(matches!(changes.next().await, Some(Waiting { rank: 0, .. })));
            assert!(tokio::time::timeout(a_while, changes.next()).await.is_err());
            let later = job.membership().take(2).collect::<Vec<_>>().await;
            assert!(matches!(later[..], [Lost { rank: 0, .. }, Waiting { rank: 0, .. }]));
            comm = comm.recover(AMPLE).await.unwrap();
            assert!(matches!(changes.next().await, Some(Joined { rank: 0, .. })));
            assert!(tokio::time::timeout(a_while, job.membership().next()).await.is_err());
        }
        assert_whole(&mut comm, &[0]).await;
        finish(comm, children).await;
    });
}

#[test]
fn every_rank_hears_once_of_a_waiting_joiner() {
    a_waiting_joiner_is_reported_once("");
}

#[test]
fn a_waiting_joiner_is_found_over_tcp_too() {
    a_waiting_joiner_is_reported_once(&over_tcp());
}

#[test]
fn a_waiting_joiner_is_found_although_its_handshake_outlasts_a_look() {
    common::jobs([2]).variants([over_tcp()]).run(async |mut comm| {
        let joiner = (comm.rank() == 0).then(|| {
            let rendezvous = std::env::var("UNISONO_RENDEZVOUS").unwrap();
            let far = crate::relay::delay_to(rendezvous, Duration::from_millis(80));
            start_joiner(&[("RANK", "1"), ("UNISONO_RENDEZVOUS", &far)])
        });
        assert!(matches!(comm.job().membership().next().await, Some(Waiting { .. })));
        comm.barrier().await.unwrap();
        if let Some(mut joiner) = joiner {
            joiner.kill().unwrap();
            joiner.wait().unwrap();
        }
    });
}

/// Rank 0 is the monitor and rank 1 holds the rendezvous, which over TCP is the same address.
#[test]
fn looking_for_joiners_never_fails_a_grow() {
    common::jobs([2]).variants([over_tcp()]).run(async |mut comm| {
        let mut reversed = comm.split(0, 1 - comm.rank() as u32).await.unwrap();
        tokio::spawn(comm.job().membership().count());
        for _ in 0..150 {
            assert!(reversed.grow(3, Duration::from_millis(2)).await.unwrap().is_none());
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    });
}
