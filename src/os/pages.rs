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

/// Asks for huge pages in memory that is about to be filled, which spares most of its page faults. The
/// kernel is free to refuse.
pub(crate) fn prefer_huge_pages(memory: &mut [std::mem::MaybeUninit<u8>]) {
    let page = page_size();
    let skipped = memory.as_ptr().align_offset(page).min(memory.len());
    let pages = &mut memory[skipped..];
    // SAFETY: the range lies in `memory`, and this advice changes none of its bytes.
    unsafe {
        libc::madvise(pages.as_mut_ptr().cast(), pages.len() / page * page, libc::MADV_HUGEPAGE)
    };
}
