//! Training, resuming, and losing ranks.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::OnceLock;

use candle_core::Device;
use common::process::eventually;
use common::threads::TIME_LIMIT;
use common::{assert_close, assert_says};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{STORY, assert_all_end, config, ranks_of, signal, tiny, values, write_model};

const CHECKPOINT: &str = "out/checkpoint.safetensors";
const SMALL: &str = "--context 8 --batch 5 --micro-batch 2 --rate 0.01 --checkpoint-every 2";
const STEPS: usize = 8;

/// A folder with a text, in which jobs run.
struct Place(TempDir);

impl Place {
    fn new() -> Place {
        let place = Place(tempfile::tempdir().unwrap());
        fs::write(place.path("story.txt"), STORY).unwrap();
        std::os::unix::fs::symlink(tiny(), place.path("tiny")).unwrap();
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The model, the output and the text are the usual ones, unless the arguments name others.
    fn arguments(&self, mut command: Command, arguments: &str) -> Command {
        command
            .current_dir(&self.0)
            .env("UCX_NET_DEVICES", "lo")
            .args(arguments.split_whitespace());
        for (word, usual) in
            [("--model", "--model=tiny"), ("--output", "--output=out"), (".txt", "story.txt")]
        {
            command.args((!arguments.contains(word)).then_some(usual));
        }
        command
    }

    fn command(&self, arguments: &str) -> Command {
        self.arguments(Command::new(crate::finetune()), arguments)
    }

    fn run(&self, arguments: &str) -> String {
        succeed(self.command(arguments))
    }

    /// Checks that the job fails with one message, however many ranks it has.
    #[track_caller]
    fn refuses(&self, arguments: &str, words: &[&str]) {
        let ended =
            assert_cmd::Command::from(self.command(arguments)).timeout(TIME_LIMIT).assert().code(1);
        let message = String::from_utf8_lossy(&ended.get_output().stderr).into_owned();
        assert_eq!(message.matches("finetune: ").count(), 1, "{message}");
        assert_says(message, words);
    }

    /// All weights but the keys' biases, whose gradient is only rounding, which Adam makes large.
    fn weights(&self) -> Vec<f32> {
        let tensors =
            candle_core::safetensors::load(self.path("out/model.safetensors"), &Device::Cpu);
        let tensors = std::collections::BTreeMap::from_iter(tensors.unwrap());
        tensors
            .iter()
            .filter(|it| !it.0.ends_with("c_attn.bias"))
            .flat_map(|it| values(it.1))
            .collect()
    }

    /// Starts a job whose output fills up, which holds it some steps after its first checkpoint.
    fn start_held(&self, arguments: &str) -> Held {
        let (output, mut input) = std::io::pipe().unwrap();
        // SAFETY: this request takes a number.
        let room = unsafe { libc::fcntl(input.as_raw_fd(), libc::F_SETPIPE_SZ, 1) };
        input.write_all(&vec![b'\n'; room as usize - 330]).unwrap();
        let job = self.command(arguments).stdout(input).spawn().unwrap();
        let held = Held { job, output };
        eventually("there is a checkpoint", || self.path(CHECKPOINT).exists());
        held
    }
}

struct Held {
    job: Child,
    output: std::io::PipeReader,
}

impl Held {
    fn finish(mut self) -> String {
        let (mut output, (sender, text)) =
            (self.output.try_clone().unwrap(), std::sync::mpsc::channel());
        std::thread::spawn(move || {
            let mut text = String::new();
            output.read_to_string(&mut text).unwrap();
            sender.send(text)
        });
        let text = text.recv_timeout(TIME_LIMIT).unwrap();
        assert!(self.job.wait().unwrap().success(), "{}", text.trim());
        text.trim().into()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = self.job.kill().and_then(|()| self.job.wait());
    }
}

fn succeed(command: Command) -> String {
    let ended = assert_cmd::Command::from(command).timeout(TIME_LIMIT).assert().success();
    String::from_utf8(ended.get_output().stdout.clone()).unwrap()
}

/// The number after `word` in each step's line.
fn column(output: &str, word: &str) -> Vec<f32> {
    let steps = output.lines().filter(|line| line.starts_with("step "));
    steps
        .map(|it| {
            it.split_whitespace().skip_while(|it| *it != word).nth(1).unwrap().parse().unwrap()
        })
        .collect()
}

/// The losses and the weights of one rank that nothing disturbs.
fn unbroken() -> &'static (Vec<f32>, Vec<f32>) {
    static RUN: OnceLock<(Vec<f32>, Vec<f32>)> = OnceLock::new();
    RUN.get_or_init(|| {
        let place = Place::new();
        (column(&place.run(&format!("{SMALL} -n 1 --steps {STEPS}")), "loss"), place.weights())
    })
}

#[track_caller]
fn assert_ends_as_if_unbroken(place: &Place, output: &str) {
    assert_close(&[*column(output, "loss").last().unwrap()], &unbroken().0[STEPS - 1..], 1e-4);
    assert_close(&place.weights(), &unbroken().1, 5e-4);
}

fn assert_matches_pytorch(more: &str) {
    let output = Place::new().run(&format!("--context 32 --batch 11 --steps 3 --rate 0.01 {more}"));
    assert_close(&column(&output, "loss"), &[6.092782, 5.061806, 4.552701], 1e-4);
    assert_close(&column(&output, "norm"), &[1.9696, 1.3768, 1.2097], 1e-3);
}

#[test]
fn the_losses_are_pytorchs() {
    assert_matches_pytorch("-n 2");
}

#[test]
fn any_ranks_resume_each_others_work_and_match_one_rank() {
    let (place, mut output) = (Place::new(), String::new());
    for (steps, ranks) in
        [(1, "-n 3"), (3, "-n 2 --sharded"), (5, "-n 6 --sharded"), (STEPS, "-n 2")]
    {
        output += &place.run(&format!("{SMALL} --steps {steps} {ranks}"));
    }
    assert_close(&column(&output, "loss"), &unbroken().0, 1e-4);
    assert_ends_as_if_unbroken(&place, &output);

    let again = place.run(&format!("{SMALL} --steps 2 -n 1"));
    assert!(again.contains("8 steps are done already") && column(&again, "loss").is_empty());
    // What it leaves is a model, and one that has learnt.
    let further = place.run(&format!("{SMALL} --steps 1 -n 1 --model out --output further"));
    assert!(column(&further, "loss")[0] < unbroken().0[0] - 0.3);
}

#[test]
fn it_goes_on_without_a_rank() {
    for (victims, more) in [(&[0][..], ""), (&[2, 1], ""), (&[0], "--sharded")] {
        let place = Place::new();
        let held = place.start_held(&format!("{SMALL} -n 3 --steps {STEPS} {more}"));
        let ranks = ranks_of(held.job.id());
        victims.iter().for_each(|&victim| signal(ranks[victim], Signal::KILL));
        let output = held.finish();
        assert_says(&output, &[&format!("going on with {} of", 3 - victims.len())]);
        assert_ends_as_if_unbroken(&place, &output);
    }
}

#[test]
fn a_running_job_keeps_its_folder_and_a_killed_one_leaves_no_rank() {
    let (place, arguments) = (Place::new(), format!("{SMALL} --steps {STEPS}"));
    let held = place.start_held(&arguments);
    place.refuses(&arguments, &["another job is using"]);
    let ranks = ranks_of(held.job.id());
    signal(held.job.id(), Signal::KILL);
    assert_all_end(&ranks);

    let left_over = place.path("out/.finetune-unfinished-old");
    fs::create_dir(&left_over).unwrap();
    let output = place.run(&arguments);
    assert!(output.contains("resuming after step") && !left_over.exists());
    assert_ends_as_if_unbroken(&place, &output);
}

#[test]
fn compression_between_hosts_saves_bytes_and_keeps_the_loss() {
    let (place, mut launcher) = (Place::new(), Command::new(crate::unisono()));
    let as_two_hosts = r#"UNISONO_HOST=$((RANK / 2)) exec "$0" "$@""#;
    launcher.args(["run", "-n", "3", "--", "sh", "-c", as_two_hosts]).arg(crate::finetune());
    let output =
        succeed(place.arguments(launcher, &format!("{SMALL} --steps 4 --compression int8")));
    assert_close(&column(&output, "loss"), &unbroken().0[..4], 0.05);
    let line = output.lines().find(|line| line.contains("between hosts")).unwrap();
    let bytes = Vec::from_iter(line.split(' ').filter_map(|word| word.parse::<f32>().ok()));
    assert_close(&[bytes[0] / bytes[1]], &[0.254], 0.001);
}

#[test]
fn nothing_of_another_job_is_overwritten_or_ignored() {
    let place = Place::new();
    let usual = "--context 8 --batch 2 --steps 1";
    place.run(usual);
    let saved = fs::read(place.path(CHECKPOINT)).unwrap();
    fs::write(place.path("other.txt"), STORY.to_uppercase()).unwrap();
    write_model(&place.path("other"), &config(4, 1, 1));
    for (change, word) in [
        ("other.txt", "another text"),
        ("--model other", "another model"),
        ("--seed 2", "--seed 1, not 2"),
        ("--output other", "no checkpoint"),
        ("--output other.txt story.txt", "cannot write"),
    ] {
        place.refuses(&format!("{usual} {change}"), &[word, "--output"]);
    }
    assert!(fs::read(place.path(CHECKPOINT)).unwrap() == saved);

    let at = saved.windows(12).position(|it| it == br#"version":"1""#).unwrap() + 10;
    let later = [&saved[..at], b"2", &saved[at + 1..]].concat();
    for (bytes, word) in
        [(&later[..], "later release"), (&saved[..saved.len() - 1], "damaged"), (&[], "damaged")]
    {
        fs::write(place.path(CHECKPOINT), bytes).unwrap();
        place.refuses(usual, &[word]);
        assert!(fs::read(place.path(CHECKPOINT)).unwrap() == bytes);
    }
}

/// The file was written with these arguments and `--steps 2`. Users have its like: never remake it.
#[test]
fn a_checkpoint_of_format_1_resumes() {
    let (place, arguments) = (Place::new(), format!("{SMALL} -n 1 --model micro --steps 4"));
    write_model(&place.path("micro"), &config(4, 1, 1));
    let expected = column(&place.run(&format!("{arguments} --output fresh")), "loss");
    fs::create_dir(place.path("out")).unwrap();
    fs::write(place.path(CHECKPOINT), include_bytes!("format-1.safetensors")).unwrap();
    assert_close(&column(&place.run(&arguments), "loss"), &expected[2..], 1e-4);
}

#[test]
fn a_text_is_the_same_however_it_was_saved() {
    let place = Place::new();
    place.run(&format!("{SMALL} -n 1 --steps 1"));
    let windows = format!("\u{feff}{}", STORY.replace('\n', "\r\n"));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [windows.as_bytes(), &wide] {
        fs::write(place.path("saved.txt"), bytes).unwrap();
        // A checkpoint fits only the same tokens.
        assert_says(place.run(&format!("{SMALL} -n 1 --steps 1 saved.txt")), &["done already"]);
    }
}

#[test]
fn models_and_outputs_among_the_text_are_not_text() {
    let place = Place::new();
    write_model(&place.path("micro"), &config(4, 1, 1));
    let run = |more: &str| place.run(&format!("{SMALL} -n 1 --steps 1 --model micro {more}"));
    run("--output earlier");
    // The story comes twice: by its name, and in the folder.
    let count = format!("text: {} tokens", 2 * STORY.len());
    for arguments in [".", ". --output ."] {
        assert_says(run(arguments), &[&count]);
        assert_says(run(arguments), &[&count, "done already"]);
    }
}

#[test]
fn each_file_has_its_own_lines() {
    let (place, usual) = (Place::new(), format!("{SMALL} -n 1 --steps 1"));
    fs::write(place.path("open.txt"), "No line end").unwrap();
    let count = format!("text: {} tokens", "No line end\nNo line end".len() + STORY.len());
    assert_says(place.run(&format!("{usual} open.txt story.txt open.txt")), &[&count]);
    fs::write(place.path("bad.txt"), b"One\ncaf\xe9").unwrap();
    for files in ["story.txt bad.txt open.txt", "story.txt open.txt bad.txt"] {
        place.refuses(files, &[r#"line 2 of "bad.txt""#]);
    }
}

#[test]
fn a_model_in_another_ranks_folder_is_kept() {
    let (place, mut launcher) = (Place::new(), Command::new(crate::unisono()));
    write_model(&place.path("out1"), &config(4, 1, 1));
    let apart = r#"exec "$0" --output "out$RANK" --model tiny --steps 1 story.txt"#;
    launcher
        .args(["run", "-n", "2", "--keep-going", "--", "sh", "-c", apart])
        .arg(crate::finetune());
    let mut launcher = assert_cmd::Command::from(place.arguments(launcher, ""));
    let ended = launcher.timeout(TIME_LIMIT).assert().failure();
    let message = String::from_utf8_lossy(&ended.get_output().stderr);
    assert_says(message, &["on rank 1", "out1", "no checkpoint"]);
}

#[test]
fn bad_input_gets_one_clear_error() {
    let place = Place::new();
    let latin = Vec::from_iter(STORY.chars().map(|it| it as u8));
    for (bytes, words) in [
        (&b""[..], ["0 bytes", "more files"]),
        (b"Too short.", ["10 bytes", "more files"]),
        (&[0; 500], ["NUL", "text file"]),
        (&latin, ["line 3", "iconv"]),
    ] {
        fs::write(place.path("bad.txt"), bytes).unwrap();
        place.refuses("bad.txt", &words);
    }
    place.refuses("missing.txt", &["cannot read", "missing.txt"]);
    place.refuses("--context 257", &["256 tokens at most"]);
    place.refuses("--rate 0", &["--rate"]);
    place.refuses("--model ./missing", &["no folder"]);
    assert!(!place.path("out").exists());

    let model = place.path("odd");
    let edit = |file: &str, text: &str| fs::write(model.join(file), text).unwrap();
    write_model(&model, &config(4, 1, 1));
    edit("config.json", &config(8, 1, 1).to_string());
    place.refuses("--model odd", &["shape mismatch"]);
    edit("config.json", r#"{"model_type": "llama"}"#);
    place.refuses("--model odd", &["config.json", "llama", "GPT-2"]);
}

#[cfg(feature = "candle-cuda")]
#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_it_matches_pytorch_and_goes_on_without_a_rank() {
    assert_matches_pytorch("-n 3 --sharded --gpu");
    let place = Place::new();
    let held = place.start_held(&format!("{SMALL} -n 3 --steps {STEPS} --gpu"));
    signal(ranks_of(held.job.id())[0], Signal::KILL);
    let output = held.finish();
    assert_says(&output, &["going on with 2 of 3"]);
    assert_ends_as_if_unbroken(&place, &output);
}
