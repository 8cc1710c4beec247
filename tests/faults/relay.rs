//! A host that forwards ports, as a load balancer or an ssh tunnel does.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread::{sleep, spawn};
use std::time::Duration;

const RELEASE_PORT: u16 = 7999;

/// Forwards each of the ports to the same port of its host, until so many `users` have released the
/// relay. The byte at offset `flip` of each direction is altered.
pub fn relay(forwarded: &[(u16, &str)], flip: Option<usize>, users: usize) {
    let listen = |port| TcpListener::bind(("0.0.0.0", port)).unwrap();
    let releases = listen(RELEASE_PORT);
    for &(port, host) in forwarded {
        let (listener, target) = (listen(port), format!("{host}:{port}"));
        spawn(move || forward(listener, &target, flip, Duration::ZERO));
    }
    releases.incoming().take(users).for_each(drop);
}

/// Returns an address on loopback that leads to `target`, with `delay` in each direction.
pub fn delay_to(target: String, delay: Duration) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    spawn(move || forward(listener, &target, None, delay));
    address
}

fn forward(listener: TcpListener, target: &str, flip: Option<usize>, delay: Duration) {
    for client in listener.incoming().flatten() {
        let Ok(server) = TcpStream::connect(target) else { continue };
        let back = [&server, &client].map(|it| it.try_clone().unwrap());
        spawn(move || pass_on(back, flip, delay));
        spawn(move || pass_on([client, server], flip, delay));
    }
}

pub fn release_relay(host: &str) {
    TcpStream::connect((host, RELEASE_PORT)).unwrap();
}

fn pass_on([mut from, mut to]: [TcpStream; 2], flip: Option<usize>, delay: Duration) {
    let (mut bytes, mut passed) = ([0; 4096], 0);
    to.set_nodelay(true).unwrap();
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        if let Some(byte) = flip.and_then(|at| bytes[..len].get_mut(at.checked_sub(passed)?)) {
            *byte ^= 4;
        }
        passed += len;
        sleep(delay);
        if to.write_all(&bytes[..len]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}
