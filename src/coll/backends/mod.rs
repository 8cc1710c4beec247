//! The backends for host memory, and the dispatch of a call to one of them.

mod hierarchy;
mod messages;
mod shared_memory;
mod ucc;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use self::shared_memory::SharedMemory;
use super::backend::Backend;
use super::host_context::HostContext;
use super::shm::{ControlBlock, RankBlock};
use crate::call::Call;
use crate::error::Fallible;
use crate::group::Group;
use crate::select::{
    Implementation, Network, Query, Topology, message_algorithm, select, with_backends,
};

macro_rules! declare_module {
    (mod $module:ident) => {
        mod $module;
    };
    (use $module:ident) => {};
}

macro_rules! define_backends {
    ($($variant:ident $(($($parameter:ty),*))? = $name:literal
        $(for $collectives:pat in $places:pat)? $(=> $how:ident $module:ident)?,)*) => {
        $($(declare_module!($how $module);)?)*

        /// One team's state of every backend for host memory.
        #[derive(Default)]
        pub(crate) struct Backends {
            $($(pub $module: $module::$variant,)?)*
            is_unordered: bool,
            /// The selector's last answer. Programs repeat their calls, and the model takes time.
            last_choice: Cell<Option<(Query, Implementation)>>,
        }

        impl Backends {
            /// Carries out `call` with the backend that the selector chooses.
            pub async fn run(&self, context: &HostContext<'_>, call: &Call) -> Fallible {
                let chosen = self.choose(context, call);
                match chosen {
                    $($(Implementation::$variant { .. } => {
                        self.$module.run(context, call, chosen).await
                    })?)*
                    _ => unreachable!("{chosen} was chosen for host memory"),
                }
            }

            /// See [`Backend::abort`].
            pub fn abort(&self) {
                $($(self.$module.abort();)?)*
            }

            /// See [`Backend::leave`].
            pub async fn leave(&self, group: &Group) {
                $($(self.$module.leave(group).await;)?)*
            }

            /// See [`Backend::retire`].
            pub fn retire(&self) {
                $($(self.$module.retire();)?)*
            }
        }
    };
}
with_backends!(define_backends);

impl Backends {
    /// `rank_block` is this rank's part of the control block, if all members share memory.
    pub fn new(group: &Group, rank_block: Option<Rc<RankBlock>>) -> Backends {
        Backends { shared_memory: SharedMemory::new(group, rank_block), ..Backends::default() }
    }

    /// Backends for calls that have no common order on all ranks. Only messages can carry those.
    pub fn unordered() -> Backends {
        Backends { is_unordered: true, ..Backends::default() }
    }

    /// Whether calls can run. In shared memory they must wait until all rank blocks are known.
    #[inline]
    pub fn is_ready(&self) -> bool {
        !self.shared_memory.is_used() || self.shared_memory.control_block().is_some()
    }

    /// The team as the selector sees it.
    pub fn topology(&self, group: &Group) -> Topology {
        let (size, shares_memory) = (group.size(), self.shared_memory.is_used());
        let division = self.hierarchy.division(group);
        Topology { size, shares_memory, division, link: group.link(), ..Topology::default() }
    }

    /// The selector's answer for this team. A loop of like calls asks only once.
    pub(super) fn select(&self, group: &Group, query: Query) -> Implementation {
        let (rules, known) = (&group.local.config.algorithms, self.last_choice.get());
        let known = known.filter(|(last, _)| *last == query);
        let chosen = known.map_or_else(|| select(rules, &query, &self.topology(group)), |it| it.1);
        self.last_choice.set(Some((query, chosen)));
        chosen
    }

    fn choose(&self, context: &HostContext, call: &Call) -> Implementation {
        let (group, size) = (context.group, context.group.size());
        let rules = &group.local.config.algorithms;
        let chosen = if self.is_unordered {
            let algorithm = message_algorithm(rules, call, &Network::new(group.link(), size), 0);
            Implementation::Messages(algorithm.adapted(call.collective, call.folds_once, size))
        } else {
            self.select(group, context.query(call, size))
        };
        group.counters.count_run(call.collective, chosen);
        chosen
    }

    /// Whether the running call cannot be shown to advance. Each call of this method takes a
    /// sample of the control blocks' step counters, and a team without a control block has none.
    pub fn is_stuck(&self) -> bool {
        let advancing = || self.control_blocks().filter(|it| !it.is_stuck()).count();
        !self.shared_memory.is_used() || self.is_ready() && advancing() == 0
    }

    /// Adds to each rank's entry the time for which this rank has waited for it in shared memory.
    pub fn add_waits(&self, waited: &mut [Duration]) {
        let waits = self.control_blocks().flat_map(ControlBlock::waits);
        waits.for_each(|(rank, wait)| waited[rank] += wait);
    }

    fn control_blocks(&self) -> impl Iterator<Item = &ControlBlock> {
        self.shared_memory.control_block().into_iter().chain(self.hierarchy.control_blocks())
    }
}
