//! Faults in collectives that the rules give to UCC: `cargo test -- --ignored offload`.

use std::time::Duration;

use rustix::process::Signal;
use unisono::{Comm, Error, Reduce};

use crate::support::*;
use common::process::{descriptors, entries};
use common::{self, Jobs, assert_says, block_on, on_tokio};

const UCC: &str = "UNISONO_ALGORITHMS=allreduce=ucc;broadcast=ucc";
const HOSTS: [&str; 2] = ["UNISONO_HOST={rank}", "UNISONO_HOST={pair}"];

fn with_ucc(size: usize, settings: &str) -> Jobs {
    common::jobs([size]).variants(HOSTS.map(|layout| format!("{UCC} {layout} {settings}")))
}

#[test]
fn a_rule_that_names_a_missing_library_fails_the_start() {
    let settings = format!("{UCC} UNISONO_UCC_LIBRARY=/nowhere/libucc.so.1");
    common::jobs([1]).variants([settings]).run_each(|| {
        let error = block_on(Comm::from_env()).unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        assert_says(&error, &["/nowhere/libucc.so.1", "Install UCC"]);
    });
}

#[test]
#[ignore = "needs UCC"]
fn ucc_never_sees_calls_that_disagree() {
    let body = on_tokio(async |mut comm| {
        let rank = comm.rank();
        let error = comm.broadcast(vec![0u8; 100 + rank / 3], 0).await.and(comm.barrier().await);
        assert!(matches!(error, Err(Error::Mismatch { .. })), "{error:?}");
    });
    with_ucc(4, "UCC_COLL_TRACE=debug").run_and_check(body, |endings| {
        assert_lost(endings, &[]);
        assert!(!endings[3].output.contains("coll_init"));
    });
}

#[test]
#[ignore = "needs UCC"]
fn a_death_in_ucc_is_named_and_the_survivors_go_on_in_it() {
    let variants = HOSTS.repeat(3).into_iter().map(|layout| format!("{UCC} {layout}"));
    common::jobs([4]).variants(variants).run_losing(&[2], async |mut comm| {
        add_up(&mut comm, 1 << 20).await.unwrap();
        pids(&mut comm).await;
        if comm.rank() == 2 {
            die_after(Duration::from_millis(fastrand::u64(..50)));
        }
        let mut buffer = vec![0u8; 8 << 20];
        let error = loop {
            match comm.allreduce(buffer, Reduce::Sum).await {
                Ok(returned) => buffer = returned,
                Err(error) => break error,
            }
        };
        assert_peer_lost(&error, 2);
        comm = comm.shrink().await.unwrap();
        add_up(&mut comm, 100_000).await.unwrap();
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs UCC"]
fn a_death_while_ucc_starts_is_named() {
    let modes = [0, 1].map(|mode| format!("{UCC} UNISONO_HOST={{rank}} UNISONO_IN_NETWORK={mode}"));
    common::jobs([3]).variants(modes).run_losing(&[1], async |mut comm| {
        pids(&mut comm).await;
        if comm.rank() == 1 {
            let name = |thread: &std::path::PathBuf| std::fs::read_to_string(thread.join("comm"));
            let is_starting = move || {
                entries("/proc/self/task").iter().flat_map(name).any(|it| it == "unisono ucc\n")
            };
            std::thread::spawn(move || {
                while !is_starting() {}
                die()
            });
        }
        assert_peer_lost(&work_until_failure(&mut comm).await, 1);
    });
}

#[test]
#[ignore = "needs UCC"]
fn a_rank_that_freezes_in_ucc_is_lost_after_the_timeout() {
    let settings = format!("{UCC} UNISONO_HOST={{rank}} {SILENCE}");
    common::jobs([3]).variants([settings]).run_losing(&[1], async |mut comm| {
        add_up(&mut comm, 10).await.unwrap();
        let pids = pids(&mut comm).await;
        if comm.rank() == 1 {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                freeze();
            });
        }
        let mut buffer = vec![0u8; 64 << 20];
        let error = loop {
            match comm.allreduce(buffer, Reduce::Sum).await {
                Ok(returned) => buffer = returned,
                Err(error) => break error,
            }
        };
        assert_peer_lost(&error, 1);
        assert_says(&error, &["silent"]);
        comm = comm.shrink().await.unwrap();
        if comm.rank() == 0 {
            signal_when_frozen(pids[1], Signal::KILL);
        }
    });
}

/// The local addresses of this process's listening TCP sockets, as the kernel spells them.
fn listening() -> Vec<String> {
    let (own, tables) = (descriptors(), ["/proc/net/tcp", "/proc/net/tcp6"]);
    let tables = String::from_iter(tables.into_iter().flat_map(std::fs::read_to_string));
    let rows = tables.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let is_own = |inode| own.iter().any(|it| it.1 == format!("socket:[{inode}]"));
    rows.filter(|row| row[3] == "0A" && is_own(row[9])).map(|row| row[1].into()).collect()
}

#[test]
#[ignore = "needs UCC"]
fn ucc_listens_only_on_loopback_and_one_team_takes_over_from_another() {
    let settings = format!("{UCC} UNISONO_HOST={{rank}} UCC_TL_UCP_SERVICE_WORKER=y");
    common::jobs([3]).variants([settings]).run_each(|| {
        // SAFETY: no other thread reads the environment yet.
        unsafe { std::env::remove_var("UCX_NET_DEVICES") };
        on_tokio(async |mut comm| {
            let (before, mut ports) = (listening().len(), Vec::new());
            for _ in 0..5 {
                let mut turned = comm.split(0, fastrand::u32(..)).await.unwrap();
                add_up(&mut turned, 100_000).await.unwrap();
                ports.push(listening());
                turned.close().await.unwrap();
            }
            assert!(ports.iter().all(|now| *now == ports[0]), "{ports:?}");
            assert!(ports[0].iter().all(|it| it.starts_with("0100007F:")), "{ports:?}");
            assert!(ports[0].len() > before);
        })();
    });
}
