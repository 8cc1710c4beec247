//! `cargo +nightly fuzz run codecs`
#![no_main]

use unisono::Element;
use unisono::codec::{Bf16, Codec, FixedRate, Int8, Length, Lz4, Zfp};

/// A code of a wrong length is refused at once, so this also tries `code` at the right one.
fn decode<T: Element + Default>(codec: impl Codec<T>, code: &[u8], count: usize) {
    let mut values = vec![T::default(); count];
    _ = codec.decode(code, &mut values);
    if let Length::Exactly(len) = codec.length(count) {
        let code = Vec::from_iter(code.iter().copied().chain([0]).cycle().take(len));
        _ = codec.decode(&code, &mut values);
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, u8, u16, &[u8])| {
    let (kind, parameter, count, code) = (input.0, input.1, usize::from(input.2 % 2500), input.3);
    let zfp = match kind / 8 % 4 {
        0 => Ok(Zfp::lossless()),
        1 => Zfp::rate(f64::from(parameter) / 4.0),
        2 => Zfp::precision(parameter.into()),
        _ => Zfp::accuracy(2_f64.powi(i32::from(parameter) - 128)),
    };
    match (kind % 8, FixedRate::new(parameter.into()), zfp) {
        (0, ..) => decode(Bf16, code, count),
        (1, ..) => decode(Int8, code, count),
        (2, ..) => decode::<u8>(Lz4, code, count),
        (3, ..) => decode::<f64>(Lz4, code, count),
        (4, Ok(codec), _) => decode::<f32>(codec, code, count),
        (5, Ok(codec), _) => decode::<f64>(codec, code, count),
        (6, _, Ok(codec)) => decode::<f32>(codec, code, count),
        (7, _, Ok(codec)) => decode::<f64>(codec, code, count),
        _ => {}
    }
});
