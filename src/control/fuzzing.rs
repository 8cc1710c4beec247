//! Feeding a socket bytes that no rank would write.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use super::{Credentials, Message, Socket, handshake};

/// Reads `bytes` as the other end's part of a handshake, and then as frames. The first byte says which end
/// this is and what it proves. Without the secret, nobody may pass.
pub(crate) async fn read_connection(bytes: &[u8]) {
    let Some((&kind, bytes)) = bytes.split_first() else { return };
    let (own, mut other) = UnixStream::pair().unwrap();
    other
        .write_all(bytes)
        .and(other.shutdown(Shutdown::Write))
        .and(own.set_nonblocking(true))
        .unwrap();
    let mut socket = Socket::new(own).unwrap();
    let key = Credentials::from_key([1; 32]);
    let password = Credentials { password: Some([2].into()), ..key.clone() };
    let credentials = [None, Some(&key), Some(&password)][usize::from(kind) / 2 % 3];
    let outcome = match kind % 2 {
        0 => handshake::as_client(&mut socket, credentials).await,
        _ => match handshake::await_hello(&socket, credentials.is_none()).await {
            Ok(hello) => handshake::answer_hello(&mut socket, hello, credentials).await,
            Err(error) => Err(error),
        },
    };
    assert!(outcome.is_err() || credentials.is_none());
    if credentials.is_some() {
        socket.encrypt(handshake::cipher_pair().into_iter().next().unwrap());
    }
    while socket.receive::<Message>().await.is_ok() {}
}
