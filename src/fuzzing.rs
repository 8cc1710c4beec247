//! The way in for the fuzzer in `fuzz/`. No other build has it.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::Request;
use crate::bootstrap::rendezvous::{Answer, Registration};
use crate::control::socket::{decode, frame};
use crate::error::Error;
use crate::team::Report;

/// Reads `bytes` as what a peer has written to the streams of the TCP transport.
pub fn tcp_frames(bytes: &[u8]) {
    crate::transport::tcp::fuzzing::read_frames(bytes);
}

/// Reads `bytes` as each kind of frame that ranks send, and as the body of a fault message.
pub fn control_messages(bytes: &[u8]) {
    round_trip::<crate::control::Message>(bytes);
    round_trip::<crate::fault::Message>(bytes);
    round_trip::<Request>(bytes);
    round_trip::<Registration>(bytes);
    round_trip::<Report>(bytes);
    if let Some(Answer::Refused(error)) = round_trip::<Answer>(bytes) {
        // An error must print whatever its fields hold. They may all be empty.
        std::hint::black_box(Error::from(error).to_string());
    }
}

/// What can be read must come out of being written and read again unchanged.
fn round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let message = decode::<T>(bytes).ok()?;
    let written = frame(&message);
    assert_eq!(frame(&decode::<T>(&written[4..]).unwrap()), written);
    Some(message)
}
