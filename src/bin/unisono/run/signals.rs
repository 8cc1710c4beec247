//! Catching and naming signals.

use std::{io, mem, ptr};

use futures::stream::{self, Stream};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

/// The signals that ask a job to end.
pub const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// The signals whose meaning is up to the program.
pub const USER: [Signal; 2] = [Signal::USR1, Signal::USR2];

/// Catches the signals that are meant for the ranks, for the rest of this process's life.
pub fn listen() -> io::Result<impl Stream<Item = Signal> + Unpin> {
    let mut streams = Vec::new();
    for kind in ENDING.into_iter().chain(USER).chain([Signal::TSTP]) {
        // Under `nohup`, SIGHUP stays ignored, and the ranks inherit that.
        if kind == Signal::HUP && action(kind).sa_sigaction == libc::SIG_IGN {
            continue;
        }
        let mut caught = signal(SignalKind::from_raw(kind.as_raw()))?;
        streams.push(stream::poll_fn(move |context| caught.poll_recv(context).map(|_| Some(kind))));
    }
    Ok(stream::select_all(streams))
}

/// Stops this process as Ctrl-Z would have, and returns when it is continued.
///
/// Unlike SIGSTOP, this does nothing where there is no shell to continue it.
pub fn suspend() {
    let handler = action(Signal::TSTP);
    // SAFETY: the default action runs no code here, and the handler goes back just as it was.
    unsafe {
        libc::signal(libc::SIGTSTP, libc::SIG_DFL);
        libc::raise(libc::SIGTSTP);
        libc::sigaction(libc::SIGTSTP, &handler, ptr::null_mut());
    }
}

fn action(signal: Signal) -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut action);
        action
    }
}

/// The usual name of a signal, such as `SIGKILL`.
pub fn name(number: i32) -> String {
    signal_hook::low_level::signal_name(number).map_or(format!("signal {number}"), String::from)
}
