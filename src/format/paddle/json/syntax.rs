//! Deserialises the parts of a `.json` program that inference needs.

use std::fmt;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::charset;
use crate::error::{Result, ensure, error};
use crate::format::limits;

/// The most bytes that one list item or object member takes after parsing.
const ITEM_BYTES: usize = 48;

#[derive(Deserialize)]
struct PirFile {
    base_code: Option<PirHeader>,
    program: Option<PirModule>,
}

#[derive(Deserialize)]
struct PirHeader {
    magic: String,
}

#[derive(Deserialize)]
struct PirModule {
    regions: Vec<PirRegion>,
}

#[derive(Deserialize)]
pub struct PirRegion {
    pub blocks: Vec<PirBlock>,
}

#[derive(Deserialize)]
pub struct PirBlock {
    pub args: Vec<PirValue>,
    pub ops: Vec<PirOperation>,
}

#[derive(Deserialize)]
pub struct PirOperation {
    /// The number of a dialect, a dot and the operator's name. A weight has `p` instead.
    #[serde(rename = "#")]
    pub kind: String,
    /// Pairs of a name and a value. A weight has three flags and its name.
    #[serde(rename = "A")]
    pub attributes: Vec<PirData>,
    #[serde(rename = "I", default)]
    pub inputs: Vec<PirValue>,
    #[serde(rename = "O", deserialize_with = "one_or_many")]
    pub outputs: Vec<PirValue>,
    /// For a weight, the first entry says whether the `.pdiparams` holds it.
    #[serde(rename = "OA", default)]
    pub traits: Vec<PirData>,
    #[serde(default)]
    pub regions: Vec<PirRegion>,
}

#[derive(Deserialize)]
pub struct PirValue {
    /// The value's number. 0 stands for an absent operand.
    #[serde(rename = "%", alias = "#")]
    pub id: i64,
    #[serde(rename = "TT")]
    pub declared: Option<PirData>,
}

/// An attribute or a type, without the tags that say which kind it is. A tag without data becomes text.
pub enum PirData {
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<PirData>),
}

pub fn parse(bytes: &[u8]) -> Result<Vec<PirRegion>> {
    let items = bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    limits::check_structure(items.saturating_mul(ITEM_BYTES).saturating_add(bytes.len()))?;
    let file: PirFile = serde_json::from_str(&charset::decode_lossy(bytes)).map_err(|cause| match cause.is_eof() {
        true => error!(InvalidModel, "the file is truncated: {cause}"),
        false => error!(InvalidModel, "not a valid Paddle program: {cause}"),
    })?;
    let is_program = file.base_code.is_some_and(|header| header.magic == "pir");
    ensure!(is_program, InvalidModel, "the file is JSON, but not a Paddle program");
    Ok(file.program.map(|module| module.regions).unwrap_or_default())
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PirValue>, D::Error> {
    struct ResultsVisitor;

    impl<'de> Visitor<'de> for ResultsVisitor {
        type Value = Vec<PirValue>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("one result or a list of them")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<PirValue>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(items))
        }

        fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<Vec<PirValue>, A::Error> {
            Ok(vec![PirValue::deserialize(MapAccessDeserializer::new(members))?])
        }
    }

    deserializer.deserialize_any(ResultsVisitor)
}

impl<'de> Deserialize<'de> for PirData {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(DataVisitor)
    }
}

struct DataVisitor;

impl<'de> Visitor<'de> for DataVisitor {
    type Value = PirData;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an attribute or a type")
    }

    fn visit_bool<E>(self, value: bool) -> Result<PirData, E> {
        Ok(PirData::Int(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<PirData, E> {
        Ok(PirData::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<PirData, E> {
        Ok(i64::try_from(value).map_or(PirData::Float(value as f64), PirData::Int))
    }

    fn visit_f64<E>(self, value: f64) -> Result<PirData, E> {
        Ok(PirData::Float(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<PirData, E> {
        Ok(PirData::Text(value.into()))
    }

    /// Paddle wrote an infinity or a NaN as `null`, so the actual value is lost.
    fn visit_unit<E>(self) -> Result<PirData, E> {
        Ok(PirData::Text("null".into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<PirData, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            list.push(item);
        }
        list.shrink_to_fit();
        Ok(PirData::List(list))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<PirData, A::Error> {
        let mut tag = String::new();
        let mut name = None;
        let mut data = None;
        while let Some(key) = members.next_key::<String>()? {
            match key.as_str() {
                "#" => tag = members.next_value()?,
                "N" => name = Some(members.next_value()?),
                "D" | "AT" => data = Some(members.next_value()?),
                // The value is `INF`, `-INF` or `NaN`, for which JSON has no number.
                "VD" => data = members.next_value::<String>()?.parse().ok().map(PirData::Float),
                _ => drop(members.next_value::<IgnoredAny>()?),
            }
        }
        Ok(match (name, data) {
            (Some(name), Some(data)) => PirData::List(vec![PirData::Text(name), data]),
            // A scalar is a pair of its type's name and its value.
            (_, Some(PirData::List(mut typed))) if tag.ends_with(".a_scalar") && typed.len() == 2 => typed.remove(1),
            (_, data) => data.unwrap_or(PirData::Text(tag)),
        })
    }
}
