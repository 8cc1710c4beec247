//! `unisono run --hosts`, against OpenSSH's own client and server.

use common::assert_says;
use common::process::eventually;
use rustix::process::Signal;

use crate::network::{Host, Network, with_network};
use crate::process::Process;

/// Two hosts that ssh knows as `a` and `b`, which are no names that the hosts themselves know.
struct Logins<'a> {
    network: &'a Network,
    hosts: [Host; 2],
    _servers: [Process; 2],
}

/// The servers run as the user `me`, since as root they would need users that the namespace lacks.
/// That user's login shell writes to stdout, as many do.
fn with_logins(test: impl FnOnce(&Logins)) {
    with_network(|network| {
        let home = network.folder.path().display();
        network.write(
            "passwd",
            &format!("root:x:0:0::{home}:/bin/sh\nme:x:1000:1000::{home}:{home}/login\n"),
        );
        network.write("login", "#!/bin/sh\nprintf 'Welcome'; exec /bin/sh \"$@\"\n");
        let server = format!(
            "HostKey {home}/key\nAuthorizedKeysFile {home}/key.pub\nStrictModes no\nPidFile none\nAcceptEnv *\n"
        );
        network.write("sshd_config", &server);
        let client = format!(
            "Host a\nHostName 10.0.0.1\nHost b\nHostName 10.0.0.2\nHost *\nUser me\nIdentityFile {home}/key\n\
             StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\nSendEnv UNISONO_*\n\
             RequestTTY force\nKexAlgorithms curve25519-sha256\n"
        );
        network.write("ssh_config", &client);
        network.outside.run(
            "chmod +x login; ssh-keygen -q -t ed25519 -N '' -f key
             mount --bind passwd /etc/passwd
             printf '#!/bin/sh\\nexec %s -F ~/ssh_config \"$@\"' $(command -v ssh) >ssh; chmod +x ssh",
        );
        let hosts = network.hosts();
        let _servers = hosts.each_ref().map(|host| {
            let mut server = host.start(
                "echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
                 exec unshare --map-user=1000 --map-group=1000 $(command -v sshd) -D -e -f sshd_config",
            );
            server.line_with("listening on ::");
            server
        });
        test(&Logins { network, hosts, _servers });
    });
}

impl Logins<'_> {
    fn run(&self, variables: &str, arguments: &str) -> Process {
        self.network.outside.start(&format!("{variables} exec unisono run {arguments}"))
    }

    /// Starts two ranks on each host. Each has a daemon, and then runs `script` with `idle` at its end.
    fn start_idle(&self, variables: &str, options: &str, script: &str) -> Process {
        let idle = "echo ready; while :; do sleep 601 & wait $!; done 2>/dev/null";
        self.network.write("idle", &format!("(setsid sleep 601 &); {script}\n{idle}"));
        let mut launcher = self.run(variables, &format!("--hosts a,b -n 2 {options} sh idle"));
        (0..4).for_each(|_| drop(launcher.line_with("ready")));
        launcher
    }

    fn leftovers(&self) -> Vec<String> {
        let words = ["sleep 601", "sh idle", "unisono", "sshd: me"];
        let all = words.iter().flat_map(|it| self.network.processes_with(it));
        all.filter(|it| !it.contains("--exact")).collect()
    }

    fn await_nothing_left(&self) {
        eventually("nothing is left", || self.leftovers().is_empty());
    }
}

fn sorted(output: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(output.lines());
    lines.sort();
    lines
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn hosts_as_people_write_them_form_a_job() {
    with_logins(|logins| {
        logins.network.write("hostfile", "# ours\r\nb slots=2\r\na\r\n");
        for (hosts, expected) in [
            ("--hosts a,b", "= 0host1 1host2"),
            ("--hosts me@10.0.0.2:2,a -n 1", "= 0host2 1host2 2host1"),
            ("--hosts fd00::1 --host me@[fd00::2]:2", "= 0host1 1host2 2host2"),
            ("--hostfile hostfile --ssh 'ssh -p 22'", "= 0host2 1host2 2host1"),
            ("--hosts localhost,ssh://b:22", "1host2"),
            ("--hosts a,10.0.0.1", "= 0host1 1host1"),
            ("--hosts a:2", "= 0host1 1host1"),
            ("--hosts a,b --rendezvous 10.0.0.1:7000", "= 0host1 1host2"),
        ] {
            let arguments = format!("{hosts} -x STEPS= sh -c 'NAME=$(uname -n) ./rank'");
            let output = logins.run("", &arguments).ends_with(0);
            assert_eq!(output.matches(expected).count(), output.matches("connecting").count());
            assert!(output.contains(expected) && !output.contains("Welcome"), "{output}");
        }
        logins.await_nothing_left();
    });
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn arguments_variables_input_and_output_pass_as_they_are() {
    with_logins(|logins| {
        let arguments = r#"'$(touch x); `y`' '' "it's" '*' '-n' "$(printf 'a\nb\377')""#;
        let script = r#"printf '%s|' "$@" "$GIVEN" "$PASSED" "$NCCL_X" "$KEPT" "$PWD" >out$RANK"#;
        logins.network.write("show", script);
        let variables = "mkdir \"a b'\"; cd \"a b'\"; PASSED='a $b' NCCL_X=x KEPT=here";
        let options = "--hosts a,b -x 'GIVEN=;=\"' --env PASSED";
        logins.run(variables, &format!("{options} sh ../show {arguments}")).ends_with(0);
        let folder = logins.network.folder.path().join("a b'");
        let expected = b"$(touch x); `y`||it's|*|-n|a\nb\xff|;=\"|a $b|x||";
        let expected = [expected, folder.as_os_str().as_encoded_bytes(), b"|"].concat();
        ["out0", "out1"]
            .iter()
            .for_each(|it| assert_eq!(std::fs::read(folder.join(it)).unwrap(), expected));

        let outside = &logins.network.outside;
        outside.run(
            "head -c 5000000 /dev/urandom >in; unisono run --hosts a,b cat <in >out; cmp in out",
        );
        let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE; echo no >&2";
        let output =
            outside.run(&format!("unisono run -H a:2,b --label --trace t sh -c '{script}' 2>err"));
        assert_eq!(sorted(&output), ["[0] 0 3 0 2", "[1] 1 3 1 2", "[2] 2 3 0 1"]);
        assert_eq!(outside.run("sort err; ls t.*"), "[0] no\n[1] no\n[2] no\nt.0.json\nt.1.json\n");
        let lines =
            "unisono run --hosts a,b -n 2 seq 100000 200000 | sort | uniq -c | grep -c '^ *4 '";
        assert_eq!(outside.run(lines), "100001\n");
        let script = "{ unisono run --hosts a,b yes || echo $? >&2; } | head -n 1 >/dev/null";
        assert_eq!(outside.run(script), "141\n");
    });
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn the_secret_reaches_the_ranks_and_neither_a_command_line_nor_ssh() {
    with_logins(|logins| {
        for variables in ["export UNISONO_SECRET=$(echo open sesame | tr ' ' -);", ""] {
            logins.await_nothing_left();
            let _launcher = logins.start_idle(variables, "", "echo $UNISONO_SECRET >secret$RANK");
            let secret = logins.network.outside.run("sort -u secret?");
            assert_eq!(secret.len(), if variables.is_empty() { 65 } else { "open-sesame\n".len() });
            assert_eq!(logins.network.processes_with(secret.trim()), [""; 0]);
            let script = "for it in $(grep -lx ssh /proc/*/comm); do grep -c SECRET ${it%comm}environ || :; done";
            assert_eq!(
                logins.network.outside.run(&format!("exec 2>/dev/null; {script}")),
                "0\n0\n"
            );
        }
        let output = logins.run("", "--hosts a -x UNISONO_SECRET=x true").ends_with(2);
        assert_says(output, &["other users can read a command line"]);
    });
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn the_first_failure_gives_the_status_and_ends_the_other_hosts() {
    with_logins(|logins| {
        let fails = "sh -c 'if [ $RANK = 3 ]; then exit 7; fi; exec sleep 601'";
        let output = logins.run("", &format!("--hosts a,b -n 2 {fails}")).ends_with(7);
        assert_eq!(output, "unisono: on b, rank 3 exited with status 7\n");
        assert_eq!(logins.network.processes_with("sleep 601"), [""; 0]);

        // The killed rank's wrapper is slow, so its peers are the first to exit.
        let slow =
            "sh -c '[ $RANK = 1 ] || STEPS=fail exec ./rank; STEPS=die ./rank; sleep 1; exit 137'";
        let arguments = format!("--hosts a,b --keep-going {slow}");
        let output = logins.run("", &arguments).ends_with(137);
        assert_eq!(output.matches("unisono: ").count(), 1);
        assert_says(output, &["unisono: on b, rank 1 exited with status 137\n"]);

        let goes_on = "sh -c 'if [ $RANK = 0 ]; then exit 3; fi; sleep 1.5; echo done'";
        assert_says(
            logins.run("", &format!("-H a,b --keep-going {goes_on}")).ends_with(3),
            &["done"],
        );
    });
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn nothing_starts_if_a_host_cannot() {
    with_logins(|logins| {
        let no_program = format!("mount -t tmpfs none $(dirname {})", crate::network::UNISONO);
        for (setup, arguments, status, words) in [
            ("", "-H a,10.0.0.254 touch started", 1, ["10.0.0.254: cannot start", "refused"]),
            ("", "-H a,you@b touch started", 1, ["you@b: cannot start", "Permission denied"]),
            ("", "-H a,b --ssh no-ssh touch started", 1, ["cannot start `no-ssh`", "No such file"]),
            ("", "-H a,b ./absent", 127, ["cannot start `./absent`", "ended with status 127"]),
            ("echo x >t.1.json", "-H a,b --trace t true", 1, ["b: cannot trace", "name a new"]),
            ("", "-H a,b --nodes 2 true", 2, ["--hosts", "cannot be used with"]),
            (&*no_program, "-H a,b touch started", 1, ["b: cannot start", "neither at"]),
        ] {
            logins.hosts[1].run(setup);
            assert_says(logins.run("", arguments).ends_with(status), &words);
        }
        assert!(!logins.network.folder.path().join("started").exists());
        logins.await_nothing_left();
    });
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn signals_reach_every_rank_once() {
    with_logins(|logins| {
        let traps =
            "trap 'echo got USR1' USR1; trap 'echo got INT' INT; trap 'echo got TERM; exit 0' TERM";
        let mut launcher = logins.start_idle("", "", traps);
        for signal in [Signal::USR1, Signal::INT] {
            launcher.signal(signal);
            (0..4).for_each(|_| drop(launcher.line_with("got ")));
        }
        launcher.signal(Signal::TERM);
        assert_eq!(launcher.ends_with(0), "got TERM\n".repeat(4));

        let mut launcher = logins.start_idle("", "", traps);
        launcher.signal(Signal::INT);
        (0..4).for_each(|_| drop(launcher.line_with("got INT")));
        launcher.signal(Signal::INT);
        assert_eq!(launcher.ends_with(130), "");
        logins.await_nothing_left();

        // Nobody reads the output, which has filled every buffer by the time of the signal.
        let script =
            "mkfifo unread; exec 3<>unread; unisono run -H a,b yes >unread & echo $!; wait $!";
        let mut shell = logins.network.outside.start(script);
        let launcher = shell.line_with("");
        eventually("the ranks run", || logins.network.processes_with("yes").len() >= 4);
        std::thread::sleep(std::time::Duration::from_millis(500));
        logins.network.outside.run(&format!("kill {launcher}"));
        shell.ends_with(143);
    });
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn a_job_outlasts_a_launcher_that_is_stopped_for_longer_than_the_timeout() {
    with_logins(|logins| {
        let launcher = logins.start_idle("UNISONO_TIMEOUT=4s", "", "trap 'exit 0' TERM");
        launcher.signal(Signal::STOP);
        std::thread::sleep(std::time::Duration::from_secs(5));
        [Signal::CONT, Signal::TERM].into_iter().for_each(|signal| launcher.signal(signal));
        assert_eq!(launcher.ends_with(0), "");
    });
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn nothing_is_left_whichever_process_is_killed() {
    with_logins(|logins| {
        // Each script kills, among this namespace's processes, the first or the last that fits.
        let kill = |pattern: &str, end: &str| {
            format!(
                "kill -9 $(grep -slzx '{pattern}' /proc/[0-9]*/cmdline | cut -d/ -f3 | sort -n | {end} -n 1)"
            )
        };
        for (killing, status, words) in [
            (kill("[r]un", "head"), 137, ""),
            (kill("[s]upervise", "head"), 1, "supervisor was killed"),
            (kill("[-]oBatchMode=yes", "tail"), 1, "b: the connection ended"),
            (kill("[a]gent", "tail"), 1, "the connection ended"),
            (kill("[s]upervise", "tail"), 1, "supervisor was killed"),
        ] {
            let launcher =
                logins.start_idle("UNISONO_TIMEOUT=1h", "--grace 0s", "trap '' TERM HUP");
            logins.network.outside.run(&killing);
            assert_says(launcher.ends_with(status), &[words]);
            logins.await_nothing_left();
        }
    });
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn nothing_is_left_on_a_host_that_is_cut_off() {
    with_logins(|logins| {
        let launcher = logins.start_idle("UNISONO_TIMEOUT=4s", "", "");
        logins.hosts[1].unplug();
        assert_eq!(launcher.ends_with(1), "unisono: b: the connection was silent for 4s\n");
        eventually("only sshd is left", || {
            logins.leftovers().iter().all(|it| it.starts_with("sshd"))
        });
    });
}

#[test]
#[ignore = "needs user namespaces and sshd"]
fn the_only_rank_of_a_host_is_replaced() {
    with_logins(|logins| {
        let run = |victim: usize, step: &str, status| {
            let script = format!(
                "[ -z $UNISONO_JOIN ] || NAME=new STEPS= exec ./rank
                 [ $RANK = {victim} ] || STEPS={step} exec ./rank; STEPS=die ./rank"
            );
            let arguments = format!("--hosts a,b --restarts 1 sh -c '{script}'");
            logins.run("", &arguments).ends_with(status)
        };
        assert_eq!(run(1, "survive", 0).matches("= 0 1new+\n").count(), 2);
        assert_eq!(run(0, "survive", 0).matches("= 0new+ 1\n").count(), 2);
        // Both ranks fail, and their replacements have no team to join.
        assert_says(run(1, "fail", 137), &["unisono: on b, rank 1 exited with status 137\n"]);
    });
}
