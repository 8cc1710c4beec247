//! `unisono run`: starts the ranks of a job, and supervises them until the job ends.
//!
//! ```text
//! launcher            in the shell's process group; relays signals over a socket, the link
//! └─ supervisor       in a session of its own; passes output on, ends the job
//!    └─ rank ...      each in a process group of its own
//! ```
//!
//! There are two processes so that either can clean up when the other is killed. The separate
//! session keeps the terminal's signals from reaching a rank twice, and lets rank 0 read the
//! terminal without being its foreground process.

mod exits;
mod hints;
mod job;
mod launcher;
mod output;
mod spawner;
mod supervisor;
mod trace;

pub use job::Job;
pub use launcher::launch;
pub use supervisor::supervise;
