//! Rules in a file, as `unisono tune` writes them and people edit them.

use std::path::Path;

use super::Rules;
use crate::error::{Error, Reason, Result};

/// Version 2 added the rule `link`. All else means what it did in version 1.
const VERSION: u32 = 2;
/// Far more than rules for every collective and team size take.
const LONGEST: u64 = 1 << 20;

impl Rules {
    /// The first line of a tuning file, but for comments.
    pub fn file_heading() -> String {
        format!("version {VERSION}")
    }

    /// Reads a tuning file: `version 1` or `version 2`, then a rule a line. A `#` starts a comment.
    ///
    /// # Errors
    /// [`Error::Config`] with the path, and the line if one is at fault.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Rules> {
        Rules::read(path.as_ref()).map_err(|problem| Error::config("the tuning file", problem))
    }

    pub(crate) fn read(path: &Path) -> Result<Rules, Reason> {
        let unreadable =
            |why: Reason| why.reword(|it| format!("cannot read {}: {it}", path.display()));
        let metadata = path.metadata().map_err(|error| unreadable(error.into()))?;
        if !metadata.is_file() || metadata.len() > LONGEST {
            return Err(unreadable("it is not a plain file of at most 1 MiB".into()));
        }
        let bytes = std::fs::read(path).map_err(|error| unreadable(error.into()))?;
        // Bytes that are not UTF-8 do no harm in a comment, and are a line's fault elsewhere.
        parse(&String::from_utf8_lossy(&bytes)).map_err(|(line, problem)| {
            format!(
                "{}, line {line}: {problem}. Mend it, or remove it and run `unisono tune` again",
                path.display()
            )
            .into()
        })
    }
}

fn parse(text: &str) -> Result<Rules, (usize, String)> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let lines = lines.map(|line| line.split('#').next().unwrap_or(line).trim());
    let mut lines = (1..).zip(lines).filter(|(_, line)| !line.is_empty());
    let (number, heading) = lines.next().unwrap_or((1, ""));
    let version = heading.to_lowercase().strip_prefix("version").map(|it| it.trim().parse());
    match version {
        Some(Ok(1..=VERSION)) => {}
        Some(Ok(other)) => {
            return Err((
                number,
                format!("it has version {other}, and this release reads 1 to {VERSION}"),
            ));
        }
        _ => return Err((number, format!("it should be `{}`, in UTF-8", Rules::file_heading()))),
    }
    let mut rules = Rules::default();
    for (number, line) in lines {
        rules.append(&line.parse().map_err(|error| (number, format!("{error}")))?);
    }
    Ok(rules)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users keep such files, so every later release must read this text to these rules.
    #[test]
    fn version_1_is_read_as_people_save_it() {
        let text = "\u{feff}# Mine\r\n\r\n Version 1 \r\n\
            allreduce,ranks=8,place=same_host = shared_memory(slices=512, in_place=4M, segment=256K)\r\n\
            Broadcast, bytes=1K..64K, ranks=8, place=network = knomial(radix=2) # 1.3 times\r\n\
            allreduce,bytes=..4K,ranks=8,place=network = hierarchy_spread";
        assert_eq!(
            parse(text).unwrap().to_string(),
            "allreduce,ranks=8,place=same_host=shared_memory(slices=512,in_place=4M,segment=256K); \
             broadcast,bytes=1K..64K,ranks=8,place=network=knomial(radix=2); \
             allreduce,bytes=0..4K,ranks=8,place=network=hierarchy_spread"
        );
    }

    #[test]
    fn version_2_adds_the_link() {
        let text = "version 2\nLink (Latency = 2.5 ms) # mine\nallreduce = ring\n\
            link(latency=31us, overhead=4500ns, bandwidth=940Mbit/s) # tuned";
        assert_eq!(
            parse(text).unwrap().to_string(),
            "link(latency=2500us,overhead=4500ns,bandwidth=940Mbit/s); allreduce=ring"
        );
    }

    #[test]
    fn damage_is_reported_with_its_line() {
        for (text, line, advice) in [
            ("", 1, "should be `version 2`"),
            ("# a\n\nallreduce=ring", 3, "should be `version 2`"),
            ("version 3", 1, "has version 3"),
            ("version 2\nlink(latency=2)", 2, "write it as 50us or 2ms"),
            ("version 1\nallreduce=ring\n#\nallreduce=shared_memory(slic", 4, "should end in `)`"),
            ("version 1\n\0\0\0", 2, "write `collective=algorithm`"),
        ] {
            let (number, problem) = parse(text).unwrap_err();
            assert!(number == line && problem.contains(advice), "{text:?}: {number} {problem}");
        }
    }
}
