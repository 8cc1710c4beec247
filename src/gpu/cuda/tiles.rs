//! Fitting kernels/permute.cu to a box: the shape of its tiles, and the order of its blocks.

use std::array;

use crate::permute::{Axis, DeviceTiling, Permute};

/// The widest load or store, in bytes.
const WORD: usize = 16;
/// Boxes below this size share one kernel, as compiling a better one would never pay.
const SMALL: usize = 256 << 10;
/// The most tiles along the target's fastest axis before the blocks turn to the source's.
const BAND: usize = 32;
/// The bytes that a thread moves at once, where its elements are narrower and allow that.
const PACK: usize = 8;

/// The parameters that the kernel is compiled for. The head of kernels/permute.cu explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiles {
    width: usize,
    alignment: usize,
    pub threads: usize,
    tile: [usize; 3],
    source: [usize; 3],
    padding: usize,
    loaded: usize,
    stored: usize,
}

/// The kernel's `Box`.
#[repr(C)]
pub(super) struct KernelBox {
    from: [u64; 3],
    into: [u64; 3],
    len: [u32; 3],
    band: u32,
    across: u32,
    bands: u32,
}

/// The largest power of two up to a word that divides all of `numbers`.
fn alignment(numbers: impl IntoIterator<Item = usize>) -> usize {
    1 << numbers.into_iter().fold(WORD, |all, it| all | it).trailing_zeros()
}

/// The same copy in the widest elements that its runs allow. Its offsets are addresses.
pub(super) fn widened(copy: Permute) -> Permute {
    let Permute { width, axes: [run, second, third], from, into } = copy;
    let bytes = run.len * width;
    let wide = alignment([bytes, from, into, second.from, second.into, third.from, third.into]);
    if (run.from, run.into) != (width, width) || wide <= alignment([width]) {
        return copy;
    }
    Permute::new(
        wide,
        [Axis { len: bytes / wide, from: wide, into: wide }, second, third],
        from,
        into,
    )
}

impl Tiles {
    /// The offsets of `copy` are addresses.
    pub fn of(copy: &Permute, tiling: DeviceTiling) -> Tiles {
        let Permute { width, axes, from, into } = *copy;
        let strides = axes.iter().flat_map(|axis| [axis.from, axis.into]);
        let aligned = alignment(strides.chain([width, from, into]));
        let small = Tiles {
            width,
            alignment: aligned,
            threads: 128,
            tile: [32, 4, 4],
            source: [0, 1, 2],
            padding: 0,
            loaded: 1,
            stored: 1,
        };
        if copy.bytes() < SMALL {
            return small;
        }
        let source = copy.source_order();
        let tile = shape(axes.map(|axis| axis.len), source, runs(tiling, width));
        // Neighbours make one access if they are contiguous, and each such group is aligned.
        let pack = |fast: usize, base: usize, strides: [usize; 3]| {
            let others = (0..3).filter(|&axis| axis != fast).map(|axis| strides[axis]);
            let runs = [axes[fast].len * width, tile[fast] * width];
            let bytes = alignment(others.chain(runs).chain([base, PACK]));
            if aligned == width && strides[fast] == width { (bytes / width).max(1) } else { 1 }
        };
        // An odd pitch needs no padding, and a short row could not afford it.
        let is_padded = tile[source[0]] >= 8 && tile[source[0]].is_multiple_of(2);
        Tiles {
            threads: 32 * tiling.rows,
            tile,
            source,
            padding: if is_padded { tiling.padding } else { 0 },
            loaded: pack(source[0], from, axes.map(|axis| axis.from)),
            stored: pack(0, into, axes.map(|axis| axis.into)),
            ..small
        }
    }

    pub fn macros(&self) -> String {
        let Tiles { width, alignment, threads, padding, loaded, stored, .. } = self;
        let ([tile_0, tile_1, tile_2], [source_0, source_1, source_2]) = (self.tile, self.source);
        format!(
            "WIDTH={width} ALIGNMENT={alignment} THREADS={threads} PADDING={padding} \
             TILE_0={tile_0} TILE_1={tile_1} TILE_2={tile_2} LOADED={loaded} STORED={stored} \
             SOURCE_0={source_0} SOURCE_1={source_1} SOURCE_2={source_2}"
        )
    }

    /// The kernel's argument, and its number of blocks. `copy` has at most 2^30 elements.
    pub fn cover(&self, Permute { axes, .. }: &Permute) -> (KernelBox, usize) {
        let counts: [usize; 3] = array::from_fn(|it| axes[it].len.div_ceil(self.tile[it]));
        let across = self.source[usize::from(self.source[0] == 0)];
        let bands = counts[0].div_ceil(BAND);
        let band = counts[0].div_ceil(bands);
        let extent = KernelBox {
            from: axes.map(|axis| axis.from as u64),
            into: axes.map(|axis| axis.into as u64),
            len: axes.map(|axis| axis.len as u32),
            band: band as u32,
            across: counts[across] as u32,
            bands: bands as u32,
        };
        (extent, band * bands * counts[1] * counts[2])
    }
}

/// The lengths of a tile's contiguous runs in the target and in the source, for elements of `width`
/// bytes. With its padding, the tile then fits the 48 KiB of shared memory that every GPU has.
fn runs(DeviceTiling { tile, .. }: DeviceTiling, width: usize) -> [usize; 2] {
    [tile, tile.min((32 << 10) / width.next_power_of_two() / tile)]
}

/// A tile with about these `runs` in the target and in the source, and no larger than their
/// product.
fn shape(lens: [usize; 3], source: [usize; 3], runs: [usize; 2]) -> [usize; 3] {
    let (mut tile, orders) = ([1; 3], [[0, 1, 2], source]);
    for (order, mut run) in orders.into_iter().zip(runs) {
        for axis in order {
            tile[axis] = tile[axis].max(lens[axis].min(run));
            run = (run / lens[axis]).max(1);
        }
    }
    for order in orders.iter().cycle() {
        let has_room = 2 * tile.iter().product::<usize>() <= runs[0] * runs[1];
        match order.iter().find(|&&axis| has_room && tile[axis] < lens[axis]) {
            Some(&axis) => tile[axis] = lens[axis].min(2 * tile[axis]),
            None => break,
        }
    }
    tile
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kernel that asked for more would fail to compile, on whatever odd box led to it.
    #[test]
    fn every_tile_fits_shared_memory_and_holds_whole_packs() {
        let random = &mut fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let lens = [(); 3].map(|()| 1 + (random.usize(..1024) >> random.usize(..10)));
            let width = random.choice([1, 2, 4, 8, 12, 16, 24, 32]).unwrap();
            let copy = widened(crate::permute::tests::between_orders(random, width, lens));
            let tiling = random.choice(Vec::from_iter(DeviceTiling::candidates(width))).unwrap();
            let Tiles { width, tile, source, padding, loaded, stored, .. } =
                Tiles::of(&copy, tiling);
            let staged = (tile[source[0]] + padding) * tile[source[1]] * tile[source[2]];
            assert!(staged * width <= 48 << 10, "{copy:?} with {tiling:?}");
            assert!(tile[source[0]].is_multiple_of(loaded) && tile[0].is_multiple_of(stored));
        }
    }
}
