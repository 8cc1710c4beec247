//! Jobs that start as they do on clusters, on hosts made of namespaces that only the test sees. The
//! tests need `unshare`, `nsenter`, `ip` and the right to make user namespaces:
//!
//! ```sh
//! cargo test --test cluster -- --ignored
//! ```
#![cfg(feature = "cli")]

mod doctor;
mod explaining;
mod forming;
mod network;
mod process;
mod rank;
mod recipes;
mod rejoining;
mod ssh;
