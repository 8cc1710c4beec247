//! The teams of a mesh, the parts that placements give, and what is refused.

use common::{assert_says, jobs};
use unisono::Error;
use unisono::train::{Checkpoints, Gradients, MeshGradients, Options, Parameter, ShardedLayers};

use super::indices;

#[test]
fn the_last_axis_stays_within_a_host_whatever_the_ranks_order() {
    jobs([6]).variants(["UNISONO_HOST={turn}"]).run(async |mut comm| {
        let rank = comm.rank();
        let mut mesh = comm.mesh([("data", 3), ("one", 1), ("tensor", 2)]).await.unwrap();
        let tensor = mesh.team("tensor").unwrap().allgather_value(&rank).await.unwrap();
        assert_eq!(tensor, [rank % 3, rank % 3 + 3]);
        let data = mesh.team("data").unwrap().allgather_value(&rank).await.unwrap();
        assert_eq!(data, [0, 1, 2].map(|it| rank / 3 * 3 + it));
        assert_eq!([mesh.index("data"), mesh.index("tensor")], [Ok(rank % 3), Ok(rank / 3)]);
        assert_eq!([mesh.size("data"), mesh.size("one")], [Ok(3), Ok(1)]);
        let mut both = mesh.split(&["data", "tensor"]).await.unwrap();
        assert_eq!(both.allgather_value(&rank).await.unwrap(), [0, 3, 1, 4, 2, 5]);

        let refused = comm.mesh([("data", 2), ("tensor", 3)]).await.unwrap_err();
        assert_says(refused, &["\"tensor\", must stay within a host", "the 2 ranks on the host"]);
        comm.mesh([("data", 2), ("tensor", 3), ("host", 1)]).await.unwrap();
        comm.mesh([("data", 6)]).await.unwrap();
    });
}

#[test]
fn a_mesh_that_cannot_work_is_refused_and_the_team_goes_on() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let cases: [(&[(&str, usize)], &str); 5] = [
            (&[], "there is no axis"),
            (&[("data", 2), ("data", 1)], "\"data\" is listed twice"),
            (&[("data", 3)], "do not multiply to 2"),
            (&[("data", 2), ("tensor", 0)], "do not multiply to 2"),
            (&[("data", usize::MAX), ("tensor", 4)], "do not multiply to 2"),
        ];
        for (axes, words) in cases {
            assert_says(comm.mesh(axes.iter().copied()).await.unwrap_err(), &[words]);
        }
        let differing = comm.mesh([(["data", "tensor"][comm.rank()], 2)]).await.unwrap_err();
        assert!(matches!(differing, Error::Mismatch { .. }), "{differing}");

        let mut mesh = comm.mesh([("data", 1), ("tensor", 2)]).await.unwrap();
        assert_says(mesh.team("tenser").unwrap_err(), &["no axis \"tenser\"", "\"tensor\"]"]);
        assert_says(mesh.split(&["pipe"]).await.unwrap_err(), &["no axis \"pipe\""]);
        let weight = || Parameter::new("weight", [6, 5]);
        let cases = [
            (weight().divided("shard", 0), "no axis \"shard\""),
            (weight().divided("tensor", 2), "has no dimension 2"),
            (weight().divided("tensor", 0).divided("tensor", 1), "two placements"),
            (weight().divided_in_units("tensor", 0, 4), "a unit that divides 6"),
            (weight().divided_in_units("tensor", 0, 0), "in units of 0"),
            (weight().divided_into("tensor", 1, [2, 2]), "2 lengths that add up to 5"),
            // The lengths suit rank 0's part, and rank 0 must refuse them too.
            (weight().divided("tensor", 1).divided_into("data", 1, [2]), "add up to 3"),
            (weight().only_on("tensor", [0, 2]), "indices below 2"),
            (weight().only_on("tensor", []), "indices below 2"),
        ];
        for (parameter, words) in cases {
            assert_says(mesh.part(&parameter).unwrap_err(), &["\"weight\"", words]);
        }
        let placed = [weight().divided("tensor", 0)];
        let plain = Gradients::<f32>::register(&mut comm, placed, Options::default()).await;
        assert_says(plain.unwrap_err(), &["`MeshGradients`"]);
    });
}

#[test]
fn two_axes_divide_one_dimension_in_the_order_given() {
    jobs([6]).variants([""]).run(async |mut comm| {
        let (rank, mesh) = (comm.rank(), comm.mesh([("shard", 3), ("tensor", 2)]).await.unwrap());
        let own = |parameter| indices(&mesh.part(&parameter).unwrap(), &[12]);
        let heads = Parameter::new("heads", [12]).divided_in_units("tensor", 0, 4);
        let expected = [0..1, 4..6, 1..2, 6..9, 2..4, 9..12];
        assert!(expected[rank].clone().eq(own(heads.divided("shard", 0))));
        let given = Parameter::new("given", [12]).divided_into("shard", 0, [1, 0, 11]);
        let expected = [0..0, 0..1, 1..1, 1..1, 1..6, 6..12];
        assert!(expected[rank].clone().eq(own(given.divided("tensor", 0))));
    });
}

#[test]
fn a_failure_along_one_axis_ends_the_waits_along_the_others() {
    jobs([4]).variants([""]).run(async |mut comm| {
        let mut mesh = comm.mesh([("data", 2), ("tensor", 2)]).await.unwrap();
        // The abort may reach a rank while it is still in the barrier.
        let _ = comm.barrier().await;
        if comm.rank() == 3 {
            mesh.team("tensor").unwrap().abort_handle().abort("on purpose");
        } else {
            let never = mesh.team("data").unwrap().recv(vec![0], 1 - comm.rank() / 2, 0);
            assert_says(never.await.unwrap_err(), &["rank 3", "on purpose"]);
        }
        comm.shrink().await.unwrap().barrier().await.unwrap();
    });
}

#[test]
fn the_calls_can_be_made_in_a_spawned_task() {
    jobs([2]).variants([""]).run(async |mut comm| {
        let task = async move {
            let (folder, _kept) = common::shared_folder(&mut comm).await;
            let mut mesh = comm.mesh([("shard", 2)]).await?;
            let model = [Parameter::new("weight", [2]).divided("shard", 0)];
            let (part, mut own) = (mesh.part(&model[0])?, [vec![comm.rank() as f32]]);
            let mut gradients =
                MeshGradients::register(&mut mesh, &model, Options::default()).await?;
            let mut shards = ShardedLayers::<f32>::new(&mut mesh, "shard", &model).await?;
            let layer = async |_, weights: &[&[f32]], sums: &mut [&mut [f32]]| {
                sums[0].copy_from_slice(weights[0]);
                unisono::Result::<()>::Ok(())
            };
            shards.backward(&own, &[[0]], &mut gradients, layer).await?;
            let (_, norm) = gradients.finish_clipped(1.0).await?;
            let mut checkpoints = Checkpoints::open(&mut comm, folder).await?;
            checkpoints.save(1, &[part.source(&own[0])], []).await?;
            let latest = checkpoints.latest().await?.unwrap();
            latest.load(&mut comm, &mut [part.target(&mut own[0])]).await?;
            comm.restore(&mut Some(1), &mut [part.target(&mut own[0])]).await?;
            comm.reshard(&[], &mut []).await.map(|_| norm)
        };
        assert_eq!(tokio::spawn(task).await.unwrap(), Ok(1.0));
    });
}
