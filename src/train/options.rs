//! What a user says about how gradients are exchanged.

/// How gradients are exchanged. All ranks must choose the same options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub(super) bucket_bytes: usize,
    pub(super) is_sharded: bool,
    pub(super) compression: Option<Compression>,
}

impl Default for Options {
    /// Buckets of 4 MiB, whole on every rank and not compressed.
    fn default() -> Options {
        Options { bucket_bytes: 4 << 20, is_sharded: false, compression: None }
    }
}

impl Options {
    /// The most bytes that a bucket holds. A longer parameter gets a bucket to itself.
    #[must_use]
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Options {
        Options { bucket_bytes, ..self }
    }

    /// Whether each of N ranks gets only 1/N of the mean gradient, and so keeps only 1/N of the
    /// optimiser's state, as in ZeRO. The optimiser must treat each element independently, as SGD
    /// and Adam do.
    /// A rank still holds all weights, and all of its own gradients until they are averaged. The weights
    /// travel whole, whatever the [compression](Self::compression).
    #[must_use]
    pub fn sharded(self, is_sharded: bool) -> Options {
        Options { is_sharded, ..self }
    }

    /// How gradients are rounded on their way between hosts. A team on one host rounds nothing.
    #[must_use]
    pub fn compression(self, compression: impl Into<Option<Compression>>) -> Options {
        Options { compression: compression.into(), ..self }
    }
}

/// How gradients are rounded between hosts. All ranks still get the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Compression {
    /// [`Bf16`](crate::codec::Bf16): half the bytes of `f32`.
    Bf16,
    /// [`Int8`](crate::codec::Int8): a quarter of the bytes, with error feedback. What rounding takes from one step is
    /// added to the next, so that small gradients are delayed and not lost. For that, each host
    /// keeps one `f32` for each weight. What rounding took from a much larger step is discarded, so
    /// an outlier does not spoil the steps after it.
    Int8,
}
