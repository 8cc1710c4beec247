//! Transposes and halos on device memory, against the reference of the host's tests.

use common::arrays::{
    self as reference, EXCHANGES, element, holds_box, is_same, part, part_with_halo, wave,
};
use common::assert_says;
use fastrand::Rng;
use unisono::codec::{Codec, FixedRate, Floats};
use unisono::cuda::cudarc::driver::CudaSlice;
use unisono::pencil::{Effort, Halo, Layout, Pencils, Plan};
use unisono::{Comm, Complex, Element, Error};

use crate::{
    NATIVE, NATIVE_BETWEEN_HOSTS, NCCL, assert_forced_path, download, gpu, jobs_with, upload,
};

/// A copy that other processes can map, or else one from cudarc's pool. It is never empty.
fn on_gpu<T: Element>(comm: &Comm, values: &[T], is_mappable: bool) -> CudaSlice<T> {
    let pooled = upload(&gpu(), &[values, &[element(!1)]].concat());
    if !is_mappable {
        return pooled;
    }
    let mut mappable = comm.alloc_device(&gpu(), pooled.len()).unwrap();
    gpu().memcpy_dtod(&pooled, &mut mappable).unwrap();
    mappable
}

/// The values before the one that `on_gpu` added, which must be as it was.
fn on_host<T: Element>(slice: &CudaSlice<T>) -> Vec<T> {
    let mut values = download(slice);
    assert!(is_same(&[values.pop().unwrap()], &[element(!1)]), "a write went past the array");
    values
}

async fn check_transpose<T: Element, const N: usize>(
    comm: &mut Comm,
    random: &mut Rng,
    bytes: usize,
) {
    let (rank, size) = (comm.rank(), comm.size());
    let [from, into] = reference::transpose::<N>(random, bytes / size_of::<T>(), size);
    let original = part::<T, N>(&from, rank);
    let largest =
        (0..size).map(|it| from.len(it).max(into.len(it))).max().unwrap() * size_of::<T>();
    for exchange in EXCHANGES.into_iter().take(if size == 1 { 1 } else { 3 }) {
        let plan = Plan::<T>::new(comm, &from, &into).unwrap().with_exchange(exchange);
        assert!(plan.device_scratch_bytes() <= largest + size * (256 << 10));
        let (is_mappable, is_borrowed) = (random.usize(..4) > 0, random.usize(..4) == 0);
        let mut input = on_gpu(comm, &original, is_mappable);
        let mut output = on_gpu(comm, &vec![T::zeroed(); plan.output_len()], is_mappable);
        let mut completion = None;
        match is_borrowed {
            true => completion = Some(plan.run(comm, &input, &mut output).enqueued().unwrap().1),
            false => (input, output) = plan.run(comm, input, output).await.unwrap(),
        }
        assert!(
            holds_box(&on_host(&output), &into, rank),
            "{plan:?}\nfrom {from:?}\ninto {into:?}"
        );
        assert!(is_same(&on_host(&input), &original), "{plan:?} changed its input");
        futures::future::OptionFuture::from(completion).await.transpose().unwrap();
    }
}

async fn check_transposes(comm: &mut Comm, seed: u64, bytes: usize) {
    let random = &mut Rng::with_seed(seed);
    check_transpose::<u8, 3>(comm, random, bytes / 4).await;
    check_transpose::<u16, 2>(comm, random, bytes / 2).await;
    check_transpose::<u16, 3>(comm, random, bytes / 2).await;
    check_transpose::<f32, 3>(comm, random, bytes).await;
    check_transpose::<Complex<f32>, 3>(comm, random, bytes).await;
    check_transpose::<[f32; 3], 3>(comm, random, bytes).await;
    check_transpose::<Complex<f64>, 3>(comm, random, bytes).await;
    check_transpose::<[u64; 4], 2>(comm, random, bytes).await;
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_of_permutes_agree_with_the_reference() {
    jobs_with([1], [NATIVE]).run(async |mut comm| {
        for seed in 0..12 {
            check_transposes(&mut comm, seed, if seed < 2 { 5000 } else { 4 << 20 }).await;
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn transposes_agree_with_the_reference() {
    jobs_with([3], [NATIVE, NATIVE_BETWEEN_HOSTS, NCCL]).run(async |mut comm| {
        check_transposes(&mut comm, 1, 2000).await;
        check_transposes(&mut comm, 2, 8 << 20).await;
        assert_forced_path(&comm);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_in_one_process_transpose_too() {
    jobs_with([1], [NATIVE]).run_each(|| {
        std::thread::scope(|scope| {
            for mut comm in Comm::local(4).unwrap() {
                scope.spawn(move || common::block_on(check_transposes(&mut comm, 3, 2 << 20)));
            }
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn halos_agree_with_the_reference() {
    jobs_with([1, 3], [NATIVE, NATIVE_BETWEEN_HOSTS, NCCL]).run(async |mut comm| {
        let (rank, random) = (comm.rank(), &mut Rng::with_seed(4));
        for (index, elements) in [30, 200, 5000, 200_000].repeat(3).into_iter().enumerate() {
            let (layout, periodic) = reference::halo::<3>(random, elements, comm.size());
            let halo =
                Halo::new(&comm, &layout, periodic).unwrap().with_exchange(EXCHANGES[index % 3]);
            let mut array = on_gpu(&comm, &part::<f64, 3>(&layout, rank), true);
            match random.usize(..4) {
                0 => drop(halo.run(&mut comm, &mut array).await.unwrap()),
                _ => array = halo.run(&mut comm, array).await.unwrap(),
            }
            let expected = part_with_halo(&layout, rank, periodic);
            assert!(is_same(&on_host(&array), &expected), "{halo:?} on {layout:?}");
        }
    });
}

/// Rank 0 sends rank 1 a short run, which is one chunk.
async fn check_codec<T: Floats>(comm: &mut Comm, bits: usize, value: impl Fn(f64) -> T) {
    let (rank, codec) = (comm.rank(), FixedRate::new(bits).unwrap());
    let mut values = Vec::from_iter((0..1001).map(|it| value((it as f64).sin() * 1e3)));
    values[40] = value(f64::INFINITY);
    values[96..160].fill(value(0.0));
    let [from, into] = [[0..1001, 0..0], [0..0, 0..1001]]
        .map(|boxes| Layout::from_boxes([1001], boxes.map(|it| [it])).unwrap());
    let plan = Plan::new(comm, &from, &into).unwrap().with_codec(codec);
    let [input, output] = [(); 2].map(|()| on_gpu(comm, &values, false));
    let (_, output) = plan.run(comm, input, output).await.unwrap();

    let mut code = vec![0; Codec::<T>::length(&codec, values.len()).bound()];
    codec.encode(&values, &mut code);
    codec.decode(&code, &mut values).unwrap();
    // Processors differ in the bits of a NaN.
    let words = |values: &[T]| {
        let words = bytemuck::cast_slice::<T, u32>(values).iter();
        Vec::from_iter(words.map(|&word| if f32::from_bits(word).is_nan() { !0 } else { word }))
    };
    assert!(rank == 0 || words(&on_host(&output)) == words(&values), "{bits} bits");
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_of_the_fixed_rate_codec_agree_with_the_host() {
    check_codecs(NATIVE);
}

#[test]
#[ignore = "needs a GPU"]
fn codes_pass_through_nccl() {
    check_codecs(NCCL);
}

fn check_codecs(path: &str) {
    jobs_with([2], [&format!("{path} UNISONO_HOST={{rank}}")]).run(async |mut comm| {
        for bits in [2, 11, 24] {
            check_codec(&mut comm, bits, |it| it as f32).await;
            check_codec(&mut comm, bits + 8, |it| Complex::new(it, it / 3.0)).await;
        }
        let [x, _, z] = Layout::pencils([70, 60, 50], 2).unwrap();
        let plan = Plan::new(&comm, &x, &z).unwrap().with_codec(FixedRate::new(12).unwrap());
        let [input, output] = [&x, &z].map(|it| Vec::from_iter(wave(it, comm.rank())));
        let buffers =
            (on_gpu(&comm, &input, false), on_gpu(&comm, &vec![9.0; output.len()], false));
        let (_, arrived) = plan.run(&mut comm, buffers.0, buffers.1).await.unwrap();
        let errors =
            on_host(&arrived).into_iter().zip(output).map(|(it, exact)| (it - exact).abs());
        assert!((1e-5..=1.0 / 4094.0).contains(&errors.max_by(f64::total_cmp).unwrap()));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_kernel_that_tuning_tries_runs_and_bad_calls_are_refused() {
    jobs_with([2], [NATIVE]).run(async |mut comm| {
        let (rank, allocate) = (comm.rank(), |comm: &Comm, len| comm.alloc_device(&gpu(), len));
        let tuning = Pencils::<u16, 2>::tuned(&mut comm, [1000, 802], Effort::Exhaustive, allocate);
        let pencils = tuning.await.unwrap();
        let ([x, y], plan) = (pencils.layouts(), pencils.plan(0, 1));
        let [input, output] = [(); 2].map(|()| on_gpu(&comm, &part::<u16, 2>(x, rank), true));
        let (input, output) = plan.run(&mut comm, input, output).await.unwrap();
        assert!(holds_box(&on_host(&output), y, rank));

        let error = plan.run(&mut comm, &input, vec![0; y.len(rank)]).await.unwrap_err();
        assert_says(&error, &["one buffer is on a GPU"]);
        let error = match rank {
            0 => plan.run(&mut comm, input, output).await.unwrap_err(),
            _ => plan.run(&mut comm, download(&input), download(&output)).await.unwrap_err(),
        };
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_array_may_have_more_than_two_to_the_32_elements() {
    jobs_with([1], [NATIVE]).run(async |mut comm| {
        // More tiles along one axis than a grid has blocks along its second or third.
        let shape @ [short, long] = [251, 17_200_001];
        let [x, y] = Layout::pencils(shape, 1).unwrap();
        let value = |column: usize, row: usize| (column + 3 * (row % 1009)) as u8;
        let period = Vec::from_iter((0..1009 * short).map(|at| value(at % short, at / short)));
        let (period, mut input) =
            (upload(&gpu(), &period), gpu().alloc_zeros::<u8>(x.len(0)).unwrap());
        for start in (0..input.len()).step_by(period.len()) {
            let len = period.len().min(input.len() - start);
            gpu()
                .memcpy_dtod(&period.slice(..len), &mut input.slice_mut(start..start + len))
                .unwrap();
        }
        let (plan, output) =
            (Plan::new(&comm, &x, &y).unwrap(), gpu().alloc_zeros(y.len(0)).unwrap());
        let (_, output) = plan.run(&mut comm, input, output).await.unwrap();
        for column in [0, 125, 250] {
            let actual =
                gpu().clone_dtoh(&output.slice(column * long..(column + 1) * long)).unwrap();
            assert!(actual.into_iter().eq((0..long).map(|row| value(column, row))));
        }
    });
}
