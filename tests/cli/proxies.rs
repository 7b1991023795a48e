//! The proxy variables, with a mock hub and a mock proxy on loopback.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::mock_hub::{MockHub, Server};
use crate::shell::{Shell, demo_file};

const INSPECT: &str = "inspect hf:owner/repo --device cpu";
const VARIABLES: [&str; 6] = ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "https_proxy", "HTTPS_PROXY"];
const SOCKS_VERSION: u8 = 5;

/// A hub, and a proxy that speaks HTTP's `CONNECT` and SOCKS 5 and reaches only that hub and its store.
struct ProxySetup {
    mock: MockHub,
    proxy: Server,
    /// The destination of each tunnel.
    tunnels: Arc<Mutex<Vec<SocketAddr>>>,
}

impl ProxySetup {
    fn new() -> Self {
        let mock = MockHub::new(&[("model.onnx", &fs::read(demo_file("wine.onnx")).unwrap())]);
        let allowed = mock.addresses();
        let tunnels = Arc::new(Mutex::new(Vec::new()));
        let log = tunnels.clone();
        let proxy = Server::start(move |client| {
            let (target, success) = read_request(&client)?;
            assert!(allowed.contains(&target));
            log.lock().push(target);
            (&client).write_all(success).ok()?;
            relay(&client, &TcpStream::connect(target).ok()?);
            Some(())
        });
        Self { mock, proxy, tunnels }
    }

    fn shell(&self) -> Shell {
        Shell::new().with("HF_ENDPOINT", self.mock.url())
    }

    fn proxy_url(&self, scheme: &str) -> String {
        format!("{scheme}{}", self.proxy.address)
    }

    fn malformed_url(&self) -> String {
        self.proxy_url("htp://user:secret@")
    }

    /// The mock closes each connection after one request, so each request needs a tunnel of its own.
    #[track_caller]
    fn assert_all_went_through_the_proxy(&self) {
        assert_eq!(self.mock.downloads(), 1);
        assert_eq!(self.tunnels.lock().len(), self.mock.state().requests.len());
    }
}

/// The address that a client asks for, and the answer that grants it.
fn read_request(mut client: &TcpStream) -> Option<(SocketAddr, &'static [u8])> {
    let mut reader = BufReader::new(client);
    if let [SOCKS_VERSION, ..] = reader.fill_buf().ok()? {
        let mut greeting = [0; 2];
        reader.read_exact(&mut greeting).ok()?;
        reader.read_exact(&mut vec![0; greeting[1].into()]).ok()?;
        client.write_all(&[SOCKS_VERSION, 0]).ok()?;
        let mut request = [0; 10];
        reader.read_exact(&mut request).ok()?;
        let [_, _, _, _, a, b, c, d, high, low] = request;
        let target = SocketAddr::from((Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low])));
        return Some((target, &[SOCKS_VERSION, 0, 0, 1, 0, 0, 0, 0, 0, 0]));
    }
    let head: Vec<_> = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let target = head.first()?.strip_prefix("CONNECT ")?.split(' ').next()?.parse().ok()?;
    Some((target, b"HTTP/1.1 200 OK\r\n\r\n"))
}

fn relay(client: &TcpStream, server: &TcpStream) {
    let forward = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Write);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| forward(client, server));
        forward(server, client);
    });
}

#[test]
fn each_variable_is_used_and_outranks_the_later_ones() {
    for (index, variable) in VARIABLES.into_iter().enumerate() {
        let setup = ProxySetup::new();
        let mut shell = setup.shell().with(variable, setup.proxy_url("http://"));
        shell = VARIABLES[..index].iter().fold(shell, |shell, earlier| shell.with(earlier, ""));
        shell = VARIABLES[index + 1..].iter().fold(shell, |shell, later| shell.with(later, setup.malformed_url()));
        shell.succeeds(INSPECT);
        setup.assert_all_went_through_the_proxy();
    }
}

#[test]
fn a_proxy_may_speak_socks_and_be_written_without_a_scheme() {
    for scheme in ["socks5://", "socks5h://", "", " HTTP://"] {
        let setup = ProxySetup::new();
        setup.shell().with("ALL_PROXY", setup.proxy_url(scheme)).succeeds(INSPECT);
        setup.assert_all_went_through_the_proxy();
    }
}

#[test]
fn a_malformed_proxy_is_refused_by_its_variable_and_its_password_is_not_shown() {
    let setup = ProxySetup::new();
    for variable in VARIABLES {
        let (_, message) = setup.shell().with(variable, setup.malformed_url()).exits(1, INSPECT);
        assert!(message.contains(&format!("{variable} is not a proxy's address")), "{message}");
        assert!(!message.contains("secret"), "{message}");
    }
    let shell = setup.shell().with("HF_ENDPOINT", setup.mock.url().replace("http", "https"));
    shell
        .with("http_proxy", setup.malformed_url())
        .with("HTTPS_PROXY", setup.malformed_url())
        .fails(INSPECT, "HTTPS_PROXY is not");
    assert!(setup.mock.state().requests.is_empty());
}

#[test]
fn a_proxy_that_fails_is_not_bypassed() {
    let setup = ProxySetup::new();
    let shell = setup.shell();
    shell.succeeds(INSPECT);
    setup.mock.state().requests.clear();
    let hangs_up = Server::start(|_| None);
    let (_, remarks) = shell.with("HTTP_PROXY", hangs_up.address.to_string()).exits(0, INSPECT);
    assert!(remarks.contains("using the cached copy") && remarks.contains("the proxy in HTTP_PROXY"), "{remarks}");
    assert!(setup.mock.state().requests.is_empty());
}

#[test]
fn no_proxy_is_applied_to_each_host_of_a_redirect() {
    for variable in ["no_proxy", "NO_PROXY"] {
        let setup = ProxySetup::new();
        let [hub, store] = setup.mock.addresses();
        let shell = setup.shell().with("HTTP_PROXY", setup.proxy_url("http://"));
        shell.with(variable, format!("other.test, {hub}")).succeeds(INSPECT);
        assert_eq!(*setup.tunnels.lock(), [store]);
    }
}
