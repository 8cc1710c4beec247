//! Layouts, and the errors of those that make no sense.

use common::arrays;
use common::{BOTH_TRANSPORTS, assert_says, jobs};
use fastrand::Rng;
use unisono::pencil::{Halo, Layout, Pencils, Plan};
use unisono::{Comm, Error};

#[test]
fn pencils_have_the_usual_orders_and_owners() {
    let [x, y, z] = Layout::pencils_on_grid([3, 2, 2], [1, 2, 1]).unwrap();
    let values = |layout: &Layout<3>, rank| {
        Vec::from_iter(layout.points(rank).map(|[x, y, z]| x + 3 * y + 6 * z))
    };
    assert_eq!([values(&x, 0), values(&x, 1)], [[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]]);
    assert_eq!([values(&y, 0), values(&z, 0)], [[0, 3, 6, 9], [0, 6, 3, 9]]);
    assert_eq!(values(&y, 1), [1, 4, 7, 10, 2, 5, 8, 11]);
    assert_eq!(values(&z, 1), [1, 7, 2, 8, 4, 10, 5, 11]);
    let [x, ..] = Layout::pencils_on_grid([4, 4, 6], [1, 2, 3]).unwrap();
    assert_eq!(x.boxes()[4], [0..4, 2..4, 2..4]);
}

#[test]
fn chosen_grids_suit_the_shape() {
    let first = |shape, ranks| Layout::pencils(shape, ranks).unwrap()[0].extents(0);
    assert_eq!(first([64, 64, 64], 8), [64, 64, 8]);
    assert_eq!(first([64, 64, 1], 8), [64, 8, 1]);
    assert_eq!(first([16, 16, 16], 256), [16, 1, 1]);
    assert_eq!(Layout::bricks([64, 64, 64], 8).unwrap().extents(0), [32; 3]);
    assert_eq!(Layout::bricks([600, 10], 6).unwrap().extents(0), [100, 10]);
    assert_eq!(Layout::slabs([6, 10], 0, 3).unwrap().extents(0), [2, 10]);
}

#[test]
fn points_and_positions_are_those_of_the_reference() {
    let random = &mut Rng::with_seed(3);
    for _ in 0..100 {
        let (layout, _) = arrays::halo::<3>(random, 200, 3);
        let [nx, ny, _] = layout.shape();
        let cells = arrays::cells(&layout, 1, [false; 3]).enumerate().filter(|(_, cell)| cell.1);
        let found = layout.points(1).map(|point @ [x, y, z]| {
            assert_eq!(layout.position(0, point), None);
            (layout.position(1, point).unwrap(), (Some(x + nx * (y + ny * z)), true))
        });
        assert!(found.eq(cells), "{layout:?}");
    }
}

#[test]
fn boxes_are_accepted_exactly_when_each_point_has_one_owner() {
    let random = &mut Rng::with_seed(4);
    for _ in 0..500 {
        let mut boxes = arrays::boxes(random, [5, 4, 3], 7);
        for _ in 0..2 {
            let range = &mut boxes[random.usize(..7)][random.usize(..3)];
            range.end = random.usize(range.start..=range.end.max(3));
        }
        let owners = |point: [usize; 3]| {
            boxes.iter().filter(|it| (0..3).all(|axis| it[axis].contains(&point[axis]))).count()
        };
        let mut points = Layout::on_grid([5, 4, 3], [1; 3]).unwrap().points(0);
        match Layout::from_boxes([5, 4, 3], boxes.clone()).map_err(|error| error.to_string()) {
            Ok(_) => assert!(points.all(|point| owners(point) == 1), "{boxes:?}"),
            Err(error) => {
                let named = points.find(|it| error.contains(&format!("point {it:?}"))).unwrap();
                let fault = ["gap", "nothing", "overlap"][owners(named).min(2)];
                assert!(error.contains(fault), "{error} in {boxes:?}");
            }
        }
    }
    let many = Layout::on_grid([100; 3], [30; 3]).unwrap();
    assert_eq!(Layout::from_boxes([100; 3], many.boxes().to_vec()).unwrap(), many);
}

#[test]
fn all_ranks_get_the_same_layout_or_the_same_error_from_their_own_boxes() {
    jobs([3]).variants([BOTH_TRANSPORTS[0]]).run(async |mut comm| {
        let rank = comm.rank();
        let cases = [
            ([6, 4], [0..2, 1..4, 4..6], "rank 0 with [0..2, 0..4] and rank 1"),
            ([6, 4], [0..2, 2..3, 4..6], "no rank has the point [3, 0]"),
            ([6, 4], [0..2, 2..4, 4..7], "rank 2's box [4..7, 0..4] is not a part"),
            ([6 + rank / 2, 4], [0..2, 2..4, 4..6], "[7, 4] on rank 2"),
        ];
        for (shape, rows, words) in cases {
            let error =
                Layout::gather(&mut comm, shape, [rows[rank].clone(), 0..4]).await.unwrap_err();
            assert_says(&error, &[words]);
            let all: Vec<Error> = comm.allgather_value(&error).await.unwrap();
            assert!(all.iter().all(|theirs| *theirs == error));
        }
        let gathered = Layout::gather(&mut comm, [6, 4], [2 * rank..2 * rank + 2, 0..4]).await;
        assert_eq!(gathered, Layout::slabs([6, 4], 0, 3));
    });
}

#[test]
fn an_invalid_layout_is_refused_with_advice() {
    let comm = Comm::local(1).unwrap().remove(0);
    let whole = |shape| Layout::bricks(shape, 1).unwrap();
    let (square, wide) = (whole([4, 4]), whole([4, 4]).with_halo([5, 0]).unwrap());
    let cases = [
        (Layout::on_grid([4, 4], [0, 2]).err(), "0 ranks"),
        (Layout::on_grid([4, 4], [usize::MAX; 2]).err(), "as many as the team has"),
        (Layout::bricks([usize::MAX; 3], 2).err(), "too large"),
        (Layout::pencils([usize::MAX; 3], 2).err(), "too large"),
        (Layout::slabs([4, 4], 2, 1).err(), "no axis 2"),
        (Layout::pencils_on_grid([4, 4], [2, 1]).err(), "Start it with 1"),
        (square.clone().with_order([1, 1]).err(), "each of 0 to 1 once"),
        (square.clone().with_halo([usize::MAX, 0]).err(), "too large"),
        (Plan::<u8>::new(&comm, &square, &whole([2, 8])).err(), "[4, 4] and [2, 8]"),
        (Plan::<[u64; 5]>::new(&comm, &square, &square).err(), "40 bytes wide"),
        (Plan::<()>::new(&comm, &square, &square).err(), "0 bytes wide"),
        (Pencils::<u8, 2>::on_grid(&comm, [4, 4], [1, 2]).err(), "for 2 ranks, but the team has 1"),
        (Halo::<u8>::new(&comm, &wide, [true, false]).err(), "more than once around axis 0"),
    ];
    for (error, words) in cases {
        assert!(matches!(error, Some(Error::InvalidPlan { .. })), "{words}");
        assert_says(error.unwrap(), &[words]);
    }
}
