//! `unisono doctor`, `bench` and `tune`, run as users run them.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;

struct Run {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

/// Runs `unisono` with these words, and with no variables but these and the loader's.
fn unisono(variables: &[(&str, &str)], words: &str) -> Run {
    let loader =
        std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH" || name == "CONDA_PREFIX");
    let program = Path::new(env!("CARGO_BIN_EXE_unisono"));
    let output = assert_cmd::Command::new(program)
        .current_dir(program.parent().unwrap())
        .env_clear()
        .envs(loader)
        .env("UCX_NET_DEVICES", "lo")
        .envs(variables.iter().copied())
        .args(words.split_whitespace())
        .timeout(Duration::from_secs(180))
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    println!("{variables:?} unisono {words}: {}\n{stdout}{stderr}", output.status);
    Run { status: output.status.code(), stdout, stderr }
}

impl Run {
    #[track_caller]
    fn exits(self, status: i32) -> Run {
        assert_eq!(self.status, Some(status));
        self
    }

    /// The rest of the row that starts with `name`, in the section whose heading has `heading`.
    #[track_caller]
    fn row(&self, heading: &str, name: &str) -> &str {
        let has_heading = |section: &&str| section.lines().next().unwrap().contains(heading);
        let section = self.stdout.split("\n\n").find(has_heading).expect(heading);
        let start = format!("  {name} ");
        section.lines().find_map(|row| row.strip_prefix(&start)).expect(name).trim()
    }

    fn words(&self) -> Vec<Vec<&str>> {
        self.stdout.lines().map(|line| line.split_whitespace().collect()).collect()
    }
}

#[test]
fn doctor_describes_the_host() {
    let run = unisono(&[], "doctor").exits(0);
    assert!(run.row("Host", "layout").contains("CPU"));
    assert!(run.row("Backends", "shared memory").contains("reducing with"));
    assert!(run.row("Backends", "UCX").starts_with("1."));
    assert!(run.row("Launcher", "detected").starts_with("none"));
    assert_eq!(run.row("Settings", "UNISONO_TIMEOUT"), "30s (default)");
    assert_eq!(run.row("on one host", "every collective"), "shared_memory");
    assert!(run.row("over the network", "allreduce").starts_with("knomial"));
    assert!(run.stdout.ends_with("No problems found\n"));
}

#[test]
fn doctor_follows_the_rules_to_the_byte_and_the_rank() {
    let rules = [("UNISONO_ALGORITHMS", "allreduce, bytes=100..3K, ranks=5 = ring")];
    let run = unisono(&rules, "doctor -n 5").exits(0);
    let expected = "shared_memory; from 100 ring; from 3K shared_memory";
    assert_eq!(run.row("team of 5 on one host", "allreduce"), expected);
    let run = unisono(&rules, "doctor -n 6").exits(0);
    assert_eq!(run.row("team of 6 on one host", "every collective"), "shared_memory");
}

#[test]
fn doctor_shows_where_a_call_runs_in_levels() {
    let run = unisono(&[("UNISONO_ALGORITHMS", "allreduce=hierarchy")], "doctor").exits(0);
    assert_eq!(run.row("on two hosts", "allreduce"), "hierarchy");
    let on_one_host = "hierarchy if ranks span sockets, NUMA nodes or caches, else shared_memory";
    assert_eq!(run.row("on one host", "allreduce"), on_one_host);
    assert!(run.row("one rank a host", "allreduce").starts_with("knomial"));
    let run = unisono(&[], "doctor").exits(0);
    let on_two_hosts = run.row("on two hosts", "allreduce");
    assert!(on_two_hosts.starts_with("hierarchy_leader; ") && on_two_hosts.ends_with(" hierarchy"));
}

#[test]
fn doctor_shows_the_link_and_the_choices_that_follow_from_it() {
    let run = unisono(&[("UNISONO_NETWORK", "lo")], "doctor -n 8").exits(0);
    assert_eq!(run.row("Link", "interface"), "loopback");
    assert!(run.row("Link", "model").starts_with("link(latency=2us,overhead=5us,"));
    assert!(run.row("over the network", "allreduce").starts_with("knomial(radix=2); "));
    let rules = ("UNISONO_ALGORITHMS", "link(latency=20ms, bandwidth=1Gbit/s)");
    let run = unisono(&[("UNISONO_NETWORK", "lo"), rules], "doctor -n 8").exits(0);
    let model = "link(latency=20ms,overhead=5us,bandwidth=1Gbit/s), as the rules set it";
    assert_eq!(run.row("Link", "model"), model);
    assert!(run.row("over the network", "allreduce").starts_with("knomial(radix=8); "));
}

#[test]
fn doctor_knows_which_settings_change_the_choice() {
    let run = unisono(&[("UNISONO_TRANSPORT", "ucx"), ("UNISONO_REPRODUCIBLE", "yes")], "doctor");
    assert_eq!(run.exits(0).row("on one host", "reduce"), "linear");
}

#[test]
fn doctor_reports_every_bad_setting_and_goes_on() {
    let variables = [
        ("UNISONO_TIMEOUT", "soon"),
        ("UNISONO_DEADLIN", "1h"),
        ("UNISONO_MAX_MESSAGE", "1K"),
        ("UNISONO_UCX_LIBRARY", "/no/such/libucp.so"),
        ("RANK", "1"),
    ];
    let run = unisono(&variables, "doctor").exits(1);
    assert!(run.row("Problems", "UNISONO_TIMEOUT:").contains("write a time with its unit"));
    assert!(run.row("Problems", "UNISONO_DEADLIN:").contains("Did you mean UNISONO_DEADLINE?"));
    assert!(run.row("Problems", "UCX").contains("Install UCX"));
    assert!(run.row("Problems", "WORLD_SIZE:").contains("Set both or neither"));
    assert_eq!(run.row("Settings", "UNISONO_MAX_MESSAGE"), "1K");
    assert_eq!(run.row("on one host", "every collective"), "shared_memory");
}

#[test]
fn doctor_names_the_launcher_and_hides_the_secret() {
    let variables = [
        ("SLURM_PROCID", "2"),
        ("SLURM_STEP_NUM_TASKS", "3"),
        ("SLURM_JOB_ID", "7"),
        ("UNISONO_SECRET", "hunter2"),
    ];
    let run = unisono(&variables, "doctor --alone").exits(0);
    assert_eq!(run.row("Launcher", "detected"), "srun");
    assert_eq!(run.row("Launcher", "this process"), "rank 2 of 3, on one host");
    assert_eq!(run.row("Settings", "UNISONO_SECRET"), "(hidden)");
    assert!(!run.stdout.contains("hunter2"));
}

#[test]
fn doctor_reads_variables_as_a_file_from_windows_leaves_them() {
    let variables = |port| {
        [
            ("\u{feff}UNISONO_TIMEOUT ", " 2M\r"),
            ("UNISONO_NETWORK", "\"lo\"\r"),
            ("RANK", "'1'\r"),
            ("WORLD_SIZE", "4\r"),
            ("LOCAL_WORLD_SIZE", "2\r"),
            ("MASTER_ADDR", "\"[::1]\"\r"),
            ("MASTER_PORT", port),
        ]
    };
    let run = unisono(&variables("29500\r"), "doctor --alone").exits(0);
    assert_eq!(run.row("Settings", "UNISONO_TIMEOUT"), "2m");
    assert_eq!(run.row("Launcher", "this process"), "rank 1 of 4, meeting at [::1]:29501");
    let run = unisono(&variables("65535"), "doctor --alone").exits(1);
    assert!(run.row("Problems", "MASTER_PORT:").contains("below 65535"));
}

#[test]
fn doctor_knows_that_ucx_between_machines_needs_a_network() {
    let variables = |transport| {
        [
            ("RANK", "0"),
            ("WORLD_SIZE", "2"),
            ("LOCAL_WORLD_SIZE", "1"),
            ("UNISONO_RENDEZVOUS", "localhost:29600"),
            ("UNISONO_TRANSPORT", transport),
            ("UNISONO_SECRET", "between us"),
            ("UCX_NET_DEVICES", ""),
        ]
    };
    unisono(&variables("auto"), "doctor --alone").exits(0);
    let run = unisono(&variables("ucx"), "doctor --alone").exits(1);
    assert!(run.row("Problems", "UNISONO_NETWORK:").contains("no network is named"));
}

#[test]
fn options_take_any_letter_case() {
    unisono(&[], "run -n 1 --bind None --grace 5S -- /bin/true").exits(0);
}

#[test]
fn every_setting_is_documented() {
    let page = include_str!("../docs/settings.md");
    for (name, _) in unisono::Config::default().variables() {
        assert!(page.contains(&format!("| `{name}` |")), "docs/settings.md has no row for {name}");
    }
}

#[test]
fn bench_prints_a_table() {
    let run = unisono(&[], "bench -n 2 --collectives allreduce,barrier --bytes 64,1K").exits(0);
    let words = run.words();
    assert_eq!(words[0], ["collective", "bytes", "µs", "GB/s"]);
    let cases: Vec<_> = words[1..].iter().map(|row| &row[..2]).collect();
    assert_eq!(cases, [["allreduce", "64"], ["allreduce", "1024"], ["barrier", "0"]]);
    assert!(words.iter().all(|row| row.len() == 4));
}

#[test]
fn bench_prints_plain_lines_for_every_collective() {
    let run = unisono(&[], "bench -n 3 --collectives all --bytes 1K --type bf16 --format plain");
    let run = run.exits(0);
    let words = run.words();
    assert!(words.iter().all(|row| row.len() == 3 && row[2].parse::<f64>().unwrap().is_finite()));
    for name in ["allreduce", "alltoallv", "exclusive_scan", "sendrecv", "fanin", "split"] {
        assert_eq!(words.iter().filter(|row| row[0] == name).count(), 1, "{name}");
    }
}

#[test]
fn bench_prints_json_for_each_kind_of_buffer_on_both_transports() {
    for (buffer, runtime) in [("shared", "tokio"), ("vec", "multi-thread"), ("slice", "wait")] {
        for transport in ["auto", "ucx"] {
            let words = format!(
                "bench -n 2 --collectives alltoall --bytes 4KiB --format json \
                 --buffer {buffer} --runtime {runtime}"
            );
            let run = unisono(&[("UNISONO_TRANSPORT", transport)], &words).exits(0);
            let row: Value = serde_json::from_str(&run.stdout).unwrap();
            assert!(row["collective"] == "alltoall" && row["buffer"] == buffer);
            assert!(row["bytes"] == 4096 && row["ranks"] == 2 && row["microseconds"].is_f64());
        }
    }
}

#[test]
fn bench_is_one_rank_under_a_launcher() {
    let words = "bench --collectives barrier --format json";
    let ranks = |run: Run| serde_json::from_str::<Value>(&run.stdout).unwrap()["ranks"].clone();
    assert_eq!(ranks(unisono(&[], words).exits(0)), 1);
    let launched = format!("run -n 2 -- ./unisono {words}");
    assert_eq!(ranks(unisono(&[], &launched).exits(0)), 2);
}

#[test]
fn bad_input_is_named_with_the_remedy() {
    for (words, status, message) in [
        ("doctor -n 0", 2, "0 is not in 1..="),
        ("bench --collectives alreduce", 2, "a similar value exists: 'allreduce'"),
        ("bench --bytes lots", 2, "write a size such as"),
        ("run -n 1 --grace 5 /bin/true", 2, "write a time with its unit"),
        ("bench --buffer disk", 2, "shared, vec, slice"),
        ("bench --format xml", 2, "table, plain, json"),
        ("bench -n 0", 1, "a job has 1 to"),
        ("bench -n 2 --bytes 1000T --buffer vec", 1, "more memory than this machine has"),
    ] {
        assert!(unisono(&[], words).exits(status).stderr.contains(message), "{message}");
    }
    let run = unisono(&[("UNISONO_TRANSPORT", "udp")], "bench -n 2").exits(1);
    assert!(run.stderr.contains("write auto or ucx"));
}

#[test]
fn the_source_of_an_error_is_not_printed_twice() {
    let run = unisono(&[("UNISONO_TUNING", "/no/such/file")], "bench").exits(1);
    assert_eq!(run.stderr.matches("No such file").count(), 1);
}

#[test]
fn bench_checks_skewed_counts_other_types_threads_and_calls_in_flight() {
    let v_forms = "allgatherv,reduce_scatterv,alltoallv,gatherv,scatterv";
    for (options, lines) in [
        (format!("--skew --type i32 --collectives {v_forms}"), 5),
        ("--local --in-flight 4 --type f16 --buffer slice --collectives allreduce,scan".into(), 2),
    ] {
        let run = unisono(&[], &format!("bench -n 3 --bytes 1002 --format plain {options}"));
        assert_eq!(run.exits(0).words().len(), lines);
    }
}

#[test]
fn tune_writes_rules_that_jobs_use_and_keeps_the_rest_of_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my.tuning").display().to_string();
    let tune = |variables, up_to| {
        unisono(variables, &format!("tune -n 2 --collectives allreduce --up-to {up_to} -o {path}"))
    };
    assert!(tune(&[], "1K").exits(0).stdout.contains(&format!("UNISONO_TUNING={path}")));
    let mine = "allreduce,bytes=2G..,ranks=2,place=network = ring # mine\r\nbroadcast,ranks=4 = linear\r\n";
    let stale = "allreduce,bytes=1G..2G,ranks=2,place=network = ring # tuned\n";
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap() + mine + stale).unwrap();
    tune(&[("UNISONO_TRANSPORT", "ucx")], "256").exits(0);
    let text = std::fs::read_to_string(&path).unwrap();
    assert!(text.contains(mine) && !text.contains(stale), "{text}");
    let link = text
        .lines()
        .find_map(|it| it.strip_suffix(" # tuned").filter(|it| it.starts_with("link(")));
    let figures = link.unwrap().trim_end_matches(')').split_once(',').unwrap();
    let run = unisono(&[("UNISONO_TUNING", &*path)], "doctor").exits(0);
    assert!(
        run.row("Link", "model").starts_with(figures.0)
            && run.row("Link", "model").contains(figures.1)
    );

    let tuning = [("UNISONO_TUNING", &*path)];
    assert_eq!(unisono(&tuning, "doctor -n 4").exits(0).row("on one host", "broadcast"), "linear");
    unisono(&tuning, "bench -n 2 --collectives allreduce --bytes 512").exits(0);

    let damaged = text.replace("= linear", "= lin");
    std::fs::write(&path, &damaged).unwrap();
    let line = 1 + text.lines().position(|line| line.ends_with("linear")).unwrap();
    for run in [unisono(&tuning, "bench -n 2"), tune(&[], "1K")] {
        assert!(run.exits(1).stderr.contains(&format!("{path}, line {line}: in the rule")));
    }
    assert_eq!(std::fs::read_to_string(&path).unwrap(), damaged);
}
