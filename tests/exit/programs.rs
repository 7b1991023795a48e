//! Other programs: finding or compiling them, and judging how they ended. The tests of the C API use this too.
#![allow(dead_code)]

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use crate::common;

/// A program that takes longer has hung.
const TIME_LIMIT: Duration = Duration::from_secs(240);

/// Runs `command`, and gives all that it printed if it ended in time with `status`.
pub fn expect(command: &mut Command, status: i32) -> Result<String, String> {
    expect_within(TIME_LIMIT, command, status)
}

pub fn expect_within(limit: Duration, command: &mut Command, status: i32) -> Result<String, String> {
    let mut log = tempfile::tempfile().unwrap();
    let mut child = command.stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap()).spawn().unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < limit {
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

/// Runs a command that must succeed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    expect(command, 0).unwrap_or_else(|fault| panic!("{command:?}: {fault}"))
}

/// `program`, if it is installed and succeeds with `probe`.
pub fn tool(program: &str, probe: &[&str]) -> Option<Command> {
    let works = Command::new(program).args(probe).output().is_ok_and(|output| output.status.success());
    if !works {
        common::skip(&format!("`{program} {}` does not work", probe.join(" ")));
    }
    works.then(|| Command::new(program))
}

/// A file of the repository, or of its copy in `VKSERVE_SOURCES`.
pub fn source(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("VKSERVE_SOURCES").unwrap_or(env!("CARGO_MANIFEST_DIR").into())).join(path)
}

/// The C API's shared library: `VKSERVE_LIBRARY`, or the one that cargo has built along with this test.
pub fn library() -> Option<PathBuf> {
    if let Some(path) = std::env::var_os("VKSERVE_LIBRARY") {
        return Some(path.into());
    }
    built("vkserve_c", "libvkserve_c.so")
}

/// The `file` that cargo has built from an example, along with this test.
pub fn built(example: &str, file: &str) -> Option<PathBuf> {
    let path = std::env::current_exe().unwrap().ancestors().nth(2)?.join("examples").join(file);
    let own = Some(source(&format!("examples/{example}.rs"))).filter(|own| own.exists());
    // `cargo test --test NAME` builds no example.
    let fresh = path.exists() && own.iter().chain([&source("src")]).all(|source| changed(&path) >= changed(source));
    if !fresh {
        common::skip(&format!("{} is missing or stale: `cargo build --example {example}` makes it", path.display()));
    }
    fresh.then_some(path)
}

/// When a file, or the newest of the library's Rust files in a folder, was written.
fn changed(path: &Path) -> SystemTime {
    let Ok(folder) = path.read_dir() else { return path.metadata().unwrap().modified().unwrap() };
    let counts = |path: &PathBuf| {
        let is_the_command = path.ends_with("cli") || path.ends_with("main.rs");
        !is_the_command && (path.is_dir() || path.extension().is_some_and(|extension| extension == "rs"))
    };
    let files = folder.map(|entry| entry.unwrap().path()).filter(counts);
    files.map(|path| changed(&path)).max().unwrap_or(SystemTime::UNIX_EPOCH)
}

/// A compiled C file, which lasts as long as this does.
pub struct Compiled {
    pub path: PathBuf,
    _folder: Option<tempfile::TempDir>,
}

/// Compiles a C file of the repository, unless `VKSERVE_PREBUILT` is a folder that has it under its stem.
pub fn compile(file: &str, flags: &[&str]) -> Option<Compiled> {
    let stem = Path::new(file).file_stem()?;
    if let Some(folder) = std::env::var_os("VKSERVE_PREBUILT") {
        return Some(Compiled { path: PathBuf::from(folder).join(stem), _folder: None });
    }
    let mut cc = tool("cc", &["--version"])?;
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join(stem);
    cc.args(["-Wall", "-Wextra", "-Werror", "-g", "-pthread", "-I"]).args([source("src/capi"), source(file)]);
    succeed(cc.args(flags).arg("-o").arg(&path));
    Some(Compiled { path, _folder: Some(folder) })
}

/// The same, linked with the library.
pub fn link(file: &str) -> Option<Compiled> {
    compile(file, &["-std=c99", "-pedantic", library()?.to_str()?, "-lm"])
}

/// Whether [`python`] works.
pub fn has_python() -> bool {
    tool("python3", &["-c", "import numpy"]).is_some()
}

/// Runs a script of the repository, which may import the examples.
pub fn python(script: &str) -> Command {
    let mut command = Command::new("python3");
    command.arg("-B").arg(source(script)).env("PYTHONPATH", source("examples"));
    // numpy brings in the system's C++ library, which may be too old for the driver and the layer that tests/run installs.
    let folders = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let loader = std::env::split_paths(&folders).find_map(|folder| folder.join("libvulkan.so.1").canonicalize().ok());
    if let Some(newer) = loader.map(|loader| loader.with_file_name("libstdc++.so.6")).filter(|path| path.exists()) {
        preload(&mut command, &newer);
    }
    command
}

pub fn preload<'a>(command: &'a mut Command, library: &Path) -> &'a mut Command {
    let earlier = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD").and_then(|(_, value)| value);
    let libraries = std::env::join_paths(earlier.into_iter().chain([library.as_os_str()])).unwrap();
    command.env("LD_PRELOAD", libraries)
}

/// Writes an ncnn model that doubles a picture, and gives its `.param`.
pub fn write_doubler(folder: &Path) -> PathBuf {
    let param = folder.join("doubler.param");
    std::fs::write(&param, "7767517\n2 2\nInput in 0 1 x 0=64 1=64 2=3\nBinaryOp double 1 1 x y 0=2 1=1 2=2.0\n")
        .unwrap();
    std::fs::write(param.with_extension("bin"), "").unwrap();
    param
}
