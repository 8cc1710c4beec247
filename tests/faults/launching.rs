//! `unisono run` with ranks that fail: whom it names, and whom it replaces.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use unisono::Comm;

use crate::support::*;
use common::block_on;

const UNISONO: &str = env!("CARGO_BIN_EXE_unisono");

/// Runs `body` as three ranks under the launcher. Returns its status and its own lines.
fn launch(options: &[&str], body: impl AsyncFnOnce(Comm)) -> (i32, Vec<String>) {
    if std::env::var_os("LOCAL_RANK").is_some() {
        block_on(async { body(Comm::from_env().await.unwrap()).await });
        std::process::exit(0);
    }
    let output = assert_cmd::Command::new(UNISONO)
        .args(["run", "-n", "3"])
        .args(options)
        .arg("--")
        .arg(std::env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
        .timeout(2 * AMPLE)
        .output()
        .unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    println!("{stderr}");
    let own = stderr.lines().filter_map(|line| line.strip_prefix("unisono: "));
    (output.status.code().unwrap(), own.map(String::from).collect())
}

#[test]
fn a_rank_that_leaves_and_is_slow_to_exit_is_named_before_those_that_it_fails() {
    let (status, said) = launch(&["--keep-going"], async |mut comm| {
        if comm.rank() == 1 {
            drop(comm);
            std::thread::sleep(Duration::from_secs(1));
            std::process::exit(7);
        }
        work_until_failure(&mut comm).await;
        std::process::exit(1);
    });
    assert_eq!((status, &said[..]), (7, &["rank 1 exited with status 7".to_owned()][..]));
}

#[test]
fn a_culprit_that_never_exits_is_mentioned() {
    let (status, said) = launch(&[], async |mut comm| {
        if comm.rank() == 1 {
            comm.abort_handle().abort("on purpose");
            std::future::pending().await
        }
        work_until_failure(&mut comm).await;
        std::process::exit(5);
    });
    assert_eq!(status, 5);
    assert!(said[0].ends_with("exited with status 5 after it had lost rank 1"), "{said:?}");
}

#[test]
fn a_replacement_that_is_not_needed_does_not_hold_up_the_job() {
    let (status, said) = launch(&["--restarts", "1"], async |mut comm| {
        if comm.rank() == 1 {
            die();
        }
        work_until_failure(&mut comm).await;
        comm = comm.shrink().await.unwrap();
        while unisono::status(std::env::var("UNISONO_JOB").ok().as_deref()).await.unwrap()[0]
            .newcomers()
            == 0
        {}
        comm.barrier().await.unwrap();
    });
    assert_eq!(status, 0);
    assert_eq!(said, ["rank 1 was killed by SIGKILL; starting replacement 1 of 1"]);
}

#[test]
fn replacements_do_not_make_up_for_a_team_that_has_gone() {
    let (status, said) = launch(&["--restarts", "9"], async |mut comm| {
        if comm.rank() == 2 {
            std::process::exit(3);
        }
        work_until_failure(&mut comm).await;
        std::process::exit(1);
    });
    assert_eq!((status, &**said.last().unwrap()), (3, "rank 2 exited with status 3"));
}

#[test]
fn a_failure_beyond_the_restarts_ends_the_job() {
    let (status, said) = launch(&["--restarts", "1"], async |mut comm| {
        if comm.rank() == 0 || is_joiner() {
            std::process::exit(if is_joiner() { 4 } else { 3 });
        }
        work_until_failure(&mut comm).await;
        let _grown = comm.shrink().await.unwrap().grow(3, AMPLE).await;
        std::future::pending().await
    });
    assert_eq!((status, &*said[1]), (4, "rank 0 exited with status 4"));
}

#[test]
fn the_elastic_example_trains_through_a_kill_and_a_rejoin() {
    for transport in ["auto", "ucx"] {
        let mut launcher = Command::new("timeout")
            .args(["180", UNISONO, "run", "-n", "3", "--restarts", "1", "--"])
            .arg(common::example!("elastic"))
            .env("UNISONO_TRANSPORT", transport)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap);
        let starts: Vec<_> = lines.by_ref().take(3).collect();
        let first = starts.iter().find_map(|line| line.strip_suffix(" is rank 0 of 3")).unwrap();
        let first = Pid::from_raw(first["process ".len()..].parse().unwrap()).unwrap();
        kill_process(first, Signal::KILL).unwrap();

        let rest: Vec<_> = lines.collect();
        assert!(launcher.wait().unwrap().success());
        let count = |end: &str| rest.iter().filter(|line| line.ends_with(end)).count();
        assert_eq!(
            [" of 2", " of 3", "after 1000 steps, y = 3.000x -1.000"].map(count),
            [0, 3, 3],
            "{rest:?}"
        );
    }
}

/// Both hosts are this one, and the second starts first.
#[test]
fn two_launchers_form_one_job() {
    if std::env::var_os("LOCAL_RANK").is_some() {
        return block_on(async {
            let mut comm = Comm::from_env().await.unwrap();
            let local_rank = std::env::var("LOCAL_RANK").unwrap();
            assert_eq!(comm.allgather_value(&local_rank).await.unwrap(), ["0", "1", "0", "1"]);
            add_up(&mut comm, 1 << 20).await.unwrap();
        });
    }
    for host in ["localhost", "[::1]"] {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let launchers = ["1", "0"].map(|node| {
            let mut command = assert_cmd::Command::new(UNISONO);
            command
                .args(["run", "-n", "2", "--nodes", "2", "--node-rank", node])
                .args(["--rendezvous", &format!("{host}:{port}"), "--"])
                .arg(std::env::current_exe().unwrap())
                .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
                .envs([("UNISONO_HOST", node), ("UNISONO_SECRET", "open-sesame")])
                .timeout(2 * AMPLE);
            std::thread::spawn(move || drop(command.assert().success()))
        });
        launchers.into_iter().for_each(|launcher| launcher.join().unwrap());
    }
}
