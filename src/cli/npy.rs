//! NumPy's files: `.npy` in and `.npz` out.
//!
//! The header is parsed here because npyz allocates whatever length a header claims, and overflows on a huge shape.

use std::io::{self, Seek, Write};

use anyhow::{Context, Result, bail, ensure};
use vkserve::{DType, Element, Tensor, f16};
use zip::write::SimpleFileOptions;

const MAGIC: &[u8] = b"\x93NUMPY";
const NATIVE_ORDER: char = if cfg!(target_endian = "big") { '>' } else { '<' };

/// An element type, as in `<f4`.
#[derive(Clone, Copy, PartialEq)]
struct NpyType {
    /// `f`, `i`, `u` or `b`.
    kind: char,
    size: usize,
}

impl NpyType {
    fn of(dtype: DType) -> Self {
        let kind = match dtype {
            DType::Bool => 'b',
            DType::U8 => 'u',
            _ if dtype.is_float() => 'f',
            _ => 'i',
        };
        Self { kind, size: dtype.size() }
    }

    /// NumPy's name for the type.
    fn name(self) -> String {
        match self.kind {
            'b' => "bool".to_owned(),
            'f' => format!("float{}", 8 * self.size),
            'i' => format!("int{}", 8 * self.size),
            _ => format!("uint{}", 8 * self.size),
        }
    }
}

/// The content of an `.npy` file, whose `data` is known to fill `shape`.
pub struct NpyArray<'a> {
    format: NpyType,
    big_endian: bool,
    fortran_order: bool,
    shape: Vec<usize>,
    data: &'a [u8],
}

impl<'a> NpyArray<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self> {
        ensure!(!file.starts_with(b"PK"), "this is an .npz archive; save the one array with numpy.save");
        let (header, data) = match file.strip_prefix(MAGIC).context("this is not an .npy file")? {
            &[1, _, a, b, ref rest @ ..] => rest.split_at_checked(u16::from_le_bytes([a, b]).into()),
            &[2 | 3, _, a, b, c, d, ref rest @ ..] => rest.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize),
            [version @ (0 | 4..), ..] => bail!("version {version} of the .npy format is not supported"),
            _ => None,
        }
        .context("the file ends inside its header")?;

        // A Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (1, 3), }
        let header = String::from_utf8_lossy(header).replace(char::is_whitespace, "").replace('"', "'");
        let field = |start: &str, end: &[char]| Some(header.split_once(start)?.1.split_once(end)?.0);
        let descr = field("'descr':'", &['\'']).context("the array does not hold plain numbers")?;
        let fortran_order = match field("'fortran_order':", &[',', '}']) {
            Some(order @ ("True" | "False")) => order == "True",
            _ => bail!("the header has no valid fortran_order"),
        };
        let sizes = |tuple: &str| tuple.split_terminator(',').map(|size| size.parse().ok()).collect();
        let shape: Vec<usize> = field("'shape':(", &[')']).and_then(sizes).context("the header has no valid shape")?;

        let (kind, size) = match descr.trim_start_matches(['<', '>', '|', '=']).as_bytes() {
            &([kind @ b'f', size @ (b'2' | b'4' | b'8')]
            | [kind @ (b'i' | b'u'), size @ (b'1' | b'2' | b'4' | b'8')]
            | [kind @ b'b', size @ b'1']) => (char::from(kind), usize::from(size - b'0')),
            _ => bail!("the array has type {descr:.20}; it must hold floats, integers or booleans of up to 64 bits"),
        };
        let big_endian = descr.starts_with('>') || (NATIVE_ORDER == '>' && !descr.starts_with('<'));
        let format = NpyType { kind, size };
        let needed = shape.iter().try_fold(size, |bytes, &axis| bytes.checked_mul(axis));
        let name = format.name();
        let found = data.len();
        ensure!(needed == Some(found), "the header says {name} of shape {shape:?}, but {found} bytes follow it");
        Ok(Self { format, big_endian, fortran_order, shape, data })
    }

    /// Converts between floats of any width, and between integers and booleans where every value fits. Integers are not
    /// converted to floats, because bytes given to a float input are usually an image that has not been scaled yet.
    pub fn to_tensor(&self, dtype: DType) -> Result<Tensor> {
        let given = self.format;
        let wanted = NpyType::of(dtype);
        if given == wanted && !self.fortran_order && self.big_endian == (NATIVE_ORDER == '>') {
            return Ok(Tensor::from_bytes(dtype, self.shape.clone(), self.data)?);
        }
        let from = given.name();
        let to = wanted.name();
        let related = (given.kind == 'f') == (wanted.kind == 'f');
        ensure!(related, "the array holds {from} and the model expects {to}; if that is meant, use .astype(\"{to}\")");

        let fits = |before: f64, after: f64| after.is_finite() || !before.is_finite();
        let bit = |value| (value == 0 || value == 1).then_some(value == 1);
        let floats = self.words().map(|word| self.float(word));
        let integers = self.words().map(|word| self.integer(word));
        match dtype {
            DType::F32 => self.collect(floats, |x| Some(x as f32).filter(|&y| fits(x, y.into()))),
            DType::F16 => self.collect(floats, |x| Some(f16::from_f64(x)).filter(|&y| fits(x, y.into()))),
            DType::F64 => self.collect(floats, Some),
            DType::I64 => self.collect(integers, |x| i64::try_from(x).ok()),
            DType::I32 => self.collect(integers, |x| i32::try_from(x).ok()),
            DType::I8 => self.collect(integers, |x| i8::try_from(x).ok()),
            DType::U8 => self.collect(integers, |x| u8::try_from(x).ok()),
            DType::Bool => self.collect(integers, bit),
            _ => bail!("the array holds {from} and the model expects {dtype}"),
        }
    }

    fn collect<V: Copy + std::fmt::Debug, T: Element>(
        &self,
        values: impl Iterator<Item = V>,
        convert: impl Fn(V) -> Option<T>,
    ) -> Result<Tensor> {
        let converted = values.enumerate().map(|(index, value)| {
            convert(value).with_context(|| format!("element {index} is {value:?}, which does not fit in {}", T::DTYPE))
        });
        Ok(Tensor::new(self.shape.clone(), converted.collect::<Result<_>>()?)?)
    }

    /// Each element's bits, in row-major order.
    fn words(&self) -> impl Iterator<Item = u64> {
        let size = self.format.size;
        // Axes of size 1 do not affect the order, and a header could list thousands.
        let axes: Vec<usize> = self.shape.iter().rev().copied().filter(|&axis| axis > 1).collect();
        (0..self.data.len() / size).map(move |index| {
            let reversed = || axes.iter().fold((index, 0), |(rest, at), axis| (rest / axis, at * axis + rest % axis)).1;
            let bytes = self.data[if self.fortran_order { reversed() } else { index } * size..][..size].iter();
            let append = |word: u64, &byte| word << 8 | u64::from(byte);
            if self.big_endian { bytes.fold(0, append) } else { bytes.rfold(0, append) }
        })
    }

    fn float(&self, word: u64) -> f64 {
        match self.format.size {
            2 => f16::from_bits(word as u16).into(),
            4 => f32::from_bits(word as u32).into(),
            _ => f64::from_bits(word),
        }
    }

    fn integer(&self, word: u64) -> i128 {
        let unused = 64 - 8 * self.format.size;
        if self.format.kind == 'i' { ((word << unused) as i64 >> unused).into() } else { word.into() }
    }
}

/// Writes what `numpy.savez` would.
pub fn write_archive<'a>(
    file: impl Write + Seek,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> io::Result<()> {
    let mut archive = zip::ZipWriter::new(file);
    let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored).large_file(true);
    for (name, tensor) in arrays {
        archive.start_file(format!("{name}.npy"), options)?;
        write_array(&mut archive, tensor)?;
    }
    archive.finish()?.flush()
}

/// Writes an `.npy` file.
pub fn write_array(mut file: impl Write, tensor: &Tensor) -> io::Result<()> {
    let NpyType { kind, size } = NpyType::of(tensor.dtype());
    let order = if size == 1 { '|' } else { NATIVE_ORDER };
    let shape: String = tensor.shape().iter().map(|axis| format!("{axis}, ")).collect();
    let header = format!("{{'descr': '{order}{kind}{size}', 'fortran_order': False, 'shape': ({shape})}}");
    // Padded so that the data starts at a multiple of 64 bytes.
    let preamble = MAGIC.len() + 4;
    let length = (preamble + header.len() + 1).next_multiple_of(64) - preamble;
    file.write_all(&[MAGIC, &[1, 0], &u16::try_from(length).map_err(io::Error::other)?.to_le_bytes()].concat())?;
    writeln!(file, "{header:<0$}", length - 1)?;
    file.write_all(tensor.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
        let header = format!("{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}, }}  \n");
        [MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data].concat()
    }

    fn read(file: &[u8], dtype: DType) -> Result<Tensor, String> {
        NpyArray::parse(file).and_then(|array| array.to_tensor(dtype)).map_err(|error| error.to_string())
    }

    fn read_scalar(descr: &str, data: &[u8], dtype: DType) -> Result<Tensor, String> {
        read(&file(&format!("'{descr}'"), "False", "()", data), dtype)
    }

    #[test]
    fn fortran_order_becomes_row_major() {
        let stored = [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11];
        let expected = Tensor::new([2, 3, 1, 2], (0..12).collect::<Vec<u8>>()).unwrap();
        assert_eq!(read(&file("'|u1'", "True", "(2, 3, 1, 2)", &stored), DType::U8), Ok(expected));
        assert_eq!(read(&file("'<f8'", "True", "(0, 3)", &[]), DType::F32).unwrap().shape(), [0, 3]);
    }

    #[test]
    fn widths_and_byte_orders_are_converted() {
        assert_eq!(read_scalar(">f4", &1.5_f32.to_be_bytes(), DType::F32), Ok(Tensor::scalar(1.5_f32)));
        assert_eq!(read_scalar("<f8", &0.1_f64.to_le_bytes(), DType::F32), Ok(Tensor::scalar(0.1_f32)));
        assert_eq!(read_scalar("<f2", &f16::NEG_ONE.to_le_bytes(), DType::F32), Ok(Tensor::scalar(-1_f32)));
        assert_eq!(read_scalar("<f4", &f32::INFINITY.to_le_bytes(), DType::F16), Ok(Tensor::scalar(f16::INFINITY)));
        assert_eq!(read_scalar(">i2", &(-300_i16).to_be_bytes(), DType::I64), Ok(Tensor::scalar(-300_i64)));
        assert_eq!(read_scalar("|u1", &[200], DType::I32), Ok(Tensor::scalar(200)));
        assert_eq!(read_scalar("|b1", &[1], DType::I64), Ok(Tensor::scalar(1_i64)));
        assert_eq!(read_scalar("<i8", &1_i64.to_le_bytes(), DType::Bool), Ok(Tensor::scalar(true)));
    }

    #[test]
    fn what_cannot_be_read_is_refused_with_the_cause() {
        let huge = format!("({0}, {0})", u64::MAX);
        let cases = [
            (read_scalar("<f8", &1e300_f64.to_le_bytes(), DType::F32), "element 0 is 1e300, which does not fit in f32"),
            (read_scalar("<u8", &[255; 8], DType::I64), "18446744073709551615, which does not fit in i64"),
            (read_scalar("|i1", &[2], DType::Bool), "does not fit in bool"),
            (read_scalar("|u1", &[7], DType::F32), "holds uint8 and the model expects float32"),
            (read_scalar("<f4", &[0; 4], DType::I64), ".astype(\"int64\")"),
            (read_scalar("|O", &[0; 8], DType::F32), "has type |O"),
            (read_scalar("<c8", &[0; 8], DType::F32), "has type <c8"),
            (read_scalar("<f4", &[0; 5], DType::F32), "but 5 bytes follow it"),
            (read(&file("[('a', '<f4')]", "False", "()", &[0; 4]), DType::F32), "plain numbers"),
            (read(&file("'<f4'", "False", "(17592186044416,)", &[0; 4]), DType::F32), "but 4 bytes follow it"),
            (read(&file("'<f4'", "False", &huge, &[0; 4]), DType::F32), "but 4 bytes follow it"),
            (read(&file("'<f4'", "False", "(-1,)", &[]), DType::F32), "no valid shape"),
            (read(&file("'<f4'", "0", "()", &[0; 4]), DType::F32), "no valid fortran_order"),
            (read(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", DType::F32), "ends inside its header"),
            (read(b"\x93NUMPY\x09\x00", DType::F32), "version 9"),
            (read(b"PK\x03\x04", DType::F32), ".npz archive"),
            (read(b"", DType::F32), "not an .npy file"),
        ];
        for (result, cause) in cases {
            assert!(result.as_ref().is_err_and(|message| message.contains(cause)), "{result:?} lacks {cause:?}");
        }
    }

    #[test]
    fn a_file_cut_anywhere_is_refused() {
        let whole = file("'<f4'", "False", "(2,)", &[0; 8]);
        assert!(read(&whole, DType::F32).is_ok());
        assert!((0..whole.len()).all(|length| read(&whole[..length], DType::F32).is_err()));
    }

    #[test]
    fn another_reader_finds_what_was_written() {
        fn check<T: Element + npyz::Deserialize>(shape: &[usize], values: Vec<T>) {
            let mut written = io::Cursor::new(Vec::new());
            write_archive(&mut written, [("/a/b", &Tensor::new(shape, values.clone()).unwrap())]).unwrap();
            let mut archive = zip::ZipArchive::new(written).unwrap();
            let array = npyz::NpyFile::new(archive.by_name("/a/b.npy").unwrap()).unwrap();
            assert_eq!(array.shape().iter().map(|&axis| axis as usize).collect::<Vec<_>>(), shape);
            assert_eq!(array.into_vec::<T>().unwrap(), values);
        }
        check(&[], vec![1.5_f32]);
        check(&[1], vec![f16::PI]);
        check(&[2, 1], vec![-1_i64, 2]);
        check(&[0, 2], Vec::<i32>::new());
        check(&[1], vec![-1_i8]);
        check(&[1], vec![255_u8]);
        check(&[2], vec![true, false]);
    }
}
