//! Writes small ONNX models, and runs them.

use std::path::PathBuf;

use prost::Message;
pub use vkserve::testing::format::onnx::proto::*;
use vkserve::{DType, Engine, ModelSpec, Tensor, f16};

pub use crate::common::TestDevice;
pub use crate::common::hosting::*;

pub const F32: i32 = 1;
pub const I64: i32 = 7;
pub const BOOL: i32 = 9;
pub const F16: i32 = 10;
pub const F64: i32 = 11;
pub const TYPES: [(i32, DType); 8] = [
    (F32, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (6, DType::I32),
    (I64, DType::I64),
    (BOOL, DType::Bool),
    (F16, DType::F16),
    (F64, DType::F64),
];

fn names(list: &str) -> Vec<String> {
    list.split_whitespace().map(|name| if name == "_" { "" } else { name }.to_owned()).collect()
}

/// A node from text such as `y = Add a b` or `y z = my.domain.Op a _ c`, where `_` is an absent operand.
pub fn node(text: &str) -> NodeProto {
    let (outputs, call) = text.split_once('=').unwrap();
    let mut input = names(call);
    let operator = input.remove(0);
    let (domain, op_type) = operator.rsplit_once('.').unwrap_or(("", &operator));
    NodeProto { input, output: names(outputs), op_type: op_type.into(), domain: domain.into(), ..Default::default() }
}

/// A node with attributes.
pub fn node_with<const N: usize>(text: &str, attributes: [AttributeProto; N]) -> NodeProto {
    NodeProto { attribute: attributes.into(), ..node(text) }
}

fn attribute(name: &str, kind: AttributeType) -> AttributeProto {
    AttributeProto { name: name.into(), r#type: kind as i32, ..Default::default() }
}

pub fn int(name: &str, i: impl Into<i64>) -> AttributeProto {
    AttributeProto { i: i.into(), ..attribute(name, AttributeType::Int) }
}

pub fn ints(name: &str, ints: &[i64]) -> AttributeProto {
    AttributeProto { ints: ints.into(), ..attribute(name, AttributeType::Ints) }
}

pub fn float(name: &str, f: f32) -> AttributeProto {
    AttributeProto { f, ..attribute(name, AttributeType::Float) }
}

pub fn string(name: &str, text: &str) -> AttributeProto {
    AttributeProto { s: text.into(), ..attribute(name, AttributeType::String) }
}

pub fn subgraph(name: &str, graph: GraphProto) -> AttributeProto {
    AttributeProto { g: Some(graph.into()), ..attribute(name, AttributeType::Graph) }
}

pub fn constant(name: &str, value: &Tensor) -> NodeProto {
    constant_of(name, weight("", value))
}

pub fn constant_of(name: &str, value: TensorProto) -> NodeProto {
    let value = AttributeProto { t: Some(value.into()), ..attribute("value", AttributeType::Tensor) };
    node_with(&format!("{name} = Constant"), [value])
}

pub fn weight(name: &str, tensor: &Tensor) -> TensorProto {
    TensorProto {
        name: name.into(),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: TYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype()).unwrap().0,
        raw_data: tensor.as_bytes().to_vec().into(),
        ..Default::default()
    }
}

pub fn input(name: &str, elem_type: i32, dims: &[i64]) -> ValueInfoProto {
    let dim = dims.iter().map(|&dim_value| Dimension { dim_value, ..Default::default() }).collect();
    let tensor_type = Some(TensorType { elem_type, shape: Some(ShapeProto { dim }) });
    ValueInfoProto { name: name.into(), r#type: Some(TypeProto { tensor_type }) }
}

/// Names with no declared type.
pub fn untyped(list: &str) -> Vec<ValueInfoProto> {
    names(list).into_iter().map(|name| ValueInfoProto { name, r#type: None }).collect()
}

pub fn graph(input: Vec<ValueInfoProto>, node: Vec<NodeProto>, outputs: &str) -> GraphProto {
    GraphProto { input, node, output: untyped(outputs), ..Default::default() }
}

/// A graph from `x`, an f32 vector of any length, to `y`.
pub fn x_to_y(nodes: Vec<NodeProto>) -> GraphProto {
    graph(vec![input("x", F32, &[-1])], nodes, "y")
}

/// A function in the domain `local`.
pub fn function(name: &str, inputs: &str, node: Vec<NodeProto>, outputs: &str) -> FunctionProto {
    let name = name.into();
    let domain = "local".into();
    FunctionProto { name, domain, input: names(inputs), node, output: names(outputs), ..Default::default() }
}

pub fn model(opset: i64, graph: GraphProto) -> ModelProto {
    let opset_import = vec![OperatorSetId { domain: String::new(), version: opset }];
    ModelProto { ir_version: 10, graph: Some(graph), opset_import, functions: Vec::new() }
}

pub fn model_with_functions(graph: GraphProto, functions: Vec<FunctionProto>) -> ModelProto {
    let mut model = ModelProto { functions, ..model(18, graph) };
    model.opset_import.push(OperatorSetId { domain: "local".into(), version: 1 });
    model
}

pub fn halves(values: &[f32]) -> Tensor {
    Tensor::vector(values.iter().copied().map(f16::from_f32).collect())
}

pub fn cast(text: &str, to: i32) -> NodeProto {
    node_with(text, [int("to", to)])
}

/// An engine on the Vulkan device under test.
pub fn gpu() -> Engine {
    let device = TestDevice::Vulkan.choice();
    let cache = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("onnx-pipelines");
    Engine::builder().device(device).cache_dir(cache).start().unwrap()
}

pub fn engine_on(device: TestDevice) -> Engine {
    match device {
        TestDevice::Cpu => cpu().clone(),
        TestDevice::Vulkan => gpu(),
    }
}

pub fn floats(values: &[f32]) -> Tensor {
    Tensor::vector(values.to_vec())
}

pub fn spec(model: &ModelProto) -> ModelSpec {
    ModelSpec::bytes(model.encode_to_vec())
}

#[track_caller]
pub fn run(model: &ModelProto, inputs: &[Tensor]) -> Vec<Tensor> {
    with_model(cpu(), spec(model), |model| infer(model, inputs)).unwrap()
}
