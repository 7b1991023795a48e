//! `vkserve run`: one request, from `.npy` files to an `.npz` file or a summary.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use vkserve::{DType, Tensor};

use super::model_arg::ModelArg;
use super::npy::{self, NpyArray};
use super::print;
use super::save::save;

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    model: ModelArg,

    /// The array for one input; repeat it for each
    #[arg(long = "input", value_name = "NAME=FILE.npy", value_parser = parse_input)]
    inputs: Vec<(String, PathBuf)>,

    /// Write an array for each output to this file, instead of printing a summary
    #[arg(long, value_name = "FILE.npz")]
    output: Option<PathBuf>,
}

impl RunArgs {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        // The inputs are parsed first, so that a bad file is reported before a long download or load.
        let describe = |(name, path): &(String, PathBuf)| format!("input \"{name}\", {}", path.display());
        let mut files = Vec::new();
        for input @ (_, path) in &self.inputs {
            files.push(fs::read(path).with_context(|| describe(input))?);
        }
        let mut arrays = Vec::new();
        for (file, input) in files.iter().zip(&self.inputs) {
            arrays.push(NpyArray::parse(file).with_context(|| describe(input))?);
        }

        let (engine, model) = self.model.load()?;
        let mut tensors = Vec::new();
        for (array, input @ (name, _)) in arrays.iter().zip(&self.inputs) {
            let tensor = match model.inputs().iter().find(|expected| expected.name() == name) {
                Some(expected) => array.to_tensor(expected.dtype()).with_context(|| describe(input))?,
                // Any tensor will do: the model refuses the name, and its error lists the right ones.
                None => Tensor::scalar(0),
            };
            tensors.push((name, tensor));
        }
        let outputs = model.infer(tensors).wait()?;

        match &self.output {
            Some(path) => save(path, |file| npy::write_archive(file, outputs.iter()))?,
            None => {
                let rows = outputs.iter().map(|(name, tensor)| summarize(name, tensor));
                print::table(out, ["Output", "Type", ">Min", ">Mean", ">Max", ">Not finite", "First values"], rows)?;
            }
        }
        print::eprint_line(format_args!("ran on {}", print::placement(&model.stats())));
        print::reasons(&engine.stats()).iter().for_each(|reason| print::eprint_line(format_args!("  {reason}")));
        Ok(())
    }
}

fn parse_input(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, path) = text.split_once('=').ok_or("write the input's name and its file, as in x=picture.npy")?;
    Ok((name.to_owned(), path.into()))
}

/// One row of the summary table. The minimum, the mean and the maximum cover only the finite values.
fn summarize(name: &str, tensor: &Tensor) -> [String; 7] {
    const SHOWN: usize = 4;
    // An f64 would round a large i64, so each value is paired with its exact integer if it has one.
    let longs = tensor.as_slice::<i64>().unwrap_or_default();
    let values = tensor.iter_f64().enumerate().map(|(index, value)| (value, longs.get(index)));
    let show = |(value, long): (f64, Option<&i64>)| match tensor.dtype() {
        DType::Bool => (value != 0.0).to_string(),
        dtype if dtype.is_float() => number(value),
        _ => long.map_or_else(|| value.to_string(), i64::to_string),
    };
    let finite = || values.clone().filter(|(value, _)| value.is_finite());
    let min = finite().reduce(|least, value| if value < least { value } else { least });
    let max = finite().reduce(|most, value| if value > most { value } else { most });
    let count = finite().count();
    let mean = (count > 0).then(|| number(finite().map(|(value, _)| value).sum::<f64>() / count as f64));
    let [min, mean, max] = [min.map(show), mean, max.map(show)].map(|cell| cell.unwrap_or("-".into()));

    let more = (tensor.len() > SHOWN).then(|| "...".to_owned());
    let first: Vec<_> = values.take(SHOWN).map(show).chain(more).collect();
    let tensor_type = print::tensor_type(tensor.dtype(), tensor.shape());
    [name.to_owned(), tensor_type, min, mean, max, (tensor.len() - count).to_string(), first.join(" ")]
}

fn number(value: f64) -> String {
    if value == 0.0 || (1e-3..1e5).contains(&value.abs()) { format!("{value:.4}") } else { format!("{value:.2e}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_sets_aside_what_is_not_finite() {
        let cells = |tensor| summarize("y", &tensor)[1..].join("|");
        let mixed = Tensor::vector(vec![f32::NAN, -1e-6, f32::INFINITY, 3.0, 0.0]);
        assert_eq!(cells(mixed), "f32[5]|-1.00e-6|1.0000|3.0000|2|NaN -1.00e-6 inf 3.0000 ...");
        assert_eq!(cells(Tensor::vector(vec![true, false])), "bool[2]|false|0.5000|true|0|true false");
        assert_eq!(cells(Tensor::vector(Vec::<i64>::new())), "i64[0]|-|-|-|0|");
        assert_eq!(cells(Tensor::vector(vec![-3_i8, 5])), "i8[2]|-3|1.0000|5|0|-3 5");
        let high = i64::MAX;
        let low = i64::MAX - 1;
        assert_eq!(cells(Tensor::vector(vec![high, low])), format!("i64[2]|{low}|9.22e18|{high}|0|{high} {low}"));
    }
}
