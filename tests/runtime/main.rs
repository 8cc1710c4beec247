//! How operations behave as futures, and what a rank takes from the process that it lives in.

#[path = "../common/mod.rs"]
mod common;

mod costs;
mod detaching;
mod executors;
mod footprint;
mod leaving;
mod registration;
mod stats;
