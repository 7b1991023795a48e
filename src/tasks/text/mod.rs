//! Embeds, reranks and classifies text, with a checkpoint or an ONNX model that has its tokenizer beside it.
//!
//! ```no_run
//! use vkserve::{Engine, ModelSpec};
//!
//! let engine = Engine::builder().start()?;
//! let embedder = engine.load("embedder", ModelSpec::file("all-MiniLM-L6-v2")).wait()?;
//! let embeddings = embedder.embed(["A cat sleeps.", "Ein Hund bellt."]).wait()?;
//! let first: &[f32] = &embeddings[0];
//!
//! let reranker = engine.load("reranker", ModelSpec::file("ms-marco-MiniLM-L6-v2")).wait()?;
//! let ranking = reranker.rerank("Who sleeps?", ["Ein Hund bellt.", "A cat sleeps."]).wait()?;
//! assert_eq!(ranking[0].index, 1);
//! # Ok::<(), vkserve::Error>(())
//! ```

// A call goes from `request` to `pipeline`, which has `tokenize` make the tokens and `rows` the tensors.
mod input;
mod pipeline;
mod request;
mod results;
mod rows;
mod tokenize;

pub use input::Input;
pub use pipeline::{MAX_CALL_BYTES, MAX_CALL_TEXTS};
pub use request::TextRequest;
pub use results::{Answer, Class, Ranked, Task, TextInfo, Token, Vector};
