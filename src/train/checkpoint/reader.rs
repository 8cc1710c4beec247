//! [`Reader`]: reading ranges of one file, and checking every segment that they touch.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use super::index::{SEGMENT_BYTES, StoredFile};

pub(super) struct Reader<'a> {
    file: File,
    stored: &'a StoredFile,
    /// The segment that was last read in part, since the next range most likely lies in it too.
    cache: Vec<u8>,
    cached: Option<usize>,
}

impl<'a> Reader<'a> {
    pub fn open(path: &Path, stored: &'a StoredFile) -> io::Result<Reader<'a>> {
        let (file, expected) = (File::open(path)?, stored.bytes);
        match file.metadata()?.len() {
            len if len == expected as u64 => {
                Ok(Reader { file, stored, cache: Vec::new(), cached: None })
            }
            len => {
                Err(io::Error::other(format!("it is damaged: it has {len} bytes, not {expected}")))
            }
        }
    }

    /// Fills `into` with the bytes from `offset` on, which must lie within the file.
    pub fn read(&mut self, mut offset: usize, mut into: &mut [u8]) -> io::Result<()> {
        while !into.is_empty() {
            let (number, start) = (offset / SEGMENT_BYTES, offset % SEGMENT_BYTES);
            let len = self.segment_len(number);
            let part = into.split_off_mut(..into.len().min(len - start)).expect("it is that long");
            if part.len() == len {
                self.read_segment(number, part)?;
            } else {
                part.copy_from_slice(&self.segment(number)?[start..][..part.len()]);
            }
            offset += part.len();
        }
        Ok(())
    }

    pub fn check_all(&mut self) -> io::Result<()> {
        (0..self.stored.bytes.div_ceil(SEGMENT_BYTES)).try_for_each(|it| self.segment(it).map(drop))
    }

    fn segment(&mut self, number: usize) -> io::Result<&[u8]> {
        if self.cached.take() != Some(number) {
            let mut cache = std::mem::take(&mut self.cache);
            cache.resize(self.segment_len(number), 0);
            self.read_segment(number, &mut cache)?;
            self.cache = cache;
        }
        self.cached = Some(number);
        Ok(&self.cache)
    }

    fn segment_len(&self, number: usize) -> usize {
        SEGMENT_BYTES.min(self.stored.bytes - number * SEGMENT_BYTES)
    }

    fn read_segment(&mut self, number: usize, into: &mut [u8]) -> io::Result<()> {
        let start = number * SEGMENT_BYTES;
        self.file.seek(SeekFrom::Start(start as u64))?;
        self.file.read_exact(into)?;
        if self.stored.checksums.get(number).is_some_and(|&it| it != crc32fast::hash(into)) {
            let bytes = start..start + into.len();
            return Err(io::Error::other(format!("it is damaged: bytes {bytes:?} have changed")));
        }
        Ok(())
    }
}
