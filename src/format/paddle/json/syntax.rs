//! The text of a `.json` program, as far as inference needs it.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::charset;
use crate::error::{Result, ensure, error};
use crate::format::limits;

/// The most that one item of a list or one member of an object takes once it is parsed.
const ITEM_BYTES: usize = 48;

#[derive(Deserialize)]
struct File {
    base_code: Option<Header>,
    program: Option<Module>,
}

#[derive(Deserialize)]
struct Header {
    magic: String,
}

#[derive(Deserialize)]
struct Module {
    regions: Vec<Region>,
}

#[derive(Deserialize)]
pub struct Region {
    pub blocks: Vec<Block>,
}

#[derive(Deserialize)]
pub struct Block {
    pub args: Vec<Value>,
    pub ops: Vec<Operation>,
}

#[derive(Deserialize)]
pub struct Operation {
    /// The number of a dialect, a dot and a name. Or `p`, for a weight.
    #[serde(rename = "#")]
    pub kind: String,
    /// Pairs of a name and a value. A weight has three flags and its name.
    #[serde(rename = "A")]
    pub attributes: Vec<Data>,
    #[serde(rename = "I", default)]
    pub inputs: Vec<Value>,
    #[serde(rename = "O", deserialize_with = "one_or_many")]
    pub outputs: Vec<Value>,
    /// Of a weight, first whether it is in the `.pdiparams`.
    #[serde(rename = "OA", default)]
    pub traits: Vec<Data>,
    #[serde(default)]
    pub regions: Vec<Region>,
}

#[derive(Deserialize)]
pub struct Value {
    /// 0 stands for an absent one.
    #[serde(rename = "%", alias = "#")]
    pub id: i64,
    #[serde(rename = "TT")]
    pub declared: Option<Data>,
}

/// An attribute or a type, without the tags that say which kind it is. A tag with no data is text.
pub enum Data {
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Data>),
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Region>> {
    let items = bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    limits::check_structure(items.saturating_mul(ITEM_BYTES).saturating_add(bytes.len()))?;
    let file: File = serde_json::from_str(&charset::decode_lossy(bytes)).map_err(|cause| match cause.is_eof() {
        true => error!(InvalidModel, "the file is truncated: {cause}"),
        false => error!(InvalidModel, "not a valid Paddle program: {cause}"),
    })?;
    let is_program = file.base_code.is_some_and(|header| header.magic == "pir");
    ensure!(is_program, InvalidModel, "the file is JSON, but not a Paddle program");
    Ok(file.program.map(|module| module.regions).unwrap_or_default())
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Value>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "one result or a list of them")]
    enum Results {
        Many(Vec<Value>),
        One(Value),
    }
    Ok(match Results::deserialize(deserializer)? {
        Results::Many(values) => values,
        Results::One(value) => vec![value],
    })
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(DataVisitor)
    }
}

struct DataVisitor;

impl<'de> Visitor<'de> for DataVisitor {
    type Value = Data;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an attribute or a type")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Data, E> {
        Ok(Data::Int(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Data, E> {
        Ok(Data::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Data, E> {
        Ok(i64::try_from(value).map_or(Data::Float(value as f64), Data::Int))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Data, E> {
        Ok(Data::Float(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Data, E> {
        Ok(Data::Text(value.into()))
    }

    /// It was an infinity or NaN, and which one is lost.
    fn visit_unit<E>(self) -> Result<Data, E> {
        Ok(Data::Text("null".into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Data, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            list.push(item);
        }
        list.shrink_to_fit();
        Ok(Data::List(list))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Data, A::Error> {
        let mut tag = String::new();
        let mut name = None;
        let mut data = None;
        while let Some(key) = members.next_key::<String>()? {
            match key.as_str() {
                "#" => tag = members.next_value()?,
                "N" => name = Some(members.next_value()?),
                "D" | "AT" => data = Some(members.next_value()?),
                // `INF`, `-INF` or `NaN`, for which JSON has no number.
                "VD" => data = members.next_value::<String>()?.parse().ok().map(Data::Float),
                _ => drop(members.next_value::<IgnoredAny>()?),
            }
        }
        Ok(match (name, data) {
            (Some(name), Some(data)) => Data::List(vec![Data::Text(name), data]),
            // The name of its type comes first.
            (_, Some(Data::List(mut typed))) if tag.ends_with(".a_scalar") && typed.len() == 2 => typed.remove(1),
            (_, data) => data.unwrap_or(Data::Text(tag)),
        })
    }
}
