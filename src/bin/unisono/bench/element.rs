//! The element types that can be timed.
//!
//! Each typed call has the library's fast path inlined into it, and so is slow to compile. The
//! benchmark therefore makes typed calls only for `f32`. For another type it holds the bits in words
//! of the same size, and names the type in a [`Descriptor`](unisono::raw::Descriptor).

use clap::ValueEnum;
use serde::Serialize;
#[cfg(not(feature = "cuda"))]
use unisono::Element as Storable;
#[cfg(feature = "cuda")]
use unisono::cuda::cudarc::driver::DeviceRepr as Storable;
use unisono::raw::ElementType;
use unisono::{Buffer, Element, bf16, f16};

use super::case::{Call, Case};

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Type {
    #[default]
    F32,
    F16,
    Bf16,
    I32,
}

impl Type {
    pub fn element_type(self) -> ElementType {
        match self {
            Type::F32 => ElementType::of::<f32>(),
            Type::F16 => ElementType::of::<f16>(),
            Type::Bf16 => ElementType::of::<bf16>(),
            Type::I32 => ElementType::of::<i32>(),
        }
    }

    /// Twice the largest relative error of one rounding.
    pub fn epsilon(self) -> f32 {
        match self {
            Type::F32 => f32::EPSILON,
            Type::F16 => f16::EPSILON.into(),
            Type::Bf16 => bf16::EPSILON.into(),
            Type::I32 => 0.0,
        }
    }

    /// The word that holds `value` as this type.
    pub fn encode<W: Word>(self, value: f32) -> W {
        W::from_bits(match self {
            Type::F32 => value.to_bits(),
            Type::F16 => f16::from_f32(value).to_bits().into(),
            Type::Bf16 => bf16::from_f32(value).to_bits().into(),
            Type::I32 => (value as i32).cast_unsigned(),
        })
    }

    pub fn decode(self, word: impl Word) -> f32 {
        let bits = word.to_bits();
        match self {
            Type::F32 => f32::from_bits(bits),
            Type::F16 => f16::from_bits(bits as u16).into(),
            Type::Bf16 => bf16::from_bits(bits as u16).into(),
            Type::I32 => bits.cast_signed() as f32,
        }
    }
}

/// What a buffer holds: `f32` for the types of four bytes, and `u16` for those of two.
pub trait Word: Element + Storable {
    fn call<B: Buffer<Item = Self>>(case: &Case) -> Call<B>;
    fn from_bits(bits: u32) -> Self;
    fn to_bits(self) -> u32;
}

impl Word for f32 {
    fn call<B: Buffer<Item = f32>>(case: &Case) -> Call<B> {
        case.typed_call()
    }

    fn from_bits(bits: u32) -> f32 {
        f32::from_bits(bits)
    }

    fn to_bits(self) -> u32 {
        f32::to_bits(self)
    }
}

impl Word for u16 {
    fn call<B: Buffer<Item = u16>>(case: &Case) -> Call<B> {
        case.untyped_call()
    }

    fn from_bits(bits: u32) -> u16 {
        bits as u16
    }

    fn to_bits(self) -> u32 {
        self.into()
    }
}
