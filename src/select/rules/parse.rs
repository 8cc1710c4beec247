//! Parsing rules. Each error says what would have been right.

use std::fmt::Display;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use strum::IntoEnumIterator;

use super::print::join;
use super::{ANY, Rule, Rules};
use crate::call::Collective;
use crate::notation::{bare, parse_size, parse_time};
use crate::select::algorithm::{ALL, Direction, Parameter};
use crate::select::backends::Implementation;
use crate::select::link::LinkSettings;
use crate::select::query::Place;

/// Why a text is not a list of [`Rules`]. It names the rule at fault, and what would be right.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("in the rule `{rule}`: {problem}")]
pub struct ParseRulesError {
    rule: String,
    problem: String,
}

type Parsed<T> = Result<T, String>;

impl FromStr for Rules {
    type Err = ParseRulesError;

    fn from_str(text: &str) -> Result<Rules, ParseRulesError> {
        let mut all = Rules::default();
        for text in tidy(text).split(';').filter(|text| !text.is_empty()) {
            let added = match text.strip_prefix("link") {
                Some(figures) => link(figures).map(|link| all.link = all.link.or(link)),
                None => rule(text).map(|rule| all.rules.push(rule)),
            };
            added.map_err(|problem| ParseRulesError { rule: text.into(), problem })?;
        }
        Ok(all)
    }
}

/// The text in lower case and without spaces. A line end becomes a semicolon, unless punctuation
/// shows that the rule continues on the next line.
fn tidy(text: &str) -> String {
    let mut tidy = String::new();
    for line in bare(text).to_lowercase().lines() {
        let line: String = line.split_whitespace().collect();
        let goes_on = tidy.ends_with([',', '=', '(']) || line.starts_with([',', '=', '(', ')']);
        if !goes_on && !line.is_empty() {
            tidy.push(';');
        }
        tidy += &line;
    }
    tidy
}

fn rule(text: &str) -> Parsed<Rule> {
    let (head, parameters) = match text.split_once('(') {
        Some((head, tail)) => (head, tail.strip_suffix(')').ok_or("it should end in `)`")?),
        None => (text, ""),
    };
    let (subject, name) =
        head.rsplit_once('=').ok_or("write `collective=algorithm`, such as `allreduce=ring`")?;
    let (collective, limits) = subject.split_once(',').unwrap_or((subject, ""));
    if collective.contains('=') {
        return Err("put semicolons between rules, and a comma before each limit".into());
    }
    let collective = one_of(Collective::iter(), collective, "collective")?;
    let implementation = implementation(collective, name, parameters)?;

    let mut rule = Rule { collective, bytes: ANY, ranks: ANY, place: None, implementation };
    for (key, value) in pairs(limits)? {
        match one_of(["bytes", "ranks", "place"], key, "limit")? {
            "bytes" => rule.bytes = range(value, size)?,
            "ranks" => rule.ranks = range(value, number)?,
            _ => rule.place = Some(one_of(Place::iter(), value, "place")?),
        }
    }
    if implementation.sets_shm_sizes() && rule.bytes != ANY {
        return Err("its parameters are sizes, and hold for all calls; leave `bytes` out".into());
    }
    match rule.place {
        Some(place) if !implementation.works_at(place) => {
            Err(format!("{implementation} does not work at place={place}; leave the place out"))
        }
        _ => Ok(rule),
    }
}

/// The rest of a rule that begins with `link`.
fn link(text: &str) -> Parsed<LinkSettings> {
    let text = text.trim_start_matches('=').strip_prefix('(').and_then(|it| it.strip_suffix(')'));
    let text = text.ok_or("write it as `link(latency=2ms, bandwidth=1Gbit/s)`")?;
    let mut link = LinkSettings::default();
    for (key, value) in pairs(text)? {
        match one_of(["latency", "overhead", "bandwidth"], key, "figure of a link")? {
            "latency" => link.latency = Some(time(value)?),
            "overhead" => link.overhead = Some(time(value)?),
            _ => link.bandwidth = Some(rate(value)?),
        }
    }
    Ok(link)
}

fn time(text: &str) -> Parsed<Duration> {
    let time = parse_time(text).ok().filter(|&time| time <= Duration::from_secs(60));
    time.ok_or_else(|| format!("`{text}` is no time of up to a minute; write it as 50us or 2ms"))
}

/// Bits a second. Letter case is lost by now, so `GB/s` and `Gb/s` cannot be told apart, and both
/// are refused.
fn rate(text: &str) -> Parsed<u64> {
    let bits = || {
        let units = ["bit/s", "bits/s", "bit", "bits", "bps"];
        let number = units.into_iter().find_map(|unit| text.strip_suffix(unit))?;
        let is_plain = number.ends_with(|it: char| it.is_ascii_digit() || "kmgt".contains(it));
        parse_size::parse_size(number).ok().filter(|&bits| is_plain && bits > 0)
    };
    bits()
        .ok_or_else(|| format!("`{text}` is no rate; write it in bits, as 800Mbit/s or 2.5Gbit/s"))
}

fn implementation(collective: Collective, name: &str, parameters: &str) -> Parsed<Implementation> {
    let options = Implementation::all_for(collective);
    let mut chosen = one_of(options, name, &format!("algorithm for {collective}"))?;
    let taken = Vec::from_iter(Parameter::iter().filter(|&it| takes(chosen, it, collective)));
    for (key, value) in pairs(parameters)? {
        use {Implementation::*, Parameter as P};
        if taken.is_empty() {
            return Err(format!("{name} takes no parameters for {collective}; leave them out"));
        }
        match (&mut chosen, one_of(&taken, key, &format!("parameter of {name} for {collective}"))?)
        {
            (Messages(it), P::Radix) => it.radix = at_least(2, key, count(value)?)?,
            (Messages(it), P::Window) => it.window = at_least(1, key, count(value)?)?,
            (Messages(it), P::Direction) => it.direction = one_of(Direction::iter(), value, key)?,
            (Messages(it), P::Segment) => it.segment = at_least(1, key, size(value)?)?,
            (SharedMemory(it), P::Slices) => it.slices = Some(size(value)?),
            (SharedMemory(it), P::InPlace) => it.in_place = Some(size(value)?),
            (SharedMemory(it), P::Segment) => it.segment = Some(size(value)?),
            _ => unreachable!("{name} does not take {key}"),
        }
    }
    Ok(chosen)
}

/// Whether `implementation` reads `parameter` when it carries out `collective`.
fn takes(implementation: Implementation, parameter: Parameter, collective: Collective) -> bool {
    use {Collective::*, Implementation::*, Parameter::*};
    match (implementation, parameter, collective) {
        (Messages(algorithm), ..) => algorithm.method.takes(parameter, collective),
        (_, _, Barrier | Fanin | Fanout | Gatherv) | (_, InPlace, Gather | AlltoallInPlace) => {
            false
        }
        (SharedMemory(_), Slices, Allreduce | Reduce | Scan | ExclusiveScan) => true,
        (SharedMemory(_), InPlace | Segment, _) => true,
        _ => false,
    }
}

/// The entries of `key=value,key=value`.
fn pairs(text: &str) -> Parsed<Vec<(&str, &str)>> {
    let mut pairs = Vec::new();
    for entry in text.split(',').filter(|entry| !entry.is_empty()) {
        let (key, value) =
            entry.split_once('=').ok_or_else(|| format!("write `{entry}` as `name=value`"))?;
        if pairs.iter().any(|&(earlier, _)| earlier == key) {
            return Err(format!("`{key}` appears twice; keep one"));
        }
        pairs.push((key, value));
    }
    Ok(pairs)
}

/// The option that is written as `name`.
fn one_of<T: Display>(options: impl IntoIterator<Item = T>, name: &str, what: &str) -> Parsed<T> {
    let mut options = Vec::from_iter(options);
    match options.iter().position(|option| option.to_string() == name) {
        Some(index) => Ok(options.swap_remove(index)),
        None => Err(format!("`{name}` is no {what}; choose from {}", join(options, ", "))),
    }
}

fn range(text: &str, value: fn(&str) -> Parsed<usize>) -> Parsed<Range<usize>> {
    let bound = |text: &str, open| if text.is_empty() { Ok(open) } else { value(text) };
    let range = match (text.split_once("..="), text.split_once("..")) {
        (Some((start, last)), _) => bound(start, ANY.start)?..value(last)?.saturating_add(1),
        (_, Some((start, end))) => bound(start, ANY.start)?..bound(end, ANY.end)?,
        _ => value(text)?..value(text)?.saturating_add(1),
    };
    if range.is_empty() {
        return Err(format!(
            "the range `{text}` is empty; `a..b` leaves out b, `a..=b` takes it in"
        ));
    }
    Ok(range)
}

fn size(text: &str) -> Parsed<usize> {
    parse_size(text).map_err(|remedy| format!("`{text}` is no size; {remedy}"))
}

fn number(text: &str) -> Parsed<usize> {
    text.parse().map_err(|_| format!("`{text}` is no count; write a whole number"))
}

fn count(text: &str) -> Parsed<usize> {
    if text == "all" { Ok(ALL) } else { number(text).map_err(|problem| problem + " or `all`") }
}

fn at_least(least: usize, key: &str, value: usize) -> Parsed<usize> {
    if value < least { Err(format!("the {key} must be at least {least}")) } else { Ok(value) }
}
