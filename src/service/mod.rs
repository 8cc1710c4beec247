//! Channels, remote calls and changes of membership, for services in which many tasks communicate
//! at once. All of them come from a [`Job`](crate::Job), and none needs a `&mut Comm` or an order
//! that ranks share.
//!
//! ```
//! use futures::future::select;
//! use unisono::Comm;
//!
//! # futures::executor::block_on(async {
//! let comms = Comm::local(2)?;
//! let [client, server] = [0, 1].map(|rank| comms[rank].job().rpc::<String, usize>("length"));
//! let serving = server.serve(async |_from, text| text.len());
//! let calling = client.call(1, &"hello".to_owned());
//! # let futures::future::Either::Left((length, _)) =
//! select(std::pin::pin!(calling), std::pin::pin!(serving)).await
//! # else { unreachable!() };
//! # assert_eq!(length?, 5);
//! # unisono::Result::<()>::Ok(()) }).unwrap();
//! ```

mod channel;
mod membership;
mod message;
#[cfg(feature = "prometheus")]
mod metrics;
mod names;
mod rpc;

pub use channel::{Channel, ChannelSink, Recv};
pub use membership::Membership;
pub use message::Message;
#[cfg(feature = "prometheus")]
pub use metrics::Metrics;
pub use rpc::{Call, CallAll, Client, Replies, Rpc};

pub use crate::p2p::MembershipChange;
