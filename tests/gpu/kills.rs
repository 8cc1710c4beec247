//! Processes that are killed in the middle of a call. `KILLS` sets how many, and the test prints how
//! soon the survivors had their errors.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, SystemTime};

use common::case::assert_same;
use common::on_tokio;
use common::random::number;
use rustix::process::{Signal, getpid, kill_process};
use unisono::Reduce::{Max, Sum};
use unisono::{Comm, Error};

use crate::{NATIVE, download, gpu, jobs_with, upload};

const SURVIVORS: usize = 2;
/// Each process has a context, which takes about half a gigabyte of the GPU.
const MOST_IN_A_JOB: usize = 25;

/// Returns, on a survivor, how long after the kill it had the error.
async fn lose_a_rank(mut team: Comm, round: usize) -> Duration {
    let stream = gpu();
    let mut slice = stream.alloc_zeros::<u32>([16, 1 << 18, 16 << 20][round % 3]).unwrap();
    slice = team.allreduce(slice, Sum).await.unwrap();
    let delay = Duration::from_micros(2000 + number(round) as u64 % 3000);
    let moment =
        team.broadcast_value(Some(&(SystemTime::now() + delay)).filter(|_| team.rank() == 0), 0);
    let killed_at: SystemTime = moment.await.unwrap();
    if team.rank() == SURVIVORS {
        std::thread::spawn(move || {
            std::thread::sleep(killed_at.duration_since(SystemTime::now()).unwrap_or_default());
            kill_process(getpid(), Signal::KILL)
        });
    }
    let error = loop {
        let outcome = if round.is_multiple_of(2) {
            let calls = [(); 4].map(|()| team.allreduce(&mut slice, Sum).enqueued().map(|it| it.1));
            calls.into_iter().try_for_each(|completion| completion?.wait())
        } else {
            team.allreduce(slice.clone(), Sum).await.map(drop)
        };
        if let Err(error) = outcome {
            break error;
        }
    };
    let took = killed_at.elapsed().unwrap();
    assert!(matches!(error, Error::PeerLost { rank: SURVIVORS, .. }), "{error}");
    let mut rest = team.shrink().await.unwrap();
    let sum = rest.allreduce(upload(&stream, &[round; 999]), Sum).await.unwrap();
    assert_same(&download(&sum), &[SURVIVORS * round; 999], round);
    rest.allreduce(vec![took.as_micros()], Max)
        .await
        .map(|it| Duration::from_micros(it[0] as u64))
        .unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn survivors_of_each_kill_get_the_error_shrink_and_go_on() {
    let kills: usize = std::env::var("KILLS").map_or(6, |it| it.parse().unwrap());
    let rank = on_tokio(async |mut comm| {
        let _context = gpu();
        let (rank, mut teams) = (comm.rank(), Vec::new());
        for victim in SURVIVORS..comm.size() {
            let is_member = rank < SURVIVORS || rank == victim;
            let team = comm.split(if is_member { 0 } else { rank as u32 }, 0).await.unwrap();
            teams.extend(is_member.then_some((team, victim)));
        }
        for (mut team, victim) in teams {
            team.barrier().await.unwrap();
            let took = lose_a_rank(team, victim).await;
            (rank == 0).then(|| println!("took {}", took.as_micros()));
        }
    });
    let sizes =
        (0..kills).step_by(MOST_IN_A_JOB).map(|done| SURVIVORS + MOST_IN_A_JOB.min(kills - done));
    let times = std::cell::RefCell::new(Vec::new());
    jobs_with(sizes, [format!("{NATIVE} UNISONO_DEADLINE=100s")]).run_and_check(rank, |endings| {
        let (survivors, victims) = endings.split_at(SURVIVORS);
        survivors.iter().for_each(|it| it.assert_success());
        assert!(victims.iter().all(|it| it.status.signal() == Some(Signal::KILL.as_raw())));
        let took = survivors[0].output.lines().filter_map(|it| it.strip_prefix("took "));
        times.borrow_mut().extend(took.map(|it| Duration::from_micros(it.parse().unwrap())));
    });
    let mut times = times.into_inner();
    times.sort();
    assert_eq!(times.len(), kills);
    println!(
        "{kills} kills: the error took {:?} in the median, and {:?} at most",
        times[kills / 2],
        times[kills - 1]
    );
}
