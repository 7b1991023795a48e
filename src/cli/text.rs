//! `vkserve embed`, `rerank` and `classify`: texts from arguments or from a file, and a line of JSON for each.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use vkserve::text::{Answer, TextRequest};
use vkserve::{Engine, Pending, Tensor};

use super::model_arg::ModelArg;
use super::npy;
use super::save::save;
use crate::charset;

/// A call takes this many lines, or fewer if they reach `CALL_BYTES`.
const CALL_LINES: usize = 1024;
const CALL_BYTES: usize = 256 << 10;
/// The device has work while the oldest call's answer is written.
const CALLS_UNDER_WAY: usize = 3;

#[derive(Args)]
struct TextArgs {
    /// The texts
    #[arg(value_name = "TEXT", required_unless_present = "file", conflicts_with = "file")]
    texts: Vec<String>,

    /// Read a text from each line of this file, or of stdin for -
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,

    /// Put the repository's prompt of this name before each text
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
}

#[derive(Args)]
pub struct EmbedArgs {
    #[command(flatten)]
    model: ModelArg,

    #[command(flatten)]
    texts: TextArgs,

    /// Keep only the first numbers of each embedding
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,

    /// Write one array with a row for each text, instead of printing them
    #[arg(long, value_name = "FILE.npy")]
    output: Option<PathBuf>,
}

#[derive(Args)]
pub struct RerankArgs {
    #[command(flatten)]
    model: ModelArg,

    /// What the texts are ranked for
    query: String,

    #[command(flatten)]
    texts: TextArgs,

    /// Print only the best texts
    #[arg(long, value_name = "N")]
    top: Option<usize>,
}

#[derive(Args)]
pub struct ClassifyArgs {
    #[command(flatten)]
    model: ModelArg,

    #[command(flatten)]
    texts: TextArgs,
}

impl EmbedArgs {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let (texts, _engine, mut options) = self.texts.prepare(&self.model)?;
        if let Some(dimensions) = self.dimensions {
            options = options.dimensions(dimensions);
        }
        let mut values = Vec::new();
        for_each_answer(&texts, 0, &|texts| options.embed(texts), &mut |_, vector| match self.output {
            Some(_) => {
                values.extend(vector);
                Ok(())
            }
            None => Ok(writeln!(out, "{}", serde_json::to_string(&vector)?)?),
        })?;
        let Some(path) = &self.output else { return Ok(()) };
        let rows = Tensor::new([texts.len(), values.len() / texts.len()], values)?;
        save(path, |file| npy::write_array(file, &rows))
    }
}

impl RerankArgs {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let (texts, _engine, options) = self.texts.prepare(&self.model)?;
        let mut ranking = Vec::new();
        for_each_answer(
            &texts,
            self.query.len(),
            &|texts| options.rerank(&self.query, texts),
            &mut |first, mut ranked| {
                ranked.index += first;
                ranking.push(ranked);
                Ok(())
            },
        )?;
        ranking.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        for ranked in ranking.iter().take(self.top.unwrap_or(usize::MAX)) {
            writeln!(
                out,
                "{}",
                json!({"index": ranked.index, "score": shortest(ranked.score), "text": texts[ranked.index]})
            )?;
        }
        Ok(())
    }
}

impl ClassifyArgs {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let (texts, _engine, options) = self.texts.prepare(&self.model)?;
        for_each_answer(&texts, 0, &|texts| options.classify(texts), &mut |_, classes| {
            let classes = classes.iter().map(|class| json!({"label": *class.label, "score": shortest(class.score)}));
            Ok(writeln!(out, "{}", classes.collect::<Value>())?)
        })
    }
}

impl TextArgs {
    /// The texts are read first, so that a bad file is reported before a long download.
    fn prepare(&self, model: &ModelArg) -> Result<(Vec<String>, Engine, TextRequest)> {
        let texts = match &self.file {
            Some(path) => read_lines(path).with_context(|| path.display().to_string())?,
            None => self.texts.clone(),
        };
        let (engine, model) = model.load_for_text()?;
        let options = self.prompt_name.iter().fold(model.request().text(), TextRequest::prompt_name);
        Ok((texts, engine, options))
    }
}

/// An empty line is a text too, so that the answers line up with the file.
fn read_lines(path: &std::path::Path) -> Result<Vec<String>> {
    let mut bytes = Vec::new();
    if path == "-" {
        std::io::stdin().read_to_end(&mut bytes)?;
    } else {
        bytes = std::fs::read(path)?;
    }
    let text = charset::decode(&bytes).context("it is not text in UTF-8, nor in UTF-16 with a byte order mark")?;
    ensure!(!text.is_empty(), "it is empty");
    Ok(text.replace("\r\n", "\n").split_terminator(['\n', '\r']).map(String::from).collect())
}

/// Makes calls of a few texts each, and gives `take` each result with the position of its call's first text. Each text
/// counts as `extra_bytes` longer. A progress bar is shown if stderr is a terminal.
fn for_each_answer<T>(
    texts: &[String],
    extra_bytes: usize,
    start: &dyn Fn(&[String]) -> Pending<Answer<T>>,
    take: &mut dyn FnMut(usize, T) -> Result<()>,
) -> Result<()> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} texts, {eta} left")?;
    let bar = ProgressBar::new(texts.len() as u64).with_style(style);
    let mut calls = VecDeque::new();
    let mut next = 0;
    loop {
        while next < texts.len() && calls.len() < CALLS_UNDER_WAY {
            let mut bytes = 0;
            let has_room = |text: &&String| {
                let had_room = bytes < CALL_BYTES;
                bytes += text.len() + extra_bytes;
                had_room
            };
            let count = texts[next..].iter().take(CALL_LINES).take_while(has_room).count();
            calls.push_back((next, start(&texts[next..next + count])));
            next += count;
        }
        let Some((first, call)) = calls.pop_front() else { return Ok(()) };
        let answer = match first {
            0 => call.wait()?,
            _ => call.wait().with_context(|| format!("counting from line {} as text 0", first + 1))?,
        };
        bar.inc(answer.len() as u64);
        bar.suspend(|| answer.results.into_iter().try_for_each(|result| take(first, result)))?;
    }
}

/// A JSON value would print an f32 with the seventeen digits of an f64.
fn shortest(score: f32) -> f64 {
    score.to_string().parse().unwrap_or(f64::NAN)
}
