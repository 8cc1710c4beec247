//! Ranks that are frozen, and ranks that are only late.

use std::time::Duration;

use rustix::process::Signal;
use unisono::Error;

use crate::support::*;
use common::{Ending, assert_says, on_tokio};

#[test]
fn a_frozen_rank_is_lost_after_the_timeout_and_told_so_when_it_wakes() {
    job_with(4, SILENCE).run(async |mut comm| {
        let pids = pids(&mut comm).await;
        if comm.rank() == 2 {
            freeze();
        }
        let error = work_until_failure(&mut comm).await;
        assert_peer_lost(&error, 2);
        assert_says(&error, &["silent for 4s", "UNISONO_TIMEOUT"]);
        if comm.rank() == 0 {
            signal_when_frozen(pids[2], Signal::CONT);
        }
    });
}

#[test]
fn a_late_rank_is_only_named_in_a_warning() {
    let body = on_tokio(async |mut comm| {
        pids(&mut comm).await;
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_secs(7));
        }
        add_up(&mut comm, 10).await.unwrap();
    });
    job_with(3, SILENCE).run_and_check(body, |endings| {
        endings.iter().for_each(Ending::assert_success);
        assert!(endings[0].output.contains("s for ranks [1] in allreduce(10 × "));
    });
}

/// Ranks 1 and 3 never make the call.
fn stragglers_are_named(settings: &str, deadline: Option<Duration>, setting: &str) {
    job_with(4, settings).run(async |mut comm| {
        let mut aside = comm.split(comm.rank() as u32 % 2, 0).await.unwrap();
        let error = match (comm.rank() % 2, deadline) {
            (0, None) => comm.barrier().await,
            (0, Some(deadline)) => comm.barrier().deadline(deadline).await,
            _ => comm.recv(vec![0u8], 0, 0).deadline(AMPLE).await.map(drop),
        };
        let error = error.unwrap_err();
        assert!(matches!(&error, Error::Timeout { ranks, .. } if *ranks == [1, 3]), "{error}");
        assert_says(&error, &["barrier", setting]);
        aside.barrier().deadline(AMPLE).await.unwrap();
    });
}

#[test]
fn the_teams_deadline_names_the_stragglers() {
    stragglers_are_named("UNISONO_DEADLINE=2s", None, "UNISONO_DEADLINE");
}

#[test]
fn a_calls_deadline_names_the_stragglers() {
    stragglers_are_named("", Some(Duration::from_secs(2)), "the call's deadline");
}
