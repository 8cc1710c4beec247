//! The codecs for gradients.

use unisono::codec::{Bf16, Codec, Corrupt, Int8, Length};

use crate::noise;

fn through(codec: &dyn Codec<f32>, values: &[f32]) -> Vec<f32> {
    let Length::Exactly(length) = codec.length(values.len()) else { panic!("it is fixed") };
    let (mut code, mut decoded) = (vec![0xaa; length + 3], vec![7.0; values.len()]);
    assert_eq!(codec.encode(values, &mut code), length);
    assert_eq!(codec.decode(&code, &mut decoded), Err(Corrupt));
    codec.decode(&code[..length], &mut decoded).unwrap();
    decoded
}

#[test]
fn each_value_is_within_half_a_step() {
    for len in [0, 1, 255, 256, 257, 1000] {
        // Each block of 256 has a magnitude of its own.
        let scaled = |(index, value): (usize, f32)| value * [1e-30, 1.0, 1e30, 1e-3][index / 256];
        let values = Vec::from_iter(noise(len as u64, len).into_iter().enumerate().map(scaled));
        for (got, value) in through(&Bf16, &values).iter().zip(&values) {
            assert!((got - value).abs() <= value.abs() / 256.0, "{value} became {got}");
        }
        for (got, block) in through(&Int8, &values).chunks(256).zip(values.chunks(256)) {
            let largest = block.iter().fold(0.0, |largest, it| it.abs().max(largest));
            crate::assert_close(got, block, largest / 253.9);
        }
    }
}

#[test]
fn extremes_survive_and_an_overflow_stays_visible() {
    assert_eq!(through(&Int8, &[0.0; 300]), [0.0; 300]);
    crate::assert_close(&through(&Int8, &[f32::MAX, f32::MIN]), &[f32::MAX, f32::MIN], 1e32);
    crate::assert_close(&through(&Bf16, &[f32::MAX, f32::MIN]), &[f32::MAX, f32::MIN], 2e36);
    crate::assert_close(&through(&Int8, &[1e-45, -1e-43, 0.0]), &[0.0; 3], 2e-43);
    for bad in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN] {
        let values = [&[1.0, bad][..], &[0.0; 254], &[127.0]].concat();
        assert!(!through(&Bf16, &values)[1].is_finite());
        let decoded = through(&Int8, &values);
        assert!(decoded[..256].iter().all(|it| it.is_nan()) && decoded[256] == 127.0);
    }
}
