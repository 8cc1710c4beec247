//! No process outlives its job.

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::*;

/// Prints three ids: a rank's, its child's, and that of a child in another session.
const FAMILY: &str = "echo $$; sleep 600 & echo $!; setsid sleep 600 & echo $!";

#[test]
fn none_outlive_a_job_that_succeeds() {
    let mut launched = start(&mut job("-n 2", FAMILY));
    let pids = launched.pids(6);
    assert_eq!(launched.status(), 0);
    assert!(!pids.into_iter().any(exists));
}

#[test]
fn none_outlive_a_killed_launcher() {
    let mut launched = start(&mut job("-n 2", &format!("trap '' TERM; {FAMILY}; wait")));
    let pids = launched.pids(6);
    kill_process_group(Pid::from_child(&launched.child), Signal::KILL).unwrap();
    pids.into_iter().for_each(await_exit);
}

#[test]
fn none_outlive_a_killed_supervisor() {
    let mut launched = start(&mut job("-n 1", &format!("{FAMILY}; echo $PPID; wait")));
    let pids = launched.pids(4);
    kill_process(pids[3], Signal::KILL).unwrap();
    assert!(launched.end().stderr.contains("supervisor was killed by SIGKILL"));
    assert!(!pids.into_iter().any(exists));
}

#[test]
fn the_child_of_a_wrapper_has_time_to_clean_up() {
    let script = "(trap 'hold; echo clean; exit' TERM; sleep 600 & echo $$; wait) & wait";
    let mut launched = start(&mut job("-n 1 --grace 1m", script));
    launched.line();
    launched.signal(Signal::TERM);
    read_until(launched.child.stderr.as_mut().unwrap(), "SIGTERM\n");
    let _fifo = launched.release();
    assert_eq!(launched.line(), "clean");
}
