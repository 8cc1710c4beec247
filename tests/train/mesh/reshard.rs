//! Named tensors between two layouts, and from live replicas to a replacement.

use common::{assert_says, jobs};
use unisono::train::{Parameter, Part};
use unisono::{Comm, Error, Reduce};

use super::{indices, random_axes, random_parameter, random_shape};

/// This rank's parts of tensors of these shapes, on a random mesh of `team`.
pub async fn random_layout(
    team: &mut Comm,
    random: &mut fastrand::Rng,
    shapes: &[Vec<usize>],
) -> Vec<Part> {
    let axes = random_axes(random, team.size());
    let mesh = team.mesh(axes.clone()).await.unwrap();
    let part = |(at, shape): (usize, &Vec<_>)| {
        mesh.part(&random_parameter(random, at.to_string(), shape, &axes).0).unwrap()
    };
    shapes.iter().enumerate().map(part).collect()
}

/// The right values of each part, which differ between elements, tensors and steps.
pub fn values(parts: &[Part], shapes: &[Vec<usize>], step: u64) -> Vec<Vec<u32>> {
    let of = |(at, part): (usize, _)| {
        let value = |index| (index as u32) << 12 | (at as u32) << 8 | step as u32 & 0xff;
        indices(part, &shapes[at]).into_iter().map(value).collect()
    };
    parts.iter().enumerate().map(of).collect()
}

pub fn sources<'a>(parts: &[Part], values: &'a [Vec<u32>]) -> Vec<unisono::train::Source<'a>> {
    parts.iter().zip(values).map(|(part, values)| part.source(values)).collect()
}

pub fn targets<'a>(parts: &[Part], values: &'a mut [Vec<u32>]) -> Vec<unisono::train::Target<'a>> {
    parts.iter().zip(values).map(|(part, values)| part.target(values)).collect()
}

#[test]
fn random_layouts_on_random_sets_of_ranks_get_each_byte_once() {
    jobs([6]).variants(["UNISONO_HOST={quad}"]).run(async |mut comm| {
        for seed in 0..12 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let shapes = Vec::from_iter((0..8).map(|_| random_shape(random)));
            let mut layouts = [Vec::new(), Vec::new()];
            for layout in &mut layouts {
                let (mut ranks, mut random) = (Vec::from_iter(0..comm.size()), random.fork());
                random.shuffle(&mut ranks);
                if let Some(mut team) = comm.subteam(&ranks[random.usize(..6)..]).await.unwrap() {
                    *layout = random_layout(&mut team, &mut random, &shapes).await;
                }
            }
            let [from, into] = layouts;
            let (had, mut got) = (values(&from, &shapes, 1), values(&into, &shapes, 0));
            let moved = comm.reshard(&sources(&from, &had), &mut targets(&into, &mut got)).await;
            assert_eq!(got, values(&into, &shapes, 1), "seed {seed}");

            let (had, moved) = (had.concat(), moved.unwrap());
            let lacked = got.concat().iter().filter(|value| !had.contains(value)).count();
            assert_eq!(moved.received, 4 * lacked as u64, "seed {seed}");
            let sums = comm.allreduce(vec![moved.sent, moved.received], Reduce::Sum).await.unwrap();
            assert_eq!(sums[0], sums[1]);
        }
    });
}

/// Each pair has more messages than the window holds, and a row is longer than a message.
#[test]
fn long_tensors_turn_from_rows_to_columns() {
    jobs([2]).variants(["", "UNISONO_HOST={rank}"]).run(async |mut comm| {
        let (rank, len) = (comm.rank(), 3 << 20);
        let rows = Part::new("long", [4, len], [2 * rank..2 * rank + 2, 0..len]).unwrap();
        let columns = [0..len / 2 - 5, len / 2 - 5..len][rank].clone();
        let own = Part::new("long", [4, len], [0..4, columns.clone()]).unwrap();
        let row = |number: usize| common::random::bytes(number, len);
        let (had, mut got) = ([row(2 * rank), row(2 * rank + 1)].concat(), vec![0; own.len()]);
        comm.reshard(&[rows.source(&had)], &mut [own.target(&mut got)]).await.unwrap();
        assert!(got == [0, 1, 2, 3].map(|it| row(it)[columns.clone()].to_vec()).concat());
    });
}

#[test]
fn replicas_on_the_same_host_send_and_share_the_work() {
    jobs([6]).variants(["UNISONO_HOST={quad}"]).run(async |mut comm| {
        let whole = Part::whole("weight", [4 << 20]).unwrap();
        let mut values = vec![u8::from(comm.rank() != 0); whole.len()];
        let moved = match comm.rank() {
            0 => comm.reshard(&[], &mut [whole.target(&mut values)]).await,
            3 => comm.reshard(&[], &mut []).await,
            _ => comm.reshard(&[whole.source(&values)], &mut []).await,
        };
        assert_eq!(moved.unwrap().sent, [0, 2 << 20, 2 << 20, 0, 0, 0][comm.rank()]);
        assert!(values == vec![1; whole.len()]);
    });
}

#[test]
fn one_ranks_mistake_fails_all_before_anything_is_written() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let part = |name: &str, len, range| Part::new(name, [len], [range]).unwrap();
        let first = part("weight", 4, 0..2);
        let mut check = async |source: &Part, given: &[f32], target: &Part, words: &[&str]| {
            let (mut got, is_wrong) = ([0_f32; 2], comm.rank() == 1);
            let source = if is_wrong { source.source(given) } else { first.source(&[1_f32; 2]) };
            let target = if is_wrong { target } else { &first };
            let error = comm.reshard(&[source], &mut [target.target(&mut got)]).await.unwrap_err();
            assert_says(error, words);
            assert_eq!(got, [0.0; 2]);
        };
        check(&first, &[1.0; 3], &first, &["rank 1", "got 3 values"]).await;
        check(&first, &[1.0; 2], &part("weight", 4, 0..1), &["rank 1", "got 2 values"]).await;
        check(&part("weight", 5, 0..2), &[1.0; 2], &first, &["[5] × F32, but is [4]"]).await;
        check(&first, &[1.0; 2], &part("wait", 4, 0..2), &["no tensor \"wait\""]).await;
        check(&first, &[1.0; 2], &part("weight", 4, 1..3), &["no rank has [2..3]"]).await;
        let other =
            comm.reshard(&[first.source(&[1_f32; 2])], &mut [first.target(&mut [0_u32; 2])]).await;
        assert_says(other.unwrap_err(), &["U32", "F32"]);
        assert_says(Part::new("weight", [4, 4], [0..4, 2..5]).unwrap_err(), &["not a part of"]);
        comm.barrier().await.unwrap();
    });
}

#[test]
fn restoring_takes_the_latest_step_that_is_whole() {
    jobs([4]).variants([""]).run(async |mut comm| {
        let mesh = comm.mesh([("data", 2), ("shard", 2)]).await.unwrap();
        let (shapes, parameter) = ([vec![3, 5]], Parameter::new("0", [3, 5]).divided("shard", 1));
        let parts = [mesh.part(&parameter).unwrap()];
        let cases = [
            ([Some(7), None, Some(7), Some(7)], Some(7)),
            ([Some(8), None, Some(7), Some(8)], Some(8)),
            ([Some(8), None, Some(7), Some(7)], Some(7)),
            ([Some(8), None, Some(8), Some(7)], None),
            ([None; 4], None),
        ];
        for (steps, expected) in cases {
            let mut step = steps[comm.rank()];
            let mut state = values(&parts, &shapes, step.unwrap_or(0));
            let is_restored = comm.restore(&mut step, &mut targets(&parts, &mut state)).await;
            assert_eq!(is_restored.unwrap(), expected.is_some());
            assert_eq!(step, expected.or(steps[comm.rank()]));
            assert_eq!(state, values(&parts, &shapes, step.unwrap_or(0)));
        }
    });
}

/// The two ranks that are left swap their places along the shard axis, whose parts are equally long.
#[test]
fn a_state_is_not_taken_for_the_parts_of_another_mesh() {
    jobs([4]).variants([""]).run(async |mut comm| {
        let (shapes, parameter) = ([vec![4, 5]], Parameter::new("0", [4, 5]).divided("shard", 0));
        let mesh = comm.mesh([("data", 2), ("shard", 2)]).await.unwrap();
        let old = [mesh.part(&parameter).unwrap()];
        let (mut step, mut state) = (Some(9), values(&old, &shapes, 9));
        let _ = comm.barrier().await;
        if [0, 3].contains(&comm.rank()) {
            return;
        }
        comm.barrier().await.unwrap_err();
        while comm.size() > 2 {
            comm = comm.shrink().await.unwrap();
        }
        let mesh = comm.mesh([("data", 1), ("shard", 2)]).await.unwrap();
        let new = [mesh.part(&parameter).unwrap()];
        let mislabelled = comm.restore(&mut step, &mut targets(&new, &mut state)).await;
        assert_says(mislabelled.unwrap_err(), &["another part of \"0\"", "`reshard`"]);

        assert!(comm.restore(&mut step, &mut targets(&old, &mut state)).await.unwrap());
        let mut moved = values(&new, &shapes, 0);
        comm.reshard(&sources(&old, &state), &mut targets(&new, &mut moved)).await.unwrap();
        assert_eq!((step, moved), (Some(9), values(&new, &shapes, 9)));
    });
}

/// Rank 1 replaces its process with a new one, which joins.
#[test]
fn a_replacement_takes_its_state_from_its_replica() {
    jobs([4]).variants([""]).run(async |mut comm| {
        let (shapes, parameter) = ([vec![3, 5]], Parameter::new("0", [3, 5]).divided("shard", 0));
        let (mut step, mut state) = (None, None);
        loop {
            let mesh = comm.mesh([("data", 2), ("shard", 2)]).await.unwrap();
            let parts = [mesh.part(&parameter).unwrap()];
            if comm.succession().is_some() {
                let state = state.get_or_insert(values(&parts, &shapes, 0));
                assert!(comm.restore(&mut step, &mut targets(&parts, state)).await.unwrap());
                assert_eq!((step, &*state), (Some(9), &values(&parts, &shapes, 9)));
                return comm.barrier().await.unwrap();
            }
            (step, state) = (Some(9), Some(values(&parts, &shapes, 9)));
            let _ = comm.barrier().await;
            if comm.rank() == 1 {
                let mut again = std::process::Command::new(std::env::current_exe().unwrap());
                again.args(std::env::args().skip(1)).env("UNISONO_JOIN", "1");
                panic!("{}", std::os::unix::process::CommandExt::exec(&mut again));
            }
            assert!(matches!(comm.barrier().await, Err(Error::PeerLost { rank: 1, .. })));
            comm = comm.recover(std::time::Duration::from_secs(60)).await.unwrap();
        }
    });
}
