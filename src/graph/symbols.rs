//! Symbolic dimensions, and the little algebra that exporters' shape arithmetic needs.
//!
//! A product or a broadcast of sizes gets the same symbol each time it is formed, so `[N,12,L,64]` can be flattened to
//! `[N*12,L,64]` and back, and every layer of a network agrees on the size of its batch.

use std::collections::HashMap;

use super::fact::Dim;
use crate::collections::{CollectSmall, sort};

/// Marks a symbol that may be negative. All others are sizes.
const SIGNED: u32 = 1 << 31;
/// A size that derives from more symbols than this gets a fresh one, which bounds the work of each rule.
const MAX_TERMS: usize = 16;

/// Hands out symbols, and remembers how they derive from each other.
#[derive(Clone, Debug, Default)]
pub struct Symbols {
    count: u32,
    by_formula: HashMap<Formula, u32>,
    /// The derived symbols, in ascending order.
    derived: Vec<Derived>,
    /// Each symbol that [`Self::capped`] has made, in ascending order, with the size behind it.
    uncapped: Vec<(u32, u32)>,
}

/// The symbols in a formula are sorted, and none is a formula of the same kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Formula {
    Product(i64, Vec<u32>),
    Broadcast(Vec<u32>),
}

#[derive(Clone, Debug)]
struct Derived {
    symbol: u32,
    formula: Formula,
    /// The underived symbols in the formula. The size is 0 exactly when one of them is.
    roots: Vec<u32>,
}

impl Dim {
    /// Returns true if this is never negative.
    pub fn is_size(self) -> bool {
        match self {
            Self::Fixed(value) => value >= 0,
            Self::Symbol(symbol) => symbol & SIGNED == 0,
        }
    }
}

impl Symbols {
    /// Returns a new symbol for a size.
    pub fn fresh(&mut self) -> Dim {
        Dim::Symbol(self.next())
    }

    /// Returns a symbol for the smaller of the size `symbol` and some positive number, such as the length of a table of
    /// positions. Broadcasting the new symbol with `symbol` gives `symbol`.
    pub(crate) fn capped(&mut self, symbol: u32) -> Dim {
        let capped = self.next();
        self.uncapped.push((capped, symbol));
        Dim::Symbol(capped)
    }

    /// Returns a new symbol for an integer of which nothing is known, not even its sign.
    pub(super) fn signed(&mut self) -> Dim {
        Dim::Symbol(self.next() | SIGNED)
    }

    /// Returns the size that two axes broadcast to, or `None` if they cannot.
    pub(super) fn broadcast(&mut self, a: Dim, b: Dim) -> Option<Dim> {
        match (a, b) {
            _ if a == b => Some(a),
            (Dim::Fixed(1), other) | (other, Dim::Fixed(1)) => Some(other),
            (Dim::Fixed(_), Dim::Fixed(_)) => None,
            (fixed @ Dim::Fixed(_), _) | (_, fixed @ Dim::Fixed(_)) => Some(fixed),
            (Dim::Symbol(a), Dim::Symbol(b)) if self.is_capped(a, b) => Some(Dim::Symbol(b)),
            (Dim::Symbol(a), Dim::Symbol(b)) if self.is_capped(b, a) => Some(Dim::Symbol(a)),
            (Dim::Symbol(a), Dim::Symbol(b)) => {
                let members = |symbol| match self.formula(symbol) {
                    Some(Formula::Broadcast(members)) => members.clone(),
                    _ => vec![symbol],
                };
                Some(self.intern(Formula::Broadcast(distinct([members(a), members(b)].concat()))))
            }
        }
    }

    /// Divides the product of the sizes `above` by that of the sizes `below`. Returns `None` unless the result is a
    /// whole number whenever `below` has no 0.
    pub(crate) fn ratio(&mut self, above: &[Dim], below: &[Dim]) -> Option<Dim> {
        let (numerator, mut factors) = self.factorize(above)?;
        let (denominator, divisors) = self.factorize(below)?;
        if numerator.checked_rem(denominator)? != 0 {
            return None;
        }
        for divisor in divisors {
            factors.remove(factors.binary_search(&divisor).ok()?);
        }
        Some(match (numerator / denominator, &factors[..]) {
            (coefficient, []) | (coefficient @ 0, _) => Dim::Fixed(coefficient),
            (1, &[symbol]) => Dim::Symbol(symbol),
            (coefficient, _) => self.intern(Formula::Product(coefficient, factors)),
        })
    }

    /// Returns true if a tensor of `shape` is empty whenever the size `symbol` is 0.
    pub(super) fn is_empty_with(&self, symbol: u32, shape: &[Dim]) -> bool {
        let reaches = |root: &u32, dim: &Dim| matches!(dim, Dim::Symbol(other) if self.roots(other).contains(root));
        self.roots(&symbol).iter().all(|root| shape.iter().any(|dim| reaches(root, dim)))
    }

    /// The underived symbols in the formula of `dim`.
    pub(crate) fn origins<'a>(&'a self, dim: &'a Dim) -> impl Iterator<Item = Dim> {
        let roots = if let Dim::Symbol(symbol) = dim { self.roots(symbol) } else { &[] };
        roots.iter().copied().map(Dim::Symbol)
    }

    fn next(&mut self) -> u32 {
        self.count += 1;
        self.count
    }

    /// Returns true if `capped` is the result of [`Self::capped`] for `size`.
    fn is_capped(&self, capped: u32, size: u32) -> bool {
        self.uncapped.binary_search(&(capped, size)).is_ok()
    }

    fn derivation(&self, symbol: u32) -> Option<&Derived> {
        let index = self.derived.binary_search_by_key(&symbol, |derived| derived.symbol).ok()?;
        Some(&self.derived[index])
    }

    fn formula(&self, symbol: u32) -> Option<&Formula> {
        self.derivation(symbol).map(|derived| &derived.formula)
    }

    fn roots<'a>(&'a self, symbol: &'a u32) -> &'a [u32] {
        self.derivation(*symbol).map_or(std::slice::from_ref(symbol), |derived| &derived.roots)
    }

    /// Writes a product of sizes as a coefficient and sorted symbols.
    fn factorize(&self, sizes: &[Dim]) -> Option<(i64, Vec<u32>)> {
        let mut coefficient = 1_i64;
        let mut factors = Vec::new();
        for &size in sizes {
            match size {
                _ if !size.is_size() => return None,
                Dim::Fixed(value) => coefficient = coefficient.checked_mul(value)?,
                Dim::Symbol(symbol) => match self.formula(symbol) {
                    Some(Formula::Product(value, symbols)) => {
                        coefficient = coefficient.checked_mul(*value)?;
                        factors.extend(symbols);
                    }
                    _ => factors.push(symbol),
                },
            }
        }
        sort(&mut factors);
        Some((coefficient, factors))
    }

    fn intern(&mut self, formula: Formula) -> Dim {
        if let Some(&symbol) = self.by_formula.get(&formula) {
            return Dim::Symbol(symbol);
        }
        let (Formula::Product(_, terms) | Formula::Broadcast(terms)) = &formula;
        let roots = distinct(terms.iter().flat_map(|term| self.roots(term)).copied().collect_small());
        let symbol = self.next();
        if terms.len().max(roots.len()) <= MAX_TERMS {
            self.by_formula.insert(formula.clone(), symbol);
            self.derived.push(Derived { symbol, formula, roots });
        }
        Dim::Symbol(symbol)
    }
}

fn distinct(mut symbols: Vec<u32>) -> Vec<u32> {
    sort(&mut symbols);
    symbols.dedup();
    symbols
}
