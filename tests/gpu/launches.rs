//! The results of the library's own kernels, which run a collective in one launch.

use std::any::type_name;
use std::sync::Arc;
use std::time::Duration;

use common::block_on;
use common::case::assert_same;
use common::random::number;
use unisono::Reduce::{self, *};
use unisono::cuda::cudarc::driver::CudaStream;
use unisono::{Comm, Complex, Element, F8E4M3, Located, bf16, f16};

use crate::check::{Kind, sweep};
use crate::mocks::Driver;
use crate::results::edge_cases;
use crate::{PROCESSES, assert_ran, capture, download, noise, on_each_rank, raw, upload};

const EIGHT_THREADS: &str = "THREADS=8 CUDA_DEVICE_MAX_CONNECTIONS=32";

/// Each process takes the GPU for one of its own, so that its kernels spin between time slices.
pub fn distinct_gpus() -> Driver {
    Driver::with(
        r#"#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <unistd.h>
        int cuDeviceGetAttribute(int *value, int attribute, int device) {
            int (*ask)(int *, int, int) = dlsym(RTLD_NEXT, "cuDeviceGetAttribute");
            return attribute == 33 /* the PCI bus */ ? (*value = getpid(), 0) : ask(value, attribute, device);
        }"#,
    )
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_of_every_form_at_lengths_for_each_way() {
    let driver = distinct_gpus();
    let spinning = format!("{PROCESSES} {}", driver.setting());
    on_each_rank(&["THREADS=3", &spinning], |mut comm, stream| {
        for len in [0, 1, 777, 40_001] {
            block_on(sweep(&mut comm, &stream, Kind::Borrowed, len, Sum));
        }
        block_on(sweep(&mut comm, &stream, Kind::Owned, 9_999, Sum));
        assert_ran(&comm, "alltoallv=kernels", 5);
        comm.close().wait().unwrap();
    });
}

/// Ranks that wait in the stream take several rounds for these, and an allreduce is two-shot.
#[test]
#[ignore = "needs a GPU"]
fn every_form_on_blocks_longer_than_a_workspace_holds() {
    on_each_rank(&["THREADS=3", PROCESSES], |mut comm, stream| {
        block_on(sweep(&mut comm, &stream, Kind::Borrowed, (2 << 20) + 77, Sum));
        let (size, len) = (comm.size(), (25 << 20) + 3);
        let values = |factor| {
            common::random::repeated(&Vec::from_iter((0..1009).map(|it| it * factor)), len)
        };
        let mut slice = upload(&stream, &values(comm.rank() as u32 + 1));
        comm.allreduce(&mut slice, Sum).wait().unwrap();
        assert_same(&download(&slice), &values((size * (size + 1) / 2) as u32), "allreduce");
    });
}

/// Each call works on a fresh part of one buffer, at any alignment, and nothing waits until the end.
/// A header counts meetings in one byte, so that wraps several times.
fn check_chain(mut comm: Comm, stream: Arc<CudaStream>) {
    const NOISE: usize = 1 << 20;
    let (rank, size) = (comm.rank(), comm.size());
    let inputs = Vec::from_iter((0..size).map(|rank| noise::<u8>(rank, NOISE)));
    let (own, mut found) = (upload(&stream, &inputs[rank]), stream.alloc_zeros(32 << 20).unwrap());
    let (mut steps, mut end) = (Vec::new(), 0_usize);
    let mut completions = Vec::new();
    for step in 0..600 {
        let random = |what: &str| number((step, what));
        let block = random("len") % if random("long") % 16 == 0 { 600_000 / size } else { 999 };
        let (from, len) = (random("from") % (NOISE / 4), block * size);
        let start = (end + 1).next_multiple_of(1 << (random("alignment") % 6));
        let mut view = found.slice_mut(start..start + len);
        stream.memcpy_dtod(&own.slice(from..from + len), &mut view).unwrap();
        if number((step, rank)).is_multiple_of(20) {
            std::thread::sleep(Duration::from_micros(number((rank, step)) as u64 % 2000));
        }
        let (form, root) = (random("form") % 5, random("root") % size);
        let call = match form {
            0 => comm.allreduce(view, Sum),
            1 => comm.reduce_scatter_in_place(view, Sum),
            2 => comm.allgather_in_place(view),
            3 => comm.alltoall_in_place(view),
            _ => comm.broadcast(view, root),
        };
        completions.push(call.enqueued().unwrap().1);
        steps.push((form, root, from, block, start));
        end = start + len;
    }
    completions.into_iter().try_for_each(|it| it.wait()).unwrap();

    let mut expected = Vec::new();
    for (form, root, from, block, start) in steps {
        expected.resize(start, 0);
        let sum =
            |at| inputs.iter().fold(0_u8, |sum, it: &Vec<u8>| sum.wrapping_add(it[from + at]));
        expected.extend((0..block * size).map(|at| match form {
            0 => sum(at),
            1 if at / block == rank => sum(at),
            1 => inputs[rank][from + at],
            2 => inputs[at / block][from + at],
            3 => inputs[at / block][from + rank * block + at % block],
            _ => inputs[root][from + at],
        }));
    }
    expected.resize(found.len(), 0);
    assert_same(&download(&found), &expected, "the chain");
    comm.close().wait().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_of_a_chain_of_random_calls_with_ranks_delayed() {
    on_each_rank(&["THREADS=2", PROCESSES], check_chain);
}

#[test]
#[ignore = "needs a GPU"]
fn a_chain_of_random_calls_on_many_threads_and_on_gpus_that_seem_distinct() {
    let driver = distinct_gpus();
    let spinning = format!("{PROCESSES} {}", driver.setting());
    on_each_rank(&[EIGHT_THREADS, "THREADS=11", &spinning], check_chain);
}

fn compare_with_host<T: Element>(comm: &mut Comm, stream: &Arc<CudaStream>, operators: &[Reduce]) {
    // All types are then too long to be staged on the host.
    let values = edge_cases::<T>(comm.rank()).repeat(8_usize.div_ceil(size_of::<T>()));
    for (&by, values) in
        operators.iter().flat_map(|it| [(it, &values[..]), (it, &values[values.len() - 999..])])
    {
        let host = comm.allreduce(values.to_vec(), by).wait().unwrap();
        let mut slice = upload(stream, values);
        comm.allreduce(&mut slice, by).wait().unwrap();
        let [host, device] =
            [host, download(&slice)].map(|it| bytemuck::cast_slice::<T, u8>(&it).to_vec());
        assert_same(&device, &host, (type_name::<T>(), by));
    }
    for &by in operators {
        let Ok(host) = comm.scan(values.clone(), by).wait() else { continue };
        let device = download(&comm.scan(upload(stream, &values), by).wait().unwrap());
        let [host, device] = [&host, &device].map(|it| bytemuck::cast_slice::<T, u8>(it));
        assert_same(device, host, ("scan", type_name::<T>(), by));
    }
}

/// A reproducible fold on the host is in rank order, and adds narrow floats up in `f32`.
#[test]
#[ignore = "needs a GPU"]
fn folds_have_the_bits_of_the_hosts() {
    let variants = ["THREADS=3", PROCESSES].map(|it| format!("{it} UNISONO_REPRODUCIBLE=1"));
    on_each_rank(&[&variants[0], &variants[1]], |mut comm, stream| {
        compare_with_host::<f32>(&mut comm, &stream, &[Sum, Avg, Max]);
        compare_with_host::<bf16>(&mut comm, &stream, &[Sum, Avg]);
        compare_with_host::<f16>(&mut comm, &stream, &[Sum]);
        compare_with_host::<F8E4M3>(&mut comm, &stream, &[Sum]);
        compare_with_host::<Complex<f64>>(&mut comm, &stream, &[Prod]);
        compare_with_host::<i128>(&mut comm, &stream, &[Avg]);
        compare_with_host::<Located<f32>>(&mut comm, &stream, &[MinLoc]);
        let is_staged = std::env::var("PROCESSES").is_ok();
        assert_ran(&comm, "allreduce=kernels", if is_staged { 10 } else { 20 });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_of_a_graph_are_replayed_on_new_inputs_between_other_calls() {
    on_each_rank(&["THREADS=4", PROCESSES], |mut comm, stream| {
        let (rank, size) = (comm.rank() as u32, comm.size() as u32);
        let mut slices = [9, 70_001].map(|len| upload(&stream, &vec![0_u32; len]));
        let gathered = upload(&stream, &vec![0_u32; 9 * size as usize]);
        let ([short, long], all) = (slices.each_ref().map(raw), raw(&gathered));
        comm.allreduce(short(), Sum).wait().unwrap();
        let graph = capture(&stream, || {
            comm.allgather(short(), all()).wait().unwrap();
            comm.allreduce(short(), Sum).wait().unwrap();
            comm.allreduce(long(), Sum).wait().unwrap();
        });
        for round in 0..100 {
            for slice in &mut slices {
                stream.memcpy_htod(&vec![round + rank; slice.len()], slice).unwrap();
            }
            // A replay waits for no thread, and a copy from pageable memory can block other threads.
            comm.barrier().wait().unwrap();
            graph.launch().unwrap();
            let mut sum = size * round + size * (size - 1) / 2;
            if round % 3 == 0 {
                slices.iter().for_each(|it| drop(comm.allreduce(raw(it)(), Sum)));
                sum *= size;
            }
            comm.replayed(&stream).wait().unwrap();
            slices.iter().for_each(|it| assert_same(&download(it), &vec![sum; it.len()], round));
            assert!(download(&gathered).into_iter().eq((0..size).flat_map(|it| [round + it; 9])));
        }
        drop(graph);
        comm.close().wait().unwrap();
    });
}
