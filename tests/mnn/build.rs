//! Writes small MNN models, including ones that no converter would write.

use vkserve::{ModelSpec, Tensor};

pub use crate::common::hosting::*;

// The codes of operators.
pub const CONCAT: i32 = 10;
pub const CONST: i32 = 11;
pub const CONVOLUTION: i32 = 12;
pub const DECONVOLUTION: i32 = 17;
pub const FILL: i32 = 27;
pub const GATHER: i32 = 31;
pub const INNER_PRODUCT: i32 = 33;
pub const INPUT: i32 = 34;
pub const PERMUTE: i32 = 46;
pub const POOLING: i32 = 47;
pub const REDUCTION: i32 = 68;
pub const RELU: i32 = 69;
pub const RESHAPE: i32 = 73;
pub const WHILE: i32 = 600;
pub const IF: i32 = 601;
pub const LAYER_NORM: i32 = 603;

/// Part of a FlatBuffer. A number also serves for a narrower field.
#[derive(Clone)]
pub enum Field {
    Number(i32),
    /// The number of elements, and their bytes.
    Vector(usize, Vec<u8>),
    Table(Vec<(usize, Field)>),
    List(Vec<Field>),
    /// A list whose entries all point at one thing.
    Repeated(usize, Box<Field>),
}

pub use Field::*;

pub fn vector<T: bytemuck::Pod>(values: &[T]) -> Field {
    Vector(values.len(), bytemuck::cast_slice(values).to_vec())
}

pub fn text(text: &str) -> Field {
    Vector(text.len(), [text.as_bytes(), &[0]].concat())
}

/// Tensor `i` is called `ti`.
pub fn operator(code: i32, inputs: &[i32], output: i32, params: Vec<(usize, Field)>) -> Field {
    let name = text(&format!("to t{output}"));
    Table(vec![(0, vector(inputs)), (2, Table(params)), (3, name), (4, vector(&[output])), (5, Number(code))])
}

/// Tensor 0, in `NCHW`.
pub fn input(shape: &[i32]) -> Field {
    operator(INPUT, &[], 0, vec![(0, vector(shape)), (2, Number(0))])
}

/// A square convolution. `weights` are more of its parameters.
pub fn convolution(from: i32, side: i32, outputs: i32, weights: Vec<(usize, Field)>) -> Field {
    let common = Table(vec![(2, Number(side)), (3, Number(side)), (10, Number(outputs))]);
    operator(CONVOLUTION, &[from], from + 1, [vec![(0, common)], weights].concat())
}

pub fn names(count: usize) -> Field {
    List((0..count).map(|index| text(&format!("t{index}"))).collect())
}

/// A model that names no outputs, like those of early converters.
pub fn model(operators: Vec<Field>) -> Vec<u8> {
    file(vec![(7, names(operators.len())), (3, List(operators))])
}

pub fn file(root: Vec<(usize, Field)>) -> Vec<u8> {
    let mut bytes = vec![0; 4];
    append(&mut bytes, &Table(root), &[0]);
    bytes
}

/// Writes `field` at the end, and points each of `pointers` at it.
fn append(bytes: &mut Vec<u8>, field: &Field, pointers: &[usize]) {
    let directory = bytes.len();
    if let Table(fields) = field {
        let mut entries = vec![0_u16; 20];
        entries[..2].copy_from_slice(&[40, 4 + 4 * fields.len() as u16]);
        fields.iter().zip(1..).for_each(|((slot, _), place)| entries[2 + slot] = 4 * place);
        bytes.extend(bytemuck::cast_slice(&entries));
    }
    let start = bytes.len();
    pointers.iter().for_each(|&at| bytes[at..at + 4].copy_from_slice(&((start - at) as u32).to_le_bytes()));
    let (head, cells) = match field {
        Number(number) => (*number as usize, 0),
        Vector(count, _) => (*count, 0),
        Table(fields) => (start - directory, fields.len()),
        List(items) => (items.len(), items.len()),
        Repeated(count, _) => (*count, *count),
    };
    bytes.extend((head as u32).to_le_bytes());
    bytes.resize(bytes.len() + 4 * cells, 0);
    let cells: Vec<_> = (1..=cells).map(|cell| start + 4 * cell).collect();
    let mut fill = |item: &Field, at: usize| match item {
        Number(number) => bytes[at..at + 4].copy_from_slice(&number.to_le_bytes()),
        _ => append(bytes, item, &[at]),
    };
    match field {
        Number(_) => {}
        Vector(_, data) => bytes.extend(data),
        Table(fields) => fields.iter().zip(cells).for_each(|((_, item), at)| fill(item, at)),
        List(items) => items.iter().zip(cells).for_each(|(item, at)| fill(item, at)),
        Repeated(_, item) => append(bytes, item, &cells),
    }
    bytes.resize(bytes.len().next_multiple_of(4), 0);
}

/// From `t0 [1,2,1,2]` to `t2 = relu(t1)`, where `t1 = x0 + 2 * x1 + 0.5`.
pub fn small(weights: Vec<(usize, Field)>) -> Vec<Field> {
    vec![input(&[1, 2, 1, 2]), convolution(0, 1, 1, weights), operator(RELU, &[1], 2, vec![])]
}

pub fn inline_weights() -> Vec<(usize, Field)> {
    vec![(1, vector(&[1.0_f32, 2.0])), (2, vector(&[0.5_f32]))]
}

pub fn picture() -> Tensor {
    Tensor::new([1, 2, 1, 2], vec![1.0_f32, -4.5, 3.0, 0.0]).unwrap()
}

pub fn run(spec: ModelSpec, x: Tensor) -> vkserve::Result<Vec<Tensor>> {
    with_model(cpu(), spec, |model| infer(model, &[x]))
}

/// Checks that `spec` does what [`small`] does.
#[track_caller]
pub fn assert_works(spec: ModelSpec) {
    assert_eq!(run(spec, picture()).unwrap(), [Tensor::new([1, 1, 1, 2], vec![7.5_f32, 0.0]).unwrap()]);
}
