//! All streams to one peer, and the transfers that use them.

use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;

use super::frame::{Frame, Header};
use super::incoming::Incoming;
use super::outgoing::{Cut, Outgoing, Piece};
use super::reader::Reader;
use super::stream::Stream;
use crate::buffer::{Memory, Span};
use crate::engine::QUANTUM;
use crate::transport::interface::DataPath;
use crate::transport::probe::PROBE_KEY;
use crate::transport::transfer::TransferError;

#[derive(Default)]
pub(super) struct Connection {
    /// The main stream is the first, once it is there. Until then the others are not used.
    pub paths: Vec<Path>,
    has_main_stream: bool,
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    /// Whether fragments leave the other streams alone for now.
    pub keeps_to_main_stream: bool,
    /// The stream whose turn it is to take a fragment.
    next_path: usize,
    /// Envelopes and fragments take turns, so that neither can hold up the other.
    is_fragments_turn: bool,
    is_probe_due: bool,
    /// Whether to read on although no transfer waits for the peer.
    pub is_draining: bool,
    pub has_stopped_writing: bool,
    /// The interface of the first stream that has ended, and the reason.
    failure: Option<String>,
}

pub(super) struct Path {
    pub stream: Stream,
    /// `None` once nothing more can be read.
    pub reader: Option<Reader>,
    is_reset: bool,
    /// The part of a probe that is due on this stream.
    probe: Option<Frame>,
}

impl Connection {
    pub fn add_stream(&mut self, mut stream: Stream, is_main: bool) {
        if self.has_stopped_writing {
            stream.stop_writing();
        }
        let path = Path { stream, reader: Some(Reader::default()), is_reset: false, probe: None };
        self.paths.insert(if is_main { 0 } else { self.paths.len() }, path);
        self.has_main_stream |= is_main;
    }

    /// The number of streams that can be used.
    #[inline]
    pub fn streams(&self) -> usize {
        if self.has_main_stream { self.paths.len() } else { 0 }
    }

    pub fn ended_streams(&self) -> usize {
        self.paths.iter().filter(|path| path.reader.is_none()).count()
    }

    /// Starts a send, writes what it can, and returns the send's index.
    #[inline]
    pub fn send(&mut self, key: u64, memory: &Rc<Memory>, data: Span) -> usize {
        let index = self.outgoing.start(key, memory, data);
        // A rank that only sends has had no reason to read its credit.
        if self.outgoing.lacks_credit(data.len) {
            self.read();
        }
        self.write();
        index
    }

    pub fn send_probe(&mut self) {
        self.is_probe_due = true;
        self.write();
    }

    #[inline]
    pub fn release_send(&mut self, index: usize) {
        self.paths.iter_mut().for_each(|path| path.stream.let_go_of(index));
        self.outgoing.release(index);
    }

    /// Whether anything waits for what the peer writes. If not, that stays with the kernel, from where
    /// a later receive can take it without a copy.
    #[inline]
    pub fn wants_input(&self) -> bool {
        self.incoming.is_awaited()
            || self.outgoing.is_awaited()
            || self.is_draining && self.ended_streams() < self.paths.len()
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        let has_frames =
            self.outgoing.has_frames() || self.incoming.has_answer() || self.is_probe_due;
        let is_writing = |path: &Path| path.stream.is_writing() || path.probe.is_some();
        !self.has_stopped_writing && (has_frames || self.paths.iter().any(is_writing))
    }

    /// Reads about a quantum from each stream at most. Returns whether anything moved.
    #[inline(always)]
    pub fn read(&mut self) -> bool {
        let mut has_moved = false;
        for index in 0..self.streams() {
            let end = self.paths[index].stream.received() + QUANTUM as u64;
            while self.wants_input()
                && let Path { stream, reader: Some(reader), .. } = &mut self.paths[index]
                && stream.received() <= end
            {
                match reader.step(stream, &mut self.incoming, &mut self.outgoing) {
                    Ok(false) => break,
                    Ok(true) if reader.probe.is_some() => self.collect_probe(),
                    Ok(true) => {}
                    Err(error) => {
                        self.paths[index].reader = None;
                        self.note_failure(index, error);
                    }
                }
                has_moved = true;
            }
        }
        has_moved
    }

    /// Delivers the probe if all of its parts have come.
    #[cold]
    fn collect_probe(&mut self) {
        let parts = || self.paths.iter().filter_map(|path| path.reader.as_ref()?.probe);
        if parts().next() == Some(parts().count()) {
            self.paths.iter_mut().flat_map(|it| &mut it.reader).for_each(|it| it.probe = None);
            self.incoming.signal(PROBE_KEY);
        }
    }

    /// Writes about a quantum at most. Returns whether anything moved.
    #[inline(always)]
    pub fn write(&mut self) -> bool {
        self.has_main_stream && self.has_output() && self.write_frames()
    }

    fn write_frames(&mut self) -> bool {
        let mut written: usize = (0..self.paths.len()).map(|index| self.write_to(index)).sum();
        while written < QUANTUM
            && !self.has_stopped_writing
            && let Some((index, (frame, piece))) = self.next_frame()
        {
            let (len, credit) =
                (piece.as_ref().map_or(0, |it| it.span.len), self.incoming.report_credit());
            self.paths[index].stream.begin_frame(Header { frame, len, credit }, piece);
            written += self.write_to(index);
        }
        written > 0 || self.has_stopped_writing
    }

    #[inline(always)]
    fn write_to(&mut self, index: usize) -> usize {
        let stream = &mut self.paths[index].stream;
        if !stream.is_writing() {
            return 0;
        }
        let outcome = stream.write();
        stream.take_written().into_iter().for_each(|piece| self.outgoing.note_written(piece));
        outcome.unwrap_or_else(|error| {
            self.note_failure(index, error);
            0
        })
    }

    /// The next frame for which a stream is free, with that stream's index.
    #[inline]
    fn next_frame(&mut self) -> Option<(usize, (Frame, Option<Piece>))> {
        let streams = self.paths.len();
        if std::mem::take(&mut self.is_probe_due) {
            self.paths.iter_mut().for_each(|path| path.probe = Some(Frame::Probe { streams }));
        }
        let mut free = self.paths.iter_mut().enumerate().filter(|(_, it)| !it.stream.is_writing());
        if let Some(probe) =
            free.find_map(|(index, path)| Some((index, (path.probe.take()?, None))))
        {
            return Some(probe);
        }
        match self.is_fragments_turn {
            true => self.next_fragment().or_else(|| self.next_in_order()),
            false => self.next_in_order().or_else(|| self.next_fragment()),
        }
    }

    #[inline]
    fn next_in_order(&mut self) -> Option<(usize, (Frame, Option<Piece>))> {
        if self.paths[0].stream.is_writing() {
            return None;
        }
        let cut = self.cut();
        let answer = self.incoming.next_answer().map(|frame| (frame, None));
        let next = answer.or_else(|| self.outgoing.next_envelope(cut))?;
        self.is_fragments_turn = true;
        Some((0, next))
    }

    /// A stream that is still writing loses its turn, so a faster interface gets more of the data.
    #[inline]
    fn next_fragment(&mut self) -> Option<(usize, (Frame, Option<Piece>))> {
        let cut = self.cut();
        let mut turns = (0..cut.streams).map(|turn| (self.next_path + turn) % cut.streams);
        let index = turns.find(|&index| !self.paths[index].stream.is_writing())?;
        let fragment = self.outgoing.next_fragment(cut)?;
        (self.next_path, self.is_fragments_turn) = (index + 1, false);
        Some((index, fragment))
    }

    #[inline]
    fn cut(&self) -> Cut {
        let streams = if self.keeps_to_main_stream { 1 } else { self.paths.len() };
        Cut { streams, is_encrypted: self.paths[0].stream.is_encrypted() }
    }

    /// What has arrived on the other streams can still be read.
    #[cold]
    pub fn note_failure(&mut self, index: usize, error: io::Error) {
        let path = &mut self.paths[index];
        path.is_reset |= error.kind() != io::ErrorKind::UnexpectedEof;
        let interface = &path.stream.interface;
        self.failure
            .get_or_insert_with(|| format!("{interface}, where a connection broke: {error}"));
        self.stop_writing();
    }

    /// Ends all streams towards the peer, behind what the kernel has taken.
    pub fn stop_writing(&mut self) {
        if !std::mem::replace(&mut self.has_stopped_writing, true) {
            self.paths.iter_mut().for_each(|path| path.stream.stop_writing());
        }
    }

    pub fn fail_sends(&mut self, error: impl Fn() -> TransferError) {
        self.stop_writing();
        self.outgoing.fail_all(error);
    }

    /// Whether all that was written has reached the peer's machine, or never will.
    pub fn is_delivered(&self) -> bool {
        self.paths.iter().all(|path| path.is_reset || path.stream.is_acknowledged())
    }

    pub fn route(&self) -> Option<String> {
        let describe = |Path { stream, .. }: &Path| {
            format!(
                "{}, {}",
                stream.interface,
                if stream.is_encrypted() { "encrypted" } else { "plain" }
            )
        };
        let routes = Vec::from_iter(BTreeSet::from_iter(self.paths.iter().map(describe)));
        self.has_main_stream.then(|| format!("tcp on {}", routes.join(" and on ")))
    }

    /// The state of the first stream that has not brought its part of a probe.
    pub fn data_path(&self) -> Option<DataPath> {
        let is_behind = |path: &&Path| path.reader.as_ref().is_none_or(|it| it.probe.is_none());
        let paths = &self.paths[..self.streams()];
        let Path { stream, .. } = paths.iter().find(is_behind).or(paths.first())?;
        Some(DataPath {
            network: self.failure.as_ref().unwrap_or(&stream.interface).clone(),
            has_failed: self.failure.is_some(),
            activity: stream.received(),
        })
    }
}
