//! The shapes of the tiles in which the kernels walk a box. All shapes give the same result.

/// The size from which a target is written with streaming stores. A target this large would leave a
/// core's share of the cache before it is read.
const STREAMED: usize = 8 << 20;

/// A tile of the host's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostTiling {
    /// The tile's bytes along the source's fastest axis.
    pub read: usize,
    /// The tile's bytes along the target's fastest axis, a multiple of a cache line.
    pub written: usize,
    /// Whether stores bypass the cache.
    pub streams: bool,
}

impl HostTiling {
    /// The tiling for a target that is read again while it is in the cache.
    pub const CACHED: HostTiling = HostTiling { read: 128, written: 256, streams: false };

    /// The default tiling for a target of this many bytes.
    pub fn for_target(bytes: usize) -> HostTiling {
        match bytes >= STREAMED {
            true => HostTiling { read: 256, written: 256, streams: true },
            false => HostTiling::CACHED,
        }
    }

    /// The tilings that `Effort::Exhaustive` measures.
    pub fn candidates() -> impl Iterator<Item = HostTiling> {
        let shapes = [(128, 256), (128, 512), (256, 256), (512, 128), (2048, 256)];
        shapes.into_iter().flat_map(|(read, written)| {
            [false, true].map(|streams| HostTiling { read, written, streams })
        })
    }
}

/// A tile of the GPU's kernel, kernels/permute.cu. It is defined here because a schedule carries
/// it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceTiling {
    /// The tile's elements along the target's fastest axis. Long runs matter more in writing than
    /// in reading, because a store that fills only a part of a sector is slow.
    pub tile: usize,
    /// The warps in a block.
    pub rows: usize,
    /// The elements of padding after each row of the tile in the GPU's shared memory, which spread
    /// a column over the memory banks.
    pub padding: usize,
}

impl DeviceTiling {
    /// The default tiling for elements of `width` bytes.
    pub fn for_width(width: usize) -> DeviceTiling {
        let tile = (1024 / width.next_power_of_two()).min(256);
        DeviceTiling { tile, rows: if width < 4 { 8 } else { 16 }, padding: (4 / width).max(1) }
    }

    pub fn candidates(width: usize) -> impl Iterator<Item = DeviceTiling> {
        let DeviceTiling { tile, padding, .. } = DeviceTiling::for_width(width);
        let shapes = [(tile / 4, 8), (tile / 2, 8), (tile / 2, 32), (tile, 8), (tile, 16)];
        // Below four bytes it depends on the box which padding spreads better.
        let paddings = [padding, 1].into_iter().take(padding.min(2));
        paddings.flat_map(move |padding| {
            shapes.map(|(tile, rows)| DeviceTiling { tile, rows, padding })
        })
    }
}
