//! An HTTP client that sends exactly what it is told to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};

pub const JSON_LENGTH: &str = "Inference-Header-Content-Length";

#[derive(Clone)]
pub struct HttpClient {
    address: SocketAddr,
    headers: String,
}

pub struct Connection(pub BufReader<TcpStream>);

#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

/// A request to a model of `test_server::scaler`.
pub fn pair(values: [f32; 2]) -> Value {
    json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": values}]})
}

impl HttpClient {
    pub fn new(address: SocketAddr) -> Self {
        Self { address: ([127, 0, 0, 1], address.port()).into(), headers: String::new() }
    }

    pub fn with(&self, name: &str, value: impl std::fmt::Display) -> Self {
        Self { headers: format!("{}{name}: {value}\r\n", self.headers), ..*self }
    }

    pub fn connect(&self) -> Connection {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Connection(BufReader::new(stream))
    }

    pub fn is_refused(&self) -> bool {
        TcpStream::connect(self.address).is_err()
    }

    pub fn head(&self, method: &str, path: &str, length: usize) -> String {
        let host = if self.headers.starts_with("Host: ") { "" } else { "Host: localhost\r\n" };
        format!("{method} {path} HTTP/1.1\r\n{host}Content-Length: {length}\r\n{}\r\n", self.headers)
    }

    /// Sends a request, and leaves its answer unread.
    pub fn begin(&self, method: &str, path: &str, body: &[u8]) -> Connection {
        let mut connection = self.connect();
        connection.send([self.head(method, path, body.len()).as_bytes(), body].concat());
        connection
    }

    pub fn get(&self, path: &str) -> HttpResponse {
        self.begin("GET", path, b"").reply()
    }

    pub fn post(&self, path: &str, body: impl AsRef<[u8]>) -> HttpResponse {
        self.begin("POST", path, body.as_ref()).reply()
    }

    pub fn begin_infer(&self, model: &str, request: &Value) -> Connection {
        self.begin("POST", &format!("/v2/models/{model}/infer"), request.to_string().as_bytes())
    }

    pub fn infer(&self, model: &str, request: &Value) -> HttpResponse {
        self.begin_infer(model, request).reply()
    }

    pub fn infer_binary(&self, model: &str, request: &Value, bytes: &[u8]) -> HttpResponse {
        let json = request.to_string();
        self.with(JSON_LENGTH, json.len()).post(&format!("/v2/models/{model}/infer"), [json.as_bytes(), bytes].concat())
    }

    /// The factor that a model of `test_server::scaler` multiplies by.
    #[track_caller]
    pub fn factor(&self, model: &str) -> f64 {
        self.infer(model, &pair([1.0, 0.0])).json()["outputs"][0]["data"][0].as_f64().unwrap()
    }

    pub fn control(&self, model: &str, verb: &str) -> HttpResponse {
        self.post(&format!("/v2/repository/models/{model}/{verb}"), "")
    }

    /// Lists each model as `name:STATE`, with spaces between them.
    pub fn index(&self) -> String {
        let index = self.post("/v2/repository/index", "").json();
        let line = |entry: &Value| format!("{}:{}", entry["name"].as_str().unwrap(), entry["state"].as_str().unwrap());
        Vec::from_iter(index.as_array().unwrap().iter().map(line)).join(" ")
    }

    /// The value of one series, written with its labels.
    pub fn metric(&self, series: &str) -> Option<f64> {
        self.get("/metrics").text().lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}

impl Connection {
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn reply(&mut self) -> HttpResponse {
        let mut lines = self.0.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let status = lines.next().expect("the connection was closed").split(' ').nth(1).unwrap().parse().unwrap();
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.into(), value.into())).unwrap();
        let mut reply = HttpResponse { status, headers: lines.map(header).collect(), body: Vec::new() };
        reply.body.resize(reply.header("content-length").unwrap().parse().unwrap(), 0);
        self.0.read_exact(&mut reply.body).unwrap();
        reply
    }

    /// Reads until the server closes the connection.
    #[track_caller]
    pub fn ends(&mut self) {
        let end = std::io::copy(&mut self.0, &mut std::io::sink()).map_err(|failure| failure.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
}

impl HttpResponse {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0.eq_ignore_ascii_case(name)).map(|header| header.1.as_str())
    }

    #[track_caller]
    pub fn text(&self) -> String {
        let text = String::from_utf8_lossy(&self.body).into_owned();
        assert_eq!(self.status, 200, "{text}");
        text
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// The JSON, and the bytes that follow it.
    #[track_caller]
    pub fn binary(&self) -> (Value, &[u8]) {
        self.text();
        let (json, bytes) = self.body.split_at(self.header(JSON_LENGTH).unwrap().parse().unwrap());
        (serde_json::from_slice(json).unwrap(), bytes)
    }

    #[track_caller]
    pub fn refuses(&self, status: u16, cause: &str) {
        let json: Value = serde_json::from_slice(&self.body).unwrap();
        let names_cause = json["error"].as_str().is_some_and(|error| error.contains(cause));
        assert!(self.status == status && names_cause, "not {status} with {cause:?}: {} {json}", self.status);
    }
}
