//! Ranks that lack memory, descriptors or rights.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use unisono::{Comm, Error, Reduce};

use crate::support::*;
use common::process::descriptors;
use common::{self, assert_says, block_on};

pub fn limit(resource: Resource, current: usize) {
    setrlimit(resource, Rlimit { current: Some(current as u64), ..getrlimit(resource) }).unwrap();
}

#[test]
fn every_descriptor_too_few_is_an_error() {
    common::jobs([1]).variants([""]).run_each(|| {
        let mut limits = descriptors().len()..200;
        let mut comms = loop {
            limit(Resource::Nofile, limits.next().unwrap());
            match Comm::local(3) {
                Ok(comms) => break comms,
                Err(error) => assert_says(&error, &["Too many open files"]),
            }
        };
        let sums = comms.iter_mut().map(|comm| add_up(comm, 100_000));
        futures::executor::block_on(futures::future::try_join_all(sums)).unwrap();
    });
}

#[test]
fn a_rank_without_descriptors_for_its_peers_leaves_nobody_waiting() {
    common::jobs([6]).variants([0, 5].map(|rank| format!("{SILENCE} POOR={rank}"))).run_each(
        || {
            block_on(async {
                let is_poor = std::env::var("POOR") == std::env::var("RANK");
                if is_poor {
                    limit(Resource::Nofile, descriptors().len() + 18);
                }
                let error = async { Comm::from_env().await?.barrier().await }.await.unwrap_err();
                assert_says(&error, if is_poor { &["Too many open files"] } else { &["rank"] });
            });
        },
    );
}

/// Linux counts the descriptors in flight of all the user's processes, and exempts root.
#[test]
fn ranks_wait_while_too_many_descriptors_are_on_their_way() {
    common::jobs([3]).variants([""]).run_each(|| {
        let (file, (sender, unread)) = (File::open("/").unwrap(), UnixStream::pair().unwrap());
        let (many, mut space) = ([file.as_fd(); 100], [MaybeUninit::uninit(); 512]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&many)));
        sendmsg(&sender, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
        let mut rights = capabilities(None).unwrap();
        rights.effective = CapabilitySet::empty();
        set_capabilities(None, rights).unwrap();
        limit(Resource::Nofile, 99);
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_secs(1));
            drop(unread);
        });
        block_on(async { add_up(&mut Comm::from_env().await?, 1000).await }).unwrap();
    });
}

#[test]
fn a_shortage_that_has_passed_does_not_keep_a_team_from_growing() {
    common::jobs([1]).variants([""]).run(async |mut comm| {
        if !is_joiner() {
            // The client gets the last descriptor, so the listener cannot accept it.
            limit(Resource::Nofile, 64);
            let job = std::env::var("UNISONO_JOB").unwrap();
            let mut hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/").ok()));
            hoard.pop();
            let status = unisono::status(Some(&job)).await.unwrap();
            assert!(status[0].to_string().contains("no answer"), "{status:?}");
            drop(hoard);
            limit(Resource::Nofile, 256);

            let mut joiner = start_joiner(&[("UNISONO_HOST", "another")]);
            comm = comm.grow(2, AMPLE).await.unwrap().expect("the joiner is admitted");
            add_up(&mut comm, 1000).await.unwrap();
            return assert!(joiner.wait().unwrap().success());
        }
        add_up(&mut comm, 1000).await.unwrap();
    });
}

#[test]
fn a_limit_on_file_sizes_is_an_error_and_not_a_signal() {
    job(1).run(async |comm| {
        limit(Resource::Fsize, 64 << 20);
        assert_says(comm.alloc::<u8>(100 << 20).unwrap_err(), &["allocating", "ulimit -f"]);
        assert_eq!(comm.alloc::<u8>(1 << 20).unwrap().len(), 1 << 20);
    });
}

#[test]
fn running_out_of_memory_is_an_error_on_every_rank() {
    job(3).run(async |mut comm| {
        assert_says(comm.alloc::<u64>(1 << 50).unwrap_err(), &["allocating", "memory"]);
        let mut values = vec![1u8; 256 << 20];
        add_up(&mut comm, 100_000).await.unwrap();
        pids(&mut comm).await;
        if comm.rank() == 1 {
            limit(Resource::As, memory("VmSize") + (64 << 20));
            assert_says(comm.alloc::<u8>(256 << 20).unwrap_err(), &["allocating", "memory"]);
            // The peers are late, so this rank must copy the borrowed buffer.
            let error = comm.allreduce(&mut values[..], Reduce::Max).await.unwrap_err();
            assert!(matches!(error, Error::System { .. }), "{error}");
        } else {
            let error = comm.recv(vec![0u8], 1, 0).await.unwrap_err();
            assert_says(&error, &["on rank 1", "memory"]);
        }
    });
}

/// Denies this process the reading and writing of others' memory, as a container does.
pub fn forbid_ptrace() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jt: u8| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_ptrace as u32, 3),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_readv as u32, 2),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_writev as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program outlives the call, which copies it.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(status, 0);
}

#[test]
fn large_operations_need_no_right_to_read_other_processes() {
    job(3).run_each(|| {
        if launch_rank() == 1 {
            forbid_ptrace();
        }
        block_on(async { add_up(&mut Comm::from_env().await?, 1 << 20).await }).unwrap();
    });
}
