//! The manual's links, and the commands with which its pages open. The Rust programs in it are
//! doctests of src/lib.rs, which scripts/test also runs as four ranks. python/tests runs the one in Python.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::example;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Stands for `ssh OPTIONS -- HOST COMMAND`. It runs the command here, as a host of that name.
const SSH: &str = r#"#!/bin/sh
while [ "$1" != -- ]; do shift; done
UNISONO_HOST=$2 exec sh -c "$3"
"#;

fn pages() -> Vec<PathBuf> {
    let files = ["", "docs"].map(|folder| fs::read_dir(Path::new(ROOT).join(folder)).unwrap());
    let paths = files.into_iter().flatten().map(|file| file.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

fn events(page: &Path) -> Vec<Event<'static>> {
    let text = fs::read_to_string(page).unwrap();
    Parser::new_ext(&text, Options::ENABLE_TABLES).map(Event::into_static).collect()
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let (mut anchors, mut heading) = (Vec::new(), String::new());
    for event in events(page) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading += &text.to_lowercase(),
            Event::End(TagEnd::Heading(_)) => {
                heading.retain(|it| it.is_alphanumeric() || " -_".contains(it));
                anchors.push(heading.replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

/// Runs the first block of a page in a shell, and returns its output. `./my-program` computes π.
fn run_opening(page: &str) -> String {
    let text = fs::read_to_string(Path::new(ROOT).join("docs").join(page)).unwrap();
    let block = text.split("```").nth(1).unwrap();
    let commands = block.strip_prefix("sh").unwrap().replace("eth1", "lo");

    let folder = tempfile::tempdir().unwrap();
    let within = |name: &str| folder.path().join(name);
    symlink(env!("CARGO_BIN_EXE_unisono"), within("unisono")).unwrap();
    symlink(example!("allreduce"), within("my-program")).unwrap();
    fs::write(within("ssh"), SSH).unwrap();
    fs::set_permissions(within("ssh"), Permissions::from_mode(0o755)).unwrap();

    let mut shell = assert_cmd::Command::new("/bin/sh");
    shell.args(["-ec", &commands]).current_dir(folder.path()).timeout(Duration::from_secs(180));
    shell.env_clear().env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()));
    String::from_utf8(shell.assert().success().get_output().stdout.clone()).unwrap()
}

#[track_caller]
fn assert_count(output: &str, words: &str, count: usize) {
    assert_eq!(output.matches(words).count(), count, "{words:?} in:\n{output}");
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for page in pages() {
        for event in events(&page) {
            let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
            else {
                continue;
            };
            let (file, anchor) = dest_url.split_once('#').unwrap_or((&dest_url, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || anchor.is_empty() || anchors(&target).contains(&anchor.into());
            if !(file.starts_with("https://") || target.exists() && has_anchor()) {
                broken.push(format!("{}: {dest_url}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "\n{}", broken.join("\n"));
}

#[test]
fn every_page_with_rust_in_it_is_a_doctest() {
    let library = include_str!("../src/lib.rs");
    for page in pages().iter().filter(|it| fs::read_to_string(it).unwrap().contains("```rust")) {
        let included =
            format!("include_str!(\"../{}\")", page.strip_prefix(ROOT).unwrap().display());
        assert!(library.contains(&included), "src/lib.rs lacks {included}");
    }
}

/// The commands run one after the other. A thread that forked while another was writing `ssh` would
/// keep that file open, and so keep it from being executed.
#[test]
fn the_opening_commands_run() {
    let output = run_opening("launcher.md");
    assert_count(&output, "[3] I am rank 3 of 4", 1);
    assert_count(&output, "π is 3.14159", 8);

    let output = run_opening("clusters.md");
    assert_count(&output, "Gbit/s  tcp on", 2);
    assert_count(&output, "π is 3.14159", 8);

    let output = run_opening("networks.md");
    assert_count(&output, "tcp on lo, encrypted", 2);
    assert_count(&output, "tcp on lo, plain", 2);

    let output = run_opening("algorithms.md");
    assert!(output.contains("shared_memory"), "{output}");
    assert_count(&output, "π is 3.14159", 4);
}
