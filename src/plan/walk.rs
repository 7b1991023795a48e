//! Goes through a graph's nodes with concrete shapes, and decides for each whether it is worked out now, runs on the
//! device, or is left to the host.

use std::collections::BTreeSet;

use super::builder::Builder;
use super::lower::{Operand, lower};
use super::{Plan, PlanConfig, Region, Stage, Storage, Transfer, View, memory, narrow_io, schedule};
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::{Contents, Evaluator, Fact, Graph, Node, Op, Symbols, ValueId, infer};
use crate::tensor::{Layout, Tensor};

/// Plans `graph` for inputs of `shapes`, in the graph's order.
pub fn plan(graph: &Graph, shapes: &[Vec<usize>], capabilities: PlanConfig, evaluate: Evaluator) -> Result<Plan> {
    let mut walk = Walk {
        scope: Scope::new(graph, false),
        evaluate,
        capabilities,
        builder: Builder::new(capabilities),
        symbols: Symbols::default(),
        known: BTreeSet::new(),
        plan: Plan::default(),
    };
    for (port, shape) in graph.inputs().iter().zip(shapes) {
        walk.settle(port.value, Fact::of_shape(port.info.dtype(), shape))?;
        walk.scope.values[port.value.0].host = Some(OnHost::Input);
    }
    walk.visit_all()?;
    for port in graph.outputs() {
        let label = format!("output \"{}\"", port.info.name());
        walk.builder.label = label.as_str().into();
        walk.bring_to_host(port.value).map_err(|error| error.context(label))?;
        walk.keep_beyond(port.value, usize::MAX);
    }
    walk.finish()
}

pub(super) struct Walk<'a> {
    pub scope: Scope<'a>,
    evaluate: Evaluator<'a>,
    /// The model's. The builder has those of the node that it is lowering.
    capabilities: PlanConfig,
    pub builder: Builder,
    symbols: Symbols,
    /// Values worked out here that the host will need.
    known: BTreeSet<ValueId>,
    plan: Plan,
}

/// The graph that is being walked.
pub(super) struct Scope<'a> {
    graph: &'a Graph,
    pub values: Vec<Value>,
    decides_shapes: Vec<bool>,
    /// The host runs a branch whole or not at all.
    is_branch: bool,
}

impl<'a> Scope<'a> {
    pub fn new(graph: &'a Graph, is_branch: bool) -> Self {
        let value = |(at, fact): (usize, &Fact)| {
            let weight = (!is_branch && fact.constant().is_some()).then_some(ValueId(at));
            Value { weight, ..Value::new(fact.clone(), None) }
        };
        let values = graph.facts().iter().enumerate().map(value).collect();
        Self { graph, values, decides_shapes: shape_deciders(graph), is_branch }
    }
}

#[derive(Clone)]
pub(super) struct Value {
    /// With constant contents if it is known while planning.
    pub fact: Fact,
    view: Option<View>,
    host: Option<OnHost>,
    /// The constant of the outermost graph that it is.
    weight: Option<ValueId>,
}

impl Value {
    pub fn new(fact: Fact, view: Option<View>) -> Self {
        Self { fact, view, host: None, weight: None }
    }
}

/// How a value that differs from run to run reaches the host, and in which stage.
#[derive(Clone, Copy)]
enum OnHost {
    Input,
    Downloaded(usize),
    Computed(usize),
}

impl<'a> Walk<'a> {
    pub fn visit_all(&mut self) -> Result<()> {
        let mut nodes = self.scope.graph.nodes().iter().enumerate();
        nodes.try_for_each(|(index, node)| self.visit(index, node).map_err(|error| node.add_context(error)))
    }

    fn visit(&mut self, index: usize, node: &'a Node) -> Result<()> {
        let inputs: Vec<_> =
            node.inputs.iter().map(|input| input.map(|value| &self.scope.values[value.0].fact)).collect();
        let facts = infer(&node.op, &inputs, &mut self.symbols)?;
        let is_known = |fact: &Option<&Fact>| fact.is_none_or(|fact| fact.constant().is_some());
        let all_known = inputs.iter().all(is_known) && !node.op.is_nondeterministic();
        let parameters_known = inputs.iter().enumerate().all(|(at, fact)| !node.op.is_parameter(at) || is_known(fact));
        let shapes_known = inputs.iter().flatten().copied().chain(&facts).all(|fact| fact.sizes().is_some());
        // The choice ignores sizes, so that a new shape needs no new kernel.
        let is_bookkeeping = node.outputs.iter().any(|output| self.scope.decides_shapes[output.0])
            || facts.iter().all(|fact| fact.rank().is_some_and(|rank| rank <= 1));
        for (&output, mut fact) in node.outputs.iter().zip(facts) {
            if !is_bookkeeping {
                // The shape rules work out the contents of short tensors only.
                fact.contents = Contents::Unknown;
            }
            self.settle(output, fact)?;
        }

        if node.outputs.iter().all(|output| self.scope.values[output.0].fact.constant().is_some()) {
            return Ok(());
        }
        if all_known && is_bookkeeping {
            return self.work_out(node);
        }
        self.builder.label = format!("node \"{}\" ({})", node.name, node.op.name()).into();
        self.builder.capabilities = self.capabilities.for_node(node.precision);
        let lowered = match &node.op {
            Op::If { then, otherwise } => self.conditional(node, [then, otherwise]),
            _ if parameters_known && shapes_known => self.lower(node),
            _ => Err(error!(Unsupported, "its shape depends on data")),
        };
        match lowered {
            Err(reason) if reason.kind() == ErrorKind::Unsupported && all_known => self.work_out(node),
            Err(reason) if reason.kind() == ErrorKind::Unsupported && !self.scope.is_branch => {
                self.leave_to_host(index, node, &reason)
            }
            other => other,
        }
    }

    /// Records `fact`, as a constant if shapes alone decide it: that includes every empty tensor.
    fn settle(&mut self, value: ValueId, fact: Fact) -> Result<()> {
        let known = match fact.sizes() {
            Some(shape) if shape.contains(&0) => Some(Tensor::from_bytes(fact.dtype, shape, &[])?),
            _ => fact.known(),
        };
        self.scope.values[value.0].fact = known.map_or(fact, Fact::of_constant);
        Ok(())
    }

    fn work_out(&mut self, node: &Node) -> Result<()> {
        let known = |input: &Option<ValueId>| self.scope.values[(*input)?.0].fact.constant().cloned();
        let results = (self.evaluate)(&node.op, &node.inputs.iter().map(known).collect::<Vec<_>>())?;
        for (output, tensor) in node.outputs.iter().zip(results) {
            self.scope.values[output.0].fact = Fact::of_constant(tensor);
        }
        Ok(())
    }

    fn lower(&mut self, node: &Node) -> Result<()> {
        let mut operands = Vec::new();
        for (at, &input) in node.inputs.iter().enumerate() {
            operands.push(input.map(|value| self.operand(value, node.op.is_parameter(at))).transpose()?);
        }
        let output = &self.scope.values[node.outputs[0].0].fact;
        let views = lower(&mut self.builder, &node.op, &operands, output.dtype, &output.sizes().unwrap_or_default())?;
        node.outputs.iter().zip(views).for_each(|(output, view)| self.scope.values[output.0].view = Some(view));
        Ok(())
    }

    fn operand(&mut self, value: ValueId, is_parameter: bool) -> Result<Operand> {
        let fact = &self.scope.values[value.0].fact;
        let dtype = fact.dtype;
        let known = fact.constant().cloned();
        let has_view = !is_parameter && known.as_ref().is_none_or(|tensor| !tensor.is_empty());
        Ok(Operand { dtype, known, view: has_view.then(|| self.bring_to_device(value)).transpose()? })
    }

    /// The view of a value that is on the device or is known.
    pub fn view_of(&mut self, value: &Value) -> Result<View> {
        match (&value.view, value.fact.constant(), value.weight) {
            (Some(view), ..) => Ok(view.clone()),
            (None, Some(tensor), Some(source)) => self.builder.constant(source, tensor),
            (None, Some(tensor), None) => self.builder.literal(tensor.clone()),
            (None, None, _) => Err(error!(Internal, "a value is not on the device")),
        }
    }

    /// What a branch is given of `value`.
    pub fn capture(&mut self, value: ValueId) -> Result<Value> {
        if self.scope.values[value.0].fact.constant().is_none() {
            self.bring_to_device(value)?;
        }
        Ok(Value { host: None, ..self.scope.values[value.0].clone() })
    }

    fn bring_to_device(&mut self, value: ValueId) -> Result<View> {
        let found @ Value { fact, view, host, .. } = &self.scope.values[value.0];
        let view = match (view, fact.constant()) {
            (Some(view), _) => return Ok(view.clone()),
            // Each reader of a weight gets it in the storage that its own precision allows.
            (None, Some(_)) if found.weight.is_some() => return self.view_of(&found.clone()),
            (None, Some(_)) => self.view_of(&found.clone())?,
            (None, None) => {
                let dtype = fact.dtype;
                let layout = Layout::dense(&fact.sizes().unwrap_or_default());
                let stage = if let Some(OnHost::Computed(stage)) = *host { stage + 1 } else { 0 };
                let view = self.builder.reserve(Region::Upload, Storage::of(dtype)?, layout)?;
                self.builder.drafts[view.buffer].stage = stage;
                self.stage(stage).uploads.push(Transfer { value, dtype, view: view.clone() });
                self.keep_beyond(value, stage);
                view
            }
        };
        Ok(self.scope.values[value.0].view.insert(view).clone())
    }

    /// Returns the first stage whose host nodes can read `value`.
    fn bring_to_host(&mut self, value: ValueId) -> Result<usize> {
        let Value { fact, view, host, .. } = &self.scope.values[value.0];
        if fact.constant().is_some() {
            self.known.insert(value);
            return Ok(0);
        }
        let view = match (host, view) {
            (Some(OnHost::Downloaded(stage) | OnHost::Computed(stage)), _) => return Ok(*stage),
            (None, Some(view)) => view,
            _ => return Ok(0),
        };
        let dtype = fact.dtype;
        let storage = Storage::of(fact.dtype)?.writable();
        let download = self.builder.reserve(Region::Download, storage, Layout::dense(view.shape()))?;
        self.builder.copy(view, &download)?;
        let stage = self.builder.drafts[download.buffer].stage;
        self.stage(stage).downloads.push(Transfer { value, dtype, view: download });
        self.scope.values[value.0].host = Some(OnHost::Downloaded(stage));
        Ok(stage)
    }

    fn leave_to_host(&mut self, index: usize, node: &Node, reason: &Error) -> Result<()> {
        self.plan.fallbacks.push(format!("{} runs on the CPU: {reason}", self.builder.label));
        let inputs: Vec<_> =
            node.inputs.iter().flatten().copied().filter(|&at| self.scope.graph.constant(at).is_none()).collect();
        let mut stage = 0;
        for &input in &inputs {
            stage = stage.max(self.bring_to_host(input)?);
        }
        for input in inputs {
            self.keep_beyond(input, stage);
            if !matches!(self.scope.values[input.0].host, Some(OnHost::Computed(made)) if made == stage) {
                self.stage(stage).host_inputs.push(input);
            }
        }
        self.stage(stage).host_nodes.push(index);
        for output in &node.outputs {
            self.scope.values[output.0].host = Some(OnHost::Computed(stage));
        }
        Ok(())
    }

    /// If the host computes `value` before stage `reader`, has it kept.
    fn keep_beyond(&mut self, value: ValueId, reader: usize) {
        match self.scope.values[value.0].host {
            Some(OnHost::Computed(stage)) if stage < reader => self.stage(stage).host_outputs.push(value),
            _ => {}
        }
    }

    fn stage(&mut self, stage: usize) -> &mut Stage {
        let stages = &mut self.plan.stages;
        stages.resize_with(stages.len().max(stage + 1), Stage::default);
        &mut stages[stage]
    }

    fn finish(self) -> Result<Plan> {
        let Self { builder, capabilities, scope: Scope { values, .. }, known, mut plan, .. } = self;
        let known = known.into_iter().filter_map(|at| Some((at, values[at.0].fact.constant()?)));
        plan.known = known.map(|(at, tensor)| Ok((at, tensor.decoded()?))).collect::<Result<_>>()?;
        schedule::order(builder.tasks, &mut plan.stages);
        narrow_io::narrow_transfers(&mut plan.stages, capabilities.narrowing);
        memory::place(builder.drafts, capabilities, &mut plan)?;

        let is_needed = |view: &View| plan.buffers[view.buffer].is_some();
        plan.literals = builder.literals.into_iter().filter(|(_, view)| is_needed(view)).collect();
        plan.seeds = builder.seeds.into_iter().filter(is_needed).collect();
        for stage in &mut plan.stages {
            stage.uploads.retain(|upload| is_needed(&upload.view));
            for values in [&mut stage.host_inputs, &mut stage.host_outputs] {
                values.sort_unstable();
                values.dedup();
            }
        }
        Ok(plan)
    }
}

/// For each value, whether its contents go into some node's parameter.
fn shape_deciders(graph: &Graph) -> Vec<bool> {
    let mut decides = vec![false; graph.facts().len()];
    for node in graph.nodes().iter().rev() {
        let passes_on = !matches!(node.op, Op::Shape) && node.outputs.iter().any(|output| decides[output.0]);
        for (at, input) in node.inputs.iter().enumerate() {
            if let Some(input) = input {
                decides[input.0] |= passes_on || node.op.is_parameter(at);
            }
        }
    }
    decides
}
