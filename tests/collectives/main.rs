//! Results of the collectives, with real processes on both transports.

mod algorithms;
mod arguments;
mod arithmetic;
mod cancelling;
mod check;
mod credits;
mod forms;
mod hosts;
mod messages;
mod offload;
mod pacing;
mod selection;
mod teams;
mod values;
mod windows;
