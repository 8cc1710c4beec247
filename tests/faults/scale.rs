//! The sockets of large jobs, counted in real processes.

use std::time::{Duration, Instant};

use futures::StreamExt;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use unisono::service::MembershipChange::{Left, Lost};
use unisono::{Comm, Error, Reduce};

use crate::sparse::channels;
use crate::support::*;
use common::process::descriptors;
use common::{Ending, block_on};

const RANKS_ON_A_HOST: usize = 8;
const VICTIM: usize = 9;

/// This process's open sockets of all kinds, its listeners among them.
fn sockets() -> usize {
    descriptors().iter().filter(|it| it.1.starts_with("socket:")).count()
}

/// Checks and prints the most sockets that a rank has now, and the longest time that one has taken.
async fn take_stock(comm: &mut Comm, stage: &str, start: Instant) {
    let own = vec![sockets(), descriptors().len(), start.elapsed().as_millis() as usize];
    let most = comm.allreduce(own, Reduce::Max).await.unwrap();
    if comm.rank() == 0 {
        println!("figures: {stage}: {} sockets, {} descriptors, {} ms", most[0], most[1], most[2]);
    }
    assert!(most[0] <= 16 * comm.size().next_power_of_two().ilog2() as usize, "{stage}: {most:?}");
}

async fn add_up_short_and_long(comm: &mut Comm, stage: &str) {
    let start = Instant::now();
    for len in [1, 1 << 17] {
        add_up(comm, len).await.unwrap();
    }
    take_stock(comm, stage, start).await;
}

/// Starts, adds up, loses a rank, shrinks, admits a joiner, and adds up again.
fn live_through_a_kill(size: usize) {
    let body = async || {
        setrlimit(Resource::Nofile, Rlimit { current: Some(1024), ..getrlimit(Resource::Nofile) })
            .unwrap();
        let mut config = unisono::Config::from_env().unwrap();
        config.host = Some((launch_rank() / RANKS_ON_A_HOST).to_string());
        let mut start = Instant::now();
        let (mut comm, mut joiner) = (Comm::connect(config).await.unwrap(), None);
        if !is_joiner() {
            take_stock(&mut comm, "start-up", start).await;
            add_up_short_and_long(&mut comm, "allreduce").await;
            // No rank may still be in a call that must succeed.
            _ = comm.barrier().await;
            if comm.rank() == VICTIM {
                die();
            }
            start = Instant::now();
            assert_peer_lost(&work_until_failure(&mut comm).await, VICTIM);
            comm = comm.shrink().await.unwrap();
            assert!(old_ranks(&comm).iter().copied().eq((0..size).filter(|&it| it != VICTIM)));
            take_stock(&mut comm, "kill and shrink", start).await;
            assert!(!comm.job().present_ranks().contains(&VICTIM));
            joiner = (comm.rank() == 0).then(|| start_joiner(&[("RANK", &VICTIM.to_string())]));
            start = Instant::now();
            comm = comm.grow(size, AMPLE).await.unwrap().unwrap();
        }
        take_stock(&mut comm, "grow", start).await;
        add_up_short_and_long(&mut comm, "allreduce again").await;
        comm.close().await.unwrap();
        assert!(joiner.is_none_or(|mut joiner| joiner.wait().unwrap().success()));
    };
    let check = |endings: &[Ending]| assert_lost(endings, &[VICTIM]);
    common::jobs([size]).variants([over_tcp()]).run_and_check(|| block_on(body()), check);
}

#[test]
fn five_hosts_of_eight_ranks_live_through_a_kill() {
    live_through_a_kill(40);
}

#[test]
#[ignore = "starts 256 processes, which takes an optimised build"]
fn thirty_two_hosts_of_eight_ranks_live_through_a_kill_with_few_sockets() {
    live_through_a_kill(256);
}

/// Rank 0 of twenty is connected with ranks 1, 4, 16 and 19.
fn twenty_hosts() -> common::Jobs {
    common::jobs([20]).variants([format!("UNISONO_HOST={{rank}} {SILENCE}")])
}

#[test]
fn a_stream_of_changes_hears_of_ranks_that_it_is_not_connected_with() {
    twenty_hosts().run_losing(&[7, 10], async |comm| {
        publish_pid(&comm);
        (0..20).for_each(|rank| _ = pid_of(rank));
        match comm.rank() {
            0 => {}
            7 => die(),
            10 => freeze(),
            13 => return,
            _ => return await_end(0),
        }
        let mut changes = comm.job().membership().take(3).collect::<Vec<_>>().await;
        signal_when_frozen(pid_of(10), Signal::KILL);
        changes.sort_by_key(|change| change.rank());
        assert!(
            matches!(
                changes[..],
                [Lost { rank: 7, .. }, Lost { rank: 10, .. }, Left { rank: 13, .. }]
            ),
            "{changes:?}"
        );
        assert!(channels() <= 5, "{} channels", channels());
    });
}

#[test]
fn a_receive_from_any_rank_finds_a_frozen_one_without_connecting_with_all() {
    twenty_hosts().run_losing(&[10], async |mut comm| {
        publish_pid(&comm);
        (0..20).for_each(|rank| _ = pid_of(rank));
        match comm.rank() {
            0 => {}
            10 => freeze(),
            _ => return await_end(0),
        }
        let error = comm.recv_any(vec![0u8], 0).await.unwrap_err();
        signal_when_frozen(pid_of(10), Signal::KILL);
        assert_peer_lost(&error, 10);
        assert!(channels() <= 5, "{} channels", channels());
    });
}

#[test]
fn a_receive_from_any_rank_fails_when_all_have_ended_unconnected() {
    twenty_hosts().run(async |mut comm| {
        publish_pid(&comm);
        if comm.rank() == 0 {
            (1..20).for_each(await_end);
            let error = comm.recv_any(vec![0u8], 0).await.unwrap_err();
            assert!(matches!(error, Error::PeerLost { .. }), "{error}");
        }
    });
}

#[test]
fn a_channel_connects_only_the_ranks_that_talk() {
    twenty_hosts().run(async |comm| {
        let (numbers, partner) = (comm.job().channel::<usize>("numbers"), (comm.rank() + 10) % 20);
        let sending = async {
            tokio::time::sleep(Duration::from_millis(100 * comm.rank() as u64 / 10)).await;
            numbers.send(partner, &comm.rank()).await.unwrap();
        };
        assert_eq!(tokio::join!(numbers.recv(), sending).0.unwrap(), (partner, partner));
        let count = channels();
        publish_pid(&comm);
        (0..20).for_each(|rank| _ = pid_of(rank));
        assert_eq!(count, 5);
    });
}

#[test]
fn a_frozen_host_with_the_leader_is_expelled_and_told_so_when_it_wakes() {
    let settings = format!("UNISONO_HOST={{quad}} {SILENCE}");
    common::jobs([20]).variants([settings]).run(async |mut comm| {
        let pids = pids(&mut comm).await;
        if comm.rank() < 4 {
            freeze();
            return assert!(matches!(comm.shrink().await, Err(Error::Expelled { .. })));
        }
        comm = comm.shrink().await.unwrap();
        assert!(old_ranks(&comm).iter().copied().eq(4..20));
        add_up(&mut comm, 1000).await.unwrap();
        if comm.rank() == 0 {
            pids[..4].iter().for_each(|&pid| signal_when_frozen(pid, Signal::CONT));
        }
    });
}

/// Most of the joiners have no old rank among their neighbours.
#[test]
fn two_ranks_admit_twelve_joiners_from_other_hosts() {
    common::jobs([2]).variants(["UNISONO_HOST={rank}"]).run(async |mut comm| {
        let mut joiners = Vec::new();
        if !is_joiner() {
            let start = |it: usize| start_joiner(&[("UNISONO_HOST", &it.to_string())]);
            joiners.extend((2..14).filter(|_| comm.rank() == 0).map(start));
            comm = comm.grow(14, Duration::MAX).await.unwrap().unwrap();
        }
        assert_eq!(comm.size(), 14);
        add_up(&mut comm, 1000).await.unwrap();
        comm.close().await.unwrap();
        assert!(joiners.iter_mut().all(|joiner| joiner.wait().unwrap().success()));
    });
}
