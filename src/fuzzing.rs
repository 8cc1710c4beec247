//! The way in for the fuzzer in `fuzz/`. No other build has it.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::rendezvous::Roster;
use crate::bootstrap::socket::{decode, frame};
use crate::error::Result;
use crate::team::{Message, Report};

/// Reads `bytes` as each of the messages that ranks send, which hold all the other kinds' parts.
pub fn control_messages(bytes: &[u8]) {
    round_trip::<Message>(bytes);
    round_trip::<Report>(bytes);
    if let Some(Err(error)) = round_trip::<Result<Option<Roster>>>(bytes) {
        // Any fields must print. They may all be empty.
        std::hint::black_box(error.to_string());
    }
}

/// What can be read must come out of being written and read again unchanged.
fn round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let message = decode::<T>(bytes).ok()?;
    let written = frame(&message);
    assert_eq!(frame(&decode::<T>(&written[4..]).unwrap()), written);
    Some(message)
}
