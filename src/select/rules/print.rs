//! Rules in their canonical form, which parses back to the same rules.

use std::fmt::{Display, Formatter, Result};
use std::ops::Range;

use super::{ANY, Rule, Rules};
use crate::notation::show_size;
use crate::select::algorithm::{ALL, Algorithm};
use crate::select::backends::Implementation;
use crate::select::link::LinkSettings;
use crate::select::parameters::ShmSizes;

impl Display for Rules {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let link = (self.link != LinkSettings::default()).then(|| self.link.to_string());
        f.pad(&join(link.into_iter().chain(self.rules.iter().map(Rule::to_string)), "; "))
    }
}

impl Display for Rule {
    fn fmt(&self, f: &mut Formatter) -> Result {
        write!(f, "{}", self.collective)?;
        if self.bytes != ANY {
            write!(f, ",bytes={}", range(&self.bytes, show_size))?;
        }
        if self.ranks != ANY {
            write!(f, ",ranks={}", range(&self.ranks, count))?;
        }
        if let Some(place) = self.place {
            write!(f, ",place={place}")?;
        }
        write!(f, "={}", self.implementation)
    }
}

impl Display for Implementation {
    fn fmt(&self, f: &mut Formatter) -> Result {
        match self {
            &Implementation::SharedMemory(ShmSizes { slices, in_place, segment }) => {
                let all = [("slices", slices), ("in_place", in_place), ("segment", segment)];
                let set = all
                    .into_iter()
                    .filter_map(|(key, it)| Some(format!("{key}={}", show_size(it?))));
                with_parameters(f, self.backend_name(), set)
            }
            Implementation::Hierarchy(form, _) => form.fmt(f),
            Implementation::Messages(algorithm) => algorithm.fmt(f),
            Implementation::Pods(form) => write!(f, "{}({form})", self.backend_name()),
            other => f.pad(other.backend_name()),
        }
    }
}

/// The method, and those parameters that differ from its defaults.
impl Display for Algorithm {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let parameters = |algorithm: &Algorithm| {
            [
                format!("radix={}", count(algorithm.radix)),
                format!("window={}", count(algorithm.window)),
                format!("direction={}", algorithm.direction),
                format!("segment={}", show_size(algorithm.segment)),
            ]
        };
        let defaults = parameters(&Algorithm::new(self.method));
        let changed = parameters(self).into_iter().filter(|text| !defaults.contains(text));
        with_parameters(f, self.method, changed)
    }
}

fn with_parameters(
    f: &mut Formatter,
    name: impl Display,
    all: impl Iterator<Item = String>,
) -> Result {
    match join(all, ",").as_str() {
        "" => name.fmt(f),
        all => f.pad(&format!("{name}({all})")),
    }
}

pub(super) fn join(items: impl IntoIterator<Item: Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

fn range(range: &Range<usize>, number: fn(usize) -> String) -> String {
    match range.end {
        end if end == ANY.end => format!("{}..", number(range.start)),
        _ if range.len() == 1 => number(range.start),
        end => format!("{}..{}", number(range.start), number(end)),
    }
}

fn count(count: usize) -> String {
    if count == ALL { "all".into() } else { count.to_string() }
}
