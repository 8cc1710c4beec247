//! The timeline of `unisono run --trace` and of `Config::trace`.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use assert_cmd::Command;
use assert_cmd::assert::Assert;
use serde_json::Value;
use unisono::{Comm, Config, Reduce};

const UNISONO: &str = env!("CARGO_BIN_EXE_unisono");

fn run(trace: &Path, command: &[&str]) -> Assert {
    let mut launcher = Command::new(UNISONO);
    launcher.args(["run", "-n", "2", "--trace"]).arg(trace).arg("--").args(command);
    launcher.timeout(Duration::from_secs(120)).assert()
}

fn local(size: usize, trace: &Path) -> unisono::Result<Vec<Comm>> {
    let mut config = Config::default();
    config.trace = Some(trace.into());
    Comm::local_with(vec![config; size])
}

#[test]
fn every_call_of_every_rank_begins_and_ends_on_one_clock() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a trace.json");
    let bench = [UNISONO, "bench", "--collectives", "allreduce,sendrecv", "--bytes", "256K"];
    // The second run replaces the first.
    run(&path, &["true"]).success();
    run(&path, &bench).success();

    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let times = |rank: u64, phase: &str, name: &str| -> Vec<f64> {
        let fits = |it: &&Value| it["pid"] == rank && it["ph"] == phase && it["name"] == name;
        events.iter().filter(fits).map(|event| event["ts"].as_f64().unwrap()).collect()
    };
    for rank in [0, 1] {
        assert_eq!(times(rank, "M", "process_name").len(), 1);
        let (starts, ends) = (times(rank, "B", "allreduce"), times(1 - rank, "E", "allreduce"));
        assert!(!starts.is_empty() && starts.len() == ends.len());
        assert!(starts.iter().zip(ends).all(|(&start, end)| start <= end), "an end before a start");
        let messages = ["b", "e"].map(|phase| times(rank, phase, "sendrecv").len());
        assert!(messages[0] > 0 && messages[0] == messages[1]);
    }
    let tracks: HashMap<_, _> = events.iter().map(|it| (&it["tid"], &it["pid"])).collect();
    assert!(events.iter().all(|it| it["tid"].is_null() || *tracks[&it["tid"]] == it["pid"]));
}

#[test]
fn a_stuck_call_is_there_at_once_and_a_reason_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let read = || -> Vec<Value> {
        let text = std::fs::read_to_string(&path).unwrap() + "{}]";
        serde_json::from_str(&text).unwrap()
    };
    let mut comms = local(2, &path).unwrap();
    let stuck = comms[0].allreduce(vec![1f32; 3], Reduce::Sum);
    let call = read().iter().find(|it| it["ph"] == "B").unwrap()["args"]["call"].to_string();
    assert!(call.contains("allreduce(3 × f32, ") && call.contains("tests/trace.rs"), "{call}");

    let reason = "\"}},\n] \\ \u{7} 💥";
    comms[0].abort_handle().abort(reason);
    let error = stuck.wait().unwrap_err().to_string();
    assert!(read().iter().any(|it| it["args"]["error"] == *error), "{error}");
}

#[test]
fn other_files_are_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let [notes, finished] = ["data.json", "old.json"].map(|name| folder.path().join(name));
    std::fs::write(&notes, "[\n  1,\n  2\n]").unwrap();
    run(&finished, &["true"]).success();
    for path in [&notes, &finished, &folder.path().join("missing/trace.json")] {
        let before = std::fs::read(path).ok();
        let error = local(1, path).unwrap_err().to_string();
        assert!(
            error.contains("UNISONO_TRACE") && error.contains(path.to_str().unwrap()),
            "{error}"
        );
        assert_eq!(std::fs::read(path).ok(), before);
    }
    let refusal = run(&notes, &["true"]).failure();
    assert!(String::from_utf8_lossy(&refusal.get_output().stderr).contains("other than a trace"));
    assert_eq!(std::fs::read(notes).unwrap(), b"[\n  1,\n  2\n]");
}
