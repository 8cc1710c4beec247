//! What can be seen and done on the network between hosts, which are [namespaces](crate::namespaces).

use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SocketType};
use unisono::{Comm, Config, Error};

use crate::namespaces::{as_hosts, shell, variable};
use crate::relay::{relay, release_relay};
use crate::support::*;
use common::{Ending, assert_says, block_on};

const MARKER: &[u8] = b"a payload that anyone would recognise";

/// A socket that gets a copy of every packet of this host.
fn start_capture() -> OwnedFd {
    let all = Some(rustix::net::eth::ALL);
    rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, all).unwrap()
}

fn captured(capture: &OwnedFd) -> Vec<u8> {
    let (mut packet, mut all) = (vec![0; 1 << 17], Vec::new());
    while let Ok((len, _)) = rustix::net::recv(capture, &mut packet[..], RecvFlags::DONTWAIT) {
        all.extend(&packet[..len]);
    }
    all
}

#[test]
#[ignore = "needs user namespaces"]
fn a_capture_shows_the_payload_only_where_both_ranks_allow_it() {
    let work = || {
        let (capture, payload) = (start_capture(), MARKER.repeat(500));
        let mut comm = Comm::connect_blocking(Config::from_env().unwrap()).unwrap();
        let start = captured(&capture);
        let own = if comm.rank() == 0 { payload.clone() } else { vec![0; payload.len()] };
        assert!(comm.broadcast(own, 0).wait().unwrap() == payload);
        comm.barrier().wait().unwrap();
        let wire = [start, captured(&capture)].concat();
        let shows = |text: &[u8]| wire.windows(text.len()).any(|it| it == text);
        assert!(wire.len() > payload.len() && shows(b"unisono\n"), "the capture works");
        assert_eq!(shows(MARKER), variable("PLAIN") == "1");
        assert!(!shows(b"open-sesame") && !shows(variable("UNISONO_JOB").as_bytes()));
    };
    let settings = [
        "PLAIN=0 UNISONO_NETWORK=",
        "PLAIN=1 UNISONO_NETWORK=eth0",
        "PLAIN=0 UNISONO_NETWORK=eth0 UNISONO_ENCRYPT=true",
        "PLAIN=1 UNISONO_NETWORK= UNISONO_ENCRYPT=false",
        // The ranks differ, or the data must take another network than the named one.
        "PLAIN=0 UNISONO_NETWORK=eth0 UNISONO_ENCRYPT={rank}",
        "PLAIN=0 UNISONO_NETWORK=eth{rank}",
        "PLAIN=0 UNISONO_NETWORK=lo",
    ];
    as_hosts(2, &settings, work, |endings| endings.iter().for_each(Ending::assert_success));
}

/// Hosts 0 and 1 share no network. Host 2 is no rank: it passes their connections on, and flips one
/// bit of each after `FLIP` bytes.
#[test]
#[ignore = "needs user namespaces"]
fn altered_bytes_give_an_error_and_never_wrong_data() {
    let work = || {
        let (rank, subnet) = (launch_rank(), variable("SUBNET"));
        if rank == 2 {
            let [first, second] = [format!("10.1.{subnet}.1"), format!("10.2.{subnet}.2")];
            let forwarded = [(7000, &*first), (7001, &first), (7002, &second)];
            return relay(&forwarded, variable("FLIP").parse().ok(), 2);
        }
        shell(&format!("ip address flush dev eth0; ip address flush dev eth{}", 2 - rank));
        let relay = format!("10.{}.{subnet}.3", rank + 1);
        let mut config = Config::from_env().unwrap();
        (config.rank, config.size) = (Some(rank), Some(2));
        config.rendezvous = Some(format!("{relay}:7000"));
        config.ports = Some(7001 + rank as u16..=7001 + rank as u16);
        let error = block_on(async {
            let mut comm = Comm::connect(config).await.unwrap();
            work_until_failure(&mut comm).await
        });
        assert!(matches!(error, Error::PeerLost { .. }), "{error}");
        println!("{error}");
        release_relay(&relay);
    };
    let settings = [9000, 300_001].map(|at| format!("{SILENCE} UNISONO_NETWORK= FLIP={at}"));
    as_hosts(3, &[&settings[0], &settings[1]], work, |endings| {
        endings.iter().for_each(Ending::assert_success);
        assert_says([&*endings[0].output, &endings[1].output].concat(), &["altered"]);
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn what_cannot_encrypt_is_refused_on_all_ranks_if_one_must_encrypt() {
    let work = || {
        let error = block_on(Comm::from_env()).unwrap_err();
        let words = ["on rank 1", "UCX, which cannot encrypt"][launch_rank()];
        assert_says(error, &["UNISONO_ENCRYPT", words]);
    };
    let settings = "UNISONO_ENCRYPT={rank} UNISONO_TRANSPORT=ucx";
    as_hosts(2, &[settings], work, |endings| endings.iter().for_each(Ending::assert_success));
}
