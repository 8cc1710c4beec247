//! `finetune --mesh`: every mesh learns what one rank does, whatever it loses on the way.

use std::fs;
use std::process::Command;

use common::process::eventually;
use common::{assert_close, assert_says};
use rustix::process::Signal;

use crate::models::{GPT2, LLAMA, MISTRAL, QWEN, Tiny};
use crate::place::{Place, SMALL, STEPS, column, succeed};
use crate::{assert_all_end, ranks_of, signal};

fn assert_llamas_match_pytorch(more: &str) {
    for (model, losses, norms) in [
        (&LLAMA, [5.840441, 5.192358, 4.776176], [2.9687, 1.6124, 1.3200]),
        (&QWEN, [5.999495, 5.549968, 5.261849], [2.2301, 1.7091, 2.0421]),
        (&MISTRAL, [5.921423, 5.528237, 5.232927], [2.3993, 2.2367, 3.1848]),
    ] {
        let arguments = format!("--context 32 --batch 11 --steps 3 --rate 0.01 {more}");
        let output = Place::of(model).run(&arguments);
        assert_close(&column(&output, "loss"), &losses, 1e-4);
        assert_close(&column(&output, "norm"), &norms, 1e-3);
    }
}

#[test]
fn the_losses_of_llamas_are_pytorchs() {
    assert_llamas_match_pytorch("-n 1");
}

/// Each mesh goes on from the checkpoint of the one before, for two steps.
fn assert_match_one_rank(model: &'static Tiny, meshes: [&str; STEPS / 2], more: &str) {
    let (place, mut output) = (Place::of(model), String::new());
    for (mesh, steps) in meshes.into_iter().zip((2..).step_by(2)) {
        output += &place.run(&format!("{SMALL} --steps {steps} --mesh {mesh} {more}"));
    }
    assert_close(&column(&output, "loss"), &place.unbroken().0, 1e-4);
    place.assert_ends_as_if_unbroken(&output);
}

#[test]
fn each_axis_matches_one_rank() {
    assert_match_one_rank(&LLAMA, ["tensor=2", "shard=7", "pipeline=3", "tensor=5"], "");
}

#[test]
fn all_axes_together_match_one_rank() {
    let all = "data=2,shard=2,tensor=2,pipeline=2";
    assert_match_one_rank(&QWEN, [all, "data=3,pipeline=2", "tensor=3,shard=2", "data=1"], "");
}

#[test]
fn meshes_of_gpt2_match_one_rank() {
    let meshes = ["tensor=4", "shard=3,pipeline=2", "pipeline=2,tensor=2", "data=2,shard=2"];
    assert_match_one_rank(&GPT2, meshes, "");
}

/// A sharded rank keeps its activations if there are so few, and otherwise computes them again.
#[test]
fn short_windows_match_one_rank() {
    let [one, sharded] = ["data=1", "shard=2,tensor=2"].map(|mesh| {
        let arguments =
            format!("--context 2 --batch 3 --micro-batch 1 --steps 3 --rate 0.01 --mesh {mesh}");
        column(&Place::of(&LLAMA).run(&arguments), "loss")
    });
    assert_close(&sharded, &one, 1e-4);
}

#[test]
fn narrow_products_learn_alike_and_the_model_that_is_left_is_of_f32() {
    let place = Place::of(&LLAMA);
    let output = place.run(&format!("{SMALL} --steps 3 --mesh shard=2 --dtype bf16"));
    let (losses, exact) = (column(&output, "loss"), &place.unbroken().0[..3]);
    assert_close(&losses, exact, 0.02);
    assert_ne!(losses, exact);
    let config = fs::read_to_string(place.path("out/config.json")).unwrap();
    assert_says(config, &[r#""torch_dtype": "float32""#, r#""tie_word_embeddings": false"#]);
}

#[test]
fn a_mesh_that_cannot_work_is_refused() {
    let place = Place::of(&LLAMA);
    place.refuses("--mesh data=2,tensor=7", &["data=2,tensor=7", "only 6 heads"]);
    place.refuses("--mesh pipeline=4", &["only 3 layers"]);
    place.refuses("--mesh data=2 --ranks 3", &["has 2 ranks"]);
    Place::of(&MISTRAL).refuses("--context 34", &["33 tokens at most"]);
    place.refuses("--mesh data=20,shard=20", &["400 ranks", "launcher"]);
    for (mesh, word) in [
        ("expert=2", "no axis"),
        ("data=0", "from 1"),
        ("data", "data=2"),
        ("data=2,data=2", "twice"),
        ("data=2 --sharded", "--sharded"),
    ] {
        let ended = place.command(&format!("--mesh {mesh}")).output().unwrap();
        assert_eq!(ended.status.code(), Some(2));
        assert_says(String::from_utf8_lossy(&ended.stderr), &[word]);
    }
    assert!(!place.path("out").exists());
}

/// Kills the `victims` of a job that has saved a checkpoint, and gives the job's output.
fn lose(mesh: &str, victims: &[usize]) -> String {
    let place = Place::of(&QWEN);
    let held = place.start_held(&format!("{SMALL} --steps {STEPS} --mesh {mesh}"));
    let ranks = ranks_of(held.job.id());
    victims.iter().for_each(|&victim| signal(ranks[victim], Signal::KILL));
    eventually("they are replaced", || {
        let now = ranks_of(held.job.id());
        now.len() == ranks.len() && victims.iter().all(|&it| now[it] != ranks[it])
    });
    let output = held.finish();
    place.assert_ends_as_if_unbroken(&output);
    output
}

#[test]
fn a_replacement_takes_its_state_from_a_live_replica() {
    for (mesh, victim) in [("data=2,pipeline=2", 0), ("data=2,shard=2", 3)] {
        let output = lose(mesh, &[victim]);
        assert_says(&output, &["going on with 4 of 4 ranks"]);
        assert!(!output.contains("going back") && !output.contains("starting again"), "{output}");
    }
}

#[test]
fn without_a_replica_it_goes_back_to_the_checkpoint() {
    assert_says(lose("pipeline=2", &[1]), &["going on with 2 of 2 ranks", "going back"]);
}

#[test]
fn a_job_that_loses_all_ranks_ends() {
    let place = Place::of(&QWEN);
    let mut held = place.start_held(&format!("{SMALL} --steps {STEPS} --mesh shard=2"));
    let ranks = ranks_of(held.job.id());
    // The second is frozen until the first has a replacement, which thus finds no team.
    signal(ranks[1], Signal::STOP);
    signal(ranks[0], Signal::KILL);
    eventually("it is replaced", || ranks_of(held.job.id()).iter().any(|it| !ranks.contains(it)));
    signal(ranks[1], Signal::KILL);
    assert_all_end(&[held.job.id()]);
    assert_eq!(held.job.wait().unwrap().code(), Some(1));
}

/// Kills rank 1 of a job that does not end by itself. The job must print lines that begin as `lines` do,
/// and then take the steps that one rank takes, without going back.
fn assert_goes_on_without_rank_1(command: Command, mesh: &str, lines: &[&str]) {
    let place = Place::of(&QWEN);
    let mut held =
        place.hold(place.arguments(command, &format!("{SMALL} --steps 1000000 --mesh {mesh}")));
    let start = held.read_until("ranks: ");
    let processes: Vec<u32> =
        serde_json::from_str(start.rsplit("processes").next().unwrap()).unwrap();
    signal(processes[1], Signal::KILL);
    let output = String::from_iter(lines.iter().chain(&["step "; 2]).map(|it| held.read_until(it)));
    assert!(!output.contains("going back") && !output.contains("starting again"), "{output}");
    drop(held);

    let last = output.lines().last().unwrap().split([' ', '/']).nth(1).unwrap();
    let alone = place.run(&format!("{SMALL} --steps {last} -n 1 --output alone"));
    let [got, expected] = [output, alone].map(|it| *column(&it, "loss").last().unwrap());
    assert_close(&[got], &[expected], 1e-3);
}

#[test]
fn replicas_go_on_at_once_and_take_the_replacement_in_later() {
    let lines = ["going on with 2 of 3 ranks", "mesh: data=2", "mesh: data=3"];
    assert_goes_on_without_rank_1(Command::new(crate::finetune()), "data=3", &lines);
}

#[test]
fn without_a_replacement_the_survivors_shard_what_they_have() {
    let mut launcher = Command::new(crate::unisono());
    launcher.args(["run", "-n", "4", "--keep-going", "--"]).arg(crate::finetune());
    let lines = ["going on with 3 of 4 ranks", "mesh: shard=3"];
    assert_goes_on_without_rank_1(launcher, "data=2,tensor=2", &lines);
}

#[test]
fn hosts_with_their_own_disks_resume_after_losing_one() {
    let place = Place::of(&QWEN);
    // Each host has two ranks, and the folder that is named by its place in `folders`.
    let run = |folders: &str, arguments: &str| {
        let script = format!(
            r#"UNISONO_HOST=$((RANK / 2)) exec "$0" --output $(echo {folders} | cut -d, -f$((RANK / 2 + 1))) \
            {SMALL} {arguments} --model tiny story.txt"#
        );
        let (mut launcher, ranks) =
            (Command::new(crate::unisono()), 2 * folders.split(',').count());
        launcher
            .args(["run", "-n", &ranks.to_string(), "--", "sh", "-c", &script])
            .arg(crate::finetune());
        succeed(place.arguments(launcher, ""))
    };
    run("lost,second,third", "--steps 3 --mesh shard=2,tensor=3");
    fs::remove_dir_all(place.path("lost")).unwrap();
    let output = run("out,second,third", &format!("--steps {STEPS} --mesh shard=3,pipeline=2"));
    assert_says(&output, &["resuming after step 3"]);
    place.assert_ends_as_if_unbroken(&output);
}

#[cfg(feature = "candle-cuda")]
#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_llamas_match_pytorch() {
    assert_llamas_match_pytorch("--mesh data=2 --gpu");
}

#[cfg(feature = "candle-cuda")]
#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_meshes_match_one_rank() {
    let meshes = ["tensor=2,pipeline=2", "shard=3", "data=2,pipeline=2", "shard=2,tensor=2"];
    assert_match_one_rank(&QWEN, meshes, "--gpu");
}

#[cfg(feature = "candle-cuda")]
#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_a_replacement_takes_its_state_from_a_live_replica() {
    assert!(!lose("data=2,pipeline=2 --gpu", &[1]).contains("going back"));
}
