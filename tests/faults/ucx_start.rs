//! Loading and starting UCX and UCC.

use rustix::process::Resource;
use unisono::{Comm, Config, Error};

use crate::shortages::limit;
use crate::support::*;
use common::process::{descriptors, listening_addresses, mappings};
use common::{self, assert_says};

#[test]
fn ucx_with_any_number_of_descriptors_too_few_gives_a_system_error() {
    common::jobs([1]).variants(["UNISONO_TRANSPORT=ucx"]).run_each(|| {
        let mut limits = descriptors().len()..200;
        let mut comms = loop {
            limit(Resource::Nofile, limits.next().unwrap());
            match Comm::local(2) {
                Ok(comms) => break comms,
                Err(error @ Error::System { .. }) => assert_says(error, &["Too many open files"]),
                Err(other) => panic!("{other}"),
            }
        };
        let sums = comms.iter_mut().map(|comm| add_up(comm, 100_000));
        futures::executor::block_on(futures::future::try_join_all(sums)).unwrap();
    });
}

#[test]
fn preloading_loads_ucx_only_if_the_job_would_use_it() {
    let variants = ["UNISONO_TRANSPORT=auto", "UNISONO_TRANSPORT=tcp", "UNISONO_TRANSPORT=ucx"];
    common::jobs([1]).variants(variants).run_each(|| {
        let config = Config::from_env().unwrap();
        unisono::preload(&config).unwrap();
        let is_loaded = mappings().iter().any(|it| it.contains("libucp"));
        assert_eq!(is_loaded, config.transport == unisono::TransportChoice::Ucx);
    });
}

/// UCC starts multicast only in a context of that thread mode.
#[test]
#[ignore = "needs UCC"]
fn offload_to_multicast_gets_a_context_for_a_single_thread() {
    let settings = "UNISONO_HOST={rank} UNISONO_ALGORITHMS=allreduce=ucc UNISONO_IN_NETWORK=1 \
                    UCC_TL_MLX5_MCAST_ENABLE=try UCC_LOG_LEVEL=debug";
    let body = common::on_tokio(async |mut comm| add_up(&mut comm, 1 << 20).await.unwrap());
    common::jobs([3]).variants([settings]).run_and_check(body, |endings| {
        assert_lost(endings, &[]);
        let created = endings[0].output.lines().find(|it| it.contains("created ucc context"));
        assert_says(created.unwrap().to_lowercase(), &["single"]);
    });
}

#[test]
#[ignore = "needs UCC"]
fn offload_keeps_to_the_range_of_ports() {
    let settings = "UNISONO_HOST={rank} UNISONO_ALGORITHMS=allreduce=ucc UNISONO_PORTS=21000-21099";
    common::jobs([2]).variants([settings]).run(async |mut comm| {
        add_up(&mut comm, 1 << 20).await.unwrap();
        let ports = Vec::from_iter(listening_addresses().iter().map(|it| it.port()));
        assert!(ports.len() > 1 && ports.iter().all(|it| (21000..21100).contains(it)), "{ports:?}");
    });
}
