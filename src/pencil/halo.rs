//! [`Halo`]: filling the cells around each rank's box.

use std::sync::Arc;
use std::{array, fmt};

use parking_lot::Mutex;

use super::stored::StoredBox;
use super::untyped::UntypedPlan;
use super::{Exchange, Layout};
use crate::codec::Codec;
use crate::digest;
use crate::permute::bounds::is_empty;
use crate::permute::{HostTiling, Permute, Schedule};
use crate::{Buffer, Comm, Element, Error, Op, Result};

/// One rank's part in filling the [halo](Layout::with_halo) (the ghost cells) of an array of `T`,
/// with its edges and corners, in one exchange. A `Halo` is cheap to clone.
///
/// Each cell gets the value of its point from the rank that has it, however far away that is. Along
/// a periodic axis the points wrap around. Along another, the cells beyond the array's ends are left
/// alone, for boundary conditions.
///
/// ```
/// use unisono::pencil::{Halo, Layout};
///
/// # let mut comm = unisono::Comm::local(1)?.remove(0);
/// let ring = Layout::bricks([4], comm.size())?.with_halo([1])?;
/// let halo = Halo::new(&comm, &ring, [true])?;
/// assert_eq!(halo.run(&mut comm, vec![0, 1, 2, 3, 4, 0]).wait()?, [4, 1, 2, 3, 4, 1]);
/// # unisono::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Halo<T> {
    untyped: UntypedPlan,
    packed: Arc<Packed<T>>,
}

/// The exchange as [`Halo::start`] runs it, on a packed copy of the cells, so that the caller keeps
/// the array meanwhile. The buffer holds the cells to send, then those to receive, and then those
/// that this rank copies to itself across a periodic border.
struct Packed<T> {
    untyped: UntypedPlan,
    /// The copies from the array into the buffer.
    packing: Vec<Permute>,
    /// The copies from the buffer into the array's halo.
    unpacking: Vec<Permute>,
    /// The buffer of the last exchange, kept for the next one.
    spare: Mutex<Vec<T>>,
}

impl<T: Element> Halo<T> {
    /// Plans the exchange. This is not collective, but all ranks must give the same arguments, as
    /// for a [`Plan`](super::Plan).
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if the halo is wider than a periodic axis is long, and as for
    /// [`Plan::new`](super::Plan::new).
    pub fn new<const N: usize>(
        comm: &Comm,
        layout: &Layout<N>,
        periodic: [bool; N],
    ) -> Result<Halo<T>> {
        let (shape, halo) = (layout.shape(), layout.halo());
        if let Some(axis) = (0..N).find(|&it| periodic[it] && (1..halo[it]).contains(&shape[it])) {
            return Err(Error::plan(format_args!(
                "a halo of {} would wrap more than once around axis {axis}, of length {}. \
                 Make it narrower",
                halo[axis], shape[axis]
            )));
        }
        // A periodic axis is handled by placing a copy of the array, an *image*, on either side of
        // it. `turns` numbers the images along each axis from 0 to 2, and the array itself is
        // number 1. A receiver's box, widened by its halo, is intersected with each image of the
        // sender's box.
        let shift = |turns: [usize; N]| array::from_fn(|it| halo[it] + turns[it] * shape[it]);
        let images = (0..3_usize.pow(N as u32))
            .map(|number| array::from_fn(|axis| number / 3_usize.pow(axis as u32) % 3))
            .filter(|turns: &[usize; N]| (0..N).all(|axis| periodic[axis] || turns[axis] == 1));
        let images = Vec::from_iter(images);
        let copies = |sender: usize, receiver: usize| {
            let mut target = StoredBox::new(layout, receiver, shift([1; N]));
            if !is_empty(&target.bounds) {
                let widened =
                    |axis: usize| target.origin[axis]..target.bounds[axis].end + halo[axis];
                target.bounds = array::from_fn(widened);
            }
            let others = images.iter().filter(|&&turns| sender != receiver || turns != [1; N]);
            let sources = others.map(|&turns| StoredBox::new(layout, sender, shift(turns)));
            sources.filter_map(|source| source.copy_into(&target, size_of::<T>())).collect()
        };
        UntypedPlan::new::<T, N>(comm, "halo exchange", &[layout], &periodic[..], copies)
            .map(Halo::of)
    }

    /// Derives the [`Packed`] form of an exchange.
    fn of(untyped: UntypedPlan) -> Halo<T> {
        let (mut packing, mut unpacking) = (Vec::new(), Vec::new());
        let packed = untyped.clone().with_change(|schedule| {
            let Schedule { width, own, sends, receives, .. } = schedule;
            let (mut end, sent) = (0, sends.len());
            for (index, transfer) in sends.iter_mut().chain(receives).enumerate() {
                match transfer.chunk(usize::MAX, 0) {
                    chunk if index < sent => packing.extend(chunk.packing(end)),
                    chunk => unpacking.extend(chunk.unpacking(end)),
                }
                // A copy normally has both ranks' offsets. Here the peer's is unknown, and is never
                // used: the buffer is a `Vec`, which no peer reads directly.
                transfer.copies = vec![Permute::linear(*width, transfer.bytes(), end, end)];
                end += transfer.bytes();
            }
            for copy in own.drain(..) {
                packing.push(copy.packing(end));
                unpacking.push(copy.unpacking(end));
                end += copy.bytes();
            }
            schedule.lens = [end; 2];
        });
        let packed = Packed { untyped: packed, packing, unpacking, spare: Mutex::default() };
        Halo { untyped, packed: packed.into() }
    }

    /// As [`Plan::with_exchange`](super::Plan::with_exchange).
    pub fn with_exchange(self, exchange: Exchange) -> Halo<T> {
        Halo::of(self.untyped.with_exchange(exchange))
    }

    /// As [`Plan::with_codec`](super::Plan::with_codec).
    pub fn with_codec(self, codec: impl Codec<T> + 'static) -> Halo<T> {
        Halo::of(self.untyped.with_codec(codec, Some(&self.packed.untyped.schedule)))
    }

    /// The bytes of scratch that a run on the host borrows from the rank's pool.
    pub fn scratch_bytes(&self) -> usize {
        self.untyped.scratch_bytes()
    }

    /// The most bytes of device memory that a run on a GPU borrows from the team's pool.
    #[cfg(feature = "cuda")]
    pub fn device_scratch_bytes(&self) -> usize {
        crate::gpu::permute_scratch_bytes(&self.untyped.schedule)
    }

    /// Fills the halo of `array`, which may be on a GPU. It is a collective.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors).
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches it.
    #[track_caller]
    pub fn run<B: Buffer<Item = T>>(&self, comm: &mut Comm, array: B) -> Op<B> {
        comm.permute_in_place(&self.untyped.schedule, self.untyped.signature(), array)
    }

    /// As [`run`](Self::run), but the caller keeps `array` during the exchange: the cells that
    /// other boxes need are copied out, and the copy is exchanged. In any one exchange, either all
    /// ranks use `start` or all use `run`.
    #[track_caller]
    pub fn start(&self, comm: &mut Comm, array: &[T]) -> PendingHalo<T> {
        let Packed { untyped, packing, spare, .. } = &*self.packed;
        let (mut cells, mut signature) = (std::mem::take(&mut *spare.lock()), untyped.signature());
        cells.resize(untyped.schedule.lens[0] / size_of::<T>(), T::zeroed());
        signature.lists = digest::chain(signature.lists, "packed");
        let exchange = match self.check(array) {
            Ok(()) => {
                copy_all(packing, array, &mut cells);
                comm.permute_in_place(&untyped.schedule, signature, cells)
            }
            Err(problem) => comm.refuse(signature.kind.name(), problem, cells),
        };
        PendingHalo { halo: self.clone(), exchange }
    }

    fn check(&self, array: &[T]) -> Result<(), String> {
        self.untyped.schedule.check_len(0, size_of_val(array))
    }
}

/// A halo exchange that is running. See [`Halo::start`]. Dropping it detaches the exchange.
#[derive(Debug)]
#[must_use = "the exchange runs anyway, but the halo is filled only by `finish`"]
pub struct PendingHalo<T> {
    halo: Halo<T>,
    exchange: Op<Vec<T>>,
}

impl<T: Element> PendingHalo<T> {
    /// Waits for the exchange, and writes the halo of `array`.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors). After one, `array` is as it was.
    ///
    /// # Cancel safety
    /// Dropping the future detaches the exchange, and leaves `array` as it was.
    pub async fn finish(self, array: &mut [T]) -> Result<()> {
        let (cells, halo) = (self.exchange.await?, self.halo);
        let rank = halo.untyped.schedule.rank;
        halo.check(array).map_err(|it| Error::invalid(rank, "finishing a halo exchange", it))?;
        copy_all(&halo.packed.unpacking, &cells, array);
        *halo.packed.spare.lock() = cells;
        Ok(())
    }
}

fn copy_all<T: Element>(copies: &[Permute], from: &[T], into: &mut [T]) {
    for copy in copies {
        copy.apply(bytemuck::cast_slice(from), bytemuck::cast_slice_mut(into), HostTiling::CACHED);
    }
}

impl<T> fmt::Debug for Halo<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.untyped.describe("Halo", formatter)
    }
}
