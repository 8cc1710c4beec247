//! The handshake and the cipher, between two sockets of this process.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Cipher, Credentials, Socket, handshake};
use crate::config::Config;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// Does a handshake through a relay, which flips a bit in the byte at `flip`, counting both directions.
/// Returns what the client and the server have come to, and how many bytes passed.
async fn shake(keys: [Credentials; 2], flip: usize) -> ([io::Result<Socket>; 2], usize) {
    let [(mut client, mut left), (mut server, mut right)] = [(); 2].map(|()| {
        let (end, relayed) = UnixStream::pair().unwrap();
        [&end, &relayed].iter().for_each(|it| it.set_nonblocking(true).unwrap());
        (Socket::new(end).unwrap(), tokio::net::UnixStream::from_std(relayed).unwrap())
    });
    let client = async { handshake::as_client(&mut client, Some(&keys[0])).await.map(|()| client) };
    let server = async {
        let hello = handshake::await_hello(&server, false).await?;
        handshake::answer_hello(&mut server, hello, Some(&keys[1])).await.map(|()| server)
    };
    let relay = async move {
        let mut passed = 0;
        for (turn, len) in [53, 53, 48, 48].into_iter().enumerate() {
            let (from, to) =
                if turn % 2 == 0 { (&mut left, &mut right) } else { (&mut right, &mut left) };
            let mut bytes = vec![0; len];
            let Ok(_) = from.read_exact(&mut bytes).await else { break };
            bytes.get_mut(flip.wrapping_sub(passed)).into_iter().for_each(|byte| *byte ^= 1);
            passed += len;
            let _ = to.write_all(&bytes).await;
        }
        passed
    };
    let (client, server, passed) = tokio::join!(client, server, relay);
    ([client, server], passed)
}

fn same_keys() -> [Credentials; 2] {
    [Credentials::from_key([1; 32]), secret("weak").or_key([1; 32])]
}

fn secret(text: &str) -> Credentials {
    let config = Config { secret: Some(text.to_owned().into()), ..Config::default() };
    Credentials::new(&config, "job").unwrap()
}

fn ciphers() -> [Cipher; 2] {
    block_on(async {
        shake(same_keys(), usize::MAX).await.0.map(|it| it.unwrap().into_parts().1.unwrap())
    })
}

fn seal(cipher: &mut Cipher, plain: &[u8]) -> Vec<u8> {
    let mut record = vec![0; plain.len() + Cipher::OVERHEAD];
    assert_eq!(cipher.seal(plain, &mut record), record.len());
    record
}

fn open(cipher: &mut Cipher, record: &[u8]) -> io::Result<Vec<u8>> {
    assert_eq!(Cipher::record_len(record)?, Some(record.len()));
    let mut plain = vec![0; record.len()];
    cipher.open(record, &mut plain).map(|len| plain[..len].to_vec())
}

#[test]
fn no_byte_of_the_handshake_can_be_altered() {
    for keys in [same_keys(), [secret(" weak\n"), secret("weak").or_key([1; 32])]] {
        block_on(async {
            let ([client, server], len) = shake(keys.clone(), usize::MAX).await;
            assert!(client.is_ok() && server.is_ok());
            for flip in 0..len {
                assert!(shake(keys.clone(), flip).await.0[0].is_err(), "byte {flip}");
            }
        });
    }
}

#[test]
fn another_secret_is_denied_and_another_rank_is_not_there() {
    let key = |byte| Credentials::from_key([byte; 32]);
    for (own, other, kind) in [
        (secret("weak"), secret("weal"), ErrorKind::PermissionDenied),
        (key(1), secret("weak").or_key([2; 32]), ErrorKind::PermissionDenied),
        (secret("weak"), secret("weak").for_rank(7), ErrorKind::ConnectionRefused),
    ] {
        let [client, server] = block_on(async {
            shake([own, other], usize::MAX).await.0.map(|it| it.err().map(|it| it.kind()))
        });
        assert!(client == Some(kind) && server.is_some());
    }
}

#[test]
fn a_record_opens_only_unaltered_in_its_turn_and_at_the_other_end() {
    let ([mut client, mut server], [_, mut stranger]) = (ciphers(), ciphers());
    let [first, second] = [b"first", b"later"].map(|it| seal(&mut client, it));
    for bit in 0..8 * first.len() {
        let mut altered = first.clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(open(&mut server, &altered).unwrap_err().kind(), ErrorKind::InvalidData);
    }
    assert!(open(&mut client, &first).is_err() && open(&mut stranger, &first).is_err());
    assert!(open(&mut server, &second).is_err());
    assert_eq!(open(&mut server, &first).unwrap(), b"first");
    assert!(open(&mut server, &first).is_err());
}

#[test]
fn records_of_any_length_pass_while_the_keys_change() {
    let ([mut client, mut server], mut random) = (ciphers(), fastrand::Rng::with_seed(3));
    for count in 0..70_000 {
        let len = if count % 5000 == 0 { Cipher::LONGEST_PLAINTEXT } else { random.usize(..9) };
        let plain = vec![random.u8(..); len];
        assert_eq!(open(&mut server, &seal(&mut client, &plain)).unwrap(), plain);
    }
    assert_eq!(open(&mut client, &seal(&mut server, b"back")).unwrap(), b"back");
}
