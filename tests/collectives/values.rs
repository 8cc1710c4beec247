//! Bytes and serde values, whose length the receiver does not know.

use std::collections::BTreeMap;

use common::random::{bytes, length};
use common::{ALL_LAYOUTS, ALL_SIZES, BOTH_TRANSPORTS, assert_says, jobs, ring};
use futures::future::{join, try_join};
use serde::{Deserialize, Serialize};
use unisono::{Comm, Error};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Report {
    name: String,
    losses: BTreeMap<usize, Option<f32>>,
}

fn report(rank: usize) -> Report {
    let losses = (0..rank * 50).map(|step| (step, (step % 3 > 0).then_some(0.5))).collect();
    Report { name: format!("rank {rank}"), losses }
}

async fn assert_usable(comm: &mut Comm) {
    let (rank, (next, previous)) = (comm.rank(), ring(comm));
    assert_eq!(comm.allgather_value(&rank).await.unwrap(), Vec::from_iter(0..comm.size()));
    let both = try_join(comm.send_value(&rank, next, 1), comm.recv_value::<usize>(previous, 1));
    assert_eq!(both.await.unwrap().1, previous);
}

#[test]
fn bytes_and_values_of_any_length_arrive() {
    jobs(ALL_SIZES).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (rank, size, (next, previous)) = (comm.rank(), comm.size(), ring(&comm));
        for turn in 0..8 {
            let root = turn % size;
            // None in the first turn, and none on some ranks in the others.
            let of = |rank| bytes(rank, length((turn, rank), 1, 1 << 19) * (turn * (rank + 1) % 3));
            assert!(comm.broadcast_bytes(of(rank), root).await.unwrap() == of(root));
            assert!(
                comm.allgather_bytes(of(rank)).await.unwrap().into_iter().eq((0..size).map(of))
            );
            let both = try_join(comm.send_bytes(of(rank), next, 0), comm.recv_bytes(previous, 0));
            assert!(both.await.unwrap().1 == of(previous));
        }
        let (mine, root) = (report(rank), size - 1);
        let offered = Some(&mine).filter(|_| rank == root);
        assert_eq!(comm.broadcast_value(offered, root).await.unwrap(), report(root));
        assert_eq!(
            comm.allgather_value(&mine).await.unwrap(),
            Vec::from_iter((0..size).map(report))
        );
        let both =
            try_join(comm.send_value(&mine, next, 0), comm.recv_value::<Report>(previous, 0));
        assert_eq!(both.await.unwrap().1, report(previous));
    });
}

/// Rank 1 sends `value` in each way, and the errors of the ranks that are concerned come back.
async fn errors_from<T>(comm: &mut Comm, value: &T) -> Vec<Error>
where
    T: Serialize + serde::de::DeserializeOwned + std::fmt::Debug,
{
    let mut errors = vec![
        comm.broadcast_value(Some(value), 1).await.unwrap_err(),
        comm.allgather_value(value).await.unwrap_err(),
    ];
    match comm.rank() {
        0 => errors.push(comm.recv_value::<T>(1, 1).await.unwrap_err()),
        1 => errors.push(comm.send_value(value, 0, 1).await.unwrap_err()),
        _ => {}
    }
    assert_usable(comm).await;
    errors
}

#[test]
fn too_much_is_refused_on_both_sides() {
    jobs([3]).variants(BOTH_TRANSPORTS.map(|it| format!("{it} UNISONO_MAX_MESSAGE=1000"))).run(
        async |mut comm| {
            let text = "x".repeat(if comm.rank() == 1 { 1001 } else { 1 });
            let mut errors = errors_from(&mut comm, &text).await;
            errors.push(comm.broadcast_bytes(text.clone(), 1).await.unwrap_err());
            errors.push(comm.allgather_bytes(text).await.unwrap_err());
            for error in errors {
                assert!(matches!(error, Error::TooLarge { rank: 1, limit: 1000, .. }), "{error}");
                assert_says(&error, &["raise UNISONO_MAX_MESSAGE"]);
            }
            assert_eq!(comm.broadcast_bytes(vec![0; 1000], 0).await.unwrap().len(), 1000);
            comm.close().await.unwrap();
        },
    );
}

#[test]
fn a_value_that_cannot_be_encoded_fails_its_receivers_and_spares_the_team() {
    #[derive(Debug, Serialize, Deserialize)]
    enum Fickle {
        Fine,
        #[serde(skip)]
        Broken,
    }
    jobs([3]).run(async |mut comm| {
        let value = if comm.rank() == 1 { Fickle::Broken } else { Fickle::Fine };
        for error in errors_from(&mut comm, &value).await {
            assert!(matches!(error, Error::InvalidArgument { rank: 1, .. }), "{error}");
            assert_says(&error, &["Fickle cannot be encoded", "values.rs"]);
        }
        let error = comm.broadcast_value::<u8>(None, 2).await.unwrap_err();
        assert_says(&error, &["rank 2", "the root has no value", "Give it `Some`"]);
        assert_usable(&mut comm).await;
        comm.close().await.unwrap();
    });
}

#[test]
fn a_value_of_another_type_is_undecodable() {
    mod older {
        #[derive(Debug, serde::Deserialize)]
        pub struct Report {
            _name: String,
        }
    }
    jobs([2]).run(async |mut comm| {
        let (peer, _) = ring(&comm);
        let other_number = join(comm.send_value(&1_u32, peer, 0), comm.recv_value::<i32>(peer, 0));
        let no_value =
            join(comm.send_bytes(vec![0xff; 3], peer, 0), comm.recv_value::<u8>(peer, 0));
        let namesake =
            join(comm.send_value(&report(1), peer, 0), comm.recv_value::<older::Report>(peer, 0));
        let gathered = match comm.rank() {
            0 => comm.allgather_value(&0_u8).await.unwrap_err(),
            _ => comm.allgather_value(&false).await.unwrap_err(),
        };
        for (error, cause) in [
            (other_number.await.1.unwrap_err(), "as i32: it is a u32"),
            (no_value.await.1.unwrap_err(), "sent as bytes"),
            (namesake.await.1.unwrap_err(), "left over"),
            (gathered, "it is a"),
        ] {
            assert!(matches!(error, Error::Undecodable { .. }), "{error}");
            assert_says(&error, &[cause, "Send and receive the same type"]);
        }
        assert_usable(&mut comm).await;
    });
}

#[test]
fn borrowed_values_are_received_as_owned_ones() {
    jobs([1]).run(async |mut comm| {
        comm.send_value("text", 0, 0).await.unwrap();
        assert_eq!(comm.recv_value::<String>(0, 0).await.unwrap(), "text");
        comm.send_value(&[("key", 1_u8)][..], 0, 0).await.unwrap();
        assert_eq!(comm.recv_value::<Vec<(String, u8)>>(0, 0).await.unwrap(), [("key".into(), 1)]);
        // An array is encoded without its length.
        comm.send_value(&[1_u8, 7], 0, 0).await.unwrap();
        assert_says(comm.recv_value::<Vec<u8>>(0, 0).await.unwrap_err(), &["it is a [u8; 2]"]);
    });
}
