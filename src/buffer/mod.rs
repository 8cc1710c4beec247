//! Memory: what users hand in, and how operations name it.

mod span;

pub(crate) use span::{Blocks, Region, Span};
