//! Finding the NVIDIA libraries that pip has installed, which the loader does not search for.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// Where pip has put the libraries of NVIDIA's `package`: in the active environment, beside any
/// Python on the path, or in the user's home.
pub(crate) fn wheel_folders(package: &str) -> Vec<PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let on_path = pythons_prefixes(&env::var_os("PATH").unwrap_or_default());
    let home = env::home_dir().map(|home| home.join(".local"));
    let prefixes = active.map(PathBuf::from).chain(on_path).chain(home);
    prefixes.filter(|it| it.is_absolute()).flat_map(|it| folders_under(&it, package)).collect()
}

/// The parent of any other folder on the path may be one that everybody can write to, such as /tmp.
fn pythons_prefixes(path: &OsStr) -> Vec<PathBuf> {
    let has_python = |bin: &PathBuf| bin.ends_with("bin") && bin.join("python3").exists();
    env::split_paths(path).filter(has_python).filter_map(|bin| Some(bin.parent()?.into())).collect()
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

    #[test]
    fn only_a_python_on_the_path_leads_to_wheels() {
        let root = tempfile::tempdir().unwrap();
        let folders = ["python/bin", "other/bin", "tools"].map(|it| root.path().join(it));
        folders.iter().try_for_each(std::fs::create_dir_all).unwrap();
        std::fs::write(folders[0].join("python3"), "").unwrap();
        let path = std::env::join_paths(folders).unwrap();
        assert_eq!(super::pythons_prefixes(&path), [root.path().join("python")]);
    }
}
