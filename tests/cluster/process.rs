//! A process whose output a test awaits line by line, with a time limit.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

const LIMIT: Duration = Duration::from_secs(50);

/// Dropping this kills the process.
pub struct Process {
    child: Child,
    /// From stdout and stderr together.
    lines: Receiver<String>,
}

impl Process {
    pub fn start(command: &mut Command) -> Process {
        let ((reader, writer), (sender, lines)) = (std::io::pipe().unwrap(), channel());
        command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let child = command.spawn().unwrap();
        let pid = child.id();
        std::thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line).into_owned();
                println!("{pid}| {line}");
                _ = sender.send(line);
            }
        });
        Process { child, lines }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    fn next_line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(LIMIT) {
            Err(RecvTimeoutError::Timeout) => panic!("process {} is silent", self.id()),
            line => line.ok(),
        }
    }

    /// Skips to the next line that has `words`.
    #[track_caller]
    pub fn line_with(&mut self, words: &str) -> String {
        loop {
            match self.next_line() {
                Some(line) if line.contains(words) => return line,
                Some(_) => {}
                None => panic!("process {} has ended without saying {words:?}", self.id()),
            }
        }
    }

    /// Closes stdin, checks the status as a shell gives it, and returns the rest of the output.
    #[track_caller]
    pub fn ends_with(mut self, expected: i32) -> String {
        drop(self.child.stdin.take());
        let mut output = String::new();
        while let Some(line) = self.next_line() {
            output += &(line + "\n");
        }
        let status = self.child.wait().unwrap();
        assert_eq!(
            status.code().or(status.signal().map(|it| 128 + it)),
            Some(expected),
            "{output}"
        );
        output
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Has each of `ranks` take a step.
pub fn tell_all(ranks: &mut [Process], step: &str) {
    ranks.iter_mut().for_each(|rank| rank.tell(step));
}

/// Checks the next outcome that each of `ranks` prints.
#[track_caller]
pub fn assert_team(ranks: &mut [Process], members: &str) {
    for rank in ranks {
        assert_eq!(rank.line_with("= "), format!("= {members}"));
    }
}
