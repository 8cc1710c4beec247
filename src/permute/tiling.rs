//! The shapes in which the kernels walk a box. All give the same result.

/// A tile of the host's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostTiling {
    /// Its bytes along the source's fastest axis.
    pub read: usize,
    /// Its bytes along the target's fastest axis. A multiple of a cache line.
    pub written: usize,
    /// Whether stores bypass the cache.
    pub streams: bool,
    pub prefetch: u8,
}

impl HostTiling {
    /// For a target that is read again while it is in the cache.
    pub const CACHED: HostTiling =
        HostTiling { read: 512, written: 256, streams: false, prefetch: 3 };

    /// The estimate for a target of so many bytes.
    pub fn for_target(bytes: usize) -> HostTiling {
        HostTiling { streams: bytes >= 8 << 20, ..HostTiling::CACHED }
    }

    pub fn candidates() -> impl Iterator<Item = HostTiling> {
        let shapes = [(256, 128), (256, 512), (512, 256), (2048, 128), (2048, 512)];
        shapes.into_iter().flat_map(|(read, written)| {
            [false, true].map(|streams| HostTiling { read, written, streams, prefetch: 3 })
        })
    }
}

/// A tile of kernels/permute.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceTiling {
    /// Its side, in elements. A narrow box gets a tile of the same area and another shape.
    pub tile: usize,
    /// The warps in a block.
    pub rows: usize,
    /// The elements after each of its rows in shared memory, which spread a column over the banks.
    pub padding: usize,
}

impl DeviceTiling {
    /// The side of the tile for elements of `width` bytes. With any padding it then fits the 48 KiB
    /// of shared memory that every GPU gives a block.
    pub fn side_for(&self, width: usize) -> usize {
        self.tile.min(1 << (((32 << 10) / width).ilog2() / 2))
    }

    /// The estimate for elements of `width` bytes.
    pub fn for_width(width: usize) -> DeviceTiling {
        DeviceTiling { tile: if width <= 4 { 64 } else { 32 }, rows: 8, padding: 1 }
    }

    pub fn candidates(width: usize) -> impl Iterator<Item = DeviceTiling> {
        let shapes = [(32, 4), (32, 8), (64, 4), (64, 8), (64, 16), (128, 16)];
        // Below four bytes it depends on the box which padding spreads better.
        let paddings = [1, 4 / width].into_iter().take(if width < 3 { 2 } else { 1 });
        let padded = move |(tile, rows)| {
            paddings.clone().map(move |padding| DeviceTiling { tile, rows, padding })
        };
        shapes.into_iter().flat_map(padded).filter(move |it| it.side_for(width) == it.tile)
    }
}
