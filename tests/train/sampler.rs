//! Dividing a data set among the ranks.

use unisono::train::Sampler;
use unisono::{Comm, Error};

use crate::{assert_says, ranks};

/// The first batches, put together from the ranks' shares.
fn batches(size: usize, len: usize, batch: usize, seed: u64, steps: u64) -> Vec<Vec<usize>> {
    let samplers =
        ranks(size, async move |mut comm| Sampler::new(&mut comm, len, batch, seed).await);
    let whole = |step| {
        let shares = Vec::from_iter(samplers.iter().map(|it| it.as_ref().unwrap().share(step)));
        for share in &shares {
            assert!(share.samples.len().abs_diff(batch / size) <= 1);
            assert_eq!(share.weight, (share.samples.len() * size) as f64 / batch as f64);
        }
        shares.into_iter().flat_map(|share| share.samples).collect()
    };
    (0..steps).map(whole).collect()
}

#[test]
fn each_epoch_has_each_sample_once_whatever_the_ranks() {
    for (len, batch) in [(1, 1), (2, 7), (100, 7), (256, 2), (257, 64), (5000, 500)] {
        let steps = (3 * len as u64).div_ceil(batch as u64);
        let alone = batches(1, len, batch, 5, steps);
        assert_eq!(batches(3, len, batch, 5, steps), alone);
        let order = alone.concat();
        for epoch in order.chunks_exact(len) {
            let mut sorted = epoch.to_vec();
            sorted.sort();
            assert!(sorted.into_iter().eq(0..len));
        }
        if len >= 100 {
            assert_ne!(order[..len], order[len..2 * len]);
            assert_ne!(batches(1, len, batch, 6, steps), alone);
            let rises = order.windows(2).filter(|pair| pair[0] < pair[1]).count();
            assert!((0.4..0.6).contains(&(rises as f64 / order.len() as f64)));
        }
    }
}

/// A job that resumes from an older release's checkpoint must get the batches that it would have.
#[test]
fn the_order_never_changes() {
    assert_eq!(batches(1, 1000, 4, 1, 1), [[627, 734, 623, 733]]);
}

#[test]
fn the_largest_sizes_take_no_memory_and_bad_ones_are_refused() {
    ranks(2, async |mut comm| {
        let sampler = Sampler::new(&mut comm, usize::MAX, 4, 0).await.unwrap();
        assert_eq!(sampler.share(u64::MAX).samples.len(), 2);
        assert_eq!((sampler.steps(1), sampler.steps(u64::MAX)), (1 << 62, u64::MAX));

        assert_says(Sampler::new(&mut comm, 0, 4, 0).await.unwrap_err(), &["0 samples"]);
        assert_says(Sampler::new(&mut comm, 9, usize::MAX, 0).await.unwrap_err(), &["2^32"]);
        let len = 10 + comm.rank();
        let error = Sampler::new(&mut comm, len, 4, 0).await.unwrap_err();
        assert!(matches!(error, Error::Mismatch { ranks: [0, 1], .. }));
        assert_says(error, &["10 samples", "11 samples"]);
    });
}

/// The samples of all ranks in the first step, in rank order.
async fn first_batch(comm: &mut Comm, sampler: &Sampler) -> Vec<usize> {
    comm.allgather_value(&sampler.share(0).samples).await.unwrap().concat()
}

#[test]
fn a_sampler_follows_its_team_through_each_shrink() {
    ranks(3, async |mut comm| {
        let sampler = Sampler::new(&mut comm, 12, 12, 0).await.unwrap();
        let batch = first_batch(&mut comm, &sampler).await;
        for size in [2, 1] {
            // No rank ends the team while another still gathers.
            let _ = comm.barrier().await;
            if comm.rank() == 0 {
                return;
            }
            comm = comm.shrink().await.unwrap();
            assert_eq!((comm.size(), sampler.share(0).weight), (size, 1.0));
            assert_eq!(first_batch(&mut comm, &sampler).await, batch);
        }
    });
}

#[test]
fn a_sampler_of_a_derived_team_refuses_once_an_ancestor_is_replaced() {
    ranks(2, async |mut comm| {
        let mut derived = comm.duplicate().await.unwrap().split(0, 0).await.unwrap();
        let sampler = Sampler::new(&mut derived, 12, 12, 0).await.unwrap();
        let of_parent = Sampler::new(&mut comm, 12, 12, 0).await.unwrap();
        let _ = comm.barrier().await;
        let _replacement = comm.shrink().await.unwrap();
        assert_eq!(of_parent.share(0).samples.len(), 6);
        assert_says(sampler.try_share(0).unwrap_err(), &["shrunk or grown"]);
        let panic = std::panic::catch_unwind(|| sampler.share(0)).unwrap_err();
        assert_says(panic.downcast_ref::<String>().unwrap(), &["Make a new Sampler"]);
    });
}
