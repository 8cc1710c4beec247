//! Hosts on a bridge, each with its own addresses, name and mounts.

use std::cell::RefCell;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::process::Process;

pub const UNISONO: &str = env!("CARGO_BIN_EXE_unisono");
const IS_INSIDE: &str = "TEST_IN_CLUSTER";

/// The test's own namespaces. Their end kills every process that the test has started.
pub struct Network {
    /// The home and the working directory of all processes.
    pub folder: TempDir,
    /// The machine that the test runs on. It is at `10.0.0.254`.
    pub outside: Host,
    holders: RefCell<Vec<Process>>,
}

pub struct Host {
    /// A process in the host's namespaces.
    pid: u32,
    folder: PathBuf,
    pub number: usize,
}

/// Runs `test` inside new namespaces. In a process that the test starts as `$RANK_PROGRAM`, it
/// [acts as a rank](crate::rank) instead.
pub fn with_network(test: impl FnOnce(&Network)) {
    unshared(&["--map-root-user"], test);
}

/// As [`with_network`], but with no user namespace, in which a process could not set its groups.
pub fn with_network_as_root(test: impl FnOnce(&Network)) {
    unshared(&[], test);
}

fn unshared(options: &[&str], test: impl FnOnce(&Network)) {
    if std::env::args().any(|it| it == crate::rank::MARK) {
        crate::rank::run();
    }
    if std::env::var_os(IS_INSIDE).is_some() {
        return test(&Network::new());
    }
    // The shell is process 1, and waits for orphans.
    let mut unshare = assert_cmd::Command::new("unshare");
    unshare.args(options).args("--net --mount --pid --kill-child --mount-proc".split(' '));
    unshare.args(["sh", "-c", "\"$@\"; exit $?", "sh"]).args(this_test()).env(IS_INSIDE, "1");
    unshare.env("TEST_PROGRAMS_ARE_BUILT", "1");
    let output = unshare.timeout(std::time::Duration::from_secs(300)).output().unwrap();
    print!(
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(output.status.success());
}

fn this_test() -> [String; 5] {
    let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    [program.to_str().unwrap(), thread.name().unwrap(), "--exact", "--nocapture", "--ignored"]
        .map(From::from)
}

impl Network {
    fn new() -> Network {
        let folder = tempfile::tempdir().unwrap();
        let outside = Host { pid: std::process::id(), folder: folder.path().into(), number: 254 };
        let network = Network { folder, outside, holders: RefCell::default() };
        let rank =
            format!("#!/bin/sh\nexec {} --quiet {}\n", this_test().join(" "), crate::rank::MARK);
        network.write("rank", &rank);
        network.write("nsswitch.conf", "hosts: files\npasswd: files\ngroup: files\n");
        network.write("host.conf", "multi on\n");
        network.resolve(&["10.0.0.1 master"]);
        network.outside.run(
            "chmod +x rank; for it in hosts host.conf nsswitch.conf; do mount --bind $it /etc/$it; done
             ip link set lo up; ip link add switch up type bridge
             ip address add 10.0.0.254/24 dev switch; ip address add fd00::254/64 dev switch nodad",
        );
        network
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    /// Replaces what all hosts know of names with these lines of `/etc/hosts`.
    pub fn resolve(&self, lines: &[&str]) {
        self.write("hosts", &format!("127.0.0.1 localhost\n{}\n", lines.join("\n")));
    }

    /// Adds a host. The `n`th, from 1, is called `hostn`, and has `10.0.0.n` and `fd00::n` on eth0.
    pub fn host(&self) -> Host {
        let number = self.holders.borrow().len() + 1;
        let mut holder = self.outside.start(&format!(
            "exec unshare --net --mount --uts sh -ec 'mount -t sysfs sysfs /sys; hostname host{number}
             ip link set lo up; ip link add eth0 up type veth peer name port{number} netns 1
             ip address add 10.0.0.{number}/24 dev eth0; ip address add fd00::{number}/64 dev eth0 nodad
             nsenter --net --target 1 ip link set port{number} master switch up
             until grep -q up /sys/class/net/eth0/operstate; do sleep 0.01; done; echo up; exec sleep 900'"
        ));
        holder.line_with("up");
        let host = Host { pid: holder.id(), folder: self.folder.path().into(), number };
        self.holders.borrow_mut().push(holder);
        host
    }

    pub fn hosts<const N: usize>(&self) -> [Host; N] {
        [(); N].map(|()| self.host())
    }

    /// The command lines of the live processes that have `words` in theirs.
    pub fn processes_with(&self, words: &str) -> Vec<String> {
        let entries = common::process::entries("/proc").into_iter();
        let commands = entries.filter_map(|it| fs::read(it.join("cmdline")).ok());
        let commands = commands.map(|it| String::from_utf8_lossy(&it).replace('\0', " "));
        commands.filter(|it| it.contains(words)).collect()
    }
}

impl Host {
    /// Starts a shell script, with no variable but `HOME` and a `PATH` that has `unisono` and `rank`.
    pub fn start(&self, script: &str) -> Process {
        let (folder, programs) = (self.folder.display(), UNISONO.strip_suffix("/unisono").unwrap());
        let path =
            format!("{folder}:{programs}:{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", path).env("HOME", &self.folder);
        command.args([
            "--net",
            "--mount",
            &format!("--target={}", self.pid),
            &format!("--wd={folder}"),
        ]);
        command.args((self.pid != std::process::id()).then_some("--uts"));
        println!("{}$ {script}", self.number);
        Process::start(command.args(["sh", "-ec", script]))
    }

    /// Starts the [rank program](crate::rank) with PyTorch's four variables, a secret, and `more`. The
    /// rendezvous is `master:7001`. Returns when the rank is about to connect.
    pub fn rank(&self, rank: usize, size: usize, more: &str) -> Process {
        let variables = "MASTER_ADDR=master MASTER_PORT=7000 UNISONO_SECRET=open-sesame";
        let mut process = self
            .start(&format!("export RANK={rank} WORLD_SIZE={size} {variables} {more}; exec rank"));
        process.line_with("connecting");
        process
    }

    /// Runs a script that must succeed, and returns its output.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.start(script).ends_with(0)
    }

    /// Makes all packets to and from this host vanish.
    pub fn unplug(&self) {
        self.run(&format!("nsenter --net --target 1 ip link set port{} nomaster", self.number));
    }

    /// Makes this host's TCP packets to or from `ports` vanish, as a firewall does.
    pub fn block(&self, ports: &str) {
        for (family, end) in [("-4", "sport"), ("-6", "sport"), ("-4", "dport"), ("-6", "dport")] {
            self.run(&format!("ip {family} rule add ipproto tcp {end} {ports} blackhole"));
        }
    }

    /// The addresses on which this host listens for TCP.
    pub fn listeners(&self) -> Vec<String> {
        let table = self.run("ss -Hltn");
        table.lines().map(|line| line.split_whitespace().nth(3).unwrap().into()).collect()
    }
}
