//! Gradients between simulated hosts.

use common::jobs;
use unisono::train::{Compression, Options, Traffic};
use unisono::{Error, f16};

use crate::gradients::{means, register};
use crate::{assert_close, noise, on_hosts};

const BOTH: [Compression; 2] = [Compression::Bf16, Compression::Int8];
const LENGTHS: [usize; 3] = [6000, 0, 1];

fn options(compression: Compression) -> Options {
    Options::default().bucket_bytes(0).compression(compression)
}

#[test]
fn a_team_splits_by_host() {
    let members = on_hosts("abacb", async |mut comm| {
        comm.split_by_host().await.unwrap().allgather_value(&comm.rank()).await.unwrap()
    });
    assert_eq!(members, [&[0, 2][..], &[1, 4], &[0, 2], &[3], &[1, 4]]);
}

/// Each rank's mean of the longest parameter, and its traffic.
fn one_step(hosts: &str, options: Options) -> (Vec<Vec<f32>>, Vec<Traffic>) {
    let results = on_hosts(hosts, async move |mut comm| {
        let mut gradients = register(&mut comm, &LENGTHS, options).await;
        gradients.hand_over(2, &[1.0]).unwrap();
        gradients.hand_over(0, &noise(comm.rank() as u64, LENGTHS[0])).unwrap();
        (means(&mut gradients).await.unwrap().pop().unwrap().1, gradients.traffic())
    });
    results.into_iter().unzip()
}

#[test]
fn all_ranks_get_the_same_bits_for_fewer_bytes() {
    for (hosts, count) in [("ab", 2), ("aabb", 2), ("abacbaa", 3)] {
        let exact = one_step(hosts, Options::default()).0.remove(0);
        for (compression, tolerance, ratio) in [(BOTH[0], 0.008, 0.5), (BOTH[1], 0.008, 0.256)] {
            let (means, traffic) = one_step(hosts, options(compression));
            assert!(means.iter().all(|mean| *mean == means[0]) && means[0] != exact);
            assert_close(&means[0], &exact, tolerance);
            let shards = one_step(hosts, options(compression).sharded(true)).0;
            assert_close(&shards.concat(), &exact, tolerance);

            let uncompressed: u64 = traffic.iter().map(|it| it.uncompressed).sum();
            assert_eq!(uncompressed, 2 * (count - 1) * 6001 * 4);
            let sent: u64 = traffic.iter().map(|it| it.sent).sum();
            assert_close(&[sent as f32 / uncompressed as f32], &[ratio], 0.002);
        }
    }
}

#[test]
fn one_host_rounds_nothing() {
    assert_eq!(one_step("aaa", options(Compression::Int8)), one_step("aaa", Options::default()));
}

#[test]
fn error_feedback_delivers_what_is_too_small_for_a_step_and_forgets_an_overflow() {
    on_hosts("aab", async |mut comm| {
        let mut gradients = register(&mut comm, &[4], options(Compression::Int8)).await;
        gradients.hand_over(0, &[f16::INFINITY; 4]).unwrap();
        assert!(means(&mut gradients).await.unwrap()[0].1.iter().all(|it| it.is_nan()));

        // A step of the code is 1/127, so these small values would always round to zero.
        let (gradient, mut total) = ([1.0, 0.001, -0.002, 1.0], [0.0; 4]);
        for _ in 0..100 {
            gradients.hand_over(0, &gradient.map(f16::from_f32)).unwrap();
            let mean = means(&mut gradients).await.unwrap().remove(0).1;
            total.iter_mut().zip(mean).for_each(|(total, mean)| *total += mean.to_f32());
        }
        assert_close(&total, &gradient.map(|it| 100.0 * it), 0.01);
    });
}

/// The lost rank gets no block of a bucket, so it is in no team that spans the hosts.
#[test]
fn every_survivor_names_a_lost_rank() {
    let body = common::on_tokio(async |mut comm| {
        let mut gradients = register::<f32>(&mut comm, &LENGTHS, options(BOTH[1])).await;
        means(&mut gradients).await.unwrap();
        comm.barrier().await.unwrap();
        if comm.rank() == 1 {
            // Only once the others have left the barrier.
            for peer in [0, 2] {
                comm.recv(vec![0_u8], peer, 0).await.unwrap();
            }
            std::process::exit(0);
        }
        drop(comm.send(vec![0_u8], 1, 0));
        let error = means(&mut gradients).await.unwrap_err();
        assert!(matches!(error, Error::PeerLost { rank: 1, .. }), "{error}");
        assert_eq!(comm.shrink().await.unwrap().size(), 2);
    });
    jobs([3]).variants(["UNISONO_HOST={pair} UCX_TLS=^sm"]).run_each(body);
}

#[test]
fn an_outlier_step_does_not_spoil_the_next() {
    const LEN: usize = 3000;
    for hosts in ["ab", "aabc"] {
        on_hosts(hosts, async |mut comm| {
            let (rank, size) = (comm.rank() as u64, comm.size() as u64);
            // The second half of an ordinary gradient is zero, as that of an embedding may be.
            let ordinary = |rank| [noise(rank, LEN / 2), vec![0.0; LEN / 2]].concat();
            let all = Vec::from_iter((0..size).map(ordinary));
            let mean = |index| all.iter().map(|it: &Vec<f32>| it[index] / size as f32).sum();
            let exact: Vec<f32> = (0..LEN).map(mean).collect();
            for compression in BOTH {
                let mut gradients = register(&mut comm, &[LEN], options(compression)).await;
                for (scale, first, is_dropped, is_on_one_rank) in [
                    (1e6, f32::INFINITY, true, false),
                    (1e6, f32::NAN, false, true),
                    (1e6, 0.0, false, false),
                    (1e30, 0.0, true, true),
                    (30.0, 0.0, false, false),
                ] {
                    let scale = if is_on_one_rank && rank > 0 { 1.0 } else { scale };
                    let mut outlier = noise(99 + rank, LEN);
                    outlier.iter_mut().for_each(|value| *value *= scale);
                    outlier[0] = first;
                    gradients.hand_over(0, &outlier).unwrap();
                    let mut buckets = gradients.finish().unwrap();
                    if !is_dropped {
                        buckets.clip(1.0).await.unwrap();
                    }
                    drop(buckets);

                    gradients.hand_over(0, &ordinary(rank)).unwrap();
                    assert_close(&means(&mut gradients).await.unwrap()[0].1, &exact, 0.02);
                }
            }
        });
    }
}
