//! The rendezvous: who gets in, and what the others are told.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use unisono::{Comm, Config, Error, Result};

use crate::support::*;
use common::process::eventually;
use common::{self, assert_says, block_on};

pub const PROTOCOL: u32 = 6;

fn connect(change: impl FnOnce(&mut Config)) -> Result<Comm> {
    let mut config = Config::from_env().unwrap();
    change(&mut config);
    block_on(Comm::connect(config))
}

fn rendezvous() -> String {
    std::env::var("UNISONO_RENDEZVOUS").unwrap()
}

pub fn hello(protocol: u32) -> Vec<u8> {
    [b"unisono\n".as_slice(), &protocol.to_le_bytes(), &[0; 8], b"B", &[0; 32]].concat()
}

pub fn is_hung_up_on(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    // What the listener has answered is read first.
    !stream
        .read_to_end(&mut Vec::new())
        .is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock)
}

#[test]
fn strangers_are_turned_away_and_the_job_still_forms() {
    job_with(2, &over_tcp()).run_each(|| {
        let mut silent = Vec::new();
        if launch_rank() == 1 {
            eventually("the rendezvous is open", || TcpStream::connect(rendezvous()).is_ok());
            let stray = || TcpStream::connect(rendezvous()).unwrap();
            stray().write_all(b"GET").unwrap();
            for start in [hello(PROTOCOL), vec![0xff; 4]] {
                assert!(stray().write_all(&[start, vec![0xff; 64 << 20]].concat()).is_err());
            }
            silent.extend((0..300).map(|_| stray()));
            silent[299].write_all(&hello(PROTOCOL)[..20]).unwrap();
            eventually("the oldest are turned away", || silent[..150].iter().all(is_hung_up_on));
            let other_secret = connect(|config| config.secret = Some("guess".to_owned().into()));
            assert_says(other_secret.unwrap_err(), &["secret", "UNISONO_SECRET"]);
            let other_job = connect(|config| config.job = Some("another".into()));
            assert_says(other_job.unwrap_err(), &["their job"]);
        }
        block_on(add_up(&mut connect(|_| ()).unwrap(), 1000)).unwrap();
    });
}

/// Has rank 1 dial a server that answers with `protocol`. Gives the error, and all that was sent.
fn dial_a_mock(protocol: u32, check: impl FnOnce(Error, Vec<u8>)) {
    common::jobs([1]).variants(["RANK=1 WORLD_SIZE=2 UNISONO_SECRET=open-sesame"]).run_each(|| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let server = std::thread::spawn(move || {
            let (mut stream, mut heard) = (listener.accept().unwrap().0, Vec::new());
            stream.write_all(&[hello(protocol), vec![0; 48]].concat()).unwrap();
            let _ = stream.read_to_end(&mut heard);
            heard
        });
        let error = connect(|config| config.rendezvous = Some(address)).unwrap_err();
        check(error, server.join().unwrap());
    });
}

#[test]
fn another_protocol_version_is_named() {
    dial_a_mock(999, |error, _| assert_says(&error, &["protocol version 999", "same version"]));
}

#[test]
fn a_server_without_the_secret_is_told_neither_it_nor_anything_else() {
    dial_a_mock(PROTOCOL, |error, heard| {
        assert_says(&error, &["differ in their secret"]);
        assert_eq!(heard.len(), hello(PROTOCOL).len() + 48, "a hello and a proof");
        assert!(!format!("{error} {}", String::from_utf8_lossy(&heard)).contains("sesame"));
    });
}

#[test]
fn a_private_secret_is_made_on_first_use() {
    let home = tempfile::tempdir().unwrap();
    let settings =
        format!("UNISONO_RENDEZVOUS={} XDG_CONFIG_HOME={}", free_address(), home.path().display());
    if common::is_rank() {
        drop(home);
        return job(4).run(async |mut comm| add_up(&mut comm, 10).await.unwrap());
    }
    job_with(4, &settings).run_each(|| ());
    let secret = std::fs::metadata(home.path().join("unisono/secret")).unwrap();
    assert_eq!((secret.permissions().mode() & 0o777, secret.len()), (0o600, 65));
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    let variants = [String::new(), over_tcp()].map(|it| format!("UNISONO_START_TIMEOUT=4s {it}"));
    common::jobs([3]).variants(variants).run_each(|| {
        if launch_rank() != 1 {
            let error = connect(|_| ()).unwrap_err();
            assert!(matches!(&error, Error::Timeout { ranks, .. } if *ranks == [1]), "{error}");
        }
    });
}

#[test]
fn two_claims_to_a_rank_are_named() {
    common::jobs([2]).variants(["WORLD_SIZE=3 RANK=0"]).run_each(|| {
        let process = format!("process {} ", std::process::id());
        assert_says(connect(|_| ()).unwrap_err(), &[&process, "claim rank 0"]);
    });
}

#[test]
fn two_jobs_that_start_at_once_do_not_mix() {
    job(4).run_each(|| {
        block_on(async {
            let configs = [0, 1].map(|number| {
                let mut config = Config::from_env().unwrap();
                config.job = config.job.map(|job| format!("{job}-{number}"));
                Comm::connect(config)
            });
            let mut comms = futures::future::try_join_all(configs).await.unwrap();
            let sums = [0, 1].map(|job| comms[job].allreduce(vec![job + 1], unisono::Reduce::Sum));
            assert_eq!(futures::future::try_join_all(sums).await.unwrap(), [[4], [8]]);
        });
    });
}

#[test]
fn a_joiner_without_a_job_is_told_at_once() {
    common::jobs([1]).variants(["UNISONO_JOB= UNISONO_JOIN=1"]).run_each(|| {
        assert_says(connect(|_| ()).unwrap_err(), &["no job to join", "UNISONO_JOB"]);
    });
}

#[test]
#[ignore = "needs root, to act as a second user"]
fn another_user_is_turned_away_from_a_rank() {
    common::jobs([1]).run(async |_comm| {
        let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
        let is_own = |line: &&str| {
            let socket = format!("socket:[{}]", line.split_whitespace().nth(6).unwrap());
            common::process::descriptors().iter().any(|it| it.1 == socket)
        };
        let listener = sockets.lines().filter(|line| line.contains(" @unisono/")).find(is_own);
        let listener =
            SocketAddr::from_abstract_name(listener.unwrap().split_once(" @").unwrap().1).unwrap();
        for (user, is_answered) in [(0, true), (65534, false)] {
            let connect_as_user = || {
                rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(user)).unwrap();
                let mut stream = UnixStream::connect_addr(&listener)?;
                stream.write_all(&hello(PROTOCOL)).and_then(|()| stream.read_exact(&mut [0]))
            };
            assert_eq!(
                std::thread::scope(|it| it.spawn(connect_as_user).join()).unwrap().is_ok(),
                is_answered
            );
        }
    });
}

#[test]
fn a_network_that_the_machine_lacks_is_named_and_no_peer_is_blamed() {
    let variants = ["LO", "127.0.0.1", "::1", "absent_0:1,eht0"]
        .map(|network| format!("UNISONO_HOST={{rank}} UNISONO_NETWORK={network}"));
    common::jobs([2]).variants(variants).run_each(|| {
        assert_says(connect(|_| ()).unwrap_err(), &["UNISONO_NETWORK", "no device", "lo"]);
    });
}

/// The launcher's variables describe teams of one, make no sense, or are missing.
#[test]
fn a_rank_and_a_size_in_the_config_replace_the_launchers() {
    let variants = [
        "GIVEN={rank} RANK=0 WORLD_SIZE=1".into(),
        "GIVEN={rank} RANK=two WORLD_SIZE=9 LOCAL_WORLD_SIZE=1 UNISONO_HOST={rank}".into(),
        format!("GIVEN={{rank}} RANK= WORLD_SIZE= UNISONO_JOB= {}", over_tcp()),
    ];
    common::jobs([2]).variants(variants).run_each(|| {
        let rank = 1 - std::env::var("GIVEN").unwrap().parse::<usize>().unwrap();
        let mut config = Config::from_env().unwrap();
        (config.rank, config.size) = (Some(rank), Some(2));
        let mut comm = Comm::connect_blocking(config).unwrap();
        assert_eq!((comm.rank(), comm.size()), (rank, 2));
        assert_eq!(comm.allreduce(vec![rank + 1], unisono::Reduce::Sum).wait().unwrap(), [3]);
    });
}

#[test]
fn a_wrong_rank_or_size_in_the_config_is_named() {
    for (rank, size, words) in [
        (Some(0), None, "set both or neither"),
        (None, Some(2), "set both or neither"),
        (Some(2), Some(2), "no rank 2 among 2"),
        (Some(0), Some(0), "not 0"),
        (Some(0), Some(2), "UNISONO_JOB"),
    ] {
        let mut config = Config::default();
        (config.rank, config.size) = (rank, size);
        assert_says(Comm::connect_blocking(config).unwrap_err(), &[words]);
    }
}

#[test]
fn a_blocking_connect_works_inside_an_executor_too() {
    job(2).run_each(|| {
        block_on(async {
            let mut comm = Comm::connect_blocking(Config::from_env().unwrap()).unwrap();
            add_up(&mut comm, 10).await.unwrap();
        })
    });
}

/// The secret is a pipe that stands in for a slow file server: reading it lasts until the caller's own
/// thread writes to it.
#[test]
fn reading_the_secret_does_not_block_the_callers_thread() {
    common::jobs([1]).variants(["UNISONO_SECRET="]).run_each(|| {
        let home = tempfile::tempdir().unwrap();
        let secret = home.path().join("unisono/secret");
        std::fs::create_dir(home.path().join("unisono")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &secret, 0o600.into()).unwrap();
        // SAFETY: no other thread of this process reads the environment yet.
        unsafe { std::env::set_var("XDG_CONFIG_HOME", home.path()) };
        let mut config = Config::from_env().unwrap();
        config.rendezvous = Some(free_address());
        block_on(async {
            let mut connecting = std::pin::pin!(Comm::connect(config));
            assert!(futures::FutureExt::now_or_never(&mut connecting).is_none());
            std::fs::write(&secret, "open-sesame").unwrap();
            assert_eq!(connecting.await.unwrap().size(), 1);
        });
    });
}
