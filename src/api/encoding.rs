//! How a serde value becomes bytes. postcard does not describe its data, so that another type could
//! decode without complaint. A value is therefore preceded by the name of its type.

use std::any::type_name;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest::plain_type_name;
use crate::error::{Error, Reason, Result};

/// What an encoded value starts with.
#[derive(Serialize, Deserialize)]
pub(super) enum Header<'a> {
    TypeName(&'a str),
    /// The sender could not encode its value, and none follows.
    Failed {
        rank: usize,
        operation: String,
        problem: String,
    },
}

/// The name under which values of type `T` travel.
pub(crate) fn name_of<T: ?Sized>() -> String {
    plain_type_name(type_name::<T>())
}

/// Appends `value` to `bytes` under that name. The error is the message for the user.
pub(crate) fn encode<T: Serialize + ?Sized>(
    bytes: Vec<u8>,
    name: &str,
    value: &T,
) -> Result<Vec<u8>, String> {
    postcard::to_extend(&(Header::TypeName(name), value), bytes).map_err(|error| {
        format!("{} cannot be encoded: {error}. Check how it is serialized", type_name::<T>())
    })
}

/// The name under which `bytes` were encoded.
pub(crate) fn sent_name(bytes: &[u8]) -> Option<&str> {
    match postcard::take_from_bytes(bytes) {
        Ok((Header::TypeName(name), _)) => Some(name),
        _ => None,
    }
}

/// Reads a value that must have been encoded under that name.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], name: &str) -> Result<T> {
    let undecodable = |problem: Reason| Error::undecodable(type_name::<T>(), problem);
    let body = match postcard::take_from_bytes(bytes) {
        Ok((Header::TypeName(sent), body)) if are_alike(sent, name) => body,
        Ok((Header::TypeName(sent), _)) => {
            return Err(undecodable(format!("it is a {sent}").into()));
        }
        Ok((Header::Failed { rank, operation, problem }, _)) => {
            return Err(Error::InvalidArgument { rank, operation, problem });
        }
        Err(_) => return Err(undecodable("it was sent as bytes".into())),
    };
    match postcard::take_from_bytes(body) {
        Ok((value, [])) => Ok(value),
        Ok((_, rest)) => Err(undecodable(format!("{} bytes are left over", rest.len()).into())),
        Err(error) => Err(undecodable(error.into())),
    }
}

/// Whether two types differ at most in what they borrow, which changes no byte of an encoding.
pub(crate) fn are_alike(sent: &str, expected: &str) -> bool {
    let as_borrowed = |name: &str| {
        name.replace('&', "").replace("String", "str").replace("Vec<", "[").replace('>', "]")
    };
    sent == expected || as_borrowed(sent) == as_borrowed(expected)
}
