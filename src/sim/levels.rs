//! The two-level collectives on the simulator, where a host's ranks use messages too.

use super::Simulated;
use crate::algo::{self, Choice, Place, Rails, Rules};
use crate::call::Call;
use crate::error::Fallible;
use crate::hier::{Group, Levels, Spare, Within};
use crate::pattern::Hosts;

/// The first lane that the rails do not use.
const LANE: u8 = 2;

struct ByMessages<'a> {
    transport: Simulated<'a>,
    hosts: &'a Hosts,
    spare: Spare,
}

impl Within for ByMessages<'_> {
    async fn run(&self, call: &Call) -> Fallible {
        let (host, position) = self.hosts.place(self.transport.rank);
        let members = self.hosts.members(host);
        let in_team = |position: usize| members[position];
        let group =
            Group::new(&self.transport, LANE, (position, members.len()), &in_team, &self.spare);
        let bytes = algo::agreed_bytes(call, members.len());
        match Rules::default().choose(call.collective, bytes, members.len(), Place::Network) {
            Choice::Messages(algorithm) => algo::run(&group, call, algorithm).await,
            choice => panic!("{choice} cannot serve a network"),
        }
    }
}

pub(super) async fn run(
    transport: Simulated<'_>,
    call: &Call,
    hosts: &Hosts,
    rails: Rails,
    slice: usize,
) -> Fallible {
    let within = ByMessages { transport, hosts, spare: Spare::default() };
    let (rules, spare) = (&Rules::default(), Spare::default());
    Levels { transport: &transport, within, hosts, rules, call, slice, spare }.run(rails).await
}
