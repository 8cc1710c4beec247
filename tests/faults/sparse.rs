//! Teams in which most pairs of ranks have no control channel, as each rank is a host of its own.

use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::net::sockopt::{socket_domain, socket_peercred};
use rustix::net::{AddressFamily, getpeername};
use rustix::process::{Signal, getpid};
use unisono::{Comm, Error};

use crate::support::*;
use common::process::{descriptors, eventually};
use common::{self, Jobs, assert_says};

/// Rank `r` of nine starts out connected with `r ± 1` and `r ± 4`.
fn nine_hosts(settings: &str) -> Jobs {
    common::jobs([9]).variants([format!("UNISONO_HOST={{rank}} {settings}")])
}

/// Waits for a message that never comes, from a rank that is connected already.
async fn wait_for_a_fault(comm: &mut Comm) -> Error {
    comm.recv(vec![0u8], common::ring(comm).1, 0).await.unwrap_err()
}

/// The number of this process's Unix sockets whose other end is another process.
pub fn channels() -> usize {
    let is_channel = |descriptor: i32| {
        // SAFETY: asking for options fails harmlessly if the descriptor has been closed meanwhile.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
        socket_domain(socket) == Ok(AddressFamily::UNIX)
            && getpeername(socket).is_ok()
            && socket_peercred(socket).is_ok_and(|peer| peer.pid != getpid())
    };
    let number = |path: &Path| path.file_name().unwrap().to_str().unwrap().parse().unwrap();
    descriptors().iter().filter(|it| is_channel(number(&it.0))).count()
}

#[test]
fn a_rank_starts_with_few_channels_and_makes_the_others_as_it_needs_them() {
    common::jobs([20]).variants(["UNISONO_HOST={rank}"]).run(async |mut comm| {
        // The neighbours are at distances 1, 4 and 16, which is 4 the other way.
        eventually("only the neighbours are connected", || channels() == 4);
        publish_pid(&comm);
        (0..20).for_each(|rank| _ = pid_of(rank));
        let ranks = comm.alltoall(vec![comm.rank(); 20 << 10], vec![0; 20 << 10]).await.unwrap().1;
        assert!(ranks.chunks(1 << 10).map(|block| block[0]).eq(0..20));
        eventually("all are connected once", || channels() == 19);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn all_late_ranks_are_named_though_no_rank_is_connected_with_them_all() {
    const LATE: [usize; 3] = [7, 23, 40];
    let jobs = common::jobs([48]).variants(["UNISONO_HOST={rank} UNISONO_DEADLINE=8s"]);
    jobs.run(async |mut comm| {
        publish_pid(&comm);
        (0..48).for_each(|rank| _ = pid_of(rank));
        if LATE.contains(&comm.rank()) {
            return await_end(0);
        }
        let error = comm.barrier().await.unwrap_err();
        assert!(matches!(&error, Error::Timeout { ranks, .. } if *ranks == LATE), "{error}");
    });
}

#[test]
fn a_death_reaches_ranks_that_were_never_connected_with_the_dead() {
    nine_hosts("UNISONO_TIMEOUT=1h").run_losing(&[0], async |mut comm| {
        if comm.rank() == 0 {
            die();
        }
        assert_peer_lost(&wait_for_a_fault(&mut comm).await, 0);
        comm = comm.shrink().await.unwrap();
        assert!(old_ranks(&comm).iter().copied().eq(1..9));
        add_up(&mut comm, 1000).await.unwrap();
    });
}

#[test]
fn a_death_as_a_team_forms_reaches_all_of_it() {
    nine_hosts("UNISONO_TIMEOUT=1h").run_losing(&[0], async |mut comm| {
        // In this order no two ranks of the ring were next to each other before.
        let split = comm.split(0, (comm.rank() as u32 * 4) % 9).await;
        if comm.rank() == 0 {
            die();
        }
        match split {
            Ok(mut team) => {
                let error = wait_for_a_fault(&mut team).await;
                assert!(matches!(error, Error::PeerLost { .. }), "{error}");
            }
            Err(error) => assert_peer_lost(&error, 0),
        }
    });
}

#[test]
fn an_abort_crosses_the_gap_that_the_ranks_between_have_left() {
    nine_hosts("UNISONO_TIMEOUT=1h").run(async |mut comm| {
        publish_pid(&comm);
        let rank = comm.rank();
        if ![0, 2, 3].contains(&rank) {
            return;
        }
        [1, 4, 5, 6, 7, 8].into_iter().for_each(await_end);
        if rank == 0 {
            comm.abort_handle().abort("on purpose");
            return [2, 3].into_iter().for_each(await_end);
        }
        let error = comm.recv(vec![0u8], 5 - rank, 0).await.unwrap_err();
        assert!(matches!(error, Error::Aborted { rank: 0, .. }), "{error}");
    });
}

#[test]
fn a_rank_that_has_left_unconnected_fails_only_the_calls_that_need_it() {
    nine_hosts("").run(async |mut comm| {
        publish_pid(&comm);
        if comm.rank() == 0 {
            return;
        }
        await_end(0);
        let (next, previous) = (comm.rank() % 8 + 1, (comm.rank() + 6) % 8 + 1);
        for _lap in 0..8 {
            let passed = comm.sendrecv(vec![comm.rank()], next, vec![0], previous, 0).await;
            assert_eq!(passed.unwrap().1, [previous]);
        }
        if comm.rank() == 2 {
            [1, 3, 4, 5, 6, 7, 8].into_iter().for_each(await_end);
            assert_peer_lost(&comm.recv(vec![0u8], 0, 0).await.unwrap_err(), 0);
        }
    });
}

#[test]
fn a_rank_that_left_a_team_before_it_was_connected_says_so_when_it_is() {
    nine_hosts("UNISONO_ALGORITHMS=allgather=ring").run(async |mut comm| {
        let mut twin = comm.duplicate().await.unwrap();
        if comm.rank() == 2 {
            pid_of(0);
            let error = twin.recv(vec![0u8], 0, 0).await.unwrap_err();
            assert_peer_lost(&error, 0);
            assert_says(&error, &["it left the team without its half"]);
        }
        drop(twin);
        publish_pid(&comm);
        pid_of(2);
        comm.close().await.unwrap();
    });
}

/// Four ranks go on without three that are frozen. If the dead counted, four would be no majority.
#[test]
fn the_dead_do_not_count_against_a_majority_that_was_never_connected_with_them() {
    nine_hosts(SILENCE).run_losing(&[2, 3, 4, 5, 6], async |mut comm| {
        publish_pid(&comm);
        (0..9).for_each(|rank| _ = pid_of(rank));
        match comm.rank() {
            2 | 3 => {
                (4..7).for_each(|rank| eventually("it is frozen", || is_frozen(pid_of(rank))));
                die()
            }
            4..7 => freeze(),
            _ => [2, 3].into_iter().for_each(await_end),
        }
        comm = comm.shrink().await.unwrap();
        assert_eq!(old_ranks(&comm), [0, 1, 7, 8]);
        add_up(&mut comm, 1000).await.unwrap();
        if comm.rank() == 0 {
            (4..7).for_each(|rank| signal_when_frozen(pid_of(rank), Signal::KILL));
        }
    });
}

#[test]
fn a_rank_that_dials_after_it_was_expelled_is_told_so() {
    nine_hosts(SILENCE).run_losing(&[1, 4, 5, 8], async |mut comm| {
        publish_pid(&comm);
        (0..9).for_each(|rank| _ = pid_of(rank));
        match comm.rank() {
            0 => {
                freeze();
                return assert!(matches!(comm.shrink().await, Err(Error::Expelled { .. })));
            }
            // These are all the ranks that it was connected with.
            1 | 4 | 5 | 8 => {
                eventually("rank 0 is frozen", || is_frozen(pid_of(0)));
                die()
            }
            _ => [1, 4, 5, 8].into_iter().for_each(await_end),
        }
        comm = comm.shrink().deadline(AMPLE).await.unwrap();
        assert_eq!(old_ranks(&comm), [2, 3, 6, 7]);
        comm.barrier().await.unwrap();
        if comm.rank() == 0 {
            signal_when_frozen(pid_of(0), Signal::CONT);
        }
        await_end(0);
        comm.barrier().deadline(AMPLE).await.unwrap();
    });
}
