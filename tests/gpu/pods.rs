//! Four ranks as two pods, with NCCL or mapped memory inside each and the network between them.

use std::time::Duration;

use common::case::Case;
use common::case::Form::{self, *};
use common::{Ending, on_tokio};
use rustix::process::{Signal, getpid, kill_process};
use unisono::Reduce::{Avg, BitXor, Sum};
use unisono::{Comm, Config, Error, GpuChoice, GpuRoute, PodAllreduce};

use crate::check::{Kind, check, sweep};
use crate::{
    NATIVE_BETWEEN_HOSTS, NCCL, assert_forced_path, assert_ran, download, gpu, jobs_with, upload,
};

/// Elements in a vector of three chunks, of which the last is short.
const CHUNKED: usize = (2 << 20) + 4321;

fn with_nccl(settings: &str) -> String {
    format!("{NCCL} UNISONO_HOST={{pair}} UCX_TLS=tcp UNISONO_POD_SIZE=2 {settings}")
}

/// Without NCCL, hosts are pods by default.
fn natively(settings: &str) -> String {
    format!("{NATIVE_BETWEEN_HOSTS} {settings}")
}

async fn check_form(comm: &mut Comm, form: Form, len: usize) {
    let case = Case::new(form, comm.size(), form.block_for(len, comm.size()), 0);
    check(comm, &gpu(), Kind::Owned, case, Sum).await;
}

/// Fails unless data has gone only to the other rank of this pod and, from a leader, to the rank
/// with the same position in the other pod.
#[track_caller]
fn assert_two_levels(comm: &Comm, is_leader: bool) {
    assert_forced_path(comm);
    let in_pod = (comm.gpu_path() == Some(GpuChoice::Native)).then_some(GpuRoute::Direct);
    let routes = [1, 2, 3].map(|it| comm.gpu_route(comm.rank() ^ it));
    assert_eq!(routes, [in_pod, is_leader.then_some(GpuRoute::Pinned), None]);
}

async fn allreduces(mut comm: Comm) {
    let (stream, rank) = (gpu(), comm.rank());
    let form = Config::from_env().unwrap().pod_allreduce;
    check_form(&mut comm, Allreduce, CHUNKED * if form == PodAllreduce::Split { 2 } else { 1 })
        .await;
    check_form(&mut comm, AllreduceInto, 100_000).await;
    check(&mut comm, &stream, Kind::Mappable, Case::new(Allreduce, 4, 100_001, 0), BitXor).await;
    let mean = comm.allreduce(upload(&stream, &vec![rank as f32; 100_001]), Avg).await.unwrap();
    assert!(download(&mean) == vec![1.5; 100_001]);
    assert_ran(&comm, &format!("allreduce=pods({form})"), 4);
    assert_two_levels(&comm, form != PodAllreduce::Coalesce || rank % 2 == 0);
    comm.close().await.unwrap();
}

const FORMS: [&str; 3] = [
    "UNISONO_POD_ALLREDUCE=replicate",
    "UNISONO_POD_ALLREDUCE=split",
    "UNISONO_POD_ALLREDUCE=coalesce",
];

#[test]
#[ignore = "needs a GPU"]
fn each_form_of_allreduce_with_nccl_inside() {
    jobs_with([4], FORMS.map(with_nccl)).run(allreduces);
}

#[test]
#[ignore = "needs a GPU"]
fn each_form_of_allreduce_with_mapped_memory_inside() {
    jobs_with([4], FORMS.map(natively)).run(allreduces);
}

#[test]
#[ignore = "needs a GPU"]
fn the_other_collectives_keep_to_two_levels_or_ignore_the_pods() {
    jobs_with([4], [with_nccl(""), natively("")]).run(async |mut comm| {
        for form in [Broadcast, Allgather, Alltoall, ReduceScatter, Reduce] {
            let chunks = if let Broadcast | Reduce = form { 1 } else { 2 };
            check_form(&mut comm, form, chunks * CHUNKED).await;
        }
        assert_two_levels(&comm, true);
        for len in [1, 40_001] {
            sweep(&mut comm, &gpu(), Kind::Owned, len, Sum).await;
        }
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn survivors_of_a_death_between_chunks_go_on_in_uneven_pods() {
    let rank = on_tokio(async |mut comm| {
        let stream = gpu();
        let slice = stream.alloc_zeros::<u64>(1 << 28).unwrap();
        check_form(&mut comm, Allreduce, 500_000).await;
        let op = comm.allreduce(slice, Sum);
        if comm.rank() == 3 {
            tokio::time::sleep(Duration::from_millis(100)).await;
            return kill_process(getpid(), Signal::KILL).unwrap();
        }
        let error = op.await.unwrap_err();
        assert!(matches!(error, Error::PeerLost { rank: 3, .. }), "{error}");
        let mut rest = comm.shrink().await.unwrap();
        comm.close().await.unwrap_err();
        for form in [Allreduce, Broadcast, Allgather, Alltoall] {
            check_form(&mut rest, form, 200_003).await;
        }
        assert_forced_path(&rest);
        rest.close().await.unwrap();
    });
    let check = |endings: &[Ending]| assert!(endings[..3].iter().all(|it| it.status.success()));
    jobs_with([4], [with_nccl("")]).run_and_check(rank, check);
}
