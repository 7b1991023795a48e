//! Builds and runs other programs: the examples, the shared library, and the tests' applications in C and Python.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// A program that takes longer has hung.
const TIME_LIMIT: Duration = Duration::from_secs(240);

/// Runs `command`, and returns all that it printed if it exited in time with `status`.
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
    expect(command, 0).unwrap_or_else(|failure| panic!("{command:?}: {failure}"))
}

/// A file of the repository, or of its copy in `VKSERVE_SOURCES`.
pub fn source(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("VKSERVE_SOURCES").unwrap_or(env!("CARGO_MANIFEST_DIR").into())).join(path)
}

/// The C API's shared library: `VKSERVE_LIBRARY`, or else the one that cargo builds from the example `vkserve_c`.
pub fn library() -> PathBuf {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| example("vkserve_c").with_file_name("libvkserve_c.so"));
    std::env::var_os("VKSERVE_LIBRARY").map_or_else(|| BUILT.clone(), PathBuf::from)
}

/// Returns the path of an example, built with the profile and the features of this test.
///
/// `cargo test --test NAME` builds no example, so this asks cargo, which does nothing if the example is up to date.
pub fn example(name: &str) -> PathBuf {
    // The test binary is TARGET/PROFILE/deps/NAME.
    let test_binary = std::env::current_exe().unwrap();
    let profile_folder = test_binary.ancestors().nth(2).unwrap();
    let profile = match profile_folder.file_name().unwrap().to_str().unwrap() {
        "debug" => "test",
        other => other,
    };
    let features = [
        ("default", cfg!(feature = "default")),
        ("bench", cfg!(feature = "bench")),
        ("cli", cfg!(feature = "cli")),
        ("hub", cfg!(feature = "hub")),
        ("mnn", cfg!(feature = "mnn")),
        ("paddle", cfg!(feature = "paddle")),
        ("pictures", cfg!(feature = "pictures")),
        ("server", cfg!(feature = "server")),
        ("text", cfg!(feature = "text")),
    ];

    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args(["build", "--example", name, "--profile", profile, "--no-default-features"]);
    cargo.arg("--target-dir").arg(profile_folder.parent().unwrap());
    cargo.args(features.iter().filter(|(_, is_on)| *is_on).map(|(feature, _)| format!("--features={feature}")));
    // Cargo sets these variables for a test. Some build scripts watch them, and would run again.
    for (variable, _) in std::env::vars_os() {
        if variable.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(variable);
        }
    }
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{cargo:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    profile_folder.join("examples").join(name)
}

/// A compiled C file, which is deleted when this value is dropped.
pub struct Compiled {
    pub path: PathBuf,
    _folder: Option<tempfile::TempDir>,
}

/// Compiles a C file of the repository, unless `VKSERVE_PREBUILT` is a folder that has it under its stem.
pub fn compile(file: &str, flags: &[&str]) -> Compiled {
    let stem = Path::new(file).file_stem().unwrap();
    if let Some(folder) = std::env::var_os("VKSERVE_PREBUILT") {
        return Compiled { path: PathBuf::from(folder).join(stem), _folder: None };
    }
    let mut cc = Command::new("cc");
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join(stem);
    cc.args(["-Wall", "-Wextra", "-Werror", "-g", "-pthread", "-I"]).args([source("src/capi"), source(file)]);
    succeed(cc.args(flags).arg("-o").arg(&path));
    Compiled { path, _folder: Some(folder) }
}

/// Compiles a C file, and links it with the shared library.
pub fn link(file: &str) -> Compiled {
    compile(file, &["-std=c99", "-pedantic", library().to_str().unwrap(), "-lm"])
}

/// Runs a script of the repository, which may import the examples.
pub fn python(script: &str) -> Command {
    let mut command = Command::new("python3");
    command.arg("-B").arg(source(script)).env("PYTHONPATH", source("examples"));
    // numpy brings in the system's C++ library, which may be too old for the driver and the layer that tests/run
    // installs.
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
