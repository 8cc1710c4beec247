//! The planner: from which rank, and in which messages, one rank gets its targets.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Target;
use super::catalog::Catalog;
use crate::permute::bounds::{slices, volume};
use crate::train::part::Bounds;

/// The most bytes in a message.
const MESSAGE_BYTES: usize = 1 << 20;

/// A region of a block that a rank asks for, and the place in its list of the target that it goes to.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub block: usize,
    pub region: Bounds,
    pub target: usize,
    pub bytes: usize,
}

/// The regions that travel together, one after the other, each in row-major order.
pub(super) type Message = Vec<Request>;

/// The messages that a rank needs from each rank, itself included.
pub(in crate::train) struct Plan(pub(super) BTreeMap<usize, Vec<Message>>);

impl Plan {
    /// Plans for the `targets` of `rank`. `is_far` tells which ranks are on other hosts.
    ///
    /// Each element comes from one rank, the nearest that has it: this rank, or else one on its
    /// host. Among equally near replicas the regions go round, from a start that differs between
    /// ranks, so that all replicas send about as much.
    pub fn new(
        catalog: &Catalog,
        targets: &[Target<'_>],
        rank: usize,
        is_far: &[bool],
    ) -> Result<Plan, String> {
        let nearest = |block: usize| {
            let holders = &catalog.blocks[block].holders;
            if holders.binary_search(&rank).is_ok() {
                return (0, vec![rank]);
            }
            let near = Vec::from_iter(holders.iter().copied().filter(|&it| !is_far[it]));
            if near.is_empty() { (2, holders.to_vec()) } else { (1, near) }
        };
        let (mut requests, mut turn) = (BTreeMap::<_, Vec<_>>::new(), rank);
        for (target, Target { typed, bytes }) in targets.iter().enumerate() {
            typed.check_len(bytes.len())?;
            let Some(wanted) = &typed.part.bounds else { continue };
            let mut blocks = catalog.find(typed)?.blocks.clone();
            blocks.sort_by_cached_key(|&block| nearest(block).0);
            let regions = catalog.cover(wanted, &blocks).map_err(|gap| {
                format!("no rank has {gap:?} of {:?}. Give sources for all of it", typed.part.name)
            })?;
            let width = typed.dtype.width();
            for (block, region) in regions {
                let (_, holders) = nearest(block);
                for region in slices(&region, MESSAGE_BYTES / width) {
                    let request = Request { block, bytes: volume(&region) * width, region, target };
                    requests.entry(holders[turn % holders.len()]).or_default().push(request);
                    turn += 1;
                }
            }
        }
        Ok(Plan(requests.into_iter().map(|(rank, it)| (rank, into_messages(it))).collect()))
    }
}

/// Fills messages in the order of the blocks, which for a checkpoint is their order in the files.
fn into_messages(mut requests: Vec<Request>) -> Vec<Message> {
    requests.sort_by_key(|request| request.block);
    let (mut messages, mut room) = (Vec::<Message>::new(), 0);
    for request in requests {
        if request.bytes > room {
            messages.push(Vec::new());
            room = MESSAGE_BYTES;
        }
        room -= request.bytes;
        messages.last_mut().expect("no request is empty").push(request);
    }
    messages
}
