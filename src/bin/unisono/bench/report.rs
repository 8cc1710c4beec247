//! Printing the figures, each as soon as it is known.

use std::io::{self, Write};

use clap::ValueEnum;
use serde_json::json;

use super::case::Operation;
use super::{Kind, Type};

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Format {
    /// Columns under a heading
    #[default]
    Table,
    /// Lines of `collective bytes microseconds`
    Plain,
    /// One JSON object a line
    Json,
}

pub struct Report {
    pub format: Format,
    pub ranks: usize,
    pub buffer: Kind,
    pub element: Type,
}

impl Report {
    pub fn begin(&self) -> io::Result<()> {
        match self.format {
            Format::Table => writeln!(
                io::stdout(),
                "{:<16}{:>11}{:>14}{:>9}",
                "collective",
                "bytes",
                "µs",
                "GB/s"
            ),
            _ => Ok(()),
        }
    }

    pub fn row(&self, operation: Operation, bytes: usize, seconds: f64) -> io::Result<()> {
        let (microseconds, rate) = (seconds * 1e6, bytes as f64 / seconds / 1e9);
        let Report { format, ranks, buffer, element } = self;
        let line = match format {
            Format::Table => format!("{operation:<16}{bytes:>11}{microseconds:>14.3}{rate:>9.2}"),
            Format::Plain => format!("{operation} {bytes} {microseconds:.3}"),
            Format::Json => json!({
                "collective": operation.to_string(),
                "bytes": bytes,
                "microseconds": microseconds,
                "ranks": ranks,
                "buffer": buffer,
                "type": element,
            })
            .to_string(),
        };
        writeln!(io::stdout(), "{line}")
    }
}
