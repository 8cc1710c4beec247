//! The handshake with which every connection begins.
//!
//! The client sends a *hello*, which starts with a magic string and the protocol version, and the
//! server answers with its own. Over a Unix socket that is all, because the kernel tells each end which
//! user the other is.
//!
//! Over TCP the hellos also carry the identity of the rank that is wanted or has answered, and the two
//! messages of SPAKE2. That exchange turns the job's secret into a strong key, which is the same at
//! both ends only if their secrets are. Its messages reveal nothing of the secret, however weak: a
//! recording lets nobody test a guess, and taking part tests one. The key is then the pre-shared key of
//! the Noise handshake `NNpsk0`, whose two messages prove that each end has it, cover both hellos, and
//! give the connection's [`Cipher`].
//!
//! SPAKE2 is three quarters of the cost. Most connections are for data, and their client has been given
//! a strong key over a control connection. Their hellos carry random bytes in place of SPAKE2's messages,
//! so that a recorded proof is of no use later.
//!
//! Every part has a fixed length, so a stranger cannot make a rank allocate. The server always speaks
//! last, so a client that has finished the handshake knows that the server will not drop it.

use std::io;
use std::io::ErrorKind::{ConnectionRefused, PermissionDenied};
use std::os::fd::{AsFd, AsRawFd};

use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use spake2::{Ed25519Group, Identity, Password, Spake2};

use super::cipher::Cipher;
use super::credentials::Credentials;
use super::message::PeerId;
use super::socket::Socket;
use crate::os;

const MAGIC: &[u8; 8] = b"unisono\n";
/// The version of all that ranks exchange: messages, fingerprints and the layout of shared memory.
const PROTOCOL: u32 = 6;
const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// The length of a message of SPAKE2.
const SHARE: usize = 33;
/// Begins the random bytes that stand for such a message. SPAKE2's own begin with `A` or `B`.
const HAS_KEY: u8 = b'K';
/// The length of either message of the Noise handshake: a public key and a tag.
const PROOF: usize = 48;

/// The part of a hello that follows the version. Over a Unix socket it is all zeros.
pub(super) struct Hello {
    /// The identity of the listener's rank, or zero for a rendezvous.
    listener: PeerId,
    share: [u8; SHARE],
}

impl Hello {
    const BLANK: Hello = Hello { listener: 0, share: [0; SHARE] };

    fn new(credentials: &Credentials, share: Vec<u8>) -> Hello {
        let share = share.try_into().expect("SPAKE2 sends its side and a point");
        Hello { listener: credentials.listener, share }
    }

    fn bytes(&self) -> Vec<u8> {
        [&MAGIC[..], &PROTOCOL.to_le_bytes(), &self.listener.to_le_bytes(), &self.share].concat()
    }

    async fn read(socket: &Socket) -> io::Result<Hello> {
        let listener = PeerId::from_le_bytes(socket.read_array().await?);
        Ok(Hello { listener, share: socket.read_array().await? })
    }
}

/// The client's part. `credentials` are for TCP. An error of the kind `PermissionDenied` will not go
/// away by retrying, and `ConnectionRefused` means that the wanted rank does not have this port.
pub(super) async fn as_client(
    socket: &mut Socket,
    credentials: Option<&Credentials>,
) -> io::Result<()> {
    let Some(credentials) = credentials else {
        check_user(socket)?;
        socket.write_all(&Hello::BLANK.bytes()).await?;
        check_version(read_version(socket).await?)?;
        return Hello::read(socket).await.map(drop);
    };
    let (exchange, own) = Exchange::start(credentials, false, Spake2::start_a);
    socket.write_all(&own.bytes()).await?;
    let taken = || io::Error::new(ConnectionRefused, "another process has the port");
    check_version(match read_version(socket).await? {
        None if own.listener != 0 => return Err(taken()),
        version => version,
    })?;
    let theirs = Hello::read(socket).await?;
    if theirs.listener != own.listener {
        return Err(taken());
    }
    let key = exchange.finish(&theirs)?;
    let mut noise = start_noise(&key, [&own, &theirs], |builder| builder.build_initiator());
    socket.write_all(&prove(&mut noise)).await?;
    noise.read_message(&socket.read_array::<PROOF>().await?, &mut []).map_err(wrong_secret)?;
    socket.encrypt(into_cipher(noise));
    Ok(())
}

/// The first half of the server's part, which costs next to nothing.
pub(super) async fn await_hello(socket: &Socket, is_unix: bool) -> io::Result<Hello> {
    if is_unix {
        check_user(socket)?;
    }
    let version = read_version(socket).await?;
    if version.is_some_and(|version| version != PROTOCOL) {
        socket.write_all(&Hello::BLANK.bytes()).await?;
    }
    check_version(version)?;
    Hello::read(socket).await
}

/// The second half of the server's part.
pub(super) async fn answer_hello(
    socket: &mut Socket,
    theirs: Hello,
    credentials: Option<&Credentials>,
) -> io::Result<()> {
    let Some(credentials) = credentials else {
        return socket.write_all(&Hello::BLANK.bytes()).await;
    };
    let (exchange, own) = Exchange::start(credentials, theirs.share[0] == HAS_KEY, Spake2::start_b);
    socket.write_all(&own.bytes()).await?;
    let key = exchange.finish(&theirs)?;
    let proof = socket.read_array::<PROOF>().await?;
    let mut noise = start_noise(&key, [&theirs, &own], |builder| builder.build_responder());
    if let Err(error) = noise.read_message(&proof, &mut []) {
        // A client that was only dropped would try again.
        socket.write_all(&[0; PROOF]).await?;
        return Err(wrong_secret(error));
    }
    socket.write_all(&prove(&mut noise)).await?;
    socket.encrypt(into_cipher(noise));
    Ok(())
}

type Pake = Spake2<Ed25519Group>;

/// How one end comes to the pre-shared key.
enum Exchange {
    Password(Pake),
    Key([u8; 32]),
}

impl Exchange {
    fn start(
        credentials: &Credentials,
        prefers_key: bool,
        start: fn(&Password, &Identity, &Identity) -> (Pake, Vec<u8>),
    ) -> (Exchange, Hello) {
        let key = credentials.key.filter(|_| prefers_key || credentials.password.is_none());
        if let Some(key) = key {
            let share = [&[HAS_KEY][..], &os::random::<32>()].concat();
            return (Exchange::Key(key), Hello::new(credentials, share));
        }
        let password = Password::new(credentials.password.as_ref().expect("there is no key"));
        let [client, server] = [b"unisono client", b"unisono server"].map(|it| Identity::new(it));
        let (pake, share) = start(&password, &client, &server);
        (Exchange::Password(pake), Hello::new(credentials, share))
    }

    fn finish(self, theirs: &Hello) -> io::Result<Vec<u8>> {
        match self {
            Exchange::Password(pake) => pake.finish(&theirs.share).map_err(wrong_secret),
            Exchange::Key(key) => Ok(key.into()),
        }
    }
}

/// The client's hello comes first in `hellos`.
fn start_noise(
    key: &[u8],
    hellos: [&Hello; 2],
    build: fn(snow::Builder<'_>) -> Result<snow::HandshakeState, snow::Error>,
) -> snow::HandshakeState {
    let (key, prologue) = (key.try_into(), hellos.map(Hello::bytes).concat());
    // ring has the fast AES-GCM, but lacks the X25519 that Noise needs.
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    let start = || {
        let builder = snow::Builder::with_resolver(NOISE.parse()?, Box::new(resolver));
        build(builder.prologue(&prologue)?.psk(0, key.expect("SPAKE2 gives 32 bytes"))?)
    };
    start().expect("the resolvers have all that the pattern names")
}

fn prove(noise: &mut snow::HandshakeState) -> [u8; PROOF] {
    let mut proof = [0; PROOF];
    noise.write_message(&[], &mut proof).expect("it is this end's turn, and the message fits");
    proof
}

/// The two ends of a connection that has had its handshake.
#[cfg(any(test, fuzzing))]
pub(crate) fn cipher_pair() -> [Cipher; 2] {
    let hello = Hello::BLANK;
    let mut client = start_noise(&[1; 32], [&hello; 2], |it| it.build_initiator());
    let mut server = start_noise(&[1; 32], [&hello; 2], |it| it.build_responder());
    server.read_message(&prove(&mut client), &mut []).unwrap();
    client.read_message(&prove(&mut server), &mut []).unwrap();
    [client, server].map(into_cipher)
}

fn into_cipher(noise: snow::HandshakeState) -> Cipher {
    Cipher::new(noise.into_transport_mode().expect("both messages have passed"))
}

/// `None` if the other end is another program.
async fn read_version(socket: &Socket) -> io::Result<Option<u32>> {
    match socket.read_array().await? == *MAGIC {
        true => Ok(Some(u32::from_le_bytes(socket.read_array().await?))),
        false => Ok(None),
    }
}

fn check_version(version: Option<u32>) -> io::Result<()> {
    match version {
        Some(PROTOCOL) => Ok(()),
        Some(other) => Err(denied(format!(
            "the other end speaks protocol version {other}, and this one {PROTOCOL}. \
             Build all ranks with the same version of unisono"
        ))),
        None => Err(denied("another program is listening there. Choose another port")),
    }
}

fn check_user(socket: &Socket) -> io::Result<()> {
    match os::socket::other_end(socket.as_fd().as_raw_fd())?.user {
        user if user == os::process::user_id() => Ok(()),
        user => {
            Err(denied(format!("the other end belongs to user {user}. Run all ranks as one user")))
        }
    }
}

fn wrong_secret<E>(_: E) -> io::Error {
    denied(
        "the two ends differ in their secret or their job. Set UNISONO_SECRET alike on all \
         machines, or copy ~/.config/unisono/secret to them",
    )
}

fn denied(reason: impl Into<String>) -> io::Error {
    io::Error::new(PermissionDenied, reason.into())
}
