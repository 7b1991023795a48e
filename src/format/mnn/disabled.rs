//! Replaces the MNN importer in a build without the `mnn` feature.

use prost::bytes::Bytes;

use crate::error::{Result, bail};
use crate::format::file::ModelFile;
use crate::graph::{Evaluator, Graph};

pub(super) fn read(_: Bytes, _: Option<ModelFile>, _: &[String], _: Evaluator) -> Result<Graph> {
    bail!(Unsupported, "MNN models need vkserve's cargo feature `mnn`")
}
