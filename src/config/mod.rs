//! Options by name: one table each for an engine, a model and an image input, shared by every text interface.
//!
//! The Rust builders are the source of truth. A row of [`tables`] names one builder method, and from that row follow a
//! key in TOML files, a key for the C API's `vks_set`, and a command-line flag:
//!
//! | Rust | TOML | C | Flag |
//! |---|---|---|---|
//! | `batch_delay(Duration::from_millis(5))` | `batch_delay = "5ms"` | `"batch_delay_ms", "5"` | `--batch-delay 5ms` |
//!
//! To add an option, write its builder method and add a row. The method's argument type chooses the parser.

// Each interface uses only a part of this module, so dead code is reported only when all of them are built.
#![cfg_attr(not(all(feature = "cli", feature = "capi")), allow(dead_code, unused_imports))]

mod definition;
mod parse;
mod table_reader;
mod tables;
#[cfg(all(test, feature = "cli"))]
mod tests;
#[cfg(any(feature = "bench", feature = "server"))]
pub mod toml;
#[cfg(any(feature = "bench", feature = "server"))]
mod toml_parser;
mod value;

pub(crate) use definition::option;
pub use definition::{OptionDef, Overrides};
pub use parse::{FromOptionValue, ValueKind};
pub use table_reader::TableReader;
pub use tables::{ENGINE_OPTIONS, MODEL_OPTIONS, PICTURE_OPTIONS, parse_named_shape};
pub use value::{OptionValue, ValueData};
