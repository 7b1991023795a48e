//! Splits protobuf's wire format into fields, for the passes that measure a file before it is decoded.

use prost::encoding::decode_varint;

pub struct WireField<'a> {
    pub tag: u64,
    /// Set for a length-delimited field: a message, a string or a packed list.
    pub is_delimited: bool,
    /// Empty for a varint.
    pub contents: &'a [u8],
}

pub enum WireError {
    /// The field runs past the end of its message.
    Overrun,
    UnknownWireType,
}

/// Takes the first field off `message`.
pub fn next_field<'a>(message: &mut &'a [u8]) -> Result<WireField<'a>, WireError> {
    let mut varint = || decode_varint(message).map_err(|_| WireError::Overrun);
    let key = varint()?;
    let length = match key & 7 {
        0 => varint().map(|_| 0)?,
        1 => 8,
        2 => usize::try_from(varint()?).unwrap_or(usize::MAX),
        5 => 4,
        _ => return Err(WireError::UnknownWireType),
    };
    let contents = message.split_off(..length).ok_or(WireError::Overrun)?;
    Ok(WireField { tag: key >> 3, is_delimited: key & 7 == 2, contents })
}
