//! Faults in jobs whose teams derive from one another.

use std::time::Duration;

use unisono::{Comm, Error};

use crate::support::*;
use common::{Ending, assert_says, jobs, on_tokio};

/// The row and the column of this rank in a grid that is `width` wide.
async fn grid(comm: &mut Comm, width: u32) -> [Comm; 2] {
    let rank = comm.rank() as u32;
    [comm.split(rank / width, 0).await.unwrap(), comm.split(rank % width, 0).await.unwrap()]
}

/// Works in each of `teams` in turn until one fails. The rank `victim` of the job dies on the way.
async fn work_in(teams: &mut [Comm], victim: usize) -> Error {
    for round in 0.. {
        if round == 20 && launch_rank() == victim {
            die();
        }
        for team in &mut *teams {
            if let Err(error) = add_up(team, 100).await {
                return error;
            }
        }
    }
    unreachable!("the range has no end");
}

#[test]
fn a_grid_recovers_from_a_kill_and_every_error_names_the_jobs_rank() {
    job(4).run_losing(&[3], async |mut comm| {
        let mut teams = grid(&mut comm, 2).await;
        let error = work_in(&mut teams, 3).await;
        assert_says(&error, &["lost rank 3"]);
        assert!(!error.to_string().contains("lost rank 1"), "{error}");
        comm = comm.shrink().deadline(AMPLE).await.unwrap();
        assert_eq!(old_ranks(&comm), [0, 1, 2]);
        for team in &mut grid(&mut comm, 2).await {
            add_up(team, 100).await.unwrap();
        }
    });
}

/// Ranks 0 and 1 share no team but the first with the victim, nor with a rank that notices.
#[test]
fn teams_fail_at_any_depth_and_without_a_rank_that_shrinks() {
    job(4).run_losing(&[3], async |mut comm| {
        let mut middle = comm.duplicate().await.unwrap();
        let [row, _] = grid(&mut middle, 2).await;
        middle.close().await.unwrap();
        assert_says(&work_in(&mut [row], 3).await, &["lost rank 3"]);
        assert_eq!(old_ranks(&comm.shrink().deadline(AMPLE).await.unwrap()), [0, 1, 2]);
    });
}

#[test]
fn a_team_that_was_replaced_still_fails_with_the_one_that_it_came_from() {
    job(4).run_losing(&[3], async |mut comm| {
        let [mut row, _] = grid(&mut comm, 2).await;
        let row = row.shrink().await.unwrap();
        comm.barrier().await.unwrap();
        assert_says(&work_in(&mut [row], 3).await, &["lost rank 3"]);
        assert_eq!(old_ranks(&comm.shrink().deadline(AMPLE).await.unwrap()), [0, 1, 2]);
    });
}

/// The grid does not derive from the team that is shrunk, so only the timeout ends the wait.
#[test]
fn a_wait_in_another_team_does_not_hold_a_shrink_up_for_good() {
    job_with(4, SILENCE).run_losing(&[3], async |mut comm| {
        let mut sibling = comm.duplicate().await.unwrap();
        let mut teams = grid(&mut comm, 2).await;
        work_in(&mut teams, 3).await;
        assert_eq!(old_ranks(&sibling.shrink().deadline(AMPLE).await.unwrap()), [0, 1, 2]);
    });
}

#[test]
fn shrinking_a_derived_team_leaves_its_parent_and_its_siblings_alone() {
    job(4).run(async |mut comm| {
        let [mut row, mut column] = grid(&mut comm, 2).await;
        for team in [&mut row.shrink().await.unwrap(), &mut column, &mut comm] {
            add_up(team, 100).await.unwrap();
        }
    });
}

#[test]
fn messages_give_ranks_of_the_job_and_fields_those_of_the_team() {
    job(4).run(async |mut comm| {
        let mut teams = Vec::new();
        for _ in 0..3 {
            teams.extend(comm.subteam(&[3, 2]).await.unwrap());
        }
        if let [disagreeing, late, aborted] = &mut teams[..] {
            let error = add_up(disagreeing, comm.rank()).await.unwrap_err();
            assert_says(&error, &["rank 3 called allreduce(3 ×", "rank 2 called allreduce(2 ×"]);
            assert!(matches!(error, Error::Mismatch { ranks: [0, 1], job_ranks: [3, 2], .. }), "{error}");

            let error = match comm.rank() {
                2 => late.barrier().deadline(Duration::from_millis(300)).await,
                _ => late.recv(vec![0_u8], 1, 0).await.map(drop),
            };
            let error = error.unwrap_err();
            assert_says(&error, &["on rank 2 waited 300ms for ranks [3]"]);
            assert!(matches!(&error, Error::Timeout { ranks, job_ranks, .. } if *ranks == [0] && **job_ranks == [3]), "{error}");

            if comm.rank() == 3 {
                aborted.abort_handle().abort("on purpose");
            }
            let error = aborted.barrier().await.unwrap_err();
            assert_says(&error, &["rank 3 aborted"]);
            assert!(matches!(error, Error::Aborted { rank: 0, job_rank: 3, .. }), "{error}");
        }
        comm.barrier().await.unwrap();
    });
}

/// Each rank waits for the next, in a team of those two.
#[test]
fn the_warning_and_the_error_show_a_cycle_of_waits_with_each_calls_line() {
    let body = on_tokio(async |mut comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let mut pairs = Vec::new();
        for first in 0..size {
            pairs.push(comm.subteam(&[first, (first + 1) % size]).await.unwrap());
        }
        let ahead = pairs[rank].as_mut().unwrap();
        let error = match rank {
            0 => ahead.barrier().deadline(AMPLE).await,
            1 => ahead.recv(vec![0_u8], 1, 9).await.map(drop),
            _ => ahead.fanin(0).deadline(AMPLE).await,
        };
        println!("error: {}", error.unwrap_err());
    });
    let check = |endings: &[Ending]| {
        let shows_the_cycle = |start: &str| {
            let mut lines = endings[1].output.lines();
            let line = lines.find(|line| line.starts_with(start)).unwrap();
            let calls = ["recv(1 × u8", "barrier as collective 1", "fanin(root 0)"];
            assert!(calls[..endings.len()].iter().all(|call| line.contains(call)), "{line}");
            assert_eq!(
                line.matches("at tests/faults/derived.rs:").count(),
                endings.len(),
                "{line}"
            );
            assert!(line.contains("wait for each other"), "{line}");
        };
        shows_the_cycle("unisono: ");
        shows_the_cycle("error: ");
    };
    let settings = "UNISONO_TIMEOUT=4s UNISONO_DEADLINE=5s";
    jobs([2, 3]).variants([settings]).run_and_check(body, check);
}
