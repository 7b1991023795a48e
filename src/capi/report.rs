//! Reports: statistics as a JSON tree that C reads by path (a JSON pointer), so that a new field needs no new struct.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};

use parking_lot::Mutex;
use serde_json::Value;

use super::handles::{Handle, HandleObject, HandleType, get, insert};
use super::model::{ModelHandle, OutputsHandle};
use super::pointers::{OutArg, StrArg, c_string};
use super::status::{CError, Result, Status};
use crate::telemetry::json;
use crate::{Engine, ErrorKind, adapters};

pub struct JsonReport {
    tree: Value,
    /// The strings that C has been given pointers to, by path.
    texts: Mutex<BTreeMap<String, CString>>,
}

impl HandleType for JsonReport {
    const NAME: &'static str = "vks_report";
}

impl JsonReport {
    pub fn new(tree: Value) -> Self {
        Self { tree, texts: Mutex::default() }
    }

    fn field(&self, path: &str) -> Result<&Value> {
        let missing = || CError::new(ErrorKind::NotFound, format!("the report has nothing at \"{path}\""));
        self.tree.pointer(path).filter(|field| !field.is_null()).ok_or_else(missing)
    }
}

/// Reads the field at `path`. `convert` returns `None` if the field is not of the `expected` type.
fn read<T>(report: Handle, path: StrArg, expected: &str, convert: fn(&Value) -> Option<T>) -> Result<T> {
    let report = get::<JsonReport>(report)?;
    let path = path.read("the path")?;
    convert(report.field(path)?).ok_or_else(|| CError::invalid_input(format!("\"{path}\" is not {expected}")))
}

#[unsafe(no_mangle)]
extern "C" fn vks_devices(report: OutArg<Handle>) -> Status {
    report.write_with(|| Ok(insert(JsonReport::new(adapters()?.iter().map(json::adapter).collect()))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_stats(handle: Handle, report: OutArg<Handle>) -> Status {
    report.write_with(|| {
        let object = HandleObject::find(handle)?;
        let of_engine = object.downcast::<Engine>().map(|engine| json::engine(&engine.stats()));
        let of_model = object.downcast::<ModelHandle>().map(|handle| json::model(&handle.model.stats()));
        let of_outputs =
            object.downcast::<OutputsHandle>().map(|outputs| Value::from_iter([("version", outputs.version)]));
        let tree = of_engine.or(of_model).or(of_outputs);
        Ok(insert(JsonReport::new(tree.ok_or_else(|| object.wrong_type("vks_engine, vks_model or vks_outputs"))?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_report_text(report: Handle, path: StrArg, text: OutArg<*const c_char>) -> Status {
    text.write_with(|| {
        let report = get::<JsonReport>(report)?;
        let path = path.read("the path")?;
        let field = report.field(path)?;
        let make = || field.as_str().map_or_else(|| c_string(&field.to_string()), c_string);
        Ok(report.texts.lock().entry(path.into()).or_insert_with(make).as_ptr())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_report_number(report: Handle, path: StrArg, number: OutArg<f64>) -> Status {
    number.write_with(|| read(report, path, "a number", |field| field.as_f64().or(field.as_bool().map(f64::from))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_report_count(report: Handle, path: StrArg, count: OutArg<usize>) -> Status {
    let length = |field: &Value| field.as_array().map(Vec::len).or(field.as_object().map(|fields| fields.len()));
    count.write_with(|| read(report, path, "a list or an object", length))
}
