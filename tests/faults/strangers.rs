//! Clients without the secret, at the listeners of a job that the test has started.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::process::Resource;
use unisono::Comm;

use crate::rendezvous::{PROTOCOL, hello, is_hung_up_on};
use crate::shortages::limit;
use crate::support::*;
use common::process::{descriptors, eventually, listening_addresses};
use common::{self, block_on};

/// A hello that a listener takes for a client's, and answers.
fn good_hello() -> Vec<u8> {
    let mut hello = hello(PROTOCOL);
    hello[20] = b'A';
    hello
}

/// A client that says nothing, stops somewhere in the handshake, guesses wrong, or sends garbage.
fn stranger(at: SocketAddr, random: &mut fastrand::Rng) -> Option<TcpStream> {
    let mut bytes = if random.bool() { good_hello() } else { Vec::new() };
    match random.u8(..3) {
        0 => bytes.truncate(random.usize(..=bytes.len())),
        1 => {}
        _ => bytes.extend(std::iter::repeat_with(|| random.u8(..)).take(2000)),
    }
    let mut stream = TcpStream::connect(at).ok()?;
    stream.write_all(&bytes).ok().map(|()| stream)
}

fn rendezvous() -> SocketAddr {
    let address = std::env::var("UNISONO_RENDEZVOUS").unwrap().parse().unwrap();
    eventually("the rendezvous is open", || TcpStream::connect(address).is_ok());
    address
}

/// Rank 0 has fewer descriptors than there are strangers at any time.
#[test]
fn a_job_forms_while_strangers_keep_coming() {
    common::jobs([2]).variants([format!("UNISONO_HOST={{rank}} {}", over_tcp())]).run_each(|| {
        let form = || block_on(async { add_up(&mut Comm::from_env().await?, 100_000).await });
        if launch_rank() == 0 {
            limit(Resource::Nofile, 192);
            return form().unwrap();
        }
        let (at, mut random) = (rendezvous(), fastrand::Rng::with_seed(1));
        let mut open = Vec::from_iter((0..200).filter_map(|_| stranger(at, &mut random)));
        let has_formed = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !has_formed.load(Relaxed) {
                    open.retain(|stream| !is_hung_up_on(stream));
                    open.extend((open.len()..200).filter_map(|_| stranger(at, &mut random)));
                    std::thread::sleep(Duration::from_millis(5));
                }
            });
            let formed = form();
            has_formed.store(true, Relaxed);
            formed.unwrap();
        });
    });
}

/// The first job has a port on loopback for data alone, and the second one for everything.
#[test]
fn strangers_take_neither_memory_nor_descriptors_from_a_running_job() {
    let variants = [String::new(), over_tcp()].map(|it| format!("UNISONO_TRANSPORT=tcp {it}"));
    common::jobs([2]).variants(variants).run(async |mut comm| {
        add_up(&mut comm, 10_000).await.unwrap();
        let listeners = comm.allgather_value(&listening_addresses()).await.unwrap();
        let [at] = listeners[0][..] else { panic!("a rank has one port: {listeners:?}") };
        let (mut random, mut open) = (fastrand::Rng::with_seed(2), Vec::new());
        let (first_descriptors, first_memory) = (descriptors().len(), memory("RssAnon"));
        for _ in 0..20 {
            if comm.rank() == 1 {
                open.extend((0..40).filter_map(|_| stranger(at, &mut random)));
            }
            add_up(&mut comm, 10_000).await.unwrap();
            if comm.rank() == 0 {
                assert!(descriptors().len() <= first_descriptors + 140);
                assert!(memory("RssAnon") < first_memory + (4 << 20));
            }
        }
        eventually("all but the last are turned away", || {
            open.iter().filter(|stream| !is_hung_up_on(stream)).count() <= 128
        });
        add_up(&mut comm, 10_000).await.unwrap();
    });
}

#[test]
fn guesses_of_the_secret_are_slowed_down() {
    common::jobs([2]).variants([over_tcp()]).run_each(|| {
        if launch_rank() == 1 {
            let (at, start) = (rendezvous(), Instant::now());
            for _ in 0..400 {
                let (mut stream, mut answer) = (TcpStream::connect(at).unwrap(), Vec::new());
                stream.write_all(&[good_hello(), vec![7; 48]].concat()).unwrap();
                stream.read_to_end(&mut answer).unwrap();
                assert_eq!(answer[good_hello().len()..], [0; 48], "no proof is given away");
            }
            assert!(start.elapsed() > Duration::from_secs(1));
        }
        block_on(async { Comm::from_env().await?.barrier().await }).unwrap();
    });
}
