//! One rank's rows of the file, and the search through them.

use std::collections::BinaryHeap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use example_support::npy::Array;
use npyz::Order;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use unisono::service::Rpc;

/// The largest magnitude of a value. Up to it, no sum of squares overflows.
pub const LARGEST: f64 = 1e140;

/// A shard answers with its nearest rows, or with the reason why it cannot.
pub type Search = Rpc<Query, Result<Vec<Hit>, String>>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub rows: usize,
    pub dimensions: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Query {
    pub vector: Vec<f64>,
    pub k: usize,
    /// The shape of the caller's file. A replacement may have found another file under the same name.
    pub shape: Shape,
}

#[derive(Serialize, Deserialize)]
pub struct Hit {
    pub row: usize,
    pub distance: f64,
}

/// The `k` nearest hits, in order. Ties go to the lower row, so the sharding never affects the result.
pub fn nearest(hits: impl Iterator<Item = Hit>, k: usize) -> Vec<Hit> {
    let mut best = BinaryHeap::with_capacity(k + 1);
    for hit in hits {
        // Floats that are not negative have the same order as their bits.
        let key = (hit.distance.to_bits(), hit.row);
        if best.len() < k {
            best.push(key);
        } else if let Some(mut worst) = best.peek_mut().filter(|worst| key < **worst) {
            *worst = key;
        }
    }
    let hit = |(bits, row)| Hit { row, distance: f64::from_bits(bits) };
    best.into_sorted_vec().into_iter().map(hit).collect()
}

pub struct VectorFile {
    array: Array,
    shape: Shape,
}

impl VectorFile {
    pub fn open(path: &Path) -> Result<VectorFile> {
        let array = Array::open(path, "float")?;
        ensure!(!array.is_complex, "its elements are complex. Give real ones");
        let shape = array.header.shape();
        let &[rows, dimensions] = shape else {
            bail!(
                "its array has the shape {shape:?}. Give one of two axes, with a vector in each row"
            );
        };
        ensure!(rows > 0 && dimensions > 0, "its array, of shape {shape:?}, has no vectors");
        let shape = Shape { rows: rows as usize, dimensions: dimensions as usize };
        Ok(VectorFile { array, shape })
    }

    /// Reads the rows of one shard, and nothing else. With more shards than rows, some are empty.
    pub fn read_shard(&self, shard: usize, shards: usize) -> Result<Shard> {
        let boundary = |shard| self.shape.rows * shard / shards;
        let rows = boundary(shard)..boundary(shard + 1);
        let values = match self.array.is_single {
            true => Values::Single(self.read_rows(&rows, |value| value as f32)?),
            false => Values::Double(self.read_rows(&rows, |value| value)?),
        };
        let cores = Arc::new(Semaphore::new(std::thread::available_parallelism()?.get()));
        Ok(Shard { shape: self.shape, rows, values, cores })
    }

    fn read_rows<T>(&self, rows: &Range<usize>, narrow: fn(f64) -> T) -> Result<Vec<T>>
    where
        T: Copy + Into<f64>,
    {
        let (Shape { rows: all_rows, dimensions }, mut values) = (self.shape, Vec::new());
        let len = rows.len() * dimensions;
        values.try_reserve_exact(len).context("a shard does not fit in memory. Use more hosts")?;
        if self.array.header.order() == Order::C {
            let run = rows.start * dimensions..rows.end * dimensions;
            self.array.read(std::iter::once(run), |value| values.push(narrow(value.re)))?;
        } else {
            // In Fortran's order the file holds one column after another.
            values.resize(len, narrow(0.0));
            let starts = (0..dimensions).map(|column| column * all_rows);
            let mut index = 0;
            self.array.read(starts.map(|start| start + rows.start..start + rows.end), |value| {
                values[index % rows.len() * dimensions + index / rows.len()] = narrow(value.re);
                index += 1;
            })?;
        }
        for (index, value) in values.iter().map(|&value| value.into()).enumerate() {
            let row = rows.start + index / dimensions;
            ensure!(
                value.abs() <= LARGEST,
                "row {row} holds {value:?}. Values must be finite, and within ±{LARGEST:e}"
            );
        }
        Ok(values)
    }
}

/// A shard's rows, one after another, in the narrower type that holds them exactly.
enum Values {
    Single(Vec<f32>),
    Double(Vec<f64>),
}

pub struct Shard {
    /// The shape of the whole file.
    pub shape: Shape,
    rows: Range<usize>,
    values: Values,
    cores: Arc<Semaphore>,
}

impl Shard {
    pub fn rows(&self) -> &Range<usize> {
        &self.rows
    }

    /// Scans the shard on a blocking thread. Queries wait for a core here, and not in tokio's queue,
    /// so that one whose caller has gone is dropped without being scanned.
    pub async fn search(self: Arc<Self>, query: Query) -> Result<Vec<Hit>, String> {
        if query.shape != self.shape {
            return Err(format!("its file has {:?}, not {:?}", self.shape, query.shape));
        }
        let core = self.cores.clone().acquire_owned().await;
        let scanning = tokio::task::spawn_blocking(move || {
            let _core = core;
            match &self.values {
                Values::Single(values) => self.scan(values, &query),
                Values::Double(values) => self.scan(values, &query),
            }
        });
        scanning.await.map_err(|error| error.to_string())
    }

    fn scan<T: Copy + Into<f64>>(&self, values: &[T], query: &Query) -> Vec<Hit> {
        let vectors = self.rows.clone().zip(values.chunks(self.shape.dimensions));
        let hits = vectors.map(|(row, vector)| {
            let squares = vector.iter().zip(&query.vector).map(|(&a, b)| (a.into() - b).powi(2));
            Hit { row, distance: squares.sum::<f64>().sqrt() }
        });
        nearest(hits, query.k)
    }
}
