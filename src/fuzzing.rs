//! The ways in for the fuzzers in `fuzz/`. No other build has them.

use std::hint::black_box;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::encoding;
use crate::bootstrap::rendezvous::messages::{Answer, Hello, TeamRequest, WaitingList};
use crate::bootstrap::{self, Launch, Request, StreamAddress};
use crate::config::Config;
use crate::control::socket::{decode, frame};
use crate::error::Error;
use crate::p2p::JobNotice;
use crate::team::Report;

/// Reads `bytes` as what a peer has written to the streams of the TCP transport.
pub fn tcp_frames(bytes: &[u8]) {
    crate::transport::tcp::fuzzing::read_frames(bytes);
}

/// Reads `bytes` as what a stranger has written to a control connection.
pub fn handshake(bytes: &[u8]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    runtime.block_on(crate::control::fuzzing::read_connection(bytes));
}

/// Reads `bytes` as each kind of message that ranks send to each other and at the rendezvous.
pub fn control_messages(bytes: &[u8]) {
    round_trip::<crate::control::Message>(bytes);
    round_trip::<crate::fault::Message>(bytes);
    round_trip::<JobNotice>(bytes);
    round_trip::<Request>(bytes);
    round_trip::<StreamAddress>(bytes);
    round_trip::<Report>(bytes);
    round_trip::<Hello>(bytes);
    round_trip::<TeamRequest>(bytes);
    round_trip::<WaitingList>(bytes);
    _ = bootstrap::decode_infos(Ok(vec![bytes.into()]), 0, 1);
    _ = encoding::decode::<Vec<String>>(bytes, "");
    if let Some(Answer::Refused(error)) = round_trip::<Answer>(bytes) {
        // An error must print whatever its fields hold. They may all be empty.
        black_box(Error::from(error).to_string());
    }
}

/// Reads the launcher's variables, and the address of the rendezvous that they give.
pub fn launch(config: &Config) {
    if let Ok(Launch { rank, size, rendezvous, .. }) = Launch::from_env(config) {
        assert!(rank < size);
        black_box(bootstrap::stays_on_one_machine(rendezvous.as_deref()));
    }
}

/// Reads `bytes` as the index of a checkpoint, and as a safetensors file.
pub fn checkpoint_index(bytes: &[u8]) {
    crate::train::read_any_index(bytes);
}

/// What can be read must come out of being written and read again unchanged.
fn round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let message = decode::<T>(bytes).ok()?;
    let written = frame(&message);
    assert_eq!(frame(&decode::<T>(&written[4..]).unwrap()), written);
    Some(message)
}
