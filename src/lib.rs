//! Collective communication as Rust futures.

mod algo;
mod buffer;
mod call;
mod element;
mod error;
mod pattern;
mod reduce;
#[cfg(test)]
mod sim;
mod transport;

pub use algo::{ParseRulesError, Rules};
pub use element::{Element, Locatable, Located};
pub use error::{Error, Result};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use reduce::{Operator, Reduce};
