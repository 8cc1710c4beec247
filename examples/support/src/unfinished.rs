//! Files that get their names only once they are complete.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// Makes a hidden file beside `target`, to be renamed to it, and with its permissions. Dropping it
/// removes it.
///
/// A process that is killed cannot do that, so this removes the files that earlier ones have left for
/// the same target. Those of running processes are locked, and stay.
pub fn beside(target: &Path) -> io::Result<NamedTempFile> {
    let (folder, name) =
        (target.parent().unwrap_or(target), target.file_name().unwrap_or_default());
    // The whole name might leave no room for the rest.
    let prefix = format!(".{:.32}.unfinished-", name.to_string_lossy());
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_left = entry.file_name().to_string_lossy().starts_with(&prefix)
            && File::options().write(true).open(entry.path()).is_ok_and(|it| it.try_lock().is_ok());
        if is_left {
            // Another process may be removing it too.
            _ = fs::remove_file(entry.path());
        }
    }
    let earlier = fs::metadata(target).ok().map(|it| it.permissions());
    let permissions = earlier.clone().unwrap_or(Permissions::from_mode(0o666));
    let file =
        tempfile::Builder::new().prefix(&prefix).permissions(permissions).tempfile_in(folder)?;
    // Creating it has applied the umask, which is right only for a new file.
    earlier.map_or(Ok(()), |it| file.as_file().set_permissions(it))?;
    // Where the file system has no locks, no file counts as left either.
    _ = file.as_file().try_lock();
    Ok(file)
}
