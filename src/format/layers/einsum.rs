//! Einstein summation, as matrix products of its operands from left to right.

use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::format::limits::MAX_RANK;
use crate::graph::{Reduction, ValueId};

/// A letter, or below them all, an axis of the ellipsis. Those are numbered so that they line up at the right.
type Label = u8;

const MAX_OPERANDS: usize = 32;

struct Term {
    value: ValueId,
    /// One for each axis.
    labels: Vec<Label>,
}

pub fn einsum(n: &Builder, equation: &str, operands: &[ValueId]) -> Result<ValueId> {
    let equation = equation.replace(' ', "");
    let (left, right) =
        equation.split_once("->").map_or((equation.as_str(), None), |(left, right)| (left, Some(right)));
    ensure!(operands.len() <= MAX_OPERANDS, Unsupported, "there are more operands than the limit of {MAX_OPERANDS}");
    ensure!(
        left.split(',').count() == operands.len(),
        InvalidModel,
        "\"{equation}\" does not have a term for each input"
    );
    let term = |(text, &value): (&str, &ValueId)| {
        let rank = n.rank(value)?;
        let labels = parse(text, (rank + 3).saturating_sub(text.len()))?;
        ensure!(labels.len() == rank, InvalidModel, "\"{text}\" does not describe a tensor of rank {rank}");
        Ok(Term { value, labels })
    };
    let terms = left.split(',').zip(operands).map(term).collect::<Result<Vec<_>>>()?;
    let output = output_labels(&terms, right)?;

    let mut product: Option<Term> = None;
    for (index, term) in terms.iter().enumerate() {
        let later: Vec<_> = terms[index + 1..].iter().flat_map(|term| &term.labels).chain(&output).copied().collect();
        product = Some(match product {
            None => simplify(n, term, &later)?,
            Some(earlier) => {
                contract(n, &earlier, &simplify(n, term, &[&later[..], &earlier.labels].concat())?, &later)?
            }
        });
    }
    arrange(n, &product.ok_or_else(|| error!(InvalidModel, "there is no operand"))?, &output)
}

/// An ellipsis in `text` stands for `hidden` axes.
fn parse(text: &str, hidden: usize) -> Result<Vec<Label>> {
    let (before, after, hidden) =
        text.split_once("...").map_or((text, "", 0), |(before, after)| (before, after, hidden));
    let letters = before.bytes().chain(after.bytes()).all(|byte| byte.is_ascii_alphabetic());
    ensure!(letters, InvalidModel, "\"{text}\" is not a term of an equation");
    Ok(before
        .bytes()
        .chain((MAX_RANK - hidden.min(MAX_RANK)) as Label..MAX_RANK as Label)
        .chain(after.bytes())
        .collect())
}

/// Unless they are given: the ellipsis, and then the letters that appear once, in order.
fn output_labels(terms: &[Term], given: Option<&str>) -> Result<Vec<Label>> {
    let uses = |label: Label| terms.iter().flat_map(|term| &term.labels).filter(|&&other| other == label).count();
    let hidden = (0..MAX_RANK as Label).filter(|&label| uses(label) > 0);
    let Some(text) = given else { return Ok(hidden.chain((b'A'..=b'z').filter(|&label| uses(label) == 1)).collect()) };
    let labels = parse(text, hidden.count())?;
    match labels.iter().enumerate().find(|&(index, &label)| uses(label) == 0 || labels[..index].contains(&label)) {
        Some((_, &label)) => bail!(InvalidModel, "the output cannot have the axis '{}'", label as char),
        None => Ok(labels),
    }
}

/// Takes the diagonal where a label repeats, and sums over the axes that are not `needed`.
fn simplify(n: &Builder, term: &Term, needed: &[Label]) -> Result<Term> {
    let mut value = term.value;
    let mut labels = Vec::new();
    let mut summed = Vec::new();
    for (axis, label) in term.labels.iter().enumerate() {
        let twin = term.labels[..axis].iter().position(|other| other == label);
        if let Some(twin) = twin {
            let diagonal = n.equal(n.positions(value, twin as i64)?, n.positions(value, axis as i64)?)?;
            value = n.select(diagonal, value, n.like(value, 0.0)?)?;
        }
        if twin.is_none() && needed.contains(label) { labels.push(*label) } else { summed.push(axis as i64) }
    }
    Ok(Term { value: if summed.is_empty() { value } else { n.reduce(Reduction::Sum, value, summed, false)? }, labels })
}

/// Multiplies two terms, and sums over the shared axes that are not `needed`.
fn contract(n: &Builder, a: &Term, b: &Term, needed: &[Label]) -> Result<Term> {
    let (shared, rows): (Vec<Label>, Vec<Label>) = a.labels.iter().partition(|label| b.labels.contains(label));
    let (batch, summed): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| needed.contains(label));
    let columns: Vec<_> = b.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
    let start = batch.len() as i64;
    // The term as a stack of matrices, and the sizes of the axes that went into their rows and their columns.
    let matrices = |term, rows: &[Label], columns: &[Label]| {
        let x = arrange(n, term, &[&batch, rows, columns].concat())?;
        let middle = start + rows.len() as i64;
        let end = term.labels.len() as i64;
        let stack =
            n.reshape_to(x, &[n.shape_part(x, 0, start)?, n.count(x, start, middle)?, n.count(x, middle, end)?])?;
        Ok((stack, n.shape_part(x, start, middle)?, n.shape_part(x, middle, end)?))
    };
    let (left, row_sizes, _) = matrices(a, &rows, &summed)?;
    let (right, _, column_sizes) = matrices(b, &summed, &columns)?;
    let product = n.matmul(left, right)?;
    let value = n.reshape_to(product, &[n.shape_part(product, 0, start)?, row_sizes, column_sizes])?;
    Ok(Term { value, labels: [batch, rows, columns].concat() })
}

fn arrange(n: &Builder, term: &Term, labels: &[Label]) -> Result<ValueId> {
    let order: Vec<_> = labels.iter().filter_map(|label| term.labels.iter().position(|other| other == label)).collect();
    if order.is_sorted() { Ok(term.value) } else { n.transpose(term.value, order) }
}
