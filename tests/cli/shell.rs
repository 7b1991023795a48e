//! Runs the real binary, in a folder and with caches of its own.

use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// The folder holds the demo's models: `digits.onnx`, `wine.onnx` and `biopsy.onnx`.
pub struct Shell {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

pub fn demo_file(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("src/cli/demo/models").join(name)
}

impl Shell {
    pub fn new() -> Self {
        let shell = Self { folder: TempDir::new().unwrap(), variables: Vec::new() };
        for model in ["digits.onnx", "wine.onnx", "biopsy.onnx"] {
            std::fs::copy(demo_file(model), shell.path(model)).unwrap();
        }
        shell
    }

    pub fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    pub fn without_drivers(self) -> Self {
        self.with("VK_DRIVER_FILES", "missing.json").with("VK_ICD_FILENAMES", "missing.json")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `line` is the arguments, with spaces between them.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vkserve"));
        let is_for_downloads = |name: &str| name.starts_with("HF_") || name.to_uppercase().ends_with("_PROXY");
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_for_downloads(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        command.env("XDG_CACHE_HOME", self.path("cache")).env("NO_COLOR", "1").envs(self.variables.iter().cloned());
        command.current_dir(self.folder.path()).args(line.split_whitespace());
        command
    }

    /// Stdout and stderr of a run that must end with `status`.
    #[track_caller]
    pub fn exits(&self, status: i32, line: &str) -> (String, String) {
        let Output { status: found, stdout, stderr } = self.command(line).output().unwrap();
        let stdout = String::from_utf8(stdout).unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert_eq!(found.code(), Some(status), "vkserve {line}\n{stdout}{stderr}");
        (stdout, stderr)
    }

    #[track_caller]
    pub fn succeeds(&self, line: &str) -> String {
        self.exits(0, line).0
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(line)).unwrap()
    }

    /// Status 1, nothing on stdout, and one line on stderr that holds `cause`.
    #[track_caller]
    pub fn fails(&self, line: &str, cause: &str) {
        let (stdout, stderr) = self.exits(1, line);
        let one_message = stdout.is_empty() && stderr.starts_with("error: ") && stderr.lines().count() == 1;
        assert!(one_message && stderr.contains(cause), "vkserve {line}\nlacks {cause:?}:\n{stdout}{stderr}");
    }
}

/// The words of the last line of `text` that starts with `first`.
#[track_caller]
pub fn row<'a>(text: &'a str, first: &str) -> Vec<&'a str> {
    let line = text.lines().rfind(|line| line.starts_with(first));
    line.unwrap_or_else(|| panic!("no line starts with {first:?}:\n{text}")).split_whitespace().collect()
}
