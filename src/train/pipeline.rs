//! [`Pipeline`]: the stages of a model along an axis, run with the 1F1B schedule.
//!
//! A stage first runs one forward pass for each stage after it. From then on it alternates one forward
//! and one backward pass, and at the end it runs the backward passes that are left. So it keeps the
//! activations of no more micro-batches than there are stages from it to the end.
//!
//! Sends do not block, and the next receive from each neighbour is always posted, so transfers overlap
//! with the passes. A message is an activation's values, then its shape, then the length of that shape.

use std::collections::VecDeque;
use std::fmt::Display;
use std::marker::PhantomData;

use bytes::Bytes;

use super::checks::{check_agreement, count_elements, invalid, or_abort};
use super::{Mesh, Scalar};
use crate::{Comm, Error, Op, Result};

/// A tensor that passes between two stages. Micro-batches may differ in its shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Activation<T> {
    /// The length of each dimension.
    pub shape: Vec<usize>,
    /// The elements, as many as the shape says.
    pub values: Vec<T>,
}

/// One rank's layers in a [`Pipeline`]. Both kinds of pass come in the order of the micro-batches.
pub trait Stage<T> {
    /// Why a pass fails. The other stages get its words in an [`Error::Aborted`].
    type Error: From<Error> + Display;

    /// Turns the previous stage's output into this one's, and keeps what `backward` will need. The
    /// first stage gets `None`, and reads its own input. The last computes the loss, and gives `None`.
    fn forward(
        &mut self,
        micro_batch: usize,
        input: Option<Activation<T>>,
    ) -> impl Future<Output = Result<Option<Activation<T>>, Self::Error>>;

    /// Turns the gradient of this stage's output into that of its input, and adds to the gradients of
    /// its parameters. The last stage gets `None`, and the first gives `None`.
    fn backward(
        &mut self,
        micro_batch: usize,
        gradient: Option<Activation<T>>,
    ) -> impl Future<Output = Result<Option<Activation<T>>, Self::Error>>;
}

/// Passes activations of `T` along an axis of a mesh, whose index is the stage.
///
/// Place each parameter [`only_on`](super::Parameter::only_on) its stage. One that is on several
/// stages is a tied weight, whose gradients [`MeshGradients`](super::MeshGradients) adds up.
///
/// The passes run in the order known as 1F1B. For three stages and five micro-batches, that is:
///
/// ```text
/// stage 0   f0 f1 f2 b0 f3 b1 f4 b2 b3 b4
/// stage 1   f0 f1 b0 f2 b1 f3 b2 f4 b3 b4
/// stage 2   f0 b0 f1 b1 f2 b2 f3 b3 f4 b4
/// ```
///
/// A stage may use [`ShardedLayers`](super::ShardedLayers) and the mesh's teams in its passes. An activation
/// may be as long as [`max_message`](crate::Config::max_message).
#[derive(Debug)]
pub struct Pipeline<T> {
    team: Comm,
    element: PhantomData<T>,
}

impl<T: Scalar> Pipeline<T> {
    /// Makes a team along `axis`, which only the pipeline uses. Collective over the mesh.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if there is no such axis, and [`Error::Mismatch`] if the ranks'
    /// axes or types differ.
    ///
    /// # Cancel safety
    /// Dropping it aborts the mesh's teams.
    pub async fn new(mesh: &mut Mesh, axis: &str) -> Result<Pipeline<T>> {
        let terms = vec![format!("the axis {axis:?}, for {:?}", T::DTYPE)];
        let team = mesh.agree_and_split("Pipeline::new", &[axis], terms).await?;
        Ok(Pipeline { team, element: PhantomData })
    }

    /// Runs the forward and the backward pass of each of `micro_batches`. Collective along the axis.
    ///
    /// # Errors
    /// The stage's error, or the team's. A bad argument if a pass gives no activation for a
    /// neighbour, or one that does not fit its shape, and a mismatch if the ranks' numbers of
    /// micro-batches differ. Any error aborts the mesh's teams, as the other ranks would wait.
    ///
    /// # Cancel safety
    /// Dropping it aborts the mesh's teams.
    pub async fn run<S: Stage<T>>(
        &mut self,
        micro_batches: usize,
        stage: &mut S,
    ) -> Result<(), S::Error> {
        let (team, call) = (&mut self.team, "Pipeline::run");
        let handle = team.abort_handle();
        let work = async {
            check_agreement(team, call, vec![format!("{micro_batches} micro-batches")]).await?;
            let (rank, size) = (team.rank(), team.size());
            let mut previous = Neighbour::new(team, rank.checked_sub(1), micro_batches);
            let mut next =
                Neighbour::new(team, (rank + 1 < size).then_some(rank + 1), micro_batches);
            let mut started = 0;
            for micro_batch in 0..micro_batches {
                while started < micro_batches.min(micro_batch + size - rank) {
                    let output = stage.forward(started, previous.receive(team).await?).await?;
                    next.send(team, output).await?;
                    started += 1;
                }
                let gradient = stage.backward(micro_batch, next.receive(team).await?).await?;
                previous.send(team, gradient).await?;
            }
            futures::future::try_join_all(previous.sends.into_iter().chain(next.sends)).await?;
            Ok(())
        };
        or_abort(handle, call, work).await
    }
}

/// The messages to and from the stage before or after this one, if there is one.
struct Neighbour {
    rank: Option<usize>,
    posted: Option<Op<Bytes>>,
    /// How many receives are still to be posted.
    left: usize,
    sends: VecDeque<Op<()>>,
}

impl Neighbour {
    fn new(team: &mut Comm, rank: Option<usize>, messages: usize) -> Neighbour {
        let mut neighbour =
            Neighbour { rank, posted: None, left: messages, sends: VecDeque::new() };
        neighbour.post(team);
        neighbour
    }

    fn post(&mut self, team: &mut Comm) {
        self.posted = self.rank.filter(|_| self.left > 0).map(|rank| team.recv_bytes(rank, 0));
        self.left = self.left.saturating_sub(1);
    }

    async fn receive<T: Scalar>(&mut self, team: &mut Comm) -> Result<Option<Activation<T>>> {
        let Some(posted) = self.posted.take() else { return Ok(None) };
        let message = posted.await?;
        self.post(team);
        let (rest, dimensions) = message.split_last_chunk().expect("it ends with a length");
        let shape_bytes = usize::from_ne_bytes(*dimensions) * size_of::<usize>();
        let (values, shape) = rest.split_at(rest.len() - shape_bytes);
        let (shape, values) =
            (bytemuck::pod_collect_to_vec(shape), bytemuck::pod_collect_to_vec(values));
        Ok(Some(Activation { shape, values }))
    }

    async fn send<T: Scalar>(
        &mut self,
        team: &mut Comm,
        output: Option<Activation<T>>,
    ) -> Result<()> {
        let Some(rank) = self.rank else { return Ok(()) };
        let refuse = |problem| invalid(team, "Pipeline::run", problem);
        let Activation { shape, values } = output.ok_or_else(|| {
            refuse(format!("a pass gave `None`. Give stage {rank} an activation"))
        })?;
        if count_elements("", &shape) != Ok(values.len()) {
            let len = values.len();
            return Err(refuse(format!(
                "an activation has {len} values, which do not fill {shape:?}"
            )));
        }
        let dimensions = shape.len().to_ne_bytes();
        let message =
            [bytemuck::cast_slice(&values), bytemuck::cast_slice(&shape), &dimensions[..]];
        self.sends.push_back(team.send_bytes(message.concat(), rank, 0));
        // No stage is more micro-batches ahead than there are stages, so that send has been received.
        if self.sends.len() > team.size() {
            self.sends.pop_front().expect("there are several").await?;
        }
        Ok(())
    }
}
