//! `unisono doctor` as the ranks of a job.

use common::assert_says;

use crate::network::{Host, with_network};
use crate::process::{Process, assert_team};

const SETTINGS: &str = "UNISONO_SECRET=open-sesame MASTER_ADDR=master MASTER_PORT=7000";

/// Starts a doctor on each of `hosts`.
fn doctors(hosts: &[&Host], more: &str) -> Vec<Process> {
    let start = |(rank, host): (usize, &&Host)| {
        host.start(&format!(
            "{SETTINGS} {more} RANK={rank} WORLD_SIZE={} exec unisono doctor",
            hosts.len()
        ))
    };
    hosts.iter().enumerate().map(start).collect()
}

fn outputs(doctors: Vec<Process>, status: i32) -> Vec<String> {
    doctors.into_iter().map(|doctor| doctor.ends_with(status)).collect()
}

#[test]
#[ignore = "needs user namespaces"]
fn each_way_between_hosts_is_reported_with_its_route() {
    with_network(|network| {
        let [a, b, c] = &network.hosts();
        c.run("tc qdisc add dev eth0 root tbf rate 50mbit burst 32k latency 100ms");
        for (more, route) in
            [("", "tcp on eth0, encrypted"), ("UNISONO_NETWORK=eth0", "tcp on eth0, plain")]
        {
            let outputs = outputs(doctors(&[a, b, a, c], more), 0);
            let rows = Vec::from_iter(outputs[0].lines().filter(|line| line.contains(" -> ")));
            assert!(rows.len() == 6 && rows.iter().all(|row| row.ends_with(route)), "{rows:?}");
            assert!(outputs[1..].iter().all(|output| !output.contains("Backends")));
            assert!(rows[5].starts_with("  host3 (rank 3) -> host2 (rank 1) "));
            // However busy the machine is, the figure cannot be above what the link allows.
            let gigabits: f64 = rows[5].split_whitespace().nth(9).unwrap().parse().unwrap();
            assert!(gigabits > 0.0 && gigabits < 0.06, "{}", rows[5]);
        }
        assert_says(&outputs(doctors(&[a, a], ""), 0)[0], &["All 2 ranks have met, on one host"]);
        let ucx = outputs(doctors(&[a, b], "UNISONO_TRANSPORT=ucx UNISONO_NETWORK=eth0"), 0);
        assert_says(&ucx[0], &["ucx on eth0, plain"]);
    });
}

/// Ranks 1 and 2 need each other from the start, and ranks 1 and 3 do not.
#[test]
#[ignore = "needs user namespaces"]
fn a_pair_that_cannot_talk_is_named() {
    with_network(|network| {
        for other in [3, 2] {
            let hosts = network.hosts::<4>();
            network.resolve(&[&format!("10.0.0.{} master", hosts[0].number)]);
            let [one, two] = [1, other].map(|rank| hosts[rank].number);
            for (from, to) in [(1, two), (other, one)] {
                let pin = "lladdr 2:0:0:0:0:1 dev eth0 nud permanent";
                hosts[from].run(&format!(
                    "ip neighbour replace 10.0.0.{to} {pin}; ip neighbour replace fd00::{to} {pin}"
                ));
            }
            let all = outputs(doctors(&hosts.each_ref(), "UNISONO_TIMEOUT=6s"), 1).concat();
            let named = match other {
                3 => format!("  host{one} (rank 1) and host{two} (rank 3) cannot talk"),
                _ => format!(
                    "Rank 1 on host{one} cannot reach rank 2 on host{two}: it has tried 10.0.0.{two}:"
                ),
            };
            assert_says(&all, &[&named]);
            assert_eq!(all.matches("cannot talk").count(), usize::from(other == 3), "{all}");
        }
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn a_doctor_in_a_pod_leaves_its_job_alone() {
    with_network(|network| {
        let hosts = network.hosts::<2>();
        let doctor = |rank: usize| {
            hosts[rank].start(&format!("{SETTINGS} RANK={rank} WORLD_SIZE=2 exec unisono doctor"))
        };
        let first = hosts[0].rank(0, 2, "");
        common::process::eventually("rank 0 waits", || hosts[0].listeners().len() == 2);
        assert_says(doctor(0).ends_with(0), &["rank 0 of 2, meeting at master:7001"]);
        assert_says(doctor(1).ends_with(1), &["their job"]);
        assert_team(&mut [first, hosts[1].rank(1, 2, "")], "0 1");
    });
}
