//! The builder with which a case is written: a closure that makes a small graph, and with it the inputs of every round.
//! A round is one run of the graph.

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
    /// As `WhollyOnGpu`, except on a device that has only the least shared memory that Vulkan allows.
    NeedsSharedMemory,
    Anywhere,
    /// The case tests how the CPU back end divides its work, so Vulkan devices skip it.
    CpuOnly,
}

pub struct Case {
    pub name: String,
    pub placement: Placement,
    /// The second round must fail with `InvalidInput`, and a third must be right again.
    pub fails: bool,
    /// The expected values of the first output in the first round, repeated to fill it.
    pub known: Option<Vec<f64>>,
    /// The number of steps in every GPU plan for the first round.
    pub steps: Option<usize>,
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

    pub fn in_steps(&mut self, steps: usize) -> &mut Self {
        self.steps = Some(steps);
        self
    }

    /// Builds the graph and each round's inputs, with a seed taken from the case's name. With `half`, random floats are
    /// exact in f16, so that storing one cannot move it across a step of a function such as `Floor`.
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
            steps: None,
            build: Box::new(build),
        });
        self.0.last_mut().unwrap()
    }
}

/// The distribution of random elements.
#[derive(Clone, Copy)]
pub enum Distribution {
    /// Evenly between two floats.
    Between(f32, f32),
    /// Whole numbers of any type, both ends included.
    Whole(DType, i64, i64),
    /// One of these floats.
    Among(&'static [f32]),
}

pub const ORDINARY: Distribution = Distribution::Between(-2.0, 2.0);
pub const FLAGS: Distribution = Distribution::Whole(DType::Bool, 0, 1);

/// The source of weights: the graph, or each request.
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
    pub fn random(&mut self, shape: &[usize], distribution: Distribution) -> Tensor {
        let dtype = if let Distribution::Whole(dtype, ..) = distribution { dtype } else { DType::F32 };
        let array = Array::from_fn(dtype, shape, |_| match distribution {
            Distribution::Between(low, high) => {
                let value = low + (high - low) * self.rng.f32();
                Number::Float(if self.half { f16::from_f32(value).into() } else { value.into() })
            }
            Distribution::Whole(_, low, high) => Number::Integer(self.rng.i64(low..=high)).cast(dtype),
            Distribution::Among(values) => Number::Float(values[self.rng.usize(..values.len())].into()),
        });
        array.to_tensor()
    }

    /// An input that `make` gives for each round. An axis whose size changes between rounds is dynamic.
    pub fn input_per_round(&mut self, mut make: impl FnMut(&mut Self, usize) -> Tensor) -> ValueId {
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

    pub fn random_input(&mut self, shape: &[usize], distribution: Distribution) -> ValueId {
        self.input_per_round(|g, _| g.random(shape, distribution))
    }

    pub fn input(&mut self, shape: &[usize]) -> ValueId {
        self.random_input(shape, ORDINARY)
    }

    /// An input that has the first shape, then the second, then the first again.
    pub fn varying(&mut self, shapes: [&[usize]; 2]) -> ValueId {
        self.input_per_round(|g, round| g.random(shapes[round % 2], ORDINARY))
    }

    /// An input that holds `values`, in reverse order in the second round.
    pub fn listed<T: vkserve::Element>(&mut self, shape: &[usize], values: &[T]) -> ValueId {
        self.input_per_round(|_, round| {
            let values = if round == 1 { values.iter().rev().copied().collect() } else { values.to_vec() };
            Tensor::new(shape, values).unwrap()
        })
    }

    pub fn from(&mut self, source: Source, shape: &[usize], distribution: Distribution) -> ValueId {
        match source {
            Source::Input => self.random_input(shape, distribution),
            Source::Constant => {
                let tensor = self.random(shape, distribution);
                self.graph.add_constant(tensor)
            }
        }
    }

    pub fn constant(&mut self, shape: &[usize]) -> ValueId {
        self.from(Source::Constant, shape, ORDINARY)
    }

    /// Random weights, scaled so that a sum of `terms` of them stays near 1.
    pub fn weights(&mut self, source: Source, shape: &[usize], terms: usize) -> ValueId {
        let bound = (2.0 / terms.max(1) as f32).sqrt();
        self.from(source, shape, Distribution::Between(-bound, bound))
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
    pub fn linear(&mut self, x: ValueId, [inputs, outputs]: [usize; 2], epilogue: Epilogue) -> ValueId {
        let weight = self.weights(Source::Constant, &[inputs, outputs], inputs);
        let bias = self.constant(&[outputs]);
        self.node(
            Op::MatMul { activation: epilogue.activation },
            &[Some(x), Some(weight), Some(bias), epilogue.residual],
        )
    }

    /// A 2-D convolution with constant weights, `[filters, channels of a group, size, size]`, and `Same` padding.
    pub fn conv(
        &mut self,
        x: ValueId,
        [filters, channels, size]: [usize; 3],
        stride: usize,
        epilogue: Epilogue,
    ) -> ValueId {
        let groups = self.graph.fact(x).shape.as_ref().unwrap()[1].size().unwrap() / channels;
        let weight = self.weights(Source::Constant, &[filters, channels, size, size], channels * size * size);
        let bias = self.from(Source::Constant, &[filters], Distribution::Between(-0.5, 0.5));
        let op = Op::Conv {
            window: window(&[stride; 2], &[1; 2], Padding::SameUpper),
            groups,
            activation: epilogue.activation,
        };
        self.node(op, &[Some(x), Some(weight), Some(bias), epilogue.residual])
    }
}

/// A layer's activation and residual.
#[derive(Clone, Copy)]
pub struct Epilogue {
    activation: Option<Unary>,
    residual: Option<ValueId>,
}

impl Epilogue {
    pub const fn activation(function: Unary) -> Self {
        Self { activation: Some(function), residual: None }
    }

    pub fn with_residual(self, residual: ValueId) -> Self {
        Self { residual: Some(residual), ..self }
    }
}

pub const PLAIN: Epilogue = Epilogue { activation: None, residual: None };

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
