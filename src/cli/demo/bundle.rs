//! The demo's models and samples, embedded in the binary. `train.py` writes them.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, from_value};
use vkserve::{Model, Precision, Tensor};

/// A classifier from `x` to `probabilities`.
pub struct Classifier {
    pub name: &'static str,
    pub question: &'static str,
    pub onnx: &'static [u8],
    pub architecture: String,
    pub classes: Vec<String>,
    /// Held-out samples, which were not seen in training.
    pub samples: Vec<Sample>,
}

pub struct Sample {
    pub input: Tensor,
    /// The sample's class in the data set.
    pub label: usize,
    /// PyTorch's probabilities for the sample.
    reference: Vec<f32>,
}

pub struct Prediction {
    pub class: usize,
    pub probability: f32,
    /// The largest difference from one of PyTorch's probabilities.
    pub deviation: f32,
    /// The version of the model that made the prediction.
    pub version: u64,
}

pub fn classifiers() -> Result<[Classifier; 3]> {
    macro_rules! classifier {
        ($name:literal, $question:literal) => {
            Classifier::new(
                $name,
                $question,
                include_bytes!(concat!("models/", $name, ".onnx")),
                include_str!(concat!("models/", $name, ".json")),
            )?
        };
    }
    Ok([
        classifier!("digits", "which digit was written, from 8x8 pixels"),
        classifier!("wine", "which grape made a wine, from 13 measurements"),
        classifier!("biopsy", "whether a tumour is benign, from 30 measurements of its cells"),
    ])
}

impl Classifier {
    fn new(name: &'static str, question: &'static str, onnx: &'static [u8], manifest: &str) -> Result<Self> {
        let mut manifest: Value = serde_json::from_str(manifest)?;
        let shape: Vec<usize> = from_value(manifest["shape"].take())?;
        let sample = |mut sample: Value| {
            let input = Tensor::new(shape.clone(), from_value::<Vec<f32>>(sample["input"].take())?)?;
            Ok(Sample {
                input,
                label: from_value(sample["label"].take())?,
                reference: from_value(sample["reference"].take())?,
            })
        };
        let samples =
            from_value::<Vec<_>>(manifest["samples"].take())?.into_iter().map(sample).collect::<Result<_>>()?;
        let architecture = from_value(manifest["architecture"].take())?;
        let classes = from_value(manifest["classes"].take())?;
        Ok(Self { name, question, onnx, architecture, classes, samples })
    }
}

impl Sample {
    /// Fails if the answer is further from PyTorch's than rounding in `precision` explains.
    pub fn predict(&self, model: &Model, precision: Precision) -> Result<Prediction> {
        let outputs = model.infer([("x", self.input.clone())]).wait()?;
        let probabilities = outputs.get("probabilities").context("there are no probabilities")?.as_slice()?;
        let answer = self.compare_with_reference(probabilities, precision, outputs.version());
        answer.with_context(|| format!("{} gave a wrong answer", model.name()))
    }

    fn compare_with_reference(&self, probabilities: &[f32], precision: Precision, version: u64) -> Result<Prediction> {
        let Self { reference, .. } = self;
        // In this order a NaN is above every number, once its sign is cleared.
        let differences = probabilities.iter().zip(reference).map(|(ours, theirs)| (ours - theirs).abs());
        let deviation = differences.max_by(f32::total_cmp).unwrap_or(f32::NAN);
        let tolerance = if precision == Precision::F32 { 1e-4 } else { 2e-2 };
        let agrees = probabilities.len() == reference.len() && deviation <= tolerance;
        ensure!(agrees, "{probabilities:?}, where PyTorch has {reference:?}");
        let best = probabilities.iter().copied().enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
        let (class, probability) = best.unwrap_or_default();
        Ok(Prediction { class, probability, deviation, version })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_differs_from_the_reference_is_refused() {
        let sample = Sample { input: Tensor::scalar(0), label: 0, reference: vec![0.25, 0.75] };
        assert_eq!(sample.compare_with_reference(&[0.251, 0.749], Precision::F16, 1).unwrap().class, 1);
        for wrong in [&[0.251, 0.749][..], &[f32::NAN, 0.75], &[0.25, -f32::NAN], &[0.25], &[]] {
            assert!(sample.compare_with_reference(wrong, Precision::F32, 1).is_err(), "{wrong:?}");
        }
    }

    #[test]
    fn the_models_stay_under_a_megabyte() {
        assert!(classifiers().unwrap().iter().map(|classifier| classifier.onnx.len()).sum::<usize>() < 1_000_000);
    }
}
