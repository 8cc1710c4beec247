//! Distributed arrays of one to three dimensions: transposes, reshapes and halos.
//!
//! Each rank holds a box of a global array, in some order of the axes, as a [`Layout`] describes. A
//! [`Plan`] moves an array from one layout to another, and a [`Halo`] fills the ghost cells around
//! each box. Both are made once, like MPI's persistent collectives, and then run like any
//! collective, on the host or on a GPU.
//!
//! ```
//! use unisono::pencil::{Layout, Plan};
//!
//! # futures::executor::block_on(async {
//! # let mut comm = unisono::Comm::local(1)?.remove(0);
//! let [x, y, _z] = Layout::pencils([64, 48, 32], comm.size())?;
//! let x_to_y = Plan::<f64>::new(&comm, &x, &y)?;
//!
//! let input = Vec::from_iter(x.points(comm.rank()).map(|[_, j, _]| j as f64));
//! let output = comm.alloc(y.len(comm.rank()))?;
//! let (_input, output) = x_to_y.run(&mut comm, input, output).await?;
//! assert_eq!(output[..3], [0.0, 1.0, 2.0]); // the second axis is now whole, and the fastest
//! # unisono::Result::<()>::Ok(()) }).unwrap();
//! ```
#![forbid(unsafe_code)]

mod bounds;
mod grids;
mod halo;
mod layout;
mod pencils;
mod plan;
mod stored;
mod tuning;
mod untyped;

pub use self::bounds::Bounds;
pub use self::halo::{Halo, PendingHalo};
pub use self::layout::Layout;
pub use self::pencils::Pencils;
pub use self::plan::Plan;
pub use self::tuning::Effort;
pub use crate::permute::Exchange;
