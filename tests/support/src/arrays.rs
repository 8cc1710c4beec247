//! Random layouts, and what each rank must hold in them: worked out point by point, as one rank
//! that had the whole array would. All ranks draw the same numbers.

use std::array;

use fastrand::Rng;
use unisono::Element;
use unisono::pencil::{Bounds, Exchange, Layout};

pub const EXCHANGES: [Exchange; 3] = [Exchange::Direct, Exchange::Pipelined, Exchange::Alltoall];

/// A shape of about `elements`, at most, with some axes far shorter than others.
pub fn shape<const N: usize>(random: &mut Rng, elements: usize) -> [usize; N] {
    let side = (elements as f64).powf(1.0 / N as f64) as usize;
    let mut shape =
        array::from_fn(|_| 1 + (random.usize(..side) >> random.choice([0, 0, 3]).unwrap()));
    if random.bool() {
        shape[random.usize(..N)] *= elements / shape.iter().product::<usize>();
    }
    shape
}

/// On a grid or of arbitrary boxes, in any order of the axes.
pub fn layout<const N: usize>(random: &mut Rng, shape: [usize; N], ranks: usize) -> Layout<N> {
    let layout = if random.bool() {
        let (mut grid, mut left) = ([1; N], ranks);
        while let Some(factor) = (2..=left).find(|&it| left.is_multiple_of(it)) {
            grid[random.usize(..N)] *= factor;
            left /= factor;
        }
        Layout::on_grid(shape, grid)
    } else {
        Layout::from_boxes(shape, boxes(random, shape, ranks))
    };
    let mut order = array::from_fn(|axis| axis);
    random.shuffle(&mut order);
    layout.unwrap().with_order(order).unwrap()
}

/// Cuts a box in two, again and again. Some come out empty.
pub fn boxes<const N: usize>(random: &mut Rng, shape: [usize; N], ranks: usize) -> Vec<Bounds<N>> {
    let mut boxes = vec![shape.map(|len| 0..len)];
    while boxes.len() < ranks {
        let (index, axis) = (random.usize(..boxes.len()), random.usize(..N));
        let mut upper = boxes[index].clone();
        let cut = random.usize(upper[axis].start..=upper[axis].end);
        (boxes[index][axis].end, upper[axis].start) = (cut, cut);
        boxes.push(upper);
    }
    random.shuffle(&mut boxes);
    boxes
}

/// The element that stands for a number, with all of its bytes depending on that.
pub fn element<T: Element>(number: usize) -> T {
    let word = (number as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let words = [word.swap_bytes(), word, word.rotate_left(20), !word];
    bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&words)[..size_of::<T>()])
}

/// For each cell that `rank` stores: the number of its point in the whole array, if it has one,
/// and whether it is of the box itself.
pub fn cells<const N: usize>(
    layout: &Layout<N>,
    rank: usize,
    periodic: [bool; N],
) -> impl Iterator<Item = (Option<usize>, bool)> {
    let (bounds, shape, halo) = (&layout.boxes()[rank], layout.shape(), layout.halo());
    let sides: [usize; N] = array::from_fn(|axis| bounds[axis].len() + 2 * halo[axis]);
    let count = if bounds.iter().any(|it| it.is_empty()) { 0 } else { sides.iter().product() };
    let (order, strides): (_, [usize; N]) =
        (layout.order(), array::from_fn(|axis| shape[..axis].iter().product()));
    (0..count).map(move |mut position| {
        let (mut number, mut is_own) = (Some(0), true);
        for axis in order {
            let index =
                (bounds[axis].start + position % sides[axis]) as isize - halo[axis] as isize;
            let wrapped = index.rem_euclid(shape[axis] as isize);
            number = number.filter(|_| periodic[axis] || wrapped == index);
            number = number.map(|it| it + wrapped as usize * strides[axis]);
            is_own &= bounds[axis].contains(&(index as usize));
            position /= sides[axis];
        }
        (number, is_own)
    })
}

/// What `rank` stores before its halo is filled. A halo holds a value that no point has.
pub fn part<T: Element, const N: usize>(layout: &Layout<N>, rank: usize) -> Vec<T> {
    let value = |(number, is_own): (Option<usize>, bool)| number.filter(|_| is_own);
    cells(layout, rank, [false; N]).map(|cell| element(value(cell).unwrap_or(!0))).collect()
}

/// What it stores afterwards.
pub fn part_with_halo<T: Element, const N: usize>(
    layout: &Layout<N>,
    rank: usize,
    periodic: [bool; N],
) -> Vec<T> {
    cells(layout, rank, periodic).map(|(number, _)| element(number.unwrap_or(!0))).collect()
}

pub fn is_same<T: Element>(left: &[T], right: &[T]) -> bool {
    bytemuck::cast_slice::<T, u8>(left) == bytemuck::cast_slice::<T, u8>(right)
}

/// Whether `actual` has the box of `rank`, whatever is in its halo.
pub fn holds_box<T: Element, const N: usize>(
    actual: &[T],
    layout: &Layout<N>,
    rank: usize,
) -> bool {
    cells(layout, rank, [false; N]).enumerate().all(|(position, (number, is_own))| {
        !is_own || is_same(&actual[position..][..1], &[element(number.unwrap())])
    })
}

/// Two layouts of one array, which may have halos.
pub fn transpose<const N: usize>(
    random: &mut Rng,
    elements: usize,
    ranks: usize,
) -> [Layout<N>; 2] {
    let shape = shape(random, elements);
    [(); 2].map(|()| {
        let halo = shape.map(|len| usize::from(len > 4 && random.usize(..6) == 0));
        layout(random, shape, ranks).with_halo(halo).unwrap()
    })
}

/// A layout with a halo that may be wider than its boxes, and which axes are periodic.
pub fn halo<const N: usize>(
    random: &mut Rng,
    elements: usize,
    ranks: usize,
) -> (Layout<N>, [bool; N]) {
    let shape = shape(random, elements);
    let halo = shape.map(|len| random.usize(0..=3).min(len));
    (layout(random, shape, ranks).with_halo(halo).unwrap(), [(); N].map(|()| random.bool()))
}

/// A smooth field between -1 and 1.
pub fn wave<const N: usize>(layout: &Layout<N>, rank: usize) -> impl Iterator<Item = f64> {
    layout.points(rank).map(|point| (point.iter().sum::<usize>() as f64 / 50.0).sin())
}
