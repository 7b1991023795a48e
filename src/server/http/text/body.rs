//! Parses the JSON of a text request. The APIs differ in their keys, and share the forms that a list of texts can take.

use jiter::{Jiter, Peek};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::server::api_error::{Result, api_error, require};
use crate::server::http::json::{read_array, read_object};
use crate::text::{Input, MAX_CALL_TEXTS};

/// The size of all of a request's members but its texts.
const MAX_OPTION_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct TextBody {
    pub inputs: Vec<Input>,
    pub form: InputForm,
    /// The `query`, or the `source_sentence` among the inputs.
    pub query: Option<String>,
    options: Map<String, Value>,
}

/// How the inputs were written. Some APIs answer in the same form.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum InputForm {
    #[default]
    Missing,
    /// A string, or a list of token ids.
    Single,
    Strings,
    /// A list of lists, or of objects.
    Nested,
}

/// `list_key` is the member that has the texts.
pub fn parse(bytes: &[u8], list_key: &str) -> Result<TextBody> {
    str::from_utf8(bytes).map_err(|error| api_error!(Invalid, "the body is not UTF-8: {error}"))?;
    let json = &mut Jiter::new(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
    let mut body = TextBody::default();
    let mut option_bytes = 0;
    read_object(json, |json, key| {
        let start = json.current_index();
        let outcome = match key {
            _ if key == list_key => body.read_inputs(json),
            "query" => json.next_str().map(|query| body.query = Some(query.into())).map_err(Into::into),
            _ => {
                json.next_skip()?;
                option_bytes += key.len() + json.current_index() - start;
                require!(option_bytes <= MAX_OPTION_BYTES, Invalid, "{key:?} is too large, and is not {list_key:?}");
                body.options
                    .insert(key.into(), serde_json::from_slice(json.slice_to_current(start)).unwrap_or_default());
                Ok(())
            }
        };
        outcome.map_err(|error| error.context(format_args!("{key:?}")))
    })?;
    json.finish()?;
    require!(body.form != InputForm::Missing, Invalid, "the request has no {list_key:?}");
    require!(!body.inputs.is_empty(), Invalid, "{list_key:?} is empty");
    Ok(body)
}

impl TextBody {
    /// A member beside the texts, or one of the `parameters`.
    pub fn option<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.options.get(key).or_else(|| self.options.get("parameters")?.get(key));
        let parse = |value| T::deserialize(value).map_err(|error| api_error!(Invalid, "{key:?}: {error}"));
        value.filter(|value| !value.is_null()).map(parse).transpose()
    }

    pub fn has(&self, key: &str) -> bool {
        self.options.contains_key(key)
    }

    /// Takes the query and the documents of a reranking.
    pub fn take_documents(&mut self) -> Result<(String, Vec<String>)> {
        let query = self.query.take().ok_or_else(|| api_error!(Invalid, "the request has no \"query\""))?;
        let text = |input| match input {
            Input::Text(text) => Ok(text),
            _ => Err(api_error!(Invalid, "a document must be a string, or an object with \"text\"")),
        };
        Ok((query, std::mem::take(&mut self.inputs).into_iter().map(text).collect::<Result<_>>()?))
    }

    fn read_inputs(&mut self, json: &mut Jiter) -> Result<()> {
        self.inputs.clear();
        match (json.peek()?, first_element(json)) {
            (Peek::Object, _) => read_object(json, |json, key| match key {
                "source_sentence" => Ok(json.next_str().map(|text| self.query = Some(text.into()))?),
                "sentences" => self.read_list(json),
                _ => Ok(json.next_skip()?),
            }),
            (Peek::Array, first) if !first.is_some_and(Peek::is_num) => self.read_list(json),
            _ => {
                self.form = InputForm::Single;
                read_input(json).map(|input| self.inputs.push(input))
            }
        }
    }

    fn read_list(&mut self, json: &mut Jiter) -> Result<()> {
        self.form = if first_element(json) == Some(Peek::String) { InputForm::Strings } else { InputForm::Nested };
        self.inputs.clear();
        read_array(json, "texts", MAX_CALL_TEXTS, |json| read_input(json).map(|input| self.inputs.push(input)))
    }
}

fn first_element(json: &Jiter) -> Option<Peek> {
    json.clone().next_array().ok().flatten()
}

/// Reads a string, a list of token ids, a list of one or two strings, or an object with `text`.
fn read_input(json: &mut Jiter) -> Result<Input> {
    let mut texts = Vec::<String>::new();
    match json.peek()? {
        Peek::String => texts.push(json.known_str()?.into()),
        Peek::Array if first_element(json).is_some_and(Peek::is_num) => return read_token_ids(json),
        Peek::Array => {
            read_array(json, "texts in a pair", 2, |json| Ok(json.next_str().map(|it| texts.push(it.into()))?))?
        }
        Peek::Object => read_object(json, |json, key| match key {
            "text" => Ok(json.next_str().map(|text| texts = vec![text.into()])?),
            _ => Ok(json.next_skip()?),
        })?,
        _ => {}
    }
    let mut texts = texts.into_iter();
    match (texts.next(), texts.next()) {
        (Some(first), Some(second)) => Ok(Input::Pair(first, second)),
        (Some(text), None) => Ok(Input::Text(text)),
        _ => Err(api_error!(Invalid, "an entry is empty, or is neither a text nor a list of token ids")),
    }
}

fn read_token_ids(json: &mut Jiter) -> Result<Input> {
    let mut ids = Vec::new();
    read_array(json, "token ids", usize::MAX, |json| {
        let digits = str::from_utf8(json.next_number_bytes()?).unwrap_or_default();
        digits.parse().map(|id| ids.push(id)).map_err(|_| api_error!(Invalid, "{digits} is no token id"))
    })?;
    Ok(Input::Tokens(ids))
}
