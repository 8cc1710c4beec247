//! What a rank is started with.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use crate::support::*;

#[test]
fn ranks_know_their_numbers() {
    let ended = run("-n 2", "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE");
    assert_eq!(ended.sorted(), ["0 2 0 2", "1 2 1 2"]);
    assert_eq!((ended.status, &*ended.stderr), (0, ""));
}

#[test]
fn each_job_has_one_fresh_id() {
    let ids = [(); 2]
        .map(|()| start(job("-n 2", "echo $UNISONO_JOB").env("UNISONO_JOB", "old")).lines(2));
    assert!(ids[0][0] == ids[0][1] && ids[0][0] != ids[1][0], "{ids:?}");
}

#[test]
fn nccl_stays_on_loopback_unless_the_user_decides() {
    let mut job = job("-n 1", "echo $NCCL_SOCKET_IFNAME $NCCL_RAS_ENABLE");
    job.env_remove("NCCL_SOCKET_IFNAME").env_remove("NCCL_RAS_ENABLE");
    assert_eq!(start(&mut job).line(), "lo 0");
    assert_eq!(start(job.env("NCCL_RAS_ENABLE", "1")).line(), "lo 1");
}

#[test]
fn ucx_gets_its_shared_memory_only_where_no_rank_outlives_a_kill() {
    for (options, transport, expected) in [
        ("-n 1", "ucx", "all"),
        ("-n 1 --keep-going", "ucx", ""),
        ("-n 1 --restarts 1", "ucx", ""),
        ("-n 1", "auto", ""),
    ] {
        let mut job = job(options, "echo $UCX_TLS");
        job.env_remove("UCX_TLS").env("UNISONO_TRANSPORT", transport);
        assert_eq!(start(&mut job).line(), expected, "{options} {transport}");
    }
}

#[test]
fn ranks_are_bound_if_cpus_suffice() {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let masks = |options: String| {
        let ended = run(&options, "grep Cpus_allowed_list /proc/self/status");
        BTreeSet::from_iter(ended.sorted()).len()
    };
    assert_eq!(masks(format!("-n {cpus}")), cpus);
    assert_eq!(masks(format!("-n {cpus} --bind none")), 1);
    assert_eq!(masks(format!("-n {}", cpus + 1)), 1);
}

#[test]
fn arguments_arrive_untouched() {
    let arguments = [&b"$HOME *"[..], b"", b"--", b"-n", b"\xff"].map(OsStr::from_bytes);
    let ended = start(job("-n 1", r#"printf '%s|' "$@""#).arg("sh").args(arguments)).end();
    assert_eq!(ended.stdout, b"$HOME *||--|-n|\xff|");
}

#[test]
fn bad_input_is_explained() {
    for (script, status, message) in [
        ("$0 run -n 0 -- true", 2, "1..=4096"),
        ("$0 run -n 1000000 -- true", 2, "1..=4096"),
        ("$0 run -n 2", 2, "required arguments"),
        ("$0 run -n 2 -- ./missing", 127, "cannot start `./missing`"),
        ("touch text; $0 run -n 2 -- ./text", 126, "executable"),
        ("ulimit -n 64; $0 run -n 50 -- true", 1, "hard limit is 64"),
        ("$0 run -n 2 -- yes > /dev/full", 1, "cannot write the job's output"),
    ] {
        let ended = start(&mut shell(script)).end();
        assert_eq!(ended.status, status, "{script}");
        assert_eq!(ended.stderr.matches(message).count(), 1, "{script}: {}", ended.stderr);
    }
}

#[test]
fn the_descriptor_limit_is_raised() {
    let ended = start(&mut shell("ulimit -Sn 64; $0 run -n 100 -- echo here")).end();
    assert_eq!((ended.status, ended.sorted()), (0, vec!["here"; 100]));
}

#[test]
fn only_rank_zero_reads_stdin() {
    let mut launched = start(&mut job("-n 2", r#"echo "$RANK:$(cat)""#));
    assert_eq!(launched.line(), "1:");
    launched.child.stdin.as_ref().unwrap().write_all(b"input").unwrap();
    assert_eq!(launched.end().stdout, b"0:input\n");
}
