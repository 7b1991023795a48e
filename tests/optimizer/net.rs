//! Builds small graphs from expressions, computing each node as it is added, and compares them once optimised.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::{Add, Div, Mul, Sub};
use std::sync::Arc;

use vkserve::testing::cpu::{CpuPool, Interpreter};
use vkserve::testing::graph::{Binary, Contents, Dim, Graph, Op, Padding, Reduction, Unary, ValueId, Window};
use vkserve::testing::optimize::optimize;
use vkserve::{Axis, DType, Tensor, TensorInfo};

pub const MATMUL: Op = Op::MatMul { activation: None };

pub type Function = fn(Value) -> Value;

pub struct Net {
    pub graph: RefCell<Graph>,
    pub random: RefCell<fastrand::Rng>,
    cpu_pool: CpuPool,
    /// The contents of each value, for the one request that the test makes.
    tensors: RefCell<HashMap<ValueId, Tensor>>,
    symbols: RefCell<HashMap<Dim, i64>>,
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub net: &'a Net,
    pub id: ValueId,
}

/// Checks that optimising what `build` makes changes no answer, and returns the names of the nodes that are left.
pub fn optimized(build: impl Fn(&Net) -> Value) -> String {
    let net = Net::new(0);
    build(&net).output();
    names(&net.check())
}

pub fn names(graph: &Graph) -> String {
    graph.nodes().iter().map(|node| node.op.name()).collect::<Vec<_>>().join(" ")
}

pub fn optimize_graph(graph: Graph) -> Graph {
    let cpu_pool = CpuPool::new(Some(1));
    optimize(graph, &|op, inputs| cpu_pool.evaluate(op, inputs)).unwrap()
}

pub fn window(pad: isize) -> Window {
    Window { strides: vec![1; 2], dilations: vec![1; 2], padding: Padding::Explicit(vec![(pad, pad); 2]) }
}

impl Net {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed).into();
        let cpu_pool = CpuPool::new(Some(1));
        Self { graph: RefCell::default(), random, cpu_pool, tensors: RefCell::default(), symbols: RefCell::default() }
    }

    /// A float input. A size of `-n` is dynamic, and `n` in the request.
    pub fn input(&self, shape: &[isize]) -> Value<'_> {
        let axes = shape.iter().map(|&size| usize::try_from(size).map_or(Axis::Dynamic(None), Axis::Fixed));
        let name = format!("input{}", self.graph.borrow().inputs().len());
        let id = self.graph.borrow_mut().add_input(TensorInfo::new(name, DType::F32, Some(axes.collect())));
        self.record(id, self.noise(&shape.iter().map(|size| size.unsigned_abs()).collect::<Vec<_>>()))
    }

    pub fn constant(&self, tensor: Tensor) -> Value<'_> {
        let id = self.graph.borrow_mut().add_constant(tensor.clone());
        self.record(id, tensor)
    }

    pub fn weight(&self, shape: &[usize]) -> Value<'_> {
        self.constant(self.noise(shape))
    }

    pub fn number(&self, number: f32) -> Value<'_> {
        self.constant(Tensor::scalar(number))
    }

    pub fn list(&self, integers: &[i64]) -> Value<'_> {
        self.constant(Tensor::vector(integers.to_vec()))
    }

    pub fn apply(&self, op: Op, inputs: &[Value]) -> Value<'_> {
        self.try_apply(op, inputs).unwrap()
    }

    /// Adds nothing if `op` fails on the request.
    pub fn try_apply(&self, op: Op, inputs: &[Value]) -> vkserve::Result<Value<'_>> {
        let tensors: Vec<_> = inputs.iter().map(|input| Some(input.tensor())).collect();
        let result = self.cpu_pool.evaluate(&op, &tensors)?.remove(0);
        let ids: Vec<_> = inputs.iter().map(|input| input.id).collect();
        let id = self.graph.borrow_mut().apply("node", op, &ids).expect("what runs must pass the symbolic rule");
        Ok(self.record(id, result))
    }

    /// Optimises the graph, and checks that its inputs, outputs and results stay the same.
    pub fn check(&self) -> Arc<Graph> {
        let original = self.graph.borrow();
        let tensors = self.tensors.borrow();
        let graph = Arc::new(optimize_graph(original.clone()));
        let ports =
            |graph: &Graph| Vec::from_iter(graph.inputs().iter().chain(graph.outputs()).map(|p| p.info.clone()));
        assert_eq!(ports(&graph), ports(&original));

        let given =
            graph.inputs().iter().zip(original.inputs()).map(|(new, old)| (new.value, tensors[&old.value].clone()));
        let nodes: Vec<_> = (0..graph.nodes().len()).collect();
        let wanted: Vec<_> = graph.outputs().iter().map(|port| port.value).collect();
        let answers = Interpreter::new(self.cpu_pool.clone(), graph.clone())
            .run(&nodes, given.collect(), &wanted, &Default::default())
            .unwrap();
        for (actual, port) in answers.iter().zip(original.outputs()) {
            let expected = &tensors[&port.value];
            assert!(
                agree(actual, expected, 2e-5),
                "{actual:?} is not {expected:?}\n{}\n{}",
                names(&original),
                names(&graph)
            );
        }
        graph
    }

    fn noise(&self, shape: &[usize]) -> Tensor {
        let mut random = self.random.borrow_mut();
        Tensor::new(shape, (0..shape.iter().product()).map(|_| 4.0 * random.f32() - 2.0).collect()).unwrap()
    }

    /// Also checks that the value's fact is true of it, with each symbol standing for one number throughout.
    fn record(&self, id: ValueId, tensor: Tensor) -> Value<'_> {
        let fact = self.graph.borrow().fact(id).clone();
        let confirm = |dims: &[Dim], numbers: Vec<i64>| {
            let mut symbols = self.symbols.borrow_mut();
            let meanings =
                dims.iter().zip(&numbers).map(|(&dim, &n)| dim.value().unwrap_or(*symbols.entry(dim).or_insert(n)));
            assert!(dims.len() == numbers.len() && meanings.eq(numbers.iter().copied()), "{fact:?} of {tensor:?}");
        };
        if let Some(shape) = &fact.shape {
            confirm(shape, tensor.shape().iter().map(|&size| size as i64).collect());
        }
        if let (Contents::Dims(dims), Ok(numbers)) = (&fact.contents, tensor.as_slice::<i64>()) {
            confirm(dims, numbers.to_vec());
        }
        self.tensors.borrow_mut().insert(id, tensor);
        Value { net: self, id }
    }
}

pub fn agree(actual: &Tensor, expected: &Tensor, tolerance: f32) -> bool {
    let (Ok(a), Ok(b)) = (actual.as_slice::<f32>(), expected.as_slice::<f32>()) else { return actual == expected };
    let magnitude = b.iter().filter(|b| b.is_finite()).fold(1.0_f32, |largest, b| largest.max(b.abs()));
    let is_close =
        |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance * magnitude;
    actual.shape() == expected.shape() && a.iter().zip(b).all(is_close)
}

impl<'a> Value<'a> {
    pub fn tensor(self) -> Tensor {
        self.net.tensors.borrow()[&self.id].clone()
    }

    /// Makes this an output of the graph.
    pub fn output(self) -> Self {
        let mut graph = self.net.graph.borrow_mut();
        let name = format!("output{}", graph.outputs().len());
        graph.add_output(&name, self.id);
        self
    }

    /// Applies `op` with this as its first input.
    pub fn then(self, op: Op, others: &[Value]) -> Self {
        self.net.apply(op, &[&[self], others].concat())
    }

    pub fn map(self, function: Unary) -> Self {
        self.then(Op::Unary(function), &[])
    }

    pub fn pow(self, exponent: f32) -> Self {
        self.then(Op::Binary(Binary::Pow), &[self.net.number(exponent)])
    }

    pub fn less(self, bound: f32) -> Self {
        self.then(Op::Binary(Binary::Less), &[self.net.number(bound)])
    }

    pub fn select(self, a: Self, b: Self) -> Self {
        self.then(Op::Select, &[a, b])
    }

    pub fn mean(self, axes: &[i64]) -> Self {
        self.then(Op::Reduce { kind: Reduction::Mean, keep_axes: true }, &[self.net.list(axes)])
    }

    pub fn softmax(self, axis: isize) -> Self {
        self.then(Op::Softmax { axis, log: false }, &[])
    }

    pub fn matmul(self, other: Self) -> Self {
        self.then(MATMUL, &[other])
    }

    /// A 3×3 convolution to `channels` that keeps the image's size.
    pub fn conv(self, channels: usize) -> Self {
        let weight = self.net.weight(&[channels, self.tensor().shape()[1], 3, 3]);
        self.then(Op::Conv { window: window(1), groups: 1, activation: None }, &[weight])
    }

    pub fn transpose(self, order: &[usize]) -> Self {
        self.then(Op::Transpose { order: order.to_vec() }, &[])
    }

    /// Reshapes to the vectors `parts`, joined.
    pub fn reshape(self, parts: &[Value]) -> Self {
        self.then(Op::Reshape { allow_zero: false }, &[self.net.apply(Op::Concat { axis: 0 }, parts)])
    }

    pub fn shape(self) -> Self {
        self.then(Op::Shape, &[])
    }

    /// The sizes of `axes`, as a vector.
    pub fn sizes(self, axes: &[i64]) -> Self {
        self.shape().then(Op::Gather { axis: 0 }, &[self.net.list(axes)])
    }
}

macro_rules! arithmetic {
    ($($function:ident $method:ident),+) => {$(
        impl $function for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.then(Op::Binary(Binary::$function), &[other])
            }
        }

        impl $function<f32> for Value<'_> {
            type Output = Self;

            fn $method(self, number: f32) -> Self {
                self.$method(self.net.number(number))
            }
        }

        impl<'a> $function<Value<'a>> for f32 {
            type Output = Value<'a>;

            fn $method(self, value: Value<'a>) -> Value<'a> {
                value.net.number(self).$method(value)
            }
        }
    )+};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);
