//! Which job a process belongs to, and which launcher gives it its rank.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use unisono::{Comm, Config, Reduce};

use crate::support::*;
use common::block_on;
use common::process::eventually;

/// In a process that a test has started, does what its variables say and exits.
///
/// The rank prints `connecting` once it has begun to connect. It then contributes `VALUE` to an
/// allreduce, and prints `sum S of N` or the error.
fn act_as_rank() {
    let variable = |name| std::env::var(name).ok();
    if variable("PROGRAM").is_none() {
        return;
    }
    let start_helper = || {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let child = child.args(std::env::args_os().skip(1)).env_remove("CHILD");
        child.status().unwrap();
    };
    let outcome = block_on(async {
        let config = variable("DEFAULTS").map_or_else(Config::from_env, |_| Ok(Config::default()));
        let mut connecting = std::pin::pin!(Comm::connect(config?));
        let early = tokio::time::timeout(std::time::Duration::from_millis(100), &mut connecting);
        let early = early.await;
        // This goes through the progress thread, so that thread has begun to connect by now.
        unisono::status(Some("no such job")).await?;
        if variable("CHILD").as_deref() == Some("early") {
            start_helper();
        }
        println!("\nconnecting");
        let mut comm = if let Ok(comm) = early { comm? } else { connecting.await? };
        if variable("CHILD").as_deref() == Some("late") {
            start_helper();
        }
        if let Some(rank) = variable("REPLACE") {
            pids(&mut comm).await;
            if rank == "1" {
                die();
            }
            work_until_failure(&mut comm).await;
            comm = comm.shrink().await?.grow(2, AMPLE).await?.unwrap();
        }
        if let Some(size) = variable("GROW") {
            comm = comm.grow(size.parse().unwrap(), AMPLE).await?.unwrap();
        }
        let value: u32 = variable("VALUE").map_or(1, |it| it.parse().unwrap());
        let sum = comm.allreduce(vec![value], Reduce::Sum).await?[0];
        let size = comm.size();
        comm.close().await.map(|()| format!("sum {sum} of {size}"))
    });
    println!("\n{}", outcome.unwrap_or_else(|error| format!("error {error}")));
    std::process::exit(0);
}

/// A shell command in which `$PROGRAM` is a rank and `$RUN` is `unisono run`.
struct Started(Child, BufReader<std::process::ChildStdout>, String);

fn start(script: &str) -> Started {
    let (test, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    let program = format!(
        "{} {} --exact --nocapture --include-ignored",
        test.display(),
        thread.name().unwrap()
    );
    let mut child = Command::new("timeout")
        .args(["120", "sh", "-c", script])
        .env("PROGRAM", program)
        .env("RUN", concat!(env!("CARGO_BIN_EXE_unisono"), " run"))
        .envs([("UNISONO_SECRET", "open-sesame"), ("UCX_NET_DEVICES", "lo")])
        .envs([("HYDRA_LAUNCHER", "fork"), ("HYDRA_IFACE", "lo")])
        .envs(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|it| (it, "1")))
        .env("OMPI_MCA_rmaps_base_oversubscribe", "1")
        .env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    println!("{script}");
    let output = BufReader::new(child.stdout.take().unwrap());
    Started(child, output, String::new())
}

impl Started {
    fn until_connecting(mut self) -> Started {
        while !self.2.ends_with("\nconnecting\n") {
            assert_ne!(self.1.read_line(&mut self.2).unwrap(), 0, "{}", self.2);
        }
        self
    }

    /// The sums and the errors, sorted.
    fn outcomes(mut self) -> Vec<String> {
        self.1.read_to_string(&mut self.2).unwrap();
        let is_outcome = |line: &&str| line.starts_with("sum ") || line.starts_with("error ");
        let mut outcomes = Vec::from_iter(self.2.lines().filter(is_outcome).map(String::from));
        outcomes.sort();
        outcomes
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        // `timeout` passes the signal on to its process group.
        let pid = rustix::process::Pid::from_child(&self.0);
        let _ = rustix::process::kill_process(pid, rustix::process::Signal::TERM);
        let _ = self.0.wait();
    }
}

#[track_caller]
fn assert_error(outcome: &str, words: &[&str]) {
    assert!(
        outcome.starts_with("error") && words.iter().all(|it| outcome.contains(it)),
        "{outcome}"
    );
}

/// Host `host` of job `job`, which stand for `$H` and `$J` in `launch`.
fn host(launch: &str, rendezvous: &str, job: u32, host: u32) -> Started {
    start(&format!("export J={job} VALUE={job} H={host} UNISONO_RENDEZVOUS={rendezvous}; {launch}"))
}

const BARE: &str = "RANK=$H WORLD_SIZE=2";
const SRUN: &str = "SLURM_PROCID=$H SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=$H OMPI_COMM_WORLD_SIZE=2";
const TORCHRUN: &str = "RANK=$H WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 GROUP_WORLD_SIZE=2";
const NODES: &str = "$RUN -n 1 --nodes 2 --node-rank $H --rendezvous $UNISONO_RENDEZVOUS --";

#[test]
fn a_rank_of_another_launch_is_refused_and_the_job_forms() {
    act_as_rank();
    for (launch, difference) in [
        (format!("{SRUN} SLURM_JOB_ID=$J SLURM_STEP_ID=0 $PROGRAM"), "SLURM_JOB_ID"),
        (format!("{SRUN} SLURM_JOB_ID=7 SLURM_STEP_ID=$J $PROGRAM"), "SLURM_STEP_ID"),
        (format!("{BARE} SLURM_JOB_ID=$J $PROGRAM"), "SLURM_JOB_ID"),
        (format!("{BARE} PBS_JOBID=$J $PROGRAM"), "PBS_JOBID"),
        ("RANK=$H WORLD_SIZE=$((J + 1)) $PROGRAM".into(), "size"),
        (format!("{TORCHRUN} TORCHELASTIC_RUN_ID=$J $PROGRAM"), "TORCHELASTIC_RUN_ID"),
        (format!("{TORCHRUN} TORCHELASTIC_RUN_ID=none MASTER_PORT=$J $PROGRAM"), "MASTER_PORT"),
        (format!("{TORCHRUN} {SRUN} SLURM_STEP_ID=$J $PROGRAM"), "SLURM_STEP_ID"),
        (format!("{OPEN_MPI} PMIX_NAMESPACE=$J $PROGRAM"), "PMIX_NAMESPACE"),
        (format!("{BARE} {OPEN_MPI} PMIX_NAMESPACE=$J $PROGRAM"), "PMIX_NAMESPACE"),
        (format!("SLURM_JOB_ID=$J {NODES} $PROGRAM"), "SLURM_JOB_ID"),
        (format!("{NODES} $PROGRAM --skip job$J"), "command"),
    ] {
        let rendezvous = free_address();
        let first = host(&launch, &rendezvous, 1, 0).until_connecting();
        for number in [1, 0] {
            let stranger = host(&launch, &rendezvous, 1000, number).outcomes();
            assert_error(&stranger[0], &["another job", difference, "UNISONO_JOB"]);
        }
        assert_eq!(host(&launch, &rendezvous, 1, 1).outcomes(), ["sum 2 of 2"]);
        assert_eq!(first.outcomes(), ["sum 2 of 2"]);
    }
}

#[test]
fn what_differs_between_the_hosts_of_one_launch_does_not_part_them() {
    act_as_rank();
    let own_step = "SLURM_JOB_ID=7 SLURM_STEP_ID=$H SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
    for launch in [
        format!("{TORCHRUN} TORCHELASTIC_RESTART_COUNT=$H MASTER_ADDR=name$H $PROGRAM"),
        format!("{TORCHRUN} {own_step} $PROGRAM"),
        format!("{own_step} MASTER_PORT=1$H {NODES} $PROGRAM"),
        format!("{OPEN_MPI} PMIX_NAMESPACE=x SLURM_JOB_ID=${{H#1}} SLURM_STEP_ID=$H $PROGRAM"),
        format!("UNISONO_JOB=ours SLURM_JOB_ID=$H {NODES} $PROGRAM --skip host$H"),
    ] {
        let rendezvous = free_address();
        for host in [0, 1].map(|number| host(&launch, &rendezvous, 1, number)) {
            assert_eq!(host.outcomes(), ["sum 2 of 2"]);
        }
    }
}

#[test]
fn a_joiner_from_another_launch_gets_in() {
    act_as_rank();
    let rendezvous = free_address();
    let launch = format!("GROW=3 SLURM_JOB_ID=$J {NODES} $PROGRAM");
    let team = [0, 1].map(|number| host(&launch, &rendezvous, 1, number));
    let joiner = host("UNISONO_JOIN=1 SLURM_JOB_ID=$J $PROGRAM", &rendezvous, 1000, 0);
    for host in team.into_iter().chain([joiner]) {
        assert_eq!(host.outcomes(), ["sum 1002 of 3"]);
    }
}

/// MPICH's `mpiexec` takes two addresses of this machine for two hosts.
#[test]
#[ignore = "needs MPICH's mpiexec"]
fn two_launches_of_mpich_on_two_hosts_do_not_mix() {
    act_as_rank();
    let folder = tempfile::tempdir().unwrap();
    let gate = folder.path().join("gate").display().to_string();
    let mpiexec = "mpiexec -hosts 127.0.0.1,127.0.0.2 -n 2";
    let late = format!("until [ $PMI_RANK = 0 -o -e {gate} ]; do sleep 0.02; done; exec $PROGRAM");
    let rendezvous = free_address();
    let first = host(&format!("{mpiexec} sh -c '{late}'"), &rendezvous, 1, 0).until_connecting();
    let second = host(&format!("{mpiexec} $PROGRAM"), &rendezvous, 1000, 0).outcomes();
    assert_eq!(second.len(), 2);
    second.iter().for_each(|it| assert_error(it, &["another job", "mpiexec"]));
    std::fs::write(gate, "").unwrap();
    assert_eq!(first.outcomes(), ["sum 2 of 2"; 2]);
}

/// Rank 1 of the first job starts only when the second job has ended.
#[test]
fn jobs_on_one_host_do_not_mix_whatever_they_inherit() {
    act_as_rank();
    for launch in [
        "SLURM_JOB_ID=7 DEFAULTS=1 $RUN -n 2 --",
        "MASTER_PORT=29500 mpiexec -n 2 sh -c 'export WORLD_SIZE=2 \
         RANK=$PMI_RANK$OMPI_COMM_WORLD_RANK; exec \"$@\"' sh",
    ] {
        let folder = tempfile::tempdir().unwrap();
        let gate = folder.path().join("gate").display().to_string();
        let late = format!("until [ $RANK = 0 -o -e {gate} ]; do sleep 0.02; done; exec $PROGRAM");
        let first = start(&format!("{launch} sh -c '{late}'")).until_connecting();
        let second = start(&format!("VALUE=1000 {launch} $PROGRAM"));
        assert_eq!(second.outcomes(), ["sum 2000 of 2"; 2]);
        std::fs::write(gate, "").unwrap();
        assert_eq!(first.outcomes(), ["sum 2 of 2"; 2]);
    }
}

/// `mpiexec` is whichever MPI is installed.
#[test]
fn the_innermost_launcher_gives_the_team() {
    act_as_rank();
    let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
    let wrapper = "RANK=$((2 - $PMI_RANK$OMPI_COMM_WORLD_RANK)) WORLD_SIZE=3";
    for (script, teams) in [
        ("RANK=0 WORLD_SIZE=1 mpiexec -n 3 $PROGRAM".into(), 1),
        ("RANK=0 WORLD_SIZE=3 MASTER_PORT=1 mpiexec -n 3 sh -c '$PROGRAM; true'".into(), 1),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 mpiexec -n 3 $PROGRAM".into(), 1),
        ("$RUN -n 2 --bind none -- mpiexec -n 3 $PROGRAM".into(), 2),
        ("mpiexec -n 2 $RUN -n 3 -- $PROGRAM".into(), 2),
        (format!("{step} $RUN -n 3 -- $PROGRAM"), 1),
        (format!("{step} mpiexec -n 3 $PROGRAM"), 1),
        (format!("mpiexec -n 3 sh -c 'export {wrapper}; exec $PROGRAM'"), 1),
    ] {
        assert_eq!(start(&script).outcomes(), vec!["sum 3 of 3"; 3 * teams]);
    }
    let alone = start("mpiexec -n 2 $RUN -n 1 -- $PROGRAM");
    assert_eq!(alone.outcomes(), ["sum 1 of 1"; 2]);
}

/// srun's tasks are children of a daemon, whose environment shows nothing of either launcher.
#[test]
fn launchers_that_cannot_be_put_in_order_are_listed() {
    act_as_rank();
    let srun = "SLURM_JOB_ID=$$ SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3";
    for (variables, words) in [
        (format!("RANK=0 WORLD_SIZE=1 {srun}"), ["WORLD_SIZE=1", "SLURM_STEP_NUM_TASKS=3"]),
        (format!("PMI_RANK=0 PMI_SIZE=1 {srun}"), ["PMI_SIZE=1", "SLURM_PROCID=1"]),
        (format!("RANK=1 WORLD_SIZE=2 {srun}"), ["WORLD_SIZE=2", "SLURM_STEP_NUM_TASKS=3"]),
        ("RANK=0 WORLD_SIZE=1 PMI_ID=2".into(), ["WORLD_SIZE=1", "PMI_ID=2"]),
        ("PMI_ID=0 MPI_LOCALNRANKS=2".into(), ["PMI_ID", "how many ranks"]),
    ] {
        let outcomes =
            start(&format!("UNISONO_START_TIMEOUT=200ms {variables} $PROGRAM")).outcomes();
        assert_error(&outcomes[0], &words);
    }
}

#[test]
fn a_program_that_a_rank_starts_is_told_that_the_rank_is_taken() {
    act_as_rank();
    let job = format!("UNISONO_JOB=test-{:x}", fastrand::u64(..));
    for (rendezvous_setting, moment, rank) in
        [(&job, "late", 1), (&job, "late", 0), (&job, "early", 0), (&over_tcp(), "early", 1)]
    {
        let common = format!("{rendezvous_setting} WORLD_SIZE=2");
        let parent = start(&format!("{common} RANK={rank} CHILD={moment} $PROGRAM"));
        let mut parent = parent.until_connecting();
        while moment == "early" && !parent.2.contains("\nerror") {
            assert_ne!(parent.1.read_line(&mut parent.2).unwrap(), 0);
        }
        let peer = start(&format!("{common} RANK={} $PROGRAM", 1 - rank));
        let outcomes = parent.outcomes();
        assert_error(&outcomes[0], &[&format!("rank {rank} is taken"), "process"]);
        assert_eq!([&outcomes[1], &peer.outcomes()[0]], ["sum 2 of 2"; 2]);
    }
}

#[test]
fn a_program_that_a_replacement_starts_does_not_join() {
    act_as_rank();
    let rank = "if [ $UNISONO_JOIN ]; then export CHILD=late; else export REPLACE=$RANK; fi";
    let job = format!("$RUN -n 2 --restarts 1 -- sh -c '{rank}; exec $PROGRAM'");
    let outcomes = start(&job).outcomes();
    assert_error(&outcomes[0], &["rank 1 is taken"]);
    assert_eq!(outcomes[1..], ["sum 2 of 2"; 2]);
}

#[test]
fn a_process_may_connect_twice() {
    common::jobs([2]).variants([""]).run(async |mut first| {
        add_up(&mut Comm::from_env().await.unwrap(), 10).await.unwrap();
        add_up(&mut first, 10).await.unwrap();
    });
}

/// The victim is killed before it dials the rendezvous, or while it waits there for the last rank.
#[test]
fn a_rank_that_is_killed_before_the_team_has_formed_is_started_again() {
    act_as_rank();
    let at_once = "kill -9 $$";
    let waiting = "$PROGRAM > out & until grep -qs ^connecting out; do sleep 0.02; done; \
                   kill -9 $!; wait; exit 1";
    for (victim, death) in [(0, at_once), (1, at_once), (0, waiting), (1, waiting)] {
        let folder = tempfile::tempdir().unwrap();
        let rank = format!(
            "if [ $RANK = {victim} ]; then mkdir first 2> /dev/null && {{ {death}; }}; touch second; fi
             until [ $RANK != 2 -o -e second ]; do sleep 0.02; done; exec $PROGRAM"
        );
        let folder = folder.path().display();
        let job = start(&format!("cd {folder}; $RUN -n 3 --restarts 1 -- sh -c '{rank}'"));
        assert_eq!(job.outcomes(), ["sum 3 of 3"; 3]);
    }
}

#[test]
fn time_for_which_a_job_is_stopped_does_not_count_against_connecting() {
    use rustix::process::{Pid, Signal, kill_process};
    act_as_rank();
    let meetings = [format!("UNISONO_JOB=test-{:x}", fastrand::u64(..)), over_tcp()];
    let rank = |rendezvous_setting: &str, rank: usize| {
        start(&format!(
            "echo $$; {rendezvous_setting} {SILENCE} UNISONO_START_TIMEOUT=4s RANK={rank} WORLD_SIZE=3 exec $PROGRAM"
        ))
    };
    // One job is stopped with its rendezvous open, and the other before rank 0 has come.
    let stopped = [(0, 0), (0, 1), (1, 1), (1, 2)]
        .map(|(job, number)| rank(&meetings[job], number))
        .map(Started::until_connecting);
    let pid = |it: &Started| Pid::from_raw(it.2.lines().next()?.parse().ok()?);
    let pids = Vec::from_iter(stopped.iter().map(|it| pid(it).unwrap()));
    pids.iter().for_each(|&pid| kill_process(pid, Signal::STOP).unwrap());
    eventually("the ranks are stopped", || pids.iter().all(|&pid| is_frozen(pid)));
    std::thread::sleep(std::time::Duration::from_millis(5200));
    pids.iter().for_each(|&pid| kill_process(pid, Signal::CONT).unwrap());
    let last = [rank(&meetings[0], 2), rank(&meetings[1], 0)];
    for rank in stopped.into_iter().chain(last) {
        assert_eq!(rank.outcomes(), ["sum 3 of 3"]);
    }
}
