//! Sorts that share one instance of the standard sort, which costs 2,000 lines of LLVM IR for each comparison.

use std::cmp::Ordering;

/// Sorts stably, like `slice::sort_by`.
pub fn sort_by<T>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    let swaps = sorting_swaps(items.len(), &|a, b| compare(&items[a], &items[b]));
    let mut position = 0;
    while position < swaps.len() {
        items.swap(position, swaps[position]);
        position += 1;
    }
}

/// Sorts stably, like `slice::sort_by_key`.
pub fn sort_by_key<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    sort_by(items, |a, b| key(a).cmp(&key(b)));
}

/// Sorts stably, like `slice::sort`.
pub fn sort<T: Ord>(items: &mut [T]) {
    sort_by(items, T::cmp);
}

/// Keeps the first `count` of `indices` by `compare`, sorted. Of equals, the lower index comes first.
pub fn keep_best(indices: &mut Vec<usize>, count: usize, compare: &dyn Fn(usize, usize) -> Ordering) {
    let compare = |&a: &usize, &b: &usize| compare(a, b).then(a.cmp(&b));
    if count < indices.len() {
        indices.select_nth_unstable_by(count, compare);
        indices.truncate(count);
    }
    indices.sort_unstable_by(compare);
}

/// Returns, for each position in turn, the position to swap it with. Sorted items need no swaps and no allocation.
fn sorting_swaps(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    if (1..len).all(|next| compare(next - 1, next).is_le()) {
        return Vec::new();
    }
    let mut sources = Vec::from_iter(0..len);
    keep_best(&mut sources, len, compare);
    // `places` says where each item is after the swaps so far, and `items` which item each position holds.
    let mut places = Vec::from_iter(0..len);
    let mut items = places.clone();
    for (position, source) in sources.iter_mut().enumerate() {
        *source = places[*source];
        let displaced = items[position];
        places[displaced] = *source;
        items[*source] = displaced;
    }
    sources
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sorting_agrees_with_the_standard_stable_sort() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in 0..200 {
            let mut items = Vec::from_iter((0..len).map(|position| (random.u8(..20), position)));
            let mut expected = items.clone();
            expected.sort_by_key(|item| item.0);
            sort_by_key(&mut items, |item| item.0);
            assert_eq!(items, expected);
        }
    }
}
