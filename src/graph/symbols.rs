//! Symbols for integers that only a request fixes, and the little algebra that exporters' shape arithmetic needs.
//!
//! A product or a broadcast of sizes gets the same symbol each time it is formed, so `[N,12,L,64]` can be flattened to
//! `[N*12,L,64]` and back, and every layer of a network agrees on the size of its batch.

use std::collections::BTreeMap;

use super::Dim;
use crate::collections::{CollectSmall, sort};

/// Marks a symbol that may be negative. All others are sizes.
const SIGNED: u32 = 1 << 31;
/// A size that derives from more symbols than this gets a fresh one, which bounds the work of each rule.
const MAX_TERMS: usize = 16;

/// Hands out symbols, and remembers how they derive from each other.
#[derive(Clone, Debug, Default)]
pub struct Symbols {
    count: u32,
    by_formula: BTreeMap<Formula, u32>,
    derived: BTreeMap<u32, Derived>,
    /// The size behind each symbol that [`Self::capped`] has made.
    uncapped: BTreeMap<u32, u32>,
}

/// The symbols in a formula are sorted, and none is a formula of the same kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Formula {
    Product(i64, Vec<u32>),
    Broadcast(Vec<u32>),
}

#[derive(Clone, Debug)]
struct Derived {
    formula: Formula,
    /// The underived symbols behind it. It is 0 exactly when one of them is.
    roots: Vec<u32>,
}

impl Dim {
    /// Whether this is never negative.
    pub fn is_size(self) -> bool {
        match self {
            Self::Fixed(value) => value >= 0,
            Self::Symbol(symbol) => symbol & SIGNED == 0,
        }
    }
}

impl Symbols {
    /// A size that equals no earlier one.
    pub fn fresh(&mut self) -> Dim {
        Dim::Symbol(self.next())
    }

    /// The smaller of the size `symbol` and some positive number, such as the length of a table of positions. It
    /// broadcasts with that size to that size.
    pub(crate) fn capped(&mut self, symbol: u32) -> Dim {
        let capped = self.next();
        self.uncapped.insert(capped, symbol);
        Dim::Symbol(capped)
    }

    /// An integer of which nothing is known, not even its sign.
    pub(super) fn signed(&mut self) -> Dim {
        Dim::Symbol(self.next() | SIGNED)
    }

    /// What two axes broadcast to. `None` if they cannot.
    pub(super) fn broadcast(&mut self, a: Dim, b: Dim) -> Option<Dim> {
        match (a, b) {
            _ if a == b => Some(a),
            (Dim::Fixed(1), other) | (other, Dim::Fixed(1)) => Some(other),
            (Dim::Fixed(_), Dim::Fixed(_)) => None,
            (fixed @ Dim::Fixed(_), _) | (_, fixed @ Dim::Fixed(_)) => Some(fixed),
            (Dim::Symbol(a), Dim::Symbol(b)) if self.uncapped.get(&a) == Some(&b) => Some(Dim::Symbol(b)),
            (Dim::Symbol(a), Dim::Symbol(b)) if self.uncapped.get(&b) == Some(&a) => Some(Dim::Symbol(a)),
            (Dim::Symbol(a), Dim::Symbol(b)) => {
                let members = |symbol| match self.formula(symbol) {
                    Some(Formula::Broadcast(members)) => members.clone(),
                    _ => vec![symbol],
                };
                Some(self.intern(Formula::Broadcast(distinct([members(a), members(b)].concat()))))
            }
        }
    }

    /// The product of the sizes `above` over the product of the sizes `below`, if that is a whole number whenever
    /// `below` has no 0.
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

    /// Whether a tensor of `shape` is empty whenever the size `symbol` is 0.
    pub(super) fn empties(&self, symbol: u32, shape: &[Dim]) -> bool {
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

    fn formula(&self, symbol: u32) -> Option<&Formula> {
        self.derived.get(&symbol).map(|derived| &derived.formula)
    }

    fn roots<'a>(&'a self, symbol: &'a u32) -> &'a [u32] {
        self.derived.get(symbol).map_or(std::slice::from_ref(symbol), |derived| &derived.roots)
    }

    /// A product of sizes as a coefficient and sorted symbols.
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
            self.derived.insert(symbol, Derived { formula, roots });
        }
        Dim::Symbol(symbol)
    }
}

fn distinct(mut symbols: Vec<u32>) -> Vec<u32> {
    sort(&mut symbols);
    symbols.dedup();
    symbols
}
