//! The example `search`, through real HTTP clients.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use common::process::eventually;
use common::{assert_says, example};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;
use unisono::f16;

use crate::arrays::npy;
use crate::{UNISONO, alone};

const DIMENSIONS: usize = 5;
type Vector = [f64; DIMENSIONS];

/// Halves are exact in every type, and so few values give many ties.
fn random_vector(random: &mut fastrand::Rng) -> Vector {
    std::array::from_fn(|_| f64::from(random.i8(-3..=3)) / 2.0)
}

fn encode(dtype: &str, value: f64) -> Vec<u8> {
    let mut bytes: Vec<u8> = match &dtype[1..] {
        "f2" => f16::from_f64(value).to_le_bytes().into(),
        "f4" => (value as f32).to_le_bytes().into(),
        _ => value.to_le_bytes().into(),
    };
    if dtype.starts_with('>') {
        bytes.reverse();
    }
    bytes
}

struct Service {
    process: Child,
    folder: TempDir,
    vectors: Vec<Vector>,
    shards: usize,
}

struct Setup {
    dtype: &'static str,
    is_fortran: bool,
    rows: usize,
    shards: usize,
    has_launcher: bool,
    /// The settings `--deadline` and `UNISONO_TIMEOUT`.
    limits: [&'static str; 2],
}

const USUAL: Setup = Setup {
    dtype: "<f4",
    is_fortran: false,
    rows: 200,
    shards: 3,
    has_launcher: false,
    limits: ["10m", "10m"],
};

impl Service {
    fn start(Setup { dtype, is_fortran, rows, shards, has_launcher, limits }: Setup) -> Service {
        let (folder, random) = (tempfile::tempdir().unwrap(), &mut fastrand::Rng::with_seed(1));
        let vectors = Vec::from_iter((0..rows).map(|_| random_vector(random)));
        let data = Vec::from_iter((0..rows * DIMENSIONS).flat_map(|at| match is_fortran {
            true => encode(dtype, vectors[at % rows][at / rows]),
            false => encode(dtype, vectors[at / DIMENSIONS][at % DIMENSIONS]),
        }));
        let (file, size) = (folder.path().join("vectors.npy"), shards.to_string());
        fs::write(&file, npy(dtype, is_fortran, &[rows, DIMENSIONS], &data)).unwrap();

        let mut command = Command::new(example!("search"));
        if has_launcher {
            command = Command::new(UNISONO);
            command.args(["run", "-n", &size, "--restarts", "9", "--"]).arg(example!("search"));
        }
        let log =
            File::options().create(true).append(true).open(folder.path().join("log")).unwrap();
        command
            .arg(file)
            .args(["--listen", "127.0.0.1:0", "--ranks", &size, "--deadline", limits[0]])
            .envs([("UCX_NET_DEVICES", "lo"), ("UNISONO_TIMEOUT", limits[1])])
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .process_group(0);
        let service = Service { process: command.spawn().unwrap(), folder, vectors, shards };
        service.wait_for_listener(1);
        service
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// The word after each occurrence of `start` in the log.
    fn logged(&self, start: &str) -> Vec<String> {
        let word = |rest: &str| Some(rest.split_once([',', '\n'])?.0.to_owned());
        self.log().split(start).skip(1).filter_map(word).collect()
    }

    fn wait_for_listener(&self, number: usize) {
        eventually("rank 0 listens", || self.logged("listening on http://").len() >= number);
    }

    fn address(&self) -> String {
        self.logged("listening on http://").pop().unwrap()
    }

    fn process_of(&self, rank: usize) -> Pid {
        let start = format!("rank {rank} is process ");
        eventually("the rank has started", || !self.logged(&start).is_empty());
        Pid::from_raw(self.logged(&start).pop().unwrap().parse().unwrap()).unwrap()
    }

    fn signal(&self, rank: usize, signal: Signal) {
        kill_process(self.process_of(rank), signal).unwrap();
    }

    fn post(&self, path: &str, body: &str) -> (u16, Value) {
        let request = ureq::post(format!("http://{}{path}", self.address())).config().proxy(None);
        let request =
            request.http_status_as_error(false).timeout_global(Some(Duration::from_secs(60)));
        let mut response = request.build().send(body).unwrap();
        (
            response.status().as_u16(),
            serde_json::from_reader(response.body_mut().as_reader()).unwrap(),
        )
    }

    /// Checks an answer against brute force over the shards that it claims, and returns the others.
    fn search(&self, seed: u64, k: usize) -> Vec<usize> {
        let query = random_vector(&mut fastrand::Rng::with_seed(seed));
        let (status, answer) =
            self.post("/search", &json!({ "vector": query, "k": k }).to_string());
        assert_eq!(status, 200, "{answer}");
        let shard = |missing: &Value| missing["shard"].as_u64().unwrap() as usize;
        let missing = Vec::from_iter(answer["missing"].as_array().unwrap().iter().map(shard));
        assert_eq!(answer["partial"], !missing.is_empty());

        let boundary = |shard| self.vectors.len() * shard / self.shards;
        let present = (0..self.shards).filter(|shard| !missing.contains(shard));
        let mut hits =
            Vec::from_iter(present.flat_map(|it| boundary(it)..boundary(it + 1)).map(|row| {
                let squares = self.vectors[row].iter().zip(query).map(|(a, b)| (a - b) * (a - b));
                (squares.sum::<f64>().sqrt(), row)
            }));
        hits.sort_by(|a, b| a.partial_cmp(b).unwrap());
        let hits =
            hits.iter().take(k).map(|(distance, row)| json!({ "row": row, "distance": distance }));
        assert_eq!(answer["hits"], Value::from_iter(hits), "seed {seed}");
        missing
    }

    fn wait_until_missing(&self, shards: &[usize]) {
        eventually(&format!("the shards {shards:?} are missing"), || self.search(0, 7) == shards);
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        println!("{}", self.log());
        kill_process_group(Pid::from_child(&self.process), Signal::KILL).unwrap();
        self.process.wait().unwrap();
    }
}

#[test]
fn answers_equal_brute_force_however_the_file_was_saved() {
    for (dtype, is_fortran, rows, shards) in [
        ("<f4", false, 200, 4),
        (">f4", true, 101, 3),
        ("<f8", true, 2, 5),
        (">f8", false, 50, 1),
        ("<f2", false, 1, 3),
        (">f2", true, 77, 2),
    ] {
        let service = Service::start(Setup { dtype, is_fortran, rows, shards, ..USUAL });
        for (seed, k) in (0..20).zip([1, 3, 10, rows, 10_000].into_iter().cycle()) {
            assert!(service.search(seed, k).is_empty());
        }
    }
}

#[test]
fn bad_queries_are_refused_with_the_cause() {
    let service = Service::start(USUAL);
    // This is one byte too many, so the service reads the whole body before it refuses it.
    let oversized = " ".repeat((64 << 10) + 64 * DIMENSIONS + 1);
    for (body, status, words) in [
        (r#"{"vector": [1, 2]}"#, 400, "has 2 dimensions, and the file's have 5"),
        (r#"{"vector": [1, 2, 3, 4, NaN]}"#, 400, "finite numbers"),
        (r#"{"vector": [1, 2, 3, 4, null]}"#, 400, "invalid type: null"),
        (r#"{"vector": [1, 2, 3, 4, 1e999]}"#, 400, "out of range"),
        (r#"{"vector": [1, 2, 3, 4, 1e200]}"#, 400, "holds 1e200"),
        (r#"{"vector": [1, 2, 3, 4, 5], "k": 0}"#, 400, "k is 0, and must be from 1 to 10000"),
        (r#"{"vector": [1, 2, 3, 4, 5], "k": -1}"#, 400, "k is -1"),
        (r#"{"vector": [1, 2, 3, 4, 5], "k": 1000000000000}"#, 400, "k is 1000000000000"),
        (r#"{"vector": [1, 2, 3, 4, 5], "top": 3}"#, 400, "unknown field `top`"),
        (r#"{"vector": [1, 2"#, 400, "not a query"),
        ("", 400, "not a query"),
        (&oversized, 413, "more than 65856 bytes"),
    ] {
        let answer = service.post("/search", body);
        assert_eq!(answer.0, status, "{answer:?}");
        assert_says(answer.1["error"].as_str().unwrap(), &[words]);
    }
    assert_eq!(service.post("/other", "").0, 404);
    let (_, answer) = service.post("/search", r#"{"vector": [1, 2, 3, 4, 5]}"#);
    assert_eq!(answer["hits"].as_array().unwrap().len(), 10);
}

#[test]
fn bad_files_and_a_taken_port_are_refused_once_and_clearly() {
    let folder = tempfile::tempdir().unwrap();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let last_is = |value: f64| [0.0, 0.0, 0.0, value].map(f64::to_le_bytes).concat();
    for (bytes, port, words) in [
        (None, 0, "No such file"),
        (Some(b"1,2,3\n4,5,6\n".into()), 0, "not a .npy file"),
        (Some(npy("<f4", false, &[4, 4], &[0; 63])), 0, "cut short"),
        (Some(npy("<f4", false, &[4], &[0; 16])), 0, "two axes"),
        (Some(npy("<f4", false, &[0, 4], &[])), 0, "no vectors"),
        (Some(npy("<c8", false, &[1, 1], &[0; 8])), 0, "complex"),
        (Some(npy("<U1", false, &[1, 1], &[0; 4])), 0, "astype(float)"),
        (Some(npy("<f8", false, &[4, 1], &last_is(f64::NAN))), 0, "row 3 holds NaN"),
        (Some(npy("<f8", true, &[2, 2], &last_is(f64::INFINITY))), 0, "row 1 holds inf"),
        (Some(npy("<f4", false, &[1, 1], &[0; 4])), taken.local_addr().unwrap().port(), "--listen"),
    ] {
        let file = folder.path().join("vectors.npy");
        bytes.inspect(|bytes| fs::write(&file, bytes).unwrap());
        let run =
            alone("search").arg(file).arg(format!("--listen=127.0.0.1:{port}")).assert().code(1);
        let errors = String::from_utf8_lossy(&run.get_output().stderr);
        assert_eq!(errors.matches(words).count(), 1, "{errors}");
    }
    let run = alone("search").assert().failure();
    assert_says(String::from_utf8_lossy(&run.get_output().stderr), &["a vector in each row"]);
}

#[test]
fn clients_that_disconnect_leave_the_service_whole() {
    let service = Service::start(USUAL);
    let body = r#"{"vector": [1, 2, 3, 4, 5], "k": 200}"#;
    let request =
        format!("POST /search HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let send = |len: usize| {
        let mut client = TcpStream::connect(service.address()).unwrap();
        client.write_all(&request.as_bytes()[..len]).unwrap();
        client
    };
    (0..=request.len()).for_each(|len| drop(send(len)));
    // A stopped rank keeps these queries waiting until their clients have gone.
    service.signal(2, Signal::STOP);
    let waiting = Vec::from_iter((0..100).map(|_| send(request.len())));
    assert_eq!(service.post("/search", "").0, 400);
    drop(waiting);
    service.signal(2, Signal::CONT);
    assert!((0..20).all(|seed| service.search(seed, 10).is_empty()));
}

#[test]
fn a_kill_under_load_fails_no_request() {
    for has_launcher in [false, true] {
        let service = Service::start(Setup { has_launcher, ..USUAL });
        let (is_over, partial) = (AtomicBool::new(false), [0; 3].map(AtomicUsize::new));
        let load = || {
            for seed in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                for shard in service.search(seed, 10) {
                    partial[shard].fetch_add(1, Ordering::Relaxed);
                }
            }
        };
        let kill = |rank: usize| {
            // Queries wait for a stopped rank, so some are certain to be under way when it dies.
            let (process, before) =
                (service.process_of(rank), partial[rank].load(Ordering::Relaxed));
            service.signal(rank, Signal::STOP);
            std::thread::sleep(Duration::from_millis(100));
            service.signal(rank, Signal::KILL);
            eventually("an answer is partial", || partial[rank].load(Ordering::Relaxed) > before);
            eventually("the rank is replaced", || service.process_of(rank) != process);
            service.wait_until_missing(&[]);
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|_| drop(scope.spawn(load)));
            let killing = scope.spawn(|| [2, 1, 2].map(kill)).join();
            is_over.store(true, Ordering::Relaxed);
            killing.unwrap();
        });
        assert_eq!(partial[0].load(Ordering::Relaxed), 0);
    }
}

#[test]
fn the_rank_that_serves_http_is_replaced_too() {
    for (has_launcher, victims) in
        [(false, &[0][..]), (true, &[0]), (true, &[0, 2]), (false, &[0, 1, 2])]
    {
        let service = Service::start(Setup { has_launcher, ..USUAL });
        service.wait_until_missing(&[]);
        victims.iter().for_each(|&rank| service.signal(rank, Signal::KILL));
        service.wait_for_listener(2);
        service.wait_until_missing(&[]);
    }
}

#[test]
fn a_frozen_rank_is_left_out_until_it_wakes_or_is_replaced() {
    for (has_launcher, shards) in [(false, 2), (true, 3)] {
        let service =
            Service::start(Setup { has_launcher, shards, limits: ["300ms", "6s"], ..USUAL });
        let frozen = service.process_of(1);
        service.signal(1, Signal::STOP);
        service.wait_until_missing(&[1]);
        service.signal(1, Signal::CONT);
        service.wait_until_missing(&[]);

        service.signal(1, Signal::STOP);
        eventually("the rank is given up", || service.log().contains("rank 1 is lost"));
        // The launcher replaces a rank only when it ends, as this one does once it wakes.
        if has_launcher {
            service.wait_until_missing(&[1]);
            service.signal(1, Signal::CONT);
        }
        eventually("the rank is replaced", || service.process_of(1) != frozen);
        service.wait_until_missing(&[]);
    }
}
