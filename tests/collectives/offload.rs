//! Collectives that the rules give to UCC. They need it: `cargo test -- --ignored offload`.

use common::case::{Case, Form, Values};
use common::{Ending, Jobs, jobs, on_tokio};
use unisono::{Comm, Complex, Element, Reduce, f16};

use crate::check::{Fold, Sums};

const RULES: &str = "UNISONO_ALGORITHMS=allreduce=ucc;reduce=ucc;broadcast=ucc;allgather=ucc;\
                     reduce_scatter=ucc;alltoall=ucc;alltoall_in_place=ucc";
const APART: &str = "UNISONO_HOST={rank}";
/// UCC's rank 0 then prints a line for each collective.
const TRACED: &str = "UCC_COLL_TRACE=info";

fn with_ucc<const N: usize>(size: usize, layouts: [&str; N]) -> Jobs {
    jobs([size]).variants(layouts.map(|layout| format!("{RULES} {TRACED} {layout}")))
}

/// The collectives that UCC says it has run, once all ranks have succeeded.
fn traced(endings: &[Ending]) -> Vec<String> {
    endings.iter().for_each(Ending::assert_success);
    let lines = endings.iter().flat_map(|ending| ending.output.lines());
    assert!(!lines.clone().any(|line| line.contains(" ERROR ") || line.contains(" WARN ")));
    lines.filter_map(|line| Some(line.split_once("coll_init: ")?.1.to_lowercase())).collect()
}

#[test]
#[ignore = "needs UCC"]
fn ucc_runs_each_of_its_collectives_for_a_whole_team_and_between_hosts() {
    let body = on_tokio(async |mut comm| {
        Sums::new().sweep(&mut comm, &[64, 64 << 10], 0).await;
        comm.close().await.unwrap();
    });
    let layouts = [APART, "UNISONO_HOST={pair}", "UNISONO_HOST={pair} UNISONO_IN_NETWORK=1"];
    with_ucc(6, layouts).run_and_check(body, |endings| {
        let traced = traced(endings);
        for name in ["allreduce", "reduce", "bcast", "allgather", "reduce_scatter", "alltoall"] {
            assert!(traced.iter().any(|it| it.split([' ', ':']).next() == Some(name)), "{name}");
        }
    });
}

#[test]
#[ignore = "needs UCC"]
fn ucc_takes_long_buffers_in_pieces_and_hosts_may_be_uneven() {
    with_ucc(3, [APART, "UNISONO_HOST={pair}"]).run(async |mut comm| {
        let sums = Sums::new();
        for &form in Form::ALL {
            sums.check(&mut comm, Case::new(form, 3, form.block_for(600_001, 3), 0)).await;
        }
    });
}

async fn check<T: Element>(
    comm: &mut Comm,
    reduce: Reduce,
    make: fn(usize) -> T,
    fold: fn(T, T) -> T,
) {
    let case = Case::new(Form::Allreduce, comm.size(), 1001, 0);
    Fold::pairwise(reduce, fold).check(comm, case, &Values::new(make)).await;
}

#[test]
#[ignore = "needs UCC"]
fn ucc_does_only_the_arithmetic_that_keeps_the_promises() {
    macro_rules! integers {
        ($comm:ident: $($type:ty)*) => {$(
            let make: fn(usize) -> $type = |random| random as $type;
            check(&mut $comm, Reduce::Sum, make, <$type>::wrapping_add).await;
            check(&mut $comm, Reduce::Prod, make, <$type>::wrapping_mul).await;
            check(&mut $comm, Reduce::Min, make, <$type>::min).await;
            check(&mut $comm, Reduce::Max, make, <$type>::max).await;
            check(&mut $comm, Reduce::BitAnd, make, |a, b| a & b).await;
            check(&mut $comm, Reduce::BitOr, make, |a, b| a | b).await;
            check(&mut $comm, Reduce::BitXor, make, |a, b| a ^ b).await;
        )*};
    }
    let body = on_tokio(async |mut comm| {
        integers!(comm: i8 u8 i16 u16 i32 u32 i64 u64);
        check(&mut comm, Reduce::Prod, |it| (it % 9) as f64, |a, b| a * b).await;
        let complex = |it| Complex::new((it % 9) as f32, (it % 7) as f32);
        check(&mut comm, Reduce::Sum, complex, |a, b| a + b).await;
        // The order of these sums shows in their bits.
        let rank = comm.rank();
        let terms = Vec::from_iter((0..99).map(|it| (1.0 + it as f32).powi(rank as i32).sqrt()));
        let sums = comm.allreduce(terms, Reduce::Sum).await.unwrap();
        let all = comm.gather(sums.clone(), vec![0.0; 4 * 99], 0).await.unwrap().1;
        assert!(rank != 0 || all == sums.repeat(4));

        let mean = comm.allreduce(vec![f32::MAX], Reduce::Avg).await.unwrap();
        assert_eq!(mean, [f32::MAX]);
        let least = comm.allreduce(vec![if rank == 2 { f32::NAN } else { 1.0 }], Reduce::Min);
        assert!(least.await.unwrap()[0].is_nan());
        let narrow = vec![f16::from_f32(if rank == 0 { 2048.0 } else { 2.0 })];
        assert_eq!(comm.allreduce(narrow, Reduce::Sum).await.unwrap()[0].to_f32(), 2054.0);
    });
    with_ucc(4, [APART])
        .run_and_check(body, |endings| assert_eq!(traced(endings).len(), 8 * 7 + 3));
}

#[test]
#[ignore = "needs UCC"]
fn ucc_is_left_out_on_one_host_and_where_order_matters() {
    let body = on_tokio(async |mut comm| {
        assert_eq!(comm.allreduce(vec![1.0; 99], Reduce::Sum).await.unwrap(), [3.0; 99]);
    });
    let layouts = ["", "UNISONO_HOST={rank} UNISONO_REPRODUCIBLE=1"];
    with_ucc(3, layouts).run_and_check(body, |endings| assert!(traced(endings).is_empty()));
}

#[test]
#[ignore = "needs UCC"]
fn ucc_serves_the_ranks_of_one_process_on_one_thread() {
    let settings = "UNISONO_TRANSPORT=ucx";
    with_ucc(1, [settings, "UNISONO_TRANSPORT=ucx UNISONO_IN_NETWORK=1"]).run_each(|| {
        let ranks = Comm::local(3).unwrap().into_iter().map(async |mut comm| {
            let mut twin = comm.duplicate().await?;
            drop(comm.allreduce(vec![1; 1 << 18], Reduce::Sum));
            let sums = [&mut comm, &mut twin].map(|it| it.allreduce(vec![2; 99], Reduce::Sum));
            assert_eq!(futures::future::try_join_all(sums).await?, [[6; 99]; 2]);
            futures::future::try_join(comm.close(), twin.close()).await
        });
        common::block_on(futures::future::try_join_all(ranks)).unwrap();
    });
}
