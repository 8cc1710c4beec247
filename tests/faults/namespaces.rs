//! Separate hosts and containers, made of namespaces that only the test sees. They need `unshare`,
//! `nsenter`, `ip` and the right to make user namespaces:
//!
//! ```sh
//! cargo test --test faults -- --ignored namespaces
//! ```

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Signal, getppid};
use unisono::{Comm, Config, Error};

use crate::common::process::eventually;
use crate::common::{self, Ending, block_on};
use crate::shortages::forbid_ptrace;
use crate::support::*;

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// This test again, inside what `unshare` makes. `None` if it has been through this `stage`.
fn unshared(stage: &str, options: &str, setup: &str) -> Option<Command> {
    let mut command = Command::new("unshare");
    command.args(options.split(' ')).args(["sh", "-ec", &format!("{setup}; exec \"$@\""), "sh"]);
    command.arg(std::env::current_exe().unwrap()).env(stage, "1");
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture", "--ignored"]);
    std::env::var_os(stage).is_none().then_some(command)
}

/// Runs `body` with each rank on a host of its own. The hosts' ports start on the bridge `main`.
pub fn on_hosts(
    size: usize,
    settings: &[&str],
    body: impl AsyncFnOnce(Comm),
    check: impl Fn(&[Ending]),
) {
    let bridges = "for it in main island; do ip link add $it up type bridge; done";
    if let Some(mut switch) = unshared("TEST_IN_SWITCH", "--map-root-user --net", bridges) {
        return assert!(switch.status().unwrap().success());
    }
    let rank = || {
        let setup = "mount -t sysfs sysfs /sys; ip link set lo up
            ip link add eth0 up type veth peer name port$$ netns $PPID
            ip address add ${UNISONO_RENDEZVOUS%.*}.$((RANK + 1))/24 dev eth0
            nsenter --net --target $PPID ip link set port$$ master main up
            until grep -q up /sys/class/net/eth0/operstate; do sleep 0.01; done";
        if let Some(mut host) = unshared("TEST_ON_HOST", "--net --mount", setup) {
            panic!("{}", host.exec());
        }
        common::on_tokio(body)();
    };
    // Each job has a subnet of its own, as the last one's hosts may take a while to go.
    let network = "UNISONO_NETWORK=eth0 UNISONO_SECRET=open-sesame";
    let variants = (0..).zip(settings).map(|(subnet, settings)| {
        format!("UNISONO_RENDEZVOUS=10.0.{subnet}.1:7000 {network} {settings}")
    });
    common::jobs([size]).variants(variants).run_and_check(rank, check);
}

fn plug(pid: rustix::process::Pid, bridge: &str) {
    let (switch, pid) = (getppid().unwrap().as_raw_pid(), pid.as_raw_pid());
    shell(&format!("nsenter --net --target {switch} ip link set port{pid} master {bridge}"));
}

#[test]
#[ignore = "needs user namespaces"]
fn a_host_dies_and_the_others_go_on() {
    let body = async |mut comm: Comm| {
        pids(&mut comm).await;
        if comm.rank() == 0 {
            die_after(Duration::from_millis(50));
        }
        assert_peer_lost(&work_until_failure(&mut comm).await, 0);
        comm = comm.shrink().await.unwrap();
        assert_eq!(old_ranks(&comm), [1, 2, 3]);
        assert!(matches!(comm.grow(4, AMPLE).await, Err(Error::Unavailable { .. })));
        add_up(&mut comm, 1 << 20).await.unwrap();
    };
    on_hosts(4, &[""], body, |endings| assert_lost(endings, &[0]));
}

/// Its kernel then resets the link, which a long cut can also lead to.
#[test]
#[ignore = "needs user namespaces"]
fn a_rank_that_dies_with_words_unread_needs_no_majority() {
    let body = async |mut comm: Comm| {
        let pids = pids(&mut comm).await;
        if comm.rank() == 1 {
            freeze();
        }
        eventually("rank 1 is frozen", || is_frozen(pids[1]));
        comm.abort_handle().abort("to have something to say");
        signal_when_frozen(pids[1], Signal::KILL);
        assert_eq!(old_ranks(&comm.shrink().await.unwrap()), [0]);
    };
    on_hosts(2, &[""], body, |endings| assert_lost(endings, &[1]));
}

#[test]
#[ignore = "needs user namespaces"]
fn the_larger_side_of_a_partition_goes_on_and_the_smaller_joins_it_again() {
    let body = async |mut comm: Comm| {
        let (pids, rank) = (pids(&mut comm).await, comm.rank());
        if rank >= 3 {
            plug(pids[rank], "island");
        }
        common::assert_says(&work_until_failure(&mut comm).await, &["frozen or cut off"]);
        let shrunk = comm.shrink().await;
        drop(comm);
        let mut comm = if rank < 3 {
            let comm = shrunk.unwrap();
            assert_eq!(old_ranks(&comm), [0, 1, 2]);
            if rank == 0 {
                pids[3..].iter().for_each(|&pid| plug(pid, "main"));
            }
            comm
        } else {
            assert!(matches!(shrunk, Err(Error::Expelled { .. })), "{shrunk:?}");
            let mut config = Config::from_env().unwrap();
            config.join = true;
            Comm::connect(config).await.unwrap()
        };
        while comm.size() < 5 {
            comm = comm.grow(5, AMPLE).await.unwrap().unwrap_or(comm);
        }
        add_up(&mut comm, 100_000).await.unwrap();
    };
    on_hosts(5, &[SILENCE], body, |endings| assert_lost(endings, &[]));
}

#[test]
#[ignore = "needs user namespaces"]
fn a_container_with_a_small_dev_shm_no_ptrace_and_no_root_is_enough() {
    let small =
        "mount -t tmpfs -o size=64m shm /dev/shm; ip link set lo up; mount -t sysfs sysfs /sys";
    let unprivileged = || unshared("TEST_NOT_ROOT", "--map-user=1000 --map-group=1000", "true");
    if let Some(mut inside) =
        unshared("TEST_IN_CONTAINER", "--map-root-user --mount --net", small).or_else(unprivileged)
    {
        return assert!(inside.status().unwrap().success());
    }
    job(4).run_each(|| {
        forbid_ptrace();
        block_on(async {
            let mut comm = Comm::from_env().await.unwrap();
            let mut buffer = comm.alloc::<u8>(96 << 20).unwrap();
            buffer.fill(comm.rank() as u8);
            assert!(*comm.broadcast(buffer, 3).await.unwrap() == *vec![3; 96 << 20]);
            add_up(&mut comm, 1 << 20).await.unwrap();
            // No other job can be seen from in here.
            let jobs = unisono::status(None).await.unwrap();
            assert!(jobs.len() == 1 && jobs[0].to_string().contains("of 4 ranks"), "{jobs:?}");
            comm.barrier().await.unwrap();
        });
    });
}
