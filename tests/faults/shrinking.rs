//! Going on with fewer ranks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustix::process::Signal;
use unisono::{Comm, Error, Reduce};

use crate::support::*;
use common::assert_says;
use common::process::{descriptors, eventually, shared_mappings};

/// Shrinks, and checks that the survivors have been told the same.
async fn shrink_alike(comm: &mut Comm) -> unisono::Result<()> {
    let old = std::mem::replace(comm, Comm::local(1)?.remove(0));
    let (rank, mut old) = (old.rank(), old);
    *comm = old.shrink().await.unwrap();
    let succession = comm.succession().unwrap().clone();
    assert_eq!(succession.old_ranks[comm.rank()], rank);
    let own = (succession.old_ranks, succession.completed);
    let (told, finished): (Vec<_>, Vec<_>) =
        comm.allgather_value(&(own.clone(), old.collectives())).await?.into_iter().unzip();
    assert_eq!(told, vec![own.clone(); comm.size()]);
    assert_eq!(finished.into_iter().min(), Some(own.1));
    Ok(())
}

#[test]
fn the_survivors_of_rank_0_go_on_in_order_with_their_buffers() {
    job(5).run_losing(&[0], async |mut comm| {
        let mut buffer = comm.alloc::<u32>(100_000).unwrap();
        buffer.fill(3);
        pids(&mut comm).await;
        if comm.rank() == 0 {
            die_after(Duration::from_millis(20));
        }
        work_until_failure(&mut comm).await;
        shrink_alike(&mut comm).await.unwrap();
        assert_eq!(old_ranks(&comm), [1, 2, 3, 4]);
        assert_eq!(*comm.allreduce(buffer, Reduce::Sum).await.unwrap(), [12; 100_000]);
        comm.close().await.unwrap();
    });
}

#[test]
fn leaders_die_one_after_another_while_the_rest_shrink() {
    job(6).run_losing(&[0, 1, 2, 3], async |mut comm| {
        pids(&mut comm).await;
        match launch_rank() {
            0 => die(),
            1..=3 => {
                work_until_failure(&mut comm).await;
                die_after(Duration::from_micros(fastrand::u64(..3000)));
            }
            _ => {}
        }
        let mut is_whole = false;
        while comm.size() > 2 || !is_whole {
            work_until_failure(&mut comm).await;
            is_whole = shrink_alike(&mut comm).await.is_ok();
        }
        assert_eq!(comm.allgather_value(&launch_rank()).await.unwrap(), [4, 5]);
    });
}

#[test]
fn the_last_rank_goes_on_alone_and_keeps_nothing_of_the_dead() {
    job(4).run_losing(&[0, 1, 3], async |mut comm| {
        let mut held = Vec::new();
        for victim in [3, 0, 1] {
            pids(&mut comm).await;
            if launch_rank() == victim {
                die();
            }
            work_until_failure(&mut comm).await;
            comm = comm.shrink().await.unwrap();
            held.push(descriptors().len());
        }
        add_up(&mut comm, 10).await.unwrap();
        assert!(held[2] < held[0], "{held:?}");
        assert_eq!(shared_mappings(), 1, "only its own segment");
    });
}

#[test]
fn nobody_is_lost_after_a_mismatch_an_abort_or_nothing_at_all() {
    job(4).run(async |mut comm| {
        let len = 1 + comm.rank() % 2 * 200_000;
        assert!(matches!(add_up(&mut comm, len).await, Err(Error::Mismatch { .. })));
        comm = comm.shrink().await.unwrap();
        assert_eq!((comm.size(), comm.succession().unwrap().completed), (4, 0));

        if comm.rank() == 3 {
            comm.abort_handle().abort("on purpose");
        }
        assert!(matches!(work_until_failure(&mut comm).await, Error::Aborted { rank: 3, .. }));
        comm = comm.shrink().await.unwrap();

        let (earlier, next) = (comm.allreduce(vec![1; 200_000], Reduce::Sum), comm.shrink());
        assert_eq!(earlier.await.unwrap(), [4; 200_000]);
        let mut next = next.await.unwrap();
        assert_eq!(
            (old_ranks(&next), next.succession().unwrap().completed),
            (&[0, 1, 2, 3][..], 1)
        );
        assert_says(comm.barrier().await.unwrap_err(), &["replaced this Comm"]);
        assert_says(comm.shrink().await.unwrap_err(), &["replaced already"]);
        add_up(&mut next, 10).await.unwrap();
    });
}

#[test]
fn a_buffer_that_was_being_sent_is_freed_once_the_failed_team_has_gone() {
    job(2).run(async |mut comm| {
        add_up(&mut comm, 1).await.unwrap();
        let data = Arc::<[u8]>::from(vec![1; (4 << 20) + comm.rank()]);
        let gathered = comm.allgather(Bytes::from_owner(data.clone()), vec![0; 2 * data.len()]);
        assert!(matches!(gathered.await, Err(Error::Mismatch { .. })));
        comm = comm.shrink().await.unwrap();
        eventually("the buffer is free", || Arc::strong_count(&data) == 1);
        comm.barrier().await.unwrap();
    });
}

/// The envelope of the first message has been read, and that of the last has not.
#[test]
fn messages_that_were_never_received_are_freed_once_the_failed_team_has_gone() {
    job(2).run(async |mut comm| {
        let (data, other) = (Arc::<[u8]>::from(vec![1; 4 << 20]), 1 - comm.rank());
        drop(comm.send(data.clone(), other, 0));
        comm.sendrecv(vec![0u8], other, vec![0u8], other, 1).await.unwrap();
        drop(comm.send(data.clone(), other, 2));
        pids(&mut comm).await;
        comm = comm.shrink().await.unwrap();
        eventually("the buffer is free", || Arc::strong_count(&data) == 1);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_majority_expels_a_frozen_rank_which_gets_errors_in_all_its_teams() {
    job_with(5, SILENCE).run_losing(&[4], async |mut comm| {
        let mut twin = comm.duplicate().await.unwrap();
        let pids = pids(&mut comm).await;
        match comm.rank() {
            0 => freeze(),
            4 => die(),
            _ => {}
        }
        work_until_failure(&mut comm).await;
        if comm.rank() == 0 {
            for mut team in [comm, twin] {
                assert!(matches!(team.shrink().await, Err(Error::Expelled { rank: 0, .. })));
            }
            return;
        }
        comm = comm.shrink().await.unwrap();
        assert_eq!(old_ranks(&comm), [1, 2, 3]);
        assert!(twin.barrier().await.is_err());
        if comm.rank() == 0 {
            signal_when_frozen(pids[0], Signal::CONT);
        }
        add_up(&mut comm, 100_000).await.unwrap();
    });
}

#[test]
fn half_of_a_team_does_not_go_on_without_the_other() {
    job_with(4, SILENCE).run_losing(&[2, 3], async |mut comm| {
        let mut half = comm.split(comm.rank() as u32 / 2, 0).await.unwrap();
        let pids = pids(&mut comm).await;
        if comm.rank() >= 2 {
            freeze();
        }
        work_until_failure(&mut comm).await;
        assert_says(comm.shrink().await.unwrap_err(), &["ranks [2, 3]", "no majority"]);
        // The parent's `shrink` has failed the derived team, which has all of its own ranks.
        half = half.shrink().await.unwrap();
        assert_eq!(old_ranks(&half), [0, 1]);
        half.barrier().await.unwrap();
        signal_when_frozen(pids[comm.rank() + 2], Signal::KILL);
    });
}

#[test]
fn a_rank_that_is_late_for_shrink_is_expelled_after_the_deadline() {
    job(3).run(async |mut comm| {
        let pids = pids(&mut comm).await;
        if comm.rank() == 1 {
            let output = format!("/proc/{}/fd/1", pids[0].as_raw_pid());
            eventually("rank 0 has ended", || !std::fs::exists(&output).unwrap_or(false));
            assert_says(comm.shrink().await.unwrap_err(), &["ranks [0, 2] went on"]);
            return;
        }
        comm = comm.shrink().deadline(Duration::from_secs(3)).await.unwrap();
        assert_eq!(old_ranks(&comm), [0, 2]);
        add_up(&mut comm, 10).await.unwrap();
    });
}

#[test]
fn the_memory_that_an_expelled_rank_may_read_is_freed_when_it_has_ended() {
    common::jobs([3]).variants([SILENCE]).run_losing(&[2], async |mut comm| {
        let before = common::process::shared_bytes();
        add_up(&mut comm, 1 << 20).await.unwrap();
        let partner = if comm.rank() == 2 { 0 } else { 2 - comm.rank() };
        comm.sendrecv(vec![0u8; 1 << 20], partner, vec![0u8; 1 << 20], partner, 0).await.unwrap();
        let pids = pids(&mut comm).await;
        if comm.rank() == 2 {
            freeze();
        }
        comm = comm.shrink().await.unwrap();
        comm.barrier().await.unwrap();
        assert!(common::process::shared_bytes() > before + (1 << 20));
        comm.barrier().await.unwrap();
        if comm.rank() == 0 {
            signal_when_frozen(pids[2], Signal::KILL);
        }
        let is_freed = || common::process::shared_bytes() < before + (256 << 10);
        common::process::eventually("the memory is freed", is_freed);
        comm.barrier().await.unwrap();
    });
}
