//! The disk cache of compiled kernels.
//!
//! A file is named by the digest of its key, which holds everything that the code depends on. The
//! file starts with the digest of the code, so a damaged file is rebuilt and never loaded.

use std::io::{self, Write};
use std::path::Path;

use crate::error::Result;

/// The code for `key`, from the user's cache or else from `make`.
pub(super) fn get_or_make(key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    match xdg::BaseDirectories::new().cache_home {
        Some(folder) => get_or_make_in(&folder.join("unisono/kernels"), key, make),
        None => make(),
    }
}

fn get_or_make_in(
    folder: &Path,
    key: &str,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let entry = folder.join(blake3::hash(key.as_bytes()).to_string());
    if let Some(code) = read(&entry) {
        return Ok(code);
    }
    let code = make()?;
    if let Err(error) = write(folder, &entry, &code) {
        tracing::debug!(%error, ?folder, "a kernel could not be cached");
    }
    Ok(code)
}

fn read(entry: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(entry).ok()?;
    let (digest, code) = bytes.split_first_chunk()?;
    (blake3::hash(code) == *digest).then(|| code.to_vec())
}

/// Writes atomically, because other ranks may be reading or writing the same entry.
fn write(folder: &Path, entry: &Path, code: &[u8]) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[blake3::hash(code).as_bytes(), code].concat())?;
    file.persist(entry)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::get_or_make_in;

    #[test]
    fn an_entry_is_reused_until_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let get = |key, byte| get_or_make_in(folder.path(), key, || Ok(vec![byte; 99]));
        assert_eq!(get("one", 1).unwrap(), [1; 99]);
        let entry = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
        let damages: [fn(&mut Vec<u8>); 3] = [Vec::clear, |it| it.truncate(70), |it| it[50] ^= 1];
        for (damage, fresh) in damages.into_iter().zip(2..) {
            assert_eq!(get("one", 0).unwrap(), [fresh - 1; 99]);
            let mut bytes = std::fs::read(&entry).unwrap();
            damage(&mut bytes);
            std::fs::write(&entry, bytes).unwrap();
            assert_eq!(get("one", fresh).unwrap(), [fresh; 99]);
        }
        assert_eq!(get("other", 9).unwrap(), [9; 99]);
        let unwritable = entry.join("folder");
        assert_eq!(get_or_make_in(&unwritable, "one", || Ok(vec![7])).unwrap(), [7]);
    }
}
