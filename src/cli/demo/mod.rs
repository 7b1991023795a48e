//! `vkserve demo`: hosts three small models, shows some of their answers, calls them all from several threads, and
//! goes on calling through a hot swap and under a tight memory budget.

mod args;
mod bundle;
mod model;
mod swap_and_evict;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use hdrhistogram::Histogram;
use indicatif::HumanCount;

pub use self::args::DemoArgs;
use self::model::DemoModel;
use super::print::{self, FAINT, HEADING, styled};

/// One model's latencies under load, and its largest difference from PyTorch's probabilities.
#[derive(Clone)]
struct LoadResult {
    nanoseconds: Histogram<u64>,
    deviation: f32,
}

impl DemoArgs {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let start = Instant::now();
        let engine = self.options.start_engine()?;
        let models = self.load_models(&engine)?;

        writeln!(out, "Three models in one engine, loaded and warm after {}.\n", print::duration(start.elapsed()))?;
        let rows = models.iter().map(|DemoModel { classifier, model, .. }| {
            let stats = model.stats();
            [
                stats.name.clone(),
                classifier.architecture.clone(),
                print::bytes(stats.weight_bytes),
                print::placement(&stats),
            ]
        });
        print::table(out, ["Model", "Architecture", ">Weights", "Runs on"], rows)?;
        print::reasons(&engine.stats()).iter().try_for_each(|reason| writeln!(out, "{}", styled(FAINT, reason)))?;
        models.iter().try_for_each(|model| model.show_answers(out))?;

        let threads = self.concurrency;
        let duration = humantime::format_duration(self.duration);
        writeln!(out, "\nCalling all three at once for {duration}, with a concurrency of {threads}...\n")?;
        let start = Instant::now();
        let results = self.put_under_load(&models)?;
        show_load_results(out, &models, &results, start.elapsed())?;

        self.show_swap(out, &engine, &models)?;
        self.show_evictions(out, &models)?;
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

    /// Each thread goes round the models, starting at a different one, and waits for every answer.
    fn put_under_load(&self, models: &[DemoModel]) -> Result<Vec<LoadResult>> {
        let start = Instant::now();
        let blank = vec![LoadResult { nanoseconds: Histogram::new(3)?, deviation: 0.0 }; models.len()];
        let call = |first: usize| -> Result<Vec<LoadResult>> {
            let mut results = blank.clone();
            for turn in (first..).take_while(|turn| *turn < first + models.len() || start.elapsed() < self.duration) {
                let round = turn / models.len();
                let index = turn % models.len();
                let DemoModel { classifier, model, precision, .. } = &models[index];
                let result = &mut results[index];
                let sent = Instant::now();
                let answer = classifier.samples[round % classifier.samples.len()].predict(model, *precision)?;
                result.nanoseconds.record(sent.elapsed().as_nanos() as u64)?;
                result.deviation = result.deviation.max(answer.deviation);
            }
            Ok(results)
        };
        std::thread::scope(|scope| {
            let spawn = |first| std::thread::Builder::new().spawn_scoped(scope, move || call(first));
            let mut totals = blank.clone();
            for thread in (0..self.concurrency.into()).map(spawn).collect::<io::Result<Vec<_>>>()? {
                for (total, result) in totals.iter_mut().zip(thread.join().map_err(|_| anyhow!("a caller panicked"))??)
                {
                    total.nanoseconds.add(result.nanoseconds)?;
                    total.deviation = total.deviation.max(result.deviation);
                }
            }
            Ok(totals)
        })
    }
}

/// The command that starts this program from a shell. After `cargo run`, plain `vkserve` is not on the `PATH`.
fn program() -> String {
    let called = std::env::args_os().next().and_then(|name| name.into_string().ok()).unwrap_or("vkserve".into());
    shell_word(&called)
}

fn shell_word(text: &str) -> String {
    let is_plain =
        |letter: char| letter.is_alphanumeric() || "/._-+:".contains(letter) || letter == std::path::MAIN_SEPARATOR;
    match text.chars().all(is_plain) {
        true => text.to_owned(),
        false if cfg!(windows) => format!("\"{text}\""),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

fn show_load_results(
    out: &mut dyn Write,
    models: &[DemoModel],
    results: &[LoadResult],
    elapsed: Duration,
) -> io::Result<()> {
    let rate = |requests: u64| HumanCount((requests as f64 / elapsed.as_secs_f64()).round() as u64).to_string();
    let rows = models.iter().zip(results).map(|(model, LoadResult { nanoseconds, .. })| {
        let right = model.answered().filter(|(sample, answer)| answer.class == sample.label).count();
        let latency = |quantile| print::duration(Duration::from_nanos(nanoseconds.value_at_quantile(quantile)));
        let requests = nanoseconds.len();
        let accuracy = format!("{right} of {}", model.answers.len());
        [
            model.classifier.name.to_owned(),
            accuracy,
            HumanCount(requests).to_string(),
            rate(requests),
            latency(0.5),
            latency(0.99),
        ]
    });
    print::table(out, ["Model", ">Held-out accuracy", ">Requests", ">Per second", ">p50", ">p99"], rows)?;

    let requests = HumanCount(results.iter().map(|result| result.nanoseconds.len()).sum());
    let deviation = results.iter().map(|result| result.deviation).fold(0.0, f32::max);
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
