//! Thin, safe pieces over Linux and the processor.

#[cfg(feature = "cuda")]
pub(crate) mod allocation;
mod bulk;
mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod environment;
mod fork;
pub(crate) mod library;
#[cfg(feature = "cuda")]
pub(crate) mod nvidia;
mod queues;
mod segment;
pub(crate) mod machine;
pub(crate) mod process;
pub(crate) mod socket;
mod word;

pub(crate) use bulk::{copy_past_cache, fence_streams, stream, stream_line};
pub(crate) use cpu::{Caches, Cpu};
pub(crate) use fork::{CloseOnFork, ForkGeneration};
pub(crate) use queues::Queues;
pub(crate) use segment::{Mapping, Segment};
pub(crate) use word::Word;

use crate::notation::bare;

/// Asks for the cache line at `address`, which need not be valid, without waiting for it.
#[inline]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As [`prefetch`], into the second level of the cache.
#[inline]
pub(crate) fn prefetch_for_later(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as for `prefetch`.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As [`prefetch`], and takes the line from the other cores that hold it.
#[inline]
pub(crate) fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as for `prefetch`. Without a target feature, the intrinsic would fetch only to read.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Bytes that nobody can guess.
pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux has random numbers once it has booted");
    bytes
}

/// The [`bare`] value of an environment variable. A blank one counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(bare(&value.to_string_lossy()).to_owned()).filter(|value| !value.is_empty())
}

/// A warning that must be seen, even in a program that has not set up `tracing`.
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
