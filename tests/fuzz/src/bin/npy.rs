//! An input is an `.npy` file. Whatever is read from it must survive being written and read again.
#![no_main]

#[path = "../../../../src/cli/npy.rs"]
mod npy;

use std::io::{Cursor, Read};

use vkserve::{DType, Tensor};

fn written(tensor: &Tensor) -> Vec<u8> {
    let mut archive = Cursor::new(Vec::new());
    let mut file = Vec::new();
    npy::write_archive(&mut archive, [("x", tensor)]).unwrap();
    zip::ZipArchive::new(archive).unwrap().by_name("x.npy").unwrap().read_to_end(&mut file).unwrap();
    file
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(array) = npy::NpyArray::parse(input) else { return };
    for dtype in [DType::F32, DType::F16, DType::I64, DType::I32, DType::I8, DType::U8, DType::Bool] {
        if let Ok(tensor) = array.to_tensor(dtype) {
            let again = npy::NpyArray::parse(&written(&tensor)).unwrap().to_tensor(dtype).unwrap();
            assert_eq!((again.shape(), again.as_bytes()), (tensor.shape(), tensor.as_bytes()));
        }
    }
});
