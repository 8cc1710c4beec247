//! Real launchers. Those on several hosts need what [`namespaces`](crate::namespaces) does.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use unisono::{Comm, Error};

use crate::namespaces::{as_hosts, plug, variable};
use crate::support::*;
use common::{Ending, block_on, on_tokio};

const IS_LAUNCHED: &str = "TEST_IS_LAUNCHED";

/// This test again, as a launcher's program.
fn this_test() -> Vec<OsString> {
    let arguments =
        [std::thread::current().name().unwrap(), "--exact", "--nocapture"].map(From::from);
    [&[std::env::current_exe().unwrap().into()], &arguments[..], &["--include-ignored".into()]]
        .concat()
}

/// Turns this host's process into `program`, whose ranks then run `body`.
fn launch(program: &str, options: impl FnOnce() -> String, body: impl AsyncFnOnce(Comm)) {
    if std::env::var_os(IS_LAUNCHED).is_some() {
        return on_tokio(body)();
    }
    let mut launcher = Command::new(program);
    launcher.args(options().split_whitespace()).args(this_test()).env(IS_LAUNCHED, "1");
    for name in ["RANK", "WORLD_SIZE", "UNISONO_JOB", "UNISONO_RENDEZVOUS"] {
        launcher.env_remove(name);
    }
    panic!("{program}: {}", launcher.exec());
}

/// `unisono run` with `ranks` on each host.
fn run(ranks: usize, body: impl AsyncFnOnce(Comm)) {
    let options = || {
        let [count, host, rendezvous] = ["WORLD_SIZE", "RANK", "UNISONO_RENDEZVOUS"].map(variable);
        format!("run -n {ranks} --nodes {count} --node-rank {host} --rendezvous {rendezvous} --")
    };
    launch(env!("CARGO_BIN_EXE_unisono"), options, body);
}

async fn work(mut comm: Comm, size: usize) {
    assert_eq!(comm.size(), size);
    add_up(&mut comm, 100_000).await.unwrap();
    comm.close().await.unwrap();
}

fn all_succeed(endings: &[Ending]) {
    endings.iter().for_each(Ending::assert_success);
}

/// This runs the `mpiexec` of whichever MPI is installed.
#[test]
fn two_jobs_of_mpiexec_at_once_need_no_setting() {
    if std::env::var_os(IS_LAUNCHED).is_some() {
        return block_on(async { work(Comm::from_env().await.unwrap(), 3).await });
    }
    let jobs = [(); 2].map(|()| {
        let mut mpiexec = assert_cmd::Command::new("mpiexec");
        mpiexec.args(["-n", "3"]).args(this_test()).env(IS_LAUNCHED, "1").timeout(2 * AMPLE);
        mpiexec
            .envs(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|it| (it, "1")));
        mpiexec.envs([("HYDRA_LAUNCHER", "fork"), ("HYDRA_IFACE", "lo")]);
        mpiexec.env("OMPI_MCA_rmaps_base_oversubscribe", "1");
        mpiexec.env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe");
        std::thread::spawn(move || drop(mpiexec.assert().success()))
    });
    jobs.into_iter().for_each(|job| job.join().unwrap());
}

#[test]
#[ignore = "needs torchrun, and user namespaces"]
fn torchrun_starts_a_job_again_on_one_host_and_on_two() {
    let options = || {
        let [subnet, host] = ["SUBNET", "RANK"].map(variable);
        let rendezvous = match variable("RENDEZVOUS_KIND").as_str() {
            "alone" => "--standalone --max-restarts 1 --nproc-per-node 4".into(),
            "static" => format!("--nnodes 2 --node-rank {host} --master-addr 10.0.{subnet}.1"),
            _ => format!(
                "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 10.0.{subnet}.1:29400 \
                 --rdzv-conf is_host={} --local-addr 10.0.{subnet}.{}",
                host == "0",
                host.parse::<u8>().unwrap() + 1
            ),
        };
        format!("--no-python --nproc-per-node 2 {rendezvous}")
    };
    let body = async |comm: Comm| {
        let is_first_try = variable("TORCHELASTIC_RESTART_COUNT") == "0";
        if variable("RENDEZVOUS_KIND") == "alone" && is_first_try && comm.rank() == 1 {
            die();
        }
        work(comm, 4).await;
    };
    let settings = [
        "RENDEZVOUS_KIND=alone UNISONO_NETWORK=",
        "RENDEZVOUS_KIND=static",
        "RENDEZVOUS_KIND=c10d",
    ];
    as_hosts(2, &settings, || launch("torchrun", options, body), all_succeed);
}

#[test]
#[ignore = "needs user namespaces"]
fn hosts_in_namespaces_start_in_any_order() {
    let host = || {
        if std::env::var_os(IS_LAUNCHED).is_none() && variable("TEST_HOST") == variable("LAST") {
            std::thread::sleep(Duration::from_millis(500));
        }
        run(4, async |comm| work(comm, 12).await);
    };
    as_hosts(3, &["LAST=0", "LAST=2 UNISONO_RENDEZVOUS=first:7000"], host, all_succeed);
}

/// A host that loses power says nothing, so leaving it out takes the timeout and a majority. If only its ranks
/// die, its kernel says so.
#[test]
#[ignore = "needs user namespaces"]
fn hosts_in_namespaces_shrink_around_one_that_is_lost_with_all_its_ranks() {
    let body = async |mut comm: Comm| {
        add_up(&mut comm, 100_000).await.unwrap();
        pids(&mut comm).await;
        if variable("TEST_HOST") == "0" {
            plug(&variable("TEST_PORT"), &variable("BRIDGE"));
            die();
        }
        let error = work_until_failure(&mut comm).await;
        assert!(matches!(error, Error::PeerLost { rank: 0..3, .. }), "{error}");
        comm = comm.shrink().await.unwrap();
        assert_eq!(old_ranks(&comm), [3, 4, 5, 6, 7, 8]);
        work(comm, 6).await;
    };
    let settings = ["BRIDGE=main UNISONO_TIMEOUT=1h", &format!("BRIDGE=island {SILENCE}")];
    as_hosts(
        3,
        &settings,
        || run(3, body),
        |endings| {
            assert_eq!(endings[0].status.code(), Some(128 + libc::SIGKILL));
            endings[1..].iter().for_each(|ending| assert!(ending.status.success()));
        },
    );
}
