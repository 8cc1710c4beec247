//! Each collective gives on the GPU what it gives on the host.

use std::any::type_name;
use std::sync::Arc;

use unisono::Reduce::{self, *};
use unisono::cuda::cudarc::driver::{CudaSlice, CudaStream};
use unisono::{Buffer, Comm, Complex, Counts, Element, Error, F8E4M3, F8E5M2, Located, bf16, f16};

use crate::{download, gpu, jobs, upload};

const OPERATORS: [Reduce; 13] =
    [Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor, And, Or, Xor, MinLoc, MaxLoc];

/// Where buffers are.
trait Place {
    type Of<T: Element>: Buffer<Item = T>;
    fn put<T: Element>(&self, values: Vec<T>) -> Self::Of<T>;
    fn get<T: Element>(&self, buffer: Self::Of<T>) -> Vec<T>;
}

struct Host;

impl Place for Host {
    type Of<T: Element> = Vec<T>;

    fn put<T: Element>(&self, values: Vec<T>) -> Vec<T> {
        values
    }

    fn get<T: Element>(&self, buffer: Vec<T>) -> Vec<T> {
        buffer
    }
}

impl Place for Arc<CudaStream> {
    type Of<T: Element> = CudaSlice<T>;

    fn put<T: Element>(&self, values: Vec<T>) -> CudaSlice<T> {
        upload(self, &values)
    }

    fn get<T: Element>(&self, buffer: CudaSlice<T>) -> Vec<T> {
        download(&buffer)
    }
}

/// Bits that differ with `seed` and look random.
fn noise<T: Element>(seed: usize, len: usize) -> Vec<T> {
    let mut bytes = vec![0; len * size_of::<T>()];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytemuck::pod_collect_to_vec(&bytes)
}

/// Each call's text, and what its buffers held afterwards.
type Record<T> = Vec<(&'static str, Vec<T>)>;

/// Makes each call, on one buffer or on a pair.
macro_rules! record {
    ($place:ident; $($one:expr,)* ; $($two:expr,)*) => {
        vec![
            $((stringify!($one), $place.get($one.await.unwrap())),)*
            $((stringify!($two), {
                let (send, recv) = $two.await.unwrap();
                [$place.get(send), $place.get(recv)].concat()
            }),)*
        ]
    };
}

/// Blocks in reverse order, with gaps between them. Also returns a length that holds them.
fn scattered(size: usize, len: impl Fn(usize) -> usize) -> (Counts, usize) {
    let room = (0..size).map(&len).max().unwrap() + 1;
    let start = |rank| (size - 1 - rank) * room;
    (Counts::at((0..size).map(|rank| start(rank)..start(rank) + len(rank))), size * room)
}

async fn movements<T: Element>(comm: &mut Comm, place: &impl Place, block: usize) -> Record<T> {
    let (rank, size) = (comm.rank(), comm.size());
    let (root, all) = (size - 1, block * size);
    let send = |len| place.put(noise::<T>(rank, len));
    let recv = |len| place.put(noise::<T>(size + rank, len));
    let (counts, room) = scattered(size, |peer| peer * block);
    let (outgoing, sent) = scattered(size, |peer| (rank + 2 * peer) % 3 * block + peer);
    let (incoming, received) = scattered(size, |peer| (peer + 2 * rank) % 3 * block + rank);
    record!(place;
        comm.broadcast(send(block), root),
        comm.allgather_in_place(send(all)),
        comm.alltoall_in_place(send(all)),
        ;
        comm.allgather(send(block), recv(all)),
        comm.allgatherv(send(rank * block), recv(room), counts.clone()),
        comm.alltoall(send(all), recv(all)),
        comm.alltoallv(send(sent), outgoing, recv(received), incoming),
        comm.gather(send(block), recv(all), root),
        comm.gatherv(send(rank * block), recv(room), counts.clone(), 0),
        comm.scatter(send(all), recv(block), root),
        comm.scatterv(send(room), counts, recv(rank * block), 0),
    )
}

async fn reductions(comm: &mut Comm, place: &impl Place, block: usize, by: Reduce) -> Record<u64> {
    let (rank, size) = (comm.rank(), comm.size());
    let (root, all) = (size - 1, block * size);
    let send = |len| place.put(noise::<u64>(rank, len));
    let recv = |len| place.put(noise::<u64>(size + rank, len));
    let (counts, room) = scattered(size, |peer| peer * block);
    record!(place;
        comm.allreduce(send(all), by),
        comm.reduce(send(block), by, root),
        comm.reduce_scatter_in_place(send(all), by),
        comm.scan(send(block), by),
        comm.exclusive_scan(send(block), by),
        ;
        comm.allreduce_into(send(block), recv(block), by),
        comm.reduce_into(send(block), recv(block), by, 0),
        comm.reduce_scatter(send(all), recv(block), by),
        comm.reduce_scatterv(send(room), counts, recv(rank * block), by),
    )
}

fn assert_same<T: Element>(host: Record<T>, device: Record<T>, case: String) {
    for ((call, host), (_, device)) in host.iter().zip(&device) {
        let bytes = bytemuck::cast_slice::<T, u8>;
        assert!(bytes(host) == bytes(device), "{call} differs for {case}");
    }
}

async fn compare_collectives<T: Element>(comm: &mut Comm, stream: &Arc<CudaStream>, block: usize) {
    let host = movements::<T>(comm, &Host, block).await;
    assert_same(host, movements(comm, stream, block).await, format!("blocks of {block}"));
    // NCCL has the first, and not the second.
    for by in [Sum, BitXor] {
        let host = reductions(comm, &Host, block, by).await;
        assert_same(host, reductions(comm, stream, block, by).await, format!("{by} of {block}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_on_small_buffers() {
    jobs([1, 2, 3], "").run(async |mut comm| {
        let stream = gpu();
        for block in [0, 1, 1001] {
            compare_collectives::<[u8; 3]>(&mut comm, &stream, block).await;
        }
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_on_blocks_longer_than_the_scratch_for_them() {
    jobs([2], "").run(async |mut comm| {
        compare_collectives::<u64>(&mut comm, &gpu(), (2 << 20) + 77).await;
        comm.close().await.unwrap();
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
fn awkward<T: Element>(rank: usize) -> Vec<T> {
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
    noise(rank, 1 << 15).into_iter().chain((0..512).map(edge)).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn the_fold_kernel_gives_the_hosts_bits_for_every_type_and_operator() {
    jobs([3], "UNISONO_REPRODUCIBLE=1").run(async |mut comm| {
        let (stream, rank) = (gpu(), comm.rank());
        macro_rules! compare {
            ($($element:ty),*) => {$(
                let values = awkward::<$element>(rank);
                for by in OPERATORS {
                    compare_allreduce(&mut comm, &stream, &values, by).await;
                }
            )*};
        }
        compare!(F8E4M3, F8E5M2, f16, bf16, f32, f64, Complex<f32>, Complex<f64>);
        compare!(
            Located<f32>,
            Located<i32>,
            Located<u32>,
            Located<f64>,
            Located<i64>,
            Located<u64>
        );
        compare!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn nccl_is_told_the_right_type_and_operator() {
    // The ranks meet over UCX here, as they would between hosts.
    jobs([2], "UNISONO_TRANSPORT=ucx").run(async |mut comm| {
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
