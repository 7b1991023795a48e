//! Snapshots that C reads by path, so that a new field needs no new struct.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};

use parking_lot::Mutex;
use serde_json::Value;

use super::handles::{Handle, Kind, Object, get, insert};
use super::inference::Answer;
use super::model::Described;
use super::pointers::{Out, Text, c_string};
use super::status::{Failure, Result, Status};
use crate::telemetry::json;
use crate::{Engine, ErrorKind, adapters};

pub struct Report {
    tree: Value,
    /// The texts that C has pointers to, by path.
    texts: Mutex<BTreeMap<String, CString>>,
}

impl Kind for Report {
    const NAME: &'static str = "vks_report";
}

impl Report {
    pub fn new(tree: Value) -> Self {
        Self { tree, texts: Mutex::default() }
    }

    fn field(&self, path: &str) -> Result<&Value> {
        let missing = || Failure::new(ErrorKind::NotFound, format!("the report has nothing at \"{path}\""));
        self.tree.pointer(path).filter(|field| !field.is_null()).ok_or_else(missing)
    }
}

/// The field at `path`, as `convert` takes it if it is of the `expected` type.
fn read<T>(report: Handle, path: Text, expected: &str, convert: fn(&Value) -> Option<T>) -> Result<T> {
    let report = get::<Report>(report)?;
    let path = path.read("the path")?;
    convert(report.field(path)?).ok_or_else(|| Failure::input(format!("\"{path}\" is not {expected}")))
}

#[unsafe(no_mangle)]
extern "C" fn vks_devices(report: Out<Handle>) -> Status {
    report.give(|| Ok(insert(Report::new(adapters()?.iter().map(json::adapter).collect()))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_stats(handle: Handle, report: Out<Handle>) -> Status {
    report.give(|| {
        let object = Object::find(handle)?;
        let of_engine = object.as_a::<Engine>().map(|engine| json::engine(&engine.stats()));
        let of_model = object.as_a::<Described>().map(|described| json::model(&described.model.stats()));
        let of_outputs = object.as_a::<Answer>().map(|answer| Value::from_iter([("version", answer.version)]));
        let tree = of_engine.or(of_model).or(of_outputs);
        Ok(insert(Report::new(tree.ok_or_else(|| object.is_not("vks_engine, vks_model or vks_outputs"))?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_report_text(report: Handle, path: Text, text: Out<*const c_char>) -> Status {
    text.give(|| {
        let report = get::<Report>(report)?;
        let path = path.read("the path")?;
        let field = report.field(path)?;
        let make = || field.as_str().map_or_else(|| c_string(&field.to_string()), c_string);
        Ok(report.texts.lock().entry(path.into()).or_insert_with(make).as_ptr())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_report_number(report: Handle, path: Text, number: Out<f64>) -> Status {
    number.give(|| read(report, path, "a number", |field| field.as_f64().or(field.as_bool().map(f64::from))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_report_count(report: Handle, path: Text, count: Out<usize>) -> Status {
    let length = |field: &Value| field.as_array().map(Vec::len).or(field.as_object().map(|fields| fields.len()));
    count.give(|| read(report, path, "a list or an object", length))
}
