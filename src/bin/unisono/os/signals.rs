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
    // The parent may have left SIGCHLD ignored, and the kernel would then discard children's statuses.
    if action(Signal::CHILD).sa_sigaction == libc::SIG_IGN {
        // SAFETY: the default action runs no code here.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    }
    for kind in ENDING.into_iter().chain(USER).chain([Signal::TSTP]) {
        // Under `nohup`, SIGHUP stays ignored, and the ranks inherit that.
        if kind == Signal::HUP && action(kind).sa_sigaction == libc::SIG_IGN {
            continue;
        }
        let mut caught = signal(SignalKind::from_raw(kind.as_raw()))?;
        streams.push(stream::poll_fn(move |context| caught.poll_recv(context).map(|_| Some(kind))));
    }
    unblock_all();
    Ok(stream::select_all(streams))
}

/// A signal that the parent left blocked would never arrive, in this process or in the ranks.
fn unblock_all() {
    // SAFETY: all zeroes is a valid set, and the mask is this thread's own.
    unsafe {
        let mut none = mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::pthread_sigmask(libc::SIG_SETMASK, &none, ptr::null_mut());
    }
}

/// Stops this process as Ctrl-Z would have, and returns when it is continued.
///
/// Unlike SIGSTOP, this does nothing where there is no shell that could continue the process.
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
