//! `vkserve bench`: makes a scenario from flags or from a file, runs it, and shows and saves its report.

use std::fs;
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, value_parser};
use humantime::parse_duration;
use indicatif::{ProgressBar, ProgressStyle};
use vkserve::ModelSpec;
use vkserve::bench::{Inputs, Remote, Report, Scenario, TextShape};
use vkserve::cli_support::raise_open_file_limit;

use super::options::{OptionFlags, if_given, parse_shape, read_token};
use super::save::save;
use super::{model_arg, print};
use crate::charset;

/// The rate at which a sweep starts if `--rate` is not given.
const FIRST_RATE: f64 = 100.0;

#[derive(Args)]
#[command(group = ArgGroup::new("open").args(["rate", "sweep"]).multiple(true))]
// Here `--weights` gives the models their shares.
#[command(mut_arg("weights", |flag| flag.long("model-weights")))]
pub struct BenchArgs {
    #[command(flatten)]
    traffic: TrafficArgs,

    /// Take the models and their traffic from this file, in place of MODEL and its options
    #[arg(long, value_name = "FILE.toml", conflicts_with = "TrafficArgs")]
    scenario: Option<PathBuf>,

    /// Where the scenario's relative paths start [default: its own folder]
    #[arg(long, value_name = "FOLDER", conflicts_with = "TrafficArgs")]
    model_dir: Option<PathBuf>,

    /// Send the requests to the server at `http://HOST:PORT` or `grpc://HOST:PORT`, with $VKSERVE_TOKEN if that is set
    // A server has its own options. The precision only sets the tolerance with which answers are checked.
    #[arg(long, conflicts_with = "model_dir")]
    #[arg(conflicts_with_all = OptionFlags::names().filter(|name| *name != "precision"))]
    url: Option<String>,

    /// How long each phase is measured [default: 10s]
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,

    /// Multiply the time for which each phase is measured, as in 0.25 for a quick look
    #[arg(long, value_name = "FACTOR", value_parser = positive, conflicts_with = "duration")]
    time_scale: Option<f64>,

    /// How long the traffic runs before that [default: 2s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    warm_up: Option<Duration>,

    /// Write every figure to this file; with -, to stdout in place of the table
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Write a page with the tables and plots to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    options: OptionFlags,
}

// The flags that describe a scenario of one phase.
#[derive(Args)]
struct TrafficArgs {
    #[arg(value_name = "MODEL", required_unless_present = "scenario")]
    #[arg(help = "A model's file, a folder that holds one, or hf:OWNER/REPO[@REVISION][/FILE]; with --url, its name")]
    models: Vec<PathBuf>,

    /// Closed loop: so many callers, each of which waits for its answer [default: one for each model]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), conflicts_with = "open")]
    concurrency: Option<u32>,

    /// Open loop: so many requests a second, at random times, however slow the answers
    #[arg(long, value_name = "R", value_parser = positive)]
    rate: Option<f64>,

    /// Find the highest rate at which 99% of each model's requests are answered within this time
    #[arg(long, value_name = "TARGET", value_parser = parse_duration, conflicts_with = "target")]
    sweep: Option<Duration>,

    /// Make the requests of an open loop arrive so many at a time
    #[arg(long, value_name = "N", requires = "open")]
    burst: Option<usize>,

    /// Each model's share of the requests [default: equal]
    #[arg(long = "weights", value_name = "3,1", value_delimiter = ',', value_parser = positive, conflicts_with = "zipf")]
    shares: Vec<f64>,

    /// Give the k-th model a share in proportion to 1/k^S
    #[arg(long, value_name = "S")]
    zipf: Option<f64>,

    /// Give each request a deadline
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,

    /// The latency within which an answer counts as goodput [default: the timeout]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    target: Option<Duration>,

    /// The shape of each input of this name that it fits; dynamic axes of the same name follow it, and the others are 1
    #[arg(long = "shape", value_name = "NAME=1x128", value_parser = parse_shape)]
    shapes: Vec<(String, Vec<usize>)>,

    /// Send so many texts of so many words in each request, in place of tensors; 32x8..512 mixes the lengths
    #[arg(long, value_name = "32x128", conflicts_with_all = ["shapes", "values"])]
    text: Option<TextShape>,

    /// The values of each input of this name: one number, or a range
    #[arg(long, value_name = "NAME=0..255", value_parser = parse_values)]
    values: Vec<(String, RangeInclusive<f64>)>,
}

impl BenchArgs {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let to_stdout = self.json.as_deref() == Some(Path::new("-"));
        let json = self.json.as_ref().filter(|_| !to_stdout);
        // The paths are checked first, so that a typo does not waste a long run.
        for path in json.into_iter().chain(&self.html) {
            let has_folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
            ensure!(
                has_folder && !path.is_dir(),
                "cannot write {}: name a file in a folder that exists",
                path.display()
            );
        }

        let scenario = self.scenario()?;
        // The spinner appears only on a terminal.
        let line = ProgressBar::new_spinner().with_style(ProgressStyle::with_template("{spinner} {wide_msg}")?);
        let outcome = self.run(&scenario, |progress| {
            line.set_message(progress.to_owned());
            line.tick();
        });
        line.finish_and_clear();
        let (report, reasons) = outcome?;

        let shown = if to_stdout { writeln!(out, "{}", report.to_json()) } else { write!(out, "{report}") };
        if let Some(path) = json {
            save(path, |file| writeln!(file, "{}", report.to_json()))?;
        }
        if let Some(path) = &self.html {
            save(path, |file| write!(file, "{}", report.to_html()))?;
        }
        reasons.iter().for_each(print::eprint_line);
        report.warnings.iter().for_each(|warning| print::eprint_line(format_args!("warning: {warning}")));
        let faults: u64 = report.models.iter().map(|model| model.wrong + model.failed).sum();
        ensure!(faults == 0, "{faults} requests failed or got a wrong answer");
        Ok(shown?)
    }

    /// Returns the report, and the reasons why the models ran where they did.
    fn run(&self, scenario: &Scenario, progress: impl FnMut(&str)) -> Result<(Report, Vec<String>)> {
        if let Some(url) = &self.url {
            // Over HTTP, each request in flight has a socket.
            raise_open_file_limit();
            let mut server = Remote::new(url)?;
            if let Some(token) = read_token(None)? {
                server = server.token(&token)?;
            }
            return Ok((scenario.run_remote(&server, progress)?, Vec::new()));
        }
        let engine = self.options.engine.apply(scenario.engine_builder()).start()?;
        Ok((scenario.run(&engine, progress)?, print::reasons(&engine.stats())))
    }

    fn scenario(&self) -> Result<Scenario> {
        let mut scenario = match &self.scenario {
            Some(path) => self.read(path).with_context(|| path.display().to_string())?,
            None => self.traffic.scenario(self.url.is_some())?,
        };
        scenario = if_given(scenario, self.duration, Scenario::duration);
        scenario = if_given(scenario, self.time_scale, Scenario::time_scale);
        scenario = if_given(scenario, self.warm_up, Scenario::warm_up);
        Ok(scenario.model_options(&self.options.model))
    }

    fn read(&self, path: &Path) -> Result<Scenario> {
        let bytes = fs::read(path)?;
        let text = charset::decode(&bytes).context("it is not UTF-8 text, as TOML must be; save it as UTF-8")?;
        let folder = self.model_dir.as_deref().or(path.parent()).unwrap_or(Path::new(""));
        let locate = |model: &str| {
            if self.url.is_some() { Ok(model.into()) } else { model_arg::locate(Path::new(model), folder) }
        };
        Ok(Scenario::from_toml(&text, locate)?)
    }
}

impl TrafficArgs {
    fn scenario(&self, is_remote: bool) -> Result<Scenario> {
        let given = self.shares.len();
        let needed = self.models.len();
        ensure!(given == 0 || given == needed, "--weights gives {given} weights for {needed} models");
        let mut scenario = match (self.rate, self.sweep) {
            (rate, Some(target)) => Scenario::open_loop(rate.unwrap_or(FIRST_RATE)).target(target).sweep(0.99),
            (Some(rate), None) => Scenario::open_loop(rate),
            (None, None) => Scenario::closed_loop(self.concurrency.map_or(needed, |callers| callers as usize)),
        };

        let mut names = Vec::new();
        for (index, model) in self.models.iter().enumerate() {
            let weight = self.shares.get(index).copied().unwrap_or(1.0);
            if is_remote {
                scenario = scenario.remote_model(model.to_string_lossy(), weight);
                continue;
            }
            let path = if self.text.is_some() {
                model_arg::locate_for_text(model)
            } else {
                model_arg::locate(model, Path::new(""))
            }?;
            // Many files are called `model.onnx`, so a repeated name gets a number.
            let stem = model_arg::name(model);
            let mut candidates = [stem.clone()].into_iter().chain((2..).map(|count| format!("{stem}-{count}")));
            let name = candidates.find(|name| !names.contains(name)).unwrap_or(stem.clone());
            scenario = scenario.model(&name, ModelSpec::file(path), weight);
            names.push(name);
        }

        let mut inputs = Inputs::new();
        for (name, shape) in &self.shapes {
            inputs = inputs.shape(name, shape.clone());
        }
        for (name, range) in &self.values {
            inputs = inputs.values(name, range.clone());
        }
        scenario = if_given(scenario, self.text, Scenario::text);
        scenario = if_given(scenario, self.burst, Scenario::burst);
        scenario = if_given(scenario, self.zipf, Scenario::zipf);
        scenario = if_given(scenario, self.timeout, Scenario::timeout);
        Ok(if_given(scenario, self.target, Scenario::target).inputs(inputs))
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0).ok_or("write a number above 0")
}

fn parse_values(text: &str) -> Result<(String, RangeInclusive<f64>), &'static str> {
    let parse = |(name, range): (&str, &str)| {
        let (low, high) = range.split_once("..").unwrap_or((range, range));
        Some((name.to_owned(), low.parse().ok()?..=high.parse().ok()?))
    };
    text.rsplit_once('=').and_then(parse).ok_or("write an input's name and its values, as in x=0..255 or sr=16000")
}
