//! Runs texts through a model: cuts a call into jobs, which tokenise and make requests, and collects a row for each text.

use std::ops::Range;
use std::sync::Arc;

use super::input::Input;
use super::results::Answer;
use super::rows::{Rows, group};
use super::tokenize::Tokenization;
use crate::collections::CollectSmall;
use crate::engine::{Inference, TaskCall};
use crate::error::{Result, ensure, error};
use crate::format::text::RowLayout;
use crate::tasks::window::Window;
use crate::tensor::Tensor;

/// The most inputs of one call.
pub const MAX_CALL_TEXTS: usize = 16_384;
/// The most bytes of one call's inputs. A prompt or a query counts once for each of them.
pub const MAX_CALL_BYTES: usize = 64 << 20;

/// A job ends at this many bytes, which take a fraction of a millisecond to tokenise.
const JOB_BYTES: usize = 16 << 10;
const JOB_TEXTS: usize = 256;
/// Where each text is a request, a call's jobs together must not fill the model's queue.
const JOB_REQUESTS: usize = 16;

/// Checks the size of a call, and returns the range and the bytes of each of its jobs.
pub fn plan_jobs(tokenization: &Tokenization, inputs: &[Input]) -> Result<Vec<(Range<usize>, usize)>> {
    let count = inputs.len();
    ensure!(count > 0, InvalidInput, "the list of texts is empty");
    ensure!(count <= MAX_CALL_TEXTS, InvalidInput, "there are {count} texts; one call takes at most {MAX_CALL_TEXTS}");
    let most_texts = if tokenization.model.rows == RowLayout::Alone { JOB_REQUESTS } else { JOB_TEXTS };
    let mut jobs = Vec::<(Range<usize>, usize)>::new();
    for (index, input) in inputs.iter().enumerate() {
        let bytes = tokenization.bytes(input);
        match jobs.last_mut().filter(|(range, bytes)| range.len() < most_texts && *bytes < JOB_BYTES) {
            Some(job) => *job = (job.0.start..index + 1, job.1 + bytes),
            None => jobs.push((index..index + 1, bytes)),
        }
    }
    let bytes = jobs.iter().fold(0_usize, |sum, job| sum.saturating_add(job.1));
    ensure!(
        bytes <= MAX_CALL_BYTES,
        InvalidInput,
        "the texts have {bytes} bytes; one call takes at most {MAX_CALL_BYTES}"
    );
    Ok(jobs)
}

/// Starts the first jobs. The answer has the model's embedding or logits for each input.
pub fn run(
    call: TaskCall,
    tokenization: Tokenization,
    inputs: Arc<Vec<Input>>,
) -> Result<impl Future<Output = Result<Answer<Vec<f32>>>> + Send + 'static> {
    let jobs = plan_jobs(&tokenization, &inputs)?;
    let mut answer = Answer { results: vec![Vec::new(); inputs.len()], tokens: 0, version: call.version };
    let pipeline = Arc::new(Pipeline { unpooled: tokenization.unpooled_tokens()?, tokenization, inputs });
    let start_job = {
        let call = call.clone();
        let pipeline = pipeline.clone();
        move |(range, bytes)| {
            let pipeline = pipeline.clone();
            call.work(bytes, move |call| pipeline.start_requests(call, range))
        }
    };
    let jobs = Window::start(jobs.into_iter().map(start_job));
    Ok(async move {
        for job in jobs {
            let mut pooled = Vec::new();
            for (rows, inference) in job.result().await? {
                let output = inference.await?[&*pipeline.tokenization.model.output].clone();
                answer.tokens += rows.texts.iter().map(|(_, tokens)| tokens.ids.len()).sum::<usize>();
                let bytes = if pipeline.tokenization.model.head.is_some() { output.as_bytes().len() } else { 0 };
                let pipeline = pipeline.clone();
                pooled.push(call.work(bytes, move |call| pipeline.results(call, &rows, output)));
            }
            for work in pooled {
                for (index, result) in work.result().await? {
                    answer.results[index] = result;
                }
            }
        }
        Ok(answer)
    })
}

struct Pipeline {
    tokenization: Tokenization,
    inputs: Arc<Vec<Input>>,
    unpooled: usize,
}

impl Pipeline {
    fn start_requests(&self, call: &TaskCall, range: Range<usize>) -> Result<Vec<(Rows, Inference)>> {
        let tokenize = |index: usize| match self.tokenization.model_tokens(&self.inputs[index]) {
            Ok(tokens) => Ok((index, tokens)),
            Err(error) => Err(error.context(format_args!("text {index}"))),
        };
        let texts = range.map(tokenize).collect::<Result<_>>()?;
        let model = &self.tokenization.model;
        let inputs = &call.info().inputs;
        let start = |rows: Rows| {
            let tensors = inputs.iter().map(|input| Ok((input.name(), rows.tensor(input, self.unpooled)?)));
            let inference = call.infer(tensors.collect_small::<Result<_>>()?);
            Ok((rows, inference))
        };
        group(texts, model.rows, inputs, model.tokenizer.max_length).into_iter().map(start).collect_small()
    }

    /// Each text's position in the call, with its row of the model's `output`.
    fn results(&self, call: &TaskCall, rows: &Rows, mut output: Tensor) -> Result<Vec<(usize, Vec<f32>)>> {
        let count = rows.texts.len();
        let misfit = || error!(InvalidModel, "model \"{}\" does not give a row for each text", call.model_name());
        if let Some(head) = &self.tokenization.model.head {
            let &[.., features] = output.shape() else { return Err(misfit()) };
            let tokens = output.reshape([count * rows.length, features]).map_err(|_| misfit())?;
            output = call.evaluate(head, vec![tokens, rows.spans(self.unpooled)?])?;
        }
        if output.is_empty() || output.shape().first() != Some(&count) {
            return Err(misfit());
        }
        let row = |(row, (index, _)): (usize, &(usize, _))| {
            let values = output.rows(row..row + 1)?;
            let widened = |_| values.iter_f64().map(|value| value as f32).collect();
            Ok((*index, values.as_slice::<f32>().map_or_else(widened, <[f32]>::to_vec)))
        };
        rows.texts.iter().enumerate().map(row).collect()
    }
}
