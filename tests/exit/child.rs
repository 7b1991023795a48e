//! Starts this binary again as a child, which runs one scenario on one back end.

use std::process::Command;

use crate::common;
use crate::common::programs::succeed;
use crate::rig::Rig;

const SCENARIO: &str = "VKSERVE_EXIT_SCENARIO";
const BACKEND: &str = "VKSERVE_EXIT_BACKEND";

/// `cpu`, `scripted` or `vulkan:N`.
pub struct Backend(String);

impl Backend {
    pub fn find(kind: &str) -> Self {
        Self(if kind == "vulkan" { format!("vulkan:{}", common::adapter().index) } else { kind.into() })
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    /// The name, followed by the adapter's name for a Vulkan device.
    pub fn title(&self) -> String {
        let adapter = self.is_vulkan().then(common::adapter);
        adapter.map_or_else(|| self.0.clone(), |adapter| format!("{} ({})", self.0, adapter.name))
    }

    pub fn is_vulkan(&self) -> bool {
        self.0.starts_with("vulkan")
    }

    pub fn rig(&self) -> Rig {
        if self.0 == "scripted" { Rig::scripted() } else { Rig::on(self.0.parse().unwrap()) }
    }

    pub fn child(&self, scenario: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(SCENARIO, scenario).env(BACKEND, &self.0);
        command
    }

    /// Runs a child that must succeed.
    pub fn run(&self, scenario: &str) -> String {
        succeed(&mut self.child(scenario))
    }

    /// Runs a child that finds no Vulkan loader, and one whose loader finds no driver. Both must succeed.
    pub fn run_without_vulkan(&self, scenario: &str) -> [String; 2] {
        let folder = tempfile::tempdir().unwrap();
        // The first library of this name that is found cannot be loaded.
        std::fs::write(folder.path().join("libvulkan.so.1"), "").unwrap();
        let missing = folder.path().join("missing.json");
        [
            succeed(self.child(scenario).env("LD_LIBRARY_PATH", folder.path())),
            succeed(self.child(scenario).env("VK_DRIVER_FILES", &missing).env("VK_ICD_FILENAMES", &missing)),
        ]
    }
}

/// The scenario and the back end of this process, if it is a child.
pub fn scenario() -> Option<(String, Backend)> {
    Some((std::env::var(SCENARIO).ok()?, Backend(std::env::var(BACKEND).ok()?)))
}
