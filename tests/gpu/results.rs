//! Each collective gives on the GPU what the host's tests expect of it.

use std::any::type_name;
use std::sync::Arc;

use common::block_on;
use common::case::assert_same;
use common::random::repeated;
use common::suites::{self, MAGNITUDES, RULES};
use unisono::Reduce::{self, *};
use unisono::cuda::cudarc::driver::CudaStream;
use unisono::{
    Comm, Complex, Element, Error, F8E4M3, F8E5M2, GpuChoice, GpuRoute, Located, bf16, f16,
};

use crate::check::{Kind, check_all, sweep};
use crate::{BY_KERNEL, NATIVE, NATIVE_BETWEEN_HOSTS, NCCL, assert_forced_path, assert_ran};
use crate::{download, gpu, jobs, jobs_with, noise, upload};

const OPERATORS: [Reduce; 13] =
    [Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor, And, Or, Xor, MinLoc, MaxLoc];

#[test]
#[ignore = "needs a GPU"]
fn the_hosts_cases_on_both_paths() {
    jobs([1, 3], "").run(async |mut comm| {
        let (stream, size) = (gpu(), comm.size());
        let cases = suites::short_at_every_root(size).chain(suites::sparse(size));
        check_all(&mut comm, &stream, cases.chain(suites::sweep(size, &MAGNITUDES, 0))).await;
        sweep(&mut comm, &stream, Kind::Owned, 1001, BitXor).await;
        assert_forced_path(&comm);
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_form_on_borrowed_buffers_and_where_ranks_mix_kinds() {
    jobs_with([3], [NATIVE, NATIVE_BETWEEN_HOSTS, NCCL]).run(async |mut comm| {
        let stream = gpu().context().new_stream().unwrap();
        let mixed = [Kind::Owned, Kind::Mappable, Kind::Borrowed][comm.rank()];
        sweep(&mut comm, &stream, Kind::Borrowed, 777, Sum).await;
        sweep(&mut comm, &stream, Kind::Borrowed, 0, BitXor).await;
        sweep(&mut comm, &stream, mixed, 20_000, BitXor).await;
        assert_forced_path(&comm);
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_form_on_buffers_longer_than_nccls_scratch() {
    jobs_with([2], [NCCL]).run(async |mut comm| {
        for by in [Sum, BitXor] {
            sweep(&mut comm, &gpu(), Kind::Owned, (2 << 20) + 77, by).await;
        }
        assert_forced_path(&comm);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_form_in_several_pieces_within_and_between_hosts() {
    jobs_with([4], [NATIVE_BETWEEN_HOSTS]).run(async |mut comm| {
        let kind = [Kind::Owned, Kind::Mappable][comm.rank() % 2];
        sweep(&mut comm, &gpu(), kind, 700_001, Sum).await;
        assert_forced_path(&comm);
        let routes = [1, 2].map(|it| comm.gpu_route(comm.rank() ^ it));
        assert_eq!(routes, [Some(GpuRoute::Direct), Some(GpuRoute::Pinned)]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn without_nvrtc_short_buffers_are_staged_on_the_host() {
    jobs_with([2], [format!("{NATIVE} UNISONO_NVRTC_LIBRARY=/nowhere")]).run(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank());
        for len in [1, 2, 3, 1001, 32 << 10, 256 << 10] {
            compare_allreduce(&mut comm, &stream, &noise::<u8>(rank, len), Sum).await;
        }
        assert_ran(&comm, "allreduce=host_staging", 6);
        let longer = comm.allreduce(upload(&stream, &vec![1_u8; (256 << 10) + 1]), Sum).await;
        assert!(matches!(longer, Err(Error::Unavailable { .. })), "{longer:?}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn vectors_longer_than_what_is_staged_at_once() {
    let by_messages = format!("{NATIVE} UNISONO_ALGORITHMS=allgather=pairwise;allreduce=knomial");
    jobs_with([2], [NATIVE, &by_messages]).run(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank());
        let long = |rank| repeated(&noise::<u64>(rank, 509), 17 << 20);
        let (send, recv) = (upload(&stream, &long(rank)), stream.alloc_zeros(34 << 20).unwrap());
        let (send, recv) = comm.allgather(send, recv).await.unwrap();
        assert_same(&download(&recv), &[long(0), long(1)].concat(), "allgather");
        let period = Vec::from_iter(
            noise::<u64>(0, 509).iter().zip(noise::<u64>(1, 509)).map(|(a, b)| a ^ b),
        );
        let folded = download(&comm.allreduce(send, BitXor).await.unwrap());
        assert_same(&folded, &repeated(&period, 17 << 20), "allreduce");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_hosts_cases_with_each_algorithm() {
    jobs_with([5], RULES.map(|rules| format!("UNISONO_ALGORITHMS={rules}"))).run(
        async |mut comm| {
            let cases = suites::sweep(comm.size(), &[256, 256 << 10], 1);
            check_all(&mut comm, &gpu(), cases).await;
            assert_eq!(comm.gpu_path(), Some(GpuChoice::Native), "ranks that share a GPU get it");
            comm.barrier().await.unwrap();
            common::assert_rules_followed(&comm);
        },
    );
}

#[test]
#[ignore = "needs a GPU"]
fn the_hosts_short_and_sparse_cases_stay_on_the_device_under_rules() {
    jobs_with([3], [format!("{NATIVE} UNISONO_ALGORITHMS={}", RULES[1])]).run(async |mut comm| {
        let cases = suites::short_at_every_root(3).chain(suites::sparse(3));
        check_all(&mut comm, &gpu(), cases).await;
        assert_forced_path(&comm);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_of_one_process_read_each_others_slices() {
    jobs_with([1], [""]).run_each(|| {
        std::thread::scope(|scope| {
            for mut comm in Comm::local(3).unwrap() {
                scope.spawn(move || {
                    for (kind, len) in
                        [(Kind::Owned, 1), (Kind::Owned, 70_001), (Kind::Borrowed, 9)]
                    {
                        block_on(sweep(&mut comm, &gpu(), kind, len, Sum));
                    }
                    assert_eq!(comm.gpu_path(), Some(GpuChoice::Native));
                });
            }
        })
    });
}

/// Does nothing if the operator does not apply to the type.
async fn compare_allreduce<T: Element>(
    comm: &mut Comm,
    stream: &Arc<CudaStream>,
    values: &[T],
    by: Reduce,
) {
    let host = match comm.allreduce(values.to_vec(), by).await {
        Err(Error::InvalidArgument { .. }) => return,
        host => host.unwrap(),
    };
    let device = download(&comm.allreduce(upload(stream, values), by).await.unwrap());
    for (index, (host, device)) in host.iter().zip(&device).enumerate() {
        let [host, device] = [host, device].map(bytemuck::bytes_of);
        assert_eq!(host, device, "element {index} of the {by} of {}", type_name::<T>());
    }
}

/// Noise, and then each combination over three ranks of zeros, extremes, infinities and NaNs.
pub fn edge_cases<T: Element>(rank: usize) -> Vec<T> {
    const TOPS: [[u8; 2]; 8] = [
        [0, 0],
        [0, 0x80],
        [0xFF; 2],
        [0x7F; 2],
        [0x80, 0x7F],
        [0xEF, 0x7F],
        [0xF0, 0xFF],
        [0, 0x7C],
    ];
    let edge = |index: usize| {
        let (top, mut value) = (TOPS[index >> (3 * rank) & 7], T::zeroed());
        let bytes = bytemuck::bytes_of_mut(&mut value).iter_mut().rev();
        bytes.zip(top.iter().rev()).for_each(|(byte, top)| *byte = *top);
        value
    };
    noise(rank, (1 << 15) + 3).into_iter().chain((0..512).map(edge)).collect()
}

/// Under the sanitizer, processes open the GPU one after another, and each takes seconds.
const LONG_DEADLINE: &str = "UNISONO_DEADLINE=150s";

/// A test that the kernel gives the host's bits for these types, under every operator.
macro_rules! kernel_test {
    ($name:ident: $($element:ty),*) => {
        #[test]
        #[ignore = "needs a GPU"]
        fn $name() {
            jobs_with([3], [format!("{BY_KERNEL} UNISONO_REPRODUCIBLE=1 {LONG_DEADLINE}")]).run(async |mut comm| {
                let (stream, rank) = (gpu(), comm.rank());
                $(
                    let values = edge_cases::<$element>(rank);
                    for by in OPERATORS {
                        compare_allreduce(&mut comm, &stream, &values, by).await;
                    }
                )*
                comm.close().await.unwrap();
            });
        }
    };
}

kernel_test!(kernels_of_floats: F8E4M3, F8E5M2, f16, bf16, f32, f64, Complex<f32>, Complex<f64>);
kernel_test!(kernels_of_signed_integers: i8, i16, i32, i64, i128, isize);
kernel_test!(kernels_of_unsigned_integers: u8, u16, u32, u64, u128, usize);
kernel_test!(kernels_of_located_values:
    Located<f32>, Located<i32>, Located<u32>, Located<f64>, Located<i64>, Located<u64>);

#[test]
#[ignore = "needs a GPU"]
fn kernels_of_few_and_many_inputs_keep_within_views_of_any_alignment() {
    jobs_with([1], [format!("{BY_KERNEL} UNISONO_REPRODUCIBLE=1 {LONG_DEADLINE}")]).run_each(
        || {
            let rank = |mut comm: Comm| {
                let (stream, size) = (gpu(), comm.size() as u16);
                for (start, end) in [(0, 1), (1, 2048), (0, 4096), (3, 5001), (8, 5001)] {
                    let mut slice = upload(&stream, &[1_u16; 5001]);
                    comm.allreduce(slice.slice_mut(start..end), Sum).wait().unwrap();
                    let expected =
                        (0..5001).map(|it| if (start..end).contains(&it) { size } else { 1 });
                    assert!(download(&slice).into_iter().eq(expected), "{start}..{end} of {size}");
                }
            };
            for size in [2, 8, 17] {
                std::thread::scope(|scope| {
                    Comm::local(size)
                        .unwrap()
                        .into_iter()
                        .for_each(|it| drop(scope.spawn(move || rank(it))))
                });
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU"]
fn nccl_is_told_the_right_type_and_operator() {
    // The ranks meet over UCX here, as they would between hosts.
    jobs_with([2], [&format!("{NCCL} UNISONO_TRANSPORT=ucx")]).run(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank() as i8);
        macro_rules! compare {
            ($($convert:expr),*) => {$(
                // Small enough that no order of arithmetic rounds.
                let values: Vec<_> = (-5..6).map(|it| it * (1 - 3 * rank)).map($convert).collect();
                for by in [Sum, Prod, Min, Max, Avg] {
                    compare_allreduce(&mut comm, &stream, &values, by).await;
                }
            )*};
        }
        compare!(i8::from, i32::from, i64::from, |it| it as u8, |it| it as u32, |it| it as u64);
        compare!(f16::from, bf16::from, f32::from, f64::from);
        comm.close().await.unwrap();
    });
}
