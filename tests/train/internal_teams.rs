//! The teams that the library makes for gradients share the faults and statistics of the user's team.

use std::time::Duration;

use common::{assert_says, jobs};
use futures::TryStreamExt;
use unisono::train::{Compression, Gradients, Options, Parameter};
use unisono::{Comm, Error, Result};

async fn register(comm: &mut Comm) -> Gradients<f32> {
    let options =
        Options::default().compression(std::env::var_os("UNISONO_HOST").map(|_| Compression::Int8));
    Gradients::register(comm, [Parameter::new("weight", [1000])], options).await.unwrap()
}

async fn step(gradients: &mut Gradients<f32>) -> Result<()> {
    gradients.hand_over(0, &[1.0; 1000])?;
    gradients.finish()?.try_for_each(async |_| Ok(())).await
}

const LAYOUTS: [&str; 2] = ["", "UNISONO_HOST={pair}"];

#[test]
fn aborting_or_shrinking_a_team_ends_its_steps() {
    jobs([4]).variants(LAYOUTS).run(async |mut world| {
        for shrinks in [false, true] {
            let mut comm = world.duplicate().await.unwrap();
            let mut gradients = register(&mut comm).await;
            world.barrier().await.unwrap();
            if comm.rank() != 3 {
                let error = step(&mut gradients).await.unwrap_err();
                assert!(matches!(error, Error::Aborted { rank: 3, .. }), "{error}");
            } else if !shrinks {
                comm.abort_handle().abort("on purpose");
            }
            if shrinks {
                comm.shrink().await.unwrap().barrier().await.unwrap();
            }
            world.barrier().await.unwrap();
        }
    });
}

#[test]
fn a_teams_statistics_and_status_include_its_steps() {
    jobs([4]).variants(LAYOUTS).run(async |mut comm| {
        let bytes = |comm: &Comm| comm.stats().calls.values().map(|it| it.bytes).sum::<u64>();
        let mut gradients = register(&mut comm).await;
        let (before, all) = (bytes(&comm), comm.job().team_stats());
        assert!(all.internal_teams > 0);
        assert_eq!(
            (all.internal_teams, all.calls),
            (comm.stats().internal_teams, comm.stats().calls)
        );
        step(&mut gradients).await.unwrap();
        let after = bytes(&comm);
        assert!(after >= before + 4000, "{}", comm.stats());

        let job = std::env::var("UNISONO_JOB").unwrap();
        let status = unisono::status(Some(&job)).await.unwrap()[0].to_string();
        assert!(status.contains("which the library runs for team"), "{status}");
        comm.barrier().await.unwrap();
        drop(gradients);
        assert!(bytes(&comm) >= after, "{}", comm.stats());
    });
}

/// Rank 0 has one batch fewer, and does not say so with `join`.
#[test]
fn a_step_that_meets_a_barrier_shows_both_lines() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let mut gradients = register(&mut comm).await;
        let ended = match comm.rank() {
            0 => comm.barrier().deadline(Duration::from_secs(2)).await,
            _ => step(&mut gradients).await,
        };
        let error = ended.unwrap_err();
        assert_says(&error, &["barrier", "rank 1 waits for rank 0 in allreduce"]);
        assert_eq!(
            error.to_string().matches("at tests/train/internal_teams.rs:").count(),
            2,
            "{error}"
        );
    });
}
