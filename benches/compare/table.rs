//! One contender's times beside the peers'.

use std::fmt::{self, Display};

use crate::Options;
use crate::contenders::Contender;
use crate::floor::Distance;

pub struct Table {
    pub title: String,
    pub sizes: Vec<u32>,
    /// A collective without data has one cell, of size zero.
    pub rows: Vec<(String, Vec<Cell>)>,
}

pub struct Cell {
    pub bytes: u32,
    pub time: f64,
    /// The best peer's time over this one, and UCC's.
    pub ratio: f64,
    over_ucc: Option<f64>,
}

impl Table {
    /// A cell is left out unless all contenders have been timed at that `distance`.
    pub fn new(
        options: &Options,
        distance: Distance,
        ours: &Contender,
        peers: &[Contender],
    ) -> Table {
        let cell = |collective, bytes| {
            let best = |name: &str| {
                let peers = peers.iter().filter(|peer| peer.name.starts_with(name));
                let times = peers.map(|peer| peer.median(distance, collective, bytes));
                times.collect::<Option<Vec<_>>>()?.into_iter().min_by(f64::total_cmp)
            };
            let time = ours.median(distance, collective, bytes)?;
            Some(Cell {
                bytes,
                time,
                ratio: best("")? / time,
                over_ucc: best("UCC").map(|it| it / time),
            })
        };
        let rows = options.collectives.split(',').map(|collective| {
            let cells = [0].iter().chain(&options.bytes).filter_map(|&it| cell(collective, it));
            (collective.to_owned(), cells.collect())
        });
        let place = match distance {
            Distance::Any => "",
            Distance::Near => ", CPUs near each other",
            Distance::Far => ", CPUs far apart",
        };
        let title = format!("{} ranks{place}, `{}`", options.ranks, ours.name);
        Table { title, sizes: options.bytes.clone(), rows: rows.collect() }
    }

    pub fn cells(&self) -> usize {
        self.rows.iter().map(|row| row.1.len()).sum()
    }

    /// The rows that count in the mean. `iallreduce` is our allreduce against the peers' slower form.
    pub fn grid(&self) -> impl Iterator<Item = &(String, Vec<Cell>)> {
        self.rows.iter().filter(|row| row.0 != "iallreduce")
    }

    /// Markdown with a row for each collective, whose last columns come from `summary`.
    pub fn markdown(
        &self,
        last_columns: &[&str],
        show: impl Fn(&str, &Cell) -> String,
        summary: impl Fn(&[Cell]) -> Vec<String>,
    ) -> String {
        let line = |first: &str, rest: Vec<String>| format!("| {first} | {} |\n", rest.join(" | "));
        let columns = self.sizes.iter().map(|&bytes| size(bytes));
        let columns: Vec<_> = columns.chain(last_columns.iter().map(|it| it.to_string())).collect();
        let rule = format!("|---|{}\n", "--:|".repeat(columns.len()));
        let rows = self.rows.iter().filter(|row| !row.1.is_empty()).map(|(collective, cells)| {
            let show = |index| cells.get(index).map_or(String::new(), |it| show(collective, it));
            let cells = (0..self.sizes.len()).map(show).chain(summary(cells));
            line(&format!("`{collective}`"), cells.collect())
        });
        line("", columns) + &rule + &rows.collect::<String>()
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |_: &str, cell: &Cell| format!("{} ({:.2})", time(cell.time), cell.ratio);
        let summary = |cells: &[Cell]| {
            let over_ucc: Option<Vec<_>> = cells.iter().map(|cell| cell.over_ucc).collect();
            vec![
                format!("**{:.2}**", mean(cells.iter().map(|it| it.ratio))),
                over_ucc.map_or(String::new(), |it| format!("{:.2}", mean(it.into_iter()))),
            ]
        };
        writeln!(f, "{}: µs, and the best peer's time over that\n", self.title)?;
        writeln!(f, "{}", self.markdown(&["Mean", "Mean against UCC"], show, summary))?;
        let ratios = || self.grid().flat_map(|row| &row.1).map(|cell| cell.ratio);
        let (losses, cells) = (ratios().filter(|&it| it < 1.0).count(), ratios().count());
        writeln!(f, "Geometric mean {:.2}. A peer wins {losses} of {cells} cells.", mean(ratios()))
    }
}

fn mean(ratios: impl Iterator<Item = f64>) -> f64 {
    let logarithms: Vec<_> = ratios.map(f64::ln).collect();
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}

pub fn time(microseconds: f64) -> String {
    let decimals = if microseconds < 10.0 { 2 } else { usize::from(microseconds < 100.0) };
    format!("{microseconds:.decimals$}")
}

pub fn size(bytes: u32) -> String {
    let unit = [(20, "MiB"), (10, "KiB")].into_iter().find(|it| bytes.trailing_zeros() >= it.0);
    unit.map_or(format!("{bytes} B"), |(bits, unit)| format!("{} {unit}", bytes >> bits))
}
