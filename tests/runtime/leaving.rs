//! Ranks that leave in good order, however abruptly.

use common::random::length;
use common::{ALL_LAYOUTS, BOTH_TRANSPORTS, assert_says, jobs, ring};
use unisono::{Comm, Error, Reduce};

/// Each of these lets some rank finish while others still need what it sent.
async fn last_words(comm: &mut Comm, turn: usize) {
    let (rank, size, (next, previous)) = (comm.rank(), comm.size(), ring(comm));
    let len =
        if turn.is_multiple_of(2) { length(turn, 1, 2000) } else { length(turn, 20_000, 200_000) };
    let mut mine = comm.alloc(len).unwrap();
    mine.fill(rank);
    let (found, expected) = match turn / 2 % 5 {
        0 => (comm.broadcast(mine, 1).await, 1),
        1 => (comm.allreduce(mine, Reduce::Max).await, size - 1),
        2 => (comm.reduce(mine, Reduce::Max, 0).await, if rank == 0 { size - 1 } else { rank }),
        3 => (comm.scan(mine, Reduce::Min).await, 0),
        _ => {
            let exchange = comm.sendrecv(vec![rank; len], next, mine, previous, 0);
            (exchange.await.map(|(_, received)| received), previous)
        }
    };
    assert!(*found.unwrap() == vec![expected; len]);
}

#[test]
fn a_process_that_ends_right_after_its_last_operation_fails_nobody() {
    let tcp = "UNISONO_TRANSPORT=ucx UCX_TLS=tcp,self";
    let layouts = ALL_LAYOUTS.into_iter().chain([tcp]);
    let variants = layouts.flat_map(|it| (0..20).map(move |turn| format!("{it} TURN={turn}")));
    jobs([3]).variants(variants).run(async |mut comm| {
        let turn = std::env::var("TURN").unwrap().parse().unwrap();
        last_words(&mut comm, turn).await;
        if turn >= 10 {
            comm.close().await.unwrap();
        }
    });
}

#[test]
fn in_shared_memory_a_process_may_even_exit_after_a_collective_without_leaving() {
    let variants = (0..8).map(|turn| format!("{} TURN={turn}", BOTH_TRANSPORTS[0]));
    jobs([3]).variants(variants).run(async |mut comm| {
        last_words(&mut comm, std::env::var("TURN").unwrap().parse().unwrap()).await;
        std::process::exit(0);
    });
}

#[test]
fn a_rank_that_leaves_a_team_right_after_its_last_operation_fails_nobody() {
    jobs([4]).variants(ALL_LAYOUTS).run(async |mut comm| {
        for turn in 0..100 {
            let mut team = comm.duplicate().await.unwrap();
            last_words(&mut team, turn).await;
            if (turn + comm.rank()) % 3 == 0 {
                team.close().await.unwrap();
            }
        }
    });
}

#[test]
fn closing_finishes_operations_that_were_dropped() {
    jobs([2]).run(async |mut comm| {
        if comm.rank() == 0 {
            drop((comm.allreduce(vec![1; 99_000], Reduce::Sum), comm.send(vec![3; 99_000], 1, 0)));
            // Nobody will send this, and nobody waits for it.
            drop(comm.recv(vec![0], 1, 0));
        } else {
            std::thread::sleep(std::time::Duration::from_millis(200));
            assert!(comm.allreduce(vec![1; 99_000], Reduce::Sum).await.unwrap() == [2; 99_000]);
            assert!(comm.recv(vec![0; 99_000], 0, 0).await.unwrap() == [3; 99_000]);
        }
        comm.close().await.unwrap();
    });
}

const HUGE: usize = 64 << 20;

#[test]
fn a_huge_send_fails_when_its_receiver_leaves() {
    jobs([2]).run(async |mut comm| {
        let sent = (comm.rank() == 0).then(|| comm.send(vec![1_u8; HUGE], 1, 0));
        comm.barrier().await.unwrap();
        if let Some(sent) = sent {
            let error = sent.await.map(drop).unwrap_err();
            assert!(matches!(error, Error::PeerLost { rank: 1, .. }), "{error}");
            assert_says(&error, &["send(67108864 × u8"]);
        }
    });
}

/// Each rank's send holds up its leaving, which alone would tell its neighbour to stop waiting.
#[test]
fn ranks_shut_down_though_each_has_a_huge_send_that_nobody_receives() {
    let endings = BOTH_TRANSPORTS.map(|it| [it.into(), format!("{it} CLOSES=1")]);
    jobs([2, 3]).variants(endings.concat()).run(async |mut comm| {
        let (next, _) = ring(&comm);
        drop(comm.send(vec![1_u8; HUGE], next, 0));
        // A rank that is through may exit while another is still in the barrier.
        let mut ended = comm.barrier().await;
        if std::env::var_os("CLOSES").is_some() {
            ended = ended.and(comm.close().await);
        }
        assert!(matches!(ended, Ok(()) | Err(Error::PeerLost { .. })), "{ended:?}");
    });
}

#[test]
fn operations_outlive_their_comm() {
    jobs([3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (mut borrowed, (next, previous)) = (vec![1; 99_000], ring(&comm));
        let sum = comm.allreduce(&mut borrowed, Reduce::Sum);
        let passed = comm.sendrecv(vec![next; 99_000], next, vec![9; 99_000], previous, 0);
        let (rank, team) = (comm.rank(), comm.duplicate());
        drop(comm);
        assert!(*sum.await.unwrap() == [3; 99_000]);
        assert!(passed.await.unwrap().1 == [rank; 99_000]);
        let mut team = team.await.unwrap();
        team.barrier().await.unwrap();
        team.close().await.unwrap();
    });
}

#[test]
fn a_rank_that_drops_a_split_leaves_only_the_new_team() {
    jobs([2]).run(async |mut comm| {
        for _ in 0..5 {
            let team = comm.split(0, 0);
            if comm.rank() == 0 {
                let error = team.await.unwrap().barrier().await.unwrap_err();
                assert!(matches!(error, Error::PeerLost { rank: 1, .. }), "{error}");
            } else {
                drop(team);
            }
            comm.barrier().await.unwrap();
        }
    });
}

#[test]
fn closing_fails_the_receives_that_no_rank_can_send_to() {
    jobs([1, 2, 3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (rank, (next, previous)) = (comm.rank(), ring(&comm));
        let held = [comm.recv(vec![0_u8], previous, 0), comm.recv(vec![0], rank, 0)];
        let (value, half) =
            (comm.recv_value::<u8>(previous, 1), comm.recv(vec![0_u8], previous, 2));
        let exchange = comm.sendrecv(vec![7_u8], next, vec![0], previous, 2);
        std::mem::forget(comm.recv(vec![0_u8; 99_000], next, 3));
        comm.barrier().await.unwrap();
        std::thread::sleep(std::time::Duration::from_millis(150) * rank as u32);
        comm.close().await.unwrap();
        assert_eq!(half.await.unwrap(), [7]);
        let [first, second] = held.map(|it| it.wait().map(drop));
        for failed in [first, second, value.await.map(drop), exchange.await.map(drop)] {
            assert_says(failed.unwrap_err(), &["recv", "without sending this message"]);
        }
    });
}

#[test]
fn closing_waits_for_a_receive_whose_sender_is_only_late() {
    jobs([2]).run(async |mut comm| {
        let pending = (comm.rank() == 0).then(|| comm.recv(vec![0_u8], 1, 0));
        if comm.rank() == 1 {
            std::thread::sleep(std::time::Duration::from_millis(300));
            comm.send(vec![4_u8], 0, 0).await.unwrap();
        }
        comm.close().await.unwrap();
        assert!(pending.is_none_or(|it| it.wait().unwrap() == [4]));
    });
}

#[test]
fn a_close_that_waits_for_a_receive_blames_that_and_no_finished_collective() {
    jobs([2]).run(async |mut comm| {
        let mut gate = comm.duplicate().await.unwrap();
        comm.barrier().await.unwrap();
        if comm.rank() == 0 {
            let _held = comm.recv(vec![0_u8], 1, 0);
            let closing = comm.close().deadline(std::time::Duration::from_millis(300));
            assert_says(closing.await.unwrap_err(), &["close", "recv(1 × u8", "for ranks [1]"]);
        }
        gate.barrier().await.unwrap();
    });
}

#[test]
fn a_receive_from_a_rank_that_is_closing_fails() {
    jobs([2]).run(async |mut comm| {
        let pending = comm.recv(vec![0_u8], 1 - comm.rank(), 0);
        let ended = if comm.rank() == 0 { comm.close().await } else { pending.await.map(drop) };
        assert!(matches!(ended, Err(Error::PeerLost { rank: 0, .. })), "{ended:?}");
    });
}
