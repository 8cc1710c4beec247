//! Windows, and pulling ranges from them.

use common::case::assert_same;
use common::random::{length, number};
use common::{ALL_LAYOUTS, assert_says, jobs};

use crate::check::shared;

const EXTENT: usize = 300_001;

#[test]
fn ranks_pull_any_ranges_of_a_window_that_the_root_keeps_changing() {
    jobs([1, 2, 5]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (rank, root) = (comm.rank(), comm.size() / 2);
        let mut model = Vec::from_iter(0..EXTENT as u32);
        let buffer = (rank == root).then(|| shared(&comm, &model));
        let mut window = comm.window(buffer, root).await.unwrap();
        assert_eq!((window.root(), window.extent()), (root, EXTENT));
        assert_eq!(window.len(), if rank == root { EXTENT } else { 0 });
        for turn in 0..20 {
            let len = [0, EXTENT].get(turn + rank).copied();
            let len = len.unwrap_or(length((turn, rank), 1, EXTENT));
            let (offset, mut pulled) = (number((rank, turn)) % (EXTENT - len + 1), vec![0; len]);
            (window, _) = comm.fanout_get(window, offset, &mut pulled).await.unwrap();
            if rank == root {
                window.rotate_left(1);
            }
            assert_same(&pulled, &model[offset..][..len], (turn, offset));
            model.rotate_left(1);
        }
        assert_eq!(window.into_inner().as_deref(), (rank == root).then_some(&model[..]));
    });
}

#[test]
fn a_bad_pull_hands_the_window_back() {
    jobs([2]).run(async |mut comm| {
        let mut copy = comm.duplicate().await.unwrap();
        let mut window = comm.window(Some(shared(&comm, &[1, 2, 3])), 0).await.unwrap();
        for (is_copy, offset, words) in [
            (false, 2, ["2 elements from 2 on", "Ask for fewer"]),
            (false, usize::MAX, ["past the window's 3", "Ask for fewer"]),
            (true, 0, ["another team's", "Make one for this team"]),
        ] {
            let team = if is_copy { &mut copy } else { &mut comm };
            let failure = team.fanout_get(window, offset, vec![0; 2]).outcome().await.unwrap_err();
            assert_says(&failure.error, &words);
            (window, _) = failure.buffers.unwrap();
        }
        assert_eq!(comm.fanout_get(window, 1, vec![0; 2]).await.unwrap().1, [2, 3]);
    });
}

#[test]
fn a_root_without_a_buffer_fails_every_rank_and_spares_the_team() {
    jobs([3]).run(async |mut comm| {
        let error = comm.window::<u8>(None, 1).await.unwrap_err();
        assert_says(&error, &["rank 1", "the root has no buffer", "Give it `Some`"]);
        comm.barrier().await.unwrap();
    });
}
