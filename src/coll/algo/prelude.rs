//! What the algorithms are written with.

pub(super) use super::lane::Lane;
pub(super) use super::packed::{Packed, even_run};
pub(super) use super::transfers::{Few, Inbox, Transfers, windowed};
pub(super) use crate::buffer::{Blocks, Span};
pub(super) use crate::call::{Call, Collective};
pub(super) use crate::coll::context::{CollectiveContext, Part};
pub(super) use crate::error::Fallible;
pub(super) use crate::pattern::{Groups, Member, Relays, Tree, rounds};
pub(super) use crate::select::Direction;
