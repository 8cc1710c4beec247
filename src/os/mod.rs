//! Thin wrappers around Linux and the processor.
//!
//! Every system call that the standard library and Tokio do not offer is made in this folder, so a
//! port to another system starts here. Nothing in it knows about ranks or collectives.

mod cache;
mod cpu;
pub(crate) mod environment;
mod fork;
pub(crate) mod interface;
pub(crate) mod library;
pub(crate) mod machine;
#[cfg(feature = "cuda")]
mod mailbox;
pub(crate) mod network;
mod pages;
mod poller;
pub(crate) mod process;
#[cfg(feature = "cuda")]
mod robust_mutex;
mod scheduling;
mod segment;
pub(crate) mod socket;
pub(crate) mod tcp;
mod word;

pub(crate) use cache::*;
pub(crate) use cpu::Caches;
pub use cpu::Cpu;
pub(crate) use environment::variable;
pub(crate) use fork::{CloseOnFork, ForkGeneration};
#[cfg(feature = "cuda")]
pub(crate) use mailbox::{Mailbox, MailboxName};
pub(crate) use pages::*;
pub(crate) use poller::{Poller, signal_event};
#[cfg(feature = "cuda")]
pub(crate) use robust_mutex::RobustMutex;
pub(crate) use scheduling::{current_cpu, move_off_cpu};
pub(crate) use segment::{Mapping, Segment};
pub(crate) use word::Word;

/// Bytes from the kernel's cryptographic random number generator.
pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux has random numbers once it has booted");
    bytes
}

/// Gives a warning that the user must see: through `tracing` if the program has a subscriber, and
/// otherwise on standard error. The write can block, so callers must not hold the engine's lock.
pub(crate) fn warn_user(message: impl std::fmt::Display) {
    use std::io::Write;
    let message = message.to_string();
    match tracing::dispatcher::get_default(|dispatch| {
        dispatch.is::<tracing::subscriber::NoSubscriber>()
    }) {
        true => drop(writeln!(std::io::stderr(), "unisono: {message}")),
        false => tracing::warn!("{message}"),
    }
}
