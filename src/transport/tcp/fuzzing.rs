//! Feeding a connection bytes that no peer would write, for the fuzzer and for the tests.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use super::connection::Connection;
use super::frame::WINDOW;
use super::readiness::Readiness;
use super::stream::Stream;
use crate::bootstrap::DataStream;
use crate::buffer::Memory;
use crate::control::Cipher;
use crate::os::CloseOnFork;

/// The bytes on either side of each receive's buffer, which must stay as they are.
const MARGIN: usize = 64;

pub(super) fn stream_over(
    socket: UnixStream,
    cipher: Option<Cipher>,
    readiness: &Rc<Readiness>,
) -> Stream {
    socket.set_nonblocking(true).expect("the socket is open");
    let socket = CloseOnFork::new(socket.into());
    Stream::new(DataStream { socket, cipher, interface: "test".into() }, readiness.clone())
}

/// `bytes` are steps, each of two bytes and then some data. A step writes its data to one of two streams,
/// or posts, drops or discards a receive. Nothing may panic, write outside a buffer, or exceed the window.
pub(crate) fn read_frames(mut bytes: &[u8]) {
    let (mut connection, readiness) = (Connection::default(), Rc::new(Readiness::new().unwrap()));
    let mut peers = [true, false].map(|is_main| {
        let (own, peer) = UnixStream::pair().unwrap();
        connection.add_stream(stream_over(own, None, &readiness), is_main);
        peer
    });
    let memory = Rc::new(Memory::new(Rc::default()));
    let long = memory.adopt(WINDOW as usize).unwrap();
    connection.send(0, &memory, long.slice(0..100));
    connection.send(0, &memory, long);
    connection.is_draining = true;

    let (mut receives, mut buffers) = (Vec::new(), Vec::new());
    while let Some((&[action, number], rest)) = bytes.split_first_chunk() {
        let (key, len) = (u64::from(action / 8 % 4), usize::from(number));
        bytes = rest;
        match action % 8 {
            0 => {
                let buffer = memory.scratch_from(&vec![0xa5; len + 2 * MARGIN]).unwrap();
                receives.push(connection.incoming.post(
                    key,
                    &memory,
                    buffer.slice(MARGIN..MARGIN + len),
                ));
                buffers.push(buffer);
            }
            1 if len < receives.len() => connection.incoming.release(receives.remove(len)),
            1 => {}
            2 => connection.incoming.discard(key),
            kind => {
                let data = bytes.split_off(..len.min(bytes.len())).unwrap_or_default();
                let peer = &mut peers[usize::from(kind == 3)];
                // Once the connection has stopped reading, the socket fills up.
                let _ = peer.set_nonblocking(true).and_then(|()| peer.write(data));
            }
        }
        while connection.read() | connection.write() {}
        assert!(connection.incoming.unexpected_bytes() as u64 <= WINDOW);
    }
    for buffer in buffers.into_iter().map(|buffer| memory.read(buffer)) {
        let margins = [&buffer[..MARGIN], &buffer[buffer.len() - MARGIN..]];
        assert_eq!(margins, [[0xa5; MARGIN]; 2]);
    }
}
