//! The machine's memory.

pub(crate) use rustix::param::page_size;

/// The bytes of RAM and swap together.
pub(crate) fn total_memory() -> u64 {
    let system = rustix::system::sysinfo();
    (system.totalram + system.totalswap) * u64::from(system.mem_unit)
}

/// Keeps the pages of `bytes` in RAM.
#[cfg(test)]
pub(crate) fn lock_pages(bytes: &mut [u8]) -> std::io::Result<()> {
    // SAFETY: the range is mapped, and locking changes no byte.
    Ok(unsafe { rustix::mm::mlock(bytes.as_mut_ptr().cast(), bytes.len()) }?)
}
