//! Flow control by credits, without I/O.
//!
//! A rank holds the messages that arrive before their receives, so senders must be kept from sending
//! without bound. Each message has a cost, which its sender is charged when it goes out. The receiver
//! adds that cost to its running total of credit once a receive has matched the message, and every
//! frame in the other direction carries that total. A send waits while the cost that is still
//! outstanding would exceed the [`ALLOWANCE`].
//!
//! One tag can use up the whole allowance, and two rules keep it from holding up the others. First,
//! past the allowance each tag may use a small share of a reserve. Second, a send whose receive is
//! posted goes out without credit.
//!
//! For the second rule the two ranks must find each other's calls, and neither may keep a list of the
//! other's, as that list would have no bound. So the sender says `Blocked` when sends with a tag
//! begin to wait, and the receiver answers `Posted` if it has receives for that tag. The receiver also
//! says `Posted` when it posts a receive while the sender is blocked. Whichever call came second thus
//! finds the first, and a frame that finds nothing is forgotten. A `Posted` that was written before
//! the latest `Blocked` arrived may count receives that have been served since. The sender ignores it,
//! as the answer to that `Blocked` is still to come.

use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

/// How many bytes of messages a rank may send to another that posts no receive.
pub(super) const ALLOWANCE: usize = 2 << 20;

/// Costs are counted in units of so many bytes, which is about what an empty message takes to keep.
const UNIT: usize = 128;
/// A receiver sends a frame for the sake of credit alone once it owes so much.
const UNREPORTED: u32 = units(128 << 10);
/// The sender must have the whole allowance even if the receiver owes it almost `UNREPORTED`.
const LIMIT: u32 = units(ALLOWANCE) + 1 + UNREPORTED;
const RESERVE: u32 = units(4 << 20);
const RESERVE_FOR_A_TAG: u32 = units(256 << 10);

const fn units(bytes: usize) -> u32 {
    bytes.div_ceil(UNIT) as u32
}

/// The cost of keeping a message with `len` bytes of data.
#[inline]
pub(super) fn cost_of(len: usize) -> u32 {
    1 + units(len.min(ALLOWANCE))
}

/// How far running total `a` is ahead of `b`. The totals wrap around.
#[inline]
fn lead(a: u32, b: u32) -> i64 {
    a.wrapping_sub(b).cast_signed().into()
}

/// The sender's side of one direction. `T` stands for a send that waits.
pub(super) struct SendWindow<T> {
    charged: u32,
    credit: u32,
    /// For each tag that has used the reserve, the credit at which it has paid that back.
    reserve_debts: FxHashMap<u64, u32>,
    waiting: BTreeMap<u64, WaitingSends<T>>,
    /// How many sends wait, with all tags.
    waiting_sends: u64,
    /// Credit goes to the waiting tags in turn, starting with this one.
    next_tag: u64,
}

struct WaitingSends<T> {
    /// The serial number of the latest `Blocked` frame for the tag.
    blocked_at: u32,
    /// Each send with its cost, oldest first.
    sends: VecDeque<(T, u32)>,
}

impl<T> Default for SendWindow<T> {
    fn default() -> Self {
        let (reserve_debts, waiting) = Default::default();
        SendWindow { charged: 0, credit: 0, reserve_debts, waiting, waiting_sends: 0, next_tag: 0 }
    }
}

impl<T> SendWindow<T> {
    /// Whether any send waits.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn waiting_sends(&self) -> u64 {
        self.waiting_sends
    }

    /// Whether a message with that cost fits the allowance.
    #[inline]
    fn has_room(&self, cost: u32) -> bool {
        lead(self.charged.wrapping_add(cost), self.credit) <= LIMIT.into()
    }

    #[inline]
    fn charge(&mut self, cost: u32) {
        self.charged = self.charged.wrapping_add(cost);
    }

    /// Undoes the charge of a send that has not gone out after all.
    pub fn refund(&mut self, cost: u32) {
        self.charged = self.charged.wrapping_sub(cost);
    }

    /// Charges a new send if it may go out now.
    #[inline]
    pub fn try_charge(&mut self, tag: u64, cost: u32) -> bool {
        let may_go = !self.waiting.contains_key(&tag)
            && (self.has_room(cost) || self.use_reserve(tag, cost));
        if may_go {
            self.charge(cost);
        }
        may_go
    }

    #[cold]
    fn use_reserve(&mut self, tag: u64, cost: u32) -> bool {
        let (credit, debts) = (self.credit, &mut self.reserve_debts);
        if debts.len() == debts.capacity() {
            debts.retain(|_, paid_at| lead(*paid_at, credit) > 0);
        }
        let debt = debts.get(&tag).map(|paid_at| paid_at.wrapping_sub(credit));
        let debt = debt.filter(|&debt| debt <= RESERVE_FOR_A_TAG).unwrap_or(0) + cost;
        let is_left = lead(self.charged.wrapping_add(cost), credit) <= (LIMIT + RESERVE).into();
        let may_use = is_left && debt <= RESERVE_FOR_A_TAG;
        if may_use {
            debts.insert(tag, credit.wrapping_add(debt));
        }
        may_use
    }

    /// Queues a send that could not be charged. The caller must then call [`Self::note_blocked`] if
    /// this returns true, which it does for the first send with its tag.
    pub fn wait(&mut self, tag: u64, send: T, cost: u32) -> bool {
        let none = || WaitingSends { blocked_at: 0, sends: VecDeque::new() };
        let sends = &mut self.waiting.entry(tag).or_insert_with(none).sends;
        sends.push_back((send, cost));
        self.waiting_sends += 1;
        sends.len() == 1
    }

    /// Returns whether sends with `tag` wait. If so, the frame numbered `serial` must say `Blocked`.
    pub fn note_blocked(&mut self, tag: u64, serial: u32) -> bool {
        self.waiting.get_mut(&tag).map(|waiting| waiting.blocked_at = serial).is_some()
    }

    /// Takes a send out of its queue. Returns false if it has already gone out. `compare` tells
    /// whether a waiting send was made before or after that one.
    pub fn withdraw(&mut self, tag: u64, compare: impl Fn(&T) -> Ordering) -> bool {
        let Some(waiting) = self.waiting.get_mut(&tag) else { return false };
        let position = waiting.sends.binary_search_by(|it| compare(&it.0)).ok();
        let was_waiting = position.and_then(|index| waiting.sends.remove(index)).is_some();
        if waiting.sends.is_empty() {
            self.waiting.remove(&tag);
        }
        self.waiting_sends -= u64::from(was_waiting);
        was_waiting
    }

    #[inline]
    pub fn set_credit(&mut self, credit: u32) {
        self.credit = credit;
    }

    /// Charges and returns a waiting send for which there is now room.
    pub fn release_by_credit(&mut self) -> Option<T> {
        let (&tag, waiting) = self.waiting.range(self.next_tag..).chain(&self.waiting).next()?;
        self.has_room(waiting.sends[0].1).then(|| self.next_tag = tag.wrapping_add(1))?;
        self.release(tag)
    }

    /// Whether a `Posted` frame counts, given the last serial number that its sender had seen.
    pub fn accepts_posted(&self, tag: u64, seen: u32) -> bool {
        self.waiting.get(&tag).is_some_and(|waiting| lead(seen, waiting.blocked_at) >= 0)
    }

    /// Charges and returns the oldest waiting send with `tag`, whether or not there is room.
    pub fn release(&mut self, tag: u64) -> Option<T> {
        let sends = &mut self.waiting.get_mut(&tag)?.sends;
        let (send, cost) = sends.pop_front()?;
        self.waiting_sends -= 1;
        if sends.is_empty() {
            self.waiting.remove(&tag);
        }
        self.charge(cost);
        Some(send)
    }
}

/// The receiver's side of one direction.
#[derive(Default)]
pub(super) struct ReceiveWindow {
    credit: u32,
    reported: u32,
    /// Whether the sender's latest frame said that it has waiting sends.
    pub is_sender_blocked: bool,
}

impl ReceiveWindow {
    /// Gives credit for a message that this rank no longer holds.
    #[inline]
    pub fn consume(&mut self, cost: u32) {
        self.credit = self.credit.wrapping_add(cost);
    }

    /// Takes credit back for a message that a dropped receive has returned.
    pub fn hold_again(&mut self, cost: u32) {
        self.credit = self.credit.wrapping_sub(cost);
    }

    /// Whether the credit has changed enough to be worth a frame of its own.
    #[inline]
    pub fn owes_report(&self) -> bool {
        lead(self.credit, self.reported).abs() >= UNREPORTED.into()
    }

    /// The credit for a frame that is about to go out.
    #[inline]
    pub fn credit(&self) -> u32 {
        self.credit
    }

    #[inline]
    pub fn note_reported(&mut self) {
        self.reported = self.credit;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends with one tag until one has to wait, and returns how many went.
    fn flood(window: &mut SendWindow<u32>, tag: u64, len: usize) -> usize {
        (0..).take_while(|_| window.try_charge(tag, cost_of(len))).count()
    }

    #[test]
    fn the_allowance_holds_whatever_credit_is_unreported_and_across_a_wrap() {
        let start = u32::MAX - 100;
        let mut window = SendWindow { charged: start, credit: start, ..Default::default() };
        window.charge(UNREPORTED - 1);
        assert!(window.has_room(cost_of(ALLOWANCE)));
        assert!((8192..10_000).contains(&flood(&mut window, 0, 8)));
    }

    #[test]
    fn a_full_tag_leaves_the_others_a_share_and_the_total_is_bounded() {
        let mut window = SendWindow::default();
        flood(&mut window, 0, 8);
        assert_eq!(flood(&mut window, 1, 8), 1024);
        (2..100).for_each(|tag| _ = flood(&mut window, tag, 8));
        assert!(window.charged <= LIMIT + RESERVE);
    }

    #[test]
    fn credit_serves_the_waiting_tags_in_turn() {
        let mut window = SendWindow::default();
        window.charge(LIMIT);
        let firsts = [(7, 0), (7, 1), (3, 2), (3, 3)].map(|(tag, send)| window.wait(tag, send, 1));
        assert_eq!(firsts, [true, false, true, false]);
        window.set_credit(3);
        assert!(std::iter::from_fn(|| window.release_by_credit()).eq([2, 0, 3]));
        assert!(!window.try_charge(7, 0), "a new send must not overtake one with its tag");
    }
}
