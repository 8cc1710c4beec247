//! A data network that fails while the control connections, on another network, go on. The hosts
//! are [namespaces](crate::namespaces).

use std::process::Command;

use unisono::Comm;

use crate::namespaces::{on_hosts, plug, variable};
use crate::support::*;
use common::assert_says;

/// UCX is on eth1, while the rendezvous and the control connections are on eth0.
const APART: &str = "UNISONO_NETWORK=eth1 UNISONO_TIMEOUT=4s";

#[test]
#[ignore = "needs user namespaces"]
fn a_data_network_that_drops_all_packets_between_namespaces_is_named() {
    let body = async |mut comm: Comm| {
        if variable("WARM") == "1" {
            add_up(&mut comm, 100_000).await.unwrap();
        }
        if comm.rank() == 0 {
            // With the peer's address known for good, packets vanish and no error comes back.
            let pin =
                "ip neighbour replace 10.1.$SUBNET.2 lladdr 2:0:0:0:0:1 dev eth1 nud permanent";
            assert!(Command::new("sh").args(["-ec", pin]).status().unwrap().success());
            plug(&variable("TEST_PORT").replace("port0", "port1"), "island");
        }
        let error = work_until_failure(&mut comm).await;
        assert!(matches!(error, unisono::Error::PeerLost { .. }), "{error}");
        assert_says(&error, &["network eth1"]);
    };
    let settings = ["WARM=1", "WARM=0"].map(|it| format!("{APART} {it}"));
    on_hosts(2, &[&settings[0], &settings[1]], body, |endings| assert_lost(endings, &[]));
}
