//! The `vkserve` command, driven as a user would, and the hub client behind its `hf:` models.

#[allow(dead_code)]
#[path = "../onnx/build.rs"]
mod build;
#[path = "../common/mod.rs"]
mod common;

mod bench;
mod commands;
mod downloads;
mod hub;
mod mock_hub;
mod offline;
mod proxies;
mod revisions;
mod run;
mod shell;
mod text;
