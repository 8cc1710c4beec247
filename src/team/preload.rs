//! Loading UCX and UCC while the process still has one thread.

use crate::coll::ucc;
use crate::config::{Config, TransportChoice};
use crate::error::Result;
use crate::transport::ucx;

/// Loads UCX and UCC now, if a job with these settings would use them.
///
/// As it loads, UCX rewrites the first instructions of libc's `mmap`, `munmap` and their like, and
/// another thread that runs one of them at that moment can crash. Connecting loads UCX before it starts
/// threads of its own. A program that has other threads by then, such as those of tokio's runtime,
/// closes the gap by calling this first.
///
/// ```
/// fn main() -> Result<(), Box<dyn std::error::Error>> {
///     let config = unisono::Config::from_env()?;
///     unisono::preload(&config)?;
///     tokio::runtime::Runtime::new()?.block_on(async {
///         Ok(unisono::Comm::connect(config).await?.close().await?)
///     })
/// }
/// ```
///
/// # Errors
/// [`Error::Unavailable`](crate::Error::Unavailable) if the settings ask for a library that is absent.
pub fn preload(config: &Config) -> Result<()> {
    // UCC brings the UCX that it was built for, and so comes first.
    ucc::load_if_selected(&config.clone().with_merged_rules())?;
    if config.transport == TransportChoice::Ucx {
        ucx::describe(config.ucx_library.as_deref())?;
    }
    // Finding out whether there is RDMA loads UCX.
    ucx::Rdma::if_relevant(config);
    Ok(())
}
