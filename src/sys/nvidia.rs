//! What loading NCCL and loading NVRTC have in common.

use std::env;
use std::path::{Path, PathBuf};

/// Where pip has put the libraries of NVIDIA's `package`: in the active environment, beside any
/// Python on the path, or in the user's home.
pub(crate) fn wheel_folders(package: &str) -> Vec<PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).filter_map(|bin| bin.parent().map(Path::to_owned));
    let home = env::home_dir().map(|home| home.join(".local"));
    let prefixes = active.map(PathBuf::from).chain(on_path).chain(home);
    prefixes.flat_map(|prefix| folders_under(&prefix, package)).collect()
}

fn folders_under(prefix: &Path, package: &str) -> Vec<PathBuf> {
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let sites =
        pythons.flat_map(|it| ["site-packages", "dist-packages"].map(|site| it.path().join(site)));
    sites
        .map(|site| site.join("nvidia").join(package).join("lib"))
        .filter(|it| it.is_dir())
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wheel_is_found_under_any_python() {
        let prefix = tempfile::tempdir().unwrap();
        let folder = prefix.path().join("lib/python3.12/site-packages/nvidia/nccl/lib");
        std::fs::create_dir_all(&folder).unwrap();
        assert_eq!(super::folders_under(prefix.path(), "nccl"), [folder]);
        assert!(super::folders_under(prefix.path(), "cu13").is_empty());
    }
}
