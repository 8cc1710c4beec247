//! Transposes and halos against a reference, and tuning.

use common::arrays::{self, EXCHANGES, element, holds_box, is_same, part, part_with_halo};
use common::{ALL_LAYOUTS, assert_says, jobs};
use fastrand::Rng;
use unisono::pencil::{Effort, Exchange, Halo, Layout, Pencils, Plan};
use unisono::{Comm, Complex, Element, SharedBuf};

fn shared<T: Element>(comm: &Comm, values: &[T]) -> SharedBuf<T> {
    let mut buffer = comm.alloc(values.len()).unwrap();
    buffer.copy_from_slice(values);
    buffer
}

/// Each rank takes its own kind of buffer in some cases, and all a `SharedBuf` in the others.
fn kind_of_buffer(random: &mut Rng, rank: usize) -> u64 {
    (random.u64(..) * u64::from(random.bool())) >> (2 * rank) & 3
}

async fn check_transpose<T: Element, const N: usize>(
    comm: &mut Comm,
    random: &mut Rng,
    bytes: usize,
) {
    let rank = comm.rank();
    let [from, into] = arrays::transpose::<N>(random, bytes / size_of::<T>(), comm.size());
    let (plan, original) = (Plan::<T>::new(comm, &from, &into).unwrap(), part::<T, N>(&from, rank));
    assert_eq!([plan.input_len(), plan.output_len()], [original.len(), into.len(rank)]);
    let largest = (0..comm.size()).map(|it| from.len(it).max(into.len(it))).max().unwrap();
    for plan in EXCHANGES.map(|exchange| plan.clone().with_exchange(exchange)) {
        assert!(plan.scratch_bytes() <= (largest * size_of::<T>()).max(128 << 10), "{plan:?}");
        let mut output = vec![element::<T>(!1); plan.output_len() + 2];
        let (input, output) = match kind_of_buffer(random, rank) {
            2 => plan.run(comm, original.clone(), output).await.unwrap(),
            3 => (plan.run(comm, &original, &mut output).await.unwrap().0.clone(), output),
            _ => {
                let (input, output) = (shared(comm, &original), shared(comm, &output));
                let (input, output) = plan.run(comm, input, output).await.unwrap();
                (input.to_vec(), output.to_vec())
            }
        };
        assert!(is_same(&input, &original), "{plan:?} changed its input");
        assert!(is_same(&output[plan.output_len()..], &[element(!1); 2]), "{plan:?} overran");
        assert!(holds_box(&output, &into, rank), "{plan:?}\nfrom {from:?}\ninto {into:?}");
        let mut halo = arrays::cells(&into, rank, [false; N]).zip(&output).filter(|it| !it.0.1);
        assert!(halo.all(|it| is_same(&[*it.1], &[element(!1)])), "{plan:?} changed the halo");
    }
}

#[test]
fn transposes_between_random_layouts_agree_with_the_reference() {
    jobs([1, 2, 3, 6]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let random = &mut Rng::with_seed(comm.size() as u64);
        let comm = &mut comm;
        for bytes in [100, 500, 2000, 20_000, 100_000] {
            check_transpose::<u8, 3>(comm, random, bytes / 2).await;
            check_transpose::<u16, 2>(comm, random, bytes).await;
            check_transpose::<u16, 3>(comm, random, bytes).await;
            check_transpose::<f32, 3>(comm, random, bytes).await;
            check_transpose::<u64, 1>(comm, random, bytes).await;
            check_transpose::<Complex<f32>, 3>(comm, random, bytes).await;
            check_transpose::<[f32; 3], 3>(comm, random, 4 * bytes).await;
            check_transpose::<Complex<f64>, 2>(comm, random, 4 * bytes).await;
            check_transpose::<Complex<f64>, 3>(comm, random, 4 * bytes).await;
        }
        // Many chunks and rounds.
        check_transpose::<[u64; 4], 3>(comm, random, 8 << 20).await;
        check_transpose::<[u64; 4], 2>(comm, random, 8 << 20).await;
    });
}

async fn check_halo<T: Element, const N: usize>(
    comm: &mut Comm,
    random: &mut Rng,
    elements: usize,
) {
    let (rank, (layout, periodic)) =
        (comm.rank(), arrays::halo::<N>(random, elements, comm.size()));
    let (before, after) = (part::<T, N>(&layout, rank), part_with_halo(&layout, rank, periodic));
    for exchange in EXCHANGES {
        let halo = Halo::<T>::new(comm, &layout, periodic).unwrap().with_exchange(exchange);
        let filled = match kind_of_buffer(random, rank) {
            2 => halo.run(comm, before.clone()).await.unwrap(),
            3 => halo.run(comm, &mut before.clone()).await.unwrap().clone(),
            _ => halo.run(comm, shared(comm, &before)).await.unwrap().to_vec(),
        };
        assert!(is_same(&filled, &after), "{halo:?} on {layout:?}, periodic {periodic:?}");

        let mut array = before.clone();
        halo.start(comm, &array).finish(&mut array).await.unwrap();
        assert!(is_same(&array, &after), "{halo:?} apart on {layout:?}, periodic {periodic:?}");
    }
}

#[test]
fn halos_of_random_layouts_agree_with_the_reference() {
    jobs([1, 2, 4, 7]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let random = &mut Rng::with_seed(comm.size() as u64);
        for elements in [8, 30, 200, 1000, 5000] {
            check_halo::<u32, 1>(&mut comm, random, elements).await;
            check_halo::<u16, 2>(&mut comm, random, elements).await;
            check_halo::<f64, 3>(&mut comm, random, elements).await;
            check_halo::<[u64; 4], 3>(&mut comm, random, 4 * elements).await;
        }
    });
}

#[test]
fn at_every_effort_the_ranks_choose_alike_and_all_plans_work() {
    jobs([4]).variants([ALL_LAYOUTS[0], ALL_LAYOUTS[2]]).run(async |mut comm| {
        for effort in [Effort::Estimate, Effort::Measure, Effort::Patient, Effort::Exhaustive] {
            let tuning = Pencils::<u32, 3>::tuned(&mut comm, [9, 14, 11], effort, Comm::alloc);
            let pencils = tuning.await.unwrap();
            let all: Vec<String> = comm.allgather_value(&format!("{pencils:?}")).await.unwrap();
            assert!(all.iter().all(|choice| *choice == all[0]));
            for (from, into) in (0..9).map(|pair| (pair / 3, pair % 3)) {
                let input = part::<u32, 3>(&pencils.layouts()[from], comm.rank());
                let running =
                    pencils.plan(from, into).run(&mut comm, input, vec![0; pencils.buffer_len()]);
                assert!(holds_box(
                    &running.await.unwrap().1,
                    &pencils.layouts()[into],
                    comm.rank()
                ));
            }
        }
        let plan = Pencils::<u32, 2>::new(&comm, [8, 8]).unwrap().plan(0, 1).clone();
        let short = |comm: &Comm, len| comm.alloc(if comm.rank() == 2 { 1 << 58 } else { len });
        let error = plan.tuned(&mut comm, Effort::Patient, short).await.unwrap_err();
        assert_says(&error, &["allocating", "rank 2"]);
        comm.barrier().await.unwrap();
    });
}

#[test]
#[ignore = "needs 5 GB of memory and a release build"]
fn a_rank_may_have_more_than_two_to_the_31_elements() {
    jobs([2]).variants([ALL_LAYOUTS[0]]).run(async |mut comm| {
        let shape @ [nx, ny, nz] = [1700, 1601, 803];
        let x = Layout::from_boxes(shape, [[0..nx, 0..ny, 0..795], [0..nx, 0..ny, 795..nz]]);
        let z = Layout::from_boxes(shape, [[0..nx, 0..1590, 0..nz], [0..nx, 1590..ny, 0..nz]]);
        let (x, z) = (x.unwrap(), z.unwrap().with_order([2, 0, 1]).unwrap());
        let (rank, plan) = (comm.rank(), Plan::<u8>::new(&comm, &x, &z).unwrap());
        assert!(rank == 1 || plan.input_len().min(plan.output_len()) > 1 << 31);
        let (mut input, mut output) = (comm.alloc(x.len(rank)).unwrap(), vec![0; z.len(rank)]);
        let value = |[i, j, k]: [usize; 3]| (i + 7 * j + 13 * k) as u8;
        for (row, cells) in input.chunks_mut(nx).enumerate() {
            let [j, k] = [row % ny, x.boxes()[rank][2].start + row / ny];
            cells.iter_mut().enumerate().for_each(|(i, cell)| *cell = value([i, j, k]));
        }
        for exchange in [Exchange::Direct, Exchange::Pipelined, Exchange::Alltoall] {
            output.fill(0);
            let plan = plan.clone().with_exchange(exchange);
            (input, output) = plan.run(&mut comm, input, output).await.unwrap();
            for (row, cells) in output.chunks(nz).enumerate() {
                let [i, j] = [row % nx, z.boxes()[rank][1].start + row / nx];
                let is_right = |all, (k, &cell)| all & (cell == value([i, j, k]));
                assert!(cells.iter().enumerate().fold(true, is_right), "{plan:?}");
            }
        }
    });
}
