//! Keyed teams among healthy ranks: results, orders, and what they refuse.

use std::time::Duration;

use common::{ALL_LAYOUTS, assert_says, jobs};
use futures::future::try_join_all;
use unisono::{Comm, Error, Keyed, Operator, Reduce};

/// A seeded order of `0..len`, which differs from seed to seed.
fn shuffled(len: u64, seed: u64) -> Vec<u64> {
    let mut order = Vec::from_iter(0..len);
    order.sort_by_key(|it| (it ^ seed << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29));
    order
}

/// Makes every kind of collective on blocks of `len` elements, and returns this rank's results.
async fn every_collective(team: &mut Comm, len: usize, salt: u64) -> Vec<Vec<u64>> {
    let (rank, size, root) = (team.rank(), team.size(), salt as usize % team.size());
    let data = |len: usize| Vec::from_iter((0..len).map(|it| (it * 31 + rank) as u64 + salt));
    let room = |len: usize| vec![0; len];
    let at_root = |values: Vec<u64>| if rank == root { values } else { Vec::new() };
    let counts = Vec::from_iter((0..size).map(|it| it * len));
    let (own, total) = (counts[rank], counts.iter().sum());
    let ordered = Operator::new("ordered", |a: u64, b| a.wrapping_mul(3).wrapping_add(b));
    team.barrier().await.unwrap();
    team.fanin(root).await.unwrap();
    team.fanout(root).await.unwrap();
    let mut borrowed = data(len);
    team.allreduce(&mut borrowed[..], Reduce::Max).await.unwrap();
    let uneven = team.alltoallv(data(total), &counts[..], room(own * size), &vec![own; size][..]);
    vec![
        borrowed,
        uneven.await.unwrap().1,
        team.allreduce(data(len), Reduce::Sum).await.unwrap(),
        team.allreduce(data(len), ordered).await.unwrap(),
        team.broadcast(data(len), root).await.unwrap(),
        at_root(team.reduce(data(len), Reduce::Sum, root).await.unwrap()),
        team.scan(data(len), Reduce::Sum).await.unwrap(),
        team.allgather(data(len), room(len * size)).await.unwrap().1,
        team.allgatherv(data(own), room(total), &counts[..]).await.unwrap().1,
        team.alltoall(data(len * size), room(len * size)).await.unwrap().1,
        team.reduce_scatter(data(len * size), room(len), Reduce::Sum).await.unwrap().1,
        at_root(team.gather(data(len), room(len * size), root).await.unwrap().1),
        team.scatter(data(len * size), room(len), root).await.unwrap().1,
        team.reduce_scatterv(data(total), &counts[..], room(own), Reduce::Sum).await.unwrap().1,
        at_root(team.gatherv(data(own), room(total), &counts[..], root).await.unwrap().1),
        team.scatterv(data(total), &counts[..], room(own), root).await.unwrap().1,
        team.alltoall_in_place(data(len * size)).await.unwrap(),
        team.broadcast_value(Some(&data(len)), root).await.unwrap(),
        team.allgather_value(&data(own)).await.unwrap().concat(),
    ]
}

#[test]
fn every_collective_gives_what_it_gives_on_the_parent() {
    jobs([1, 2, 3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (keyed, lengths) = (comm.keyed(), [0, 1, 128, 129, 20_000]);
        let handler = async |key: u64| {
            (key, every_collective(&mut keyed.team(key), lengths[key as usize], key).await)
        };
        let handlers = shuffled(5, comm.rank() as u64).into_iter().map(handler);
        let mut results = futures::future::join_all(handlers).await;
        results.sort();
        for (key, results) in results {
            assert!(results == every_collective(&mut comm, lengths[key as usize], key).await);
        }
        comm.close().await.unwrap();
    });
}

#[test]
fn thousands_of_keys_pair_in_any_order_with_their_calls_queued() {
    jobs([2, 3]).run(async |comm| {
        let (keyed, size) = (comm.keyed(), comm.size() as u64);
        let mut sums = Vec::new();
        // Each key is used twice, and its second use begins before its first has ended.
        for (round, key) in (1..3).flat_map(|round| {
            shuffled(2500, round + 7 * comm.rank() as u64).into_iter().map(move |key| (round, key))
        }) {
            let mut team = keyed.team(key);
            for call in 0..=(key + round) % 2 {
                let value = key * 100 + round * 10 + call;
                let len = if key % 100 == 0 { 3000 } else { 2 };
                sums.push((team.allreduce(vec![value; len], Reduce::Sum), vec![value * size; len]));
            }
        }
        for (sum, expected) in sums {
            assert_eq!(sum.await.unwrap(), expected);
        }
        comm.close().await.unwrap();
    });
}

#[test]
fn threads_share_a_keyed_while_the_parent_is_in_use() {
    fn shared<T: Clone + Send + Sync>(keyed: &T) -> T {
        keyed.clone()
    }
    jobs([2]).run(async |mut comm| {
        let threads = [0, 1, 2].map(|thread| {
            let keyed: Keyed = shared(&comm.keyed());
            std::thread::spawn(move || {
                for key in (0..200u64).map(|it| it % 5 * 3 + thread) {
                    let sum = keyed.team(key).allreduce(vec![key], Reduce::Sum).wait();
                    assert_eq!(sum.unwrap(), [2 * key]);
                }
            })
        });
        for step in 0..200 {
            assert_eq!(comm.allreduce(vec![step], Reduce::Sum).await.unwrap(), [2 * step]);
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        comm.close().await.unwrap();
    });
}

#[test]
fn a_key_that_is_open_cannot_be_opened_again() {
    jobs([2]).run(async |comm| {
        let (mut first, mut second) = (comm.keyed().team(9), comm.keyed().team(9));
        let error = second.barrier().await.unwrap_err();
        assert!(matches!(error, Error::InvalidArgument { .. }));
        assert_says(error, &["key 9", "already"]);
        second.abort_handle().abort("this ends nothing");
        drop(second);
        assert_eq!(first.allreduce(vec![1], Reduce::Sum).await.unwrap(), [2]);
        first.close().await.unwrap();
        comm.keyed().team(9).barrier().await.unwrap();
        comm.close().await.unwrap();
    });
}

#[test]
fn a_dropped_call_still_gives_its_part() {
    jobs([2]).run(async |mut comm| {
        for len in [1, 100_000] {
            let mut team = comm.keyed().team(4);
            if comm.rank() == 0 {
                drop(team.allreduce(&mut vec![1; len][..], Reduce::Sum));
                drop(team);
                comm.barrier().await.unwrap();
            } else {
                comm.barrier().await.unwrap();
                assert!(team.allreduce(vec![2; len], Reduce::Sum).await.unwrap() == vec![3; len]);
            }
            comm.barrier().await.unwrap();
        }
    });
}

#[test]
fn other_calls_are_refused_and_harm_neither_team() {
    jobs([2]).run(async |mut comm| {
        let mut team = comm.keyed().team(1);
        if comm.rank() == 0 {
            for error in [
                team.split(0, 0).await.unwrap_err(),
                team.duplicate().await.unwrap_err(),
                team.subteam(&[0]).await.unwrap_err(),
                team.shrink().await.unwrap_err(),
                team.grow(3, Duration::ZERO).await.unwrap_err(),
                team.window::<u8>(None, 1).await.unwrap_err(),
                team.send(vec![1], 1, 0).await.unwrap_err(),
                team.recv_bytes(1, 0).await.unwrap_err(),
            ] {
                assert!(matches!(error, Error::InvalidArgument { .. }), "{error}");
                assert_says(error, &["keyed team", "parent"]);
            }
        }
        assert!(team.broadcast(vec![1], 2).await.is_err());
        assert_eq!(team.allreduce(vec![1], Reduce::Sum).await.unwrap(), [2]);
        assert_eq!(comm.collectives(), 0);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn closing_the_parent_waits_for_no_key_and_fails_their_calls() {
    jobs([2]).run(async |mut comm| {
        let (keyed, rank) = (comm.keyed(), comm.rank() as u64);
        let (mut idle, unanswered) = (keyed.team(7), keyed.team(rank).barrier());
        comm.barrier().await.unwrap();
        comm.close().await.unwrap();
        unanswered.await.unwrap_err();
        assert_says(idle.barrier().await.unwrap_err(), &["parent"]);
        assert_says(keyed.team(8).barrier().await.unwrap_err(), &["parent"]);
    });
}

#[test]
fn thousands_of_ordinary_teams_pair_in_opposite_orders() {
    jobs([2]).run(async |mut comm| {
        let duplicate = |index: usize| (index, comm.duplicate().wait().unwrap());
        let mut teams = Vec::from_iter((0..5000).map(duplicate));
        if comm.rank() == 1 {
            teams.reverse();
        }
        let calls = teams.iter_mut().map(|(it, team)| team.allreduce(vec![*it], Reduce::Sum));
        let sums = try_join_all(calls).await.unwrap();
        assert!(teams.iter().zip(sums).all(|((index, _), sum)| sum == [2 * index]));
        // The teams take turns at the watchdog, which must still notice each one's deadline.
        if comm.rank() == 0 {
            let late = teams[7].1.barrier().deadline(Duration::from_millis(50)).await;
            assert!(matches!(late, Err(Error::Timeout { .. })));
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn many_late_teams_give_one_warning() {
    let body = common::on_tokio(async |mut comm| {
        let mut teams = try_join_all((0..100).map(|_| comm.duplicate())).await.unwrap();
        if comm.rank() == 1 {
            tokio::time::sleep(Duration::from_secs(3)).await;
        }
        try_join_all(teams.iter_mut().map(|team| team.barrier())).await.unwrap();
    });
    jobs([2]).variants(["UNISONO_TIMEOUT=2s"]).run_and_check(body, |endings| {
        endings.iter().for_each(common::Ending::assert_success);
        assert_eq!(endings[0].output.matches("has waited").count(), 1);
    });
}
