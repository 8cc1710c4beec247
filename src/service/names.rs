//! The tags and labels that stand for the names of channels and remote calls.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::api::Address;
use crate::call::Caller;
use crate::digest;
use crate::p2p::EPHEMERAL;

/// Beyond so many names, errors say only what kind of thing failed. A program that makes a name for
/// each request would otherwise grow without bound.
const LABELS: usize = 1024;

/// The address of the channel or remote call with that name. `kind` keeps the two apart.
#[track_caller]
pub(super) fn address(kind: &'static str, name: &str) -> Address {
    let tag = digest::chain(0, (kind, name)) & !EPHEMERAL;
    Address { tag, label: label(kind, name), caller: Caller::here() }
}

/// Pending calls are plain data, so their labels must last for ever.
fn label(kind: &'static str, name: &str) -> &'static str {
    static KNOWN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let (label, mut known) = (format!("{kind} {name:?}"), KNOWN.lock());
    match known.get(&*label) {
        Some(label) => label,
        None if known.len() == LABELS => kind,
        None => {
            let label: &str = label.leak();
            known.insert(label);
            label
        }
    }
}
