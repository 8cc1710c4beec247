//! Training, resuming, and losing ranks, without `--mesh`.

use std::fs;
use std::process::Command;

use common::threads::TIME_LIMIT;
use common::{assert_close, assert_says};
use rustix::process::Signal;

use crate::models::{config, write_model};
use crate::place::{Place, SMALL, STEPS, column, succeed};
use crate::{STORY, assert_all_end, ranks_of, signal};

const FORMAT_1: &str = "out/checkpoint.safetensors";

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
    assert_close(&column(&output, "loss"), &place.unbroken().0, 1e-4);
    place.assert_ends_as_if_unbroken(&output);

    let again = place.run(&format!("{SMALL} --steps 2 -n 1"));
    assert!(again.contains("8 steps are done already") && column(&again, "loss").is_empty());
    // What it leaves is a model, and one that has learnt.
    let further = place.run(&format!("{SMALL} --steps 1 -n 1 --model out --output further"));
    assert!(column(&further, "loss")[0] < place.unbroken().0[0] - 0.3);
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
        place.assert_ends_as_if_unbroken(&output);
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
    place.assert_ends_as_if_unbroken(&output);
}

#[test]
fn compression_between_hosts_saves_bytes_and_keeps_the_loss() {
    for more in ["", "--sharded"] {
        let (place, mut launcher) = (Place::new(), Command::new(crate::unisono()));
        let as_two_hosts = r#"UNISONO_HOST=$((RANK / 2)) exec "$0" "$@""#;
        launcher.args(["run", "-n", "3", "--", "sh", "-c", as_two_hosts]).arg(crate::finetune());
        let output = succeed(
            place.arguments(launcher, &format!("{SMALL} --steps 4 --compression int8 {more}")),
        );
        assert_close(&column(&output, "loss"), &place.unbroken().0[..4], 0.05);
        let line = output.lines().find(|line| line.contains("between hosts")).unwrap();
        let bytes = Vec::from_iter(line.split(' ').filter_map(|word| word.parse::<f32>().ok()));
        assert_close(&[bytes[0] / bytes[1]], &[0.26], 0.02);
    }
}

#[test]
fn nothing_of_another_job_is_overwritten_or_ignored() {
    let place = Place::new();
    let usual = "--context 8 --batch 2 --steps 1";
    place.run(usual);
    let saved = place.checkpoints("out");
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
    let file = saved[0].join("rank-00001.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&file, bytes).unwrap();
    place.refuses(usual, &["rank-00001.safetensors", "damaged"]);
    assert_eq!(place.checkpoints("out"), saved);
}

/// The file was written with these arguments and `--steps 2`. Users have its like: never remake it.
#[test]
fn a_checkpoint_of_format_1_resumes() {
    let (place, usual) = (Place::new(), format!("{SMALL} --model micro --steps 4"));
    write_model(&place.path("micro"), &config(4, 1, 1));
    let expected = column(&place.run(&format!("{usual} -n 1 --output fresh")), "loss");
    fs::create_dir(place.path("out")).unwrap();

    let saved = &include_bytes!("format-1.safetensors")[..];
    let at = saved.windows(12).position(|it| it == br#"version":"1""#).unwrap() + 10;
    let later = [&saved[..at], b"2", &saved[at + 1..]].concat();
    for (bytes, more, word) in [
        (&later[..], "", "later release"),
        (&saved[..saved.len() - 1], "", "damaged"),
        (&[], "", "damaged"),
        (saved, "--seed 2", "--seed 1, not 2"),
    ] {
        fs::write(place.path(FORMAT_1), bytes).unwrap();
        place.refuses(&format!("{usual} {more}"), &[word]);
    }
    let output = place.run(&format!("{usual} --mesh shard=3"));
    assert_close(&column(&output, "loss"), &expected[2..], 1e-4);
    // The last weights depend on every weight and on both moments in the file.
    assert_close(&place.weights("out"), &place.weights("fresh"), 1e-5);
    assert_says(place.run(&usual), &["4 steps are done already"]);
    assert!(fs::read(place.path(FORMAT_1)).unwrap() == saved);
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
    edit("config.json", r#"{"model_type": "bert"}"#);
    place.refuses("--model odd", &["config.json", "bert", "GPT-2"]);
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
    place.assert_ends_as_if_unbroken(&output);
}
