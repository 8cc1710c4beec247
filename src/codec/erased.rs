//! A codec without its element type, as the engine uses it.
//!
//! A built-in codec runs under the engine's lock, directly on scratch memory. A user's codec may
//! block or panic, so it runs on the callback thread, on copies that it owns.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{Codec, Corrupt, Length};
use crate::element::Element;

/// As [`Codec`], on the bytes of whole, aligned elements.
pub(crate) trait ErasedCodec: Send + Sync {
    /// The length of the code of `plain` bytes. The codec itself is called only for a length that
    /// was not given to [`erase`].
    fn length(&self, plain: usize) -> Length;

    fn encode(&self, plain: &[u8], code: &mut [u8]) -> usize;

    fn decode(&self, code: &[u8], plain: &mut [u8]) -> Result<(), Corrupt>;

    /// As `encode`, for owned bytes of any alignment. Returns the code if it is shorter than
    /// `plain`, and otherwise `plain`.
    fn encode_copy(&self, plain: Vec<u8>) -> Vec<u8>;

    /// As `decode`, into a new vector of `plain` bytes.
    fn decode_copy(&self, code: &[u8], plain: usize) -> Result<Vec<u8>, Corrupt>;

    /// Whether the codec is a user's, and so must not run under the engine's lock.
    fn is_user_defined(&self) -> bool;

    /// The codec's `Debug` text, which ranks compare.
    fn name(&self) -> &str;

    fn as_any(&self) -> &dyn Any;
}

/// Erases a codec's element type. The codec's name, and its code's length for each of `lengths` in
/// bytes, are computed here on the caller's thread, so that the engine need not call a user's code
/// for them.
pub(crate) fn erase<T: Element, C: Codec<T> + 'static>(
    codec: C,
    lengths: impl Iterator<Item = usize>,
) -> Arc<dyn ErasedCodec> {
    let lengths = lengths.map(|plain| (plain, codec.length(plain / size_of::<T>()))).collect();
    Arc::new(Typed { name: format!("{codec:?}"), lengths, codec, element: PhantomData })
}

struct Typed<C, T> {
    codec: C,
    name: String,
    lengths: HashMap<usize, Length>,
    element: PhantomData<T>,
}

impl<C: Codec<T> + 'static, T: Element> ErasedCodec for Typed<C, T> {
    fn length(&self, plain: usize) -> Length {
        let ask = || self.codec.length(plain / size_of::<T>());
        self.lengths.get(&plain).copied().unwrap_or_else(ask)
    }

    fn encode(&self, plain: &[u8], code: &mut [u8]) -> usize {
        self.codec.encode(bytemuck::cast_slice(plain), code)
    }

    fn decode(&self, code: &[u8], plain: &mut [u8]) -> Result<(), Corrupt> {
        self.codec.decode(code, bytemuck::cast_slice_mut(plain))
    }

    fn encode_copy(&self, plain: Vec<u8>) -> Vec<u8> {
        let mut code = vec![0; self.length(plain.len()).bound()];
        let len = self.codec.encode(&bytemuck::pod_collect_to_vec(&plain), &mut code);
        code.truncate(len);
        if len < plain.len() { code } else { plain }
    }

    fn decode_copy(&self, code: &[u8], plain: usize) -> Result<Vec<u8>, Corrupt> {
        let mut values = vec![T::zeroed(); plain / size_of::<T>()];
        self.codec.decode(code, &mut values)?;
        Ok(bytemuck::cast_slice(&values).to_vec())
    }

    fn is_user_defined(&self) -> bool {
        let built_in = [
            TypeId::of::<super::Bf16>(),
            TypeId::of::<super::FixedRate>(),
            TypeId::of::<super::Int8>(),
            #[cfg(feature = "compression")]
            TypeId::of::<super::Lz4>(),
            #[cfg(feature = "compression")]
            TypeId::of::<super::Zfp>(),
        ];
        !built_in.contains(&TypeId::of::<C>())
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn as_any(&self) -> &dyn Any {
        &self.codec
    }
}
