//! The list of backends. Everything else that depends on the list is generated from it.

use strum::IntoEnumIterator;

use super::algorithm::{Algorithm, Method};
use super::parameters::{HierarchyForm, InterHost, PodAllreduce, ShmSizes};
use super::query::Place;
use crate::call::Collective;

/// Passes the list of backends to the macro `$expand`. A row has these parts:
///
/// - `Toy` is both the variant of [`Implementation`] and the type that implements `coll::Backend`.
///   Parameters that the selector chooses for it follow in parentheses.
/// - `"toy"` is its name in rules and in `Stats::algorithms`.
/// - `for Allreduce | Barrier in SameHost | Network` says for which collectives a rule may name
///   it, and in which places that rule applies. `_` means all. Without this part no rule can.
/// - `=> mod toy` declares its file, `src/coll/backends/toy.rs`, and gives each team one `Toy`.
///   `=> use toy` does the same for a module that is declared by hand, as rustfmt finds only
///   those. The GPU backends lack this part, because `gpu/` owns them.
///
/// So a new backend for host memory is one file, and one row such as
/// `Toy = "toy" for Allreduce in SameHost | Network => mod toy,`.
macro_rules! with_backends {
    ($expand:ident) => {
        $expand! {
            Messages(Algorithm) = "messages" for _ in _ => use messages,
            Hierarchy(HierarchyForm, InterHost) = "hierarchy"
                for _ in SameHost | Network => use hierarchy,
            SharedMemory(ShmSizes) = "shared_memory" for _ in SameHost => use shared_memory,
            Nccl = "nccl" for _ in Device,
            Kernels = "kernels",
            Pods(PodAllreduce) = "pods",
            HostStaging = "host_staging",
            Ucc = "ucc"
                for Allreduce | Reduce | Broadcast | Allgather | ReduceScatter | Alltoall
                    | AlltoallInPlace
                in Network => use ucc,
        }
    };
}
pub(crate) use with_backends;

macro_rules! define_implementation {
    ($($variant:ident $(($($parameter:ty),*))? = $name:literal
        $(for $collectives:pat in $places:pat)? $(=> $how:ident $module:ident)?,)*) => {
        /// A backend, with the parameters that were chosen for it. It prints as a rule names it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Implementation {
            $($variant $(($($parameter),*))?,)*
        }

        #[allow(unreachable_patterns, reason = "a row may serve every collective or place")]
        impl Implementation {
            pub(super) fn backend_name(self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $name,)*
                }
            }

            pub(super) fn works_at(self, place: Place) -> bool {
                use Place::*;
                match (self, place) {
                    $($((Self::$variant { .. }, $places) => true,)?)*
                    _ => false,
                }
            }

            /// The backends that a rule for `collective` may name, with default parameters.
            fn backends_for(collective: Collective) -> impl Iterator<Item = Self> {
                use Collective::*;
                let all = [$(Self::$variant $(($(<$parameter>::default()),*))?,)*];
                all.into_iter().filter(move |backend| match (backend, collective) {
                    $($((Self::$variant { .. }, $collectives) => true,)?)*
                    _ => false,
                })
            }
        }
    };
}
with_backends!(define_implementation);

impl Implementation {
    pub const SHARED_MEMORY: Self = Self::SharedMemory(ShmSizes::UNSET);

    /// Everything that a rule for `collective` may name. The message algorithms and the forms of
    /// the hierarchy each have a name of their own.
    pub(super) fn all_for(collective: Collective) -> Vec<Self> {
        let methods = Method::all_for(collective).iter().copied();
        let forms = HierarchyForm::iter().filter(|form| form.serves(collective));
        let expand = |backend| match backend {
            Self::Messages(_) => methods.clone().map(Algorithm::new).map(Self::Messages).collect(),
            Self::Hierarchy(_, via) => forms.clone().map(|it| Self::Hierarchy(it, via)).collect(),
            other => vec![other],
        };
        Self::backends_for(collective).flat_map(expand).collect()
    }

    pub(super) fn sets_shm_sizes(self) -> bool {
        matches!(self, Self::SharedMemory(sizes) if sizes != ShmSizes::UNSET)
    }
}
