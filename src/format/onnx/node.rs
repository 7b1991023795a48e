//! The inputs and attributes of one ONNX node, for its lowering.
//!
//! Reads are tracked. An input or attribute that the lowering did not read fails the load, so none is ignored by
//! mistake.

use std::cell::Cell;
use std::ops::Deref;

use super::proto::{AttributeProto, AttributeType, GraphProto, NodeProto};
use super::scope::OnnxScope;
use super::types::{Binding, OnnxType, TypedValue};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::graph::ValueId;
use crate::tensor::{DType, Tensor};

/// Lowers a subgraph whose inputs are bound in the scope, and returns its outputs.
pub type LowerGraph = for<'s> fn(&mut OnnxScope<'s>, &'s GraphProto) -> Result<Vec<Binding>>;

struct TrackedInput {
    binding: Option<Binding>,
    was_read: Cell<bool>,
}

struct TrackedAttribute<'a> {
    name: &'a str,
    proto: &'a AttributeProto,
    was_read: Cell<bool>,
}

/// A node that is being lowered. It dereferences to the graph builder, so `n.add(x, y)` adds a graph node.
pub struct OnnxNode<'a> {
    pub scope: &'a OnnxScope<'a>,
    /// The version of the operator's domain.
    pub opset: i64,
    /// Control-flow operators call this to recurse into their subgraphs.
    pub lower_graph: LowerGraph,
    proto: &'a NodeProto,
    inputs: Vec<TrackedInput>,
    attributes: Vec<TrackedAttribute<'a>>,
    /// The first input that [`Self::typed_result`] looks at.
    first_typing_input: Cell<usize>,
}

impl<'a> Deref for OnnxNode<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Self::Target {
        self.scope.builder
    }
}

impl<'a> OnnxNode<'a> {
    pub fn new(scope: &'a OnnxScope<'a>, proto: &'a NodeProto, opset: i64, lower_graph: LowerGraph) -> Result<Self> {
        let mut inputs = Vec::new();
        for name in &proto.input {
            inputs.push(TrackedInput { binding: scope.look_up(name)?, was_read: Cell::new(false) });
        }
        let mut attributes = Vec::new();
        for (name, proto) in scope.attributes(proto) {
            attributes.push(TrackedAttribute { name, proto, was_read: Cell::new(false) });
        }
        Ok(Self { scope, opset, lower_graph, proto, inputs, attributes, first_typing_input: Cell::new(0) })
    }

    /// Fails if an attribute or an input has not been read.
    pub fn check_all_read(&self) -> Result<()> {
        if let Some(unread) = self.attributes.iter().find(|attribute| !attribute.was_read.get()) {
            bail!(Unsupported, "the attribute \"{}\" is not supported at opset {}", unread.name, self.opset);
        }
        match self.inputs.iter().position(|input| input.binding.is_some() && !input.was_read.get()) {
            Some(index) => bail!(Unsupported, "input {index} (\"{}\") is not supported", self.proto.input[index]),
            None => Ok(()),
        }
    }

    /// Numbers this node's random draws from 0. A node in a loop body draws once for each unrolled step.
    pub fn next_random_draw(&self) -> u32 {
        let mut draws = self.scope.model.random_draws.borrow_mut();
        *draws.entry(self.proto).and_modify(|count| *count += 1).or_default()
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    /// Returns true if the file names output `index`.
    pub fn has_output(&self, index: usize) -> bool {
        self.proto.output.get(index).is_some_and(|name| !name.is_empty())
    }

    pub fn optional_binding(&self, index: usize) -> Option<&Binding> {
        let input = self.inputs.get(index)?;
        input.was_read.set(true);
        input.binding.as_ref()
    }

    pub fn binding(&self, index: usize) -> Result<&Binding> {
        self.optional_binding(index).ok_or_else(|| error!(InvalidModel, "input {index} is missing"))
    }

    pub fn typed_input(&self, index: usize) -> Result<TypedValue> {
        self.binding(index)?.tensor()
    }

    pub fn input(&self, index: usize) -> Result<ValueId> {
        Ok(self.typed_input(index)?.id)
    }

    pub fn optional(&self, index: usize) -> Result<Option<ValueId>> {
        self.optional_binding(index).map(|binding| Ok(binding.tensor()?.id)).transpose()
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&self) -> Result<[ValueId; N]> {
        let mut values = [ValueId(0); N];
        for (index, value) in values.iter_mut().enumerate() {
            *value = self.input(index)?;
        }
        Ok(values)
    }

    /// Every input, of which there is at least one.
    pub fn all_inputs(&self) -> Result<Vec<ValueId>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect_small()
    }

    /// The first `count` inputs, present or not.
    pub fn optionals(&self, count: usize) -> Result<Vec<Option<ValueId>>> {
        (0..count).map(|index| self.optional(index)).collect_small()
    }

    /// A list of integers that is the attribute `name` before opset `input_since`, and input `index` from then on.
    pub fn attribute_or_input(&self, name: &str, index: usize, input_since: i64) -> Result<Option<ValueId>> {
        if self.opset >= input_since {
            return self.optional(index);
        }
        Ok(self.ints(name)?.map(|list| self.literal(list)))
    }

    /// The type of the first input that holds 4-bit or 16-bit codes.
    pub fn code_type(&self) -> Option<OnnxType> {
        let declared = self.inputs.iter().filter_map(|input| Some(input.binding.as_ref()?.tensor().ok()?.declared));
        declared.into_iter().find(|declared| matches!(declared, OnnxType::Code { .. }))
    }

    /// Makes [`Self::typed_result`] skip the inputs before `index`.
    pub fn type_results_from(&self, index: usize) {
        self.first_typing_input.set(index);
    }

    /// Gives a result its ONNX type. An f32 result takes the declared type of the first input that is computed in f32,
    /// so the sum of two f16 inputs is declared as f16.
    pub fn typed_result(&self, id: ValueId) -> TypedValue {
        let dtype = self.dtype(id);
        for input in self.inputs.iter().skip(self.first_typing_input.get()) {
            if let Some(Binding::Tensor(TypedValue { declared, .. })) = input.binding
                && dtype == DType::F32
                && declared.compute_dtype() == DType::F32
            {
                return TypedValue { id, declared };
            }
        }
        TypedValue { id, declared: OnnxType::Native(dtype) }
    }

    /// Marks attributes as read that cannot change the result. Each caller's comment says why.
    pub fn ignore_attributes(&self, names: &[&str]) {
        for attribute in &self.attributes {
            if names.contains(&attribute.name) {
                attribute.was_read.set(true);
            }
        }
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, AttributeType::Int)?.map(|attribute| attribute.i))
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    /// An integer from 1 to `i32::MAX`, so that multiplying two cannot overflow. It is required if there is no
    /// `default`.
    pub fn positive(&self, name: &str, default: Option<i64>) -> Result<i64> {
        let value = required(name, self.int(name)?.or(default))?;
        ensure!((1..=i32::MAX.into()).contains(&value), InvalidModel, "the attribute \"{name}\" cannot be {value}");
        Ok(value)
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// Fails if the flag `name` is set.
    pub fn forbid(&self, name: &str) -> Result<()> {
        ensure!(!self.flag(name, false)?, Unsupported, "the attribute \"{name}\" is supported only when it is 0");
        Ok(())
    }

    pub fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.attribute(name, AttributeType::Ints)?.map(|attribute| attribute.ints.clone()))
    }

    /// A list of non-negative integers.
    pub fn sizes(&self, name: &str) -> Result<Option<Vec<usize>>> {
        let size = |value: i64| {
            let size = i32::try_from(value).ok().and_then(|value| usize::try_from(value).ok());
            size.ok_or_else(|| error!(InvalidModel, "the attribute \"{name}\" cannot hold {value}"))
        };
        self.ints(name)?.map(|values| values.into_iter().map(size).collect_small()).transpose()
    }

    pub fn float(&self, name: &str) -> Result<Option<f32>> {
        Ok(self.attribute(name, AttributeType::Float)?.map(|attribute| attribute.f))
    }

    pub fn float_or(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.float(name)?.unwrap_or(default))
    }

    pub fn floats(&self, name: &str) -> Result<Option<Vec<f32>>> {
        Ok(self.attribute(name, AttributeType::Floats)?.map(|attribute| attribute.floats.clone()))
    }

    pub fn string(&self, name: &str) -> Result<Option<String>> {
        Ok(self.attribute(name, AttributeType::String)?.map(|attribute| text(&attribute.s)))
    }

    pub fn strings(&self, name: &str) -> Result<Option<Vec<String>>> {
        let attribute = self.attribute(name, AttributeType::Strings)?;
        Ok(attribute.map(|attribute| attribute.strings.iter().map(|bytes| text(bytes)).collect_small()))
    }

    /// Maps a string attribute to one of `choices`. The first choice is the default.
    pub fn choice<T: Clone>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let index = self.choice_index(name, &|index| Some(choices.get(index)?.0))?;
        Ok(choices[index].1.clone())
    }

    /// The part of [`Self::choice`] that need not be compiled for each type.
    fn choice_index<'c>(&self, name: &str, choice: &dyn Fn(usize) -> Option<&'c str>) -> Result<usize> {
        let Some(given) = self.string(name)?.filter(|given| !given.is_empty()) else { return Ok(0) };
        let index = (0..).map_while(choice).position(|choice| choice == given);
        index.ok_or_else(|| error!(Unsupported, "{name} \"{given}\" is not supported"))
    }

    /// An attribute that names an element type, where 0 names none.
    pub fn element_type(&self, name: &str) -> Result<Option<OnnxType>> {
        self.int(name)?.filter(|&code| code != 0).map(OnnxType::from_code).transpose()
    }

    pub fn tensor(&self, name: &str) -> Result<Option<(Tensor, OnnxType)>> {
        let proto = self.attribute(name, AttributeType::Tensor)?.and_then(|attribute| attribute.t.as_deref());
        proto.map(|proto| self.scope.model.weights.decode(proto)).transpose()
    }

    pub fn graph(&self, name: &str) -> Result<&'a GraphProto> {
        required(name, self.attribute(name, AttributeType::Graph)?.and_then(|attribute| attribute.g.as_deref()))
    }

    fn attribute(&self, name: &str, expected: AttributeType) -> Result<Option<&'a AttributeProto>> {
        let Some(attribute) = self.attributes.iter().find(|attribute| attribute.name == name) else { return Ok(None) };
        attribute.was_read.set(true);
        let proto = attribute.proto;
        ensure!(proto.r#type == expected as i32, InvalidModel, "the attribute \"{name}\" must be {expected:?}");
        Ok(Some(proto))
    }
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| error!(InvalidModel, "\"{name}\" is missing"))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
