//! Running this binary again in a role, and judging how it ended.

use std::io::{Read, Seek};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::common;
use crate::rig::Rig;

const ROLE: &str = "VKSERVE_EXIT_ROLE";
const BACKEND: &str = "VKSERVE_EXIT_BACKEND";
/// A child that takes longer has hung.
const TIME_LIMIT: Duration = Duration::from_secs(240);

/// `cpu`, `scripted` or `vulkan:N`.
pub struct Backend(String);

impl Backend {
    pub const KINDS: [&str; 3] = ["cpu", "scripted", "vulkan"];

    pub fn find(kind: &str) -> Option<Self> {
        Some(Self(if kind == "vulkan" { format!("vulkan:{}", common::adapter()?.index) } else { kind.into() }))
    }

    pub fn is_vulkan(&self) -> bool {
        self.0.starts_with("vulkan")
    }

    pub fn is_cpu(&self) -> bool {
        self.0 == "cpu"
    }

    pub fn rig(&self) -> Rig {
        if self.0 == "scripted" { Rig::scripted() } else { Rig::on(self.0.parse().unwrap()) }
    }

    pub fn child(&self, role: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(ROLE, role).env(BACKEND, &self.0);
        command
    }

    /// Runs a child that must succeed.
    pub fn run(&self, role: &str) -> String {
        expect(&mut self.child(role), 0).unwrap_or_else(|fault| panic!("{fault}"))
    }
}

/// What this process is to do, if it is a child.
pub fn role() -> Option<(String, Backend)> {
    Some((std::env::var(ROLE).ok()?, Backend(std::env::var(BACKEND).ok()?)))
}

/// Runs `command`, and gives all that it printed if it ended in time with `status`.
pub fn expect(command: &mut Command, status: i32) -> Result<String, String> {
    let mut log = tempfile::tempfile().unwrap();
    let mut child = command.stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap()).spawn().unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < TIME_LIMIT {
        std::thread::sleep(Duration::from_millis(5));
    }
    let ended = child.try_wait().unwrap();
    child.kill().and_then(|()| child.wait()).unwrap();

    let mut bytes = Vec::new();
    log.rewind().and_then(|()| log.read_to_end(&mut bytes)).unwrap();
    let printed = String::from_utf8_lossy(&bytes);
    match ended {
        Some(ended) if ended.code() == Some(status) => Ok(printed.into()),
        Some(ended) => Err(format!("it ended with {ended}, not {status}\n{printed}")),
        None => Err(format!("it hung\n{printed}")),
    }
}
