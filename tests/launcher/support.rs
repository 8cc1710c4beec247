//! Starting a launcher, and watching it with a time limit.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use tempfile::TempDir;

pub const UNISONO: &str = env!("CARGO_BIN_EXE_unisono");
const LIMIT: Duration = Duration::from_secs(30);

/// Shell functions for ranks. `idle` lets traps run, and `hold` waits for the test to `release` it.
const PRELUDE: &str = "ulimit -c 0
    idle() { while :; do sleep 600 & wait $!; done 2> /dev/null; }
    hold() { read _ < fifo; }
";

/// A launcher, running in a directory that holds a FIFO.
pub struct Launched {
    pub child: Child,
    pub directory: TempDir,
}

pub struct Ended {
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub fn job(options: &str, script: &str) -> Command {
    let mut command = Command::new(UNISONO);
    command.arg("run").args(options.split(' ')).args(["--", "sh", "-c"]);
    piped(command.arg(format!("{PRELUDE}{script}")));
    command
}

/// A shell command in which `$0` is the `unisono` binary.
pub fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    piped(command.args(["-c", script, UNISONO]));
    command
}

fn piped(command: &mut Command) -> &mut Command {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0)
}

pub fn start(command: &mut Command) -> Launched {
    let directory = tempfile::tempdir().unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, directory.path().join("fifo"), 0o600.into()).unwrap();
    Launched { child: command.current_dir(&directory).spawn().unwrap(), directory }
}

pub fn run(options: &str, script: &str) -> Ended {
    start(&mut job(options, script)).end()
}

impl Launched {
    pub fn line(&mut self) -> String {
        read_until(self.child.stdout.as_mut().unwrap(), "\n").trim_end().into()
    }

    pub fn lines(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.line()).collect()
    }

    pub fn pids(&mut self, count: usize) -> Vec<Pid> {
        self.lines(count).iter().map(|line| parse_pid(line)).collect()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Lets one `hold` return, provided that the result lives until then.
    pub fn release(&self) -> File {
        let path = self.directory.path().join("fifo");
        let mut fifo = File::options().read(true).write(true).open(path).unwrap();
        fifo.write_all(b"\n").unwrap();
        fifo
    }

    pub fn status(&mut self) -> i32 {
        await_exit(Pid::from_child(&self.child));
        self.child.wait().unwrap().code().expect("the launcher was killed")
    }

    pub fn end(mut self) -> Ended {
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
    pub fn sorted(&self) -> Vec<&str> {
        let mut lines: Vec<_> = str::from_utf8(&self.stdout).unwrap().lines().collect();
        lines.sort();
        lines
    }
}

fn await_readable(file: impl AsFd) {
    let limit = Timespec::try_from(LIMIT).unwrap();
    assert_eq!(poll(&mut [PollFd::new(&file, PollFlags::IN)], Some(&limit)), Ok(1), "timed out");
}

pub fn await_exit(pid: Pid) {
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => await_readable(process),
        Err(error) => assert!(!exists(pid), "{error}"),
    }
}

pub fn await_stopped(pid: Pid, stopped: bool) {
    let deadline = Instant::now() + LIMIT;
    while fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ") != stopped {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::yield_now();
    }
}

pub fn exists(pid: Pid) -> bool {
    rustix::process::test_kill_process(pid).is_ok()
}

fn parse_pid(text: &str) -> Pid {
    Pid::from_raw(text.trim().parse().unwrap()).unwrap()
}

pub fn read_until(file: &mut (impl Read + AsFd), end: &str) -> String {
    let mut text = Vec::new();
    while !text.ends_with(end.as_bytes()) {
        await_readable(&*file);
        let mut byte = [0];
        file.read_exact(&mut byte).unwrap();
        text.extend(byte);
    }
    String::from_utf8(text).unwrap()
}

pub fn read_all(mut file: impl Read + AsFd) -> Vec<u8> {
    let (mut all, mut buffer) = (Vec::new(), [0; 1 << 16]);
    loop {
        await_readable(&file);
        match file.read(&mut buffer).unwrap() {
            0 => return all,
            length => all.extend(&buffer[..length]),
        }
    }
}
