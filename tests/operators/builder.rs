//! How a case is written: a closure that builds a small graph, and with it the inputs of every round.

use fastrand::Rng;
use vkserve::testing::graph::{Binary, Graph, Op, Padding, Unary, ValueId, Window};
use vkserve::{Axis, DType, Tensor, TensorInfo, f16};

use crate::reference::{Array, Number};

/// The most times that a case runs on one runner.
const ROUNDS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    /// A Vulkan device must leave none of it to the CPU.
    WhollyOnGpu,
    Anywhere,
    /// Not for Vulkan devices: it is about how the CPU cuts its work.
    CpuOnly,
}

pub struct Case {
    pub name: String,
    pub placement: Placement,
    /// The second round must fail with `InvalidInput`, and a third must be right again.
    pub fails: bool,
    /// What the first output holds in the first round, repeated to fill it.
    pub known: Option<Vec<f64>>,
    build: Box<dyn Fn(&mut Builder) -> ValueId>,
}

impl Case {
    pub fn anywhere(&mut self) -> &mut Self {
        self.placement = Placement::Anywhere;
        self
    }

    pub fn cpu_only(&mut self) -> &mut Self {
        self.placement = Placement::CpuOnly;
        self
    }

    pub fn failing(&mut self) -> &mut Self {
        self.fails = true;
        self
    }

    pub fn giving(&mut self, values: &[f64]) -> &mut Self {
        self.known = Some(values.to_vec());
        self
    }

    /// The graph and each round's inputs, seeded by the name. With `half`, random floats are exact in f16, so that
    /// storing them moves none across a step of a function such as `Floor`.
    pub fn build(&self, half: bool) -> (Graph, Vec<Vec<Tensor>>) {
        let seed = self.name.bytes().fold(0_u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        let graph = Graph::default();
        let rounds = vec![Vec::new(); ROUNDS];
        let mut builder = Builder { graph, rounds, rng: Rng::with_seed(seed), half, dynamic: false };
        let output = (self.build)(&mut builder);
        builder.output(output);
        builder.rounds.truncate(if self.fails || builder.dynamic { 3 } else { 2 });
        (builder.graph, builder.rounds)
    }
}

#[derive(Default)]
pub struct Table(pub Vec<Case>);

impl Table {
    /// `build` returns the last output. Unless told otherwise, the case must run wholly on the GPU.
    pub fn add(&mut self, name: impl Into<String>, build: impl Fn(&mut Builder) -> ValueId + 'static) -> &mut Case {
        let name = name.into();
        assert!(self.0.iter().all(|case| case.name != name), "two cases are named {name}");
        self.0.push(Case {
            name,
            placement: Placement::WhollyOnGpu,
            fails: false,
            known: None,
            build: Box::new(build),
        });
        self.0.last_mut().unwrap()
    }
}

/// How random elements are drawn.
#[derive(Clone, Copy)]
pub enum Draw {
    /// Evenly between two floats.
    Between(f32, f32),
    /// Whole numbers of any type, both ends included.
    Whole(DType, i64, i64),
    /// One of these floats.
    Among(&'static [f32]),
}

pub const ORDINARY: Draw = Draw::Between(-2.0, 2.0);
pub const FLAGS: Draw = Draw::Whole(DType::Bool, 0, 1);

/// Whether weights are part of the graph or come with each request.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Constant,
    Input,
}

pub struct Builder {
    pub graph: Graph,
    rounds: Vec<Vec<Tensor>>,
    rng: Rng,
    half: bool,
    dynamic: bool,
}

impl Builder {
    pub fn random(&mut self, shape: &[usize], draw: Draw) -> Tensor {
        let dtype = if let Draw::Whole(dtype, ..) = draw { dtype } else { DType::F32 };
        let array = Array::from_fn(dtype, shape, |_| match draw {
            Draw::Between(low, high) => {
                let value = low + (high - low) * self.rng.f32();
                Number::Float(if self.half { f16::from_f32(value).into() } else { value.into() })
            }
            Draw::Whole(_, low, high) => Number::Integer(self.rng.i64(low..=high)).cast(dtype),
            Draw::Among(values) => Number::Float(values[self.rng.usize(..values.len())].into()),
        });
        array.to_tensor()
    }

    /// An input that `make` gives for each round. An axis whose size changes between rounds is dynamic.
    pub fn each_round(&mut self, mut make: impl FnMut(&mut Self, usize) -> Tensor) -> ValueId {
        let tensors: Vec<_> = (0..ROUNDS).map(|round| make(self, round)).collect();
        let axes = tensors[0].shape().iter().enumerate().map(|(axis, &size)| {
            let fixed = tensors.iter().all(|tensor| tensor.shape()[axis] == size);
            self.dynamic |= !fixed;
            if fixed { Axis::Fixed(size) } else { Axis::Dynamic(None) }
        });
        let info = TensorInfo::new(format!("input{}", self.rounds[0].len()), tensors[0].dtype(), Some(axes.collect()));
        self.rounds.iter_mut().zip(tensors).for_each(|(inputs, tensor)| inputs.push(tensor));
        self.graph.add_input(info)
    }

    pub fn drawn(&mut self, shape: &[usize], draw: Draw) -> ValueId {
        self.each_round(|g, _| g.random(shape, draw))
    }

    pub fn input(&mut self, shape: &[usize]) -> ValueId {
        self.drawn(shape, ORDINARY)
    }

    /// An input that has the first shape, then the second, then the first again.
    pub fn varying(&mut self, shapes: [&[usize]; 2]) -> ValueId {
        self.each_round(|g, round| g.random(shapes[round % 2], ORDINARY))
    }

    /// An input that holds `values`, in reverse order in the second round.
    pub fn listed<T: vkserve::Element>(&mut self, shape: &[usize], values: &[T]) -> ValueId {
        self.each_round(|_, round| {
            let values = if round == 1 { values.iter().rev().copied().collect() } else { values.to_vec() };
            Tensor::new(shape, values).unwrap()
        })
    }

    pub fn from(&mut self, source: Source, shape: &[usize], draw: Draw) -> ValueId {
        match source {
            Source::Input => self.drawn(shape, draw),
            Source::Constant => {
                let tensor = self.random(shape, draw);
                self.graph.add_constant(tensor)
            }
        }
    }

    pub fn constant(&mut self, shape: &[usize]) -> ValueId {
        self.from(Source::Constant, shape, ORDINARY)
    }

    /// Weights of which `terms` go into one sum, scaled so that sums stay near 1.
    pub fn weights(&mut self, source: Source, shape: &[usize], terms: usize) -> ValueId {
        let bound = (2.0 / terms.max(1) as f32).sqrt();
        self.from(source, shape, Draw::Between(-bound, bound))
    }

    pub fn list(&mut self, values: &[i64]) -> ValueId {
        self.graph.add_constant(Tensor::vector(values.to_vec()))
    }

    pub fn scalar<T: vkserve::Element>(&mut self, value: T) -> ValueId {
        self.graph.add_constant(Tensor::scalar(value))
    }

    /// Makes `value` an output, ahead of the one that the case returns.
    pub fn output(&mut self, value: ValueId) {
        self.graph.add_output(&format!("output{}", self.graph.outputs().len()), value);
    }

    /// Adds a node. Its last output is returned, and any others become outputs of the graph.
    pub fn node(&mut self, op: Op, inputs: &[Option<ValueId>]) -> ValueId {
        let name = format!("node{}", self.graph.nodes().len());
        let mut outputs = self.graph.add_node(&name, op, inputs.to_vec()).unwrap();
        let last = outputs.pop().unwrap();
        outputs.into_iter().for_each(|output| self.output(output));
        last
    }

    pub fn op(&mut self, op: Op, inputs: &[ValueId]) -> ValueId {
        self.node(op, &inputs.iter().copied().map(Some).collect::<Vec<_>>())
    }

    /// A node whose inputs after the first are constant lists.
    pub fn with_lists(&mut self, op: Op, x: ValueId, lists: &[&[i64]]) -> ValueId {
        let inputs: Vec<_> = [x].into_iter().chain(lists.iter().map(|list| self.list(list))).collect();
        self.op(op, &inputs)
    }

    pub fn unary(&mut self, function: Unary, x: ValueId) -> ValueId {
        self.op(Op::Unary(function), &[x])
    }

    pub fn binary(&mut self, function: Binary, a: ValueId, b: ValueId) -> ValueId {
        self.op(Op::Binary(function), &[a, b])
    }

    pub fn transpose(&mut self, x: ValueId, order: &[usize]) -> ValueId {
        self.op(Op::Transpose { order: order.to_vec() }, &[x])
    }

    pub fn reshape(&mut self, x: ValueId, shape: &[i64]) -> ValueId {
        self.with_lists(Op::Reshape { allow_zero: false }, x, &[shape])
    }

    pub fn expand(&mut self, x: ValueId, shape: &[usize]) -> ValueId {
        self.with_lists(Op::Expand, x, &[&shape.iter().map(|&size| size as i64).collect::<Vec<_>>()])
    }

    pub fn slice(&mut self, x: ValueId, axis: i64, [start, end, step]: [i64; 3]) -> ValueId {
        self.with_lists(Op::Slice, x, &[&[start], &[end], &[axis], &[step]])
    }

    /// An input of `shape`, seen through a view.
    pub fn viewed(&mut self, view: View, shape: &[usize]) -> ValueId {
        let mut stored = shape.to_vec();
        let last = shape.len() - 1;
        match view {
            View::Transposed => {
                stored.reverse();
                let x = self.input(&stored);
                self.transpose(x, &(0..=last).rev().collect::<Vec<_>>())
            }
            View::Sliced => {
                stored[last] = 2 * shape[last] + 1;
                stored[0] = shape[0] + 1;
                let x = self.input(&stored);
                self.with_lists(Op::Slice, x, &[&[1, 1], &[i64::MAX; 2], &[0, -1], &[1, 2]])
            }
            View::Offset => {
                stored[1] += 4;
                let x = self.input(&stored);
                self.slice(x, 1, [1, -3, 1])
            }
            View::Expanded => {
                stored[last - 1] = 1;
                let x = self.input(&stored);
                self.expand(x, shape)
            }
        }
    }

    /// A layer with constant weights and bias, from `inputs` features to `outputs`.
    pub fn linear(&mut self, x: ValueId, [inputs, outputs]: [usize; 2], tail: Tail) -> ValueId {
        let weight = self.weights(Source::Constant, &[inputs, outputs], inputs);
        let bias = self.constant(&[outputs]);
        self.node(Op::MatMul { activation: tail.0 }, &[Some(x), Some(weight), Some(bias), tail.1])
    }

    /// A 2-D convolution with constant weights, `[filters, channels of a group, size, size]`, and `Same` padding.
    pub fn conv(&mut self, x: ValueId, [filters, channels, size]: [usize; 3], stride: usize, tail: Tail) -> ValueId {
        let groups = self.graph.fact(x).shape.as_ref().unwrap()[1].size().unwrap() / channels;
        let weight = self.weights(Source::Constant, &[filters, channels, size, size], channels * size * size);
        let bias = self.from(Source::Constant, &[filters], Draw::Between(-0.5, 0.5));
        let op = Op::Conv { window: window(&[stride; 2], &[1; 2], Padding::SameUpper), groups, activation: tail.0 };
        self.node(op, &[Some(x), Some(weight), Some(bias), tail.1])
    }
}

/// A layer's activation and residual.
pub type Tail = (Option<Unary>, Option<ValueId>);

pub const PLAIN: Tail = (None, None);

#[derive(Clone, Copy, Debug)]
pub enum View {
    /// Stored with its axes reversed.
    Transposed,
    /// Every second element of the last axis, and not the first row.
    Sliced,
    /// Part of axis 1, from an odd position.
    Offset,
    /// Repeated along the last axis but one.
    Expanded,
}

pub const VIEWS: [View; 4] = [View::Transposed, View::Sliced, View::Offset, View::Expanded];

pub fn window(strides: &[usize], dilations: &[usize], padding: Padding) -> Window {
    Window { strides: strides.to_vec(), dilations: dilations.to_vec(), padding }
}

pub fn pads(pairs: &[(isize, isize)]) -> Padding {
    Padding::Explicit(pairs.to_vec())
}
