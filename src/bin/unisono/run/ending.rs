//! The last of a job's output, and the statuses of jobs that no rank has failed.

use std::io;
use std::time::Duration;

use tokio::time::sleep;

use super::link::{Link, Order, Report};
use crate::os::{Signal, signals};

/// How long a job that a signal has ended waits for a reader to take the last of its output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Waits for `writing`, and returns a status if that does not succeed. The wait for a slow reader has
/// no limit until a signal asks the job to end, which `stop_signal` has if it is set.
pub async fn finish_output(
    writing: impl Future<Output = io::Result<()>>,
    link: &mut Link<Report, Order>,
    mut stop_signal: Option<Signal>,
) -> Option<u8> {
    let timed_out = async {
        while stop_signal.is_none() {
            let stops =
                |signal: &Signal| *signal == Signal::KILL || signals::ENDING.contains(signal);
            stop_signal = link.next_order().await.signal().filter(stops);
        }
        sleep(DRAIN_TIMEOUT).await;
        stop_signal.map(status_for)
    };
    tokio::select! {
        status = timed_out => status,
        written = writing => written.err().as_ref().map(status_for_lost_output),
    }
}

/// The status that a shell gives for a process that `signal` has killed.
pub fn status_for(signal: Signal) -> u8 {
    128 + signal.as_raw() as u8
}

pub fn status_for_lost_output(error: &io::Error) -> u8 {
    if error.kind() == io::ErrorKind::BrokenPipe { status_for(Signal::PIPE) } else { 1 }
}
