//! The flight recorder: a team's latest collectives, and the source of their fingerprints.
//!
//! A collective's fingerprint is a digest of its signature and of the fingerprint before it, and every
//! flag and tag of the collective bears it. So ranks whose calls differ never exchange data: they
//! stall. A stalled rank then gets the others' recent entries, and finds the first call that differs.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::call::Caller;
use crate::call::Signature;

/// The most collectives in a row that may finish without hearing from every rank. This bounds how
/// far a root runs ahead, and with that the unexpected messages and the history that a mismatch needs.
const UNCONFIRMED: u64 = 128;
const KEPT: usize = 2 * UNCONFIRMED as usize;

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// Collectives count from 1.
    pub number: u64,
    pub fingerprint: u64,
    pub signature: Signature,
    pub caller: Caller,
}

impl Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} as collective {} at {}", self.signature, self.number, self.caller)
    }
}

/// The number, fingerprint and description of some entries, oldest first, as sent to other ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct History(Vec<(u64, u64, String)>);

impl History {
    /// The number of the last collective begun.
    pub fn position(&self) -> u64 {
        self.0.last().map_or(0, |entry| entry.0)
    }

    /// Keeps only the last entry, which gives the position and shows whether all earlier calls agree.
    pub fn into_last(mut self) -> History {
        History(Vec::from_iter(self.0.pop()))
    }

    pub fn fingerprints(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|entry| entry.1)
    }
}

pub(crate) struct FlightRecorder {
    entries: Vec<Entry>,
    fingerprint: u64,
    pub started: u64,
    pub completed: u64,
    /// The last collective that all ranks are known to agree on.
    pub confirmed: u64,
}

impl FlightRecorder {
    pub fn new(team: u64) -> FlightRecorder {
        FlightRecorder {
            entries: Vec::new(),
            fingerprint: team,
            started: 0,
            completed: 0,
            confirmed: 0,
        }
    }

    /// The next collective's fingerprint, and whether a barrier must come before it.
    #[inline(always)]
    pub fn next(&self, signature: &Signature) -> (u64, bool) {
        (
            signature.fingerprint_after(self.fingerprint),
            self.started + 1 - self.confirmed >= UNCONFIRMED,
        )
    }

    #[inline(always)]
    pub fn begin(&mut self, fingerprint: u64, signature: &Signature, caller: Caller) {
        self.fingerprint = fingerprint;
        let slot = self.started as usize % KEPT;
        self.started += 1;
        let entry = Entry {
            number: self.started,
            fingerprint: self.fingerprint,
            signature: *signature,
            caller,
        };
        match self.entries.get_mut(slot) {
            Some(oldest) => *oldest = entry,
            None => self.entries.push(entry),
        }
    }

    #[inline]
    pub fn complete(&mut self, heard_from_all: bool) {
        self.completed = self.started;
        if heard_from_all {
            self.confirmed = self.started;
        }
    }

    pub fn get(&self, number: u64) -> Option<&Entry> {
        self.entries
            .get(number.checked_sub(1)? as usize % KEPT)
            .filter(|entry| entry.number == number)
    }

    /// The entries from number `first` on, as far as they are kept.
    pub fn since(&self, first: u64) -> impl Iterator<Item = &Entry> {
        (first.max(self.started.saturating_sub(KEPT as u64))..=self.started)
            .filter_map(|it| self.get(it))
    }

    /// All the entries that another rank needs in order to find the first difference.
    pub fn history(&self) -> History {
        History(
            self.since(self.confirmed)
                .map(|it| (it.number, it.fingerprint, it.to_string()))
                .collect(),
        )
    }

    /// This rank's and the other's call, where they first differ.
    pub fn first_difference(&self, theirs: &History) -> Option<[String; 2]> {
        theirs.0.iter().find_map(|(number, fingerprint, call)| {
            let mine = self.get(*number).filter(|mine| mine.fingerprint != *fingerprint)?;
            Some([mine.to_string(), call.clone()])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::OperationKind;

    /// Two recorders that begin at `start`, and differ only in their third call of sixty.
    #[test]
    fn the_first_difference_is_found_across_the_wrap_of_narrower_counters() {
        for start in [0, (1 << 16) - 3, (1 << 32) - 3] {
            let [left, right] = ["left", "right"].map(|odd| {
                let mut recorder = FlightRecorder::new(1);
                let record = |recorder: &mut FlightRecorder, name| {
                    let signature = Signature::new(OperationKind::Named(name));
                    recorder.begin(recorder.next(&signature).0, &signature, Caller::here());
                };
                (0..KEPT).for_each(|_| record(&mut recorder, "earlier"));
                (recorder.started, recorder.confirmed) = (start + 256, start + 256);
                (0..60)
                    .for_each(|call| record(&mut recorder, if call == 2 { odd } else { "same" }));
                recorder
            });
            let [mine, theirs] = left.first_difference(&right.history()).unwrap();
            assert!(mine.starts_with(&format!("left as collective {} at ", start + 259)), "{mine}");
            assert!(theirs.starts_with("right as"), "{theirs}");
            assert_eq!(left.first_difference(&left.history()), None);
        }
    }
}
