//! Every element type under every operator.

use bytemuck::{Pod, Zeroable};
use common::case::{Case, Form, Values, assert_same};
use common::random::{length, number};
use common::{ALL_LAYOUTS, BOTH_TRANSPORTS, assert_says, jobs};
use strum::VariantArray;
use unisono::Reduce::{self, *};
use unisono::{Comm, Complex, Element, Error, F8E4M3, F8E5M2, Located, Operator, bf16, f16};

use crate::check::{Fold, Kind};

/// What an operator should make of the ranks' elements, or `None` if it should be refused.
type Reference<T> = fn(Reduce, &[T]) -> Option<T>;

fn check_operators<T: Element>(comm: &mut Comm, values: &Values<T>, reference: Reference<T>) {
    for &operator in Reduce::VARIANTS {
        let seed = number((std::any::type_name::<T>(), operator));
        let case = Case::new(Form::Allreduce, comm.size(), length(seed, 30, 1500), seed);
        let context = (std::any::type_name::<T>(), operator, case);
        let [input, _] = case.inputs(comm.rank(), values);
        let (is_defined, op) = (reference(operator, &input[..1]), comm.allreduce(input, operator));
        match op.wait() {
            Ok(found) if is_defined.is_some() => {
                let fold = |column: &[T]| reference(operator, column).unwrap();
                assert_same(&found, &case.expected(comm.rank(), values, &fold), context);
            }
            Err(error @ Error::InvalidArgument { .. }) if is_defined.is_none() => {
                assert_says(&error, &[&format!("{operator} is for"), "Use one of"]);
            }
            other => panic!("{context:?}: {:?}", other.err()),
        }
    }
}

macro_rules! integers {
    ($comm:expr; $($type:ty),*) => {$({
        // Zeros for the logical operators, and full words to overflow a sum.
        let make = |it: usize| (it % 3 * (it >> 2)) as u128 * (u64::MAX as u128);
        check_operators($comm, &Values::new(|it| make(it) as $type), |operator, column| {
            let (all, count) = (column.iter().copied(), column.len() as $type);
            let truths = all.clone().filter(|&it| it != 0).count();
            match operator {
                Sum => all.reduce(<$type>::wrapping_add),
                Prod => all.reduce(<$type>::wrapping_mul),
                Min => all.min(),
                Max => all.max(),
                Avg => {
                    let rest = all.clone().map(|it| it.rem_euclid(count)).sum::<$type>();
                    let wholes = all.map(|it| it.div_euclid(count));
                    let floor = wholes.fold(rest / count, <$type>::wrapping_add);
                    Some(floor + <$type>::from(floor.lt(&0) && rest % count != 0))
                }
                BitAnd => all.reduce(|a, b| a & b),
                BitOr => all.reduce(|a, b| a | b),
                BitXor => all.reduce(|a, b| a ^ b),
                And => Some((truths == column.len()).into()),
                Or => Some((truths > 0).into()),
                Xor => Some((truths % 2 == 1).into()),
                MinLoc | MaxLoc => None,
            }
        });
    })*};
}

#[test]
fn integers_under_every_operator() {
    jobs([1, 2, 5]).run(async |mut comm| {
        integers!(&mut comm; i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);
    });
}

/// A float of any width.
trait Float: Element {
    const NAN: Self;
    const MAX: Self;
    fn widen(self) -> f64;
    fn narrow(value: f64) -> Self;
}

macro_rules! floats {
    ($($type:ty: $widen:expr, $narrow:expr;)*) => {
        $(impl Float for $type {
            const NAN: Self = <$type>::NAN;
            const MAX: Self = <$type>::MAX;

            fn widen(self) -> f64 {
                $widen(&self)
            }

            fn narrow(value: f64) -> Self {
                $narrow(value)
            }
        })*
    };
}

floats! {
    F8E4M3: F8E4M3::to_f64, F8E4M3::from_f64;
    F8E5M2: F8E5M2::to_f64, F8E5M2::from_f64;
    f16: |it: &f16| it.to_f64(), f16::from_f64;
    bf16: |it: &bf16| it.to_f64(), bf16::from_f64;
    f32: |&it| f64::from(it), |it| it as f32;
    f64: |&it| it, |it| it;
}

macro_rules! for_each_float {
    ($check:ident($comm:expr)) => {
        $check::<F8E4M3>($comm);
        $check::<F8E5M2>($comm);
        $check::<f16>($comm);
        $check::<bf16>($comm);
        $check::<f32>($comm);
        $check::<f64>($comm);
    };
}

fn float_reference<F: Float>(operator: Reduce, column: &[F]) -> Option<F> {
    let all = column.iter().map(|it| it.widen());
    Some(F::narrow(match operator {
        Sum => all.sum(),
        Prod => all.product(),
        Min => all.reduce(f64::min)?,
        Max => all.reduce(f64::max)?,
        Avg => all.sum::<f64>() / column.len() as f64,
        _ => return None,
    }))
}

/// With these values and a power of two of ranks, each partial result is exact in each type.
#[test]
fn floats_under_every_operator() {
    fn check<F: Float>(comm: &mut Comm) {
        check_operators(comm, &Values::new(|it| F::narrow([1.0, 2.0][it % 2])), float_reference);
    }
    jobs([1, 2, 4]).run(async |mut comm| {
        for_each_float!(check(&mut comm));
    });
}

/// Each of these terms is lost if it is added to the first in the narrow type.
#[test]
fn narrow_floats_round_once_in_shared_memory() {
    fn check<F: Float>(comm: &mut Comm, digits: i32) {
        let (large, size) = (2_f64.powi(digits), comm.size());
        for (len, first) in [(3, 0), (20_001, 0), (20_001, size - 1)] {
            let term = F::narrow(if comm.rank() == first { large } else { 1.0 });
            let sum = comm.allreduce(vec![term; len], Sum).wait().unwrap();
            assert_same(&sum, &vec![F::narrow(large + (size - 1) as f64); len], digits);
        }
    }
    jobs([5, 8]).variants([BOTH_TRANSPORTS[0]]).run(async |mut comm| {
        check::<F8E5M2>(&mut comm, 3);
        check::<F8E4M3>(&mut comm, 4);
        check::<bf16>(&mut comm, 8);
        check::<f16>(&mut comm, 11);
    });
}

#[test]
fn a_mean_does_not_overflow_where_its_result_fits() {
    fn check<F: Float>(comm: &mut Comm) {
        for len in [1, 9001] {
            for mean in comm.allreduce(vec![F::MAX; len], Avg).wait().unwrap() {
                let ratio = mean.widen() / F::MAX.widen();
                assert!((ratio - 1.0).abs() < 1e-6, "{}: {ratio}", std::any::type_name::<F>());
            }
        }
    }
    jobs([2, 7]).variants(ALL_LAYOUTS).run(async |mut comm| {
        for_each_float!(check(&mut comm));
        let extremes = vec![i128::MIN, i128::MAX];
        assert_eq!(comm.allreduce(extremes.clone(), Avg).await.unwrap(), extremes);
    });
}

/// Element `i` has the odd value on rank `i % size`.
#[test]
fn nan_and_signed_zero_on_each_rank_in_turn() {
    fn check<F: Float>(comm: &mut Comm) {
        let (rank, size, [one, zero, minus_zero]) =
            (comm.rank(), comm.size(), [1.0, 0.0, -0.0].map(F::narrow));
        for (operator, odd, usual, expected) in [
            (Min, F::NAN, one, F::NAN),
            (Max, F::NAN, one, F::NAN),
            (Sum, F::NAN, one, F::NAN),
            (Avg, F::NAN, one, F::NAN),
            (Min, minus_zero, zero, minus_zero),
            (Max, zero, minus_zero, zero),
            (Sum, minus_zero, minus_zero, minus_zero),
        ] {
            for len in [size, 2101] {
                let input = (0..len).map(|index| if index % size == rank { odd } else { usual });
                let found = comm.allreduce(Vec::from_iter(input), operator).wait().unwrap();
                assert_same(&found, &vec![expected; len], (std::any::type_name::<F>(), operator));
            }
        }
    }
    jobs([2, 5]).run(async |mut comm| {
        for_each_float!(check(&mut comm));
    });
}

macro_rules! complex {
    ($comm:expr; $($type:ty),*) => {$(
        let make = |it: usize| Complex::new((1 + it % 5) as $type, (1 + it % 7) as $type / 64.0);
        check_operators($comm, &Values::new(make), |operator, column| match operator {
            Sum => Some(column.iter().sum()),
            Prod => Some(column.iter().product()),
            Avg => Some(column.iter().sum::<Complex<$type>>() / column.len() as $type),
            _ => None,
        });
    )*};
}

macro_rules! located {
    ($comm:expr; $($type:ty),*) => {$(
        // Few values, so that there are ties.
        let make = |it: usize| Located { value: (it % 3) as $type, index: (it % 1000) as _ };
        check_operators($comm, &Values::new(make), |operator, column| {
            let sign = match operator {
                MinLoc => 1,
                MaxLoc => -1,
                _ => return None,
            };
            column.iter().copied().min_by_key(|it| (sign * it.value as i8, it.index))
        });
    )*};
}

#[test]
fn complex_numbers_under_every_operator() {
    jobs([1, 2]).run(async |mut comm| {
        complex!(&mut comm; f32, f64);
    });
}

#[test]
fn located_values_under_every_operator() {
    jobs([1, 2, 5]).run(async |mut comm| {
        located!(&mut comm; i32, i64, u32, u64, f32, f64);
    });
}

/// Seven bytes wide, so that no cut at a power of two falls between two of them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Odd {
    digest: u32,
    last: [u8; 3],
}

#[test]
fn an_operator_of_ones_own_is_applied_in_rank_order() {
    jobs([2, 3, 7]).variants(ALL_LAYOUTS).run(async |mut comm| {
        // It neither commutes nor associates.
        let combine = |a: Odd, b: Odd| Odd { digest: a.digest.rotate_left(5) ^ b.digest, ..b };
        let fold = Fold::pairwise(Operator::new("digest", combine), combine);
        let values = Values::new(|it| Odd { digest: it as u32, last: [(it >> 32) as u8, 1, 2] });
        for &form in Form::ALL {
            for ([low, high], kind) in
                [([1, 2000], Kind::Vec), ([30_000, 99_000], Kind::SharedPieces)]
            {
                let len = form.block_for(length(form, low, high), comm.size());
                let case = Case::new(form, comm.size(), len, 0);
                fold.check_on(kind, &mut comm, case, &values).await;
            }
        }
    });
}

#[test]
fn elements_of_many_kilobytes_are_folded_whole() {
    type Wide = [u64; 1023];
    jobs([3]).run(async |mut comm| {
        let newest = Operator::new("ends", |mut a: Wide, b: Wide| {
            a[1022] = b[1022];
            a
        });
        let input = Vec::from_iter((0..40).map(|index| [index * 3 + comm.rank() as u64; 1023]));
        for (index, wide) in (0..).zip(comm.allreduce(input, newest).await.unwrap()) {
            assert_eq!([wide[0], wide[1021], wide[1022]], [index * 3, index * 3, index * 3 + 2]);
        }
    });
}

#[test]
fn an_operator_that_panics_ends_its_team_on_every_rank() {
    jobs([3]).run(async |mut parent| {
        for len in [1, 50_000] {
            let (mut comm, rank) = (parent.duplicate().await.unwrap(), parent.rank());
            let touchy = Operator::new("touchy", move |a: u64, _| {
                assert!(rank != 1, "not on this rank");
                a
            });
            // The others may have their result before they hear of it.
            let folded = comm.allreduce(vec![1; 3 * len], touchy).await.map(drop);
            let error = folded.and(comm.barrier().await).unwrap_err();
            assert!(matches!(error, Error::Aborted { rank: 1, .. }), "{error}");
            assert_says(&error, &["its operator panicked", "not on this rank"]);
        }
        parent.barrier().await.unwrap();
    });
}
