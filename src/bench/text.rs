//! Requests of made-up text, for a model that embeds, reranks or classifies.

use std::str::FromStr;

use fastrand::Rng;

use super::endpoint::{Endpoint, NamedInputs, ResponseFuture, SendOptions, request_options};
use crate::error::{ensure, error};
use crate::text::{MAX_CALL_TEXTS, Task};
use crate::{Error, Model, Result, Tensor};

/// Each of these is one token in the common vocabularies.
const WORDS: &str = "about after again always answer because before between book change children city country different \
    during early every example family follow government great group house important large learn letter light little money \
    morning mother music never night number often paper people picture place point problem program question right river \
    school second should small something sometimes sound state story street study system table their thing think three \
    through together under water where while without world would write young";
/// What documents are ranked for.
pub const QUERY: &str = "where should young people study music";
const MAX_WORDS: usize = 1 << 20;

/// The size of a request of text. The text form is `TEXTS`x`WORDS`, such as `32x128`, or `32x8..512` for mixed lengths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TextShape {
    texts: usize,
    min_words: usize,
    max_words: usize,
}

impl FromStr for TextShape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(texts, words): (&str, &str)| {
            let (min, max) = words.split_once("..").unwrap_or((words, words));
            Some(Self { texts: texts.parse().ok()?, min_words: min.parse().ok()?, max_words: max.parse().ok()? })
        };
        let shape =
            text.split_once('x').and_then(parse).filter(|shape| (1..=shape.max_words).contains(&shape.min_words));
        let shape =
            shape.ok_or_else(|| error!(InvalidInput, "{text:?} is not texts and words, as in 32x128 or 32x8..512"))?;
        let fits = (1..=MAX_CALL_TEXTS).contains(&shape.texts) && shape.max_words <= MAX_WORDS / shape.texts;
        ensure!(fits, InvalidInput, "a request has 1 to {MAX_CALL_TEXTS} texts, and at most {MAX_WORDS} words in all");
        Ok(shape)
    }
}

impl TextShape {
    /// The request at `index` of a pool: the bytes of a JSON list, so that a client sends it as it is. Lengths follow the
    /// golden ratio, which spreads them evenly over any run of texts.
    pub(super) fn request(self, index: usize, seed: u64) -> NamedInputs {
        let words: Vec<_> = WORDS.split(' ').collect();
        let mut rng = Rng::with_seed(seed.wrapping_add(index as u64));
        let text = |number: usize| {
            let share = (number as f64 * std::f64::consts::GOLDEN_RATIO).fract();
            let count = self.min_words + (share * (self.max_words - self.min_words + 1) as f64) as usize;
            (0..count).map(|_| words[rng.usize(..words.len())]).collect::<Vec<_>>().join(" ")
        };
        let texts: serde_json::Value = (index * self.texts..(index + 1) * self.texts).map(text).collect();
        vec![("text".into(), Tensor::vector(texts.to_string().into_bytes()))]
    }
}

/// A model in this process, which is sent text.
pub struct TextEndpoint {
    pub model: Model,
    pub task: Task,
}

impl Endpoint for TextEndpoint {
    fn send(&self, request: &NamedInputs, options: SendOptions) -> ResponseFuture {
        let texts: Vec<&str> = serde_json::from_slice(request[0].1.as_bytes()).unwrap_or_default();
        let options = request_options(&self.model, options).text();
        match self.task {
            Task::Embed => {
                let answer = options.embed(texts);
                Box::pin(async { Ok(vec![Tensor::vector(answer.await?.concat())]) })
            }
            Task::Rerank => {
                let answer = options.rerank(QUERY, texts);
                Box::pin(async { Ok(vec![Tensor::vector(answer.await?.iter().map(|ranked| ranked.score).collect())]) })
            }
            _ => {
                let answer = options.classify(texts);
                Box::pin(async {
                    Ok(vec![Tensor::vector(answer.await?.iter().flatten().map(|it| it.score).collect())])
                })
            }
        }
    }

    fn is_parked(&self) -> bool {
        self.model.is_parked()
    }
}
