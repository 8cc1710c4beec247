use strum::IntoEnumIterator;

use super::HierarchyForm::*;
use super::*;
use crate::call::Collective::*;

fn rules(text: &str) -> Rules {
    text.parse().unwrap_or_else(|error| panic!("{error}"))
}

impl Rules {
    /// The selection for a team that does not divide.
    fn choose(
        &self,
        collective: Collective,
        bytes: usize,
        size: usize,
        place: Place,
    ) -> Implementation {
        let query = Query {
            device: (place == Place::Device).then(Default::default),
            ..Query::new(collective, bytes)
        };
        let shares_memory = place == Place::SameHost;
        select(self, &query, &Topology { size, shares_memory, ..Topology::default() })
    }

    /// The form of the hierarchy, if the selection is one.
    fn form(&self, query: Query, topology: Topology) -> Option<HierarchyForm> {
        match select(self, &query, &topology) {
            Implementation::Hierarchy(form, _) => Some(form),
            _ => None,
        }
    }
}

fn hosts(parts: usize, smallest: usize) -> Topology {
    let division = Some(Division { parts, smallest, largest: smallest });
    Topology { size: parts * smallest, division, ..Topology::default() }
}

#[test]
fn the_first_fitting_rule_decides() {
    let rules = rules(
        "allreduce,place=device=nccl; allreduce,bytes=..1K=shared_memory;
         allreduce,bytes=1K..=2K,ranks=4=knomial(radix=2); allreduce,ranks=..8=ring",
    );
    let choose = |bytes, ranks, place| rules.choose(Allreduce, bytes, ranks, place).to_string();
    assert_eq!(choose(1024, 4, Place::Device), "nccl");
    assert_eq!(choose(1023, 4, Place::SameHost), "shared_memory");
    assert_eq!(choose(1023, 4, Place::Network), "ring");
    assert_eq!(choose(1024, 4, Place::SameHost), "knomial(radix=2)");
    assert_eq!(choose(2048, 4, Place::Network), "knomial(radix=2)");
    assert_eq!(choose(2049, 4, Place::Network), "ring");
    assert_eq!(choose(1024, 5, Place::Network), "ring");
    assert_eq!(choose(1024, 9, Place::Network), "knomial(radix=16)");
    assert_eq!(rules.choose(Broadcast, 0, 4, Place::SameHost), Implementation::SHARED_MEMORY);
}

/// `unisono tune` of release 0.1.0 wrote this file. Users keep theirs, so it must never be changed.
#[test]
fn every_rule_of_a_tuning_file_of_version_1_still_decides() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/src/select/rules/version-1.tuning");
    let rules = Rules::from_file(path).unwrap();
    let choices = |collective| {
        let choose = |bytes| select(&rules, &Query::new(collective, bytes), &hosts(2, 2));
        [256, 1024, 4096, 16384].map(|bytes| choose(bytes).to_string()).join(" ")
    };
    assert_eq!(
        choices(Allreduce),
        "knomial(radix=2) knomial(radix=8) hierarchy_spread hierarchy_leader"
    );
    assert_eq!(
        choices(Reduce),
        "knomial knomial(radix=8) scatter_gather(radix=4) hierarchy_leader"
    );
    assert_eq!(choices(Allgather), "hierarchy_leader pairwise pairwise hierarchy");
    assert_eq!(rules.shm_sizes(Alltoall, 3).in_place, Some(512 << 10));
}

#[test]
fn the_defaults_offer_only_what_a_collective_has() {
    let powers = |bits| (0..bits).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    for collective in Collective::iter() {
        for (bytes, ranks) in powers(33).flat_map(|bytes| powers(13).map(move |n| (bytes, n))) {
            let choose = |place| Rules::default().choose(collective, bytes, ranks, place);
            assert_eq!(choose(Place::SameHost), Implementation::SHARED_MEMORY);
            assert_eq!(choose(Place::Device), Implementation::Nccl);
            let Implementation::Messages(algorithm) = choose(Place::Network) else {
                panic!("no messages")
            };
            assert!(Method::all_for(collective).contains(&algorithm.method));
            let is_chain = matches!(
                (collective, algorithm.method),
                (Allreduce, Method::Ring) | (Scan | ExclusiveScan, Method::Linear)
            );
            assert!(!is_chain);
        }
    }
}

#[test]
fn spelling_does_not_matter() {
    let canonical = "allreduce=ring; broadcast,bytes=0..64M=knomial(radix=8)";
    for text in [
        canonical,
        " AllReduce = RING ;; Broadcast , Bytes = ..64MiB = Knomial ( Radix = 8 ) ; ",
        "allreduce=ring\r\n\r\n\tbroadcast,bytes=0..64 MB=knomial(radix=8)\r\n",
        "allreduce=\n ring\nbroadcast,\n bytes=..=67108863\n = knomial(\n radix=8,\n)",
    ] {
        assert_eq!(rules(text).to_string(), canonical);
    }
    assert_eq!(rules(" \r\n;"), Rules::default());
}

#[test]
fn a_link_is_read_as_people_write_it() {
    for text in [
        "link(latency=50us,bandwidth=2500Mbit/s)",
        "Link = (Bandwidth = 2.5 Gbps, Latency = 0.05 ms)",
        "link(bandwidth=2.5gbit); link(latency=50µs, bandwidth=1gbit)",
    ] {
        assert_eq!(rules(text).to_string(), "link(latency=50us,bandwidth=2500Mbit/s)");
    }
    let link = rules("link(latency=2ms)").link(Interface::Ethernet(1000).link());
    assert_eq!(link.to_string(), "link(latency=2ms,overhead=5us,bandwidth=1Gbit/s)");
}

#[test]
fn a_team_takes_the_worst_figures_of_its_interfaces_in_any_order() {
    let all = [Interface::Rdma(100_000), Interface::Ethernet(1000), Interface::Unknown];
    let link = Link::among(all.into_iter());
    assert_eq!(link, Link::among(all.into_iter().rev()));
    assert_eq!(link.to_string(), "link(latency=100us,overhead=5us,bandwidth=1Gbit/s)");
    assert_eq!(Link::among([].into_iter()), Link::UNKNOWN);
}

#[test]
fn delay_favours_few_steps_and_a_slow_link_few_bytes() {
    let choose = |text: &str| {
        let link = rules(text).link(Link::UNKNOWN);
        let topology = Topology { size: 8, link, ..Topology::default() };
        select(&Rules::default(), &Query::new(Allreduce, 64 << 10), &topology).to_string()
    };
    assert_eq!(choose("link(latency=20ms)"), "knomial(radix=8)");
    assert_eq!(choose("link(bandwidth=100Mbit/s)"), "scatter_allgather");
    assert_eq!(choose("link(latency=1us,overhead=20us)"), "scatter_allgather(radix=2)");
}

#[test]
fn two_ranks_swap_whole_vectors_while_those_stay_in_the_cache() {
    let topology = Topology { size: 2, link: Link::LOOPBACK, ..Topology::default() };
    let choose = |bytes| select(&Rules::default(), &Query::new(Allreduce, bytes), &topology);
    assert!(choose(256 << 10).to_string().starts_with("knomial"));
    assert!(choose(512 << 10).to_string().starts_with("scatter_allgather"));
}

#[test]
fn a_long_call_sends_less_at_once_only_where_it_would_overflow_the_switch() {
    let choose = |collective, bytes, topology| {
        select(&Rules::default(), &Query::new(collective, bytes), &topology).to_string()
    };
    let flat = |size, link| Topology { size, link, ..Topology::default() };
    let fast = Interface::Ethernet(100_000).link();
    assert_eq!(choose(Alltoall, 4 << 20, hosts(4, 4)), "pairwise(window=4)");
    assert_eq!(choose(Alltoall, 4 << 20, Topology { link: fast, ..hosts(4, 4) }), "pairwise");
    assert_eq!(
        choose(Allreduce, 4 << 20, flat(16, Link::UNKNOWN)),
        "scatter_allgather(segment=64K)"
    );
    assert_eq!(choose(Allreduce, 1 << 20, flat(16, Link::UNKNOWN)), "scatter_allgather");
    let slices = |link| [4 << 20, 32 << 20].map(|bytes| hierarchy_slice(link, bytes, 4) >> 10);
    assert_eq!([Link::UNKNOWN, fast].map(slices), [[64, 256], [256, 256]]);
}

#[test]
fn canonical_text_parses_back() {
    let mut texts = vec![
        "alltoall,bytes=1000..,ranks=4,place=network=pairwise(window=all,direction=down)".into(),
        "reduce,bytes=1G,ranks=2..9,place=same_host=scatter_gather(radix=all,segment=1536)".into(),
        "link(latency=20ms,overhead=0ms,bandwidth=2500Mbit/s); reduce=relay(segment=64K)".into(),
        "barrier,bytes=0=shared_memory; alltoall_in_place=shift(window=1,segment=2M)".into(),
    ];
    for collective in Collective::iter() {
        texts.extend(Method::all_for(collective).iter().map(|it| format!("{collective}={it}")));
    }
    for text in texts {
        assert_eq!(rules(&text).to_string(), text);
    }
}

#[test]
fn errors_say_what_would_be_right() {
    for (text, advice) in [
        ("allreduce", "such as `allreduce=ring`"),
        ("allreduce=ring,broadcast=linear", "put semicolons between rules"),
        ("allreduse=ring", "choose from barrier, fanin,"),
        (
            "allreduce=bruck",
            "choose from knomial, ring, scatter_allgather, hierarchy_leader, hierarchy, hierarchy_spread, shared_memory, nccl",
        ),
        ("allreduce=", "choose from knomial,"),
        ("allreduce=ring(radix=2)", "choose from segment"),
        ("allgather=ring(radix=2)", "takes no parameters"),
        ("allgather=nccl(radix=2)", "takes no parameters"),
        ("allreduce=shared_memory(radix=2)", "choose from slices, in_place, segment"),
        ("gather=shared_memory(in_place=0)", "choose from segment"),
        ("gatherv=shared_memory(segment=64)", "takes no parameters"),
        ("allreduce=knomial(radix=1)", "at least 2"),
        ("allreduce=knomial(radix=-3)", "a whole number or `all`"),
        ("allreduce=knomial(radix=2", "should end in `)`"),
        ("allreduce=knomial(4)", "as `name=value`"),
        ("allreduce=knomial(radix=2,radix=3)", "appears twice"),
        ("allreduce=ring(segment=0)", "at least 1"),
        ("alltoall=pairwise(window=0)", "at least 1"),
        ("alltoall=pairwise(direction=left)", "choose from up, down"),
        ("allreduce,size=4=ring", "choose from bytes, ranks, place"),
        ("allreduce,bytes=4q=ring", "such as 512, 64K or 4MiB"),
        ("allreduce,bytes=99999e=ring", "such as 512, 64K or 4MiB"),
        ("allreduce,ranks=4..4=ring", "is empty"),
        ("link=1gbit", "write it as `link(latency=2ms, bandwidth=1Gbit/s)`"),
        ("link(delay=2ms)", "choose from latency, overhead, bandwidth"),
        ("link(latency=2)", "write it as 50us or 2ms"),
        ("link(latency=2h)", "up to a minute"),
        ("link(bandwidth=1gb/s)", "write it in bits"),
        ("link(bandwidth=0mbit)", "write it in bits"),
        ("link(bandwidth=1000)", "write it in bits"),
        ("allreduce,place=gpu=ring", "choose from same_host, network, device"),
        ("allreduce,place=network=nccl", "does not work at place=network"),
    ] {
        let error = format!("barrier=knomial;{text}").parse::<Rules>().unwrap_err().to_string();
        assert!(error.contains(text) && error.contains(advice), "{error}");
    }
}

#[test]
fn the_hierarchy_is_the_default_unless_a_flat_algorithm_is_named() {
    let text = "reduce=linear; broadcast,bytes=..1M=hierarchy_leader; broadcast=linear";
    let rules: Rules = text.parse().unwrap();
    let form = |collective, bytes| rules.form(Query::new(collective, bytes), hosts(2, 4));
    assert_eq!(
        [form(Allreduce, 64), form(Allreduce, 1 << 20)],
        [Some(SingleLeader), Some(MultiLeader)]
    );
    assert_eq!([form(Broadcast, 1 << 19), form(Broadcast, 1 << 20)], [Some(SingleLeader), None]);
    assert_eq!([form(Reduce, 64), form(Alltoall, 1 << 20)], [None, None]);
    assert_eq!(rules.choose(Broadcast, 64, 2, Place::Network).to_string(), "linear");
}

#[test]
fn a_host_is_divided_for_long_calls_but_keeps_its_one_fold_unless_a_rule_asks() {
    let form = |text: &str, collective, bytes, smallest, is_whole_team: bool| {
        let domains = hosts(2, smallest);
        let topology = Topology { size: 16, shares_memory: true, ..domains };
        let topology = Topology { is_subgroup: !is_whole_team, ..topology };
        rules(text).form(Query::new(collective, bytes), topology)
    };
    assert_eq!(form("", Broadcast, 1 << 20, 4, true), Some(MultiLeader));
    assert_eq!(form("", Broadcast, 1 << 19, 4, true), None);
    assert_eq!(form("", Broadcast, 1 << 20, 3, true), None);
    assert_eq!(form("", ReduceScatterv, 1 << 20, 4, false), Some(MultiLeader));
    assert_eq!(form("", Allreduce, 1 << 20, 4, true), None);
    assert_eq!(
        form("allreduce,place=same_host=hierarchy", Allreduce, 8, 2, true),
        Some(MultiLeader)
    );
}

#[test]
fn a_call_stays_flat_if_its_operator_rules_the_hierarchy_out() {
    let (rules, sum) = (rules("allreduce=hierarchy"), Query::new(Allreduce, 1 << 20));
    let mean = Query { is_mean: true, ..sum };
    let uneven = |parts| {
        let division = Some(Division { parts, smallest: 2, largest: 4 });
        Topology { size: 3 * parts, division, ..Topology::default() }
    };
    assert_eq!(rules.form(sum.reproducible(true), hosts(2, 4)), None);
    assert_eq!([64, 65].map(|it| rules.form(mean, uneven(it))), [Some(MultiLeader), None]);
    assert_eq!([sum, mean].map(|it| rules.form(it, hosts(65, 2))), [Some(MultiLeader); 2]);
}

#[test]
fn ucc_gets_only_what_it_can_run_and_leaves_the_rest_to_later_rules() {
    let (rules, sum) = (rules("allreduce=ucc; allreduce,ranks=4=ring"), Query::new(Allreduce, 64));
    let flat = Topology { size: 4, ..Topology::default() };
    assert_eq!(select(&rules, &sum, &flat), Implementation::Ucc);
    assert_eq!(select(&rules, &Query { suits_ucc: false, ..sum }, &flat).to_string(), "ring");
    assert_eq!(select(&rules, &sum, &hosts(2, 2)), Implementation::Ucc);
    assert_eq!(
        select(&rules, &sum, &hosts(3, 3)),
        Implementation::Hierarchy(SingleLeader, InterHost::Ucc)
    );
    assert_eq!(rules.choose(Allreduce, 64, 8, Place::SameHost), Implementation::SHARED_MEMORY);
}

#[test]
fn the_fast_path_takes_only_calls_for_which_shared_memory_is_selected() {
    let topology = Topology { shares_memory: true, ..hosts(2, 8) };
    let caches = Caches { level_2: 1 << 20, victim: 32 << 20 };
    let host = ShmHost { ranks: topology.size, caches, is_crowded: false };
    for text in ["", "allreduce,bytes=1K..=ring", "broadcast,bytes=8=hierarchy", "scan=nccl"] {
        let rules = rules(text);
        for collective in Collective::iter() {
            let limit = shm_thresholds(&rules, collective, host).fast_path;
            assert!(limit > 0 || text.starts_with(&format!("{collective},")), "{collective}");
            for bytes in rules.bounds().into_iter().filter(|&bytes| bytes < limit) {
                let chosen = select(&rules, &Query::new(collective, bytes), &topology);
                assert_eq!(
                    chosen,
                    Implementation::SHARED_MEMORY,
                    "{collective} of {bytes} with {text:?}"
                );
            }
        }
    }
}
