//! The server, seen from its sockets. Every one listens on a port that the system picks.

#[allow(dead_code)]
#[path = "../onnx/build.rs"]
mod build;
#[path = "../common/mod.rs"]
mod common;
#[path = "../engine/rig.rs"]
mod rig;

mod bad_input;
mod bench;
mod command;
mod configuration;
mod describing;
mod grpc;
mod guards;
mod http;
mod inference;
mod labels;
mod layout;
mod lifecycle;
mod limits;
mod mounted;
mod repository;
mod site;
mod triton;
mod unread;
