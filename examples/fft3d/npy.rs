//! A rank's part of a .npy file.
//!
//! Axes are numbered from the file's fastest, in C's order or Fortran's, and the result is written
//! in the same order. A transform along all axes does not depend on their numbering.

use std::fs::{self, File, Permissions};
use std::io::{BufReader, BufWriter, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use npyz::{AutoSerialize, DType, Deserialize, NpyFile, NpyHeader, Order, TypeChar};
use npyz::{WriteOptions, WriterBuilder};
use tempfile::NamedTempFile;
use unisono::pencil::Bounds;
use unisono::{Complex, f16};

use crate::header;
use crate::transform::Value;

type Reader = fn(&Input, &Bounds<3>, &mut [Value]) -> Result<()>;

pub struct Input {
    file: File,
    header: NpyHeader,
    /// Where the data starts.
    start: u64,
    pub shape: [usize; 3],
    reader: Reader,
    /// Whether the result has single precision, as NumPy's has for inputs of at most that precision.
    is_single: bool,
}

impl Input {
    pub fn open(path: &Path) -> Result<Input> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a file");
        let mut file = File::open(path)?;
        let header =
            header::read(&file).context("it is not a .npy file, as numpy.save writes them")?;
        let (start, dtype) = (file.stream_position()?, header.dtype());
        let Ok(shape) = <[u64; 3]>::try_from(header.shape()) else {
            bail!("its array has the shape {:?}. Give one of three axes", header.shape());
        };
        ensure!(!shape.contains(&0), "its array, of shape {shape:?}, has nothing to transform");
        let (reader, is_single) = reader_for(&dtype).with_context(|| {
            format!("its elements are {}. Convert them with astype(complex)", dtype.descr())
        })?;
        let width = dtype.num_bytes().unwrap_or(0) as u64;
        let (needed, held) = (
            shape.iter().fold(width, |all, it| it.saturating_mul(all)),
            file.metadata()?.len() - start,
        );
        ensure!(
            held >= needed,
            "it is cut short: the shape {shape:?} needs more than its {held} bytes of data"
        );

        let mut shape = shape.map(|len| len as usize);
        if header.order() == Order::C {
            shape.reverse();
        }
        Ok(Input { file, header, start, shape, reader, is_single })
    }

    /// Reads pencils along the first axis.
    pub fn read(&self, pencils: &Bounds<3>, values: &mut [Value]) -> Result<()> {
        (self.reader)(self, pencils, values)
    }

    fn read_as<T: Deserialize>(
        &self,
        pencils: &Bounds<3>,
        values: &mut [Value],
        convert: impl Fn(T) -> Value,
    ) -> Result<()> {
        let mut file = BufReader::with_capacity(64 << 10, &self.file);
        file.seek(SeekFrom::Start(self.start))?;
        let mut elements = NpyFile::with_header(self.header.clone(), file).data::<T>()?;
        for (in_file, own) in runs(self.shape, pencils) {
            elements.seek_to(in_file as u64)?;
            for (value, element) in values[own].iter_mut().zip(&mut elements) {
                *value = convert(element?);
            }
        }
        Ok(())
    }
}

/// How to read elements of `dtype`, and whether they are floats of at most single precision.
fn reader_for(dtype: &DType) -> Option<(Reader, bool)> {
    macro_rules! reader {
        ($type:ty) => {
            reader!($type, |it| (it as f64).into())
        };
        ($type:ty, $convert:expr) => {
            |input, pencils, values| input.read_as::<$type>(pencils, values, $convert)
        };
    }
    let DType::Plain(plain) = dtype else { return None };
    let kind = (plain.type_char(), plain.size_field());
    let reader: Reader = match kind {
        (TypeChar::Bool, 1) => reader!(bool, |it| f64::from(it).into()),
        (TypeChar::Int, 1) => reader!(i8),
        (TypeChar::Int, 2) => reader!(i16),
        (TypeChar::Int, 4) => reader!(i32),
        (TypeChar::Int, 8) => reader!(i64),
        (TypeChar::Uint, 1) => reader!(u8),
        (TypeChar::Uint, 2) => reader!(u16),
        (TypeChar::Uint, 4) => reader!(u32),
        (TypeChar::Uint, 8) => reader!(u64),
        (TypeChar::Float, 2) => reader!(f16, |it| it.to_f64().into()),
        (TypeChar::Float, 4) => reader!(f32),
        (TypeChar::Float, 8) => reader!(f64, Value::from),
        (TypeChar::Complex, 8) => {
            reader!(Complex<f32>, |it| Value::new(it.re.into(), it.im.into()))
        }
        (TypeChar::Complex, 16) => reader!(Value, |it| it),
        _ => return None,
    };
    Some((reader, matches!(kind, (TypeChar::Float, 2 | 4) | (TypeChar::Complex, 8))))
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
        // A link stays a link, and a file keeps its permissions.
        let target = fs::canonicalize(target).or_else(|_| std::path::absolute(target))?;
        let earlier = fs::metadata(&target).ok();
        ensure!(earlier.as_ref().is_none_or(fs::Metadata::is_file), "it is not a file");
        let permissions = earlier.map(|it| it.permissions());
        let folder = target.parent().unwrap_or(&target);
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        let mut file = tempfile::Builder::new()
            .prefix(".fft3d")
            .permissions(permissions.clone().unwrap_or(Permissions::from_mode(0o666)))
            .tempfile_in(folder)?;
        if let Some(permissions) = permissions {
            // Creating it has applied the umask, which is right only for a new file.
            file.as_file().set_permissions(permissions)?;
        }

        let Input { ref header, shape, is_single, .. } = *input;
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
