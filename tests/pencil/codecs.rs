//! Codecs by themselves, and in plans.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use common::arrays::{self, holds_box, is_same, part, wave};
use common::{ALL_LAYOUTS, assert_says, jobs};
use fastrand::Rng;
use unisono::codec::{Codec, Corrupt, FixedRate, Length};
use unisono::pencil::{Halo, Layout, Plan};
use unisono::{Complex, Element};

/// The values as they arrive, and the length of their code. A code need not be aligned.
fn round_trip<T: Element>(codec: impl Codec<T>, values: &[T]) -> (Vec<T>, usize) {
    let length = codec.length(values.len());
    let (mut room, mut arrived) = (vec![0xAA; 1 + length.bound()], vec![T::zeroed(); values.len()]);
    let len = codec.encode(values, &mut room[1..]);
    assert!(matches!(length, Length::AtMost(_)) || length == Length::Exactly(len));
    if !values.is_empty() {
        assert_eq!(codec.decode(&room[1..len], &mut arrived), Err(Corrupt));
    }
    codec.decode(&room[1..][..len], &mut arrived).unwrap();
    (arrived, len)
}

fn worst(left: &[f64], right: &[f64]) -> f64 {
    assert!(left.len() == right.len() && left.iter().all(|it| it.is_finite()));
    left.iter().zip(right).map(|(left, right)| (left - right).abs()).fold(0.0, f64::max)
}

#[test]
fn a_fixed_rate_keeps_its_bound_at_any_magnitude() {
    let random = &mut Rng::with_seed(5);
    for bits in 2..=32 {
        for scale in [0.0, 1e-310, 1.0, f64::MAX] {
            let count = random.usize(0..100);
            let values = Vec::from_iter((0..count).map(|_| (2.0 * random.f64() - 1.0) * scale));
            let (arrived, _) = round_trip(FixedRate::new(bits).unwrap(), &values);
            let bound = scale / ((1_u64 << bits) - 2) as f64 * 1.001 + 1e-323;
            assert!(worst(&arrived, &values) <= bound, "{bits} bits at {scale}");
        }
    }
    let mut values = [Complex::new(1.0_f32, -1.0); 20];
    values[3].im = f32::INFINITY;
    let (arrived, len) = round_trip(FixedRate::new(8).unwrap(), &values);
    assert!(arrived[..16].iter().all(|it| it.re.is_nan()) && arrived[16..] == values[16..]);
    assert_eq!(len, 2 * 36);
    assert_says(FixedRate::new(33).unwrap_err(), &["2 to 32"]);
}

#[cfg(feature = "compression")]
#[test]
fn lz4_and_zfp_keep_their_error_bounds() {
    use unisono::codec::{Lz4, Zfp};
    for count in [0, 1, 5, 1024, 2500] {
        let noise = Vec::from_iter((0..count).map(arrays::element::<Complex<f64>>));
        assert!(is_same(&round_trip(Zfp::lossless(), &noise).0, &noise));
        assert!(is_same(&round_trip(Lz4, &noise).0, &noise));
        let noise = Vec::from_iter((0..count).map(arrays::element::<f32>));
        assert!(is_same(&round_trip(Zfp::lossless(), &noise).0, &noise));
    }
    assert!(round_trip(Lz4, &[7_u16; 4000]).1 < 100);

    let mut smooth = Vec::from_iter(wave(&Layout::bricks([5000], 1).unwrap(), 0));
    for (codec, error) in
        [(Zfp::rate(16.0), 1e-3), (Zfp::precision(16), 1e-3), (Zfp::accuracy(1e-4), 1e-4)]
    {
        let (arrived, len) = round_trip(codec.unwrap(), &smooth);
        assert!(
            (1e-12..=error).contains(&worst(&arrived, &smooth)) && len < 2 * 5000 + 100,
            "{len}"
        );
    }
    smooth[9] = f64::NEG_INFINITY;
    assert_eq!(round_trip(Zfp::rate(8.0).unwrap(), &smooth).0[..1024], smooth[..1024]);
    let largest = [f32::MAX, f32::MIN, f32::MAX, f32::MAX, 0.0, f32::MAX, 1.0, f32::MIN];
    for bits in 4..32 {
        let (arrived, _) = round_trip(Zfp::rate(bits.into()).unwrap(), &largest);
        assert!(arrived.iter().all(|it| it.is_finite()), "{bits} bits: {arrived:?}");
    }
    for refused in [Zfp::rate(f64::NAN), Zfp::precision(0), Zfp::accuracy(0.0)] {
        assert_says(refused.unwrap_err(), &["Zfp has no mode"]);
    }
}

/// Drops trailing zeros, and counts the codes that it has decoded.
struct Trimming(Arc<AtomicUsize>);

impl std::fmt::Debug for Trimming {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Trimming")
    }
}

impl Codec<u64> for Trimming {
    fn length(&self, count: usize) -> Length {
        Length::AtMost(8 * count)
    }

    fn encode(&self, values: &[u64], code: &mut [u8]) -> usize {
        let kept = &values[..values.iter().rposition(|&it| it != 0).map_or(0, |last| last + 1)];
        code[..8 * kept.len()].copy_from_slice(bytemuck::cast_slice(kept));
        8 * kept.len()
    }

    fn decode(&self, code: &[u8], values: &mut [u64]) -> Result<(), Corrupt> {
        self.0.fetch_add(1, Relaxed);
        values.fill(0);
        bytemuck::cast_slice_mut(values)[..code.len()].copy_from_slice(code);
        Ok(())
    }
}

#[test]
fn only_chunks_that_leave_a_host_and_shrink_are_sent_compressed() {
    jobs([3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (rank, decoded) = (comm.rank(), Arc::new(AtomicUsize::new(0)));
        let [x, _, z] = Layout::pencils([70, 60, 50], 3).unwrap();
        let plan = Plan::new(&comm, &x, &z).unwrap().with_codec(Trimming(decoded.clone()));
        let running = plan.run(&mut comm, part::<u64, 3>(&x, rank), vec![0; plan.output_len()]);
        let (mut input, output) = running.await.unwrap();
        assert!(holds_box(&output, &z, rank) && decoded.load(Relaxed) == 0);

        let sparse = |[x, y, z]: [usize; 3]| u64::from(x % 9 == 0 && z % 2 == 0) * y as u64;
        input.iter_mut().zip(x.points(rank)).for_each(|(cell, point)| *cell = sparse(point));
        let (_, output) = plan.run(&mut comm, input, output).await.unwrap();
        assert!(z.points(rank).map(sparse).eq(output));
        assert_eq!(decoded.load(Relaxed) > 0, std::env::var_os("UNISONO_HOST").is_some());

        let random = &mut Rng::with_seed(6);
        for _ in 0..10 {
            let (layout, periodic) = arrays::halo::<3>(random, 2000, 3);
            let halo =
                Halo::new(&comm, &layout, periodic).unwrap().with_codec(Trimming(decoded.clone()));
            let filled = halo.run(&mut comm, part::<u64, 3>(&layout, rank)).await.unwrap();
            assert!(is_same(&filled, &arrays::part_with_halo(&layout, rank, periodic)));
        }
    });
}

/// Compresses nothing, and counts the calls of `length`.
#[derive(Debug)]
struct Counting(Arc<AtomicUsize>);

impl Codec<u64> for Counting {
    fn length(&self, count: usize) -> Length {
        self.0.fetch_add(1, Relaxed);
        Length::Exactly(8 * count)
    }

    fn encode(&self, _: &[u64], _: &mut [u8]) -> usize {
        unreachable!("the code would be no shorter")
    }

    fn decode(&self, _: &[u8], _: &mut [u64]) -> Result<(), Corrupt> {
        unreachable!("nothing was encoded")
    }
}

/// The engine would ask under its lock, where no code of the user's may run.
#[test]
fn a_running_halo_exchange_does_not_ask_the_codec_for_lengths() {
    jobs([4]).variants([ALL_LAYOUTS[2]]).run(async |mut comm| {
        // A face takes several chunks, and `start` cuts it at other places than `run`.
        let layout = Layout::slabs([12, 100, 100], 0, 4).unwrap().with_halo([1; 3]).unwrap();
        let (calls, periodic) = (Arc::new(AtomicUsize::new(0)), [true, false, false]);
        let halo = Halo::new(&comm, &layout, periodic).unwrap().with_codec(Counting(calls.clone()));
        let (before, mut array) = (calls.load(Relaxed), part::<u64, 3>(&layout, comm.rank()));
        halo.start(&mut comm, &array).finish(&mut array).await.unwrap();
        assert!(is_same(&array, &arrays::part_with_halo(&layout, comm.rank(), periodic)));
        halo.run(&mut comm, array).await.unwrap();
        assert_eq!(calls.load(Relaxed), before);
    });
}

#[test]
fn a_lossy_codec_changes_only_what_comes_from_another_host() {
    jobs([4]).variants([ALL_LAYOUTS[2]]).run(async |mut comm| {
        let [x, _, z] = Layout::pencils_on_grid([70, 60, 50], [1, 1, 4]).unwrap();
        let (rank, plain) = (comm.rank(), Plan::new(&comm, &x, &z).unwrap());
        let plan = plain.clone().with_codec(FixedRate::new(12).unwrap());
        assert!(plan.scratch_bytes() <= 8 * x.len(3));
        let running = plan.run(&mut comm, Vec::from_iter(wave(&x, rank)), vec![0.0; z.len(rank)]);
        let ((input, output), exact) = (running.await.unwrap(), Vec::from_iter(wave(&z, rank)));
        assert!((1e-5..=1.0 / 4094.0).contains(&worst(&output, &exact)));
        let is_near = |point| [rank, rank ^ 1].iter().any(|&it| x.position(it, point).is_some());
        assert!(z.points(rank).enumerate().all(|(at, it)| !is_near(it) || output[at] == exact[at]));

        let other = plain.with_codec(FixedRate::new(12 + rank % 2).unwrap());
        assert_says(other.run(&mut comm, input, output).await.unwrap_err(), &["ranks disagree"]);
    });
}

#[test]
fn a_plan_with_a_codec_is_refused_in_a_team_on_other_hosts() {
    jobs([4]).variants([ALL_LAYOUTS[2]]).run(async |mut comm| {
        let (host, place) = (comm.rank() as u32 / 2, comm.rank() as u32 % 2);
        let near = comm.split(host, place).await.unwrap();
        let mut far = comm.split(host ^ place, place).await.unwrap();
        let [x, y] = Layout::pencils([4, 4], 2).unwrap();
        let plan = Plan::new(&near, &x, &y).unwrap().with_codec(Trimming(Arc::default()));
        let error = plan.run(&mut far, vec![0; 8], vec![0; 8]).await.unwrap_err();
        assert_says(&error, &["on the wrong host"]);
        comm.barrier().await.unwrap();
    });
}

#[cfg(feature = "compression")]
#[test]
fn lz4_and_zfp_work_in_plans_on_smooth_values_and_on_noise() {
    use unisono::codec::{Lz4, Zfp};
    jobs([3]).variants([ALL_LAYOUTS[2]]).run(async |mut comm| {
        let (rank, [x, _, z]) = (comm.rank(), Layout::pencils([40, 30, 50], 3).unwrap());
        let plain = Plan::<f64>::new(&comm, &x, &z).unwrap();
        let ([smooth, exact], noise) =
            ([&x, &z].map(|it| Vec::from_iter(wave(it, rank))), part(&x, rank));
        let mut output = vec![0.0; z.len(rank)];
        for plan in [plain.clone().with_codec(Lz4), plain.clone().with_codec(Zfp::lossless())] {
            assert!(plan.scratch_bytes() <= 8 * x.len(2).max(z.len(2)));
            plan.run(&mut comm, &noise, &mut output).await.unwrap();
            assert!(holds_box(&output, &z, rank), "{plan:?}");
            plan.run(&mut comm, &smooth, &mut output).await.unwrap();
            assert!(is_same(&output, &exact), "{plan:?}");
        }
        let lossy = plain.with_codec(Zfp::accuracy(1e-4).unwrap());
        lossy.run(&mut comm, &smooth, &mut output).await.unwrap();
        assert!((1e-12..=1e-4).contains(&worst(&output, &exact)));
    });
}
