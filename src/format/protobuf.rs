//! The framing of protobuf, for the passes that measure a file before it is decoded.

use prost::encoding::decode_varint;

pub struct Field<'a> {
    pub tag: u64,
    /// It states its length, as a message, a string or a packed list does.
    pub is_delimited: bool,
    /// Empty for a varint.
    pub contents: &'a [u8],
}

pub enum Fault {
    /// The field runs past the end of its message.
    Overrun,
    WireType,
}

/// Takes the first field off `message`.
pub fn next_field<'a>(message: &mut &'a [u8]) -> Result<Field<'a>, Fault> {
    let mut varint = || decode_varint(message).map_err(|_| Fault::Overrun);
    let key = varint()?;
    let length = match key & 7 {
        0 => varint().map(|_| 0)?,
        1 => 8,
        2 => usize::try_from(varint()?).unwrap_or(usize::MAX),
        5 => 4,
        _ => return Err(Fault::WireType),
    };
    let contents = message.split_off(..length).ok_or(Fault::Overrun)?;
    Ok(Field { tag: key >> 3, is_delimited: key & 7 == 2, contents })
}
