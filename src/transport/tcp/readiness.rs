//! Which of a rank's sockets are worth a system call.
//!
//! A rank that waits for one or two sockets calls them directly, which is quickest. One that waits for
//! more, or is about to sleep, asks epoll. A socket joins epoll only when it blocks at such a time,
//! and leaves again once it is called directly for long, because epoll adds to the cost of each packet.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use crate::os::tcp::SocketSet;

/// After so many direct calls that moved data, a socket leaves epoll.
const HOT: u8 = 32;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Read,
    Write,
}

pub(super) struct Readiness {
    set: SocketSet,
    /// By descriptor. `None` for a socket that is not in the set.
    states: RefCell<Vec<Option<State>>>,
    is_direct: Cell<bool>,
}

#[derive(Clone, Copy, Default)]
struct State {
    /// For each direction, whether a call has blocked and epoll has reported nothing since.
    is_blocked: [bool; 2],
    direct_calls: u8,
}

impl Readiness {
    pub fn new() -> io::Result<Readiness> {
        Ok(Readiness { set: SocketSet::new()?, states: RefCell::default(), is_direct: true.into() })
    }

    /// Must be called for each new socket, whose descriptor may have been another's.
    pub fn admit(&self, socket: BorrowedFd) {
        let (states, index) = (&mut *self.states.borrow_mut(), socket.as_raw_fd() as usize);
        states.resize(states.len().max(index + 1), None);
        states[index] = None;
    }

    /// Begins a pass. Unless it `is_direct`, only the sockets that epoll has reported are called.
    #[inline]
    pub fn begin_pass(&self, is_direct: bool) {
        self.is_direct.set(is_direct);
        if !is_direct {
            let states = &mut *self.states.borrow_mut();
            self.set.take_events(|socket, is_ready| {
                if let Some(State { is_blocked, .. }) = &mut states[socket as usize] {
                    *is_blocked = [0, 1].map(|it| is_blocked[it] && !is_ready[it]);
                }
            });
        }
    }

    /// Makes the nonblocking `call` on `socket`. Returns `None` if it blocks, or is known to.
    #[inline(always)]
    pub fn call(
        &self,
        socket: BorrowedFd,
        direction: Direction,
        call: impl FnOnce() -> io::Result<Option<usize>>,
    ) -> io::Result<Option<usize>> {
        let state = &mut self.states.borrow_mut()[socket.as_raw_fd() as usize];
        let is_direct = self.is_direct.get();
        if !is_direct && state.is_some_and(|it| it.is_blocked[direction as usize]) {
            return Ok(None);
        }
        let count = call()?;
        if state.is_none() && count.is_none() && !is_direct {
            self.set.add(socket)?;
            *state = Some(State::default());
        }
        if let Some(State { is_blocked, direct_calls }) = state {
            is_blocked[direction as usize] = count.is_none();
            *direct_calls = if is_direct { *direct_calls + u8::from(count.is_some()) } else { 0 };
            if *direct_calls == HOT {
                self.set.remove(socket)?;
                *state = None;
            }
        }
        Ok(count)
    }
}

/// The descriptor is readable when a socket that blocked in a pass that was not direct is ready.
impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}
