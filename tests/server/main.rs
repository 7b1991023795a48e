//! Black-box tests of the server, through its sockets. Every server listens on a port that the system picks.

#[allow(dead_code)]
#[path = "../onnx/build.rs"]
mod build;
#[path = "../common/mod.rs"]
mod common;
#[path = "../engine/rig.rs"]
mod rig;

mod access_control;
mod bad_input;
mod bench;
mod codec;
mod command;
mod configuration;
mod grpc;
mod http;
mod inference;
mod labels;
mod large_inputs;
mod layout;
mod lifecycle;
mod limits;
mod metadata;
mod mounted;
mod repository;
mod slow_readers;
mod test_server;
mod text;
mod triton;
mod versions;
