//! Jobs that have only PyTorch's four variables and a secret, on the networks that clusters have.

use std::thread::sleep;
use std::time::Duration;

use common::process::eventually;

use crate::network::with_network;
use crate::process::assert_team;

#[test]
#[ignore = "needs user namespaces"]
fn four_variables_and_a_secret_are_enough_in_any_layout_and_order() {
    with_network(|network| {
        let hosts = network.hosts::<3>();
        let service = "UNISONO_SERVICE_HOST=10.96.0.1 UNISONO_PORT=tcp://10.96.0.1:80";
        for (layout, order, more) in [
            ([0, 1, 2], [0, 1, 2], ""),
            ([0, 1, 1], [2, 1, 0], "MASTER_ADDR=10.0.0.1"),
            ([0, 1, 0], [1, 0, 2], "MASTER_ADDR=fd00::1 UNISONO_JOB=named"),
            ([0, 0, 0], [1, 2, 0], service),
        ] {
            assert_team(&mut order.map(|rank| hosts[layout[rank]].rank(rank, 3, more)), "0 1 2");
        }
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn a_job_that_is_known_to_be_on_one_host_opens_no_port_and_needs_no_secret() {
    with_network(|network| {
        let host = network.host();
        for known in [
            "MASTER_ADDR=localhost",
            "MASTER_ADDR=127.0.0.1",
            "MASTER_ADDR=::1",
            "LOCAL_WORLD_SIZE=2",
        ] {
            let more = format!("{known} UNISONO_SECRET= HOME=/proc/none");
            let first = host.rank(0, 2, &more);
            eventually("rank 0 waits", || host.run("cat /proc/net/unix").contains("/job/"));
            assert_eq!(host.listeners(), [""; 0]);
            let mut ranks = [first, host.rank(1, 2, &more)];
            assert_team(&mut ranks, "0 1");
            assert_eq!(host.listeners(), [""; 0]);
        }
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn the_name_may_come_late_or_lead_elsewhere_at_first() {
    with_network(|network| {
        let hosts = network.hosts::<2>();
        for at_first in ["", "10.0.0.99 master", "10.0.0.254 master"] {
            network.resolve(&[at_first]);
            let mut ranks = [0, 1].map(|rank| hosts[rank].rank(rank, 2, ""));
            sleep(Duration::from_millis(500));
            network.resolve(&["10.0.0.1 master"]);
            assert_team(&mut ranks, "0 1");
        }
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn a_host_may_lack_one_family_of_the_names_addresses() {
    with_network(|network| {
        let hosts = network.hosts::<3>();
        network.resolve(&["10.0.0.1 master", "fd00::1 master"]);
        hosts[1].run("ip -4 address flush dev eth0");
        hosts[2].run("ip -6 address flush dev eth0");
        for other in &hosts[1..] {
            assert_team(&mut [other.rank(1, 2, ""), hosts[0].rank(0, 2, "")], "0 1");
        }
    });
}

/// The forwarder is on another machine, as a service or a load balancer is, or on rank 0's own.
#[test]
#[ignore = "needs user namespaces"]
fn the_rendezvous_may_be_behind_an_address_that_forwards_one_port() {
    with_network(|network| {
        let hosts = network.hosts::<3>();
        for (forwarder, address, target, first) in [
            (&network.outside, "10.0.0.254 master", "10.0.0.1:7001", ""),
            (&hosts[0], "10.0.0.1 master", "127.0.0.1:7500", "UNISONO_RENDEZVOUS=10.0.0.1:7500"),
        ] {
            network.resolve(&[address]);
            let mut forwarder = forwarder.start(&format!("FORWARD_TO={target} exec rank"));
            forwarder.line_with("forwarding");
            let start = |rank: usize| {
                let own = if rank == 0 { first } else { "" };
                hosts[rank].rank(rank, 3, &format!("UNISONO_JOB=ours {own}"))
            };
            let mut ranks = Vec::from([2, 1, 0].map(start));
            assert_team(&mut ranks, "0 1 2");
            for (rank, members) in [(2, "0 1 2+"), (1, "0 1+ 2+"), (0, "0+ 1+ 2+")] {
                drop(ranks.remove(0));
                crate::process::tell_all(&mut ranks, "recover");
                ranks.push(start(rank));
                assert_team(&mut ranks, members);
            }
        }
    });
}

/// Rank 0 has too few descriptors to keep a connection to every rank.
#[test]
#[ignore = "needs user namespaces"]
fn rank_0_keeps_few_connections_and_all_still_hear_the_outcome() {
    with_network(|network| {
        let hosts = network.hosts::<2>();
        let start = |rank: usize, more: &str| match rank {
            0 => hosts[0].rank(0, 24, &format!("{more}; ulimit -n 72")),
            _ => hosts[1].rank(rank, 24, more),
        };
        let mut ranks = Vec::from_iter((0..23).map(|rank| start(rank, "")));
        eventually("the last ranks have been noted", || {
            let count =
                |state| hosts[0].run(&format!("ss -Htn state {state} sport :7001")).lines().count();
            count("established") == 18 && count("time-wait") > 4
        });
        ranks.push(start(23, ""));
        assert_team(&mut ranks, &Vec::from_iter((0..24).map(|it| it.to_string())).join(" "));
        drop(ranks);

        let ranks =
            (0..24).map(|rank| start(rank, if rank == 23 { "UNISONO_REPRODUCIBLE=1" } else { "" }));
        for rank in Vec::from_iter(ranks) {
            common::assert_says(rank.ends_with(1), &["UNISONO_REPRODUCIBLE", "rank 23"]);
        }
    });
}
