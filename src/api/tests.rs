//! Faults that a test can cause only from inside the library.

use super::Comm;
use crate::p2p::key_of;

#[test]
fn a_gap_in_the_sequence_of_frames_is_an_error_that_names_the_sender() {
    let mut comms = Comm::local(3).unwrap();
    // A receive that the matcher knows nothing of takes the first packet from rank 2, just as if the
    // transport had dropped it.
    let drop_a_packet = comms[0].with_team(|team| {
        let memory = team.group.local.executor.requests.new_memory();
        let (peer, room) = (team.group.peer(2).unwrap(), memory.scratch(1000).unwrap());
        std::mem::forget((peer.recv(key_of(team.group.id, 0), &memory, room), memory));
    });
    drop_a_packet.unwrap();
    for number in [1, 2] {
        comms[2].send(vec![number], 0, 7).wait().unwrap();
    }
    let error = comms[0].recv(vec![0], 2, 7).wait().unwrap_err().to_string();
    assert!(error.contains("messages of rank 2"), "{error}");
    assert!(error.contains("2 came in place of 1"), "{error}");
}
