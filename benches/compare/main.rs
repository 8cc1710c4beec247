//! Times unisono beside five MPI set-ups, in interleaved rounds on one machine, and prints Markdown.
//!
//! `cargo bench --bench compare -- -n 8`. It installs the peers with micromamba and pip if they are
//! not there. With `--hosts 2` the ranks are spread over network namespaces.

mod contenders;
mod floor;
mod plot;
mod table;

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::Parser;

use self::floor::Floor;
use self::table::Table;

const GRID: &str = "allreduce,iallreduce,reduce_scatter,allgather,alltoall,broadcast,barrier";

#[derive(Parser)]
struct Options {
    #[arg(short = 'n', long, default_value_t = 2)]
    ranks: usize,
    /// Spread the ranks evenly over so many pretend hosts, which TCP joins
    #[arg(long, default_value_t = 1)]
    hosts: usize,
    /// Shape each host's link to this rate, as `tc` writes it: `1gbit`
    #[arg(long, requires = "hosts")]
    rate: Option<String>,
    /// Delay each packet between hosts by so many microseconds
    #[arg(long, requires = "hosts")]
    delay: Option<u32>,
    /// Send all data over loopback TCP, which counts as trusted, and keep the peers to TCP too
    #[arg(long, conflicts_with = "hosts")]
    tcp: bool,
    /// As `unisono bench` names them
    #[arg(long, default_value = GRID)]
    collectives: String,
    #[arg(long, value_delimiter = ',', default_value = "64,1024,16384,262144,4194304,67108864")]
    bytes: Vec<u32>,
    #[arg(long, value_delimiter = ',', default_value = "shared,vec")]
    buffers: Vec<String>,
    #[arg(long = "type", value_parser = ["f32", "i32"], default_value = "f32")]
    element: String,
    /// Give the v-forms blocks that grow with the rank
    #[arg(long)]
    skew: bool,
    /// Draw the ratios into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Time unisono with these variables and options too, such as 'UCX_TLS=tcp --runtime=wait'
    #[arg(long, value_name = "SETTINGS", allow_hyphen_values = true)]
    also: Vec<String>,
    /// Keep only times taken while a cache line needs about so long from core to core. For virtual
    /// machines whose CPUs move
    #[arg(long, value_name = "NANOSECONDS")]
    line: Option<f64>,
    /// Leave out the peers' set-ups that have these names
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    without: Vec<String>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Where the peers are, or will be installed
    #[arg(long, default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/peers"))]
    peers: PathBuf,
    #[arg(long, default_value = env!("CARGO_BIN_EXE_unisono"))]
    unisono: PathBuf,
    /// `cargo bench` passes it
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(options.ranks.checked_rem(options.hosts) == Some(0), "--hosts must divide --ranks");
    let mut peers = contenders::peers(&options)?;
    std::fs::write(options.script(), include_str!("hosts.sh"))?;
    std::fs::set_permissions(options.script(), PermissionsExt::from_mode(0o755))?;
    let plain = options.buffers.iter().map(|buffer| (buffer, ""));
    let also = options.also.iter().flat_map(|it| options.buffers.last().map(|last| (last, &**it)));
    let ours = plain.chain(also).map(|(buffer, it)| contenders::ours(&options, buffer, it));
    let mut ours: Vec<_> = ours.collect();
    let is_steady =
        || options.line.is_none_or(|it| (0.5..2.0).contains(&(floor::line() * 1e3 / it)));
    for round in 1..=options.rounds {
        for (part, collectives) in options.parts().enumerate() {
            for contender in peers.iter_mut().chain(&mut ours) {
                eprintln!("round {round} of {}: {collectives}: {}", options.rounds, contender.name);
                contender.run_once(part, is_steady)?;
            }
        }
    }
    let tables: Vec<_> = ours.iter().map(|it| Table::new(&options, it, &peers)).collect();
    tables.iter().for_each(|table| println!("{table}"));
    if let Some(path) = &options.plot {
        plot::draw(path, &tables[..options.buffers.len()])?;
    }
    if options.hosts > 1 || options.tcp {
        peers.iter().for_each(|peer| println!("{}", Table::new(&options, peer, &peers)));
    } else if options.has_cores() && options.ranks > 1 {
        let floor = steadily(is_steady, || Ok(Floor::measure(&options)))?;
        println!("{}", floor.beside(&tables[0]));
    }
    Ok(())
}

/// Repeats a measurement until the machine `is_steady` both before and after.
fn steadily<T>(is_steady: impl Fn() -> bool, mut measure: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(600) {
        if is_steady()
            && let figures = measure()?
            && is_steady()
        {
            return Ok(figures);
        }
    }
    bail!("a cache line does not take as long as --line says")
}

fn median(times: impl Iterator<Item = f64>) -> f64 {
    let mut times: Vec<_> = times.collect();
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
