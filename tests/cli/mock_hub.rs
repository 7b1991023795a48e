//! A hub on loopback with one repository. Like the real one, it redirects downloads to a second server.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use parking_lot::{Mutex, MutexGuard};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

pub const REPOSITORY: &str = "owner/repo";
/// A former name, which redirects to `REPOSITORY`.
pub const RENAMED: &str = "owner/former";
/// From this size on a file's ETag is its SHA-256, as in Git LFS. Below it the ETag is the file's Git object id.
pub const LARGE: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The hub answers everything with this status.
    Status(u16),
    /// The hub closes connections without a response.
    HangUp,
    /// The hub never answers.
    Silence,
    /// The hub redirects to itself for ever.
    Loop,
    /// The hub gives this in place of a file's ETag.
    Etag(&'static str),
    /// The hub answers 429, and asks for a wait of this many seconds.
    RetryAfter(u32),
    /// The hub sends half of its list of files.
    CutListing,
    /// The hub lists the main branch, whichever revision is asked for.
    IgnoredRevision,
    /// The hub redirects to the store without a file's size.
    NoSize,
    /// The store answers with this status.
    StoreStatus(u16),
    /// The store sends the first half of a file and never the second, with no length, and closes.
    Short,
    /// The store sends only this many of the bytes that it announces, and closes.
    Cut(usize),
    /// The store sends a file twice over.
    Long,
    /// As `Short`, but the store then sends nothing and does not close.
    Stall,
    /// The store changes the last byte of a file.
    Damage,
    /// The store sends all of a file when it is asked for a range.
    NoRanges,
    /// The store's range starts a byte too early.
    WrongRange,
}

impl Fault {
    fn is_of_store(self) -> bool {
        use Fault::*;
        matches!(self, StoreStatus(_) | Short | Cut(_) | Long | Stall | Damage | NoRanges | WrongRange)
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub to_store: bool,
    pub method: String,
    pub path: String,
    pub authorization: Option<String>,
    /// The first byte of the requested range.
    pub offset: Option<usize>,
}

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct State {
    /// The main branch.
    pub commit: String,
    pub files: Files,
    /// The commit and the files of other branches and tags.
    pub revisions: BTreeMap<&'static str, (String, Files)>,
    /// More fields for the list of files, such as `private`.
    pub details: Value,
    /// The token that the hub demands.
    pub token: Option<&'static str>,
    /// The fault of every request.
    pub fault: Option<Fault>,
    /// Faults that come first, each for one request to its server. `None` lets one request to the hub succeed.
    pub next_faults: VecDeque<Option<Fault>>,
    pub requests: Vec<Request>,
}

impl State {
    /// The name, commit and files of each branch and tag.
    fn all_revisions(&self) -> impl Iterator<Item = (&str, &String, &Files)> {
        let others = self.revisions.iter().map(|(&name, (commit, files))| (name, commit, files));
        [("main", &self.commit, &self.files)].into_iter().chain(others)
    }

    fn revision(&self, revision: &str) -> Option<(&String, &Files)> {
        let found = self.all_revisions().find(|&(name, commit, _)| name == revision || commit.starts_with(revision));
        found.map(|(_, commit, files)| (commit, files))
    }

    fn fault_for(&mut self, request: &Request) -> Option<Fault> {
        let is_due = |fault: &mut Option<Fault>| fault.is_some_and(Fault::is_of_store) == request.to_store;
        self.next_faults.pop_front_if(is_due).unwrap_or(self.fault)
    }
}

pub struct MockHub {
    state: Arc<Mutex<State>>,
    hub: Server,
    store: Server,
}

impl MockHub {
    pub fn new(files: &[(&str, &[u8])]) -> Self {
        let files = files.iter().map(|&(name, content)| (name.to_owned(), content.to_vec())).collect();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let start = |store| {
            let state = state.clone();
            Server::start(move |stream| serve(stream, &state, store))
        };
        let store = start(None);
        Self { hub: start(Some(store.address)), store, state }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.hub.address)
    }

    /// The hub's address and the store's.
    pub fn addresses(&self) -> [SocketAddr; 2] {
        [self.hub.address, self.store.address]
    }

    /// The offset at which each download from the store was asked to start.
    pub fn offsets(&self) -> Vec<usize> {
        let state = self.state();
        let downloads = state.requests.iter().filter(|request| request.to_store && request.method == "GET");
        downloads.map(|request| request.offset.unwrap_or(0)).collect()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn downloads(&self) -> usize {
        self.offsets().len()
    }
}

pub fn etag(content: &[u8]) -> String {
    let hash = if content.len() >= LARGE {
        digest(&SHA256, content)
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", content.len()).as_bytes(), content].concat())
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Serves each connection to a port of loopback on a thread of its own, until it is dropped.
pub struct Server {
    pub address: SocketAddr,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(serve: impl Fn(TcpStream) -> Option<()> + Clone + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                let serve = serve.clone();
                std::thread::spawn(move || serve(stream));
            }
        });
        Self { address, stop, thread: Some(thread) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::SeqCst);
        drop(TcpStream::connect(self.address));
        self.thread.take().unwrap().join().unwrap();
    }
}

/// Answers as the hub if it is given the store's address, else as the store.
fn serve(mut stream: TcpStream, state: &Mutex<State>, store: Option<SocketAddr>) -> Option<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let mut words = head.first()?.split(' ');
    let header = |wanted: &str| {
        let mut headers = head.iter().filter_map(|line| line.split_once(": "));
        headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
    };
    let request = Request {
        to_store: store.is_none(),
        method: words.next()?.to_owned(),
        path: words.next()?.to_owned(),
        authorization: header("authorization").map(String::from),
        offset: header("range").and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()),
    };
    let (response, fault) = {
        let mut state = state.lock();
        state.requests.push(request.clone());
        let fault = state.fault_for(&request);
        let response = match store {
            Some(store) => answer_as_hub(&state, &request, fault, store),
            None => answer_as_store(&state, &request, fault),
        };
        (response, fault)
    };
    stream.write_all(&response).ok()?;
    if fault == Some(if request.to_store { Fault::Stall } else { Fault::Silence }) {
        stream.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}

fn answer_as_hub(state: &State, request: &Request, fault: Option<Fault>, store: SocketAddr) -> Vec<u8> {
    let path = &request.path;
    match fault {
        Some(Fault::Status(status)) => return response(status, "", b""),
        Some(Fault::RetryAfter(seconds)) => return response(429, &format!("retry-after: {seconds}\r\n"), b""),
        Some(Fault::HangUp | Fault::Silence) => return Vec::new(),
        Some(Fault::Loop) => return response(307, &format!("location: {path}\r\n"), b""),
        _ => {}
    }
    if state.token.is_some_and(|token| request.authorization != Some(format!("Bearer {token}"))) {
        return response(401, "", b"");
    }
    if path.contains(RENAMED) {
        return response(307, &format!("location: {}\r\n", path.replace(RENAMED, REPOSITORY)), b"");
    }
    let answer = match path.strip_prefix(&format!("/api/models/{REPOSITORY}/revision/")) {
        Some(revision) => list(state, revision, fault),
        None => redirect_to_store(state, path, fault, store),
    };
    answer.unwrap_or_else(|| response(404, "", b""))
}

fn list(state: &State, revision: &str, fault: Option<Fault>) -> Option<Vec<u8>> {
    if revision.contains('/') {
        return None;
    }
    let revision = if fault == Some(Fault::IgnoredRevision) { "main" } else { revision };
    let (commit, files) = state.revision(&decode(revision))?;
    let mut listing = state.details.clone();
    listing["sha"] = json!(commit);
    listing["siblings"] = files.keys().map(|name| json!({ "rfilename": name })).collect();
    let body = listing.to_string();
    let mut answer = response(200, "", body.as_bytes());
    if fault == Some(Fault::CutListing) {
        answer.truncate(answer.len() - body.len() / 2);
    }
    Some(answer)
}

fn redirect_to_store(state: &State, path: &str, fault: Option<Fault>, store: SocketAddr) -> Option<Vec<u8>> {
    let (revision, file) = path.strip_prefix(&format!("/{REPOSITORY}/resolve/"))?.split_once('/')?;
    let (commit, files) = state.revision(&decode(revision))?;
    let content = files.get(&decode(file))?;
    let name = etag(content);
    let etag = if let Some(Fault::Etag(etag)) = fault { etag } else { &name };
    let mut headers = format!("x-repo-commit: {commit}\r\nx-linked-etag: \"{etag}\"\r\n");
    if fault != Some(Fault::NoSize) {
        headers += &format!("x-linked-size: {}\r\n", content.len());
    }
    Some(response(302, &format!("{headers}location: http://{store}/{name}\r\n"), b""))
}

fn answer_as_store(state: &State, request: &Request, fault: Option<Fault>) -> Vec<u8> {
    let mut contents = state.all_revisions().flat_map(|(_, _, files)| files.values());
    let mut content = contents.find(|content| etag(content) == request.path[1..]).unwrap().clone();
    let size = content.len();
    let offset = match fault {
        Some(Fault::NoRanges) => None,
        Some(Fault::WrongRange) => request.offset.map(|offset| offset - 1),
        _ => request.offset,
    };
    let status = if offset.is_some() { 206 } else { 200 };
    // The store's own ETag looks like a hash, and is not the content's.
    let mut headers = format!("etag: \"{}\"\r\n", "0".repeat(64));
    if let Some(offset) = offset {
        headers += &format!("content-range: bytes {offset}-{}/{size}\r\n", size - 1);
    }
    let offset = offset.unwrap_or(0);
    match fault {
        Some(Fault::StoreStatus(status)) => return response(status, "", b""),
        Some(Fault::Short | Fault::Stall) => {
            let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}\r\n");
            return [head.as_bytes(), &content[offset..size / 2]].concat();
        }
        Some(Fault::Long) => content = content.repeat(2),
        Some(Fault::Damage) => content[size - 1] ^= 1,
        _ => {}
    }
    let mut answer = response(status, &headers, &content[offset..]);
    if let Some(Fault::Cut(count)) = fault {
        answer.truncate(answer.len() - (size - offset).saturating_sub(count));
    }
    answer
}

fn decode(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8().unwrap().into_owned()
}

fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    [head.as_bytes(), body].concat()
}
