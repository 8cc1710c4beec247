//! A data network that fails while the control connections, on another network, go on. The hosts
//! are [namespaces](crate::namespaces).

use unisono::{Comm, Reduce};

use crate::namespaces::{as_hosts, on_hosts, over_both, plug, sent_through, shell, variable};
use crate::support::*;
use common::assert_says;

/// The data is on eth1, while the rendezvous and the control connections are on eth0.
const APART: &str = "UNISONO_NETWORK=eth1 UNISONO_TIMEOUT=4s";

#[test]
#[ignore = "needs user namespaces"]
fn a_data_network_that_drops_all_packets_between_namespaces_is_named() {
    let body = async |mut comm: Comm| {
        if variable("WARM") == "1" {
            add_up(&mut comm, 100_000).await.unwrap();
        }
        if comm.rank() == 0 {
            cut(1);
        }
        assert_network_is_named(&mut comm, "eth1").await;
    };
    let [warm, cold] = ["WARM=1", "WARM=0"].map(|it| format!("{APART} {it}"));
    on_hosts(2, &over_both(&[&warm, &cold]), body, |endings| assert_lost(endings, &[]));
}

/// Short messages, and so an ordinary probe, still pass over eth1.
#[test]
#[ignore = "needs user namespaces"]
fn one_dead_interface_among_several_in_namespaces_is_named() {
    let body = async |mut comm: Comm| {
        while comm.allreduce(vec![sent_through("eth2")], Reduce::Min).await.unwrap()[0] < 1 << 20 {
            add_up(&mut comm, 1 << 18).await.unwrap();
        }
        if comm.rank() == 0 {
            cut(2);
        }
        assert_network_is_named(&mut comm, "eth2").await;
    };
    let settings = format!("{APART} UNISONO_NETWORK=eth1,eth2");
    on_hosts(2, &[settings], body, |endings| assert_lost(endings, &[]));
}

#[test]
#[ignore = "needs user namespaces"]
fn a_data_network_that_has_no_route_between_namespaces_is_named() {
    let body = async |mut comm: Comm| assert_network_is_named(&mut comm, "eth1").await;
    let work = || {
        shell("ip route replace unreachable 10.1.$SUBNET.0/24");
        common::on_tokio(body)();
    };
    as_hosts(2, &[APART], work, |endings| assert_lost(endings, &[]));
}

/// Rank 1's packets on an interface stop reaching rank 0, and the other way round.
fn cut(number: usize) {
    // With the peer's address known for good, packets vanish and no error comes back.
    shell(&format!(
        "ip neighbour replace 10.{number}.$SUBNET.2 lladdr 2:0:0:0:0:1 dev eth{number} nud permanent"
    ));
    plug(&variable("TEST_PORT").replace("port0", &format!("port{number}")), "island");
}

async fn assert_network_is_named(comm: &mut Comm, name: &str) {
    let error = loop {
        if let Err(error) = add_up(comm, 1 << 18).await {
            break error;
        }
    };
    assert!(matches!(error, unisono::Error::PeerLost { .. }), "{error}");
    assert_says(&error, &[&format!("network {name}")]);
}
