//! A bounds-checked FlatBuffers reader. A field is addressed by its slot, which is its position in the table's schema.
//!
//! The `flatbuffers` crate is not used, because it reads only from memory, and only through generated or `unsafe` code.

use std::cell::Cell;

use super::byte_source::{ByteRange, ByteSource};
use crate::error::{Result, ensure, error};
use crate::format::limits::MAX_STRUCTURE_BYTES;

pub struct FlatBuffer {
    pub source: ByteSource,
    /// The bytes of lists and strings decoded so far. Many fields may point at one list, so the file's length is no
    /// bound.
    spent: Cell<u64>,
}

/// A FlatBuffers table. In an absent table every field has its default.
#[derive(Clone, Copy)]
pub struct FlatTable<'a> {
    buffer: &'a FlatBuffer,
    start: Option<u64>,
}

impl FlatBuffer {
    pub fn new(source: ByteSource) -> Self {
        Self { source, spent: Cell::new(0) }
    }

    pub fn root(&self) -> Result<FlatTable<'_>> {
        Ok(FlatTable { buffer: self, start: Some(self.follow(0)?) })
    }

    fn follow(&self, at: u64) -> Result<u64> {
        Ok(at + u64::from(u32::from_le_bytes(self.source.read(at)?)))
    }

    /// The elements of the vector that starts at `at`. The file must also hold the padding after the elements.
    fn elements(&self, at: u64, width: u64) -> Result<ByteRange> {
        let span = ByteRange { start: at + 4, bytes: u64::from(u32::from_le_bytes(self.source.read(at)?)) * width };
        self.source.check(ByteRange { bytes: span.bytes.next_multiple_of(4), ..span })?;
        Ok(span)
    }

    /// Counts `bytes` of decoded structure against the limit.
    pub fn spend(&self, bytes: u64) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        let fits = self.spent.get() <= MAX_STRUCTURE_BYTES as u64;
        ensure!(fits, Unsupported, "the model's structure takes more than the limit of {MAX_STRUCTURE_BYTES} bytes");
        Ok(())
    }

    fn list<T, const N: usize>(&self, span: ByteRange, decode: impl Fn([u8; N]) -> T) -> Result<Vec<T>> {
        self.spend(span.bytes / N as u64 * size_of::<T>() as u64)?;
        self.source.decode(span, decode)
    }

    fn string(&self, at: u64) -> Result<String> {
        let span = self.elements(at, 1)?;
        // A string ends with a zero byte.
        self.source.check(ByteRange { bytes: (span.bytes + 1).next_multiple_of(4), ..span })?;
        self.spend(span.bytes)?;
        Ok(String::from_utf8_lossy(&self.source.bytes(span)?).into_owned())
    }
}

impl<'a> FlatTable<'a> {
    pub fn is_present(&self) -> bool {
        self.start.is_some()
    }

    pub fn byte(&self, slot: u16, default: u8) -> Result<u8> {
        Ok(self.scalar(slot)?.map_or(default, u8::from_le_bytes))
    }

    /// A boolean, which is false by default.
    pub fn flag(&self, slot: u16) -> Result<bool> {
        Ok(self.byte(slot, 0)? != 0)
    }

    /// The entry of `options` that a byte field selects, by default the first.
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

    /// The byte range of a vector whose elements have `width` bytes.
    pub fn span(&self, slot: u16, width: u64) -> Result<ByteRange> {
        self.target(slot)?.map_or(Ok(ByteRange { start: 0, bytes: 0 }), |at| self.buffer.elements(at, width))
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

    /// Applies `read` to each table in a vector.
    pub fn tables<T>(&self, slot: u16, read: impl Fn(Self) -> Result<T>) -> Result<Vec<T>> {
        self.each(slot, |at| read(Self { start: Some(at), ..*self }))
    }

    /// Applies `read` to the target of each offset in a vector.
    fn each<T>(&self, slot: u16, read: impl Fn(u64) -> Result<T>) -> Result<Vec<T>> {
        let ByteRange { start, bytes } = self.span(slot, 4)?;
        self.buffer.spend(bytes / 4 * size_of::<T>().max(4) as u64)?;
        let mut items = Vec::new();
        for index in 0..bytes / 4 {
            items.push(read(self.buffer.follow(start + 4 * index)?)?);
        }
        Ok(items)
    }

    fn scalar<const N: usize>(&self, slot: u16) -> Result<Option<[u8; N]>> {
        self.field(slot)?.map(|at| self.buffer.source.read(at)).transpose()
    }

    fn target(&self, slot: u16) -> Result<Option<u64>> {
        self.field(slot)?.map(|at| self.buffer.follow(at)).transpose()
    }

    /// The position of a field. A table starts with the distance back to its vtable, which holds the vtable's length,
    /// the table's length, and then the offset of each slot.
    fn field(&self, slot: u16) -> Result<Option<u64>> {
        let Some(start) = self.start else { return Ok(None) };
        let source = &self.buffer.source;
        let distance = i32::from_le_bytes(source.read(start)?);
        let vtable = start.checked_add_signed(-i64::from(distance));
        let vtable = vtable.ok_or_else(|| error!(InvalidModel, "the table at byte {start} is corrupt"))?;
        let entry = |at: u16| source.read(vtable + u64::from(at)).map(u16::from_le_bytes);
        let entry_offset = 4 + 2 * slot;
        let offset = if entry_offset < entry(0)? { entry(entry_offset)? } else { 0 };
        Ok((offset != 0).then(|| start + u64::from(offset)))
    }
}
