//! The free list of one interpreter: its spare buffers, its bytes in use, and its charge to the budget.

use std::any::Any;

use crate::backend::Charge;
use crate::cpu::number::Scalar;
use crate::error::{Result, error};
use crate::process::discard;
use crate::tensor::DType;

pub const MAX_SPARES: usize = 256;
const MAX_SPARE_BYTES: u64 = 512 << 20;
/// A spare is reused only for a buffer that is at most this many times smaller.
const MAX_OVERSIZE: u64 = 4;

/// A `Vec` of any element type.
trait Elements: Any + Send {
    fn discard(self: Box<Self>);
}

impl<T: Copy + Send + 'static> Elements for Vec<T> {
    fn discard(self: Box<Self>) {
        discard(*self);
    }
}

/// A buffer that is waiting to be reused.
pub struct Spare {
    dtype: DType,
    values: Box<dyn Elements>,
    bytes: u64,
    used_in_this_run: bool,
}

impl Spare {
    pub fn new<T: Scalar>(values: Vec<T>) -> Self {
        let bytes = size_of_val(&values[..]) as u64;
        Self { dtype: T::DTYPE, values: Box::new(values), bytes, used_in_this_run: true }
    }

    pub fn into_vec<T: Scalar>(self) -> Result<Vec<T>> {
        let values = (self.values as Box<dyn Any>).downcast();
        values.map(|values| *values).map_err(|_| error!(Internal, "a spare buffer has another type"))
    }
}

/// The charge always covers the reservation, and the bytes in use together with the spares.
pub struct BufferPool {
    pub charge: Charge,
    /// The oldest spare comes first.
    spares: Vec<Spare>,
    spare_bytes: u64,
    used_bytes: u64,
    /// The bytes that the buffers in use were asked to hold. A reused buffer may be larger.
    pub needed_bytes: u64,
    /// The bytes that were set aside for the current run.
    pub reserved_bytes: u64,
    /// If true, a spare is reused only at its own size, so that the run takes no more than it needs.
    pub exact: bool,
    /// A lower bound on the bytes that the current run needs, set if the run has run out of budget.
    pub shortage: Option<u64>,
}

impl BufferPool {
    pub fn new(charge: Charge) -> Self {
        Self {
            charge,
            spares: Vec::new(),
            spare_bytes: 0,
            used_bytes: 0,
            needed_bytes: 0,
            reserved_bytes: 0,
            exact: false,
            shortage: None,
        }
    }

    /// Takes the smallest spare that holds `bytes` without being far too large. Among equals it takes the latest, which
    /// is still in cache.
    pub fn take_spare(&mut self, dtype: DType, bytes: u64) -> Option<Spare> {
        let sizes = bytes..=if self.exact { bytes } else { bytes.saturating_mul(MAX_OVERSIZE) };
        let fits = |spare: &Spare| sizes.contains(&spare.bytes) && spare.dtype == dtype;
        let fitting = self.spares.iter().enumerate().rev().filter(|(_, spare)| fits(spare));
        let (index, _) = fitting.min_by_key(|(_, spare)| spare.bytes)?;
        let spare = self.remove(index);
        self.used_bytes += spare.bytes;
        self.needed_bytes += bytes;
        Some(spare)
    }

    /// Counts `bytes` as in use, and frees spares for that if the budget is full. The error is the number of bytes
    /// missing.
    pub fn add_used(&mut self, bytes: u64) -> Result<(), u64> {
        while self.missing(bytes) > 0 && !self.charge.grow(self.missing(bytes)) {
            if self.spares.is_empty() {
                // Any slack could be taken away before the caller has found the rest.
                self.shrink_charge();
                return Err(self.missing(bytes));
            }
            self.remove(0).values.discard();
        }
        self.used_bytes += bytes;
        self.needed_bytes += bytes;
        Ok(())
    }

    /// Counts `bytes` as no longer in use. The budget stays charged for them until the run ends.
    pub fn remove_used(&mut self, bytes: u64) {
        self.used_bytes -= bytes;
        self.needed_bytes -= bytes;
    }

    /// Takes back a buffer that was asked to hold `needed_bytes`.
    pub fn recycle(&mut self, spare: Spare, needed_bytes: u64) {
        // A buffer of weights outlives its run, and has not been counted since that ended.
        self.used_bytes = self.used_bytes.saturating_sub(spare.bytes);
        self.needed_bytes = self.needed_bytes.saturating_sub(needed_bytes);
        if spare.bytes > MAX_SPARE_BYTES {
            return;
        }
        self.spare_bytes += spare.bytes;
        self.spares.push(spare);
        while self.spares.len() > MAX_SPARES || self.spare_bytes > MAX_SPARE_BYTES {
            self.remove(0);
        }
    }

    /// Frees the spares that the run had no use for, so that one huge request is not paid for ever after.
    pub fn end_run(&mut self) {
        self.reserved_bytes = 0;
        // Any buffer still in use holds weights that a node has rearranged and keeps.
        self.used_bytes = 0;
        self.needed_bytes = 0;
        self.spares.retain_mut(|spare| std::mem::take(&mut spare.used_in_this_run));
        self.spare_bytes = self.spares.iter().map(|spare| spare.bytes).sum();
    }

    /// Gives the pages of all spares back to the system.
    pub fn discard_spares(&mut self) {
        for spare in self.spares.drain(..) {
            spare.values.discard();
        }
        self.spare_bytes = 0;
    }

    /// Lowers the charge to what it must cover, and returns the bytes by which it fell.
    pub fn shrink_charge(&mut self) -> u64 {
        let excess = self.charge.bytes().saturating_sub(self.reserved_bytes.max(self.used_bytes + self.spare_bytes));
        if excess > 0 {
            drop(self.charge.split_off(excess));
        }
        excess
    }

    /// Returns by how much the charge falls short of covering `bytes` more.
    fn missing(&self, bytes: u64) -> u64 {
        (self.used_bytes + self.spare_bytes).saturating_add(bytes).saturating_sub(self.charge.bytes())
    }

    fn remove(&mut self, index: usize) -> Spare {
        let spare = self.spares.remove(index);
        self.spare_bytes -= spare.bytes;
        spare
    }
}
