//! The examples, run as users run them.

mod arrays;
mod search;

use std::ffi::OsStr;
use std::fs;
use std::time::Duration;

use assert_cmd::Command;
use common::example;
use example_support::text;

const UNISONO: &str = env!("CARGO_BIN_EXE_unisono");
const TEXT: &str = include_str!("../../docs/guide.md");

fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir("/").env("UCX_NET_DEVICES", "lo").timeout(Duration::from_secs(180));
    command
}

fn alone(name: &str) -> Command {
    command(example!(name))
}

fn as_three_ranks(name: &str) -> Command {
    let mut command = command(UNISONO);
    command.args(["run", "-n", "3", "--"]).arg(example!(name));
    command
}

fn stdout(command: &mut Command) -> String {
    String::from_utf8(command.assert().success().get_output().stdout.clone()).unwrap()
}

/// Checks that each rank says what it should: of four in one process, and of three processes.
fn each_rank_says(name: &str, expected: impl Fn(usize, usize) -> Vec<String>) {
    for (mut command, size) in [(alone(name), 4), (as_three_ranks(name), 3)] {
        let output = stdout(&mut command);
        for rank in 0..size {
            let lines = || output.lines().filter(|it| it.starts_with(&format!("rank {rank}: ")));
            for words in expected(rank, size) {
                assert!(lines().any(|it| it.contains(&words)), "{rank}: {words}\n{output}");
            }
        }
    }
}

#[test]
fn allreduce_finds_pi() {
    each_rank_says("allreduce", |_, _| vec![format!("π is {:.9}", std::f64::consts::PI)]);
}

#[test]
fn alltoall_transposes() {
    each_rank_says("alltoall", |rank, size| {
        vec![format!("column {:?}", Vec::from_iter((rank..size * size).step_by(size)))]
    });
}

#[test]
fn broadcast_shares_the_table() {
    each_rank_says("broadcast", |_, _| vec!["the squares are [0, 1, 4, 9, 16, 25]".into()]);
}

#[test]
fn allgather_lists_the_primes() {
    let primes = [2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37];
    each_rank_says("allgather", |_, size| {
        vec![format!("{:?}", Vec::from_iter(primes.iter().filter(|&&it| it < 10 * size)))]
    });
}

#[test]
fn combinators_lose_no_operation() {
    each_rank_says("combinators", |_, size| {
        let joined = format!("sum [{}] and greatest [{}]", size * (size - 1) / 2, size - 1);
        vec![joined, "counted ticks".into(), format!("all {size} came in the end")]
    });
}

#[test]
fn train_lowers_the_held_out_loss_by_itself_and_under_a_launcher() {
    for (mut command, size) in [(alone("train"), 4), (as_three_ranks("train"), 3)] {
        let output = stdout(command.args(["--steps", "20", "--batch", "32"]));
        let [heading, table, sample] = output.splitn(3, "\n\n").collect::<Vec<_>>()[..] else {
            panic!("{output}");
        };
        assert!(heading.starts_with(&format!("ranks: {size},")), "{output}");
        let last_column = |row: &str| row.rsplit(' ').next().unwrap().parse().unwrap();
        let losses: Vec<f32> = table.lines().skip(1).map(last_column).collect();
        assert!(losses.len() == 11 && losses[0] > 7.5 && losses[10] < 6.0, "{output}");
        assert!(sample.starts_with("A sample:\n") && sample.len() > 400, "{output}");
    }
}

#[test]
fn train_refuses_bad_input_once_and_clearly() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("bare")).unwrap();
    for (name, bytes) in [("empty", &b""[..]), ("tiny", b"hello"), ("binary", &[0; 999])] {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    for (argument, message) in [
        ("missing", "cannot read \"missing\": No such file"),
        ("empty", "has 0 bytes of text"),
        ("bare", "has 0 bytes of text"),
        ("tiny", "has 5 bytes of text"),
        ("binary", "is not text"),
        ("--ranks=0", "0 is not in 1..="),
        ("--rate=NaN", "--rate must be above 0"),
    ] {
        let run = alone("train").current_dir(&folder).arg(argument).assert().failure();
        let errors = String::from_utf8_lossy(&run.get_output().stderr);
        assert_eq!(errors.matches(message).count(), 1, "{errors}");
    }
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let utf16 = format!("\u{feff}{TEXT}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n")).into_bytes();
    for bytes in [utf16, windows, TEXT.replace('\n', "\r").into_bytes()] {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in [("text", &bytes[..]), (".hidden", b"no"), ("binary", b"no\0")] {
            fs::write(folder.path().join(name), bytes).unwrap();
        }
        for path in [folder.path().join("text"), folder.path().into()] {
            assert!(text::read(&[path], 16 << 20).unwrap() == TEXT.as_bytes());
        }
    }
}

#[test]
fn a_huge_file_is_read_only_in_part() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, vec![b'a'; 33 << 20]).unwrap();
    file.as_file().set_len(1 << 36).unwrap();
    assert_eq!(text::read(&[file.path().into()], 16 << 20).unwrap().len(), 16 << 20);
}
