//! A server on loopback whose `hf:` files come from a cache that the test has filled. The examples' tests use this too.
#![allow(dead_code)]

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

/// Puts `content` into the hub's `cache` as `file` of `repository`.
pub fn put(cache: &Path, repository: &str, file: &str, content: impl AsRef<[u8]>) {
    let folder = cache.join(format!("models--{}", repository.replace('/', "--")));
    let commit = "a".repeat(40);
    for (name, content) in
        [("refs/main".into(), commit.as_bytes()), (format!("snapshots/{commit}/{file}"), content.as_ref())]
    {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }
}

/// A server process, which is killed when this value is dropped.
pub struct Listening {
    process: Child,
    address: String,
}

impl Listening {
    /// Waits until `command` has printed its address.
    pub fn start(command: &mut Command, cache: &Path) -> Self {
        let process = command.env("HF_HUB_CACHE", cache).env("HF_HUB_OFFLINE", "1").stdout(Stdio::piped()).spawn();
        let mut server = Self { process: process.unwrap(), address: String::new() };
        let mut line = String::new();
        BufReader::new(server.process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let address = line.trim().strip_prefix("listening on ").expect("the server starts");
        server.address = address.trim_start_matches("http://").into();
        server
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        read(agent().get(format!("http://{}{path}", self.address)).call())
    }

    pub fn post(&self, path: &str, media_type: &str, body: &[u8]) -> (u16, Value) {
        let (status, text) =
            read(agent().post(format!("http://{}{path}", self.address)).content_type(media_type).send(body));
        (status, serde_json::from_str(&text).unwrap())
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent()
}

fn read(response: Result<ureq::http::Response<ureq::Body>, ureq::Error>) -> (u16, String) {
    let response = response.unwrap();
    (response.status().as_u16(), response.into_body().read_to_string().unwrap())
}
