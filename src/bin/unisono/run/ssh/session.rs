//! The coordinator's end of the ssh session with one host.

use std::io;
use std::os::unix::ffi::OsStringExt;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use humantime::format_duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::{Child, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::tunnel::{Break, Sink, Tunnel};
use super::{FromAgent, GREETING, LOGIN_TIMEOUT, ToAgent, VERSION};
use crate::os::processes;
use crate::run::launcher::own_command;
use crate::run::output::Output;

/// The host for which an agent is started without ssh.
pub const THIS_HOST: &str = "localhost";

/// What ssh runs. It reads the path that `unisono` has on the launcher's machine from stdin, so that
/// the text is constant. With single quotes alone, it means the same to every kind of login shell.
const REMOTE_COMMAND: &str = concat!(
    r#"exec sh -c 'IFS= read -r same; for it in "$same" unisono "$HOME/.cargo/bin/unisono"; do "#,
    r#"command -v "$it" >/dev/null && exec "$it" agent; done; "#,
    r#"echo "unisono is neither at $same, nor in PATH, nor in ~/.cargo/bin" >&2; exit 127'"#,
);

/// These follow the user's options, which therefore win. Nobody could answer a prompt, and the rest
/// turns off what a user's configuration may do for logins but must not do here.
const SSH_OPTIONS: [&str; 5] = [
    "-oBatchMode=yes",
    "-oRequestTTY=no",
    "-oRemoteCommand=none",
    "-oControlMaster=no",
    "-oClearAllForwardings=yes",
];

/// How much a login shell may write before the agent's greeting.
const LONGEST_PREAMBLE: u64 = 1 << 20;

pub struct Session {
    pub tunnel: Tunnel<ToAgent>,
    process: Child,
    incoming: BufReader<ChildStdout>,
    sinks: Vec<Sink>,
}

impl Session {
    /// Starts ssh for the host with this `number`. The ranks' output and ssh's messages go to `output`,
    /// through the returned tasks.
    pub fn open(
        ssh: &[String],
        destination: &str,
        number: usize,
        output: &mut Output,
    ) -> Result<(Session, Vec<JoinHandle<()>>)> {
        let (mut command, mut preamble) = (own_command("agent"), Vec::new());
        if destination != THIS_HOST {
            command = Command::new(&ssh[0]);
            command.args(&ssh[1..]).args(SSH_OPTIONS).args(["--", destination, REMOTE_COMMAND]);
            preamble = std::env::current_exe()?.into_os_string().into_vec();
            preamble.retain(|&byte| byte != b'\n');
            preamble.push(b'\n');
        }
        let (messages, their_stderr) = io::pipe()?;
        output.attach(3 * number, true, messages)?;
        command.env_remove("UNISONO_SECRET").env_remove("SSH_CONNECTION");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(their_stderr);
        let mut process = command.spawn().with_context(|| format!("cannot start `{}`", ssh[0]))?;

        let piped = "ssh's files are pipes";
        let (tunnel, _) = Tunnel::open(process.stdin.take().expect(piped), preamble);
        let incoming = BufReader::new(process.stdout.take().expect(piped));
        let (mut sinks, mut tasks) = (Vec::new(), Vec::new());
        for stream in 0..2 {
            let (reader, writer) = io::pipe()?;
            output.attach(3 * number + 1 + stream, stream == 1, reader)?;
            let (sink, task) = tunnel.sink(stream, pipe::Sender::from_owned_fd(writer.into())?);
            sinks.push(sink);
            tasks.push(task);
        }
        Ok((Session { tunnel, process, incoming, sinks }, tasks))
    }

    /// Passes the agent's messages to `deliver`, and at last an `Ended` that says how the session
    /// ended. That counts only if the agent has sent none.
    pub async fn run(mut self, longest_silence: Duration, deliver: impl Fn(FromAgent)) {
        let limit = longest_silence.max(LOGIN_TIMEOUT);
        let problem = match timeout(limit, self.agents_version()).await {
            Err(_) => format!("ssh did not get through within {}", format_duration(limit)),
            Ok(None) => format!("cannot start unisono there: {}", self.how_it_ended().await),
            Ok(Some(version)) if version != VERSION => {
                format!("it has unisono {version}, and this is {VERSION}. Install the same on all")
            }
            Ok(Some(_)) => loop {
                match self.tunnel.receive(&mut self.incoming, &self.sinks, longest_silence).await {
                    Ok(message) => deliver(message),
                    Err(Break::Closed) => {
                        break format!("the connection ended: {}", self.how_it_ended().await);
                    }
                    Err(Break::Silent(time)) => {
                        break format!("the connection was silent for {}", format_duration(time));
                    }
                }
            },
        };
        // If the network comes back, the agent must find the session closed.
        _ = self.process.start_kill();
        deliver(FromAgent::Ended(Err(problem)));
    }

    async fn agents_version(&mut self) -> Option<String> {
        let mut lines = (&mut self.incoming).take(LONGEST_PREAMBLE).split(b'\n');
        loop {
            if let Some(version) =
                lines.next_segment().await.ok()??.strip_prefix(GREETING.as_bytes())
            {
                return Some(String::from_utf8_lossy(version).into());
            }
        }
    }

    async fn how_it_ended(&mut self) -> String {
        match timeout(Duration::from_secs(1), self.process.wait()).await {
            Ok(Ok(status)) => format!("ssh exited with status {}", processes::shell_status(status)),
            _ => "ssh passed on something that is not from unisono".into(),
        }
    }
}
