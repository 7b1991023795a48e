//! Writes small programs in both formats, and their weights.

use std::path::{Path, PathBuf};

use prost::Message;
use serde_json::{Value, json};
use vkserve::testing::format::paddle::proto;
use vkserve::{ModelSpec, Result, Tensor};

pub use crate::common::hosting::{assert_refused, cpu, infer, with_model};

pub const F16: i64 = 4;
pub const F32: i64 = 5;
pub const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1901612\n";

/// One tensor of a `.pdiparams`.
pub fn stored(element: i64, sizes: &[i64], bytes: &[u8]) -> Vec<u8> {
    let header = proto::TensorDesc { element, sizes: sizes.into() }.encode_to_vec();
    [&[0; 16][..], &(header.len() as u32).to_le_bytes(), &header, bytes].concat()
}

/// The weights of the programs below, `b` and then `w`.
pub fn params() -> Vec<u8> {
    let floats = |values: [f32; 2]| stored(F32, &[2], values.map(f32::to_le_bytes).as_flattened());
    [floats([10.0, 20.0]), floats([2.0, 3.0])].concat()
}

/// The answer to `x = [[1, 2]]`, which for the programs below is `[12, 26]`.
pub fn answer(spec: ModelSpec) -> Result<Vec<f32>> {
    with_model(cpu(), spec, |model| infer(model, &[Tensor::new([1, 2], vec![1_f32, 2.0])?])?.remove(0).into_vec())
}

/// Writes a program and its weights, and gives the path of the first.
pub fn write(folder: &Path, name: &str, program: impl AsRef<[u8]>, params: &[u8]) -> PathBuf {
    let path = folder.join(name);
    std::fs::write(&path, program).and_then(|()| std::fs::write(path.with_extension("pdiparams"), params)).unwrap();
    path
}

/// `.json` programs.
pub mod new {
    use super::*;

    fn value(id: i64, element: &str, sizes: &[i64]) -> Value {
        json!({"%": id, "TT": {"#": "0.t_dtensor", "D": [{"#": format!("0.t_{element}")}, sizes, "NCHW", [], 0]}})
    }

    /// An operator of Paddle's own dialect, unless `kind` has the number of another.
    pub fn op(kind: &str, inputs: &[i64], outputs: &[i64], attributes: Value) -> Value {
        let attributes =
            attributes.as_object().unwrap().iter().map(|(name, data)| json!({"N": name, "AT": {"D": data}}));
        json!({
            "#": if kind.contains('.') { kind.into() } else { format!("1.{kind}") },
            "A": Vec::from_iter(attributes),
            "I": Vec::from_iter(inputs.iter().map(|id| json!({"%": id}))),
            "O": Vec::from_iter(outputs.iter().map(|id| json!({"%": id}))),
        })
    }

    pub fn typed(mut operation: Value, element: &str, sizes: &[i64]) -> Value {
        operation["O"][0] = value(operation["O"][0]["%"].as_i64().unwrap(), element, sizes);
        operation
    }

    pub fn input(id: i64, element: &str, sizes: &[i64]) -> Value {
        typed(op("data", &[], &[id], json!({"name": "x"})), element, sizes)
    }

    pub fn weight(id: i64, name: &str, element: &str, sizes: &[i64]) -> Value {
        json!({"#": "p", "A": [0, 1, 1, name], "O": value(id, element, sizes), "OA": [1, 0, 1]})
    }

    pub fn fetch(id: i64) -> Value {
        op("fetch", &[id], &[], json!({"name": "y", "col": 0}))
    }

    pub fn region(arguments: &[i64], operations: Vec<Value>) -> Value {
        json!({"blocks": [{"args": Vec::from_iter(arguments.iter().map(|id| json!({"#": id}))), "ops": operations}]})
    }

    pub fn file(operations: Vec<Value>) -> String {
        json!({"base_code": {"magic": "pir", "version": 1}, "program": {"regions": [region(&[], operations)]}})
            .to_string()
    }

    /// `x * w + b` is value 5. Then come `more`, and a fetch of `output`.
    pub fn with(more: Vec<Value>, output: i64) -> String {
        let sources = vec![weight(1, "w", "f32", &[2]), weight(2, "b", "f32", &[2]), input(3, "f32", &[-1, 2])];
        let arithmetic = vec![op("multiply", &[3, 1], &[4], json!({})), op("add", &[4, 2], &[5], json!({}))];
        file([sources, arithmetic, more, vec![fetch(output)]].concat())
    }

    pub fn program() -> String {
        with(Vec::new(), 5)
    }
}

/// `.pdmodel` programs.
pub mod old {
    use super::*;

    /// `text` is a kind, inputs, `>` and outputs, as in `relu X=a > Out=b`.
    pub fn op(text: &str, attributes: Vec<proto::OpAttr>) -> proto::OpDesc {
        let slot = |word: &str| {
            word.split_once('=')
                .map(|(name, variable)| proto::NamedOperand { name: name.into(), variables: vec![variable.into()] })
        };
        let (head, results) = text.split_once('>').unwrap();
        let [inputs, outputs] = [head, results].map(|words| words.split(' ').filter_map(slot).collect());
        proto::OpDesc { kind: head.split(' ').next().unwrap().into(), inputs, outputs, attributes }
    }

    pub fn attribute(name: &str) -> proto::OpAttr {
        proto::OpAttr { name: name.into(), ..Default::default() }
    }

    fn variable(name: &str, sizes: &[i64], persistable: bool) -> proto::VarDesc {
        let dense =
            Some(proto::DenseTensorType { tensor: Some(proto::TensorDesc { element: F32, sizes: sizes.into() }) });
        proto::VarDesc { name: name.into(), kind: Some(proto::VarType { dense }), persistable }
    }

    /// `y = x * w + b`, and then `more`. The other `blocks` are numbered from 1.
    pub fn with(more: Vec<proto::OpDesc>, blocks: Vec<Vec<proto::OpDesc>>) -> Vec<u8> {
        let start = ["feed > Out=x", "elementwise_mul X=x Y=w > Out=product", "elementwise_add X=product Y=b > Out=y"];
        let operations = [start.map(|text| op(text, vec![])).into(), more, vec![op("fetch X=y >", vec![])]].concat();
        let variables = vec![variable("w", &[2], true), variable("x", &[-1, 2], false), variable("b", &[2], true)];
        let others = blocks.into_iter().map(|operations| proto::BlockDesc { variables: vec![], operations });
        proto::ProgramDesc { blocks: [proto::BlockDesc { variables, operations }].into_iter().chain(others).collect() }
            .encode_to_vec()
    }

    pub fn program() -> Vec<u8> {
        with(Vec::new(), Vec::new())
    }
}
