//! The built-in choices, which apply where no rule fits.
//!
//! Between hosts the default is whichever candidate the [model](super::cost) predicts to be fastest.
//! The model is asked about the call's size rounded down to a power of two, so a default changes
//! only at those sizes. In shared memory the defaults are measured thresholds.

use std::time::Duration;

use smallvec::SmallVec;

use super::ShmHost;
use super::algorithm::{ALL, Algorithm, Method, Parameter, SEGMENT};
use super::cost::{MEMORY, Network};
use super::link::Link;
use super::parameters::HierarchyForm;
use super::query::{Division, Query, Topology};
use crate::call::Collective;
use crate::pattern::{Groups, Ring};

const RADICES: [usize; 5] = [2, 4, 8, 16, 32];
const SEGMENTS: [usize; 5] = [SEGMENT, 16 << 10, SHORT_SEGMENT, 1 << 20, 4 << 20];
/// The segment that fills one of TCP's longest packets.
const SHORT_SEGMENT: usize = 64 << 10;
/// The window of a call whose blocks would overflow the switch if all were sent at once.
const NARROW_WINDOW: usize = 4;
/// A segment of the hierarchy that spends this long on the link makes its steps within a host cheap.
const SEGMENT_TIME: Duration = Duration::from_micros(500);

/// The model cannot tell times apart whose ratio is less than this.
const MARGIN: f64 = 1.03;

/// The seconds that a short collective in shared memory takes.
const SHM_STEP: f64 = 2e-6;

/// The fastest algorithm for a call among ranks that only messages connect.
pub(super) fn algorithm(query: &Query, network: &Network) -> Algorithm {
    let (collective, bytes) = (query.collective, rounded_down(query.bytes));
    let fastest = fastest_algorithm(query, network).0;
    match network.overflows(collective, fastest, bytes) {
        true if fastest.method.takes(Parameter::Window, collective) => {
            Algorithm { window: NARROW_WINDOW, ..fastest }
        }
        true if fastest.segment > SHORT_SEGMENT && fastest.method.is_segmented(collective) => {
            Algorithm { segment: fastest.segment / 4, ..fastest }
        }
        _ => fastest,
    }
}

/// The most that a leader exchanges with other hosts at a time, in a call of `bytes` over hosts of up
/// to `width` ranks. The link idles while the pipeline fills and drains, so a slow one gets at least
/// 32 segments where it can. A slice must fit in the single round that a gatherv has in shared memory.
pub(crate) fn hierarchy_slice(link: Link, bytes: usize, width: usize) -> usize {
    let in_flight = link.latency.max(SEGMENT_TIME).as_secs_f64() * link.bandwidth as f64 / 8.0;
    rounded_down((bytes / 32).max(in_flight as usize) / width).clamp(SHORT_SEGMENT, SEGMENT)
}

/// The algorithms that may be a default, each first with its default parameters, which win a tie.
pub(crate) fn candidates(query: &Query, network: &Network) -> impl Iterator<Item = Algorithm> {
    use {Collective::*, Method::*};
    let (Query { collective, bytes, folds_once, .. }, size) = (*query, network.size);
    // The ring allreduce and the linear scan round once for every rank. The other linear algorithms
    // that are left out are trees of a high radix.
    let is_eligible = move |&method: &Method| match collective {
        Allreduce => method != Ring,
        Scan | ExclusiveScan | Fanin | Fanout | Broadcast | Reduce => method != Linear,
        _ => true,
    };
    let with_radices = move |method: Method| {
        let (plain, has_radix) =
            (Algorithm::new(method), method.takes(Parameter::Radix, collective));
        let radices = RADICES.into_iter().take_while(move |radix| radix / 2 < size);
        let radices = radices.chain(folds_once.then_some(ALL)).filter(move |_| has_radix);
        [plain].into_iter().chain(radices.map(move |radix| plain.radix(radix)))
    };
    // Each peer takes a connection, so their number may grow only as the logarithm of a large
    // team's size. The exceptions are the calls that have no such algorithm for long data.
    let most_peers = 31.max(3 * size.max(1).ilog2() as usize);
    let is_exempt = folds_once
        || matches!(collective, Gather | Gatherv | Scatter | Scatterv)
        || matches!(collective, Alltoall | Alltoallv | AlltoallInPlace);
    let has_few_peers = move |&algorithm: &Algorithm| {
        is_exempt || size <= most_peers || network.peers(collective, algorithm) <= most_peers
    };
    let is_last_resort = |it: &Algorithm| it.radix == 2;
    let with_segments = move |algorithm: Algorithm| {
        let can_vary = algorithm.method.is_segmented(collective) && bytes > SEGMENTS[1];
        let segments = SEGMENTS.into_iter().take(if can_vary { SEGMENTS.len() } else { 1 });
        // TCP sends the longest only after a round trip, so they are for links that need them.
        let segments = segments.filter(move |&it| it <= 1 << 20 || network.in_flight() > 1 << 20);
        segments.map(move |segment| Algorithm { segment, ..algorithm })
    };
    (Method::all_for(collective).iter().copied().filter(is_eligible))
        .flat_map(with_radices)
        .map(move |algorithm| algorithm.adapted(collective, folds_once, size))
        .filter(move |algorithm| has_few_peers(algorithm) || is_last_resort(algorithm))
        .flat_map(with_segments)
}

/// Of the candidates that are about the fastest, this takes the one that waits least often. The
/// latency is the least certain figure of a link, and that candidate loses least if it is higher.
fn fastest_algorithm(query: &Query, network: &Network) -> (Algorithm, f64) {
    let query = Query { bytes: rounded_down(query.bytes), ..*query };
    let predict = |it| (it, network.predict(query.collective, it, query.bytes));
    let all = SmallVec::<[_; 16]>::from_iter(candidates(&query, network).map(predict));
    let least = all.iter().map(|(_, it)| it.seconds).fold(f64::MAX, f64::min);
    let close = all.into_iter().filter(|(_, it)| it.seconds <= least * MARGIN);
    let best =
        close.min_by(|(_, a), (_, b)| a.steps.cmp(&b.steps).then(a.seconds.total_cmp(&b.seconds)));
    best.map(|(algorithm, it)| (algorithm, it.seconds)).expect("every collective has a candidate")
}

fn rounded_down(bytes: usize) -> usize {
    bytes.checked_ilog2().map_or(0, |bits| 1 << bits)
}

/// The form of the hierarchy for a call, or `None` if a flat algorithm is better.
pub(super) fn hierarchy_form(
    query: &Query,
    topology: &Topology,
    division: Division,
) -> Option<HierarchyForm> {
    use {Collective::*, HierarchyForm::*};
    let Query { collective, bytes, .. } = *query;
    if !MultiLeader.serves(collective) {
        return None;
    }
    if topology.shares_memory {
        // A team on one host is promised one fold in rank order. For other calls, dividing a host
        // shrinks the traffic between its domains by their size, at the price of more steps.
        let must_fold_once = !topology.is_subgroup && collective.folds();
        let gains = collective != Alltoall && bytes >= 1 << 20 && division.smallest >= 4;
        return (gains && !must_fold_once).then_some(MultiLeader);
    }
    let query = Query { bytes: rounded_down(bytes), ..*query };
    let hosts = Network::new(topology.link, division.parts);
    let forms = [SingleLeader, MultiLeader].into_iter().map(|form| {
        let leaders = form.leaders(collective, (division.smallest, division.largest));
        (Some(form), time_with_leaders(&query, hosts, division, leaders))
    });
    let can_spread = Spread.serves(collective) && division.smallest > 2 && division.parts > 2;
    let spread = (can_spread && (division.is_even() || !query.is_mean))
        .then(|| (Some(Spread), time_spread(query.bytes, hosts, division.smallest)));
    // The hierarchy saves an alltoall messages but no bytes. It saves the other collectives both.
    let flat =
        (collective == Alltoall).then(|| (None, fastest_algorithm(&query, &topology.flat()).1));
    forms.chain(spread).chain(flat).min_by(|a, b| a.1.total_cmp(&b.1))?.0
}

/// The predicted seconds for a call in which so many `leaders` of each host share its work.
fn time_with_leaders(query: &Query, hosts: Network, division: Division, leaders: usize) -> f64 {
    let all_ranks = query.bytes.saturating_mul(division.largest);
    // The bytes that a host exchanges, and those that its leaders copy or fold.
    let (exchanged, read) = match query.collective {
        Collective::Alltoall => (all_ranks, 4.0 * all_ranks as f64),
        collective if collective.folds() => (query.bytes, all_ranks as f64),
        _ => (query.bytes, 2.0 * query.bytes as f64),
    };
    let share = Query { bytes: exchanged / leaders, ..*query };
    let network = hosts.shared_by(leaders);
    let between =
        network.predict(query.collective, algorithm(&share, &network), share.bytes).seconds;
    between + 2.0 * SHM_STEP + read / leaders as f64 * MEMORY
}

/// The predicted seconds for a spread allreduce, whose groups have up to `radix` hosts.
fn time_spread(bytes: usize, hosts: Network, radix: usize) -> f64 {
    let (bytes, groups) = (bytes as f64, Groups::new(Ring { rank: 0, size: hosts.size }, 0, radix));
    let within = |ranks: usize| SHM_STEP + 2.0 * ranks as f64 * bytes * MEMORY;
    let round = |size: usize| hosts.shared_by(size - 1).step(1, bytes) + within(size);
    let extras = if groups.extra().is_some() { 2.0 * round(2) } else { 0.0 };
    within(radix) + groups.rounds().map(|group| round(group.size)).sum::<f64>() + extras
}

/// The size from which a reduction in shared memory is sliced. Two ranks move the same bytes
/// either way, while more ranks move `ranks / 2` times as many without slices. Where they share
/// cores, the second step costs each a turn on its core, which is worth folding 64 KiB. A long scan
/// runs as a chain, which has no second step.
pub(super) fn shm_slices(collective: Collective, host: ShmHost) -> usize {
    let is_scan = matches!(collective, Collective::Scan | Collective::ExclusiveScan);
    let (ranks, is_crowded) = (host.ranks, host.is_crowded && !is_scan);
    match (ranks, is_crowded) {
        (..=2, _) => 64 << 10,
        (_, false) => ((4 << 10) / (ranks - 2)).max(128),
        (_, true) => ((64 << 10) / (ranks - 2)).max(128),
    }
}

/// The size from which peers read a `SharedBuf` in place. Below it, a copy is quicker than taking the
/// buffer's cache lines back from its readers. Ranks that share a core evict those lines sooner.
pub(super) fn shm_zero_copy(ShmHost { caches, is_crowded, .. }: ShmHost) -> usize {
    let cached = caches.victim.max(caches.level_2 / 2);
    if is_crowded { cached.min(caches.level_2) } else { cached }
}

/// The most that a rank publishes in one step in shared memory.
pub(super) fn shm_segment(collective: Collective, ShmHost { ranks, caches, .. }: ShmHost) -> usize {
    use Collective::*;
    match collective {
        // A gatherv has a single round, which is as long as the staging buffer allows.
        Gatherv => usize::MAX,
        // With one sender, short segments let the readers start while it is still copying.
        Broadcast if ranks == 2 => 128 << 10,
        Broadcast | Scan | ExclusiveScan => 64 << 10,
        _ => caches.level_2 / 2,
    }
}
