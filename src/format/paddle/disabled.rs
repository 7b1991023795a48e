//! Replaces the Paddle importer in a build without the `paddle` feature.

use prost::bytes::Bytes;

use crate::error::{Result, bail};
use crate::format::file::ModelFile;
use crate::graph::{Evaluator, Graph};

pub(super) fn matches_header(_: &[u8]) -> bool {
    false
}

pub(super) fn read(bytes: Bytes, _: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    read_bytes(bytes, &[], outputs, evaluate)
}

pub(super) fn read_bytes(_: Bytes, _: &[u8], _: &[String], _: Evaluator) -> Result<Graph> {
    bail!(Unsupported, "Paddle models need vkserve's cargo feature `paddle`")
}
