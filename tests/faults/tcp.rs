//! What is particular to the TCP transport: its streams, its window, and its closing.

use std::net::Shutdown;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::net::sockopt;
use rustix::process::Resource;
use unisono::{Comm, Config, Error, Reduce, TransportChoice};

use crate::namespaces::{as_hosts, variable};
use crate::shortages::limit;
use crate::support::*;
use common::case::{Case, Form, Values, assert_same};
use common::random::length;
use common::{Ending, TCP, assert_says, block_on};

const PLAIN: &str = "UNISONO_TRANSPORT=tcp";

#[test]
fn a_stream_is_made_at_the_first_transfer_and_only_once_if_both_ranks_start_together() {
    common::jobs([4]).variants([PLAIN]).run(async |mut comm| {
        let (rank, partner) = (comm.rank(), comm.rank() ^ 1);
        let exchange = comm.sendrecv(vec![rank], partner, vec![0], partner, 0);
        assert_eq!(exchange.await.unwrap().1, [partner]);
        assert_eq!(streams().len(), 1);
        publish_pid(&comm);
        (0..4).for_each(|rank| _ = pid_of(rank));
    });
}

/// The sockets hold less than the root sends, and the other rank makes its calls when the root has gone.
#[test]
fn a_rank_that_closes_hands_over_its_data_although_the_peer_is_in_no_call() {
    common::jobs([2]).variants([PLAIN, TCP]).run(async |mut comm| {
        comm.barrier().await.unwrap();
        if comm.rank() == 0 {
            publish_pid(&comm);
            for tag in 0..4 {
                comm.send(vec![tag as u8; 400_000], 1, tag).await.unwrap();
            }
            return;
        }
        await_end(0);
        for tag in 0..4 {
            assert!(comm.recv(vec![0u8; 400_000], 0, tag).await.unwrap() == [tag as u8; 400_000]);
        }
    });
}

/// Rank 1 reads its stream all the while, as it waits for a message. The root would send 100 MiB.
#[test]
fn a_root_that_runs_ahead_waits_at_the_window() {
    common::jobs([2]).variants([PLAIN]).run(async |mut comm| {
        let mut side = comm.duplicate().await.unwrap();
        let data = |round: u8| vec![round; 1 << 20];
        if comm.rank() == 0 {
            let calls = Vec::from_iter((0..100).map(|round| comm.broadcast(data(round), 0)));
            tokio::time::sleep(Duration::from_millis(500)).await;
            side.send(data(7), 1, 0).await.unwrap();
            futures::future::try_join_all(calls).await.unwrap();
            return;
        }
        let before = memory("VmRSS");
        assert!(side.recv(data(0), 0, 0).await.unwrap() == data(7));
        assert!(memory("VmRSS") < before + (16 << 20));
        for round in 0..100 {
            assert!(comm.broadcast(data(0), 0).await.unwrap() == data(round));
        }
    });
}

/// A firewall that forgets a connection does the same. Both ranks stay alive and go on answering.
#[test]
fn a_stream_that_is_cut_is_a_lost_peer_and_names_the_network() {
    common::jobs([2]).variants([format!("{PLAIN} {SILENCE}")]).run(async |mut comm| {
        add_up(&mut comm, 100_000).await.unwrap();
        if comm.rank() == 0 {
            streams()[0].shutdown(Shutdown::Both).unwrap();
        }
        let error = work_until_failure(&mut comm).await;
        assert!(matches!(error, Error::PeerLost { .. }), "{error}");
        assert_says(&error, &["network lo, where a connection broke"]);
        // A team of the same two could never exchange data either.
        match comm.shrink().await {
            Ok(alone) => assert_eq!((comm.rank(), alone.size()), (0, 1)),
            Err(error) => {
                assert!(comm.rank() == 1 && matches!(error, Error::Expelled { .. }), "{error}")
            }
        }
    });
}

/// Four minutes is the shortest time after which a large cloud forgets an idle connection.
#[test]
fn both_ends_keep_an_idle_connection_alive() {
    common::jobs([2]).variants([TCP]).run(async |mut comm| {
        comm.barrier().await.unwrap();
        assert!(sockopt::socket_keepalive(&streams()[0]).unwrap());
        assert!(sockopt::tcp_keepidle(&streams()[0]).unwrap() < Duration::from_mins(4));
        comm.barrier().await.unwrap();
    });
}

/// Either rank may be the one that dials.
#[test]
fn a_rank_without_a_descriptor_for_its_stream_says_so() {
    let variants = [0, 1].map(|poor| format!("{PLAIN} {SILENCE} POOR={poor}"));
    common::jobs([2]).variants(variants).run(async |mut comm| {
        let is_poor = variable("POOR") == variable("RANK");
        if is_poor {
            limit(Resource::Nofile, 4);
        }
        let error = async {
            std::thread::sleep(Duration::from_millis(300));
            comm.barrier().await
        };
        assert_says(
            error.await.unwrap_err(),
            if is_poor { &["Too many open files"] } else { &["rank"] },
        );
    });
}

/// A rank that is late makes the other give up the fast path after its send, and a dropped call keeps it
/// off that path altogether.
#[test]
fn two_ranks_may_each_take_the_fast_path_or_not() {
    common::jobs([2]).variants([PLAIN, TCP]).run(async |mut comm| {
        let (rank, values) = (comm.rank(), Values::new(|number| number as u64 % 1000));
        let mut own = fastrand::Rng::with_seed(rank as u64);
        for (seed, &form) in Form::ALL.iter().cycle().take(600).enumerate() {
            let case = Case::new(form, 2, length(seed, 1, 5000), seed);
            let ([send, recv], barrier) = (case.inputs(rank, &values), comm.barrier());
            match own.u8(..8) {
                0 => drop(barrier),
                1 => {
                    std::thread::sleep(Duration::from_micros(barrier.await.map(|()| 200).unwrap()))
                }
                _ => barrier.await.unwrap(),
            }
            let [_, found] = case.call(&mut comm, send, recv, Reduce::Sum.into()).await.unwrap();
            assert_same(&found, &case.expected(rank, &values, &|all| all.iter().sum()), case);
        }
    });
}

#[test]
fn ranks_that_force_different_transports_are_told_so() {
    common::jobs([2]).variants([""]).run_each(|| {
        let mut config = Config::from_env().unwrap();
        config.transport = [TransportChoice::Auto, TransportChoice::Tcp][launch_rank()];
        let error = block_on(Comm::connect(config)).unwrap_err();
        assert_says(error, &["UNISONO_TRANSPORT", "\"auto\" on rank 0", "\"tcp\" on rank 1"]);
    });
}

/// No network is named, and UCX's libraries cannot be opened.
#[test]
#[ignore = "needs user namespaces"]
fn hosts_without_ucx_train_across_namespaces() {
    // The hosts inherit the path, and so do not run cargo themselves.
    let train = std::env::var_os("TEST_TRAIN").unwrap_or_else(|| common::example!("train").into());
    // SAFETY: no other test reads the variable.
    unsafe { std::env::set_var("TEST_TRAIN", &train) };
    let work = || {
        let hide = "ldconfig -p | sed -n 's|.*=> \\(.*/libuc[pst]\\.so.*\\)|\\1|p' | xargs -rn1 mount --bind /dev/null";
        crate::namespaces::shell(hide);
        panic!("{}", Command::new(&train).args(["--steps", "20", "--batch", "32"]).exec());
    };
    as_hosts(3, &["UNISONO_NETWORK= UNISONO_UCX_LIBRARY="], work, |endings| {
        endings.iter().for_each(Ending::assert_success);
        let last =
            endings[0].output.lines().find(|line| line.trim_start().starts_with("20 ")).unwrap();
        assert!(last.rsplit(' ').next().unwrap().parse::<f32>().unwrap() < 6.0, "{last}");
    });
}
