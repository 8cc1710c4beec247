//! Running `finetune` in a folder of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Child, Command};

use candle_core::Device;
use common::process::eventually;
use common::threads::TIME_LIMIT;
use common::{assert_close, assert_says};
use tempfile::TempDir;

use crate::models::{GPT2, Tiny};
use crate::{STORY, values};

pub const SMALL: &str = "--context 8 --batch 5 --micro-batch 2 --rate 0.01 --checkpoint-every 2";
pub const STEPS: usize = 8;

/// A folder with a text, in which jobs run.
pub struct Place(TempDir, &'static Tiny);

impl Place {
    pub fn new() -> Place {
        Place::of(&GPT2)
    }

    pub fn of(model: &'static Tiny) -> Place {
        let place = Place(tempfile::tempdir().unwrap(), model);
        fs::write(place.path("story.txt"), STORY).unwrap();
        std::os::unix::fs::symlink(model.folder(), place.path("tiny")).unwrap();
        place
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The model, the output and the text are the usual ones, unless the arguments name others.
    pub fn arguments(&self, mut command: Command, arguments: &str) -> Command {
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

    pub fn command(&self, arguments: &str) -> Command {
        self.arguments(Command::new(crate::finetune()), arguments)
    }

    pub fn run(&self, arguments: &str) -> String {
        succeed(self.command(arguments))
    }

    /// Checks that the job fails with one message, however many ranks it has.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, words: &[&str]) {
        let ended =
            assert_cmd::Command::from(self.command(arguments)).timeout(TIME_LIMIT).assert().code(1);
        let message = String::from_utf8_lossy(&ended.get_output().stderr).into_owned();
        assert_eq!(message.matches("finetune: ").count(), 1, "{message}");
        assert_says(message, words);
    }

    /// The committed checkpoints in an output folder, the latest last.
    pub fn checkpoints(&self, output: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(output)).into_iter().flatten().flatten();
        let committed = entries.map(|it| it.path()).filter(|it| it.join("index.json").exists());
        BTreeSet::from_iter(committed).into_iter().collect()
    }

    /// The losses and the weights of one rank that nothing disturbs.
    pub fn unbroken(&self) -> &'static (Vec<f32>, Vec<f32>) {
        self.1.unbroken.get_or_init(|| {
            let place = Place::of(self.1);
            (
                column(&place.run(&format!("{SMALL} -n 1 --steps {STEPS}")), "loss"),
                place.weights("out"),
            )
        })
    }

    #[track_caller]
    pub fn assert_ends_as_if_unbroken(&self, output: &str) {
        let (losses, weights) = self.unbroken();
        assert_close(&[*column(output, "loss").last().unwrap()], &losses[STEPS - 1..], 1e-4);
        assert_close(&self.weights("out"), weights, 5e-4);
    }

    /// All weights but the keys' biases, whose gradient is only rounding, which Adam makes large.
    pub fn weights(&self, output: &str) -> Vec<f32> {
        let tensors = candle_core::safetensors::load(
            self.path(output).join("model.safetensors"),
            &Device::Cpu,
        );
        let tensors = BTreeMap::from_iter(tensors.unwrap());
        tensors
            .iter()
            .filter(|it| !it.0.ends_with("c_attn.bias") && !it.0.ends_with("k_proj.bias"))
            .flat_map(|it| values(it.1))
            .collect()
    }

    /// Starts a job whose output fills up, which holds it some steps after its first checkpoint.
    pub fn start_held(&self, arguments: &str) -> Held {
        self.hold(self.command(arguments))
    }

    pub fn hold(&self, mut command: Command) -> Held {
        let (output, mut input) = std::io::pipe().unwrap();
        // SAFETY: this request takes a number.
        let room = unsafe { libc::fcntl(input.as_raw_fd(), libc::F_SETPIPE_SZ, 1) };
        input.write_all(&vec![b'\n'; room as usize - 330]).unwrap();
        let job = command.stdout(input).spawn().unwrap();
        drop(command);
        let held = Held { job, output };
        eventually("there is a checkpoint", || !self.checkpoints("out").is_empty());
        held
    }
}

pub struct Held {
    pub job: Child,
    output: std::io::PipeReader,
}

impl Held {
    /// Lets the job go on, and gives its output up to the next line that begins with `start`.
    pub fn read_until(&mut self, start: &str) -> String {
        let (output, (sender, text)) =
            (self.output.try_clone().unwrap(), std::sync::mpsc::channel());
        let start = start.to_owned();
        std::thread::spawn(move || {
            // A buffer of one byte takes nothing that follows the line.
            let mut text = String::new();
            for line in BufReader::with_capacity(1, output).lines().map(Result::unwrap) {
                text += &format!("{line}\n");
                if line.starts_with(&start) {
                    return sender.send(text).unwrap();
                }
            }
        });
        text.recv_timeout(TIME_LIMIT).unwrap()
    }

    pub fn finish(mut self) -> String {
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

pub fn succeed(command: Command) -> String {
    let ended = assert_cmd::Command::from(command).timeout(TIME_LIMIT).assert().success();
    String::from_utf8(ended.get_output().stdout.clone()).unwrap()
}

/// The number after `word` in each step's line.
pub fn column(output: &str, word: &str) -> Vec<f32> {
    let steps = output.lines().filter(|line| line.starts_with("step "));
    steps
        .map(|it| {
            it.split_whitespace().skip_while(|it| *it != word).nth(1).unwrap().parse().unwrap()
        })
        .collect()
}
