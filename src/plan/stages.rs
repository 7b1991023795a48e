//! One stage of a run on a GPU, and how the next follows from what the host has by then.

use std::sync::Arc;

use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::{Binary, Dim, Fact, Graph, Op, ValueId};
use crate::tensor::{DType, Tensor};

/// A plan is made for the contents of a list of integers only if the graph fixes its length at this or less.
pub(super) const MAX_CONTROL_ELEMENTS: usize = 64;
const MAX_GUESSED_NUMBERS: usize = 4;

/// All that the plan of one stage depends on.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    pub(super) number: usize,
    /// The indices of the nodes that have not run, in ascending order.
    pub(super) nodes: Arc<[usize]>,
    /// The values that those nodes read from the host, with their shapes, and some with their contents.
    pub(super) inputs: Vec<(ValueId, Fact)>,
}

/// The stage after a plan, as far as it is known before that plan has run.
#[derive(Debug)]
pub struct NextStage {
    pub(super) number: usize,
    pub(super) nodes: Arc<[usize]>,
    pub(super) inputs: Vec<StageInput>,
}

#[derive(Debug)]
pub(super) struct StageInput {
    pub(super) value: ValueId,
    pub(super) fact: Fact,
    /// Set if the next stage is planned for the value's contents, and not only for its shape.
    pub(super) is_control: bool,
}

impl Stage {
    /// The first stage of a run on inputs of `shapes`.
    pub fn first(graph: &Graph, shapes: &[Vec<usize>]) -> Self {
        let inputs = graph.inputs().iter().zip(shapes);
        let inputs = inputs.map(|(port, shape)| (port.value, Fact::of_shape(port.info.dtype(), shape)));
        Self { number: 0, nodes: (0..graph.nodes().len()).collect(), inputs: inputs.collect_small() }
    }
}

impl NextStage {
    pub fn reads(&self, value: ValueId) -> bool {
        self.inputs.iter().any(|input| input.value == value)
    }

    /// The stage that follows from the tensors that the host has by now.
    pub fn resolve(&self, on_host: &dyn Fn(ValueId) -> Result<Tensor>) -> Result<Stage> {
        self.with_facts(&|input| {
            let tensor = on_host(input.value)?;
            Ok(if input.is_control {
                Fact::of_constant(tensor)
            } else {
                Fact::of_shape(tensor.dtype(), tensor.shape())
            })
        })
    }

    /// Stages that might follow, for compiling ahead. Each unknown size is `size`. So is each integer at first, and then
    /// it is each number that the graph compares one with. A condition has both its values.
    pub fn guesses(&self, graph: &Graph, size: usize) -> Vec<Stage> {
        let is_control = |value| self.inputs.iter().any(|input| input.value == value && input.is_control);
        let mut numbers = vec![size as i64];
        for node in self.nodes.iter().map(|&index| &graph.nodes()[index]) {
            if let (Op::Binary(Binary::Equal), &[Some(a), Some(b)]) = (&node.op, &node.inputs[..])
                && let Some(number) = graph.constant(b).filter(|number| number.len() == 1 && is_control(a))
            {
                numbers.extend(number.to_i64s().unwrap_or_default());
            }
        }
        numbers.truncate(MAX_GUESSED_NUMBERS);
        if self.inputs.iter().any(|input| input.is_control && input.fact.dtype == DType::Bool) {
            numbers.push(0);
        }
        numbers.iter().filter_map(|&number| self.with_facts(&|input| input.guess(size, number)).ok()).collect_small()
    }

    fn with_facts(&self, fact_of: &dyn Fn(&StageInput) -> Result<Fact>) -> Result<Stage> {
        let inputs = self.inputs.iter().map(|input| Ok((input.value, fact_of(input)?))).collect_small::<Result<_>>()?;
        Ok(Stage { number: self.number, nodes: self.nodes.clone(), inputs })
    }
}

impl StageInput {
    fn guess(&self, size: usize, number: i64) -> Result<Fact> {
        let Fact { dtype, shape, .. } = &self.fact;
        let guess_size = |dim: &Dim| dim.size().unwrap_or(size);
        let shape: Vec<_> = shape.iter().flatten().map(guess_size).collect_small();
        if !self.is_control {
            return Ok(Fact::of_shape(*dtype, &shape));
        }
        let element = match dtype {
            _ if self.fact.constant().is_some() => return Ok(self.fact.clone()),
            DType::Bool => Tensor::scalar(number != 0),
            DType::I64 => Tensor::scalar(number),
            DType::I32 => Tensor::scalar(number as i32),
            _ => Tensor::scalar(1.0_f32),
        };
        let count = shape.iter().product::<usize>().min(MAX_CONTROL_ELEMENTS);
        Tensor::from_bytes(*dtype, shape, &element.as_bytes().repeat(count)).map(Fact::of_constant)
    }
}
