//! What the tests and benchmarks of the workspace share. They import it as `common`.
//!
//! The root of the crate runs a test's body as the ranks of a job in real processes. It does so by
//! starting the test binary again, once for each rank, with a filter that selects the same test.

pub mod arrays;
pub mod case;
pub mod process;
pub mod programs;
pub mod random;
pub mod suites;
pub mod threads;
pub mod timing;

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use unisono::Comm;

pub const ALL_SIZES: [usize; 7] = [1, 2, 3, 4, 5, 7, 8];
/// Our shared memory, and UCX. As under `unisono run`, UCX may use its own shared memory.
pub const BOTH_TRANSPORTS: [&str; 2] =
    ["UNISONO_TRANSPORT=auto", "UNISONO_TRANSPORT=ucx UCX_TLS=all"];
/// TCP between all ranks. It is encrypted here, and plain between hosts, as tests name loopback.
pub const TCP: &str = "UNISONO_TRANSPORT=tcp UNISONO_ENCRYPT=true";
/// Shared memory, UCX, and several hosts, which use shared memory within a host and TCP between hosts.
pub const ALL_LAYOUTS: [&str; 3] = [BOTH_TRANSPORTS[0], BOTH_TRANSPORTS[1], "UNISONO_HOST={apart}"];

const IS_RANK: &str = "TEST_IS_RANK";

/// For how long a job may run. `TEST_LIMIT` gives other seconds, as a long soak needs.
fn time_limit() -> Duration {
    Duration::from_secs(std::env::var("TEST_LIMIT").map_or(180, |it| it.parse().expect("seconds")))
}

/// The jobs of a test: one for each size and variant. A test runs one `Jobs`, before it does anything
/// else, because each rank's process runs the test from its start and exits inside that call.
pub struct Jobs {
    sizes: Vec<usize>,
    variants: Vec<String>,
}

/// How a rank ended.
#[derive(Debug)]
pub struct Ending {
    pub status: ExitStatus,
    pub output: String,
}

/// Jobs of these sizes, on each transport.
pub fn jobs(sizes: impl IntoIterator<Item = usize>) -> Jobs {
    let transports = BOTH_TRANSPORTS.into_iter().chain([TCP]);
    Jobs { sizes: Vec::from_iter(sizes), variants: Vec::new() }.variants(transports)
}

impl Jobs {
    /// Replaces the transports. A variant is `NAME=value` pairs separated by spaces, in which
    /// `{rank}` stands for the rank, `{pair}` for half of it, `{quad}` for a quarter, and
    /// `{turn}` for it modulo 3. `{apart}` is `{pair}`, but keeps the ranks of a job of two apart.
    pub fn variants(self, variants: impl IntoIterator<Item: Into<String>>) -> Jobs {
        Jobs { variants: variants.into_iter().map(Into::into).collect(), ..self }
    }

    /// Runs `body` on every rank, on tokio's single-threaded runtime. All must succeed.
    pub fn run(self, body: impl AsyncFnOnce(Comm)) {
        self.run_each(on_tokio(body));
    }

    /// Runs `body` in every rank's process, without connecting. All must succeed.
    pub fn run_each(self, body: impl FnOnce()) {
        self.run_and_check(body, |endings| endings.iter().for_each(Ending::assert_success));
    }

    /// Runs `body` in every rank's process, and gives `check` each job's endings in rank order.
    pub fn run_and_check(self, body: impl FnOnce(), check: impl Fn(&[Ending])) {
        if is_rank() {
            body();
            std::process::exit(0);
        }
        for (size, variant) in
            self.sizes.iter().flat_map(|&size| self.variants.iter().map(move |it| (size, it)))
        {
            println!("job of {size} ranks with {variant}");
            let job = format!("test-{:x}", getrandom::u64().unwrap());
            let mut ranks: Vec<_> =
                (0..size).map(|rank| Rank::start(&job, rank, size, variant)).collect();
            let (start, limit) = (Instant::now(), time_limit());
            while ranks.iter_mut().any(Rank::is_running) && start.elapsed() < limit {
                std::thread::sleep(Duration::from_millis(5));
            }
            let is_stuck = ranks.iter_mut().any(Rank::is_running);
            let endings: Vec<_> = ranks.into_iter().map(Rank::end).collect();
            for (rank, Ending { status, output }) in endings.iter().enumerate() {
                println!("rank {rank}: {status}\n{output}");
            }
            assert!(!is_stuck, "the job did not end within {limit:?}");
            check(&endings);
        }
    }
}

/// Whether this process is a rank, and not the test that starts them.
pub fn is_rank() -> bool {
    std::env::var_os(IS_RANK).is_some()
}

/// A folder that all ranks see, for signals between ranks that bypass the library. It lasts for as long
/// as rank 0 keeps the second value.
pub async fn shared_folder(comm: &mut Comm) -> (PathBuf, Option<TempDir>) {
    let own = (comm.rank() == 0).then(|| tempfile::tempdir().unwrap());
    let path = own.as_ref().map(|own| own.path().to_owned());
    (comm.broadcast_value(path.as_ref(), 0).await.unwrap(), own)
}

/// The ranks after and before this one.
pub fn ring(comm: &Comm) -> (usize, usize) {
    ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size())
}

/// Fails unless the error's message has all of `words`.
#[track_caller]
pub fn assert_says(error: impl std::fmt::Display, words: &[&str]) {
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// Fails unless each element is within `tolerance` of the expected one.
#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((got - expected).abs() <= tolerance, "element {index}: {got}, not {expected}");
    }
}

/// Fails unless each collective that `UNISONO_ALGORITHMS` has a rule for has run in that way, and in
/// no other.
#[track_caller]
pub fn assert_rules_followed(comm: &Comm) {
    let (rules, ran) = (unisono::Config::from_env().unwrap().algorithms, comm.stats().algorithms);
    for rule in rules.to_string().split_terminator("; ") {
        let collective = rule.split_inclusive('=').next().unwrap();
        assert!(ran.keys().filter(|it| it.starts_with(collective)).eq([rule]), "{rule}: {ran:?}");
    }
}

/// A function for a rank's process, which connects and then runs `body`.
pub fn on_tokio(body: impl AsyncFnOnce(Comm)) -> impl FnOnce() {
    || block_on(async { body(Comm::from_env().await.unwrap()).await })
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

impl Ending {
    pub fn assert_success(&self) {
        assert!(self.status.success(), "a rank failed: {}", self.status);
        assert!(
            !self.output.contains("UCX  WARN") && !self.output.contains("UCX  ERROR"),
            "UCX complained"
        );
    }
}

struct Rank {
    process: Child,
    output: File,
}

impl Rank {
    fn start(job: &str, rank: usize, size: usize, variant: &str) -> Rank {
        let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
        let mut variant = variant.to_owned();
        let numbers = [rank, rank / 2, rank / 4, rank % 3, if size == 2 { rank } else { rank / 2 }];
        let placeholders = ["{rank}", "{pair}", "{quad}", "{turn}", "{apart}"];
        for (placeholder, number) in placeholders.iter().zip(numbers) {
            variant = variant.replace(placeholder, &number.to_string());
        }
        let output = tempfile::tempfile().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([&test, "--exact", "--nocapture", "--include-ignored", "--quiet"])
            .envs([
                (IS_RANK, "1"),
                ("UNISONO_JOB", job),
                ("UCX_NET_DEVICES", "lo"),
                ("NCCL_SOCKET_IFNAME", "lo"),
            ])
            .envs([("RANK", rank.to_string()), ("WORLD_SIZE", size.to_string())])
            .envs(variant.split_whitespace().map(|pair| pair.split_once('=').unwrap()))
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output.try_clone().unwrap());
        let die_with_the_test = || {
            Ok(rustix::process::set_parent_process_death_signal(Some(
                rustix::process::Signal::KILL,
            ))?)
        };
        // SAFETY: the closure makes one system call, which is safe after a fork.
        unsafe { command.pre_exec(die_with_the_test) };
        Rank { process: command.spawn().unwrap(), output }
    }

    fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    fn end(mut self) -> Ending {
        self.process.kill().unwrap();
        let (status, mut output) = (self.process.wait().unwrap(), Vec::new());
        self.output.rewind().and_then(|()| self.output.read_to_end(&mut output)).unwrap();
        Ending { status, output: String::from_utf8_lossy(&output).into() }
    }
}
