//! Every collective and form, at every length and root, on every kind of buffer.

use bytes::{Bytes, BytesMut};
use common::case::{Case, Form, Values};
use common::random::length;
use common::suites;
use common::{ALL_LAYOUTS, ALL_SIZES, jobs};
use strum::VariantArray;
use unisono::{Comm, Reduce};

use crate::check::{Fold, Kind, Sums};

const MIB: usize = 1 << 20;

#[test]
fn short_buffers_at_every_root() {
    jobs(ALL_SIZES).variants(ALL_LAYOUTS).run(async |mut comm| {
        let cases = suites::short_at_every_root(comm.size());
        Sums::new().check_all(&mut comm, cases).await;
    });
}

/// The lengths are random, so that they fall on both sides of each switch wherever it is set.
#[test]
fn lengths_of_every_magnitude() {
    jobs(ALL_SIZES).variants(ALL_LAYOUTS).run(async |mut comm| {
        Sums::new().sweep(&mut comm, &suites::MAGNITUDES, 0).await;
    });
}

#[test]
fn buffers_longer_than_the_rings_in_shared_memory() {
    jobs([2, 3]).run(async |mut comm| Sums::new().sweep(&mut comm, &[5 * MIB, 7 * MIB], 0).await);
}

#[test]
fn each_kind_of_buffer_on_all_ranks() {
    jobs([2, 3]).run(async |mut comm| {
        let (sums, size) = (Sums::new(), comm.size());
        for (seed, &kind) in Kind::VARIANTS.iter().enumerate() {
            for &form in Form::ALL {
                for [low, high] in [[1, 500], [10_000, 100_000]] {
                    let len = form.block_for(length((form, seed), low, high), size);
                    sums.check_on(kind, &mut comm, Case::new(form, size, len, seed)).await;
                }
            }
        }
    });
}

#[test]
fn bytes_and_arrays_are_buffers() {
    jobs([3]).run(async |mut comm| {
        let (rank, values) = (comm.rank(), Values::new(|random| random as u8));
        let fold = Fold::pairwise(Reduce::Sum, u8::wrapping_add);
        for &form in Form::ALL {
            let case = Case::new(form, 3, length(form, 1, 100_000), 0);
            let [send, recv] = case.inputs(rank, &values);
            let (send, recv) = (Bytes::from(send), BytesMut::from(&recv[..]));
            let found = case.call(&mut comm, send, recv, fold.operator.clone()).await;
            fold.compare(rank, case, &values, found, Kind::Vec);
        }
        let mut ranks = [9; 3];
        comm.allgather(&[rank], &mut ranks).await.unwrap();
        assert_eq!(ranks, [0, 1, 2]);
    });
}

/// A rank with nothing to send or receive must neither leave early nor stay behind.
#[test]
fn sparse_counts_keep_ranks_in_step() {
    jobs([2, 5]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let cases = suites::sparse(comm.size());
        Sums::new().check_all(&mut comm, cases).await;
    });
}

/// Those who only send may run ahead, and must not overwrite what a slow reader has yet to take.
#[test]
fn a_long_run_of_one_way_collectives_reaches_a_slow_rank() {
    jobs([3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let sums = Sums::new();
        for (form, slow) in [(Form::Broadcast, 2), (Form::Gather, 0), (Form::Reduce, 0)] {
            for seed in 0..150 {
                if comm.rank() == slow && seed % 75 == 0 {
                    std::thread::sleep(std::time::Duration::from_millis(30));
                }
                let case = Case { form, size: 3, root: 0, len: length(seed, 1, 500), seed };
                sums.check_on(Kind::Slice, &mut comm, case).await;
            }
        }
    });
}

/// A rank that is late leaves a file before it calls. Whoever must wait for it then sees the file.
#[test]
fn barrier_fanin_and_fanout_wait_for_whom_they_should() {
    let linear = "UNISONO_ALGORITHMS=fanin=linear;fanout=linear";
    jobs([1, 2, 5]).variants(ALL_LAYOUTS.into_iter().chain([linear])).run(async |mut comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let (folder, _kept) = common::shared_folder(&mut comm).await;
        for late in 0..size {
            let barrier: fn(&mut Comm, usize) -> _ = |comm, _| comm.barrier();
            let other = (late + 1 + size / 2) % size;
            let calls = [
                ("barrier", barrier, 0, true),
                ("fanin", Comm::fanin, other, rank == other),
                ("fanout", Comm::fanout, late, true),
            ];
            for (name, call, root, must_wait) in calls {
                let sign = folder.join(format!("{name}-{late}"));
                if rank == late {
                    std::thread::sleep(std::time::Duration::from_millis(15));
                    std::fs::write(&sign, "").unwrap();
                }
                call(&mut comm, root).await.unwrap();
                assert!(!must_wait || sign.exists(), "{name} did not wait for rank {late}");
            }
        }
        comm.barrier().await.unwrap();
    });
}
