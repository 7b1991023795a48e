//! Parses a `.param` file: a magic number, the counts of layers and blobs, and then a line for each layer.

use std::borrow::Cow;
use std::collections::HashMap;

use super::params::LayerParams;
use super::tokens::{quote, split_word};
use crate::charset;
use crate::collections::CollectSmall;
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::file;
use crate::format::limits::{self, MAX_STRUCTURE_BYTES};

const MAGIC: u32 = 7_767_517;
/// The largest `.param`. Parsing can turn a token of two bytes into sixteen.
const MAX_TEXT_BYTES: usize = MAX_STRUCTURE_BYTES / 8;

/// An index into [`ParamFile::blobs`].
pub type BlobId = usize;

#[derive(Default)]
pub struct ParamFile<'a> {
    /// The layers, in topological order.
    pub lines: Vec<LayerLine<'a>>,
    pub blobs: Vec<&'a str>,
    pub blob_by_name: HashMap<&'a str, BlobId>,
}

/// One layer's line in a `.param`.
pub struct LayerLine<'a> {
    line_number: usize,
    pub kind: &'a str,
    pub name: &'a str,
    pub bottoms: Vec<BlobId>,
    /// The output blobs. There is at least one.
    pub tops: Vec<BlobId>,
    pub params: LayerParams<'a>,
}

/// Returns true if a file starts like a `.param`, in its text or its binary form.
pub fn is_param(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC.to_le_bytes()) || file::leading_text(bytes).starts_with(&MAGIC.to_string())
}

/// Decodes a `.param`. Bytes of a legacy encoding occur only in names, so replacing them changes no result.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let length = bytes.len();
    ensure!(length <= MAX_TEXT_BYTES, Unsupported, "the .param has {length} bytes; the limit is {MAX_TEXT_BYTES}");
    ensure!(!bytes.starts_with(&MAGIC.to_le_bytes()), Unsupported, "this is a binary .param; give the text one");
    Ok(charset::decode_lossy(bytes))
}

impl<'a> ParamFile<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        // A C string ends in a NUL, and a DOS file in a Ctrl-Z.
        let lines = text.trim_end_matches(['\0', '\x1a']).lines().flat_map(|line| line.trim_end().split('\r'));
        let mut lines = (1..).zip(lines.map(str::trim)).filter(|(_, line)| !line.is_empty());
        let (first, magic) = lines.next().unwrap_or((1, ""));
        let (word, rest) = split_word(magic);
        ensure!(
            word.parse() == Ok(MAGIC),
            InvalidModel,
            "line {first}: a .param starts with {MAGIC}, not {}",
            quote(word)
        );
        let (header, counts) = if rest.is_empty() { lines.next().unwrap_or((first + 1, "")) } else { (first, rest) };
        let (layers, blobs) = split_word(counts);
        let (Ok(layers @ 1..), Ok(blobs)) = (layers.parse::<usize>(), blobs.parse::<usize>()) else {
            bail!(InvalidModel, "line {header}: expected the counts of layers and blobs, not {}", quote(counts));
        };

        let mut net = Self::default();
        for (number, line) in lines {
            limits::check_nodes(net.lines.len() + 1)?;
            net.add(number, line).map_err(|error| error.context(format_args!("line {number}")))?;
        }
        let found = net.lines.len();
        let last = net.lines.last().map_or(header, |line| line.line_number);
        ensure!(
            found >= layers,
            InvalidModel,
            "line {header} counts {layers} layers, but the file ends after {found}, at line {last}: is it truncated?"
        );
        ensure!(found == layers, InvalidModel, "line {header} counts {layers} layers, but the file has {found}");
        // Too high a count of blobs is harmless, and common after someone has deleted layers by hand.
        let found = net.blobs.len();
        let fits = (found..=found + limits::MAX_NODES).contains(&blobs);
        ensure!(fits, InvalidModel, "line {header} counts {blobs} blobs, but the file has {found}");
        Ok(net)
    }

    fn add(&mut self, line_number: usize, mut rest: &'a str) -> Result<()> {
        let mut word = |what: &str| {
            let word;
            (word, rest) = split_word(rest);
            ensure!(!word.is_empty(), InvalidModel, "it ends before {what}: the file is truncated or miscounted");
            Ok(word)
        };
        let kind = word("the layer's type")?;
        let name = word("the layer's name")?;
        ensure!(kind != "pnnx.Input", Unsupported, "this is pnnx's own format; give the .ncnn.param that came with it");
        let mut count = |what: &str| {
            let word = word(what)?;
            word.parse::<usize>().map_err(|_| error!(InvalidModel, "expected {what}, not {}", quote(word)))
        };
        let bottom_count = count("the count of inputs")?;
        let top_count = count("the count of outputs")?;
        ensure!(top_count > 0, InvalidModel, "the layer has no output");
        let mut bottoms = Vec::new();
        let mut tops = Vec::new();
        for _ in 0..bottom_count {
            let blob = word("the last input")?;
            let undefined = || error!(InvalidModel, "no earlier layer gives the blob {}", quote(blob));
            bottoms.push(*self.blob_by_name.get(blob).ok_or_else(undefined)?);
        }
        for _ in 0..top_count {
            let blob = word("the last output")?;
            let is_param = blob.split_once('=').is_some_and(|(id, _)| id.parse::<i32>().is_ok());
            ensure!(!is_param, InvalidModel, "the layer has fewer blobs than it counts");
            let is_new = self.blob_by_name.insert(blob, self.blobs.len()).is_none();
            let is_garbled = blob.contains(char::REPLACEMENT_CHARACTER);
            let hint = if is_garbled { ", or two names are not UTF-8; save the file as UTF-8" } else { "" };
            ensure!(is_new, InvalidModel, "the blob {} is given twice{hint}", quote(blob));
            tops.push(self.blobs.len());
            self.blobs.push(blob);
            limits::check_nodes(self.blobs.len() / 2)?;
        }
        self.lines.push(LayerLine { line_number, kind, name, bottoms, tops, params: LayerParams::parse(rest)? });
        Ok(())
    }

    /// The blobs that no layer reads.
    pub fn unconsumed(&self) -> Vec<BlobId> {
        let mut read = vec![false; self.blobs.len()];
        for line in &self.lines {
            for &blob in &line.bottoms {
                read[blob] = true;
            }
        }
        (0..read.len()).filter(|&blob| !read[blob]).collect_small()
    }

    /// Returns a flag for each layer, which is set if `outputs` depend on that layer.
    pub fn needed_for(&self, outputs: &[BlobId]) -> Vec<bool> {
        let mut lines = vec![false; self.lines.len()];
        let mut blobs = vec![false; self.blobs.len()];
        for &blob in outputs {
            blobs[blob] = true;
        }
        for (line, needed) in self.lines.iter().zip(&mut lines).rev() {
            *needed = line.tops.iter().any(|&blob| blobs[blob]);
            for &blob in &line.bottoms {
                blobs[blob] |= *needed;
            }
        }
        lines
    }
}

impl LayerLine<'_> {
    /// Prefixes `error` with this layer's line number, name and type.
    pub fn add_context(&self, error: Error) -> Error {
        let Self { line_number, kind, name, .. } = self;
        // Shape inference has prefixed its errors with the graph node, which the layer replaces.
        let message = error.to_string();
        let cause = message.strip_prefix(&format!("node \"{name}\" (")).and_then(|rest| rest.split_once("): "));
        let cause = cause.map_or(message.as_str(), |(_, cause)| cause);
        Error::new(error.kind(), format!("line {line_number}: layer {} ({kind}): {cause}", quote(name)))
    }
}
