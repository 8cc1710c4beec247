//! Times unisono beside five MPI set-ups, in interleaved rounds on one machine, and prints Markdown.
//!
//! `cargo bench --bench compare -- -n 8`. It installs the peers with micromamba and pip if they are
//! not there. With `--hosts 2` the ranks are spread over network namespaces.
//!
//! A virtual machine's CPUs move, and short calls take several times as long when they are far apart.
//! So where each rank has a core, the [`Distance`] is measured around each run, and only runs at the
//! same distance are compared.

mod contenders;
mod floor;
mod plot;
mod table;

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use self::floor::{Distance, Floor};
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
    for round in 1..=options.rounds {
        for (part, collectives) in options.parts().enumerate() {
            for contender in peers.iter_mut().chain(&mut ours) {
                eprintln!("round {round} of {}: {collectives}: {}", options.rounds, contender.name);
                contender.run_once(part, &options)?;
            }
        }
    }
    let tables_at = |distance| {
        let is_on_network = options.hosts > 1 || options.tcp;
        let shown = ours.iter().chain(peers.iter().filter(|_| is_on_network));
        Vec::from_iter(shown.map(|it| Table::new(&options, distance, it, &peers)))
    };
    let tables = [Distance::Any, Distance::Near, Distance::Far].map(tables_at);
    tables.iter().flatten().filter(|it| it.cells() > 0).for_each(|table| println!("{table}"));
    if let Some(path) = &options.plot {
        let fullest =
            tables.iter().max_by_key(|tables| tables[0].cells()).expect("there are three");
        plot::draw(path, &fullest[..options.buffers.len()])?;
    }
    if options.hosts == 1 && !options.tcp && options.sorts_by_distance() {
        let (distance, floor) = Distance::during(|| Floor::measure(&options));
        println!("{}", floor.beside(&tables_at(distance)[0]));
    }
    Ok(())
}

fn median(times: impl Iterator<Item = f64>) -> f64 {
    let mut times: Vec<_> = times.collect();
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
