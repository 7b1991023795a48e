//! Requests in which one input is a list of pictures' files.

use std::sync::Arc;

use super::decode::decode;
use super::window::Window;
use crate::backend::BatchedInput;
use crate::collections::CollectSmall;
use crate::engine::{Inference, Model, Outputs, Pending, Request, TaskCall};
use crate::error::{Result, ensure, error};
use crate::graph::Graph;
use crate::signature::TensorInfo;
use crate::tensor::Tensor;

/// The most pictures of one call.
const MAX_PICTURES: usize = 1024;
/// A file counts as this many bytes of work at least, since a tiny one may hold many pixels.
const MIN_WORK_BYTES: usize = 64 << 10;

struct PictureInputs {
    input: String,
    files: Vec<Box<dyn AsRef<[u8]> + Send + Sync>>,
    others: Vec<(String, Tensor)>,
}

impl Model {
    /// Starts a request in which `input`, the model's only one, is a list of JPEG, PNG or WebP files. Each is decoded
    /// and turned upright, and gives one row of each output.
    ///
    /// The input needs a [`picture`](crate::ModelSpec::picture) option, or a `preprocessor_config.json` beside the model.
    pub fn infer_pictures<F>(&self, input: &str, files: impl IntoIterator<Item = F>) -> Pending<Outputs>
    where
        F: AsRef<[u8]> + Send + Sync + 'static,
    {
        self.request().infer_pictures(input, files, Vec::new())
    }
}

impl Request {
    /// As [`Model::infer_pictures`], with these options. The model's `other` inputs have a row for each picture, or are
    /// the same for all.
    pub fn infer_pictures<F>(
        &self,
        input: &str,
        files: impl IntoIterator<Item = F>,
        other: Vec<(String, Tensor)>,
    ) -> Pending<Outputs>
    where
        F: AsRef<[u8]> + Send + Sync + 'static,
    {
        let files = files.into_iter().map(|file| Box::new(file) as Box<_>).collect();
        self.infer_files(Arc::new(PictureInputs { input: input.into(), files, others: other }))
    }

    fn infer_files(&self, inputs: Arc<PictureInputs>) -> Pending<Outputs> {
        self.run_task(move |call| {
            let count = inputs.files.len();
            ensure!(
                (1..=MAX_PICTURES).contains(&count),
                InvalidInput,
                "a call takes 1 to {MAX_PICTURES} pictures, not {count}"
            );
            preprocessing(&call, &inputs.input)?;
            let inputs = inputs.clone();
            let jobs = Window::start((0..count).map(move |index| {
                let inputs = inputs.clone();
                let bytes = (*inputs.files[index]).as_ref().len().max(MIN_WORK_BYTES);
                call.work(bytes, move |call| inputs.start(call, index))
            }));
            Ok(async move {
                let mut answers = Vec::new();
                for job in jobs {
                    answers.push(job.result().await?.await?);
                }
                concatenate(answers)
            })
        })
    }
}

impl PictureInputs {
    /// Each picture is a request of its own. The model's queue merges those that have the same size.
    fn start(&self, call: &TaskCall, index: usize) -> Result<Inference> {
        let (info, graph) = preprocessing(call, &self.input)?;
        let channels = info.shape().and_then(|axes| axes.last()?.size()).unwrap_or(3);
        let pixels = decode((*self.files[index]).as_ref(), channels)
            .map_err(|error| error.context(format_args!("input \"{}\": picture {index}", self.input)))?;
        let picture = match graph {
            Some(graph) => call.evaluate(graph, vec![pixels])?,
            None => pixels,
        };
        let mut inputs = vec![(&*self.input, picture)];
        for (name, tensor) in &self.others {
            let has_rows = tensor.shape().first() == Some(&self.files.len());
            inputs.push((name, if has_rows { tensor.rows(index..index + 1)? } else { tensor.clone() }));
        }
        Ok(call.infer(inputs))
    }
}

/// The description of the pixels that `input` takes, and the graph that prepares them if the model does not.
fn preprocessing<'a>(call: &'a TaskCall, input: &str) -> Result<(&'a TensorInfo, Option<&'a Graph>)> {
    let info = call.info();
    let own = &info.inputs[TensorInfo::index_of(&info.inputs, "input", input)?];
    let refusal = |cause: &dyn std::fmt::Display| error!(InvalidInput, "input {own} takes no picture's file: {cause}");
    match info.tasks.pictures.get(input) {
        Some(Ok(Some(graph))) => Ok((&graph.inputs()[0].info, Some(graph))),
        Some(Ok(None)) => Ok((own, None)),
        Some(Err(cause)) => Err(refusal(cause)),
        None => Err(refusal(&"it has no `picture` option")),
    }
}

fn concatenate(mut answers: Vec<Outputs>) -> Result<Outputs> {
    let first = answers.remove(0);
    let join = |(index, (name, tensor)): (usize, (&str, &Tensor))| {
        let mut rows = BatchedInput::from(tensor.clone());
        for (_, more) in answers.iter().filter_map(|answer| answer.iter().nth(index)) {
            let unequal =
                |_| error!(InvalidInput, "output \"{name}\" differs in shape between the pictures; send each alone");
            rows.push(more.clone()).map_err(unequal)?;
        }
        rows.join()
    };
    let tensors = first.iter().enumerate().map(join).collect_small::<Result<_>>()?;
    Ok(first.with_tensors(tensors))
}
