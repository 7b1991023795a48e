//! Einsum, lowered to batched matmuls of its operands from left to right.

use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::format::builder::Builder;
use crate::format::limits::MAX_RANK;
use crate::graph::{Reduction, ValueId};

/// An axis label: an ASCII letter, or a number below `MAX_RANK` for an axis of the ellipsis. The last axis of an
/// ellipsis is always `MAX_RANK - 1`, so that ellipses of different lengths broadcast.
type Label = u8;

const MAX_OPERANDS: usize = 32;

struct Term {
    value: ValueId,
    /// The label of each axis.
    labels: Vec<Label>,
}

pub fn einsum(b: &Builder, equation: &str, operands: &[ValueId]) -> Result<ValueId> {
    let equation = equation.replace(' ', "");
    let (left, right) = match equation.split_once("->") {
        Some((left, right)) => (left, Some(right)),
        None => (equation.as_str(), None),
    };
    ensure!(operands.len() <= MAX_OPERANDS, Unsupported, "there are more operands than the limit of {MAX_OPERANDS}");
    ensure!(
        left.split(',').count() == operands.len(),
        InvalidModel,
        "\"{equation}\" does not have a term for each input"
    );
    let mut terms = Vec::new();
    for (text, &value) in left.split(',').zip(operands) {
        let rank = b.rank(value)?;
        let ellipsis_axes = (rank + "...".len()).saturating_sub(text.len());
        let labels = parse_term(text, ellipsis_axes)?;
        ensure!(labels.len() == rank, InvalidModel, "\"{text}\" does not describe a tensor of rank {rank}");
        terms.push(Term { value, labels });
    }
    let output = output_labels(&terms, right)?;

    let mut result: Option<Term> = None;
    for (index, term) in terms.iter().enumerate() {
        let mut needed_later = output.clone();
        for later in &terms[index + 1..] {
            needed_later.extend_from_slice(&later.labels);
        }
        result = Some(match result {
            None => simplify(b, term, &needed_later)?,
            Some(earlier) => {
                let needed = [&needed_later[..], &earlier.labels].concat();
                contract(b, &earlier, &simplify(b, term, &needed)?, &needed_later)?
            }
        });
    }
    let result = result.ok_or_else(|| error!(InvalidModel, "there is no operand"))?;
    transpose_to(b, &result, &output)
}

/// Parses a term such as `...ij`, whose ellipsis stands for `ellipsis_axes` axes.
fn parse_term(text: &str, ellipsis_axes: usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let is_letters = |part: &str| part.bytes().all(|byte| byte.is_ascii_alphabetic());
    ensure!(is_letters(before) && is_letters(after), InvalidModel, "\"{text}\" is not a term of an equation");
    let mut labels = before.as_bytes().to_vec();
    if text.contains("...") {
        labels.extend(MAX_RANK.saturating_sub(ellipsis_axes) as Label..MAX_RANK as Label);
    }
    labels.extend_from_slice(after.as_bytes());
    Ok(labels)
}

/// The labels of the output. By default they are the ellipsis, and then the letters that appear once, in ASCII order.
fn output_labels(terms: &[Term], given: Option<&str>) -> Result<Vec<Label>> {
    let mut uses = [0_usize; 128];
    for term in terms {
        for &label in &term.labels {
            uses[usize::from(label)] += 1;
        }
    }
    let ellipsis: Vec<_> = (0..MAX_RANK as Label).filter(|&label| uses[usize::from(label)] > 0).collect_small();
    let Some(text) = given else {
        let single_letters: Vec<_> = (b'A'..=b'z').filter(|&label| uses[usize::from(label)] == 1).collect_small();
        return Ok([ellipsis, single_letters].concat());
    };
    let labels = parse_term(text, ellipsis.len())?;
    for (index, &label) in labels.iter().enumerate() {
        let is_valid = uses[usize::from(label)] > 0 && !labels[..index].contains(&label);
        ensure!(is_valid, InvalidModel, "the output cannot have the axis '{}'", label as char);
    }
    Ok(labels)
}

/// Takes the diagonal where a label repeats, and sums over the axes that are not `needed`.
fn simplify(b: &Builder, term: &Term, needed: &[Label]) -> Result<Term> {
    let mut value = term.value;
    let mut labels = Vec::new();
    let mut summed = Vec::new();
    for (axis, label) in term.labels.iter().enumerate() {
        let first_use = term.labels[..axis].iter().position(|other| other == label);
        if let Some(first_use) = first_use {
            let is_diagonal = b.equal(b.iota_along(value, first_use as i64)?, b.iota_along(value, axis as i64)?)?;
            value = b.select(is_diagonal, value, b.scalar_like(value, 0.0)?)?;
        }
        if first_use.is_none() && needed.contains(label) { labels.push(*label) } else { summed.push(axis as i64) }
    }
    if !summed.is_empty() {
        value = b.reduce(Reduction::Sum, value, summed, false)?;
    }
    Ok(Term { value, labels })
}

/// Multiplies two terms with one batched matmul, which sums over the shared axes that are not `needed`.
fn contract(b: &Builder, left: &Term, right: &Term, needed: &[Label]) -> Result<Term> {
    let mut batch = Vec::new();
    let mut rows = Vec::new();
    let mut summed = Vec::new();
    for &label in &left.labels {
        match (right.labels.contains(&label), needed.contains(&label)) {
            (false, _) => rows.push(label),
            (true, true) => batch.push(label),
            (true, false) => summed.push(label),
        }
    }
    let columns: Vec<_> = right.labels.iter().copied().filter(|label| !left.labels.contains(label)).collect_small();
    let left = to_matrices(b, left, &batch, &rows, &summed)?;
    let right = to_matrices(b, right, &batch, &summed, &columns)?;
    let result = b.matmul(left.value, right.value)?;
    let batch_sizes = b.shape_slice(result, 0, batch.len() as i64)?;
    let value = b.reshape_to(result, &[batch_sizes, left.row_sizes, right.column_sizes])?;
    Ok(Term { value, labels: [batch, rows, columns].concat() })
}

/// A term as a batch of matrices, with the sizes of the axes that were merged into the rows and into the columns.
struct BatchedMatrices {
    value: ValueId,
    row_sizes: ValueId,
    column_sizes: ValueId,
}

fn to_matrices(
    b: &Builder,
    term: &Term,
    batch: &[Label],
    rows: &[Label],
    columns: &[Label],
) -> Result<BatchedMatrices> {
    let x = transpose_to(b, term, &[batch, rows, columns].concat())?;
    let start = batch.len() as i64;
    let middle = start + rows.len() as i64;
    let end = term.labels.len() as i64;
    let shape = [b.shape_slice(x, 0, start)?, b.count_elements(x, start, middle)?, b.count_elements(x, middle, end)?];
    Ok(BatchedMatrices {
        value: b.reshape_to(x, &shape)?,
        row_sizes: b.shape_slice(x, start, middle)?,
        column_sizes: b.shape_slice(x, middle, end)?,
    })
}

fn transpose_to(b: &Builder, term: &Term, labels: &[Label]) -> Result<ValueId> {
    let axis_of = |label| term.labels.iter().position(|other| other == label);
    let order: Vec<_> = labels.iter().filter_map(axis_of).collect_small();
    if order.is_sorted() { Ok(term.value) } else { b.transpose(term.value, order) }
}
