//! The host's kernel against a copy of one element at a time.

use fastrand::Rng;

use super::*;

/// A box inside two padded arrays, each in an order of its own.
pub fn between_orders(random: &mut Rng, width: usize, lens: [usize; 3]) -> Permute {
    let [from, into] = [(); 2].map(|()| {
        let (mut order, mut strides, mut stride) = ([0, 1, 2], [0; 3], width);
        random.shuffle(&mut order);
        for axis in order {
            strides[axis] = stride;
            stride *= lens[axis] + random.choice([0, 0, 1, 3]).unwrap();
        }
        strides
    });
    let axes = array::from_fn(|it| Axis { len: lens[it], from: from[it], into: into[it] });
    let [from, into] = [(); 2].map(|()| random.usize(0..9) * random.choice([width, 1]).unwrap());
    Permute::new(width, axes, from, into)
}

fn one_by_one(permute: &Permute, source: &[u8], target: &mut [u8]) {
    let Permute { width, axes, .. } = *permute;
    for mut number in 0..permute.bytes() / width {
        let (mut from, mut into) = (permute.from, permute.into);
        for axis in axes {
            (from, into) =
                (from + number % axis.len * axis.from, into + number % axis.len * axis.into);
            number /= axis.len;
        }
        target[into..][..width].copy_from_slice(&source[from..][..width]);
    }
}

#[test]
fn every_tiling_whole_or_sliced_and_packed_moves_exactly_the_box() {
    let random = &mut Rng::with_seed(1);
    for _ in 0..1500 {
        let width = random.choice([1, 2, 4, 8, 16, 16, 3, 12, 32]).unwrap();
        let lens = [random.usize(1..90), random.usize(1..50), random.usize(1..4)];
        let permute = between_orders(random, width, lens);
        let tiling = random.choice(Vec::from_iter(HostTiling::candidates())).unwrap();
        let [mut source, mut expected] = permute.reach().map(|len| vec![7; len]);
        random.fill(&mut source);
        let (mut whole, mut sliced) = (expected.clone(), expected.clone());
        one_by_one(&permute, &source, &mut expected);

        permute.apply(&source, &mut whole, tiling);
        assert!(whole == expected, "{permute:?} with {tiling:?}");

        let mut chunk = vec![0; random.usize(32..20_000)];
        for slice in permute.slices(chunk.len()) {
            slice.packing(0).apply(&source, &mut chunk, tiling);
            slice.unpacking(0).apply(&chunk, &mut sliced, tiling);
        }
        assert!(sliced == expected, "{permute:?} in slices of {}", chunk.len());
        let bytes: usize = permute.slices(chunk.len()).map(|slice| slice.bytes()).sum();
        assert_eq!(bytes, permute.bytes());
    }
}
