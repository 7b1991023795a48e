//! One node of a file as its lowering sees it. Every input and attribute that is read is noted, and one that no
//! lowering read is refused, so that none can be ignored by oversight.

use std::cell::Cell;
use std::ops::Deref;

use super::proto::{AttributeProto, AttributeType, GraphProto, NodeProto};
use super::scope::Scope;
use super::types::{Binding, Type, Value};
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::graph::ValueId;
use crate::tensor::{DType, Tensor};

/// Dereferences to the graph's builder.
pub struct Node<'a> {
    pub scope: &'a Scope<'a>,
    /// The version of the operator's domain.
    pub opset: i64,
    proto: &'a NodeProto,
    inputs: Vec<(Option<Binding>, Cell<bool>)>,
    attributes: Vec<(&'a str, &'a AttributeProto, Cell<bool>)>,
    first_typing_input: Cell<usize>,
}

impl<'a> Deref for Node<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Self::Target {
        self.scope.builder
    }
}

impl<'a> Node<'a> {
    pub fn new(scope: &'a Scope<'a>, proto: &'a NodeProto, opset: i64) -> Result<Self> {
        let input = |name: &String| Ok((scope.optional(name)?, Cell::new(false)));
        let inputs = proto.input.iter().map(input).collect::<Result<_>>()?;
        let attributes = scope.attributes(proto).map(|(name, value)| (name, value, Cell::new(false))).collect();
        Ok(Self { scope, opset, proto, inputs, attributes, first_typing_input: Cell::new(0) })
    }

    /// Refuses whatever has not been read.
    pub fn check_all_read(&self) -> Result<()> {
        if let Some((name, ..)) = self.attributes.iter().find(|(.., read)| !read.get()) {
            bail!(Unsupported, "the attribute \"{name}\" is not supported at opset {}", self.opset);
        }
        match self.inputs.iter().position(|(input, read)| input.is_some() && !read.get()) {
            Some(index) => bail!(Unsupported, "input {index} (\"{}\") is not supported", self.proto.input[index]),
            None => Ok(()),
        }
    }

    /// How often this node of the file has asked before. A loop's body is lowered once for each step.
    pub fn next_repetition(&self) -> u32 {
        let mut repetitions = self.scope.model.repetitions.borrow_mut();
        *repetitions.entry(self.proto).and_modify(|count| *count += 1).or_default()
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    /// Whether the file names output `index`.
    pub fn wants(&self, index: usize) -> bool {
        self.proto.output.get(index).is_some_and(|name| !name.is_empty())
    }

    pub fn optional_binding(&self, index: usize) -> Option<&Binding> {
        let (input, read) = self.inputs.get(index)?;
        read.set(true);
        input.as_ref()
    }

    pub fn binding(&self, index: usize) -> Result<&Binding> {
        self.optional_binding(index).ok_or_else(|| error!(InvalidModel, "input {index} is missing"))
    }

    pub fn typed(&self, index: usize) -> Result<Value> {
        self.binding(index)?.tensor()
    }

    pub fn input(&self, index: usize) -> Result<ValueId> {
        Ok(self.typed(index)?.id)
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
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// The first `count` inputs, present or not.
    pub fn optionals(&self, count: usize) -> Result<Vec<Option<ValueId>>> {
        (0..count).map(|index| self.optional(index)).collect()
    }

    /// A list of integers that is the attribute `name` before opset `moved`, and input `index` from then on.
    pub fn list(&self, name: &str, index: usize, moved: i64) -> Result<Option<ValueId>> {
        if self.opset >= moved { self.optional(index) } else { Ok(self.ints(name)?.map(|list| self.value(list))) }
    }

    /// Passes over the inputs before `index` when results are typed.
    pub fn type_results_from(&self, index: usize) {
        self.first_typing_input.set(index);
    }

    /// Types a result: a float has the type of the node's first float input.
    pub fn result(&self, id: ValueId) -> Value {
        let inputs = self.inputs.iter().skip(self.first_typing_input.get());
        let inputs = inputs.filter_map(|(input, _)| Some(input.as_ref()?.tensor().ok()?.declared));
        let dtype = self.dtype(id);
        let float = inputs.take_while(|_| dtype == DType::F32).find(|declared| declared.inside() == DType::F32);
        Value { id, declared: float.unwrap_or(Type::Native(dtype)) }
    }

    /// Accepts attributes that cannot change a result here. The caller says why.
    pub fn accept(&self, names: &[&str]) {
        self.attributes.iter().filter(|(name, ..)| names.contains(name)).for_each(|(.., read)| read.set(true));
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, AttributeType::Int)?.map(|attribute| attribute.i))
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    /// An integer from 1 to `i32::MAX`, so that two may be multiplied. Without a `default` it is required.
    pub fn positive(&self, name: &str, default: Option<i64>) -> Result<i64> {
        let value = required(name, self.int(name)?.or(default))?;
        ensure!((1..=i32::MAX.into()).contains(&value), InvalidModel, "the attribute \"{name}\" cannot be {value}");
        Ok(value)
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// Refuses a flag that is set.
    pub fn forbid(&self, name: &str) -> Result<()> {
        ensure!(!self.flag(name, false)?, Unsupported, "the attribute \"{name}\" is supported only when it is 0");
        Ok(())
    }

    pub fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.attribute(name, AttributeType::Ints)?.map(|attribute| attribute.ints.clone()))
    }

    /// A list in which nothing is negative.
    pub fn sizes(&self, name: &str) -> Result<Option<Vec<usize>>> {
        let size = |value: i64| {
            let size = i32::try_from(value).ok().and_then(|value| usize::try_from(value).ok());
            size.ok_or_else(|| error!(InvalidModel, "the attribute \"{name}\" cannot hold {value}"))
        };
        self.ints(name)?.map(|values| values.into_iter().map(size).collect()).transpose()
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
        Ok(attribute.map(|attribute| attribute.strings.iter().map(|bytes| text(bytes)).collect()))
    }

    /// The meaning of a string attribute. The first of `choices` is the default.
    pub fn choice<T: Clone>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.string(name)?.filter(|given| !given.is_empty());
        match choices.iter().find(|(choice, _)| given.as_ref().is_none_or(|given| given == choice)) {
            Some((_, meaning)) => Ok(meaning.clone()),
            None => bail!(Unsupported, "{name} \"{}\" is not supported", given.unwrap_or_default()),
        }
    }

    /// An attribute that names an element type, where 0 names none.
    pub fn element_type(&self, name: &str) -> Result<Option<Type>> {
        self.int(name)?.filter(|&code| code != 0).map(Type::from_code).transpose()
    }

    pub fn tensor(&self, name: &str) -> Result<Option<(Tensor, Type)>> {
        let proto = self.attribute(name, AttributeType::Tensor)?.and_then(|attribute| attribute.t.as_deref());
        proto.map(|proto| self.scope.model.weights.decode(proto)).transpose()
    }

    pub fn graph(&self, name: &str) -> Result<&'a GraphProto> {
        required(name, self.attribute(name, AttributeType::Graph)?.and_then(|attribute| attribute.g.as_deref()))
    }

    fn attribute(&self, name: &str, expected: AttributeType) -> Result<Option<&'a AttributeProto>> {
        let Some((_, attribute, read)) = self.attributes.iter().find(|(other, ..)| *other == name) else {
            return Ok(None);
        };
        read.set(true);
        ensure!(attribute.r#type == expected as i32, InvalidModel, "the attribute \"{name}\" must be {expected:?}");
        Ok(Some(attribute))
    }
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| error!(InvalidModel, "\"{name}\" is missing"))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
