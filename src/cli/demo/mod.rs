//! `vkserve demo`: hosts three small models, shows some of their answers, calls them all from several threads, and
//! goes on calling through a hot swap and under a tight memory budget.

mod bundle;
mod hosting;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use bundle::{Answer, Sample, Task};
use clap::Args;
use hdrhistogram::Histogram;
use indicatif::HumanCount;
use vkserve::{Engine, Model, ModelSpec, Precision};

use super::options::OptionFlags;
use super::print::{self, BAD, FAINT, GOOD, HEADING, styled};

#[derive(Args)]
pub struct Demo {
    #[command(flatten)]
    options: OptionFlags,

    /// How many threads send requests
    #[arg(long, value_name = "N", default_value_t = 6, value_parser = clap::value_parser!(u16).range(1..=512))]
    concurrency: u16,

    /// How long they go on
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

/// A loaded model, and its answer to each sample while it had the engine to itself.
struct Hosted {
    task: Task,
    model: Model,
    precision: Precision,
    answers: Vec<Answer>,
}

/// What one model did under load.
#[derive(Clone)]
struct Tally {
    nanoseconds: Histogram<u64>,
    deviation: f32,
}

impl Demo {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let start = Instant::now();
        let engine = self.options.start_engine()?;
        let hosted = self.host(&engine)?;

        writeln!(out, "Three models in one engine, loaded and warm after {}.\n", print::duration(start.elapsed()))?;
        let rows = hosted.iter().map(|Hosted { task, model, .. }| {
            let stats = model.stats();
            [stats.name.clone(), task.architecture.clone(), print::bytes(stats.weight_bytes), print::placement(&stats)]
        });
        print::table(out, ["Model", "Architecture", ">Weights", "Runs on"], rows)?;
        print::reasons(&engine.stats()).iter().try_for_each(|reason| writeln!(out, "{}", styled(FAINT, reason)))?;
        hosted.iter().try_for_each(|hosted| hosted.show_answers(out))?;

        let threads = self.concurrency;
        let duration = humantime::format_duration(self.duration);
        writeln!(out, "\nCalling all three at once for {duration}, with a concurrency of {threads}...\n")?;
        let start = Instant::now();
        let tallies = self.put_under_load(&hosted)?;
        show_tallies(out, &hosted, &tallies, start.elapsed())?;

        self.show_swap(out, &engine, &hosted)?;
        self.show_evictions(out, &hosted)?;
        let credit = "Data from the UCI Machine Learning Repository, CC BY 4.0: Alpaydin and Kaynak;\n\
            Aeberhard and Forina; Wolberg, Mangasarian, Street and Street.";
        writeln!(out, "\n{}", styled(FAINT, credit))?;

        let heading = styled(HEADING, "Next:");
        writeln!(
            out,
            "\n{heading} download a real text model (90 MB) and serve it, with a status page on port 8000.\n"
        )?;
        Ok(writeln!(out, "  {} serve minilm=hf:Xenova/all-MiniLM-L6-v2", program())?)
    }

    fn host(&self, engine: &Engine) -> Result<Vec<Hosted>> {
        let loads =
            bundle::tasks()?.map(|task| (self.options.load(engine, task.name, ModelSpec::bytes(task.onnx)), task));
        loads.into_iter().map(|(load, task)| Hosted::new(task, load.wait()?)).collect()
    }

    /// Each thread goes round the models, starting at a different one, and waits for every answer.
    fn put_under_load(&self, hosted: &[Hosted]) -> Result<Vec<Tally>> {
        let start = Instant::now();
        let blank = vec![Tally { nanoseconds: Histogram::new(3)?, deviation: 0.0 }; hosted.len()];
        let call = |first: usize| -> Result<Vec<Tally>> {
            let mut tallies = blank.clone();
            for turn in (first..).take_while(|turn| *turn < first + hosted.len() || start.elapsed() < self.duration) {
                let round = turn / hosted.len();
                let index = turn % hosted.len();
                let Hosted { task, model, precision, .. } = &hosted[index];
                let tally = &mut tallies[index];
                let sent = Instant::now();
                let answer = task.samples[round % task.samples.len()].ask(model, *precision)?;
                tally.nanoseconds.record(sent.elapsed().as_nanos() as u64)?;
                tally.deviation = tally.deviation.max(answer.deviation);
            }
            Ok(tallies)
        };
        std::thread::scope(|scope| {
            let spawn = |first| std::thread::Builder::new().spawn_scoped(scope, move || call(first));
            let mut totals = blank.clone();
            for thread in (0..self.concurrency.into()).map(spawn).collect::<io::Result<Vec<_>>>()? {
                for (total, tally) in totals.iter_mut().zip(thread.join().map_err(|_| anyhow!("a caller panicked"))??) {
                    total.nanoseconds.add(tally.nanoseconds)?;
                    total.deviation = total.deviation.max(tally.deviation);
                }
            }
            Ok(totals)
        })
    }
}

impl Hosted {
    fn new(task: Task, model: Model) -> Result<Self> {
        let precision = model.stats().precision;
        let answers = task.samples.iter().map(|sample| sample.ask(&model, precision)).collect::<Result<_>>()?;
        Ok(Self { task, model, precision, answers })
    }

    fn answered(&self) -> impl Iterator<Item = (&Sample, &Answer)> {
        self.task.samples.iter().zip(&self.answers)
    }

    fn show_answers(&self, out: &mut dyn Write) -> Result<()> {
        const SHADES: [&str; 5] = ["  ", "░░", "▒▒", "▓▓", "██"];
        const BAR: usize = 24;
        let Task { name, question, classes, .. } = &self.task;
        let verdict = |sample: &Sample, answer: &Answer| {
            if answer.class == sample.label { styled(GOOD, "✓") } else { styled(BAD, "✗") }
        };
        writeln!(out, "\n{} tells {question}", styled(HEADING, name))?;

        if let Some(&[1, 1, height, width]) = self.task.samples.first().map(|sample| sample.input.shape()) {
            let shown: Vec<_> = self.answered().skip(2).take(4).collect();
            for row in 0..height {
                let mut line = String::new();
                for (sample, _) in &shown {
                    let pixels = &sample.input.as_slice::<f32>()?[row * width..][..width];
                    line += "  ";
                    line.extend(pixels.iter().map(|pixel| SHADES[(pixel.clamp(0.0, 1.0) * 4.0).round() as usize]));
                }
                writeln!(out, "{}", line.trim_end())?;
            }
            let captions = shown.iter().map(|(sample, answer)| {
                let caption = format!("{} at {:.1}%", classes[answer.class], 100.0 * answer.probability);
                format!("{caption:>0$} {1}  ", 2 * width - 2, verdict(sample, answer))
            });
            return Ok(writeln!(out, "  {}", captions.collect::<String>().trim_end())?);
        }
        for (sample, answer) in self.answered().take(3) {
            let measurements: String =
                sample.input.as_slice::<f32>()?.iter().take(3).map(|x| format!("{x:>7.2}")).collect();
            let filled = (answer.probability * BAR as f32).round() as usize;
            let bar = "█".repeat(filled);
            let class = &classes[answer.class];
            let percent = 100.0 * answer.probability;
            writeln!(out, "{measurements} ...  {class:<10}  {bar:░<BAR$} {percent:>5.1}% {}", verdict(sample, answer))?;
        }
        Ok(())
    }
}

/// This program as a shell would start it again. After `cargo run` it is not on the `PATH`.
fn program() -> String {
    let called = std::env::args_os().next().and_then(|name| name.into_string().ok()).unwrap_or("vkserve".into());
    shell_word(&called)
}

fn shell_word(text: &str) -> String {
    let is_plain = |it: char| it.is_alphanumeric() || "/._-+:".contains(it) || it == std::path::MAIN_SEPARATOR;
    match text.chars().all(is_plain) {
        true => text.to_owned(),
        false if cfg!(windows) => format!("\"{text}\""),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

fn show_tallies(out: &mut dyn Write, hosted: &[Hosted], tallies: &[Tally], elapsed: Duration) -> io::Result<()> {
    let rate = |requests: u64| HumanCount((requests as f64 / elapsed.as_secs_f64()).round() as u64).to_string();
    let rows = hosted.iter().zip(tallies).map(|(hosted, Tally { nanoseconds, .. })| {
        let right = hosted.answered().filter(|(sample, answer)| answer.class == sample.label).count();
        let latency = |quantile| print::duration(Duration::from_nanos(nanoseconds.value_at_quantile(quantile)));
        let requests = nanoseconds.len();
        let accuracy = format!("{right} of {}", hosted.answers.len());
        [
            hosted.task.name.to_owned(),
            accuracy,
            HumanCount(requests).to_string(),
            rate(requests),
            latency(0.5),
            latency(0.99),
        ]
    });
    print::table(out, ["Model", ">Held-out accuracy", ">Requests", ">Per second", ">p50", ">p99"], rows)?;

    let requests = HumanCount(tallies.iter().map(|tally| tally.nanoseconds.len()).sum());
    let deviation = tallies.iter().map(|tally| tally.deviation).fold(0.0, f32::max);
    writeln!(out, "\nAll {requests} answers agree with PyTorch's: no probability is off by more than {deviation:.1e}.")
}

#[cfg(all(test, unix))]
mod tests {
    #[test]
    fn a_path_is_quoted_only_if_a_shell_would_change_it() {
        assert_eq!(super::shell_word("target/release/vkserve"), "target/release/vkserve");
        assert_eq!(super::shell_word("/Jo's tools/vkserve"), r"'/Jo'\''s tools/vkserve'");
    }
}
