//! `unisono run`, with real processes as ranks.
#![cfg(feature = "cli")]

mod failing;
mod orphans;
mod output;
mod signals;
mod starting;
mod support;
