//! Passing the ranks' output on.

use std::fs::File;
use std::io::{self, Write};

use rustix::process::Signal;

use crate::support::*;

#[test]
fn bytes_pass_unchanged() {
    let ended = run("-n 1", r"printf 'a\377\0\r\nb'; printf error >&2");
    assert_eq!((&*ended.stdout, &*ended.stderr), (&b"a\xff\0\r\nb"[..], "error"));
}

#[test]
fn lines_stay_whole_even_when_both_streams_share_a_pipe() {
    let script = "for line in $(seq 20); do
        head -c 70000 /dev/zero | tr '\\0' $RANK; echo
    done >&$((RANK % 2 + 1))";
    let (reader, writer) = io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let _launched = start(job("-n 4", script).stdout(writer.try_clone().unwrap()).stderr(writer));
    let text = String::from_utf8(read_all(reader)).unwrap();
    assert_eq!(text.lines().count(), 80);
    assert!(text.lines().all(|line| line == line[..1].repeat(70000)));
}

#[test]
fn unfinished_lines_are_kept_apart() {
    assert_eq!(run("-n 3", "printf last$RANK").sorted(), ["last0", "last1", "last2"]);
}

#[test]
fn labels_start_each_line() {
    let ended = run("-n 2 --label", r"[ $RANK = 0 ] || printf 'a\n\nb\rc\r\nd'");
    assert_eq!(ended.stdout, b"[1] a\n[1] \n[1] b\r[1] c\r\n[1] d");
}

#[test]
fn a_progress_bar_shows_at_once() {
    let mut launched = start(&mut job("-n 1", r"printf '50%%\r'; idle"));
    assert_eq!(read_until(launched.child.stdout.as_mut().unwrap(), "\r"), "50%\r");
}

#[test]
fn a_prompt_shows_before_it_is_answered() {
    let mut launched = start(&mut job("-n 1", "printf 'name? '; read name; echo hello $name"));
    assert_eq!(read_until(launched.child.stdout.as_mut().unwrap(), "? "), "name? ");
    launched.child.stdin.as_ref().unwrap().write_all(b"you\n").unwrap();
    assert_eq!(launched.end().stdout, b"hello you\n");
}

#[test]
fn a_prompt_does_not_hold_other_ranks_output_back_for_good() {
    let script = "if [ $RANK = 0 ]; then printf 'name? '; else hold; echo news; fi; idle";
    let mut launched = start(&mut job("-n 2", script));
    read_until(launched.child.stdout.as_mut().unwrap(), "? ");
    let _fifo = launched.release();
    assert_eq!(launched.lines(2), ["", "news"]);
}

#[test]
fn an_endless_line_flows_until_its_reader_leaves() {
    let mut launched = start(&mut job("-n 2", "cat /dev/zero"));
    assert_eq!(read_until(&mut launched.child.stdout.take().unwrap(), "\0"), "\0");
    let ended = launched.end();
    assert_eq!((ended.status, &*ended.stderr), (141, ""));
}

#[test]
fn a_pipe_held_from_outside_does_not_hang_the_launcher() {
    let mut launched = start(&mut job("-n 1", "echo $$; hold; printf last"));
    let path = format!("/proc/{}/fd/1", launched.line());
    let _held = (File::options().write(true).open(path).unwrap(), launched.release());
    assert_eq!(launched.end().stdout, b"last");
}

#[test]
fn signals_work_while_stdout_is_blocked() {
    let mut launched = start(&mut job("-n 1", "head -c 1050000 /dev/zero; echo >&2; yes"));
    read_until(launched.child.stderr.as_mut().unwrap(), "\n");
    launched.signal(Signal::TERM);
    assert_eq!(launched.status(), 143);
}
