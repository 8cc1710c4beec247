//! Pods that are started again with the environment of their first start, each on a new host.

use common::assert_says;
use common::process::eventually;

use crate::network::{Host, Network, with_network};
use crate::process::{Process, assert_team, tell_all};

/// A job of one rank on each host. The name `master` follows rank 0, as that of a headless service does.
struct Pods<'a> {
    network: &'a Network,
    size: usize,
    variables: &'a str,
    hosts: Vec<(usize, Host)>,
    /// In the order of `hosts`.
    ranks: Vec<Process>,
}

impl<'a> Pods<'a> {
    fn formed(network: &'a Network, size: usize, variables: &'a str) -> Pods<'a> {
        let mut pods = Pods { network, size, variables, hosts: Vec::new(), ranks: Vec::new() };
        (0..size).rev().for_each(|rank| pods.start(rank));
        pods.assert_members(&[]);
        pods
    }

    fn start(&mut self, rank: usize) {
        let host = self.network.host();
        if rank == 0 {
            self.network.resolve(&[&format!("10.0.0.{} master", host.number)]);
        }
        self.ranks.push(host.rank(rank, self.size, self.variables));
        self.hosts.push((rank, host));
    }

    fn kill(&mut self, rank: usize) {
        let index = self.hosts.iter().position(|it| it.0 == rank).unwrap();
        drop((self.ranks.remove(index), self.hosts.remove(index)));
    }

    fn host_of(&self, rank: usize) -> &Host {
        &self.hosts.iter().find(|it| it.0 == rank).unwrap().1
    }

    /// Checks that all ranks are in one team, and which of them have joined it.
    #[track_caller]
    fn assert_members(&mut self, joiners: &[usize]) {
        let member = |rank| format!("{rank}{}", if joiners.contains(&rank) { "+" } else { "" });
        assert_team(&mut self.ranks, &Vec::from_iter((0..self.size).map(member)).join(" "));
    }
}

fn await_registrations(holder: &Host, count: usize) {
    let connections = || holder.run("ss -Htn state established sport :7001").lines().count();
    eventually("the ranks wait at the rendezvous", || connections() >= count);
}

/// The replacements come in a random order, before or after the survivors call `recover`.
#[test]
#[ignore = "needs user namespaces"]
fn any_ranks_are_replaced_at_once() {
    with_network(|network| {
        let mut random = fastrand::Rng::with_seed(1);
        for variables in ["", "UNISONO_JOIN=1"] {
            let (mut pods, mut joiners) = (Pods::formed(network, 4, variables), Vec::new());
            for victims in [&[2][..], &[0], &[1], &[0, 3], &[1, 2], &[0, 1, 2], &[0]] {
                let mut victims = victims.to_vec();
                victims.iter().for_each(|&rank| pods.kill(rank));
                random.shuffle(&mut victims);
                let (survivors, early) = (pods.ranks.len(), random.usize(..=victims.len()));
                victims[..early].iter().for_each(|&rank| pods.start(rank));
                tell_all(&mut pods.ranks[..survivors], "recover");
                victims[early..].iter().for_each(|&rank| pods.start(rank));
                joiners.extend(victims);
                pods.assert_members(&joiners);
            }
        }
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn a_team_hears_of_a_restarted_rank_and_grow_takes_it() {
    with_network(|network| {
        for (victim, rest, grown) in [(0, "1 2", "1 2 0+"), (1, "0 2", "0 2 1+")] {
            let mut pods = Pods::formed(network, 3, "");
            pods.kill(victim);
            tell_all(&mut pods.ranks, "recover 0");
            assert_team(&mut pods.ranks, rest);
            tell_all(&mut pods.ranks, "await\ngrow 3");
            pods.start(victim);
            assert_team(&mut pods.ranks[..2], rest);
            assert_team(&mut pods.ranks, grown);
        }
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn no_second_job_forms_while_a_rank_of_the_first_is_left() {
    with_network(|network| {
        for variables in ["", "UNISONO_JOIN=1"] {
            let mut pods = Pods::formed(network, 4, variables);
            [0, 1, 2].into_iter().for_each(|rank| pods.kill(rank));
            [0, 1, 2].into_iter().for_each(|rank| pods.start(rank));
            await_registrations(pods.host_of(0), 2);
            pods.ranks[0].tell("recover");
            pods.assert_members(&[0, 1, 2]);

            // This time the survivors end too, and so the job starts afresh.
            [0, 1].into_iter().for_each(|rank| pods.kill(rank));
            [0, 1].into_iter().for_each(|rank| pods.start(rank));
            await_registrations(pods.host_of(0), 1);
            [2, 3].into_iter().for_each(|rank| pods.kill(rank));
            [2, 3].into_iter().for_each(|rank| pods.start(rank));
            pods.assert_members(&[]);
        }
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn pods_may_lose_power_while_the_job_runs_or_forms() {
    with_network(|network| {
        let mut pods = Pods::formed(network, 3, "UNISONO_TIMEOUT=4s");
        pods.host_of(0).unplug();
        pods.kill(0);
        pods.start(0);
        tell_all(&mut pods.ranks[..2], "recover");
        pods.assert_members(&[0]);

        for victim in [1, 0] {
            (pods.ranks, pods.hosts) = (Vec::new(), Vec::new());
            [0, 1].into_iter().for_each(|rank| pods.start(rank));
            await_registrations(pods.host_of(0), 1);
            std::thread::sleep(std::time::Duration::from_millis(300));
            pods.host_of(victim).unplug();
            pods.kill(victim);
            [victim, 2].into_iter().for_each(|rank| pods.start(rank));
            pods.assert_members(&[]);
        }
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn a_restarted_rank_joins_only_its_own_job_and_takes_only_its_own_rank() {
    with_network(|network| {
        let mut pods = Pods::formed(network, 3, "SLURM_JOB_ID=1");
        pods.kill(2);
        tell_all(&mut pods.ranks, "recover");
        let stray = network.host();
        assert_says(
            stray.rank(2, 3, "SLURM_JOB_ID=2").ends_with(1),
            &["another job", "SLURM_JOB_ID"],
        );
        assert_says(stray.rank(2, 3, "UNISONO_JOB=other").ends_with(1), &["their job"]);
        let twin = stray.rank(1, 3, "SLURM_JOB_ID=1 UNISONO_START_TIMEOUT=1s").ends_with(1);
        assert_says(twin, &["has reached master:7001", "no live process has that rank"]);
        pods.start(2);
        pods.assert_members(&[2]);

        // Another job forms at the rendezvous while this one looks there for its rank 0.
        pods.kill(0);
        tell_all(&mut pods.ranks, "recover");
        let mut others =
            Pods { variables: "SLURM_JOB_ID=2", hosts: Vec::new(), ranks: Vec::new(), ..pods };
        (0..3).for_each(|rank| others.start(rank));
        others.assert_members(&[]);
        pods.start(0);
        pods.assert_members(&[0, 2]);
    });
}

/// Each pod runs two ranks under the launcher, or all ranks share a host and meet without a port.
#[test]
#[ignore = "needs user namespaces"]
fn ranks_that_share_a_host_come_back_too() {
    with_network(|network| {
        let hosts = network.hosts::<2>();
        for variables in ["", "MASTER_ADDR=localhost", "MASTER_ADDR=localhost UNISONO_JOIN=1"] {
            let mut ranks = Vec::from([0, 1, 2].map(|rank| hosts[0].rank(rank, 3, variables)));
            assert_team(&mut ranks, "0 1 2");
            ranks.drain(..2);
            ranks.extend([0, 1].map(|rank| hosts[0].rank(rank, 3, variables)));
            ranks[0].tell("recover");
            assert_team(&mut ranks, "0+ 1+ 2");
        }
        let pod = |number: usize, steps: &str| {
            hosts[number].start(&format!(
                "UNISONO_SECRET=s STEPS={steps} exec unisono run -n 2 --nodes 2 --node-rank {number} \
                 --rendezvous master:7001 rank"
            ))
        };
        let (first, second) = (pod(0, "die"), pod(1, "survive"));
        first.ends_with(137);
        assert_eq!(pod(0, "").ends_with(0).matches("= 0+ 1+ 2 3\n").count(), 2);
        second.ends_with(0);
    });
}

/// Two joiners that a launcher numbers 0 and 1 of 2 look just like a job.
#[test]
#[ignore = "needs user namespaces"]
fn joiners_of_another_launch_form_no_job_of_their_own() {
    with_network(|network| {
        let mut pods = Pods::formed(network, 2, "");
        let first = pods.hosts.pop().unwrap().1;
        pods.ranks.pop();
        let settings =
            "UNISONO_JOIN=1 UNISONO_RENDEZVOUS=master:7001 UNISONO_SECRET=open-sesame STEPS=";
        let nodes = "--nodes 1 --node-rank 0 --rendezvous master:7001";
        let joiners = first.start(&format!("{settings} exec unisono run -n 2 {nodes} rank"));
        await_registrations(&first, 1);
        pods.ranks[0].tell("grow 3");
        assert_says(pods.ranks[0].line_with("= "), &["= 1 ", "0+", "2+"]);
        pods.ranks.pop().unwrap().ends_with(0);
        joiners.ends_with(0);
    });
}
