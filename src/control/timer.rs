//! Time limits for connecting, which leave out the time for which this process was stopped.
//!
//! Ctrl-Z stops all ranks of a host. By the system's clock their limits would have run out when they
//! are continued, although no rank was late.

use std::time::Duration;

use tokio::time::{Instant, sleep};

const STEP: Duration = Duration::from_millis(100);
/// A step that took longer was interrupted, and counts as this long.
const LONGEST_STEP: Duration = Duration::from_millis(500);

/// The time limit has run out.
pub(crate) struct Expired;

/// Waits until this process has been running for `limit`. Time passes only while it is polled.
pub(crate) async fn expiry(limit: Duration) {
    let mut left = limit;
    loop {
        let start = Instant::now();
        sleep(left.min(STEP)).await;
        left = left.saturating_sub(start.elapsed().min(LONGEST_STEP));
        if left.is_zero() {
            return;
        }
    }
}

/// As tokio's `timeout`, but by the clock of [`expiry`].
pub(crate) async fn timeout<F: Future>(limit: Duration, work: F) -> Result<F::Output, Expired> {
    tokio::select! {
        biased;
        output = work => Ok(output),
        () = expiry(limit) => Err(Expired),
    }
}
