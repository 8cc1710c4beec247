//! A codec without its element type.

use std::any::Any;
use std::marker::PhantomData;

use super::{Codec, Corrupt, Length};
use crate::element::Element;

/// As [`Codec`], on the bytes of whole, aligned elements.
pub(crate) trait Erased: Send + Sync {
    fn length(&self, plain: usize) -> Length;

    fn encode(&self, plain: &[u8], code: &mut [u8]) -> usize;

    fn decode(&self, code: &[u8], plain: &mut [u8]) -> Result<(), Corrupt>;

    fn name(&self) -> &str;

    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    fn as_any(&self) -> &dyn Any;
}

pub(crate) fn erase<T: Element>(codec: impl Codec<T> + 'static) -> impl Erased + 'static {
    Typed { name: format!("{codec:?}"), codec, element: PhantomData }
}

struct Typed<C, T> {
    codec: C,
    name: String,
    element: PhantomData<T>,
}

impl<C: Codec<T> + 'static, T: Element> Erased for Typed<C, T> {
    fn length(&self, plain: usize) -> Length {
        self.codec.length(plain / size_of::<T>())
    }

    fn encode(&self, plain: &[u8], code: &mut [u8]) -> usize {
        self.codec.encode(bytemuck::cast_slice(plain), code)
    }

    fn decode(&self, code: &[u8], plain: &mut [u8]) -> Result<(), Corrupt> {
        self.codec.decode(code, bytemuck::cast_slice_mut(plain))
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn as_any(&self) -> &dyn Any {
        &self.codec
    }
}
