//! Results of the collectives, with real processes on both transports.

#[path = "../common/case.rs"]
mod case;
#[path = "../common/mod.rs"]
mod common;
#[path = "../common/suites.rs"]
mod suites;

mod algorithms;
mod arguments;
mod arithmetic;
mod check;
mod forms;
mod hosts;
mod messages;
mod offload;
mod teams;
mod values;
mod windows;
