//! What the ranks of a job that cannot start say about the cause.

use common::assert_says;

use crate::network::with_network;
use crate::process::{Process, assert_team};

const SOON: &str = "UNISONO_START_TIMEOUT=3s";

#[track_caller]
fn assert_fails(rank: Process, words: &[&str]) {
    assert_says(rank.ends_with(1), words);
}

/// The cases run at once, each on hosts of its own.
#[test]
#[ignore = "needs user namespaces"]
fn each_cause_has_words_of_its_own() {
    with_network(|network| {
        let mut cases = Vec::<(Process, Vec<String>)>::new();
        let mut expect = |rank, words: &[&str]| {
            cases.push((rank, words.iter().map(|it| it.to_string()).collect()))
        };
        let pair = || {
            let hosts = network.hosts::<2>();
            let address = format!("10.0.0.{}", hosts[0].number);
            (hosts, format!("{SOON} MASTER_ADDR={address}"), format!("{address}:7001"))
        };

        let ([first, second], settings, address) = pair();
        first.run("ip rule add ipproto tcp sport 7001 to 10.0.0.2 blackhole");
        expect(
            first.rank(0, 2, &settings),
            &["ranks [1]", "No rank has come from another", "firewall"],
        );
        let variables = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=10.0.0.1 MASTER_PORT=7000";
        let words = [
            &format!("{address}: no answer"),
            "a firewall blocks",
            variables,
            "UNISONO_START_TIMEOUT",
        ];
        expect(second.rank(1, 2, &settings), &words);

        let ([first, second], settings, address) = pair();
        let words =
            ["listens at 127.0.0.1:7001", "not loopback", "UNISONO_RENDEZVOUS=localhost:7001"];
        expect(first.rank(0, 2, &format!("{SOON} UNISONO_RENDEZVOUS=localhost:7001")), &words);
        expect(
            second.rank(1, 2, &settings),
            &[&format!("{address}: Connection refused"), "only on loopback"],
        );
        let words = ["Only ranks of this machine", "MASTER_ADDR=localhost"];
        expect(first.rank(0, 2, &format!("{SOON} MASTER_ADDR=localhost")), &words);

        let ([first, second], settings, _) = pair();
        for (host, rank) in [(second, 1), (first, 0)] {
            expect(host.rank(rank, 3, &settings), &["ranks [2]", "the missing ones are late"]);
        }

        let ([first, second], settings, address) = pair();
        expect(first.rank(0, 2, &settings), &["turned away 10.0.0.8", "secret"]);
        expect(
            second.rank(1, 2, &format!("{settings} UNISONO_SECRET=mine")),
            &[&address, "UNISONO_SECRET"],
        );

        let ([first, second], ..) = pair();
        let words = ["nowhere:7001: failed to lookup", "does not resolve"];
        expect(second.rank(1, 2, &format!("{SOON} MASTER_ADDR=nowhere")), &words);
        expect(
            first.rank(0, 2, &format!("{SOON} MASTER_ADDR=10.0.0.254")),
            &["may not lead here", "refused"],
        );
        expect(
            second.rank(1, 2, &format!("{SOON} MASTER_ADDR=10.9.0.1")),
            &["Network is unreachable"],
        );

        let ([first, second], settings, _) = pair();
        let mut forwarder = first.start("FORWARD_TO=127.0.0.1:7500 exec rank");
        forwarder.line_with("forwarding");
        expect(second.rank(1, 2, &settings), &["as a forwarder does"]);

        for (rank, words) in cases {
            assert_fails(rank, &Vec::from_iter(words.iter().map(String::as_str)));
        }
    });
}

/// A user namespace gives the second rank another user's id.
#[test]
#[ignore = "needs user namespaces"]
fn another_user_on_the_same_machine_is_named() {
    with_network(|network| {
        let host = network.host();
        let as_other = "; exec unshare --map-user=1000 rank";
        let local = format!("{SOON} MASTER_ADDR=localhost");
        let (_other, first) = (
            host.rank(1, 2, &format!("MASTER_ADDR=localhost {as_other}")),
            host.rank(0, 2, &local),
        );
        assert_fails(first, &["User 1000 runs ranks of this job", "as one user"]);
        for rank in [host.rank(0, 2, ""), host.rank(1, 2, as_other)] {
            assert_fails(rank, &["belongs to user 1000, and rank 0 to user 0"]);
        }
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn a_firewall_that_opens_only_the_rendezvous_is_named() {
    with_network(|network| {
        let hosts = network.hosts::<2>();
        hosts[1].block("7100-7110");
        let settings = "UNISONO_TIMEOUT=3s UNISONO_PORTS=7100-7110";
        let [first, second] = [0, 1].map(|rank| hosts[rank].rank(rank, 2, settings));
        assert_fails(
            first,
            &["Rank 0 on host1 cannot reach rank 1 on host2", "10.0.0.2:71", "UNISONO_PORTS"],
        );
        assert_fails(
            second,
            &["rank 0 has not reached rank 1 on host2", "port 71", "UNISONO_PORTS"],
        );
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn a_rank_waits_beyond_the_timeout_for_silence_and_says_so() {
    with_network(|network| {
        let hosts = network.hosts::<2>();
        let mut second = hosts[1].rank(1, 2, "UNISONO_TIMEOUT=3s");
        assert_says(
            second.line_with("goes on waiting"),
            &["ranks [0]", "10.0.0.1:7001: Connection refused"],
        );
        assert_team(&mut [hosts[0].rank(0, 2, ""), second], "0 1");
    });
}
