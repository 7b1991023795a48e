//! One loaded model of the demo, and how its predictions are drawn in the terminal.

use std::io::Write;

use anyhow::Result;
use vkserve::{Model, Precision};

use super::bundle::{Classifier, Prediction, Sample};
use crate::cli::print::{BAD, GOOD, HEADING, styled};

/// A loaded model, and its answer to each sample while it had the engine to itself.
pub struct DemoModel {
    pub classifier: Classifier,
    pub model: Model,
    pub precision: Precision,
    pub answers: Vec<Prediction>,
}

impl DemoModel {
    pub fn new(classifier: Classifier, model: Model) -> Result<Self> {
        let precision = model.stats().precision;
        let answers =
            classifier.samples.iter().map(|sample| sample.predict(&model, precision)).collect::<Result<_>>()?;
        Ok(Self { classifier, model, precision, answers })
    }

    pub fn answered(&self) -> impl Iterator<Item = (&Sample, &Prediction)> {
        self.classifier.samples.iter().zip(&self.answers)
    }

    pub fn show_answers(&self, out: &mut dyn Write) -> Result<()> {
        const SHADES: [&str; 5] = ["  ", "░░", "▒▒", "▓▓", "██"];
        const BAR: usize = 24;
        let Classifier { name, question, classes, .. } = &self.classifier;
        let mark = |sample: &Sample, answer: &Prediction| {
            if answer.class == sample.label { styled(GOOD, "✓") } else { styled(BAD, "✗") }
        };
        writeln!(out, "\n{} tells {question}", styled(HEADING, name))?;

        if let Some(&[1, 1, height, width]) = self.classifier.samples.first().map(|sample| sample.input.shape()) {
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
                format!("{caption:>0$} {1}  ", 2 * width - 2, mark(sample, answer))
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
            writeln!(out, "{measurements} ...  {class:<10}  {bar:░<BAR$} {percent:>5.1}% {}", mark(sample, answer))?;
        }
        Ok(())
    }
}
