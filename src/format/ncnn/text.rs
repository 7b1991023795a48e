//! Parses a `.param` file: a magic number, the counts of layers and blobs, and then a line for each layer.

use std::borrow::Cow;
use std::collections::HashMap;

use super::params::Params;
use crate::charset;
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::file;
use crate::format::limits::{self, MAX_STRUCTURE_BYTES};

const MAGIC: u32 = 7_767_517;
/// Parsed, a word of two bytes may take sixteen.
const MAX_TEXT_BYTES: usize = MAX_STRUCTURE_BYTES / 8;

/// An index into [`Net::blobs`].
pub type Blob = usize;

#[derive(Default)]
pub struct Net<'a> {
    /// In an order in which they can run.
    pub lines: Vec<Line<'a>>,
    pub blobs: Vec<&'a str>,
    pub blob_by_name: HashMap<&'a str, Blob>,
}

pub struct Line<'a> {
    number: usize,
    pub kind: &'a str,
    pub name: &'a str,
    pub bottoms: Vec<Blob>,
    /// Never empty.
    pub tops: Vec<Blob>,
    pub params: Params<'a>,
}

/// Whether a file starts as a `.param` does, in its text or its binary form.
pub fn is_param(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC.to_le_bytes()) || file::leading_text(bytes).starts_with(&MAGIC.to_string())
}

/// The text of a `.param`. Bytes in a legacy encoding can only occur in names, so they need not decode.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let length = bytes.len();
    ensure!(length <= MAX_TEXT_BYTES, Unsupported, "the .param has {length} bytes; the limit is {MAX_TEXT_BYTES}");
    ensure!(!bytes.starts_with(&MAGIC.to_le_bytes()), Unsupported, "this is a binary .param; give the text one");
    Ok(charset::decode_lossy(bytes))
}

impl<'a> Net<'a> {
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
        let last = net.lines.last().map_or(header, |line| line.number);
        ensure!(
            found >= layers,
            InvalidModel,
            "line {header} counts {layers} layers, but the file ends after {found}, at line {last}: is it truncated?"
        );
        ensure!(found == layers, InvalidModel, "line {header} counts {layers} layers, but the file has {found}");
        // Too high a count is harmless, and usual once someone has deleted layers by hand.
        let found = net.blobs.len();
        let fits = (found..=found + limits::MAX_NODES).contains(&blobs);
        ensure!(fits, InvalidModel, "line {header} counts {blobs} blobs, but the file has {found}");
        Ok(net)
    }

    fn add(&mut self, number: usize, mut rest: &'a str) -> Result<()> {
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
        self.lines.push(Line { number, kind, name, bottoms, tops, params: Params::parse(rest)? });
        Ok(())
    }

    /// The blobs that no layer reads.
    pub fn unconsumed(&self) -> Vec<Blob> {
        let mut read = vec![false; self.blobs.len()];
        self.lines.iter().flat_map(|line| &line.bottoms).for_each(|&blob| read[blob] = true);
        (0..read.len()).filter(|&blob| !read[blob]).collect()
    }

    /// For each line, whether `outputs` depend on it.
    pub fn needed_for(&self, outputs: &[Blob]) -> Vec<bool> {
        let mut lines = vec![false; self.lines.len()];
        let mut blobs = vec![false; self.blobs.len()];
        outputs.iter().for_each(|&blob| blobs[blob] = true);
        for (line, needed) in self.lines.iter().zip(&mut lines).rev() {
            *needed = line.tops.iter().any(|&blob| blobs[blob]);
            line.bottoms.iter().for_each(|&blob| blobs[blob] |= *needed);
        }
        lines
    }
}

impl Line<'_> {
    /// Says that `error` arose in this layer.
    pub fn blame(&self, error: Error) -> Error {
        let Self { number, kind, name, .. } = self;
        // A shape rule has named the node that the layer became.
        let message = error.to_string();
        let cause = message.strip_prefix(&format!("node \"{name}\" (")).and_then(|rest| rest.split_once("): "));
        let cause = cause.map_or(message.as_str(), |(_, cause)| cause);
        Error::new(error.kind(), format!("line {number}: layer {} ({kind}): {cause}", quote(name)))
    }
}

/// The first word of `text`, which starts with no space, and the words after it.
pub fn split_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// Enough of a file's text to find it by.
pub fn quote(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(80)];
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
