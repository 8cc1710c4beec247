//! A rank's part of a .npy file.
//!
//! Axes are numbered from the file's fastest, in C's order or Fortran's, and the result is written
//! in the same order. A transform along all axes does not depend on their numbering.

use std::fs::{self, File};
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use example_support::npy::Array;
use npyz::{AutoSerialize, Order, WriteOptions, WriterBuilder};
use tempfile::NamedTempFile;
use unisono::Complex;
use unisono::pencil::Bounds;

use crate::transform::Value;

pub struct Input {
    array: Array,
    pub shape: [usize; 3],
}

impl Input {
    pub fn open(path: &Path) -> Result<Input> {
        let array = Array::open(path, "complex")?;
        let Ok(shape) = <[u64; 3]>::try_from(array.header.shape()) else {
            bail!("its array has the shape {:?}. Give one of three axes", array.header.shape());
        };
        ensure!(!shape.contains(&0), "its array, of shape {shape:?}, has nothing to transform");
        let mut shape = shape.map(|len| len as usize);
        if array.header.order() == Order::C {
            shape.reverse();
        }
        Ok(Input { array, shape })
    }

    /// Reads pencils along the first axis.
    pub fn read(&self, pencils: &Bounds<3>, values: &mut [Value]) -> Result<()> {
        let in_file = runs(self.shape, pencils).map(|(start, own)| start..start + own.len());
        let mut values = values.iter_mut();
        self.array.read(in_file, |value| *values.next().expect("the pencils fit") = value)
    }
}

/// Each plane's share of the pencils: where it starts in the file, and where it is in the pencils.
fn runs(
    shape: [usize; 3],
    [_, rows, planes]: &Bounds<3>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let len = rows.len() * shape[0];
    planes.clone().enumerate().map(move |(index, plane)| {
        ((plane * shape[1] + rows.start) * shape[0], index * len..(index + 1) * len)
    })
}

/// A temporary file that is renamed to the target once it is complete. Dropping it removes the file.
pub struct PendingFile {
    file: NamedTempFile,
    target: PathBuf,
    output: Output,
}

/// What each rank needs to write its part of a [`PendingFile`].
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Output {
    path: std::ffi::OsString,
    start: u64,
    shape: [usize; 3],
    is_single: bool,
}

impl PendingFile {
    pub fn create(target: &Path, input: &Input) -> Result<PendingFile> {
        // A link stays a link.
        let target = fs::canonicalize(target).or_else(|_| std::path::absolute(target))?;
        ensure!(target.is_file() || !target.exists(), "it is not a file");
        let folder = target.parent().unwrap_or(&target);
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        let mut file = example_support::unfinished::beside(&target)?;

        // As in NumPy, the result has single precision if the input has at most that.
        let Input { array: Array { ref header, is_single, .. }, shape } = *input;
        let dtype =
            if is_single { Complex::<f32>::default_dtype() } else { Value::default_dtype() };
        let options = WriteOptions::new_header_only().dtype(dtype).order(header.order());
        options.shape(header.shape()).writer(&mut file).write_header_only()?;
        let (path, start) = (file.path().into(), file.stream_position()?);
        Ok(PendingFile { file, target, output: Output { path, start, shape, is_single } })
    }

    pub fn output(&self) -> &Output {
        &self.output
    }

    pub fn publish(self) -> Result<()> {
        self.file.persist(self.target)?;
        Ok(())
    }
}

impl Output {
    /// Writes pencils along the first axis.
    pub fn write(&self, pencils: &Bounds<3>, values: &[Value]) -> Result<()> {
        let mut file =
            BufWriter::with_capacity(64 << 10, File::options().write(true).open(&self.path)?);
        let width = if self.is_single { size_of::<Complex<f32>>() } else { size_of::<Value>() };
        for (in_file, own) in runs(self.shape, pencils) {
            file.seek(SeekFrom::Start(self.start + (in_file * width) as u64))?;
            let scalars: &[f64] = bytemuck::cast_slice(&values[own]);
            match self.is_single {
                true => {
                    scalars.iter().try_for_each(|&it| file.write_all(&(it as f32).to_ne_bytes()))?
                }
                false => file.write_all(bytemuck::cast_slice(scalars))?,
            }
        }
        Ok(file.into_inner()?.sync_all()?)
    }
}
