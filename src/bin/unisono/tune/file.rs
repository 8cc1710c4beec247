//! Updating the tuning file. Rules that were not measured again stay as they are, and so do
//! comments.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use unisono::Rules;

/// The end of each line that `unisono tune` has written. No other line is ever removed.
const MARK: &str = " # tuned";

pub struct TuningFile {
    pub path: PathBuf,
    lines: Vec<Vec<u8>>,
}

impl TuningFile {
    pub fn open(path: &Path) -> Result<TuningFile> {
        let file = match path.exists() {
            true => {
                Rules::from_file(path).context("it is left as it is")?;
                let text = std::fs::read(path)?;
                let lines = text.trim_ascii_end().split(|&byte| byte == b'\n').map(Vec::from);
                TuningFile { path: path.canonicalize()?, lines: lines.collect() }
            }
            false => {
                let about =
                    "# Rules that `unisono tune` measured. The first that fits a call decides.";
                let lines = vec![about.into(), Rules::file_heading().into()];
                TuningFile { path: std::path::absolute(path)?, lines }
            }
        };
        file.save()?;
        Ok(file)
    }

    /// Puts `rules` in place of those that an earlier run wrote for that collective and scope.
    pub fn replace(&mut self, collective: &str, scope: &str, rules: &[String]) -> Result<()> {
        let (start, middle) = (format!("{collective},"), format!(",{scope} = "));
        self.lines.retain(|line| {
            let line = String::from_utf8_lossy(line);
            !(line.starts_with(&start) && line.contains(&middle) && line.trim_end().ends_with(MARK))
        });
        self.lines.extend(rules.iter().map(|rule| format!("{rule}{MARK}").into()));
        self.save()
    }

    /// Puts `rule` in place of the link that an earlier run measured. Returns the rule for the link
    /// that the file now gives, in which the user's own figures come first.
    pub fn replace_link(&mut self, rule: &str) -> Result<String> {
        self.lines.retain(|it| {
            !(it.starts_with(b"link") && it.trim_ascii_end().ends_with(MARK.as_bytes()))
        });
        // The first line that is no comment has the version, and version 1 had no link.
        let is_heading = |line: &&mut Vec<u8>| {
            let line = String::from_utf8_lossy(line).to_lowercase();
            line.trim_start_matches('\u{feff}').trim_start().starts_with("version")
        };
        if let Some(heading) = self.lines.iter_mut().find(is_heading) {
            let comment = heading.iter().position(|&it| it == b'#').map(|it| &heading[it..]);
            let version = Rules::file_heading().into_bytes();
            *heading = comment.map_or(version.clone(), |it| [&version, it].join(&b' '));
        }
        self.lines.push(format!("{rule}{MARK}").into());
        self.save()?;
        let rules = Rules::from_file(&self.path)?.to_string();
        Ok(rules.split("; ").find(|it| it.starts_with("link")).unwrap_or(rule).into())
    }

    /// Replaces the file atomically.
    fn save(&self) -> Result<()> {
        let save = || {
            let mut fresh =
                tempfile::NamedTempFile::new_in(self.path.parent().unwrap_or(&self.path))?;
            fresh.write_all(&[self.lines.join(&b'\n'), vec![b'\n']].concat())?;
            let usual = PermissionsExt::from_mode(0o644);
            fresh
                .as_file()
                .set_permissions(self.path.metadata().map_or(usual, |it| it.permissions()))?;
            fresh.as_file().sync_all()?;
            fresh.persist(&self.path)?;
            anyhow::Ok(())
        };
        save().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
