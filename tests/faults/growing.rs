//! Admitting joiners with `grow`.

use std::time::Duration;

use unisono::train::Sampler;
use unisono::{Comm, Error};

use crate::support::*;
use common::{self, assert_says, block_on};

fn rank_0_is_replaced(settings: &str) {
    job_with(4, settings).run_losing(&[0], async |mut comm| {
        let (mut joiners, mut sampler) = (Vec::new(), None);
        if !is_joiner() {
            sampler = Some(Sampler::new(&mut comm, 60, 60, 0).await.unwrap());
            pids(&mut comm).await;
            match comm.rank() {
                0 => die(),
                3 => joiners.extend([(); 2].map(|()| start_joiner(&[]))),
                _ => {}
            }
            work_until_failure(&mut comm).await;
            comm = comm.shrink().await.unwrap();
        }
        while comm.size() < 5 {
            add_up(&mut comm, 1000).await.unwrap();
            if let Some(grown) = comm.grow(5, Duration::from_millis(30)).await.unwrap() {
                assert_eq!(grown.rank(), comm.rank());
                comm = grown;
            }
        }
        let are_new = comm.allgather_value(&is_joiner()).await.unwrap();
        assert_eq!(are_new, [false, false, false, true, true]);
        assert!(sampler.is_none_or(|it| it.share(0).samples.len() == 60 / 5));
        add_up(&mut comm, 100_000).await.unwrap();
        comm.close().await.unwrap();
        assert!(joiners.iter_mut().all(|joiner| joiner.wait().unwrap().success()));
    });
}

#[test]
fn joiners_take_the_place_of_rank_0() {
    rank_0_is_replaced("");
}

#[test]
fn joiners_come_over_tcp_too() {
    rank_0_is_replaced(&over_tcp());
}

#[test]
fn a_team_goes_on_as_it_was_if_nobody_comes_or_it_has_no_room() {
    job(2).run(async |mut comm| {
        for (size, wait) in
            [(3, Duration::ZERO), (3, Duration::from_millis(50)), (2, Duration::MAX)]
        {
            assert!(comm.grow(size, wait).await.unwrap().is_none());
            add_up(&mut comm, 10).await.unwrap();
        }
        let mut local = Comm::local(1).unwrap().remove(0);
        assert!(matches!(local.grow(2, AMPLE).await, Err(Error::Unavailable { .. })));
        local.barrier().await.unwrap();
    });
}

#[test]
fn a_joiner_with_other_settings_is_told_and_the_team_goes_on() {
    common::jobs([1]).run_each(|| {
        block_on(async {
            let connected = Comm::from_env().await;
            if is_joiner() {
                return assert_says(connected.unwrap_err(), &["UNISONO_REPRODUCIBLE", "alike"]);
            }
            let mut comm = connected.unwrap();
            let mut joiner = start_joiner(&[("UNISONO_REPRODUCIBLE", "1")]);
            while joiner.try_wait().unwrap().is_none() {
                assert!(comm.grow(2, Duration::from_millis(50)).await.unwrap().is_none());
            }
            assert!(joiner.wait().unwrap().success());
        });
    });
}

#[test]
fn a_death_at_any_moment_of_growing_leaves_one_team() {
    let layouts = LAYOUTS.repeat(3).into_iter().map(|it| format!("{it} {SILENCE}"));
    let body = || {
        block_on(async {
            let mut comm = loop {
                match Comm::from_env().await {
                    Ok(comm) => break comm,
                    Err(error) => assert!(is_joiner(), "{error}"),
                }
            };
            let is_parent = launch_rank() == 2 && !is_joiner();
            let joiner = is_parent.then(|| start_joiner(&[]));
            if launch_rank() == 0 {
                let job = std::env::var("UNISONO_JOB").unwrap();
                while unisono::status(Some(&job)).await.unwrap()[0].newcomers() == 0 {}
                die_after(Duration::from_micros(fastrand::u64(..15_000)));
            }
            let own = (launch_rank(), is_joiner());
            loop {
                let next = match comm.allgather_value(&own).await {
                    Ok(all) if all == [(1, false), (2, false), (2, true)] => break,
                    Ok(_) => comm.grow(4, Duration::from_millis(50)).await,
                    Err(error) => Err(error),
                };
                comm = match next {
                    Ok(grown) => grown.unwrap_or(comm),
                    Err(_) => comm.shrink().await.unwrap(),
                };
            }
            comm.close().await.unwrap();
            assert!(joiner.is_none_or(|mut joiner| joiner.wait().unwrap().success()));
        });
    };
    common::jobs([3]).variants(layouts).run_and_check(body, |endings| assert_lost(endings, &[0]));
}

#[test]
fn the_wait_for_joiners_may_outlast_the_deadline_and_blames_no_rank() {
    let body = async |mut comm: Comm| {
        assert!(comm.grow(3, Duration::from_secs(6)).await.unwrap().is_none());
        add_up(&mut comm, 10).await.unwrap();
    };
    let jobs = common::jobs([2]).variants([format!("{SILENCE} UNISONO_DEADLINE=5s")]);
    jobs.run_and_check(common::on_tokio(body), |endings| {
        assert_lost(endings, &[]);
        assert!(endings.iter().all(|it| !it.output.contains("has waited")));
    });
}
