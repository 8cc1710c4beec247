//! [`TensorParallel`]: collectives whose gradients are collectives too, as in Megatron-LM.
//!
//! candle differentiates a custom operation through its `bwd` method. Each call here runs its
//! collective first, and then enters the result into candle's graph as a [`Precomputed`] operation
//! whose `bwd` runs the adjoint collective.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread::{self, ThreadId};

use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Result, Shape, Storage, Tensor};
use parking_lot::{Mutex, MutexGuard, ReentrantMutex, ReentrantMutexGuard};

use super::collectives::{TensorOp, divisible};
use super::storage::take;
use crate::{Comm, Error, Reduce};

/// A team whose ranks each hold a part of a layer. Clones share the team, so each layer can keep one.
///
/// The collectives block, except on a GPU within a [`step`](Self::step), and `backward` goes through them.
/// Every rank must compute the same loss, and call `backward` on it. A tensor is either *whole*,
/// the same on all ranks, or each rank has its own *block* of it or *term* of its sum.
///
/// | Call | From | To | In `backward` |
/// |---|---|---|---|
/// | [`replicate`](Self::replicate) | whole | an input to each rank's own work | `sum` |
/// | [`sum`](Self::sum) | terms | whole | nothing |
/// | [`split`](Self::split) | whole | blocks | `gather` |
/// | [`gather`](Self::gather) | blocks | whole | `split` |
/// | [`allgather`](Self::allgather) | blocks | an input to each rank's own work | `reduce_scatter` |
/// | [`reduce_scatter`](Self::reduce_scatter) | terms | blocks | `allgather` |
/// | [`alltoall`](Self::alltoall) | blocks | blocks along another dimension | its inverse |
///
/// ```
/// use candle_core::{Result, Tensor};
/// use unisono::train::candle::TensorParallel;
///
/// /// This rank has some columns of the first matrix, and the same rows of the second.
/// fn two_layers(team: &TensorParallel, input: &Tensor, columns: &Tensor, rows: &Tensor) -> Result<Tensor> {
///     team.sum(&team.replicate(input)?.matmul(columns)?.relu()?.matmul(rows)?)
/// }
/// ```
///
/// # Errors
/// As for [the calls on tensors](Comm#tensors), here or from `backward`. A call from a thread that
/// holds [`comm`](Self::comm) gives [`Error::InvalidArgument`], and so does `backward` through a
/// call that was made before the team was replaced. A rank that leaves out `backward` gets a
/// mismatch at its next call.
#[derive(Clone, Debug)]
pub struct TensorParallel(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// A copy of the team's identity from when `comm` was last unlocked, so that `rank` and `size`
    /// need not lock it.
    identity: Mutex<Identity>,
    /// Locked before `comm`, and reentrant. Other threads wait on this lock, so a thread that gets
    /// past it and finds `comm` locked holds `comm` itself. That is an error instead of a deadlock.
    outer: ReentrantMutex<()>,
    comm: Mutex<Comm>,
    /// For each thread that is within a step, the completions of the calls that it has enqueued.
    steps: Mutex<HashMap<ThreadId, Vec<TensorOp<()>>>>,
}

#[derive(Debug)]
struct Identity {
    rank: usize,
    size: usize,
    team_id: u64,
}

impl Identity {
    fn of(comm: &Comm) -> Identity {
        Identity { rank: comm.rank(), size: comm.size(), team_id: comm.team_id() }
    }
}

impl TensorParallel {
    /// Takes ownership of a team. This rank leaves the team when the last clone, and the last
    /// tensor computed with it, have been dropped.
    pub fn new(comm: Comm) -> TensorParallel {
        let (identity, outer) = (Mutex::new(Identity::of(&comm)), ReentrantMutex::new(()));
        let (comm, steps) = (Mutex::new(comm), Mutex::default());
        TensorParallel(Arc::new(Shared { identity, outer, comm, steps }))
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.identity.lock().rank
    }

    /// The number of ranks in the team.
    pub fn size(&self) -> usize {
        self.0.identity.lock().size
    }

    /// The team, for other calls. Other threads' calls wait while it is held.
    ///
    /// # Panics
    /// If this thread holds it already.
    #[track_caller]
    pub fn comm(&self) -> impl DerefMut<Target = Comm> {
        match self.lock_comm() {
            Ok(guard) => guard,
            Err(error) => panic!("{error}"),
        }
    }

    pub(super) fn lock_comm(&self) -> crate::Result<CommGuard<'_>> {
        let _outer = self.0.outer.lock();
        let comm = self.0.comm.try_lock().ok_or_else(|| {
            let problem = "this thread holds its `comm()`. Use that in a statement of its own, \
                           or take `rank()` and `size()` from the TensorParallel itself";
            Error::invalid(self.rank(), "a call on a TensorParallel", problem)
        })?;
        Ok(CommGuard { comm, identity: &self.0.identity, _outer })
    }

    /// Runs `work`, such as a forward pass and its `backward`, without waiting in any collective.
    ///
    /// The collectives that this thread makes on a GPU meanwhile are [enqueued](TensorOp::enqueued)
    /// on its stream, so the host runs ahead of the GPU. They are all checked when `work` has
    /// returned. Until then any tensor may hold unspecified values, so let results leave `work` only
    /// as its value, and change no weight in it. Ranks need not begin and end their steps alike.
    /// A step within a step is a part of the outer one, and is checked with it.
    ///
    /// ```
    /// use candle_core::{Result, Tensor};
    /// use unisono::train::candle::TensorParallel;
    ///
    /// fn through(team: &TensorParallel, input: Tensor, layers: &[Tensor]) -> Result<Tensor> {
    ///     team.step(|| layers.iter().try_fold(input, |rows, layer| team.sum(&rows.matmul(layer)?)))
    /// }
    /// ```
    ///
    /// # Errors
    /// That of the first collective that has failed, or else that of `work`.
    pub fn step<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (steps, thread) = (&self.0.steps, thread::current().id());
        if steps.lock().contains_key(&thread) {
            return work();
        }
        steps.lock().insert(thread, Vec::new());
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let completions = steps.lock().remove(&thread);
        let outcome = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        completions.into_iter().flatten().try_for_each(TensorOp::wait).and(outcome)
    }

    /// The result of `op`, which within a step is not checked yet.
    fn finish(&self, op: TensorOp) -> Result<Tensor> {
        let thread = thread::current().id();
        if !self.0.steps.lock().contains_key(&thread) {
            return op.wait();
        }
        let (tensor, completion) = op.enqueued()?;
        self.0.steps.lock().entry(thread).or_default().push(completion);
        Ok(tensor)
    }

    /// The same values. The ranks' gradients for them are added up.
    pub fn replicate(&self, whole: &Tensor) -> Result<Tensor> {
        if !whole.track_op() {
            return Ok(whole.clone());
        }
        self.add_to_graph(whole, whole.force_contiguous()?, |team, gradient| {
            team.in_backward()?.sum(gradient)
        })
    }

    /// The sum of the ranks' terms.
    #[track_caller]
    pub fn sum(&self, term: &Tensor) -> Result<Tensor> {
        let sum = self.lock_comm()?.allreduce_tensor(term, Reduce::Sum);
        self.add_to_graph(term, self.finish(sum)?, |_, gradient| Ok(gradient.clone()))
    }

    /// This rank's block along `dim`.
    pub fn split(&self, whole: &Tensor, dim: usize) -> Result<Tensor> {
        let comm = self.lock_comm()?;
        let dim = divisible(&comm, "TensorParallel::split", whole, dim)?;
        let len = whole.dims()[dim] / comm.size();
        let block = whole.detach().narrow(dim, comm.rank() * len, len)?.force_contiguous()?;
        self.add_to_graph(whole, block, move |team, gradient| {
            team.in_backward()?.gather(gradient, dim)
        })
    }

    /// The ranks' blocks joined along `dim`, for work that all ranks do alike.
    #[track_caller]
    pub fn gather(&self, block: &Tensor, dim: usize) -> Result<Tensor> {
        let whole = self.lock_comm()?.allgather_tensor(block, dim);
        self.add_to_graph(block, self.finish(whole)?, move |team, gradient| {
            team.split(gradient, dim)
        })
    }

    /// [`gather`](Self::gather) and [`replicate`](Self::replicate) in one, with half the traffic in
    /// `backward`.
    #[track_caller]
    pub fn allgather(&self, block: &Tensor, dim: usize) -> Result<Tensor> {
        let whole = self.lock_comm()?.allgather_tensor(block, dim);
        self.add_to_graph(block, self.finish(whole)?, move |team, gradient| {
            team.in_backward()?.reduce_scatter(gradient, dim)
        })
    }

    /// [`sum`](Self::sum) and [`split`](Self::split) in one, with half the traffic.
    #[track_caller]
    pub fn reduce_scatter(&self, term: &Tensor, dim: usize) -> Result<Tensor> {
        let block = self.lock_comm()?.reduce_scatter_tensor(term, dim, Reduce::Sum);
        self.add_to_graph(term, self.finish(block)?, move |team, gradient| {
            team.in_backward()?.allgather(gradient, dim)
        })
    }

    /// From a block along `join` to one along `cut`, as [`Comm::alltoall_tensor`].
    #[track_caller]
    pub fn alltoall(&self, block: &Tensor, cut: usize, join: usize) -> Result<Tensor> {
        let other = self.lock_comm()?.alltoall_tensor(block, cut, join);
        self.add_to_graph(block, self.finish(other)?, move |team, gradient| {
            team.in_backward()?.alltoall(gradient, join, cut)
        })
    }

    /// Marks the next collective as one of a backward pass, since that of a forward pass often has
    /// the same shape. Otherwise a rank that left out `backward` would add its activations to the
    /// others' gradients.
    pub(super) fn in_backward(&self) -> Result<&TensorParallel> {
        self.lock_comm()?.mark_order("a collective in `backward`");
        Ok(self)
    }

    /// Enters a fresh `output` into the graph, as if one operation had made it from `input`.
    pub(super) fn add_to_graph(
        &self,
        input: &Tensor,
        output: Tensor,
        backward: impl Fn(&TensorParallel, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !input.track_op() {
            return Ok(output);
        }
        let (storage, shape) = (Mutex::new(Some(take(&output)?)), output.shape().clone());
        let (team, team_id) = (self.clone(), self.0.identity.lock().team_id);
        input.apply_op1(Precomputed { storage, shape, team, team_id, backward: Box::new(backward) })
    }
}

/// Both locks. The fields are dropped in this order, so the next thread finds `comm` unlocked.
pub(super) struct CommGuard<'a> {
    comm: MutexGuard<'a, Comm>,
    identity: &'a Mutex<Identity>,
    _outer: ReentrantMutexGuard<'a, ()>,
}

/// The holder may have replaced the `Comm`, so the identity is copied anew.
impl Drop for CommGuard<'_> {
    fn drop(&mut self) {
        *self.identity.lock() = Identity::of(&self.comm);
    }
}

impl Deref for CommGuard<'_> {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.comm
    }
}

impl DerefMut for CommGuard<'_> {
    fn deref_mut(&mut self) -> &mut Comm {
        &mut self.comm
    }
}

type Backward = dyn Fn(&TensorParallel, &Tensor) -> Result<Tensor> + Send + Sync;

/// An operation whose result is known before candle asks for it.
struct Precomputed {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    team: TensorParallel,
    /// The team of the forward pass, whose `Comm` may have been replaced since.
    team_id: u64,
    backward: Box<Backward>,
}

impl CustomOp1 for Precomputed {
    fn name(&self) -> &'static str {
        "collective"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => unreachable!("it runs once, on its input's device"),
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => unreachable!("it runs once, on its input's device"),
        }
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        if self.team.0.identity.lock().team_id != self.team_id {
            let problem = "its team has been replaced. Run the forward pass again";
            Err(Error::invalid(self.team.rank(), "backward through a TensorParallel", problem))?;
        }
        (self.backward)(&self.team, gradient).map(Some)
    }
}
