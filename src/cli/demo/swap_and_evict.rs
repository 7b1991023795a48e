//! The demo's hot swap and evictions, each while threads keep calling every model.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use anyhow::{Result, anyhow};
use indicatif::HumanCount;
use vkserve::{Engine, ModelSpec, ModelStats};

use super::args::DemoArgs;
use super::model::DemoModel;
use crate::cli::print::{self, HEADING, styled};

/// The number of answers from each version of each model.
type AnswersByVersion = BTreeMap<(&'static str, u64), u64>;

impl DemoArgs {
    pub(super) fn show_swap(&self, out: &mut dyn Write, engine: &Engine, models: &[DemoModel]) -> Result<()> {
        let DemoModel { classifier, model, .. } = &models[0];
        let name = classifier.name;
        let old = model.stats().version;
        let spec = self.options.model.apply(ModelSpec::bytes(classifier.onnx)).version(old + 1);
        let (counts, time) = self.keep_calling(models, || {
            let start = Instant::now();
            engine.swap(name, spec).wait()?;
            Ok(print::duration(start.elapsed()))
        })?;
        let answers = |version| HumanCount(counts.get(&(name, version)).copied().unwrap_or(0));
        let heading = styled(HEADING, "Hot swap:");
        let new = old + 1;
        writeln!(out, "\n{heading} {name} was loaded again as version {new} and took over under load, in {time}.")?;
        Ok(writeln!(
            out,
            "Of its answers, {} came from version {old} and {} from version {new}, and none failed.",
            answers(old),
            answers(new)
        )?)
    }

    /// The budget is fixed when an engine starts, so this takes a second one.
    pub(super) fn show_evictions(&self, out: &mut dyn Write, unlimited: &[DemoModel]) -> Result<()> {
        let sizes = unlimited.iter().map(|loaded| loaded.model.stats().weight_bytes);
        let needed = sizes.clone().sum::<u64>();
        let smallest = sizes.min().unwrap_or(0);
        let budget = needed - smallest / 2;
        // The models would all fit on several devices, so only one is opened. A second device on one adapter has an
        // id such as `vulkan:0#2`.
        let device = unlimited[0].model.stats().device;
        let adapter = device.split('#').next().unwrap_or_default();
        let engine = self.options.start_engine_within(adapter, budget)?;
        let models = self.load_models(&engine)?;

        let (counts, ()) = self.keep_calling(&models, || {
            std::thread::sleep(self.duration / 4);
            Ok(())
        })?;
        let stats = engine.stats();
        let sum = |count: fn(&ModelStats) -> u64| HumanCount(stats.models.iter().map(count).sum());
        let peak = stats.devices.iter().map(|device| device.peak_reserved_bytes).max().unwrap_or(0);
        let [needed, budget, peak] = [needed, budget, peak].map(print::bytes);
        let heading = styled(HEADING, "Eviction:");
        let answers = HumanCount(counts.values().sum());
        writeln!(out, "\n{heading} their weights take {needed}, so under a budget of {budget} they take turns.")?;
        let evictions = sum(|model| model.evictions);
        let page_ins = sum(|model| model.page_ins);
        Ok(writeln!(
            out,
            "After {evictions} evictions and {page_ins} page-ins, all {answers} answers are right; the peak was {peak}."
        )?)
    }

    /// Calls every model before `event`, throughout it, and after it. Any wrong answer is an error.
    fn keep_calling<T>(
        &self,
        models: &[DemoModel],
        event: impl FnOnce() -> Result<T>,
    ) -> Result<(AnswersByVersion, T)> {
        let round = |turn: usize, counts: &mut AnswersByVersion| -> Result<()> {
            for DemoModel { classifier, model, precision, .. } in
                models.iter().cycle().skip(turn % models.len()).take(models.len())
            {
                let answer = classifier.samples[turn % classifier.samples.len()].predict(model, *precision)?;
                *counts.entry((classifier.name, answer.version)).or_default() += 1;
            }
            Ok(())
        };
        let over = AtomicBool::new(false);
        let call = |first: usize| -> Result<AnswersByVersion> {
            let mut counts = AnswersByVersion::new();
            (first..).take_while(|_| !over.load(SeqCst)).try_for_each(|turn| round(turn, &mut counts))?;
            Ok(counts)
        };

        let mut totals = AnswersByVersion::new();
        round(0, &mut totals)?;
        let outcome = std::thread::scope(|scope| {
            let spawn = |first| std::thread::Builder::new().spawn_scoped(scope, move || call(first));
            let threads = (0..self.concurrency.into()).map(spawn).collect::<io::Result<Vec<_>>>();
            let outcome = event();
            over.store(true, SeqCst);
            for thread in threads? {
                let counts = thread.join().map_err(|_| anyhow!("a caller panicked"))??;
                counts.into_iter().for_each(|(key, count)| *totals.entry(key).or_default() += count);
            }
            outcome
        })?;
        round(0, &mut totals)?;
        Ok((totals, outcome))
    }
}
