//! Separate hosts and containers, made of namespaces that only the test sees. They need `unshare`,
//! `nsenter`, `ip` and the right to make user namespaces:
//!
//! ```sh
//! cargo test --test faults -- --ignored namespaces
//! ```

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use unisono::{Comm, Config, Error};

use crate::shortages::forbid_ptrace;
use crate::support::*;
use common::process::eventually;
use common::{self, Ending, block_on};

pub fn shell(script: &str) {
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

/// Host `h` of the `s`th job is at `10.0.s.h+1` and `fd00:s::h+1` on eth0, which starts on the bridge
/// `main`. Its eth1 and eth2 are on networks of their own. As on Debian, host 0 finds its own name,
/// `first`, on loopback. As on real hosts, all list their interfaces in one order, which is how old
/// versions of UCX pair them.
const HOST: &str = r#"mount -t sysfs sysfs /sys; ip link set lo up
    export TEST_SWITCH=$PPID TEST_PORT=port0-$$ TEST_HOST=$RANK; unset UCX_NET_DEVICES
    n=0; for bridge in main second third; do
        ip link add eth$n up type veth peer name port$n-$$ netns $PPID
        [ "$IPV6" ] || ip address add 10.$n.$SUBNET.$((RANK + 1))/24 dev eth$n
        [ -z "$IPV6" ] || ip address add fd0$n:$SUBNET::$((RANK + 1))/64 dev eth$n nodad
        nsenter --net --target $PPID ip link set port$n-$$ master $bridge up
        until grep -q up /sys/class/net/eth$n/operstate; do sleep 0.01; done
        n=$((n + 1))
    done
    mount -t tmpfs net /sys/class/net; ln -s /sys/devices/virtual/net/* /sys/class/net
    first=10.0.$SUBNET.1; [ -z "$IPV6" ] || first=fd00:$SUBNET::1; [ $RANK != 0 ] || first=127.0.1.1
    names=$(mktemp); printf '%s first\n127.0.0.1 localhost %s\n' $first $(uname -n) >$names
    mount --bind $names /etc/hosts; rm $names"#;

/// The two transports between hosts. Without RDMA the default is TCP.
pub const NETWORKS: [&str; 2] = ["", "UNISONO_TRANSPORT=ucx"];

/// Each of `settings` over each of [`NETWORKS`].
pub fn over_both(settings: &[&str]) -> Vec<String> {
    NETWORKS
        .iter()
        .flat_map(|network| settings.iter().map(move |it| format!("{network} {it}")))
        .collect()
}

/// Runs `work` as each of `count` hosts, once for each of `settings`.
pub fn as_hosts(
    count: usize,
    settings: &[impl AsRef<str>],
    work: impl FnOnce(),
    check: impl Fn(&[Ending]),
) {
    let bridges = "for it in main second third island; do ip link add $it up type bridge; done";
    if let Some(mut switch) = unshared("TEST_IN_SWITCH", "--map-root-user --net", bridges) {
        return assert!(switch.status().unwrap().success());
    }
    let host = || {
        if let Some(mut host) = unshared("TEST_ON_HOST", "--net --mount", HOST) {
            panic!("{}", host.exec());
        }
        work();
    };
    // Each job has a subnet of its own, as the last one's hosts may take a while to go.
    let network = "UNISONO_NETWORK=eth0 UNISONO_SECRET=open-sesame";
    let variants = (0..).zip(settings).map(|(subnet, settings)| {
        let settings = settings.as_ref();
        let all = format!(
            "SUBNET={{subnet}} UNISONO_RENDEZVOUS=10.0.{{subnet}}.1:7000 {network} {settings}"
        );
        all.replace("{subnet}", &subnet.to_string())
    });
    common::jobs([count]).variants(variants).run_and_check(host, check);
}

/// Runs `body` with each rank on a host of its own.
pub fn on_hosts(
    size: usize,
    settings: &[impl AsRef<str>],
    body: impl AsyncFnOnce(Comm),
    check: impl Fn(&[Ending]),
) {
    as_hosts(size, settings, common::on_tokio(body), check);
}

pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap()
}

/// Moves a host's eth0, by the name of its port on the switch.
pub fn plug(port: &str, bridge: &str) {
    shell(&format!("nsenter --net --target $TEST_SWITCH ip link set {port} master {bridge}"));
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
        assert!(comm.grow(4, Duration::from_millis(50)).await.unwrap().is_none());
        add_up(&mut comm, 1 << 20).await.unwrap();
    };
    on_hosts(4, &NETWORKS, body, |endings| assert_lost(endings, &[0]));
}

/// The dead rank's kernel resets the control channel, which can also happen after a long partition.
#[test]
#[ignore = "needs user namespaces"]
fn a_rank_that_dies_with_messages_unread_needs_no_majority() {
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
    on_hosts(2, &NETWORKS, body, |endings| assert_lost(endings, &[1]));
}

#[test]
#[ignore = "needs user namespaces"]
fn the_larger_side_of_a_partition_goes_on_and_the_smaller_joins_it_again() {
    let body = async |mut comm: Comm| {
        let (ports, rank) =
            (comm.allgather_value(&variable("TEST_PORT")).await.unwrap(), comm.rank());
        pids(&mut comm).await;
        if rank >= 3 {
            plug(&ports[rank], "island");
        }
        common::assert_says(&work_until_failure(&mut comm).await, &["frozen or cut off"]);
        let shrunk = comm.shrink().await;
        drop(comm);
        let mut comm = if rank < 3 {
            let comm = shrunk.unwrap();
            assert_eq!(old_ranks(&comm), [0, 1, 2]);
            if rank == 0 {
                ports[3..].iter().for_each(|port| plug(port, "main"));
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
    on_hosts(5, &over_both(&[SILENCE]), body, |endings| assert_lost(endings, &[]));
}

/// The bytes that an interface of this host has sent.
pub fn sent_through(interface: &str) -> usize {
    let counter = format!("/sys/class/net/{interface}/statistics/tx_bytes");
    std::fs::read_to_string(counter).unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs user namespaces"]
fn long_messages_are_striped_over_the_named_links_and_no_other() {
    const LEN: usize = 32 << 20;
    let body = async |mut comm: Comm| {
        // The first long message only begins to open the other streams.
        add_up(&mut comm, 50_000).await.unwrap();
        add_up(&mut comm, LEN / 8).await.unwrap();
        comm.barrier().await.unwrap();
        let rails: usize = variable("RAILS").parse().unwrap();
        let mut sent = ["eth0", "eth1", "eth2"].map(sent_through);
        println!("{sent:?}");
        let is_named = |index: usize| variable("UNISONO_NETWORK").contains(&index.to_string());
        assert!((0..3).all(|index| is_named(index) || sent[index] < 64 << 10), "{sent:?}");
        sent.sort();
        let (idle, used) = sent.split_at(3 - rails);
        assert!(used.iter().all(|&bytes| bytes > LEN / rails * 2 / 3), "{sent:?}");
        assert!(idle.iter().all(|&bytes| bytes < 1 << 20), "{sent:?}");
    };
    let mut settings = over_both(&[
        "UNISONO_NETWORK=eth1 RAILS=1",
        "UNISONO_NETWORK=eth0,eth1 RAILS=2",
        "UNISONO_NETWORK=eth0,eth1,eth2 RAILS=3",
    ]);
    let one_rail = "UNISONO_NETWORK=eth0,eth1 UCX_MAX_EAGER_RAILS=1 UCX_MAX_RNDV_RAILS=1 RAILS=1";
    settings.push(format!("{} {one_rail}", NETWORKS[1]));
    on_hosts(2, &settings, body, |endings| endings.iter().for_each(Ending::assert_success));
}

#[test]
#[ignore = "needs user namespaces"]
fn a_death_during_striped_sends_is_named() {
    let body = async |mut comm: Comm| {
        add_up(&mut comm, 1 << 20).await.unwrap();
        pids(&mut comm).await;
        if comm.rank() == 1 {
            die_after(Duration::from_millis(fastrand::u64(..50)));
        }
        assert_peer_lost(&work_until_failure(&mut comm).await, 1);
        add_up(&mut comm.shrink().await.unwrap(), 1 << 20).await.unwrap();
    };
    on_hosts(3, &over_both(&["UNISONO_NETWORK=eth0,eth1"; 3]), body, |endings| {
        assert_lost(endings, &[1])
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn hosts_meet_by_name_and_over_ipv6() {
    let settings = [
        "UNISONO_RENDEZVOUS=first:7000",
        "IPV6=1 UNISONO_RENDEZVOUS=[fd00:{subnet}::1]:7000",
        "IPV6=1 UNISONO_RENDEZVOUS=first:7000",
    ];
    let body = async |mut comm: Comm| {
        add_up(&mut comm, 100_000).await.unwrap();
        comm.close().await.unwrap();
    };
    on_hosts(4, &over_both(&settings), body, |endings| {
        endings.iter().for_each(Ending::assert_success)
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn ucx_between_hosts_with_no_network_named_is_refused() {
    let work = || {
        let error = block_on(Comm::from_env()).unwrap_err();
        let words = ["UNISONO_NETWORK", "write to this process's memory", "eth0, eth1"];
        common::assert_says(&error, &words);
    };
    let settings = "UNISONO_NETWORK= UNISONO_TRANSPORT=ucx";
    as_hosts(2, &[settings], work, |endings| endings.iter().for_each(Ending::assert_success));
}

/// The two have a control channel, but no data connection yet. A blocking connect would take minutes.
#[test]
#[ignore = "needs user namespaces"]
fn a_first_send_to_a_host_that_is_cut_off_does_not_block() {
    let body = async |mut comm: Comm| {
        if comm.rank() == 1 {
            let _ = comm.recv(vec![0u8], 0, 0).await;
            return;
        }
        // With its address known for good, packets to the other host just vanish.
        shell("ip neighbour change 10.0.$SUBNET.2 dev eth0 nud permanent");
        plug(&variable("TEST_PORT"), "island");
        let error = comm.send(vec![0u8; 1 << 20], 1, 0).await.unwrap_err();
        common::assert_says(&error, &["frozen or cut off on the network eth0"]);
    };
    on_hosts(2, &over_both(&[SILENCE]), body, |endings| assert_lost(endings, &[]));
}

/// The ranks are like the containers of a pod, which share only their network.
#[test]
#[ignore = "needs user namespaces"]
fn ranks_that_cannot_see_each_others_processes_still_share_memory() {
    if let Some(mut inside) = unshared("TEST_IN_POD", "--map-root-user", "true") {
        return assert!(inside.status().unwrap().success());
    }
    common::jobs([3]).variants(["UNISONO_UCX_LIBRARY=/absent"]).run_each(|| {
        if let Some(mut container) = unshared("TEST_IN_CONTAINER", "--pid --kill-child", "true") {
            panic!("{}", container.exec());
        }
        block_on(async { add_up(&mut Comm::from_env().await?, 100_000).await }).unwrap();
    });
}

/// The kernel has only a few ports for outgoing connections here, and the rendezvous is one of them.
#[test]
#[ignore = "needs user namespaces"]
fn an_early_rank_does_not_take_the_port_of_the_rendezvous() {
    let ports = "ip link set lo up; echo 40000 40007 >/proc/sys/net/ipv4/ip_local_port_range";
    if let Some(mut inside) = unshared("TEST_FEW_PORTS", "--map-root-user --net", ports) {
        return assert!(inside.status().unwrap().success());
    }
    let settings = "UNISONO_RENDEZVOUS=127.0.0.1:40002 UNISONO_SECRET=open-sesame";
    common::jobs([2]).variants([settings]).run_each(|| {
        if launch_rank() == 0 {
            std::thread::sleep(Duration::from_secs(1));
        }
        block_on(async { Comm::from_env().await?.barrier().await }).unwrap();
    });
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
