//! Changes one field of a model, and leaves the file well framed.

use fastrand::Rng;
use prost::Message;
use vkserve::testing::format::onnx::proto::AttributeType::{Float, Floats, Graph, Int, Ints, Tensor};
use vkserve::testing::format::onnx::proto::*;
use vkserve::testing::format::onnx::{NEWEST_OPSET, operator_table};
use vkserve_fuzz::{integer, pick, table_names};

const ELEMENT_TYPES: [i32; 9] = [1, 2, 3, 6, 7, 9, 10, 11, 16];
const I64: i32 = 7;

pub fn file(bytes: &[u8], seed: u32) -> Option<Vec<u8>> {
    let mut model = ModelProto::decode(bytes).ok()?;
    let rng = &mut Rng::with_seed(seed.into());
    match rng.usize(..16) {
        0 => pick(rng, &mut model.opset_import)?.version = rng.i64(1..=NEWEST_OPSET),
        _ => graph(rng, model.graph.as_mut()?)?,
    }
    Some(model.encode_to_vec())
}

fn graph(rng: &mut Rng, graph: &mut GraphProto) -> Option<()> {
    let inputs = graph.input.iter().map(|input| input.name.clone());
    let mut names: Vec<_> = inputs.chain(graph.node.iter().flat_map(|node| node.output.clone())).collect();
    names.push(String::new());
    match rng.usize(..10) {
        0..=3 => node(rng, &mut graph.node, &mut names)?,
        4 | 5 => {
            let input = pick(rng, &mut graph.input)?;
            declaration(rng, input.r#type.as_mut()?.tensor_type.as_mut()?)?;
        }
        // A constant operand reaches constant folding, and the lowerings that look at an operand's elements.
        6 | 7 => {
            let input = pick(rng, &mut graph.input)?;
            graph.initializer.push(constant(rng, input)?);
        }
        8 => {
            let weight = pick(rng, &mut graph.initializer)?;
            tensor(rng, weight)?;
        }
        _ => pick(rng, &mut graph.output)?.r#type = None,
    }
    Some(())
}

fn node(rng: &mut Rng, nodes: &mut [NodeProto], names: &mut [String]) -> Option<()> {
    let node = pick(rng, nodes)?;
    match rng.usize(..8) {
        0 => node.op_type = pick(rng, &mut table_names(&operator_table()))?.to_string(),
        1 => list(rng, &mut node.input, |rng| pick(rng, names).cloned().unwrap_or_default()),
        2 => list(rng, &mut node.output, |rng| format!("made{}", rng.u8(..))),
        3 => drop(node.attribute.swap_remove(rng.choice(0..node.attribute.len())?)),
        _ => {
            let attribute = pick(rng, &mut node.attribute)?;
            match [Int, Float, Ints, Floats, Tensor, Graph].into_iter().find(|&it| it as i32 == attribute.r#type)? {
                Int => attribute.i = integer(rng),
                Float => attribute.f = float(rng),
                Ints => list(rng, &mut attribute.ints, integer),
                Floats => list(rng, &mut attribute.floats, float),
                Tensor => tensor(rng, attribute.t.as_mut()?)?,
                Graph => graph(rng, attribute.g.as_mut()?)?,
                _ => return None,
            }
        }
    }
    Some(())
}

fn declaration(rng: &mut Rng, declared: &mut TensorType) -> Option<()> {
    let dimension = |rng: &mut Rng| Dimension { dim_value: integer(rng), ..Default::default() };
    match rng.usize(..8) {
        0 => declared.elem_type = rng.choice(ELEMENT_TYPES)?,
        1 => declared.shape = None,
        _ => list(rng, &mut declared.shape.get_or_insert_default().dim, dimension),
    }
    Some(())
}

fn constant(rng: &mut Rng, input: &ValueInfoProto) -> Option<TensorProto> {
    let declared = input.r#type.as_ref()?.tensor_type.as_ref()?;
    let dims = declared.shape.as_ref()?.dim.iter().map(|dimension| dimension.dim_value.max(0)).collect();
    let mut made = TensorProto { name: input.name.clone(), data_type: declared.elem_type, dims, ..Default::default() };
    fill(rng, &mut made).map(|()| made)
}

fn tensor(rng: &mut Rng, tensor: &mut TensorProto) -> Option<()> {
    if tensor.int64_data.is_empty() || rng.bool() {
        list(rng, &mut tensor.dims, |rng| rng.i64(0..5));
        return fill(rng, tensor);
    }
    *pick(rng, &mut tensor.int64_data)? = integer(rng);
    Some(())
}

/// Gives `tensor` as many elements as its shape takes.
fn fill(rng: &mut Rng, tensor: &mut TensorProto) -> Option<()> {
    let count = tensor.dims.iter().try_fold(1_i64, |count, &size| count.checked_mul(size)).filter(|&it| it <= 1024)?;
    tensor.raw_data.clear();
    match tensor.data_type {
        1 => tensor.float_data = (0..count).map(|_| float(rng)).collect(),
        I64 => tensor.int64_data = (0..count).map(|_| integer(rng)).collect(),
        _ => tensor.int32_data = (0..count).map(|_| integer(rng) as i32).collect(),
    }
    Some(())
}

/// Replaces, adds or removes one item.
fn list<T>(rng: &mut Rng, items: &mut Vec<T>, make: impl FnOnce(&mut Rng) -> T) {
    let at = rng.usize(..=items.len());
    match rng.usize(..4) {
        _ if at == items.len() => items.push(make(rng)),
        0 => drop(items.remove(at)),
        _ => items[at] = make(rng),
    }
}

fn float(rng: &mut Rng) -> f32 {
    let odd = [f32::NAN, f32::INFINITY, f32::MIN, 1e-30, 1e9];
    odd.get(rng.usize(..32)).copied().unwrap_or_else(|| rng.i8(-4..9) as f32 / 2.0)
}
