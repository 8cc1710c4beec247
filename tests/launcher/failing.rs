//! How a job ends when a rank fails.

use std::fs;

use crate::support::*;

#[test]
fn the_others_report_and_are_terminated() {
    let script = "[ $RANK = 1 ] && { hold; exit 7; }
        trap 'echo terminated; exit 1' TERM; echo > fifo; idle";
    let ended = run("-n 2", script);
    assert_eq!((ended.status, ended.sorted()), (7, vec!["terminated"]));
    assert_eq!(ended.stderr, "unisono: rank 1 exited with status 7\n");
}

#[test]
fn stopped_and_stubborn_ranks_are_ended() {
    let script = "case $RANK in
        0) hold; exit 3;;
        1) trap 'echo continued; exit' TERM; echo $$; kill -STOP $$;;
        2) trap '' TERM; echo $$; idle;;
    esac";
    let mut launched = start(&mut job("-n 3 --grace 2s", script));
    let pids = launched.pids(2);
    let _fifo = launched.release();
    let ended = launched.end();
    assert_eq!((ended.status, ended.sorted()), (3, vec!["continued"]));
    assert!(!pids.into_iter().any(exists));
}

#[test]
fn the_cause_is_reported_and_not_its_effects() {
    for (death, status, message) in
        [("kill -KILL $$", 137, "was killed by SIGKILL"), ("exit 5", 5, "exited with status 5")]
    {
        // The peers watch a FIFO that only rank 2 writes, as they would watch its socket.
        let script = format!(
            "if [ $RANK = 2 ]; then exec 3> fifo; echo; read _ < go; {death}; fi
            exec 3< fifo; echo; read _ <&3; exit 1"
        );
        for _ in 0..25 {
            let mut launched =
                start(shell(r#"mkfifo go; exec $0 run -n 4 -- sh -c "$1""#).arg(&script));
            launched.lines(4);
            fs::write(launched.directory.path().join("go"), "\n").unwrap();
            let ended = launched.end();
            assert_eq!(ended.stderr, format!("unisono: rank 2 {message}\n"));
            assert_eq!(ended.status, status);
        }
    }
}

#[test]
fn keep_going_lets_the_others_finish() {
    let script = "[ $RANK = 1 ] && exit 4; hold; echo finished; exit 9";
    let mut launched = start(&mut job("-n 2 --keep-going", script));
    let report = read_until(launched.child.stderr.as_mut().unwrap(), "\n");
    assert_eq!(report, "unisono: rank 1 exited with status 4\n");
    // Outlast another job, which takes as long as ending this one would.
    assert_eq!(run("-n 2", "[ $RANK = 1 ] && exit 1; idle").status, 1);
    let _fifo = launched.release();
    let ended = launched.end();
    assert_eq!((ended.status, ended.sorted(), &*ended.stderr), (4, vec!["finished"], ""));
}
