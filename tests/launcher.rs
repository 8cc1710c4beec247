//! `unisono run`, with real processes as ranks.
#![cfg(feature = "cli")]

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use tempfile::TempDir;

const UNISONO: &str = env!("CARGO_BIN_EXE_unisono");
const LIMIT: Duration = Duration::from_secs(30);

/// Shell functions for ranks. `idle` lets traps run, and `hold` waits for the test to `release` it.
const PRELUDE: &str = "ulimit -c 0
    idle() { while :; do sleep 600 & wait $!; done 2> /dev/null; }
    hold() { read _ < fifo; }
";

/// A launcher, running in a directory that holds a FIFO.
struct Launched {
    child: Child,
    directory: TempDir,
}

struct Ended {
    status: i32,
    stdout: Vec<u8>,
    stderr: String,
}

fn job(options: &str, script: &str) -> Command {
    let mut command = Command::new(UNISONO);
    command.arg("run").args(options.split(' ')).args(["--", "sh", "-c"]);
    piped(command.arg(format!("{PRELUDE}{script}")));
    command
}

/// A shell command in which `$0` is the `unisono` binary.
fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    piped(command.args(["-c", script, UNISONO]));
    command
}

fn piped(command: &mut Command) -> &mut Command {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0)
}

fn start(command: &mut Command) -> Launched {
    let directory = tempfile::tempdir().unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, directory.path().join("fifo"), 0o600.into()).unwrap();
    Launched { child: command.current_dir(&directory).spawn().unwrap(), directory }
}

fn run(options: &str, script: &str) -> Ended {
    start(&mut job(options, script)).end()
}

impl Launched {
    fn line(&mut self) -> String {
        read_until(self.child.stdout.as_mut().unwrap(), "\n").trim_end().into()
    }

    fn lines(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.line()).collect()
    }

    fn pids(&mut self, count: usize) -> Vec<Pid> {
        self.lines(count).iter().map(|line| parse_pid(line)).collect()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Lets one `hold` return, provided that the result lives until then.
    fn release(&self) -> File {
        let path = self.directory.path().join("fifo");
        let mut fifo = File::options().read(true).write(true).open(path).unwrap();
        fifo.write_all(b"\n").unwrap();
        fifo
    }

    fn status(&mut self) -> i32 {
        await_exit(Pid::from_child(&self.child));
        self.child.wait().unwrap().code().expect("the launcher was killed")
    }

    fn end(mut self) -> Ended {
        drop(self.child.stdin.take());
        let stdout = self.child.stdout.take().map(read_all).unwrap_or_default();
        let stderr = String::from_utf8(read_all(self.child.stderr.take().unwrap())).unwrap();
        Ended { status: self.status(), stdout, stderr }
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    fn sorted(&self) -> Vec<&str> {
        let mut lines: Vec<_> = str::from_utf8(&self.stdout).unwrap().lines().collect();
        lines.sort();
        lines
    }
}

fn await_readable(file: impl AsFd) {
    let limit = Timespec::try_from(LIMIT).unwrap();
    assert_eq!(poll(&mut [PollFd::new(&file, PollFlags::IN)], Some(&limit)), Ok(1), "timed out");
}

fn await_exit(pid: Pid) {
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => await_readable(process),
        Err(error) => assert!(!exists(pid), "{error}"),
    }
}

fn await_stopped(pid: Pid, stopped: bool) {
    let deadline = Instant::now() + LIMIT;
    while fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ") != stopped {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::yield_now();
    }
}

fn exists(pid: Pid) -> bool {
    rustix::process::test_kill_process(pid).is_ok()
}

fn parse_pid(text: &str) -> Pid {
    Pid::from_raw(text.trim().parse().unwrap()).unwrap()
}

fn read_until(file: &mut (impl Read + AsFd), end: &str) -> String {
    let mut text = Vec::new();
    while !text.ends_with(end.as_bytes()) {
        await_readable(&*file);
        let mut byte = [0];
        file.read_exact(&mut byte).unwrap();
        text.extend(byte);
    }
    String::from_utf8(text).unwrap()
}

fn read_all(mut file: impl Read + AsFd) -> Vec<u8> {
    let (mut all, mut buffer) = (Vec::new(), [0; 1 << 16]);
    loop {
        await_readable(&file);
        match file.read(&mut buffer).unwrap() {
            0 => return all,
            length => all.extend(&buffer[..length]),
        }
    }
}

mod starting {
    use super::*;

    #[test]
    fn ranks_know_their_place() {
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
}

mod output {
    use super::*;

    #[test]
    fn bytes_pass_unchanged() {
        let ended = run("-n 1", r"printf 'a\377\0\r\nb'; printf error >&2");
        assert_eq!((&*ended.stdout, &*ended.stderr), (&b"a\xff\0\r\nb"[..], "error"));
    }

    #[test]
    fn lines_stay_whole_even_when_both_streams_share_a_pipe() {
        let script = "for line in $(seq 20); do
            head -c 70000 /dev/zero | tr '\\0' $RANK; echo
        done >&$((RANK % 2 + 1))";
        let (reader, writer) = io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&writer, true).unwrap();
        let _launched =
            start(job("-n 4", script).stdout(writer.try_clone().unwrap()).stderr(writer));
        let text = String::from_utf8(read_all(reader)).unwrap();
        assert_eq!(text.lines().count(), 80);
        assert!(text.lines().all(|line| line == line[..1].repeat(70000)));
    }

    #[test]
    fn unfinished_lines_are_kept_apart() {
        assert_eq!(run("-n 3", "printf last$RANK").sorted(), ["last0", "last1", "last2"]);
    }

    #[test]
    fn labels_start_each_line() {
        let ended = run("-n 2 --label", r"[ $RANK = 0 ] || printf 'a\n\nb\rc\r\nd'");
        assert_eq!(ended.stdout, b"[1] a\n[1] \n[1] b\r[1] c\r\n[1] d");
    }

    #[test]
    fn a_progress_bar_shows_at_once() {
        let mut launched = start(&mut job("-n 1", r"printf '50%%\r'; idle"));
        assert_eq!(read_until(launched.child.stdout.as_mut().unwrap(), "\r"), "50%\r");
    }

    #[test]
    fn an_endless_line_flows_until_its_reader_leaves() {
        let mut launched = start(&mut job("-n 2", "cat /dev/zero"));
        assert_eq!(read_until(&mut launched.child.stdout.take().unwrap(), "\0"), "\0");
        let ended = launched.end();
        assert_eq!((ended.status, &*ended.stderr), (141, ""));
    }

    #[test]
    fn a_pipe_held_from_outside_does_not_hang_the_launcher() {
        let mut launched = start(&mut job("-n 1", "echo $$; hold; printf last"));
        let path = format!("/proc/{}/fd/1", launched.line());
        let _held = (File::options().write(true).open(path).unwrap(), launched.release());
        assert_eq!(launched.end().stdout, b"last");
    }

    #[test]
    fn signals_work_while_stdout_is_blocked() {
        let mut launched = start(&mut job("-n 1", "head -c 1050000 /dev/zero; echo >&2; yes"));
        read_until(launched.child.stderr.as_mut().unwrap(), "\n");
        launched.signal(Signal::TERM);
        assert_eq!(launched.status(), 143);
    }
}

mod failing {
    use super::*;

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
}

mod signals {
    use super::*;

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
        let mut launched =
            start(&mut shell("exec nohup $0 run -n 1 -- sh -c 'echo; exec sleep 600'"));
        launched.line();
        launched.signal(Signal::HUP);
        launched.signal(Signal::TERM);
        assert_eq!(launched.status(), 143);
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

    #[test]
    fn a_terminal_feeds_rank_zero_and_a_second_interrupt_kills() {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let terminal: OwnedFd = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let script = "trap 'echo interrupted' INT; [ -t 0 ] && read word; echo got $word; idle";
        let mut command = Command::new("setsid");
        command.args(["--ctty", UNISONO]).args(job("-n 2", script).get_args());
        let mut launched =
            start(command.stdin(terminal).stdout(Stdio::piped()).stderr(Stdio::piped()));

        assert_eq!(launched.line(), "got");
        keyboard.write_all(b"typed\n").unwrap();
        assert_eq!(launched.line(), "got typed");
        keyboard.write_all(b"\x03").unwrap();
        assert_eq!(launched.lines(2), ["interrupted"; 2]);
        keyboard.write_all(b"\x03").unwrap();
        let ended = launched.end();
        assert_eq!((ended.status, &*ended.stdout), (130, &b""[..]));
    }
}

mod orphans {
    use super::*;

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
}
