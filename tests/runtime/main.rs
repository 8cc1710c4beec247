//! How operations behave as futures, and what a rank takes from the process that it lives in.

mod costs;
mod detaching;
mod errors;
mod executors;
mod footprint;
mod leaving;
mod raw;
mod registration;
mod stats;
