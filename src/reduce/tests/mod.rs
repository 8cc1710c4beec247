//! Every fold here runs on each instruction set that the processor has.

mod conversions;
mod edges;
mod properties;

use bytemuck::{cast_slice, pod_read_unaligned};

use super::dispatch::IsaLevel;
use super::{Reduce, Reducer};
use crate::element::{Element, Kind};

/// Where the buffers of a fold lie.
#[derive(Clone, Copy, Debug, Default)]
struct Placement {
    /// Buffer `i` starts `(i + 1) * skew % 64` bytes into its allocation.
    skew: usize,
    /// The input that is also the output.
    in_place: Option<usize>,
}

/// Folds `inputs` with `reducer`, and checks that no other byte changes.
fn fold_with<T: Element>(
    reducer: &Reducer,
    inputs: &[Vec<T>],
    weights: Option<&[u32]>,
    placement: Placement,
) -> Vec<u8> {
    const GUARD: u8 = 0xA5;
    let bytes = size_of_val(&inputs[0][..]);
    let start = |buffer: usize| (buffer + 1) * placement.skew % 64;
    let mut buffers = vec![vec![GUARD; bytes + 128]; inputs.len() + 1];
    for (index, input) in inputs.iter().enumerate() {
        buffers[index][start(index)..][..bytes].copy_from_slice(cast_slice(input));
    }
    let mut untouched = buffers.clone();

    let output = placement.in_place.unwrap_or(inputs.len());
    let pointers: Vec<*mut u8> = (buffers.iter_mut().enumerate())
        .map(|(index, buffer)| buffer[start(index)..].as_mut_ptr())
        .collect();
    let sources: Vec<_> = pointers[..inputs.len()].iter().map(|to| to.cast_const()).collect();
    // SAFETY: the buffers are distinct, and each has `bytes` bytes from its pointer on.
    unsafe { reducer.fold(&sources, weights, pointers[output], bytes) };

    let result = buffers[output][start(output)..][..bytes].to_vec();
    untouched[output][start(output)..][..bytes].copy_from_slice(&result);
    assert!(buffers == untouched, "the fold wrote outside its output");
    result
}

/// Checks the bits of a built-in fold.
#[track_caller]
fn check<T: Element>(
    reduce: Reduce,
    inputs: &[Vec<T>],
    weights: Option<&[u32]>,
    placement: Placement,
    expected: &[T],
) {
    let kind = Kind::of::<T>().unwrap();
    let hex = |element: T| format!("{:02x?}", bytemuck::bytes_of(&element));
    for level in IsaLevel::all() {
        let reducer = Reducer::built_in(kind, reduce, level).unwrap();
        let result = fold_with(&reducer, inputs, weights, placement);
        assert_eq!(result.len(), size_of_val(expected));
        for (at, found) in result.chunks(size_of::<T>()).enumerate() {
            assert!(
                found == bytemuck::bytes_of(&expected[at]),
                "{reduce} of {kind} at {level:?}, element {at} of {}: {:?} gave {}, not {}",
                expected.len(),
                inputs.iter().take(10).map(|input| hex(input[at])).collect::<Vec<_>>(),
                hex(pod_read_unaligned(found)),
                hex(expected[at]),
            );
        }
    }
}
