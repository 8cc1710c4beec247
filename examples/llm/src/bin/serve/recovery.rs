//! Making the team whole again after it has lost a rank.
//!
//! Every rank holds a part of the model, so a short team can serve nobody. `recover` puts a replacement
//! where the lost rank was, and so the survivors keep the weights that they have loaded.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use unisono::{Comm, Error};

/// For how long one call of `recover` waits. The requests that it has held up then fail.
const ATTEMPT: Duration = Duration::from_secs(10);
/// The ranks end if the team stays short for so long.
const LONGEST_OUTAGE: Duration = Duration::from_secs(600);
const WATCH_PERIOD: Duration = Duration::from_millis(20);

/// What a rank does besides waiting, while its team is short. An error ends the rank.
pub trait Outage {
    /// Is called often, and last when the team is whole, with the ranks that are in the job.
    fn watch(&mut self, _present: &[usize]) -> Result<()> {
        Ok(())
    }

    /// Is called each time that an attempt has left the team short.
    fn drags_on(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A rank that only waits.
pub struct Wait;

impl Outage for Wait {}

/// Whether an error of the model came from the team's loss of a rank. A team that has failed gives its
/// error to every call, and candle does not pass the error's type on.
pub fn has_lost_a_rank(comm: &mut Comm) -> bool {
    matches!(comm.barrier().wait(), Err(Error::PeerLost { .. } | Error::Aborted { .. }))
}

/// Recovers the team until it has all ranks of the job.
pub fn make_whole(comm: &mut Comm, outage: &mut dyn Outage) -> Result<()> {
    let (job, start) = (comm.job(), Instant::now());
    loop {
        let recovery = comm.recover(ATTEMPT);
        let waiter = thread::Builder::new().spawn(|| recovery.wait())?;
        while !waiter.is_finished() {
            outage.watch(&job.present_ranks())?;
            thread::sleep(WATCH_PERIOD);
        }
        *comm = waiter.join().expect("waiting does not panic")?;
        if comm.size() == job.size() {
            return outage.watch(&Vec::from_iter(0..job.size()));
        }
        ensure!(start.elapsed() < LONGEST_OUTAGE, "no replacement came in {LONGEST_OUTAGE:?}");
        outage.drags_on()?;
        // Without a rank that can hold the rendezvous, an attempt ends at once.
        thread::sleep(ATTEMPT / 10);
    }
}
