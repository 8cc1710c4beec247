//! The encryption of a TCP connection, without I/O.
//!
//! The bytes travel in *records*. A record is a header and then one transport message of the Noise
//! protocol: up to 65,519 bytes under AES-256-GCM, and their tag. Noise numbers the messages of each
//! direction, so a record that is altered, repeated, left out or sent back fails to open.
//!
//! The header holds the message's length and that length's complement. The tag would reveal a damaged
//! length too, but only after the reader had waited for bytes that may never come.

use std::io;

use snow::TransportState;

const TAG: usize = 16;
/// After how many records a direction changes its key. AES-GCM weakens once a key has covered some
/// hundred GiB, which a training job sends in minutes. This is at most 4 GiB.
const RECORDS_PER_KEY: u64 = 1 << 16;

/// Both directions of one connection. Records must be opened in the order in which they were sealed.
pub(crate) struct Cipher(TransportState);

impl Cipher {
    pub const HEADER: usize = 4;
    /// By how much a record is longer than its plaintext.
    pub const OVERHEAD: usize = Cipher::HEADER + TAG;
    pub const LONGEST_PLAINTEXT: usize = u16::MAX as usize - TAG;

    pub(super) fn new(state: TransportState) -> Cipher {
        Cipher(state)
    }

    /// Writes the record for `plain` at the start of `record`, and returns its length.
    ///
    /// # Panics
    /// If `plain` is longer than [`LONGEST_PLAINTEXT`](Self::LONGEST_PLAINTEXT), or `record` lacks room.
    pub fn seal(&mut self, plain: &[u8], record: &mut [u8]) -> usize {
        let (header, message) = record.split_at_mut(Cipher::HEADER);
        let len = self.0.write_message(plain, message).expect("the plaintext fits its record");
        header.copy_from_slice([len as u16, !(len as u16)].map(u16::to_le_bytes).as_flattened());
        if self.0.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_outgoing();
        }
        Cipher::HEADER + len
    }

    /// The length of the record with which `bytes` begin, or `None` if its header is incomplete.
    pub fn record_len(bytes: &[u8]) -> io::Result<Option<usize>> {
        let Some(&[a, b, c, d]) = bytes.first_chunk() else { return Ok(None) };
        let len = u16::from_le_bytes([a, b]);
        match len == !u16::from_le_bytes([c, d]) && usize::from(len) >= TAG {
            true => Ok(Some(Cipher::HEADER + usize::from(len))),
            false => Err(altered()),
        }
    }

    /// Writes the plaintext of one whole `record` at the start of `plain`, and returns its length.
    /// Unless `plain` has room for the tag too, this allocates. After an error `plain` holds nothing
    /// of use.
    pub fn open(&mut self, record: &[u8], plain: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read_message(&record[Cipher::HEADER..], plain).map_err(|_| altered())?;
        if self.0.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_incoming();
        }
        Ok(len)
    }
}

fn altered() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "encrypted data was altered on its way")
}
