//! Reading the hosts of a job as people write them, in an option or in a file.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::job::MAX_RANKS;

const MOST_HOSTS: usize = 1 << 16;
/// The most ranges in one name, and the most bytes. DNS allows a host 253, and a user may go before it.
const MOST_RANGES: usize = 8;
const LONGEST_NAME: usize = 512;

/// The hosts of a job, and how to reach them.
#[derive(Serialize, Deserialize)]
pub struct Hosts {
    pub list: Vec<Host>,
    /// The ssh client, then its options.
    pub ssh: Vec<String>,
    pub rendezvous: Option<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// What ssh is given: `[user@]host`, or an `ssh://` URI.
    pub destination: String,
    pub ranks: usize,
}

/// Reads hosts that are separated by commas or white space, with comments from `#` to the line's end.
///
/// A host gets the number of ranks that follows it as `:N` or `slots=N`, or else `ranks`, or else one.
/// If it is named again, as in the files that schedulers write, the numbers add up.
pub fn parse(text: &str, ranks: Option<usize>) -> Result<Vec<Host>> {
    let mut entries = Vec::<(Vec<String>, Option<usize>)>::new();
    let mut count = 0;
    for word in text.trim_start_matches('\u{feff}').lines().flat_map(words) {
        let mut add = || {
            match (word.split_once('='), entries.last_mut()) {
                (Some(("slots", number)), Some(last)) => last.1 = Some(slots(number)?),
                (Some(("max_slots" | "max-slots", _)), Some(_)) => {}
                _ => {
                    let (destination, slots) = split_slots(word)?;
                    let destinations = expand(&destination)?;
                    count += destinations.len();
                    ensure!(count <= MOST_HOSTS, "that makes more than {MOST_HOSTS} hosts");
                    destinations.iter().try_for_each(|it| check_destination(it))?;
                    entries.push((destinations, slots));
                }
            }
            Ok(())
        };
        add().with_context(|| format!("cannot use the host {word:?}"))?;
    }
    ensure!(!entries.is_empty(), "no host is named");

    let (mut hosts, mut places) = (Vec::new(), HashMap::new());
    for (destinations, slots) in &entries {
        for destination in destinations {
            let place = *places.entry(destination).or_insert_with(|| {
                hosts.push(Host { destination: destination.clone(), ranks: 0 });
                hosts.len() - 1
            });
            hosts[place].ranks += slots.or(ranks).unwrap_or(1);
        }
    }
    if let Some(Host { destination, ranks }) = hosts.iter().find(|host| host.ranks > MAX_RANKS) {
        bail!("{destination} would get {ranks} ranks, and a host takes at most {MAX_RANKS}");
    }
    // To mpirun, -n is the total. That reading is safe only where the other has no effect.
    let total: usize = hosts.iter().map(|host| host.ranks).sum();
    if let Some(ranks) = ranks.filter(|_| entries.iter().all(|entry| entry.1.is_some())) {
        ensure!(
            ranks == total || hosts.iter().all(|host| host.ranks == ranks),
            "-n is {ranks}, but the hosts' own numbers make {total} ranks. Leave out one or the other"
        );
    }
    Ok(hosts)
}

/// Splits a line at white space, and at the commas outside brackets.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let mut is_in_brackets = false;
    let separates = move |character: char| {
        is_in_brackets = character == '[' || is_in_brackets && character != ']';
        character.is_whitespace() || character == ',' && !is_in_brackets
    };
    line.split('#').next().unwrap_or_default().split(separates).filter(|word| !word.is_empty())
}

fn slots(text: &str) -> Result<usize> {
    let number = text.parse().ok().filter(|number| (1..=MAX_RANKS).contains(number));
    number.with_context(|| {
        format!("write 1 to {MAX_RANKS} ranks. For ssh's port, write ssh://HOST:PORT")
    })
}

/// Takes `:N` off a host, and the brackets off an IPv6 address, which ssh wants without them.
fn split_slots(word: &str) -> Result<(String, Option<usize>)> {
    let (user, host) = word.split_at(word.rfind('@').map_or(0, |at| at + 1));
    let is_ipv6 =
        |text: &str| text.split('%').next().is_some_and(|it| it.parse::<Ipv6Addr>().is_ok());
    if word.starts_with("ssh://") || is_ipv6(host) {
        return Ok((word.into(), None));
    }
    let (host, number) = match host.rsplit_once(':') {
        Some((host, number)) if !number.ends_with(']') => (host, Some(slots(number)?)),
        _ => (host, None),
    };
    let address =
        host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).filter(|it| is_ipv6(it));
    ensure!(
        address.is_some() || !host.contains(':'),
        "write HOST:RANKS, or [ADDRESS]:RANKS for IPv6"
    );
    Ok((format!("{user}{}", address.unwrap_or(host)), number))
}

/// Expands ranges as Slurm writes them: `node[08-10,15]` is node08, node09, node10 and node15.
fn expand(pattern: &str) -> Result<Vec<String>> {
    let is_ipv6 = pattern.rsplit('[').next().is_some_and(|it| it.matches(':').count() > 1);
    let Some((start, rest)) = pattern.split_once('[').filter(|_| !is_ipv6) else {
        return Ok(vec![pattern.into()]);
    };
    let advice = "write a range such as node[01-16,20]";
    let (ranges, end) = rest.split_once(']').context(advice)?;
    ensure!(end.matches('[').count() < MOST_RANGES, "a name takes at most {MOST_RANGES} ranges");
    let (ends, mut names) = (expand(end)?, Vec::new());
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let numbers = first.parse::<u32>().ok().zip(last.parse().ok());
        let (from, to) = numbers.filter(|(from, to)| from <= to).context(advice)?;
        let width = first.len();
        let is_short = ends.iter().all(|end| start.len() + width + end.len() <= LONGEST_NAME);
        ensure!(is_short, "that name is too long");
        for number in from..=to {
            names.extend(ends.iter().map(|end| format!("{start}{number:0width$}{end}")));
            ensure!(names.len() <= MOST_HOSTS, "that makes more than {MOST_HOSTS} hosts");
        }
    }
    Ok(names)
}

/// ssh would take a leading dash for an option, and puts the name into a shell's `ProxyCommand`. In a
/// URI's user, it first turns `%3B` into a semicolon.
fn check_destination(destination: &str) -> Result<()> {
    let (user, host) = destination.split_at(destination.rfind('@').map_or(0, |at| at + 1));
    let is_plain = |it: char| it.is_alphanumeric() || "._-+@:%/[]".contains(it);
    let is_valid = destination.chars().all(is_plain)
        && !(host.is_empty()
            || user == "@"
            || user.contains('%')
            || host.starts_with('-')
            || user.starts_with('-'));
    ensure!(is_valid, "write [USER@]HOST[:RANKS]");
    // ssh would take the number in `node0 8` for the address 0.0.0.8.
    ensure!(
        host.parse::<u64>().is_err(),
        "for a number of ranks, write HOST:{host} or HOST slots={host}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, ranks: Option<usize>) -> String {
        match parse(text, ranks) {
            Ok(hosts) => {
                let show = |host: &Host| format!("{}={}", host.destination, host.ranks);
                Vec::from_iter(hosts.iter().map(show)).join(" ")
            }
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn hosts_are_read_as_people_write_them() {
        for (text, ranks, expected) in [
            ("a,b", None, "a=1 b=1"),
            (" a, b ,", Some(4), "a=4 b=4"),
            ("me@a:2,b.example.org", Some(3), "me@a=2 b.example.org=3"),
            ("a:8,b:8", Some(16), "a=8 b=8"),
            ("a:8,b:8", Some(8), "a=8 b=8"),
            (
                "fd00::1,me@fd00::2,[fd00::3],me@[fd00::4]:2",
                None,
                "fd00::1=1 me@fd00::2=1 fd00::3=1 me@fd00::4=2",
            ),
            ("[fe80::1%eth0]:2 10.0.0.1:3", None, "fe80::1%eth0=2 10.0.0.1=3"),
            ("ssh://me@a:2222,ssh://[::1]:22 slots=2", None, "ssh://me@a:2222=1 ssh://[::1]:22=2"),
            ("n[08-10,3]:2,r[1-2]n[1]", None, "n08=2 n09=2 n10=2 n3=2 r1n1=1 r2n1=1"),
            ("\u{feff}# ours\r\na slots=2 max_slots=4 # big\r\n\r\nb\r\nb\r\n", None, "a=2 b=2"),
        ] {
            assert_eq!(read(text, ranks), expected);
        }
    }

    #[test]
    fn nonsense_is_named() {
        for (text, ranks, words) in [
            (" ,# a", None, "no host"),
            ("a:0", None, "1 to 4096 ranks"),
            ("a:22222", None, "ssh://HOST:PORT"),
            ("a:1:2", None, "[ADDRESS]:RANKS"),
            ("-oProxyCommand", None, "write [USER@]HOST"),
            ("me@-a", None, "write [USER@]HOST"),
            ("a;b", None, "write [USER@]HOST"),
            (":2", None, "write [USER@]HOST"),
            ("slots=2", None, "write [USER@]HOST"),
            ("ssh://a%3Bb@c", None, "write [USER@]HOST"),
            ("node0 8", None, "HOST:8 or HOST slots=8"),
            (&"[1]".repeat(100_000), None, "at most 8 ranges"),
            (&format!("n[{}]", "0".repeat(70_000)), None, "too long"),
            ("n[3-1]", None, "a range such as"),
            ("n[1-4000000000]", None, "more than 65536"),
            ("a:4000,a:4000", None, "at most 4096"),
            ("a:8,b:8", Some(4), "make 16 ranks"),
        ] {
            let error = read(text, ranks);
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
