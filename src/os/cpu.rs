//! The machine's topology and cache sizes, as sysfs reports them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

const CPUS: &str = "/sys/devices/system/cpu";

/// A CPU and the hardware that it shares with others. In sorted order, adjacent CPUs share the
/// most.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu {
    /// The CPU's package, NUMA node, level 3 cache, level 2 cache and core, where sysfs reports
    /// them.
    pub domains: [Option<usize>; 5],
    /// The CPU's number in an affinity mask.
    pub id: usize,
}

impl Cpu {
    /// Reads the topology of a CPU. Containers may hide parts of sysfs: a CPU of which nothing is
    /// known counts as a core of its own.
    pub fn new(id: usize) -> Self {
        Cpu::read(Path::new(CPUS), id)
    }

    fn read(root: &Path, id: usize) -> Self {
        let directory = root.join(format!("cpu{id}"));
        let package = first_number(directory.join("topology/physical_package_id"));
        let core = first_number(directory.join("topology/thread_siblings_list")).or(Some(id));
        let node = entries(&directory)
            .find_map(|path| path.file_name()?.to_str()?.strip_prefix("node")?.parse().ok());
        let cache = |level| first_number(cache(&directory, level)?.join("shared_cpu_list"));
        Self { domains: [package, node, cache(3), cache(2), core], id }
    }
}

/// The sizes of the first CPU's caches, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Caches {
    /// The level 2 cache, clamped to the range for which the shared-memory thresholds were tuned.
    /// It is 1 MiB if sysfs does not report it.
    pub level_2: usize,
    /// The level 3 cache if it is a victim cache, which holds only what a few nearby cores have
    /// evicted, as on AMD's processors. Otherwise zero.
    pub victim: usize,
}

impl Caches {
    pub fn here() -> Caches {
        fn size(level: usize) -> Option<usize> {
            let text =
                fs::read_to_string(cache(&Path::new(CPUS).join("cpu0"), level)?.join("size"));
            crate::notation::parse_size(&text.ok()?).ok()
        }
        static HERE: LazyLock<Caches> = LazyLock::new(|| Caches {
            level_2: size(2).unwrap_or(1 << 20).clamp(512 << 10, 4 << 20),
            victim: size(3).filter(|_| is_amd()).unwrap_or(0),
        });
        *HERE
    }
}

fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn cache(cpu: &Path, level: usize) -> Option<PathBuf> {
    entries(&cpu.join("cache")).find(|cache| first_number(cache.join("level")) == Some(level))
}

pub(super) fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The number that a file starts with. For a CPU list such as `4-7,12`, the first CPU serves to
/// identify the cache or core that the listed CPUs share.
pub(super) fn first_number(path: PathBuf) -> Option<usize> {
    fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sysfs_is_read_and_may_have_gaps() {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("topology/physical_package_id", "1\n"),
            ("topology/thread_siblings_list", "6,14\n"),
            ("node2/cpulist", "4-7,12-15\n"),
            ("cache/index3/level", "3\n"),
            ("cache/index3/shared_cpu_list", "4-7,12-15\n"),
        ] {
            let path = root.path().join("cpu14").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(Cpu::read(root.path(), 14).domains, [Some(1), Some(2), Some(4), None, Some(6)]);
        assert_eq!(Cpu::read(root.path(), 3).domains, [None, None, None, None, Some(3)]);
    }
}
