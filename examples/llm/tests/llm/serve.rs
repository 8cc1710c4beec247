//! The service, as its clients see it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, mpsc};

use common::assert_says;
use common::process::eventually;
use common::threads::TIME_LIMIT;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::models::{GPT2, LLAMA, QWEN, config, write_model};
use crate::{assert_all_end, ranks_of, signal};

const PROMPT: &str = "Once upon";
/// With 24 more tokens.
const BY_PYTORCH: &str = "Once uponjsJ~~sJssrUasrs@C47#UTzz";
const LLAMA_BY_PYTORCH: &str = "Once upon1b9JllLX1b9lcb9l9l9Xb;cb";
const QWEN_BY_PYTORCH: &str = "Once upony,,,,,,i?akk...4?yk;----";

struct Server {
    process: Mutex<Child>,
    id: u32,
    address: SocketAddr,
    /// Ranks 1 and up.
    followers: Vec<u32>,
}

fn command(model: &Path, arguments: &str) -> Command {
    let mut command = Command::new(crate::serve());
    command.arg("--model").arg(model).args(arguments.split(' ')).process_group(0);
    command
}

impl Server {
    fn start(model: &Path, arguments: &str) -> Server {
        Server::run(command(model, &format!("--port 0 {arguments}")))
    }

    fn run(mut command: Command) -> Server {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, address)) =
            (BufReader::new(process.stdout.take().unwrap()).lines(), mpsc::channel());
        std::thread::spawn(move || {
            let addresses =
                lines.map(Result::unwrap).filter_map(|it| it.split_once("http://")?.1.parse().ok());
            addresses.for_each(|address| _ = sender.send(address));
        });
        let address: SocketAddr = address.recv_timeout(TIME_LIMIT).expect("it listens");
        assert!(address.ip().is_loopback());
        let id = process.id();
        Server { followers: ranks_of(id), process: Mutex::new(process), id, address }
    }

    /// Sends the head of a request whose body is to be so long.
    fn open(&self, route: &str, len: usize, more: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        let fields = "Host: localhost\r\nConnection: close\r\nContent-Type: application/json";
        write!(stream, "{route} HTTP/1.1\r\n{fields}\r\nContent-Length: {len}\r\n{more}\r\n")
            .unwrap();
        stream
    }

    fn post(&self, body: &str) -> TcpStream {
        let mut stream = self.open("POST /generate", body.len(), "");
        stream.write_all(body.as_bytes()).unwrap();
        stream
    }

    fn generate(&self, prompt: &str, max_tokens: usize) -> String {
        let (status, body) = answer(self.post(&request(prompt, max_tokens)));
        assert_eq!(status, 200, "{body}");
        body["text"].as_str().unwrap().into()
    }

    /// Whether it ends with success. No rank may outlive it.
    fn ends_well(&self) -> bool {
        assert_all_end(&[self.id]);
        assert_all_end(&self.followers);
        self.process.lock().unwrap().wait().unwrap().success()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.get_mut().map(|process| process.kill().and_then(|()| process.wait()));
    }
}

fn request(prompt: &str, max_tokens: usize) -> String {
    json!({ "prompt": prompt, "max_tokens": max_tokens }).to_string()
}

fn answer(mut stream: TcpStream) -> (u16, Value) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), serde_json::from_str(body).unwrap())
}

#[test]
fn any_ranks_give_pytorchs_tokens() {
    for ranks in [1, 4, 6] {
        let server = Server::start(GPT2.folder(), &format!("--ranks {ranks}"));
        assert_eq!(
            (server.generate(PROMPT, 24), server.followers.len()),
            (BY_PYTORCH.into(), ranks - 1)
        );
    }
}

#[test]
fn llamas_give_pytorchs_tokens() {
    for (model, ranks, expected) in [
        (&LLAMA, 1, LLAMA_BY_PYTORCH),
        (&LLAMA, 2, LLAMA_BY_PYTORCH),
        (&LLAMA, 5, LLAMA_BY_PYTORCH),
        (&QWEN, 2, QWEN_BY_PYTORCH),
    ] {
        let server = Server::start(model.folder(), &format!("--ranks {ranks}"));
        assert_eq!(server.generate(PROMPT, 24), expected);
    }
    let narrow = Server::start(LLAMA.folder(), "--ranks 2 --dtype bf16");
    assert_eq!(narrow.generate(PROMPT, 2), LLAMA_BY_PYTORCH[..PROMPT.len() + 2]);
}

#[test]
fn clients_that_come_and_go_do_not_change_each_others_answers() {
    let cases =
        Vec::from_iter((0..20).map(|it| (format!("{it} {}", "ab".repeat(it % 4)), 1 + it % 7)));
    let alone = Server::start(GPT2.folder(), "--ranks 1");
    let server = Server::start(GPT2.folder(), "--ranks 3");
    // More of these than fit in a round, so some leave while they run and some while they wait.
    let leaving = Vec::from_iter((0..17).map(|_| server.post(&request("x", 255))));
    let mut leaving = leaving.into_iter();
    let pending = cases.iter().map(|(prompt, max_tokens)| {
        let expected = alone.generate(prompt, *max_tokens);
        drop(leaving.next());
        (server.post(&request(prompt, *max_tokens)), expected)
    });
    for (stream, expected) in Vec::from_iter(pending) {
        assert_eq!(answer(stream), (200, json!({ "text": expected })));
    }
    assert_eq!(server.generate(PROMPT, 24), BY_PYTORCH);
}

#[test]
fn text_stays_text_and_a_bad_request_gets_its_reason() {
    let server = Server::start(GPT2.folder(), "--ranks 2");
    let odd = " \"é\" 😀\0\r\n{} <|endoftext|> ";
    assert_eq!(server.generate(odd, 0), odd);
    assert_eq!(server.generate(odd, 3).strip_prefix(odd).unwrap().len(), 3);
    assert_eq!(server.generate("", 2).len(), 2);
    assert_eq!(answer(server.post(r#"{"prompt": "a"}"#)).1["text"].as_str().unwrap().len(), 33);
    for (body, status, word) in [
        (request("<|endoftext|>", 244), 422, "has 13 tokens"),
        (request("a", usize::MAX), 422, "lower max_tokens"),
        (request(&"a".repeat((256 << 10) + 1 - request("", 1).len()), 1), 413, "limit"),
        (r#"{"prompt": "a", "max_tokens": -1}"#.into(), 422, "max_tokens"),
        (r#"{"max_tokens": 1}"#.into(), 422, "prompt"),
        ("{".into(), 400, "JSON"),
    ] {
        let (got, body) = answer(server.post(&body));
        assert_eq!(got, status, "{body}");
        assert_says(&body["error"], &[word]);
    }
    signal(server.id, Signal::KILL);
    assert!(!server.ends_well());
}

#[test]
fn the_end_of_text_ends_an_answer() {
    let (folder, mut config) = (tempfile::tempdir().unwrap(), config(24, 6, 2));
    let continuation = &BY_PYTORCH[PROMPT.len()..];
    let last = continuation.chars().last().unwrap();
    config["eos_token_id"] = json!(last as u32 - '!' as u32);
    write_model(folder.path(), &config);
    let expected = PROMPT.to_owned() + continuation.split(last).next().unwrap();
    assert_eq!(Server::start(folder.path(), "--ranks 2").generate(PROMPT, 24), expected);
}

/// Loses `victims` while more requests are unanswered than fit in a round.
fn assert_requests_survive(server: &Server, victims: &[u32], last_signal: Signal) {
    // They are stopped first, so that the requests cannot finish before they die.
    victims.iter().for_each(|&id| signal(id, Signal::STOP));
    let pending = Vec::from_iter((0..20).map(|_| server.post(&request(PROMPT, 24))));
    victims.iter().for_each(|&id| signal(id, last_signal));
    for stream in pending {
        assert_eq!(answer(stream), (200, json!({ "text": BY_PYTORCH })));
    }
    assert_eq!(answer(server.open("GET /health", 0, "")).0, 200);
    assert_all_end(victims);
}

#[test]
fn lost_ranks_are_replaced_and_the_tokens_stay_the_same() {
    let mut command = command(GPT2.folder(), "--port 0 --ranks 3");
    command.env("UNISONO_TIMEOUT", "5s");
    let mut server = Server::run(command);
    assert_requests_survive(&server, &server.followers[..1], Signal::KILL);
    assert_requests_survive(&server, &ranks_of(server.id), Signal::KILL);
    assert_requests_survive(&server, &ranks_of(server.id)[1..], Signal::STOP);

    // The short request ends while the long one is in the middle of its tokens.
    let (expected, long) = (server.generate(PROMPT, 200), server.post(&request(PROMPT, 200)));
    server.generate(PROMPT, 10);
    signal(ranks_of(server.id)[0], Signal::KILL);
    assert_eq!(answer(long), (200, json!({ "text": expected })));
    assert_eq!(server.generate(PROMPT, 24), BY_PYTORCH);

    server.followers = ranks_of(server.id);
    signal(server.id, Signal::TERM);
    assert!(server.ends_well());
}

#[test]
fn under_the_launcher_any_rank_is_replaced_until_the_restarts_run_out() {
    // The replacement of rank 0 must listen where the first did.
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut command = Command::new(crate::unisono());
    command.args(["run", "-n", "3", "--restarts", "2", "--keep-going", "--"]).arg(crate::serve());
    command.arg("--model").arg(GPT2.folder()).args(["--port", &port.to_string()]);
    let server = Server::run(command);
    let ranks = || {
        let children = format!("/proc/{0}/task/{0}/children", server.id);
        let children = std::fs::read_to_string(children).unwrap();
        Vec::from_iter(children.split_whitespace().flat_map(|it| ranks_of(it.parse().unwrap())))
    };
    assert_requests_survive(&server, &ranks()[1..2], Signal::KILL);

    let leader = ranks()[0];
    signal(leader, Signal::KILL);
    // A process keeps its port until its last thread has ended.
    eventually("it has been reaped", || !Path::new(&format!("/proc/{leader}")).exists());
    eventually("it listens again", || TcpStream::connect(server.address).is_ok());
    assert_eq!(server.generate(PROMPT, 24), BY_PYTORCH);

    signal(ranks()[2], Signal::KILL);
    let (status, body) = answer(server.post(&request(PROMPT, 24)));
    assert_eq!((status, answer(server.open("GET /health", 0, "")).0), (503, 503));
    assert_says(&body["error"], &["lost rank 2"]);
}

fn assert_a_request_finishes(stop: impl Fn(&Server)) {
    let (server, body) = (Server::start(GPT2.folder(), "--ranks 2"), request(PROMPT, 24));
    // The server asks for the body once it has taken the request.
    let mut stream = server.open("POST /generate", body.len(), "Expect: 100-continue\r\n");
    stream.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    stop(&server);
    eventually("it takes no more", || TcpStream::connect(server.address).is_err());
    stream.write_all(body.as_bytes()).unwrap();
    assert_eq!(answer(stream), (200, json!({ "text": BY_PYTORCH })));
    assert!(server.ends_well());
}

#[test]
fn ctrl_c_lets_a_request_finish() {
    assert_a_request_finishes(|server| {
        kill_process_group(Pid::from_raw(server.id as i32).unwrap(), Signal::INT).unwrap();
    });
}

#[test]
fn sigterm_to_every_process_lets_a_request_finish() {
    assert_a_request_finishes(|server| {
        server.followers.iter().chain([&server.id]).for_each(|&id| signal(id, Signal::TERM));
    });
}

#[test]
fn it_says_why_it_cannot_start() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = format!("--port {}", taken.local_addr().unwrap().port());
    for (arguments, word) in [("--port 0 --ranks 7", "6 heads"), (&port, "another --port")] {
        let ended = assert_cmd::Command::from(command(GPT2.folder(), arguments))
            .timeout(TIME_LIMIT)
            .assert()
            .code(1);
        assert_says(String::from_utf8_lossy(&ended.get_output().stderr), &[word]);
    }
}

#[cfg(feature = "candle-cuda")]
#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_it_gives_pytorchs_tokens() {
    assert_eq!(Server::start(GPT2.folder(), "--ranks 4 --gpu").generate(PROMPT, 24), BY_PYTORCH);
    let llama = Server::start(LLAMA.folder(), "--ranks 2 --gpu");
    assert_eq!(llama.generate(PROMPT, 24), LLAMA_BY_PYTORCH);
}
