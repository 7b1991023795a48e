//! What a repository's own files say about its text: the tokenizer, the prompts, the pooling and the labels.
//!
//! They are read as sentence-transformers reads them, for a `checkpoint` and for an `exported` model alike.

mod exported;
pub(super) mod layers;
pub(super) mod modules;
pub(super) mod pooling;
pub(super) mod safetensors;
mod text_model;
mod tokenizer;

pub(super) use exported::describe_export;
pub use text_model::{RowLayout, TextModel, TextTask};
pub use tokenizer::{Tokenizer, Tokens};
