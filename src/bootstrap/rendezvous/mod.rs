//! The rendezvous, at which a starting process meets the other ranks of its job, or its running team.
//!
//! One process at a time *holds* the rendezvous: it listens at an address that all ranks know. Every
//! other starting process dials until a listener is there, *registers* with its peer info, and waits. If
//! its connection ends without an answer, it dials again. It need not know whether the job is starting
//! or running, so a rank that is started again can have the environment of its first start.
//!
//! When a job starts, rank 0 is the holder. It refuses a rank of another launch, and checks that the
//! rest agree on the job's size and on the settings that must match. When all ranks have come, it closes
//! its listener and answers each. A failure is sent to all, so that every rank reports the same cause.
//! After a success the member list itself [travels down a tree](super::spread_member_list).
//!
//! A running team that [admits joiners](super::joiners) holds the rendezvous itself if it can. It cannot
//! if it has no rank left on the rendezvous's machine, or if a new rank 0 holds it already. The team
//! then dials the holder, which *relays*: it tells the team who waits, itself included, and passes the
//! team's answers on.
//!
//! A job forms only when every one of its ranks has registered with one holder. A rank of a running team
//! never registers, so no second job can form while any rank of the first is left, and the job starts
//! afresh once none is.

mod findings;
mod gathering;
pub(super) mod holder;
mod meeting;
pub(crate) mod messages;

pub(crate) use meeting::meet;
pub(super) use meeting::pause;
pub(crate) use messages::Outcome;
