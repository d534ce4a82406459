//! A hub on loopback that serves one fixture as `owner/model`, and fails as it is told.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What happens to one download of weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Status(u16),
    /// The connection ends after this many bytes.
    Cut(usize),
    /// After this many bytes, nothing comes until the client gives up.
    Stall(usize),
    IgnoreRange,
    FlipByte,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: HashMap<String, String>,
}

#[derive(Default)]
pub struct State {
    pub requests: Vec<Request>,
    pub faults: VecDeque<Fault>,
    /// The token without which the model is gated.
    pub token: Option<&'static str>,
    /// The server to which requests for weights are redirected.
    pub storage: Option<String>,
    /// Whether every request fails.
    pub down: bool,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn serve(folder: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock =
            Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = mock.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (state, folder) = (state.clone(), folder.clone());
                thread::spawn(move || answer(&stream, folder, &state));
            }
        });
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The `Range` of each download of weights so far.
    pub fn downloads(&self) -> Vec<String> {
        let requests = self.state().requests.clone().into_iter();
        let downloads = requests.filter(|r| r.method == "GET" && r.path.ends_with(".safetensors"));
        downloads.map(|mut r| r.headers.remove("range").unwrap_or_default()).collect()
    }
}

fn answer(mut stream: &TcpStream, folder: PathBuf, state: &Mutex<State>) -> io::Result<()> {
    let lines: Vec<String> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let words: Vec<&str> = lines[0].split(' ').collect();
    let headers = lines
        .iter()
        .filter_map(|line| line.split_once(": "))
        .map(|(k, v)| (k.to_lowercase(), v.into()))
        .collect();
    let request = Request { method: words[0].into(), path: words[1].into(), headers };
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let mut head = |status: u16, headers: String, length: usize| {
        stream.write_all(
            format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n")
                .as_bytes(),
        )
    };
    let code = |code: &str| format!("x-error-code: {code}\r\n");

    let found = request.path.strip_prefix("/owner/model/resolve/").and_then(|rest| rest.split_once('/'));
    let allowed = state
        .token
        .is_none_or(|token| request.headers.get("authorization") == Some(&format!("Bearer {token}")));
    let file = match found {
        _ if state.down => return head(503, String::new(), 0),
        None => return head(401, code("RepoNotFound"), 0),
        _ if !allowed => return head(403, code("GatedRepo"), 0),
        Some(("main" | COMMIT, file)) => file,
        Some(_) => return head(404, code("RevisionNotFound"), 0),
    };
    let Ok(mut body) = fs::read(folder.join(file)) else { return head(404, code("EntryNotFound"), 0) };
    let (tag, size, weights) =
        (format!("{:x}", Sha256::digest(&body)), body.len(), file.ends_with(".safetensors"));
    if let Some(storage) = state.storage.as_ref().filter(|_| weights) {
        let linked =
            format!("x-repo-commit: {COMMIT}\r\nx-linked-etag: \"{tag}\"\r\nx-linked-size: {size}\r\n");
        return head(302, format!("{linked}location: {storage}{}\r\n", request.path), 0);
    }
    let described = format!("x-repo-commit: {COMMIT}\r\netag: \"{tag}\"\r\n");
    if request.method == "HEAD" {
        return head(200, described, size);
    }
    let fault = weights.then(|| state.faults.pop_front()).flatten();
    drop(state);

    let range = request.headers.get("range").filter(|_| fault != Some(Fault::IgnoreRange));
    let start = range.map_or(0, |range| range["bytes=".len()..range.len() - 1].parse().unwrap());
    match (fault, start) {
        (Some(Fault::Status(status)), _) => return head(status, String::new(), 0),
        (_, 0) => head(200, described, size)?,
        _ => head(206, format!("content-range: bytes {start}-{}/{size}\r\n", size - 1), size - start)?,
    }
    match fault {
        Some(Fault::Cut(bytes) | Fault::Stall(bytes)) => body.truncate(start + bytes),
        Some(Fault::FlipByte) => body[size - 1] ^= 1,
        _ => {}
    }
    stream.write_all(&body[start..])?;
    if let Some(Fault::Stall(_)) = fault {
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}
