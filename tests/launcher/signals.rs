//! Signals to the launcher.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::support::*;

#[test]
fn each_reaches_every_rank_once() {
    let script = "for name in INT TERM HUP QUIT USR1; do trap \"echo $name\" $name; done
        trap exit USR2; echo ready; idle";
    let mut launched = start(&mut job("-n 2", script));
    launched.lines(2);
    for (signal, name) in [
        (Signal::INT, "INT"),
        (Signal::TERM, "TERM"),
        (Signal::HUP, "HUP"),
        (Signal::QUIT, "QUIT"),
        (Signal::USR1, "USR1"),
    ] {
        kill_process_group(Pid::from_child(&launched.child), signal).unwrap();
        assert_eq!(launched.lines(2), [name; 2]);
    }
    launched.signal(Signal::USR2);
    assert_eq!(launched.end().stdout, b"");
}

#[test]
fn nohup_is_honoured() {
    let mut launched = start(&mut shell("exec nohup $0 run -n 1 -- sh -c 'echo; exec sleep 600'"));
    launched.line();
    launched.signal(Signal::HUP);
    launched.signal(Signal::TERM);
    assert_eq!(launched.status(), 143);
}

#[test]
fn a_parent_may_leave_sigchld_ignored_or_signals_blocked() {
    for option in ["--ignore-signal=CHLD", "--block-signal"] {
        let run = |script| start(&mut shell(&format!("exec env {option} $0 run -n 2 -- {script}")));
        let ended = run("sleep 0.1").end();
        assert_eq!((ended.status, &*ended.stderr), (0, ""), "{option}");
        assert_eq!(run("sh -c 'exit 3'").end().status, 3, "{option}");
        let mut launched = run("sh -c 'echo; exec sleep 600'");
        launched.lines(2);
        launched.signal(Signal::TERM);
        assert_eq!(launched.status(), 143, "{option}");
    }
}

#[test]
fn the_job_is_suspended_and_resumed_as_one() {
    let mut launched = start(&mut job("-n 2", "echo $$; exec sleep 600"));
    let mut pids = launched.pids(2);
    pids.push(Pid::from_child(&launched.child));
    for (signal, stopped) in [(Signal::TSTP, true), (Signal::CONT, false)].repeat(2) {
        launched.signal(signal);
        pids.iter().for_each(|&pid| await_stopped(pid, stopped));
    }
}

/// The keyboard of a new terminal, and the end that programs read.
fn open_terminal() -> (File, OwnedFd) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let terminal = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    (keyboard, terminal)
}

#[test]
fn a_job_in_the_background_leaves_the_terminal_to_the_shell() {
    let (mut keyboard, terminal) = open_terminal();
    keyboard.write_all(b"first\nsecond\n").unwrap();
    let script = "set -m; $0 run -n 1 -- sh -c 'read word; echo rank $word' & wait
        read word; echo shell $word";
    let mut command = Command::new("setsid");
    command.args(["--ctty", "sh", "-c", script, UNISONO]).stdin(terminal);
    let ended = start(command.stdout(Stdio::piped()).stderr(Stdio::piped())).end();
    assert_eq!(ended.sorted(), ["rank", "shell first"]);
}

#[test]
fn a_terminal_feeds_rank_zero_and_a_second_interrupt_kills() {
    let (mut keyboard, terminal) = open_terminal();
    let script = "trap 'echo interrupted' INT; [ -t 0 ] && read word; echo got $word; idle";
    let mut command = Command::new("setsid");
    command.args(["--ctty", UNISONO]).args(job("-n 2", script).get_args());
    let mut launched = start(command.stdin(terminal).stdout(Stdio::piped()).stderr(Stdio::piped()));

    assert_eq!(launched.line(), "got");
    keyboard.write_all(b"typed\n").unwrap();
    assert_eq!(launched.line(), "got typed");
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(launched.lines(2), ["interrupted"; 2]);
    keyboard.write_all(b"\x03").unwrap();
    let ended = launched.end();
    assert_eq!((ended.status, &*ended.stdout), (130, &b""[..]));
}
