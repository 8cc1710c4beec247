//! What a rank opens, loads and changes in its process, and that it gives all of it back.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};

use common::process::{
    descriptors, entries, eventually, internet_sockets, mappings, shared_mappings,
};
use common::{ALL_LAYOUTS, BOTH_TRANSPORTS, assert_says, jobs, ring};
use futures::executor::block_on;
use unisono::{Comm, Config, Error, Reduce};

const TRAFFIC: usize = 4 << 20;

/// Small and large collectives and messages.
async fn make_traffic(comm: &mut Comm) {
    let (next, previous) = ring(comm);
    for len in [1, 100, TRAFFIC / 8] {
        let sum = comm.allreduce(comm.alloc::<u64>(len).unwrap(), Reduce::Sum).await.unwrap();
        comm.sendrecv(sum, next, vec![0; len], previous, 0).await.unwrap();
    }
}

/// Zero for a socket that is not TCP's.
fn bytes_received(socket: &OwnedFd) -> u64 {
    let (mut info, mut len) =
        (MaybeUninit::<libc::tcp_info>::zeroed(), size_of::<libc::tcp_info>() as _);
    // SAFETY: it writes at most `len` bytes, and all of the fields are integers.
    unsafe {
        let into = info.as_mut_ptr().cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len);
        info.assume_init().tcpi_bytes_received
    }
}

#[test]
fn a_job_on_one_host_needs_no_port_no_ucx_and_no_file_in_dev_shm() {
    jobs([3]).variants(["UNISONO_UCX_LIBRARY=/absent/libucp.so.0", ""]).run(async |mut comm| {
        make_traffic(&mut comm).await;
        let sockets = internet_sockets();
        assert!(sockets.is_empty(), "{sockets:?}");
        for held in mappings().into_iter().chain(descriptors().into_iter().map(|it| it.1)) {
            assert!(!["libuc", "/dev/shm", "SYSV"].iter().any(|it| held.contains(it)), "{held}");
        }
    });
}

/// `OVER_TCP` marks the jobs that show that such traffic would be seen.
#[test]
fn transports_keep_to_loopback_and_ucx_uses_shared_memory_within_a_host() {
    let ucx = BOTH_TRANSPORTS[1];
    let variants =
        [ucx, &format!("{ucx} UCX_TLS=tcp,self OVER_TCP=1"), "UNISONO_HOST={rank} OVER_TCP=1"];
    jobs([2]).variants(variants).run_each(|| {
        // SAFETY: no other thread is at work yet.
        unsafe { std::env::remove_var("UCX_NET_DEVICES") };
        let mut comm = block_on(Comm::from_env()).unwrap();
        block_on(make_traffic(&mut comm));
        let sockets = internet_sockets();
        assert!(sockets.iter().all(|(_, address)| address.ip().is_loopback()), "{sockets:?}");
        let received = sockets.iter().map(|(socket, _)| bytes_received(socket)).sum::<u64>();
        match std::env::var_os("OVER_TCP") {
            Some(_) => assert!(received > TRAFFIC as u64, "{received} bytes came over TCP"),
            None => assert!(received < 1000, "{received} bytes came over TCP"),
        }
        drop(sockets);
        comm.barrier().wait().unwrap();
    });
}

#[test]
fn loading_ucx_leaves_signal_handlers_alone() {
    fn handlers() -> Vec<usize> {
        let handler = |signal| {
            let mut action = MaybeUninit::<libc::sigaction>::zeroed();
            // SAFETY: this only reads the signal's action, and zeros are a valid one too.
            unsafe {
                libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
                action.assume_init().sa_sigaction
            }
        };
        (1..=libc::SIGRTMAX()).map(handler).collect()
    }
    jobs([2]).variants([BOTH_TRANSPORTS[1]]).run_each(|| {
        let before = handlers();
        let mut comm = block_on(Comm::from_env()).unwrap();
        block_on(make_traffic(&mut comm));
        assert!(mappings().iter().any(|line| line.contains("libucp")));
        assert_eq!(handlers(), before);
        comm.close().wait().unwrap();
        assert_eq!(handlers(), before);
    });
}

#[test]
fn ucx_that_is_wanted_but_absent_is_a_clear_error() {
    let variant = format!("{} UNISONO_UCX_LIBRARY=/absent/libucp.so.0", BOTH_TRANSPORTS[1]);
    jobs([2]).variants([variant]).run_each(|| {
        let error = block_on(Comm::from_env()).unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        assert_says(&error, &["/absent/libucp.so.0", "Install UCX", "UNISONO_UCX_LIBRARY"]);
    });
}

/// A network is named, but it has no RDMA.
#[test]
fn hosts_without_rdma_never_load_ucx_and_need_none() {
    let libraries = ["", "/absent/libucp.so.0", "/dev/null"];
    let variants = libraries.map(|it| format!("UNISONO_HOST={{rank}} UNISONO_UCX_LIBRARY={it}"));
    jobs([2]).variants(variants).run(async |mut comm| {
        make_traffic(&mut comm).await;
        assert!(mappings().iter().all(|line| !line.contains("libuc")));
    });
}

#[test]
fn nothing_is_left_after_the_last_comm() {
    let held = || [entries("/proc/self/task").len(), descriptors().len(), shared_mappings()];
    jobs([3]).variants(ALL_LAYOUTS.into_iter().chain([common::TCP])).run_each(|| {
        // The first tokio runtime of a process opens a pair of sockets for good.
        common::block_on(async {});
        let before = held();
        let mut comm = block_on(Comm::from_env()).unwrap();
        let mut team = comm.duplicate().wait().unwrap();
        let mut survivor = comm.alloc::<u8>(9).unwrap();
        drop(comm);
        block_on(make_traffic(&mut team));
        assert!(held().iter().zip(before).all(|(&now, before)| now > before), "{:?}", held());
        drop(team);
        survivor.fill(1);
        drop(survivor);

        let configs = vec![Config::from_env().unwrap(); 2];
        let locals = Comm::local_with(configs).unwrap().into_iter();
        block_on(futures::future::join_all(
            locals.map(async |mut comm| make_traffic(&mut comm).await),
        ));
        // The kernel lists a thread for a moment after it has been joined.
        eventually("the threads have gone", || held()[0] == before[0]);
        assert_eq!(held(), before, "{:#?}", descriptors());
    });
}
