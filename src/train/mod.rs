//! Training on several ranks, for any framework.
//!
//! [`Gradients`] averages a model's gradients over the ranks while the backward pass goes on, as
//! PyTorch's DDP does, and [`Sampler`] divides a data set among the ranks. Feature `candle` adds
//! the module `candle`, which averages the gradients of a `VarMap`.
//!
//! For a model that fits on no single rank, start at [`Mesh`] and the placements of [`Parameter`].
//!
//! ```
//! use futures::TryStreamExt;
//! use unisono::train::{Gradients, Options, Parameter};
//!
//! # futures::executor::block_on(async {
//! # let mut comm = unisono::Comm::local(1)?.remove(0);
//! let parameters = [Parameter::new("weight", [2, 3]), Parameter::new("bias", [2])];
//! let mut weights = [vec![1.0_f32; 6], vec![0.0; 2]];
//! let mut gradients = Gradients::register(&mut comm, parameters, Options::default()).await?;
//! gradients.broadcast(&mut weights, 0).await?;
//!
//! gradients.hand_over(1, &[0.5; 2])?; // the backward pass, last layer first
//! gradients.hand_over(0, &[0.25; 6])?;
//!
//! let mut buckets = gradients.finish()?;
//! while let Some(bucket) = buckets.try_next().await? {
//!     for piece in bucket {
//!         let weights = &mut weights[piece.parameter][piece.range];
//!         weights.iter_mut().zip(piece.gradient).for_each(|(weight, mean)| *weight -= *mean);
//!     }
//! }
//! assert_eq!(weights, [vec![0.75; 6], vec![-0.5; 2]]);
//! # unisono::Result::<()>::Ok(()) }).unwrap();
//! ```

#![forbid(unsafe_code)]

mod batch_norm;
#[cfg(feature = "candle")]
pub mod candle;
mod checkpoint;
mod checks;
mod clipping;
mod compression;
mod experts;
mod float;
mod gradients;
mod join;
mod master;
mod mesh;
mod options;
mod parameter;
mod part;
mod pipeline;
mod plan;
mod reshard;
mod sampler;
mod sharded;

pub use batch_norm::BatchStatistics;
#[cfg(fuzzing)]
pub(crate) use checkpoint::read_any_index;
pub use checkpoint::{Checkpoint, Checkpoints};
pub use compression::Traffic;
pub use experts::Routing;
pub use float::Float;
pub use gradients::{Finished, Gradients, Piece};
pub use join::Joined;
pub use master::MasterWeights;
pub use mesh::{Mesh, MeshGradients};
pub use options::{Compression, Options};
pub use parameter::Parameter;
pub use part::Part;
pub use pipeline::{Activation, Pipeline, Stage};
pub use reshard::{Moved, Scalar, Source, Target};
pub use sampler::{Sampler, Share};
pub use sharded::ShardedLayers;
