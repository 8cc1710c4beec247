//! Every Linux call of the command. The rest of the command uses neither `rustix` nor `libc`.

pub mod descriptors;
pub mod processes;
pub mod signals;

pub use rustix::process::{Pid, Signal};
