//! `collect` as a plain loop. The standard one costs 300 to 1,000 lines of LLVM IR for each type of iterator.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::Hash;

/// Adds [`collect_small`](Self::collect_small) to every iterator.
pub trait CollectSmall: Iterator + Sized {
    /// Does what `collect` does, with a plain loop that neither reserves memory ahead nor vectorises.
    fn collect_small<C: FromItems<Self::Item>>(self) -> C {
        C::from_items(self)
    }
}

impl<I: Iterator> CollectSmall for I {}

/// The counterpart of `FromIterator` for [`CollectSmall`].
pub trait FromItems<T> {
    fn from_items(items: impl Iterator<Item = T>) -> Self;
}

impl<T> FromItems<T> for Vec<T> {
    fn from_items(items: impl Iterator<Item = T>) -> Self {
        let mut list = Self::new();
        for item in items {
            list.push(item);
        }
        list
    }
}

impl<T, E> FromItems<Result<T, E>> for Result<Vec<T>, E> {
    fn from_items(items: impl Iterator<Item = Result<T, E>>) -> Self {
        let mut list = Vec::new();
        for item in items {
            match item {
                Ok(value) => list.push(value),
                Err(error) => return Err(error),
            }
        }
        Ok(list)
    }
}

impl<T> FromItems<Option<T>> for Option<Vec<T>> {
    fn from_items(items: impl Iterator<Item = Option<T>>) -> Self {
        let mut list = Vec::new();
        for item in items {
            list.push(item?);
        }
        Some(list)
    }
}

impl<K: Eq + Hash, V> FromItems<(K, V)> for HashMap<K, V> {
    fn from_items(items: impl Iterator<Item = (K, V)>) -> Self {
        let mut map = Self::new();
        for (key, value) in items {
            map.insert(key, value);
        }
        map
    }
}

impl<K: Ord, V> FromItems<(K, V)> for BTreeMap<K, V> {
    fn from_items(items: impl Iterator<Item = (K, V)>) -> Self {
        let mut map = Self::new();
        for (key, value) in items {
            map.insert(key, value);
        }
        map
    }
}

impl<T: Eq + Hash> FromItems<T> for HashSet<T> {
    fn from_items(items: impl Iterator<Item = T>) -> Self {
        let mut set = Self::new();
        for item in items {
            set.insert(item);
        }
        set
    }
}

impl<T: Ord> FromItems<T> for BTreeSet<T> {
    fn from_items(items: impl Iterator<Item = T>) -> Self {
        let mut set = Self::new();
        for item in items {
            set.insert(item);
        }
        set
    }
}
