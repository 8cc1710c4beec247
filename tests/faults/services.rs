//! Channels, remote calls and membership while ranks die, freeze and are replaced.

use std::time::Duration;

use bytes::Bytes;
use common::assert_says;
use common::random::number;
use futures::future::pending;
use futures::{FutureExt, StreamExt};
use rustix::process::Signal;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use unisono::service::MembershipChange::{Joined, Left, Lost};

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(15);

#[test]
fn a_death_fails_only_what_involves_that_rank() {
    job(3).run_losing(&[2], async |mut comm| {
        let job = comm.job();
        let (notes, wait) = (job.channel::<Bytes>("notes"), job.rpc::<bool, ()>("wait"));
        let victim = pids(&mut comm).await[2];
        let (mut changes, (started, mut handlers)) = (job.membership(), mpsc::unbounded_channel());
        tokio::spawn(wait.serve(move |from, for_ever| {
            let (alive, is_alive) = mpsc::unbounded_channel::<()>();
            started.send((from, is_alive)).unwrap();
            async move {
                if for_ever {
                    let _alive = alive;
                    pending().await
                }
            }
        }));
        if job.rank() == 2 {
            let _calls = [0, 1].map(|to| wait.call(to, &true));
            // The receivers match these, whose data can never come.
            let _sends =
                [0, 1].map(|to| job.channel("long").send(to, &Bytes::from(vec![0; 3 << 20])));
            comm.barrier().await.unwrap();
            freeze();
        }
        let (unanswered, (_, mut handler)) = (wait.call(2, &true), handlers.recv().await.unwrap());
        let stuck = notes.send(2, &vec![0; 3 << 20].into());
        comm.barrier().await.unwrap();
        let (long, other) = (job.channel::<Bytes>("long"), 1 - job.rank());
        signal_when_frozen(victim, Signal::STOP);
        let receiving = tokio::spawn(long.recv());
        notes.send(other, &"receiving".into()).await.unwrap();
        notes.recv().await.unwrap();
        if job.rank() == 0 {
            signal_when_frozen(victim, Signal::KILL);
        }

        assert_peer_lost(&unanswered.await.unwrap_err(), 2);
        assert_peer_lost(&stuck.await.unwrap_err(), 2);
        assert!(matches!(changes.next().await, Some(Lost { rank: 2, .. })));
        assert_eq!(handler.recv().await, None, "the dead caller's handler is dropped");
        assert_eq!(job.present_ranks(), [0, 1]);
        assert!(comm.barrier().await.is_err());

        let mut results =
            wait.call_all(&false).map(|it| (it.0, it.1.is_ok())).collect::<Vec<_>>().await;
        results.sort();
        assert_eq!(results, [(0, true), (1, true), (2, false)]);
        long.send(other, &"still here".into()).await.unwrap();
        assert_eq!(receiving.await.unwrap().unwrap(), (other, "still here".into()));
    });
}

#[test]
fn a_frozen_rank_is_lost_to_its_callers_and_to_those_who_watch() {
    job_with(3, SILENCE).run_losing(&[2], async |mut comm| {
        let (job, pids) = (comm.job(), pids(&mut comm).await);
        let done = job.channel::<()>("done");
        match job.rank() {
            0 => {
                let error = job.rpc::<(), ()>("any").call(2, &()).await.unwrap_err();
                assert_peer_lost(&error, 2);
                assert_says(error, &["silent"]);
                done.recv().await.unwrap();
                signal_when_frozen(pids[2], Signal::KILL);
            }
            1 => {
                let Some(Lost { rank: 2, reason, .. }) = job.membership().next().await else {
                    panic!("rank 2 was not lost");
                };
                assert_says(reason, &["silent"]);
                done.send(0, &()).await.unwrap();
            }
            _ => freeze(),
        }
    });
}

#[test]
fn a_joiner_takes_over_a_vacant_rank_and_its_channels() {
    job(3).run_losing(&[1], async |mut comm| {
        let job = comm.job();
        let (notes, mut changes) = (job.channel::<usize>("notes"), job.membership());
        let mut joiner = None;
        if is_joiner() {
            // It was started with the variables of rank 2, which is alive.
            assert_eq!((job.rank(), job.present_ranks()), (1, vec![0, 1, 2]));
            let (_, number) = notes.recv().await.unwrap();
            notes.send(0, &(number + 1)).await.unwrap();
            return comm.close().await.unwrap();
        }
        // Credit that the first holder has not returned must not be missing later.
        for number in 0..8000 * usize::from(job.rank() == 0) {
            notes.send(1, &number).await.unwrap();
        }
        let pending = (job.rank() == 0).then(|| notes.recv());
        pids(&mut comm).await;
        match job.rank() {
            1 => die(),
            2 => joiner = Some(start_joiner(&[])),
            _ => {}
        }
        assert!(matches!(changes.next().await, Some(Lost { rank: 1, .. })));
        comm = comm.shrink().await.unwrap();
        comm = comm.grow(3, Duration::from_secs(60)).await.unwrap().unwrap();
        assert!(matches!(changes.next().await, Some(Joined { rank: 1, .. })));
        if let Some(pending) = pending {
            notes.send(1, &41).await.unwrap();
            assert_eq!(pending.await.unwrap(), (1, 42));
        }
        let mut of_the_joiner = changes.filter(|it| std::future::ready(it.rank() == 1));
        assert!(matches!(of_the_joiner.next().await, Some(Left { .. })));
        assert!(joiner.is_none_or(|mut joiner| joiner.wait().unwrap().success()));
        drop(comm);
    });
}

#[test]
fn what_a_rank_sent_before_it_died_is_kept_for_a_later_first_receive() {
    // Over UCX, a send may end while its message is still in the sender's process.
    common::jobs([2]).variants([LAYOUTS[0]]).run_losing(&[1], async |mut comm| {
        let (job, mut changes) = (comm.job(), comm.job().membership());
        let notes = job.channel::<String>("notes");
        pids(&mut comm).await;
        if job.rank() == 1 {
            notes.send(0, &"last words".into()).await.unwrap();
            die();
        }
        assert!(matches!(changes.next().await, Some(Lost { rank: 1, .. })));
        let note = timeout(PATIENCE, notes.recv()).await.expect("the message is lost");
        assert_eq!(note.unwrap(), (1, "last words".into()));
    });
}

#[test]
fn close_ends_although_a_rank_dies_with_messages_under_way() {
    job(3).run_losing(&[2], async |mut comm| {
        let (job, pids) = (comm.job(), pids(&mut comm).await);
        let (long, ready) = (job.channel::<Bytes>("long"), job.channel::<()>("ready"));
        match job.rank() {
            0 => {
                ready.recv().await.unwrap();
                ready.send(2, &()).await.unwrap();
                signal_when_frozen(pids[2], Signal::STOP);
                let (receiving, _sending) = (long.recv(), long.send(2, &vec![0; 2 << 20].into()));
                ready.send(1, &()).await.unwrap();
                timeout(PATIENCE, comm.close()).await.expect("close hangs").ok();
                assert!(receiving.await.is_err());
            }
            1 => {
                ready.recv().await.unwrap();
                tokio::time::sleep(Duration::from_millis(300)).await;
                signal_when_frozen(pids[2], Signal::KILL);
                let mut changes = job.membership();
                while changes.next().await.unwrap().rank() != 0 {}
            }
            _ => {
                let _send = long.send(0, &vec![0; 3 << 20].into());
                ready.send(0, &()).await.unwrap();
                ready.recv().await.unwrap();
                freeze();
            }
        }
    });
}

#[test]
fn a_request_whose_caller_has_died_starts_no_handler() {
    job(2).run_losing(&[1], async |mut comm| {
        let (job, mut changes) = (comm.job(), comm.job().membership());
        let (wait, sent) = (job.rpc::<(), usize>("wait"), job.channel::<()>("sent"));
        pids(&mut comm).await;
        if job.rank() == 1 {
            let _call = wait.call(0, &());
            sent.send(0, &()).await.unwrap();
            sent.recv().await.unwrap();
            die();
        }
        sent.recv().await.unwrap();
        sent.send(1, &()).await.unwrap();
        assert!(matches!(changes.next().await, Some(Lost { rank: 1, .. })));
        let (started, mut callers) = mpsc::unbounded_channel();
        tokio::spawn(wait.serve(move |from, ()| {
            started.send(from).unwrap();
            std::future::ready(from)
        }));
        for _ in 0..2 {
            assert_eq!(wait.call(0, &()).await, Ok(0));
            assert_eq!(callers.recv().await, Some(0));
        }
    });
}

#[test]
fn the_messages_of_a_dead_rank_have_no_gap() {
    job(2).run_losing(&[1], async |mut comm| {
        let job = comm.job();
        let (notes, sent) = (job.channel::<Bytes>("notes"), job.channel::<()>("sent"));
        pids(&mut comm).await;
        if job.rank() == 1 {
            let _sends = [1, 3 << 20, 2].map(|len| notes.send(0, &vec![0; len].into()));
            sent.send(0, &()).await.unwrap();
            sent.recv().await.unwrap();
            die();
        }
        let unanswered = job.rpc::<(), ()>("nobody").call(1, &());
        sent.recv().await.unwrap();
        sent.send(1, &()).await.unwrap();
        assert_peer_lost(&unanswered.await.unwrap_err(), 1);
        assert_eq!(notes.recv().await.unwrap().1.len(), 1);
        assert!(notes.recv().now_or_never().is_none());
    });
}

#[test]
fn ranks_that_die_and_close_at_random_under_load_hang_nobody_and_keep_the_order() {
    let seeds = (0..4).flat_map(|seed| LAYOUTS.map(|it| format!("{it} TEST_SEED={seed}")));
    common::jobs([4]).variants(seeds).run_losing(&[3], async |mut comm| {
        let (job, seed) = (comm.job(), std::env::var("TEST_SEED").unwrap());
        let end = Duration::from_millis(number((&seed, job.rank())) as u64 % 400);
        let message =
            |index: usize| Bytes::from(vec![index as u8; [8, 5000, 100_000, 3 << 20][index % 4]]);
        let (notes, echo) = (job.channel::<Bytes>("notes"), job.rpc::<usize, Bytes>("echo"));
        let mut tasks = JoinSet::new();
        tasks.spawn(echo.serve(move |_, index| std::future::ready(message(index % 3))));
        for to in 0..4 {
            let (notes, echo) = (notes.clone(), echo.clone());
            tasks.spawn(async move {
                for index in 0.. {
                    drop(echo.call(to, &index));
                    let Ok(reply) = echo.call(to, &index).await else { break };
                    assert!(reply == message(index % 3));
                    let Ok(()) = notes.send(to, &message(index)).await else { break };
                }
            });
        }
        tasks.spawn(async move {
            let mut counts = [0; 4];
            loop {
                match timeout(Duration::from_millis(1), notes.recv()).await {
                    Ok(Ok((from, note))) => {
                        assert!(note == message(counts[from]), "{} from {from}", counts[from]);
                        counts[from] += 1;
                    }
                    Ok(Err(_)) => break,
                    Err(_) => {}
                }
            }
        });
        pids(&mut comm).await;
        tokio::time::sleep(end).await;
        if job.rank() == 3 {
            die();
        }
        timeout(AMPLE, comm.close()).await.expect("close hangs").ok();
        timeout(AMPLE, tasks.join_all()).await.expect("a task hangs");
    });
}

#[test]
fn a_replacement_counts_the_higher_ranks_that_are_still_absent() {
    job(3).run_losing(&[1, 2], async |mut comm| {
        let mut joiner = None;
        if !is_joiner() {
            pids(&mut comm).await;
            if comm.rank() > 0 {
                die();
            }
            work_until_failure(&mut comm).await;
            comm = comm.shrink().await.unwrap();
            joiner = Some(start_joiner(&[]));
            comm = comm.grow(2, AMPLE).await.unwrap().unwrap();
        }
        assert_eq!((comm.job().size(), comm.job().present_ranks()), (3, vec![0, 1]));
        comm.barrier().await.unwrap();
        comm.close().await.unwrap();
        assert!(joiner.is_none_or(|mut joiner| joiner.wait().unwrap().success()));
    });
}

/// The server reads one request before its caller is replaced and one after, and hears of the loss only
/// when the rank is present again.
#[test]
fn the_calls_of_a_rank_that_has_been_replaced_keep_no_handler() {
    job(2).run_losing(&[1], async |mut comm| {
        let job = comm.job();
        let (wait, sent) = (job.rpc::<u8, ()>("wait"), job.channel::<()>("sent"));
        if is_joiner() {
            return wait.call(0, &3).await.unwrap();
        }
        if job.rank() == 1 {
            let _first = wait.call(0, &1);
            sent.recv().await.unwrap();
            let _second = wait.call(0, &2);
            sent.send(0, &()).await.unwrap();
            sent.recv().await.unwrap();
            die();
        }
        let (started, mut handlers) = mpsc::unbounded_channel();
        let mut serving = Box::pin(wait.serve(move |_, number| {
            let (alive, is_alive) = mpsc::unbounded_channel::<()>();
            started.send((number, is_alive)).unwrap();
            async move {
                let _alive = alive;
                if number < 3 {
                    pending().await
                }
            }
        }));
        let (_, mut first) = tokio::select! {
            () = &mut serving => unreachable!("the job goes on"),
            handler = handlers.recv() => handler.unwrap(),
        };
        sent.send(1, &()).await.unwrap();
        sent.recv().await.unwrap();
        sent.send(1, &()).await.unwrap();
        let mut joiner = start_joiner(&[("RANK", "1")]);
        comm = comm.recover(AMPLE).await.unwrap();
        tokio::spawn(serving);
        assert_eq!(handlers.recv().await.unwrap().0, 3);
        timeout(PATIENCE, first.recv()).await.expect("the first handler runs on");
        while job.present_ranks() != [0] {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert!(joiner.wait().unwrap().success() && comm.size() == 2);
    });
}

/// Only the caller has given the frozen rank up, and the leader of the agreement hears from both.
#[test]
fn a_rank_that_one_caller_has_given_up_is_not_in_the_next_team_with_it() {
    job_with(3, SILENCE).run(async |mut comm| {
        let (job, pids) = (comm.job(), pids(&mut comm).await);
        let woken = job.channel::<()>("woken");
        match job.rank() {
            0 => _ = woken.recv().await.unwrap(),
            1 => {
                common::process::eventually("rank 2 is frozen", || is_frozen(pids[2]));
                assert_peer_lost(&job.rpc::<(), ()>("any").call(2, &()).await.unwrap_err(), 2);
                signal_when_frozen(pids[2], Signal::CONT);
                woken.send(0, &()).await.unwrap();
            }
            _ => {
                freeze();
                return assert!(matches!(
                    comm.shrink().await,
                    Err(unisono::Error::Expelled { .. })
                ));
            }
        }
        comm = comm.shrink().await.unwrap();
        assert_eq!(old_ranks(&comm), [0, 1]);
        add_up(&mut comm, 1000).await.unwrap();
    });
}
