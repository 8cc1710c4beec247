//! The types that a channel can carry.

use std::any::{Any, TypeId};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{Job, Payload, encoding};
use crate::buffer::SharedBuf;
use crate::call::ElementType;
use crate::element::Element;
use crate::error::Result;

/// A type that a [`Channel`](super::Channel) can carry: any that serde can serialize and
/// deserialize, and [`SharedBuf`].
///
/// [`Bytes`] and `SharedBuf` travel as they are. Other values are encoded with [postcard], so their
/// types must not need a self-describing format, as `serde_json::Value` and untagged enums do.
pub trait Message: sealed::Sealed {}

impl<T: sealed::Sealed> Message for T {}

/// The element type that marks a message as an encoded value.
pub(super) fn encoded() -> ElementType {
    ElementType::of::<[u8; 1]>()
}

/// The name of a message's type, for one that travels as it is.
pub(super) fn raw_name(element: u32) -> String {
    match ElementType::name_of(element.into()).as_str() {
        "u8" => "Bytes".into(),
        element => format!("SharedBuf<{element}>"),
    }
}

/// The encoding of a value, or the message for the user.
type Encoded<'a> = std::result::Result<Payload<'a>, String>;

#[expect(private_interfaces, reason = "the trait cannot be named outside the crate")]
pub(super) mod sealed {
    use super::*;

    pub trait Sealed: Sized + 'static {
        fn element() -> ElementType;

        fn lend(&self, type_name: &str) -> Encoded<'_>;

        fn give(self, type_name: &str) -> Encoded<'static>;

        /// `bytes` came with the right element type.
        fn read(bytes: Vec<u8>, type_name: &str, job: &Job) -> Result<Self>;
    }

    impl<T: Serialize + DeserializeOwned + 'static> Sealed for T {
        fn element() -> ElementType {
            if TypeId::of::<T>() == TypeId::of::<Bytes>() {
                ElementType::of::<u8>()
            } else {
                encoded()
            }
        }

        fn lend(&self, type_name: &str) -> Encoded<'_> {
            to_bytes(self, type_name).map(Payload::Bytes)
        }

        fn give(self, type_name: &str) -> Encoded<'static> {
            to_bytes(&self, type_name).map(Payload::Bytes)
        }

        fn read(mut bytes: Vec<u8>, type_name: &str, _: &Job) -> Result<T> {
            let mut value = None::<T>;
            if let Some(slot) = (&mut value as &mut dyn Any).downcast_mut::<Option<Bytes>>() {
                *slot = Some(std::mem::take(&mut bytes).into());
            }
            value.map_or_else(|| encoding::decode(&bytes, type_name), Ok)
        }
    }

    impl<T: Element> Sealed for SharedBuf<T> {
        fn element() -> ElementType {
            ElementType::of::<T>()
        }

        fn lend(&self, _: &str) -> Encoded<'_> {
            Ok(Payload::Borrowed(bytemuck::cast_slice(self)))
        }

        fn give(self, _: &str) -> Encoded<'static> {
            Ok(Payload::shared(self))
        }

        fn read(bytes: Vec<u8>, _: &str, job: &Job) -> Result<Self> {
            job.shared_copy(&bytes)
        }
    }

    fn to_bytes<T: Serialize + 'static>(value: &T, type_name: &str) -> Result<Bytes, String> {
        match (value as &dyn Any).downcast_ref::<Bytes>() {
            Some(bytes) => Ok(bytes.clone()),
            None => encoding::encode(Vec::with_capacity(256), type_name, value).map(Bytes::from),
        }
    }
}
