//! How hosts with no network named reach each other, and which ports they open. The hosts are
//! [namespaces](crate::namespaces).

use std::time::Duration;

use unisono::{Comm, Config};

use crate::namespaces::{as_hosts, on_hosts, shell, variable};
use crate::relay::{relay, release_relay};
use crate::support::*;
use common::process::listening_addresses;
use common::{self, Ending, assert_says, block_on};

fn all_succeed(endings: &[Ending]) {
    endings.iter().for_each(Ending::assert_success);
}

/// Connects, and has every pair of ranks exchange data.
fn talk_to_all(config: Config) {
    let mut comm = Comm::connect_blocking(config).unwrap();
    let (rank, size) = (comm.rank(), comm.size());
    for shift in 1..size {
        let (to, from) = ((rank + shift) % size, (rank + size - shift) % size);
        let got = comm.sendrecv(vec![rank; 50_000], to, vec![0; 50_000], from, 0).wait().unwrap();
        assert!(got.1 == vec![from; 50_000]);
    }
    comm.close().wait().unwrap();
}

/// Runs `script` on each host before it connects to the rendezvous `meeting`.
fn after(script: &str, hosts: usize) {
    let work = || {
        shell(script);
        talk_to_all(Config::from_env().unwrap());
    };
    as_hosts(hosts, &["UNISONO_NETWORK= UNISONO_RENDEZVOUS=meeting:7000"], work, all_succeed);
}

#[test]
#[ignore = "needs user namespaces"]
fn a_name_may_resolve_late_and_at_first_to_nobody() {
    let script = "(sleep 1; echo 10.0.0.99 meeting >/etc/hosts
                   sleep 1; echo 10.0.0.1 meeting >/etc/hosts) &";
    after(script, 2);
}

/// Packets to the first address vanish, and the second has no route.
#[test]
#[ignore = "needs user namespaces"]
fn every_address_of_a_name_is_tried() {
    let script = "ip neighbour add 10.0.0.99 lladdr 2:0:0:0:0:1 dev eth0 nud permanent
                  printf '%s meeting\\n' 10.0.0.99 fd09::1 10.1.0.1 >/etc/hosts";
    after(script, 2);
}

/// Host 1 meets host 0 by IPv4, and host 2 by IPv6. Those two share only eth1. All have the same
/// address on a bridge of their own, as hosts with Docker do.
#[test]
#[ignore = "needs user namespaces"]
fn hosts_may_differ_in_address_family_and_in_the_networks_that_they_share() {
    let script = "ip address flush dev eth2; ip address add 172.17.0.1/16 dev eth2
                  [ $RANK = 1 ] || ip address add fd00::$((RANK + 1))/64 dev eth0 nodad
                  [ $RANK != 2 ] || ip -4 address flush dev eth0
                  [ $RANK != 0 ] || ip address flush dev eth1
                  printf '%s meeting\\n' 10.0.0.1 fd00::1 >/etc/hosts";
    after(script, 3);
}

/// Rank 0 of six is not connected with rank 3, and dials it only when a firewall has come between them.
#[test]
#[ignore = "needs user namespaces and nft"]
fn a_rank_behind_a_firewall_that_rejects_is_cut_off_and_not_dead() {
    let body = async |mut comm: Comm| {
        if comm.rank() == 3 {
            let ip = if variable("IPV6").is_empty() {
                "ip saddr 10.0.0.1"
            } else {
                "ip6 saddr fd00:1::1"
            };
            shell(&format!(
                "nft 'add table inet wall; add chain inet wall in {{ type filter hook input priority 0; }}
                      add rule inet wall in {ip} tcp flags syn reject'"
            ));
        }
        publish_pid(&comm);
        (0..6).for_each(|rank| _ = pid_of(rank));
        if comm.rank() != 0 {
            return await_end(0);
        }
        assert_says(
            comm.recv(vec![0u8], 3, 0).await.unwrap_err(),
            &["rank 3", "frozen or cut off"],
        );
    };
    let settings = ["IPV6=", "IPV6=1 UNISONO_RENDEZVOUS=[fd00:1::1]:7000"];
    on_hosts(6, &settings.map(|it| format!("{SILENCE} {it}")), body, all_succeed);
}

#[test]
#[ignore = "needs user namespaces"]
fn the_rendezvous_may_lie_behind_an_address_that_forwards_one_port() {
    let work = || {
        if launch_rank() == 3 {
            return relay(&[(7000, "10.0.0.1")], None, 3);
        }
        let mut config = Config::from_env().unwrap();
        (config.rank, config.size) = (Some(launch_rank()), Some(3));
        talk_to_all(config);
        release_relay("10.0.0.4");
    };
    as_hosts(4, &["UNISONO_NETWORK= UNISONO_RENDEZVOUS=10.0.0.4:7000"], work, all_succeed);
}

#[test]
#[ignore = "needs user namespaces"]
fn every_listener_keeps_to_the_range_of_ports_and_ucx_to_the_named_network() {
    let body = async |mut comm: Comm| {
        add_up(&mut comm, 100_000).await.unwrap();
        let listeners = listening_addresses();
        assert!(listeners.iter().all(|it| (7001..=7002).contains(&it.port())), "{listeners:?}");
        let bound = listeners.iter().map(|it| it.ip()).filter(|ip| !ip.is_unspecified());
        let expected = format!("10.1.{}.{}", variable("SUBNET"), comm.rank() + 1).parse().ok();
        assert!(bound.eq(expected.filter(|_: &std::net::IpAddr| variable("UCX") == "1")));
        comm.barrier().await.unwrap();
    };
    let settings = ["UCX=0 UNISONO_NETWORK=", "UCX=1 UNISONO_NETWORK=eth1 UNISONO_TRANSPORT=ucx"]
        .map(|it| format!("UNISONO_PORTS=7000-7002 {it}"));
    on_hosts(2, &[&settings[0], &settings[1]], body, all_succeed);
}

#[test]
#[ignore = "needs user namespaces"]
fn a_range_without_a_free_port_is_named() {
    let work = || {
        let _taken = [7001, 7002].map(|it| std::net::TcpListener::bind(("0.0.0.0", it)).unwrap());
        assert_says(block_on(Comm::from_env()).unwrap_err(), &["UNISONO_PORTS", "7000 to 7002"]);
    };
    let settings = ["UNISONO_PORTS=7000-7002", "UNISONO_PORTS=7000-7002 UNISONO_TRANSPORT=ucx"];
    as_hosts(1, &settings, work, all_succeed);
}

#[test]
#[ignore = "needs user namespaces"]
fn a_job_on_one_host_keeps_to_loopback_although_a_network_is_named() {
    let work = || {
        let rank = |rank| {
            let mut config = Config::from_env().unwrap();
            (config.rank, config.size) = (Some(rank), Some(2));
            let mut comm = Comm::connect_blocking(config).unwrap();
            block_on(add_up(&mut comm, 100_000)).unwrap();
            let listeners = listening_addresses();
            comm.barrier().wait().unwrap();
            assert!(listeners.len() > 1 && listeners.iter().all(|it| it.ip().is_loopback()));
        };
        std::thread::scope(|scope| (scope.spawn(|| rank(1)), rank(0)).0.join().unwrap());
    };
    let settings = [
        "UNISONO_RENDEZVOUS= UNISONO_TRANSPORT=tcp",
        "UNISONO_RENDEZVOUS= UNISONO_TRANSPORT=ucx",
        "UNISONO_RENDEZVOUS=localhost:7000 UNISONO_TRANSPORT=ucx",
    ];
    as_hosts(1, &settings, work, all_succeed);
}

/// Makes this host's sysfs show an RDMA device under eth0, whose driver is `efa`.
const MOCK_SYSFS: &str = "mount -t tmpfs class /sys/class; mkdir /sys/class/net
    ln -s /sys/devices/virtual/net/* /sys/class/net
    mkdir -p /sys/class/infiniband/efa_0/ports/1 /sys/class/infiniband/efa_0/device/net/eth0
    cd /sys/class/infiniband/efa_0; echo '4: ACTIVE' >ports/1/state; ln -s efa device/driver";

/// Gives this host a `/dev` that has the named files of RDMA devices.
const MOCK_DEV: &str = "mount -t tmpfs dev /mnt; mkdir /mnt/infiniband; cd /mnt/infiniband
    touch ../null $FILES; mount --bind /dev/null ../null; mount --rbind /mnt /dev";

#[test]
#[ignore = "needs user namespaces"]
fn rdma_that_cannot_be_used_gives_way_to_tcp_with_a_warning() {
    let work = || {
        shell(&format!("{MOCK_SYSFS}; {MOCK_DEV}"));
        talk_to_all(Config::from_env().unwrap());
        let is_loaded = common::process::mappings().iter().any(|it| it.contains("libucp"));
        assert_eq!(is_loaded, variable("WHY") == "ucx_info");
        println!("expected: {}", variable("WHY"));
    };
    let settings = [
        "WHY=/dev/infiniband",
        "WHY=ucx_info FILES=uverbs0",
        "WHY=Install FILES=uverbs0 UNISONO_UCX_LIBRARY=/absent",
    ];
    as_hosts(2, &settings, work, |endings| {
        assert_lost(endings, &[]);
        let (warning, why) = endings[0].output.split_once("expected: ").unwrap();
        assert_says(warning, &["RDMA of efa_0:1 is unused", why.trim()]);
    });
}

/// UCX does not find the mock device, and uses eth0. But it has been started without events.
#[test]
#[ignore = "needs user namespaces"]
fn ucx_is_polled_where_a_device_has_no_events() {
    let work = || {
        shell(MOCK_SYSFS);
        let mut comm = Comm::connect_blocking(Config::from_env().unwrap()).unwrap();
        block_on(add_up(&mut comm, 1 << 20)).unwrap();
        let timers =
            || common::process::descriptors().iter().filter(|it| it.1.contains("timerfd")).count();
        assert_eq!(timers(), 2, "the engine's, and the worker's");
        let cpu_time = || rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        let start = cpu_time();
        if comm.rank() == 1 {
            std::thread::sleep(Duration::from_secs(2));
        }
        block_on(add_up(&mut comm, 1000)).unwrap();
        let spent = Duration::try_from(cpu_time() - start).unwrap();
        assert!(spent < Duration::from_millis(300), "waiting took {spent:?} of processor time");
        comm.close().wait().unwrap();
    };
    let settings = "UNISONO_TRANSPORT=ucx UNISONO_NETWORK=eth0,efa_0:1";
    as_hosts(2, &[settings], work, |endings| assert_lost(endings, &[]));
}
