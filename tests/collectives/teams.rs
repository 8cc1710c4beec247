//! Teams made from teams, and from an allgather of the user's.

use std::path::Path;

use common::process::{descriptors, eventually, shared_bytes, shared_mappings};
use common::random::number;
use common::{ALL_LAYOUTS, ALL_SIZES, assert_says, jobs};
use unisono::{Comm, Config, Error, Reduce};

use crate::check::Sums;

/// Checks that `team` is the ranks `members` of the job, in that order, and this one is `own`.
async fn assert_members(team: &mut Comm, members: &[usize], own: usize) {
    assert_eq!((members[team.rank()], team.size()), (own, members.len()));
    let (_, found) = team.allgather(vec![own], vec![0; members.len()]).await.unwrap();
    assert_eq!(found, members);
}

#[test]
fn nested_teams_have_the_ranks_asked_for() {
    jobs(ALL_SIZES).variants(ALL_LAYOUTS).run(async |mut comm| {
        let own = comm.rank();
        for seed in 0..4 {
            let (mut team, mut members) =
                (comm.duplicate().await.unwrap(), Vec::from_iter(0..comm.size()));
            for depth in 0..3 {
                let color = |rank| [0, u32::MAX][number((seed, depth, rank)) % 2];
                let key = |rank| (number((rank, depth, seed)) % 3) as u32;
                // The parent is dropped, and its child lives on.
                team = team.split(color(own), key(own)).await.unwrap();
                members.retain(|&rank| color(rank) == color(own));
                members.sort_by_key(|&rank| key(rank));
                assert_members(&mut team, &members, own).await;
            }
            let mut listed = Vec::from_iter(0..comm.size());
            listed.sort_by_key(|&rank| number((seed, rank)));
            listed.truncate(seed * comm.size() / 3);
            match comm.subteam(&listed).await.unwrap() {
                Some(mut team) => assert_members(&mut team, &listed, own).await,
                None => assert!(!listed.contains(&own)),
            }
        }
    });
}

/// On mixed hosts the pairs share memory, and the other teams do not.
#[test]
fn every_collective_works_in_a_part_of_the_job() {
    jobs([5]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let rank = comm.rank() as u32;
        let teams = [comm.split(rank / 2, 9 - rank), comm.split(rank % 2, 9 - rank)];
        comm.close().await.unwrap();
        for team in teams {
            Sums::new().sweep(&mut team.await.unwrap(), &[1 << 10, 1 << 20], 3).await;
        }
    });
}

async fn count_up(mut team: Comm, step: usize) {
    for turn in 0..100 {
        let len = if turn % 20 == 0 { 20_000 } else { 3 };
        let sum = team.allreduce(vec![turn * step; len], Reduce::Sum).await.unwrap();
        assert!(sum == vec![turn * step * team.size(); len]);
    }
    team.close().await.unwrap();
}

#[test]
fn teams_advance_apart_on_tasks_and_threads() {
    jobs([2, 4]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (rank, mut waiting) = (comm.rank(), comm.duplicate().await.unwrap());
        // One team stands still on rank 0 until the others are through.
        let early = (rank == 0).then(|| waiting.barrier());
        let (mut tasks, mut threads) = (Vec::new(), Vec::new());
        for step in 1..=3 {
            let team = comm.split((rank / step) as u32 % 2, 0).await.unwrap();
            tasks.push(tokio::spawn(count_up(team, step)));
            let team = comm.duplicate().await.unwrap();
            threads.push(std::thread::spawn(move || {
                futures::executor::block_on(count_up(team, step))
            }));
        }
        futures::future::try_join_all(tasks).await.unwrap();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        early.unwrap_or_else(|| waiting.barrier()).await.unwrap();
    });
}

#[test]
fn thousands_of_splits_leak_nothing() {
    async fn churn(comm: &mut Comm, turns: u32) {
        for turn in 0..turns {
            let mut team = comm.split((comm.rank() as u32 + turn) % 3 / 2, 0).await.unwrap();
            let len = if turn % 50 == 0 { 1000 } else { 1 };
            assert_eq!(team.allreduce(vec![1; len], Reduce::Sum).await.unwrap()[0], team.size());
            if turn % 2 == 0 {
                team.close().await.unwrap();
            }
        }
        comm.barrier().await.unwrap();
    }
    jobs([3]).run(async |mut comm| {
        churn(&mut comm, 150).await;
        let before = (descriptors().len(), shared_mappings(), shared_bytes());
        churn(&mut comm, 2000).await;
        assert_eq!(descriptors().len(), before.0);
        // A leak would be one or more for each split. UCX's pools may grow by a few.
        assert!(shared_mappings() < before.1 + 20, "{} after {before:?}", shared_mappings());
        eventually("the teams' memory is freed", || shared_bytes() < before.2 + (1 << 20));
        comm.barrier().await.unwrap();
    });
}

/// An allgather through files, which are renamed into place so that none is seen half written.
fn through_files(
    folder: &Path,
    round: usize,
    rank: usize,
    size: usize,
    bytes: &[u8],
) -> Vec<Vec<u8>> {
    let (file, draft) =
        (|rank| folder.join(format!("{round}-{rank}")), folder.join(rank.to_string()));
    std::fs::write(&draft, bytes).and_then(|()| std::fs::rename(&draft, file(rank))).unwrap();
    eventually("all ranks have written", || (0..size).all(|rank| file(rank).exists()));
    (0..size).map(|rank| std::fs::read(file(rank)).unwrap()).collect()
}

#[test]
fn ranks_connect_through_an_allgather_of_their_own() {
    jobs([1, 3]).variants(ALL_LAYOUTS).run(async |mut first| {
        let (folder, _kept) = common::shared_folder(&mut first).await;
        // In reverse, to show that the launcher has no say.
        let (rank, size, mut round) = (first.size() - 1 - first.rank(), first.size(), 0);
        let allgather = |bytes: Vec<u8>| {
            round += 1;
            std::future::ready(Ok::<_, String>(through_files(&folder, round, rank, size, &bytes)))
        };
        let connected = Comm::connect_through(Config::from_env().unwrap(), rank, size, allgather);
        let members = Vec::from_iter((0..size).rev());
        assert_members(&mut connected.await.unwrap(), &members, first.rank()).await;
    });
}

#[test]
fn a_faulty_allgather_is_named() {
    type Allgather = fn(Vec<u8>) -> Result<Vec<Vec<u8>>, &'static str>;
    let cases: [(usize, Allgather, &str); 5] = [
        (0, |_| Err("the store is down"), "the store is down"),
        (0, |_| Ok(vec![]), "should return ranks 0 to 1"),
        (0, |bytes| Ok(vec![bytes; 2]), "should return ranks 0 to 1"),
        (0, |_| Ok(vec![vec![0xff]; 2]), "changed the bytes"),
        (2, |bytes| Ok(vec![bytes]), "rank 2"),
    ];
    for (rank, allgather, words) in cases {
        let allgather = |bytes| std::future::ready(allgather(bytes));
        let connected = Comm::connect_through(Config::default(), rank, 2, allgather);
        let error = common::block_on(connected).unwrap_err();
        assert!(matches!(error, Error::System { .. } | Error::InvalidArgument { .. }), "{error}");
        assert_says(&error, &[words]);
    }
}
