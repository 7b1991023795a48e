//! The inference server: KServe's Open Inference Protocol over HTTP and gRPC, with Triton's extensions, and the text
//! routes of OpenAI, Cohere and text-embeddings-inference. `vkserve serve` is a thin command line over this module.
//!
//! ```no_run
//! use vkserve::Engine;
//! use vkserve::server::Server;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = Engine::builder().start()?;
//! let server = Server::builder(&engine)
//!     .repository("models")
//!     .http("127.0.0.1:8000".parse()?)
//!     .grpc("127.0.0.1:8001".parse()?)
//!     .start()?;
//! std::io::stdin().read_line(&mut String::new())?;
//! server.shutdown();
//! # Ok(())
//! # }
//! ```
//!
//! A server serves every model of its engine, including those that the application loads itself. Without addresses it
//! opens no listener, and the application can mount it with [`Server::actix_scope`] and [`Server::grpc_service`].

// An inference request passes through these modules in order:
//
//   listen          accepts the connection
//   http or grpc    checks the origin and the token (entry_point), and reads the body (body_reader)
//   infer           finds the model (repository), submits to the engine and waits
//   http or grpc    encodes the response, which counts against a limit until it has been sent (outgoing)

mod access;
mod api_error;
mod body_reader;
mod buffer_pool;
mod builder;
mod classify;
mod compression;
mod counters;
mod describe;
mod entry_point;
mod grpc;
mod handle;
mod http;
mod infer;
mod infer_bytes;
mod listen;
mod memory_limit;
mod monitoring;
mod offload;
mod outgoing;
mod outputs;
mod repository;
mod request;
mod sequences;
mod slow_client;
mod spin;
mod state;
mod text_models;

pub use builder::ServerBuilder;
pub use grpc::{GrpcHealth, GrpcService};
pub use handle::Server;
pub use repository::Loading;
