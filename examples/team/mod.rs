//! How the short examples get their ranks.

use futures::future::try_join_all;
use unisono::{Comm, Result};

/// Under `unisono run` or another launcher, this process is one rank. Alone, it is four, which
/// share a thread.
#[tokio::main(flavor = "current_thread")]
pub async fn run(rank: impl AsyncFn(Comm) -> Result<()>) -> Result<()> {
    match unisono::launcher() {
        Some(_) => rank(Comm::from_env().await?).await,
        None => try_join_all(Comm::local(4)?.into_iter().map(|comm| rank(comm))).await.map(drop),
    }
}
