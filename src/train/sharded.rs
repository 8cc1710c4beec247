//! [`ShardedLayers`]: parameters that are divided at rest, and whole only while a layer uses them.
//!
//! A pass starts the gather of the next layer before it runs the present one. A backward pass also
//! leaves a layer's reduce-scatter running while it computes the next. So at most two layers' weights
//! and two layers' gradients are whole at a time. Each parameter has collectives of its own. Its shards
//! then land where they belong if it is divided along its first dimension, and are copied once more if
//! not.

use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::ops::DerefMut;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::checks::{check_agreement, invalid, or_abort};
use super::compression::Compressor;
use super::float::convert;
use super::parameter::{Division, Placement};
use super::part::Bounds;
use super::plan::lengths;
use super::{Compression, Float, Mesh, MeshGradients, Parameter, Part};
use crate::permute::bounds::{runs, volume};
use crate::{Comm, Counts, Error, Reduce, Result, SharedBuf};

/// How much spare memory is kept, in multiples of the largest layer. It is enough for all that a pass
/// has in use at once, so only a model with many sizes of layer allocates in every step.
const SPARE_LAYERS: usize = 8;

/// Gathers each layer's parameters along an axis just before their use, and frees them after it, as
/// PyTorch's FSDP does. The ranks along the axis have different samples.
///
/// A rank keeps only its [parts](Mesh::part) of the weights, of the gradients and of the optimiser's
/// state. `T` is the type in which layers compute. The parts may have another, so `f32` parts with a
/// `T` of `bf16` are master weights.
///
/// Shard a parameter along its first dimension where you can, as any other costs a copy. If another axis
/// divides the same dimension, name that axis first.
///
/// ```
/// use unisono::train::{Mesh, MeshGradients, Options, Parameter, ShardedLayers};
///
/// async fn step(mesh: &mut Mesh, parts: &[Vec<f32>]) -> unisono::Result<()> {
///     let model = ["first", "second"].map(|name| Parameter::new(name, [64, 64]).divided("shard", 0));
///     let layers = [[0], [1]]; // the parameters of each layer
///     let mut gradients = MeshGradients::<f32>::register(mesh, &model, Options::default()).await?;
///     let mut shards = ShardedLayers::<f32>::new(mesh, "shard", &model).await?;
///
///     shards.forward(parts, &layers, async |layer, weights| {
///         // Compute with `weights`, and keep the layer's input.
///         unisono::Result::<()>::Ok(())
///     }).await?;
///     shards.backward(parts, &layers, &mut gradients, async |layer, weights, sums| {
///         // Leave the gradients of `weights` in `sums`.
///         unisono::Result::<()>::Ok(())
///     }).await?;
///     let pieces = gradients.finish().await?; // the gradients of `parts`
///     Ok(())
/// }
/// ```
///
/// # Passes
/// [`forward`](Self::forward) and [`backward`](Self::backward) are collective along the axis. `parts`
/// has this rank's part of every parameter, and each of `layers` lists the parameters of one layer, by
/// their places. A parameter may be in several layers. One that is not [`divided`](Parameter::divided)
/// along the axis is passed on as it is.
///
/// # Errors
/// A pass that fails, for whatever reason, or is dropped, aborts the mesh's teams, as the other ranks
/// would wait for it.
pub struct ShardedLayers<T> {
    team: Comm,
    layouts: Vec<Layout>,
    /// The buffers that peers read.
    pool: Pool<SharedBuf<T>>,
    /// The buffers of gathered weights, which a framework may take over as the memory of its tensors.
    wholes: Pool<Vec<T>>,
    /// What the gradients of the last backward pass asked for. It takes a compressor only if the axis
    /// spans hosts.
    compression: Option<Compression>,
    compressor: Option<Compressor>,
}

struct Layout {
    own: Part,
    gathered: Part,
    /// `None` if the parameter is not gathered.
    counts: Option<Counts>,
    /// Where this rank's shard starts, when the shards follow each other.
    start: usize,
    /// Each rank's box, if the shards do not simply follow each other in the gathered part.
    interleaved: Vec<Bounds>,
}

/// A collective's result, and the buffer that it sent from.
type Pending<T, R = SharedBuf<T>> = BoxFuture<'static, Result<(Option<SharedBuf<T>>, R)>>;

impl<T: Float> ShardedLayers<T> {
    /// For the model that was registered with [`MeshGradients`]. Collective over the mesh.
    ///
    /// # Errors
    /// As for [`MeshGradients::register`]. A bad argument if there is no such axis, or a later
    /// placement divides a parameter's shards further.
    ///
    /// # Cancel safety
    /// Dropping it aborts the mesh's teams.
    pub async fn new(mesh: &mut Mesh, axis: &str, parameters: &[Parameter]) -> Result<Self> {
        let call = "ShardedLayers::new";
        let described = parameters.iter().enumerate().map(|(at, it)| it.describe(at, T::NAME));
        let terms = [format!("the axis {axis:?}")].into_iter().chain(described);
        let team = mesh.agree_and_split(call, &[axis], terms.collect()).await?;
        let number = mesh.find(call, axis)?;
        lengths(parameters).map_err(|problem| invalid(&mesh.all, call, problem))?;
        let layouts = parameters.iter().map(|it| Layout::new(mesh, number, it));
        let layouts =
            layouts.collect::<Result<_, _>>().map_err(|it| invalid(&mesh.all, call, it))?;
        let (pool, wholes) = (Pool::new(), Pool::new());
        Ok(ShardedLayers { team, layouts, pool, wholes, compression: None, compressor: None })
    }

    /// The part of a parameter that a layer gets. It is all of it, unless other axes divide it too.
    ///
    /// # Panics
    /// If there is no such parameter.
    pub fn gathered(&self, parameter: usize) -> &Part {
        &self.layouts[parameter].gathered
    }

    /// Calls `layer` for each of `layers`, first to last, with its number and its gathered weights.
    ///
    /// # Cancel safety
    /// Dropping it aborts the mesh's teams.
    pub async fn forward<U: Float, E: From<Error> + Display>(
        &mut self,
        parts: &[impl AsRef<[U]>],
        layers: &[impl AsRef<[usize]>],
        layer: impl AsyncFnMut(usize, &[&[T]]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.forward_in_place(parts, layers, |_, _| Ok(()), layer).await
    }

    /// As [`forward`](Self::forward). `in_place` comes before each `layer`, and may move the weights
    /// out if it puts them back. One callback cannot wrap the other, as rustc then fails to see that the
    /// future is `Send`.
    pub(super) async fn forward_in_place<U: Float, E: From<Error> + Display>(
        &mut self,
        parts: &[impl AsRef<[U]>],
        layers: &[impl AsRef<[usize]>],
        mut in_place: impl FnMut(usize, &mut [Vec<T>]) -> Result<(), E>,
        mut layer: impl AsyncFnMut(usize, &[&[T]]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (call, handle) = ("ShardedLayers::forward", self.team.abort_handle());
        let layers = Vec::from_iter(layers.iter().map(AsRef::as_ref));
        let pass = async {
            let mut next = self.begin(call, parts, &layers, layers.first()).await?;
            for (number, listed) in layers.iter().enumerate() {
                let mut weights = self.finish_gather(listed, next).await?;
                next = self.start_gather(parts, layers.get(number + 1))?;
                in_place(number, &mut weights)?;
                layer(number, &Vec::from_iter(weights.iter().map(|it| &it[..]))).await?;
                self.wholes.give(weights);
            }
            Ok(())
        };
        or_abort(handle, call, pass).await
    }

    /// Calls `layer` for each of `layers`, last to first, with its number, its gathered weights, and
    /// zeros of the same shapes in which it leaves their gradients.
    ///
    /// Those are averaged along the axis, and this rank's parts are [added](MeshGradients::add) to
    /// `gradients`. So a step may have several passes, and ends with [`MeshGradients::finish`]. If
    /// `gradients` has a [compression](super::Options::compression), it holds along this axis too.
    ///
    /// # Cancel safety
    /// Dropping it aborts the mesh's teams.
    pub async fn backward<U: Float, E: From<Error> + Display>(
        &mut self,
        parts: &[impl AsRef<[U]>],
        layers: &[impl AsRef<[usize]>],
        gradients: &mut MeshGradients<T>,
        layer: impl AsyncFnMut(usize, &[&[T]], &mut [&mut [T]]) -> Result<(), E>,
    ) -> Result<(), E> {
        let clear = |_, _: &mut [Vec<T>], sums: &mut [SharedBuf<T>]| {
            sums.iter_mut().for_each(|sum| sum.fill(T::zeroed()));
            Ok(())
        };
        self.backward_in_place(parts, layers, gradients, clear, layer).await
    }

    /// As [`backward`](Self::backward), with `in_place` as for [`forward_in_place`](Self::forward_in_place).
    /// The buffers for the gradients hold stale values, so it must write all of each.
    pub(super) async fn backward_in_place<U: Float, E: From<Error> + Display>(
        &mut self,
        parts: &[impl AsRef<[U]>],
        layers: &[impl AsRef<[usize]>],
        gradients: &mut MeshGradients<T>,
        mut in_place: impl FnMut(usize, &mut [Vec<T>], &mut [SharedBuf<T>]) -> Result<(), E>,
        mut layer: impl AsyncFnMut(usize, &[&[T]], &mut [&mut [T]]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (call, handle) = ("ShardedLayers::backward", self.team.abort_handle());
        let layers = Vec::from_iter(layers.iter().map(AsRef::as_ref));
        let pass = async {
            let mut next = self.begin(call, parts, &layers, layers.last()).await?;
            if self.compression != gradients.compression {
                self.compressor = Compressor::new(&mut self.team, gradients.compression).await?;
                self.compression = gradients.compression;
            }
            let mut reducing = Vec::new();
            for (number, listed) in layers.iter().enumerate().rev() {
                let mut weights = self.finish_gather(listed, next).await?;
                next = self.start_gather(parts, layers[..number].last())?;
                let sums = weights.iter().map(|it| self.pool.take(&self.team, it.len()));
                let mut sums = sums.collect::<Result<Vec<_>>>()?;
                in_place(number, &mut weights, &mut sums)?;
                let read = Vec::from_iter(weights.iter().map(|it| &it[..]));
                layer(number, &read, &mut Vec::from_iter(sums.iter_mut().map(|it| &mut it[..])))
                    .await?;
                self.wholes.give(weights);
                self.finish_reduce(&mut reducing, gradients).await?;
                for (&parameter, sum) in listed.iter().zip(sums) {
                    reducing.push((parameter, self.start_reduce(parameter, sum)?));
                }
            }
            Ok(self.finish_reduce(&mut reducing, gradients).await?)
        };
        or_abort(handle, call, pass).await
    }

    /// Checks the arguments of a pass, and starts to gather its `first` layer.
    async fn begin<U: Float>(
        &mut self,
        call: &str,
        parts: &[impl AsRef<[U]>],
        layers: &[&[usize]],
        first: Option<&&[usize]>,
    ) -> Result<Vec<Pending<T, Vec<T>>>> {
        let count = self.layouts.len();
        let is_misfit = |at: &usize| parts[*at].as_ref().len() != self.layouts[*at].own.len();
        let is_elsewhere = |at: &usize| self.layouts[*at].own.bounds().is_none();
        let problem = if parts.len() != count {
            format!("got {} parts for {count} parameters. Give one for each", parts.len())
        } else if let Some(at) = (0..count).find(is_misfit) {
            let (own, given) = (&self.layouts[at].own, parts[at].as_ref().len());
            format!("got {given} values for its part of {:?}. Give {}", own.name(), own.len())
        } else if let Some(parameter) = layers.concat().into_iter().find(|&it| it >= count) {
            format!("there is no parameter {parameter}. Name one below {count}")
        } else if let Some(parameter) = layers.concat().into_iter().find(is_elsewhere) {
            format!("parameter {parameter} is only on other ranks. Leave it out here")
        } else {
            check_agreement(&mut self.team, call, vec![format!("the layers {layers:?}")]).await?;
            for layer in layers {
                let len: usize = layer.iter().map(|&it| self.layouts[it].gathered.len()).sum();
                self.pool.limit = self.pool.limit.max(SPARE_LAYERS * len);
                self.wholes.limit = self.pool.limit;
            }
            return self.start_gather(parts, first);
        };
        Err(invalid(&self.team, call, problem))
    }

    fn start_gather<U: Float>(
        &mut self,
        parts: &[impl AsRef<[U]>],
        layer: Option<&&[usize]>,
    ) -> Result<Vec<Pending<T, Vec<T>>>> {
        let pending = layer.into_iter().copied().flatten().map(|&parameter| {
            let (layout, part) = (&self.layouts[parameter], parts[parameter].as_ref());
            let mut whole = self.wholes.take(&self.team, layout.gathered.len())?;
            let Some(counts) = &layout.counts else {
                convert(part, &mut whole);
                return Ok(as_it_is(whole));
            };
            let mut shard = self.pool.take(&self.team, part.len())?;
            convert(part, &mut shard);
            Ok(pending(self.team.allgatherv(shard, whole, counts)))
        });
        pending.collect()
    }

    async fn finish_gather(
        &mut self,
        layer: &[usize],
        pending: Vec<Pending<T, Vec<T>>>,
    ) -> Result<Vec<Vec<T>>> {
        let mut weights = Vec::new();
        for (&parameter, pending) in layer.iter().zip(pending) {
            let (shard, shards) = pending.await?;
            self.pool.give(shard);
            weights.push(self.layouts[parameter].rearrange(
                shards,
                true,
                &mut self.wholes,
                &self.team,
            )?);
        }
        Ok(weights)
    }

    fn start_reduce(&mut self, parameter: usize, sum: SharedBuf<T>) -> Result<Pending<T>> {
        let layout = &self.layouts[parameter];
        let shards = layout.rearrange(sum, false, &mut self.pool, &self.team)?;
        let Some(counts) = &layout.counts else { return Ok(as_it_is(shards)) };
        let mut mean = self.pool.take(&self.team, layout.own.len())?;
        let Some(compressor) = &self.compressor else {
            return Ok(pending(self.team.reduce_scatterv(shards, counts, mean, Reduce::Avg)));
        };
        let (own, averaging) =
            (layout.start..layout.start + mean.len(), compressor.average(parameter, shards));
        Ok(Box::pin(async move {
            let means = averaging.await?;
            mean.copy_from_slice(&means[own]);
            Ok((Some(means), mean))
        }))
    }

    async fn finish_reduce(
        &mut self,
        reducing: &mut Vec<(usize, Pending<T>)>,
        gradients: &mut MeshGradients<T>,
    ) -> Result<()> {
        for (parameter, pending) in reducing.drain(..) {
            let (shards, mean) = pending.await?;
            gradients.add(parameter, &mean)?;
            self.pool.give(shards.into_iter().chain([mean]));
        }
        let sent = self.compressor.iter().map(Compressor::take_traffic);
        gradients.sharded_traffic = sent.chain([gradients.sharded_traffic]).sum();
        Ok(())
    }
}

fn pending<T: Float, R: Send + 'static>(op: crate::Op<(SharedBuf<T>, R)>) -> Pending<T, R> {
    op.map(|ended| ended.map(|(sent, result)| (Some(sent), result))).boxed()
}

fn as_it_is<T: Float, R: Send + 'static>(buffer: R) -> Pending<T, R> {
    std::future::ready(Ok((None, buffer))).boxed()
}

impl Layout {
    fn new(mesh: &Mesh, axis: usize, parameter: &Parameter) -> Result<Layout, String> {
        let (grid, rank) = (&mesh.grid, mesh.all.rank());
        let ((name, size), own) = (&grid.0[axis], grid.part(parameter, rank)?);
        let mut layout =
            Layout { gathered: own.clone(), own, counts: None, start: 0, interleaved: Vec::new() };
        let dimension = match parameter.placement(name) {
            Some(Placement::Divided { dimension, division }) if *division != Division::Experts => {
                *dimension
            }
            _ => return Ok(layout),
        };
        let divides = |it: &Placement| matches!(it, Placement::Divided { dimension: d, .. } if *d == dimension);
        if let Some((last, _)) =
            parameter.placements.iter().rfind(|it| divides(&it.1)).filter(|it| it.0 != *name)
        {
            return Err(format!(
                "{last:?} divides the shards of {:?}, so they are not adjacent. Name {name:?} after it",
                parameter.name
            ));
        }
        if *size == 1 || layout.own.bounds().is_none() {
            return Ok(layout);
        }
        let mut shards = Vec::new();
        for index in 0..*size {
            shards.extend(grid.part(parameter, grid.moved(rank, axis, index))?.bounds);
        }
        let mut whole = shards[0].clone();
        whole[dimension].end = shards[size - 1][dimension].end;
        layout.counts = Some(Vec::from_iter(shards.iter().map(|it| volume(it))).into());
        layout.start = shards[..grid.index(rank, axis)].iter().map(|it| volume(it)).sum();
        if volume(&whole[..dimension]) > 1 {
            layout.interleaved = shards.into_iter().filter(|it| volume(it) > 0).collect();
        }
        layout.gathered.bounds = Some(whole);
        Ok(layout)
    }

    /// Turns shards that follow each other into the gathered part, or, unless `joins`, the reverse.
    fn rearrange<T: Float, B: Spare<T>>(
        &self,
        from: B,
        joins: bool,
        pool: &mut Pool<B>,
        team: &Comm,
    ) -> Result<B> {
        let Some(whole) = self.gathered.bounds().filter(|_| !self.interleaved.is_empty()) else {
            return Ok(from);
        };
        let (mut into, mut packed) = (pool.take(team, from.len())?, 0..0);
        for [_, placed] in self.interleaved.iter().flat_map(|it| runs(it, [it, whole], 1)) {
            packed = packed.end..packed.end + placed.len();
            let (read, written) =
                if joins { (packed.clone(), placed) } else { (placed, packed.clone()) };
            into[written].copy_from_slice(&from[read]);
        }
        pool.give([from]);
        Ok(into)
    }
}

/// Buffers that wait to be used again, as new memory costs far more than a copy into it.
struct Pool<B> {
    /// The buffers in the order in which they came back.
    spare: VecDeque<B>,
    /// The most elements that they may have together.
    limit: usize,
}

/// A buffer of a [`Pool`].
trait Spare<T>: DerefMut<Target = [T]> + Sized {
    fn new(team: &Comm, len: usize) -> Result<Self>;
}

impl<T: Float> Spare<T> for SharedBuf<T> {
    fn new(team: &Comm, len: usize) -> Result<Self> {
        team.alloc(len)
    }
}

impl<T: Float> Spare<T> for Vec<T> {
    fn new(_: &Comm, len: usize) -> Result<Self> {
        let failed =
            |()| Error::system("gathering a layer", format!("no memory for {len} elements"));
        bytemuck::try_zeroed_vec(len).map_err(failed)
    }
}

impl<B> Pool<B> {
    fn new() -> Pool<B> {
        Pool { spare: VecDeque::new(), limit: 0 }
    }

    fn take<T>(&mut self, team: &Comm, len: usize) -> Result<B>
    where
        B: Spare<T>,
    {
        let found = self.spare.iter().rposition(|it| it.len() == len);
        found.and_then(|at| self.spare.remove(at)).map_or_else(|| B::new(team, len), Ok)
    }

    /// Takes buffers back, and frees the oldest ones that are beyond the limit.
    fn give<T>(&mut self, buffers: impl IntoIterator<Item = B>)
    where
        B: Spare<T>,
    {
        self.spare.extend(buffers);
        let mut total: usize = self.spare.iter().map(|it| it.len()).sum();
        while let Some(oldest) = self.spare.pop_front_if(|_| total > self.limit) {
            total -= oldest.len();
        }
    }
}

impl<T> fmt::Debug for ShardedLayers<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedLayers").field("team", &self.team).finish_non_exhaustive()
    }
}
