//! A plan runs as any other operation does.

use std::time::Duration;

use common::arrays::{EXCHANGES, holds_box, part};
use common::process::eventually;
use common::{ALL_LAYOUTS, BOTH_TRANSPORTS, assert_says, jobs, shared_folder};
use futures::FutureExt;
use unisono::pencil::{Effort, Exchange, Halo, Layout, Plan};
use unisono::{Comm, Error};

fn x_to_z(comm: &Comm, shape: [usize; 3]) -> (Plan<u64>, [Layout<3>; 2]) {
    let [x, _, z] = Layout::pencils(shape, comm.size()).unwrap();
    (Plan::new(comm, &x, &z).unwrap(), [x, z])
}

#[test]
fn ranks_with_different_plans_get_a_mismatch_and_no_data() {
    jobs([2]).run(async |mut comm| {
        let (rank, (plan, [x, z])) = (comm.rank(), x_to_z(&comm, [8; 3]));
        let reordered = Plan::new(&comm, &x, &z.with_order([0, 1, 2]).unwrap()).unwrap();
        for other in [reordered, plan.clone().with_exchange(Exchange::Alltoall)] {
            let mut team = comm.duplicate().await.unwrap();
            let running =
                [&plan, &other][rank].run(&mut team, vec![rank as u64; 256], vec![9; 256]);
            let failure = running.outcome().await.unwrap_err();
            assert!(matches!(failure.error, Error::Mismatch { .. }), "{failure:?}");
            assert_says(&failure.error, &["transpose(512 × u64", "promises.rs"]);
            assert!(failure.buffers.is_none_or(|(_, output)| !output.contains(&(1 - rank as u64))));
        }
    });
}

#[test]
fn bad_arguments_are_refused_and_the_team_goes_on() {
    jobs([2]).variants([BOTH_TRANSPORTS[0]]).run(async |mut comm| {
        let (plan, [x, _]) = x_to_z(&comm, [4; 3]);
        let error = plan.run(&mut comm, vec![0; 32], vec![0; 31]).await.unwrap_err();
        assert_says(&error, &["transpose at", "the output has 31 elements", "at least 32"]);

        let mut reversed = comm.split(0, 1 - comm.rank() as u32).await.unwrap();
        let error = plan.run(&mut reversed, vec![0; 32], vec![0; 32]).await.unwrap_err();
        assert_says(&error, &["Make a plan for this team"]);

        let halo = Halo::new(&comm, &x.with_halo([0, 0, 1]).unwrap(), [true; 3]).unwrap();
        let (short, long) = (&mut [0; 63], &mut [0; 64]);
        for (before, after) in [(&[0; 63][..], &mut long[..]), (&[0; 64], short)] {
            let error = halo.start(&mut comm, before).finish(after).await.unwrap_err();
            assert_says(&error, &["the array has 63 elements", "at least 64"]);
        }
        plan.run(&mut comm, vec![0; 32], vec![0; 32]).await.unwrap();
    });
}

#[test]
fn an_array_without_elements_is_no_error() {
    jobs([3]).run(async |mut comm| {
        for exchange in EXCHANGES {
            let plan = x_to_z(&comm, [5, 0, 4]).0.with_exchange(exchange);
            assert_eq!(plan.run(&mut comm, vec![], vec![7]).await.unwrap().1, [7]);
        }
    });
}

#[test]
fn peers_get_their_data_from_a_run_that_is_dropped_or_never_polled() {
    jobs([3]).variants(ALL_LAYOUTS).run(async |mut comm| {
        let (rank, (plan, [x, z])) = (comm.rank(), x_to_z(&comm, [70, 60, 50]));
        let (folder, _kept) = shared_folder(&mut comm).await;
        for exchange in EXCHANGES {
            let (plan, sign) =
                (plan.clone().with_exchange(exchange), folder.join(format!("{exchange:?}")));
            let (mut input, mut output) = (part::<u64, 3>(&x, rank), vec![0; plan.output_len()]);
            if rank == 0 {
                drop(plan.run(&mut comm, &input, &mut output));
                drop(plan);
                input.fill(0);
                eventually("a peer has finished", || sign.exists());
                continue;
            }
            let running = plan.run(&mut comm, input, output);
            if rank == 1 {
                eventually("a peer has finished", || sign.exists());
            }
            assert!(holds_box(&running.await.unwrap().1, &z, rank));
            std::fs::write(sign, "").unwrap();
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_late_rank_takes_nothing_from_a_buffer_whose_owner_has_given_up() {
    jobs([2]).variants([BOTH_TRANSPORTS[0]]).run(async |mut comm| {
        let (plan, _) = x_to_z(&comm, [40; 3]);
        let mut team = comm.duplicate().await.unwrap();
        let [input, output] = [(); 2].map(|()| comm.alloc(plan.input_len()).unwrap());
        if comm.rank() == 0 {
            let running = plan.run(&mut team, input, output).deadline(Duration::from_millis(50));
            let failure = running.outcome().await.unwrap_err();
            assert!(matches!(failure.error, Error::Timeout { .. }));
            failure.buffers.unwrap().0.fill(13);
            comm.barrier().await.unwrap();
        } else {
            comm.barrier().await.unwrap();
            assert!(matches!(plan.run(&mut team, input, output).await, Err(Error::Timeout { .. })));
        }
    });
}

#[test]
fn a_rank_that_dies_is_named() {
    let body = common::on_tokio(async |mut comm| {
        let (plan, _) = x_to_z(&comm, [30; 3]);
        comm.barrier().await.unwrap();
        if comm.rank() == 1 {
            std::process::abort();
        }
        let running = plan.run(&mut comm, vec![0; 9000], vec![0; 9000]);
        assert!(matches!(running.await, Err(Error::PeerLost { rank: 1, .. })));
    });
    let check = |endings: &[common::Ending]| {
        assert!(endings[0].status.success() && endings[2].status.success());
    };
    jobs([3]).variants([BOTH_TRANSPORTS[0]]).run_and_check(body, check);
}

#[test]
fn what_was_made_for_a_team_is_refused_after_it_shrinks() {
    jobs([3]).variants([BOTH_TRANSPORTS[0]]).run(async |mut comm| {
        let (plan, [x, z]) = x_to_z(&comm, [6; 3]);
        let halo = Halo::new(&comm, &x.clone().with_halo([1; 3]).unwrap(), [true; 3]).unwrap();
        let elements = comm.alloc::<u64>(4).unwrap();
        let window = comm.window(Some(elements), 0).await.unwrap();
        // No rank ends the team while another still makes its window.
        let _ = comm.barrier().await;
        if comm.rank() == 2 {
            return;
        }
        comm = comm.shrink().await.unwrap();
        let array = || vec![0_u64; 512];
        for error in [
            plan.run(&mut comm, array(), array()).await.unwrap_err(),
            halo.run(&mut comm, array()).await.unwrap_err(),
            halo.start(&mut comm, &array()).finish(&mut array()).await.unwrap_err(),
            comm.fanout_get(window, 0, vec![0]).await.unwrap_err(),
        ] {
            assert_says(&error, &["for this team"]);
        }
        assert_says(Plan::<u64>::new(&comm, &x, &z).unwrap_err(), &["for 3 ranks"]);
    });
}

#[test]
fn the_calls_after_a_dropped_tuning_do_not_pair_with_its_trials() {
    jobs([2]).variants([BOTH_TRANSPORTS[0]]).run(async |mut comm| {
        let mut team = comm.duplicate().await.unwrap();
        let tuning = x_to_z(&comm, [4; 3]).0.tuned(&mut team, Effort::Patient, Comm::alloc);
        let error = if comm.rank() == 0 {
            assert!(tuning.now_or_never().is_none());
            comm.barrier().await.unwrap();
            team.barrier().await.unwrap_err()
        } else {
            comm.barrier().await.unwrap();
            tuning.await.unwrap_err()
        };
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        comm.barrier().await.unwrap();
    });
}

#[test]
fn ranks_that_tune_with_different_efforts_get_a_mismatch() {
    jobs([2]).variants([BOTH_TRANSPORTS[0]]).run(async |mut comm| {
        let effort = [Effort::Patient, Effort::Exhaustive][comm.rank()];
        let tuning = x_to_z(&comm, [4; 3]).0.tuned(&mut comm, effort, Comm::alloc);
        assert_says(tuning.await.unwrap_err(), &["Patient", "Exhaustive"]);
    });
}
