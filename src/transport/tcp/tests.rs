//! The protocol between two connections, over socket pairs and without an engine.

use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use super::connection::Connection;
use super::frame::{Frame, Header, WINDOW};
use super::fuzzing::{read_frames, stream_over};
use super::readiness::Readiness;
use crate::buffer::{Memory, Span};
use crate::control::cipher_pair;
use crate::random::{Random, scramble};
use crate::transport::probe::PROBE_KEY;
use crate::transport::transfer::Completion;

const LENGTHS: [usize; 8] = [1, 40, 3000, 40_000, 140_000, 300_000, 2 << 20, 3 << 20];

/// A send or a receive.
#[derive(Clone, Copy)]
struct Started {
    side: usize,
    index: usize,
    span: Span,
}

struct Pair {
    sides: [Connection; 2],
    readiness: Rc<Readiness>,
    memory: Rc<Memory>,
}

/// The bytes of message `number`. Their period is a prime, so a fragment in the wrong place shows.
fn content(number: u64, len: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..251).map(|it| scramble(number << 8 | it) as u8));
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

fn length_if_ended(completion: &mut Completion) -> Option<usize> {
    match completion.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => Some(outcome.unwrap()),
        Poll::Pending => None,
    }
}

impl Pair {
    fn new(streams: usize, is_encrypted: bool) -> Pair {
        let (readiness, memory) =
            (Readiness::new().unwrap().into(), Memory::new(Rc::default()).into());
        let mut pair = Pair { sides: Default::default(), readiness, memory };
        (0..streams).for_each(|number| pair.add_stream(number == 0, is_encrypted));
        pair
    }

    fn add_stream(&mut self, is_main: bool, is_encrypted: bool) {
        let ciphers = if is_encrypted { cipher_pair().map(Some) } else { [None, None] };
        let sockets = <[_; 2]>::from(UnixStream::pair().unwrap());
        for ((side, socket), cipher) in self.sides.iter_mut().zip(sockets).zip(ciphers) {
            side.add_stream(stream_over(socket, cipher, &self.readiness), is_main);
        }
    }

    fn send(&mut self, side: usize, key: u64, bytes: &[u8]) -> Started {
        let span = self.memory.scratch_from(bytes).unwrap();
        Started { side, index: self.sides[side].send(key, &self.memory, span), span }
    }

    fn post(&mut self, side: usize, key: u64, len: usize) -> Started {
        let span = self.memory.adopt(len).unwrap();
        Started { side, index: self.sides[side].incoming.post(key, &self.memory, span), span }
    }

    fn has_sent(&mut self, send: Started) -> bool {
        self.sides[send.side].outgoing.completion(send.index).has_ended()
    }

    fn received(&mut self, Started { side, index, span }: Started) -> Option<Vec<u8>> {
        let len = length_if_ended(self.sides[side].incoming.completion(index))?;
        Some(self.memory.read(span.slice(0..len)))
    }

    /// One pass of one side's engine.
    fn pass(&mut self, side: usize, is_direct: bool) -> bool {
        self.readiness.begin_pass(is_direct);
        let has_moved = self.sides[side].write() | self.sides[side].read();
        assert!(self.sides[side].incoming.unexpected_bytes() as u64 <= WINDOW);
        has_moved
    }

    /// It relies on epoll, as an engine that sleeps does.
    fn settle(&mut self) {
        while self.pass(0, false) | self.pass(1, false) {}
    }
}

/// Messages in both directions under a few keys. Between them are messages under keys of their own, whose
/// sends or receives are dropped at random moments, and whose buffers are then overwritten.
fn run_schedule(seed: u64) {
    let mut random = Random::new(seed);
    let is_encrypted = random.below(3) == 0;
    let mut pair = Pair::new(random.pick(&[1, 1, 2, 4]), is_encrypted);
    let (mut unreceived, mut sends, mut receives) = (Vec::new(), Vec::new(), Vec::new());
    let (mut unwanted, mut orphans, mut withdrawn) = (Vec::new(), Vec::new(), Vec::new());
    for number in 100..160 {
        let (side, longest) = (random.below(2), random.pick(&LENGTHS));
        let len = random.below(longest);
        pair.sides[side].keeps_to_main_stream = random.below(4) == 0;
        match random.below(12) {
            0..4 => {
                let key = 16 + random.below(3) as u64;
                sends.push(pair.send(side, key, &content(number, len)));
                unreceived.push((1 - side, key, number, len));
            }
            4..7 if !unreceived.is_empty() => {
                let (side, key, ..) = random.pick(&unreceived);
                let oldest = unreceived.iter().position(|it| (it.0, it.1) == (side, key)).unwrap();
                let (.., number, len) = unreceived.remove(oldest);
                receives.push((pair.post(side, key, len + random.below(2)), number, len));
            }
            7 | 8 => {
                let receive = pair.post(1 - side, number, len);
                unwanted.push((pair.send(side, number, &content(number, len)), receive, number));
            }
            9 if number % 8 == 0 => pair.add_stream(false, is_encrypted),
            _ => {}
        }
        for _ in 0..random.below(3) {
            pair.pass(random.below(2), random.below(2) == 0);
        }
        if let Some((send, receive, number)) = unwanted.pop_if(|_| random.below(2) == 0) {
            let scribbled = if random.below(2) == 0 {
                pair.sides[send.side].release_send(send.index);
                orphans.push((receive, number));
                send.span
            } else {
                pair.sides[receive.side].incoming.release(receive.index);
                pair.sides[receive.side].incoming.discard(number);
                sends.push(send);
                receive.span
            };
            pair.memory.write(scribbled, &vec![0xee; scribbled.len]);
            withdrawn.push(scribbled);
        }
    }
    for (side, key, number, len) in unreceived {
        receives.push((pair.post(side, key, len), number, len));
    }
    pair.sides.iter_mut().for_each(|side| side.is_draining = true);
    pair.settle();
    assert!(sends.into_iter().all(|send| pair.has_sent(send)), "seed {seed}");
    for (receive, number, len) in receives {
        assert!(pair.received(receive) == Some(content(number, len)), "seed {seed}: {number}");
    }
    for (receive, number) in orphans {
        let is_right = |bytes| bytes == content(number, receive.span.len);
        assert!(pair.received(receive).is_none_or(is_right), "seed {seed}: {number}");
    }
    assert!(
        withdrawn.into_iter().all(|it| pair.memory.read(it) == vec![0xee; it.len]),
        "seed {seed}"
    );
}

#[test]
fn messages_arrive_whole_and_in_order_whatever_is_dropped_around_them() {
    (0..60).for_each(run_schedule);
}

#[test]
fn a_key_that_nobody_receives_fills_the_window_and_holds_up_no_other() {
    let mut pair = Pair::new(1, false);
    let flood = Vec::from_iter((0..100).map(|number| pair.send(0, 16, &content(number, 100_000))));
    let other = pair.post(1, 17, 1 << 20);
    pair.send(0, 17, &content(7, 1 << 20));
    pair.settle();
    assert!(pair.received(other) == Some(content(7, 1 << 20)));
    assert_eq!(
        flood.iter().filter(|&&send| pair.has_sent(send)).count(),
        WINDOW as usize / 100_128
    );

    for number in 0..100 {
        let receive = pair.post(1, 16, 100_000);
        pair.settle();
        assert!(pair.received(receive) == Some(content(number, 100_000)));
    }
    let eager = pair.send(0, 18, &[1; 100_000]);
    assert!(pair.has_sent(eager), "the credit has come back");
}

#[test]
fn a_short_message_overtakes_a_long_one() {
    let mut pair = Pair::new(1, false);
    let [long, short] = [(16, 32 << 20), (17, 1)].map(|(key, len)| pair.post(1, key, len));
    let send = pair.send(0, 16, &vec![1; 32 << 20]);
    (0..8).for_each(|turn| _ = pair.pass(turn % 2, true));
    pair.send(0, 17, &[2]);
    (0..8).for_each(|turn| _ = pair.pass(turn % 2, true));
    assert_eq!(pair.received(short), Some(vec![2]));
    assert!(!pair.has_sent(send) && pair.received(long).is_none());
}

#[test]
fn a_probe_arrives_only_if_every_stream_carries_it() {
    let mut pair = Pair::new(3, false);
    // The other end of this stream never reaches the receiver.
    let (own, _lost) = UnixStream::pair().unwrap();
    let mut own = Some(own);
    for expected in [Some(vec![]), Some(vec![]), None] {
        if let Some(socket) = own.take_if(|_| expected.is_none()) {
            pair.sides[0].add_stream(stream_over(socket, None, &pair.readiness), false);
        }
        let probe = pair.post(1, PROBE_KEY, 0);
        pair.sides[0].send_probe();
        pair.settle();
        assert_eq!(pair.received(probe), expected);
    }
}

/// Random bytes would end at the first header, so these are frames of the right form with wrong contents.
#[test]
fn frames_that_no_peer_would_write_do_no_harm() {
    for seed in 0..1500 {
        let (mut random, mut steps) = (Random::new(seed), Vec::new());
        for _ in 0..30 {
            let edges = [0, 0, 1, 2, 3, 60, 100, 100, 200, WINDOW / 2, WINDOW, u64::MAX];
            let [first, second] = [random.below(4) as u64, random.pick(&edges)];
            let frame = match random.below(8) {
                0..3 => Frame::Eager { key: first, len: second as usize },
                3 => Frame::Rts { key: first, len: second as usize },
                4 => Frame::Cts { serial: first },
                5 => Frame::Probe { streams: second as usize },
                _ => Frame::Fragment { serial: first, offset: second as usize },
            };
            let has_data = matches!(frame, Frame::Eager { .. } | Frame::Fragment { .. });
            let len = if has_data { random.below(second.clamp(2, 100) as usize) } else { 0 };
            let header = Header { frame, len, credit: 0 };
            assert_eq!(Header::decode(header.encode()).unwrap(), header);
            let mut bytes = [&header.encode()[..], &content(seed, len)].concat();
            if random.below(20) == 0 {
                let index = random.below(bytes.len());
                bytes[index] ^= 1 << random.below(8);
            }
            let stream =
                if matches!(frame, Frame::Fragment { .. }) { random.pick(&[3, 4]) } else { 4 };
            for part in bytes.chunks(1 + random.below(200)) {
                steps.extend([&[stream, part.len() as u8], part].concat());
                steps.extend([
                    (8 * random.below(4) + random.pick(&[0, 0, 1, 2])) as u8,
                    random.pick(&[0, 1, 100, 255]),
                ]);
                steps.truncate(steps.len() - 2 * random.below(2));
            }
        }
        read_frames(&steps);
    }
}
