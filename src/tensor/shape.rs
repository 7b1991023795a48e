//! Counts the elements of a shape, and formats shapes for messages.

use std::fmt;

use crate::error::{Result, error};

/// Returns the number of elements in `shape`. Refuses a shape whose strides or size in bytes could overflow.
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    let extent = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1)));
    let fits = extent.is_some_and(|count| count <= isize::MAX as usize / size_of::<i64>());
    fits.then(|| shape.iter().product()).ok_or_else(|| error!(InvalidInput, "shape {} is too large", Dims(shape)))
}

/// Displays a shape as `[1,3,224,224]`.
pub(crate) struct Dims<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for Dims<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[")?;
        for (axis, size) in self.0.iter().enumerate() {
            write!(f, "{}{size}", if axis == 0 { "" } else { "," })?;
        }
        f.write_str("]")
    }
}
