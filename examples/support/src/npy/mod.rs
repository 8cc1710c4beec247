//! Reading parts of a .npy file, whatever its type of number, byte order and order of axes.

mod header;

use std::fs::{self, File};
use std::io::{BufReader, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use npyz::{DType, Deserialize, NpyFile, NpyHeader, TypeChar};
use unisono::{Complex, f16};

/// The widest type of element, to which all others are converted.
pub type Number = Complex<f64>;

type Runs<'a> = &'a mut dyn Iterator<Item = Range<usize>>;
type Reader = fn(&Array, Runs, &mut dyn FnMut(Number)) -> Result<()>;

/// An open .npy file of booleans or numbers, which holds all the data that its shape needs.
pub struct Array {
    file: File,
    pub header: NpyHeader,
    /// Where the data starts.
    start: u64,
    reader: Reader,
    pub is_complex: bool,
    /// Whether the elements are floats of at most single precision.
    pub is_single: bool,
}

impl Array {
    /// Reads only the header. For other elements, the error advises a conversion to `wanted_type`.
    pub fn open(path: &Path, wanted_type: &str) -> Result<Array> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a file");
        let mut file = File::open(path)?;
        let header =
            header::read(&file).context("it is not a .npy file, as numpy.save writes them")?;
        let (start, dtype, shape) = (file.stream_position()?, header.dtype(), header.shape());
        let (reader, kind) = reader_for(&dtype).with_context(|| {
            format!("its elements are {}. Convert them with astype({wanted_type})", dtype.descr())
        })?;
        let (needed, held) = (
            shape.iter().fold(kind.1, |all, it| it.saturating_mul(all)),
            file.metadata()?.len() - start,
        );
        ensure!(
            held >= needed,
            "it is cut short: the shape {shape:?} needs more than its {held} bytes of data"
        );
        let is_single = matches!(kind, (TypeChar::Float, 2 | 4) | (TypeChar::Complex, 8));
        let is_complex = kind.0 == TypeChar::Complex;
        Ok(Array { file, header, start, reader, is_complex, is_single })
    }

    /// Gives `take` the elements of each run in turn. A run is a range of positions in the file's order.
    pub fn read(
        &self,
        mut runs: impl Iterator<Item = Range<usize>>,
        mut take: impl FnMut(Number),
    ) -> Result<()> {
        (self.reader)(self, &mut runs, &mut take)
    }

    fn read_as<T: Deserialize>(&self, runs: Runs, mut take: impl FnMut(T)) -> Result<()> {
        let mut file = BufReader::with_capacity(64 << 10, &self.file);
        file.seek(SeekFrom::Start(self.start))?;
        let mut elements = NpyFile::with_header(self.header.clone(), file).data::<T>()?;
        for run in runs.filter(|run| !run.is_empty()) {
            elements.seek_to(run.start as u64)?;
            for element in elements.by_ref().take(run.len()) {
                take(element?);
            }
        }
        Ok(())
    }
}

/// How to read elements of `dtype`, with their kind and their size in bytes.
fn reader_for(dtype: &DType) -> Option<(Reader, (TypeChar, u64))> {
    macro_rules! reader {
        ($type:ty) => {
            reader!($type, |it| (it as f64).into())
        };
        ($type:ty, $convert:expr) => {
            |array, runs, take| {
                let convert: fn($type) -> Number = $convert;
                array.read_as(runs, |element| take(convert(element)))
            }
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
        (TypeChar::Float, 8) => reader!(f64, Number::from),
        (TypeChar::Complex, 8) => {
            reader!(Complex<f32>, |it| Number::new(it.re.into(), it.im.into()))
        }
        (TypeChar::Complex, 16) => reader!(Number, |it| it),
        _ => return None,
    };
    Some((reader, kind))
}
