//! Reads FlatBuffers, the container of an MNN model. A field is asked for by its slot: its place in its table's
//! definition.
//!
//! The `flatbuffers` crate reads fields through generated or `unsafe` code alone, and only from memory.

use std::cell::Cell;

use super::store::{Span, Store};
use crate::error::{Result, ensure, error};
use crate::format::limits::MAX_STRUCTURE_BYTES;

pub struct Buffer {
    pub store: Store,
    /// What has been spent on lists and names. Any number of fields may point at one list, so the file's length is no
    /// bound.
    spent: Cell<u64>,
}

/// A table that is absent reads as one whose fields all are.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    buffer: &'a Buffer,
    start: Option<u64>,
}

impl Buffer {
    pub fn new(store: Store) -> Self {
        Self { store, spent: Cell::new(0) }
    }

    pub fn root(&self) -> Result<Table<'_>> {
        Ok(Table { buffer: self, start: Some(self.follow(0)?) })
    }

    fn follow(&self, at: u64) -> Result<u64> {
        Ok(at + u64::from(u32::from_le_bytes(self.store.read(at)?)))
    }

    /// The elements of the vector that starts at `at`. The padding after them must be there too.
    fn elements(&self, at: u64, width: u64) -> Result<Span> {
        let span = Span { start: at + 4, bytes: u64::from(u32::from_le_bytes(self.store.read(at)?)) * width };
        self.store.check(Span { bytes: span.bytes.next_multiple_of(4), ..span })?;
        Ok(span)
    }

    fn spend(&self, bytes: u64) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        let fits = self.spent.get() <= MAX_STRUCTURE_BYTES as u64;
        ensure!(fits, Unsupported, "the model's structure takes more than the limit of {MAX_STRUCTURE_BYTES} bytes");
        Ok(())
    }

    fn list<T, const N: usize>(&self, span: Span, decode: impl Fn([u8; N]) -> T) -> Result<Vec<T>> {
        self.spend(span.bytes / N as u64 * size_of::<T>() as u64)?;
        self.store.decode(span, decode)
    }

    fn string(&self, at: u64) -> Result<String> {
        let span = self.elements(at, 1)?;
        // A zero byte ends it.
        self.store.check(Span { bytes: (span.bytes + 1).next_multiple_of(4), ..span })?;
        self.spend(span.bytes)?;
        Ok(String::from_utf8_lossy(&self.store.bytes(span)?).into_owned())
    }
}

impl<'a> Table<'a> {
    pub fn is_present(&self) -> bool {
        self.start.is_some()
    }

    pub fn byte(&self, slot: u16, default: u8) -> Result<u8> {
        Ok(self.scalar(slot)?.map_or(default, u8::from_le_bytes))
    }

    /// False by default.
    pub fn flag(&self, slot: u16) -> Result<bool> {
        Ok(self.byte(slot, 0)? != 0)
    }

    /// The one of `options` that a byte numbers, the first by default.
    pub fn choice<T: Copy>(&self, slot: u16, what: &str, options: &[T]) -> Result<T> {
        let code = self.byte(slot, 0)?;
        options.get(usize::from(code)).copied().ok_or_else(|| error!(Unsupported, "{what} {code} is not supported"))
    }

    pub fn int(&self, slot: u16, default: i64) -> Result<i64> {
        Ok(self.scalar(slot)?.map_or(default, |bytes| i32::from_le_bytes(bytes).into()))
    }

    pub fn float(&self, slot: u16, default: f32) -> Result<f32> {
        Ok(self.scalar(slot)?.map_or(default, f32::from_le_bytes))
    }

    /// Where the elements of a vector lie, given the bytes of one.
    pub fn span(&self, slot: u16, width: u64) -> Result<Span> {
        self.target(slot)?.map_or(Ok(Span { start: 0, bytes: 0 }), |at| self.buffer.elements(at, width))
    }

    pub fn ints(&self, slot: u16) -> Result<Vec<i64>> {
        self.buffer.list(self.span(slot, 4)?, |bytes| i32::from_le_bytes(bytes).into())
    }

    pub fn longs(&self, slot: u16) -> Result<Vec<u64>> {
        self.buffer.list(self.span(slot, 8)?, u64::from_le_bytes)
    }

    pub fn floats(&self, slot: u16) -> Result<Vec<f32>> {
        self.buffer.list(self.span(slot, 4)?, f32::from_le_bytes)
    }

    pub fn string(&self, slot: u16) -> Result<String> {
        self.target(slot)?.map_or(Ok(String::new()), |at| self.buffer.string(at))
    }

    pub fn strings(&self, slot: u16) -> Result<Vec<String>> {
        self.each(slot, |at| self.buffer.string(at))
    }

    pub fn table(&self, slot: u16) -> Result<Self> {
        Ok(Self { start: self.target(slot)?, ..*self })
    }

    /// What `read` makes of each table in a vector.
    pub fn tables<T>(&self, slot: u16, read: impl Fn(Self) -> Result<T>) -> Result<Vec<T>> {
        self.each(slot, |at| read(Self { start: Some(at), ..*self }))
    }

    /// Visits what a vector of offsets points at.
    fn each<T>(&self, slot: u16, read: impl Fn(u64) -> Result<T>) -> Result<Vec<T>> {
        let Span { start, bytes } = self.span(slot, 4)?;
        self.buffer.spend(bytes / 4 * size_of::<T>().max(4) as u64)?;
        (start..start + bytes).step_by(4).map(|at| read(self.buffer.follow(at)?)).collect()
    }

    fn scalar<const N: usize>(&self, slot: u16) -> Result<Option<[u8; N]>> {
        self.field(slot)?.map(|at| self.buffer.store.read(at)).transpose()
    }

    fn target(&self, slot: u16) -> Result<Option<u64>> {
        self.field(slot)?.map(|at| self.buffer.follow(at)).transpose()
    }

    /// A table starts with the distance back to its directory: that one's length, the table's, and each slot's offset.
    fn field(&self, slot: u16) -> Result<Option<u64>> {
        let (Some(start), store) = (self.start, &self.buffer.store) else { return Ok(None) };
        let directory = start.checked_add_signed(-i64::from(i32::from_le_bytes(store.read(start)?)));
        let directory = directory.ok_or_else(|| error!(InvalidModel, "the table at byte {start} is corrupt"))?;
        let entry = |at: u16| store.read(directory + u64::from(at)).map(u16::from_le_bytes);
        let place = 4 + 2 * slot;
        let offset = if place < entry(0)? { entry(place)? } else { 0 };
        Ok((offset != 0).then(|| start + u64::from(offset)))
    }
}
