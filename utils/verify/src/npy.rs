//! Tensors as NumPy files: C order, logical shape, no padded channels.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use cudnn::DataType;
use npyz::{AutoSerialize, Deserialize, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};

use crate::layout::coordinates;
use crate::storage::Storage;

/// Writes one tensor. NumPy has no bf16 or f8, so they become f32.
pub fn write(path: &Path, storage: &Storage, values: &[f64]) -> Result<(), files::Error> {
    fn encode<T: AutoSerialize>(
        dims: &[u64],
        values: &[f64],
        convert: fn(f64) -> T,
    ) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut writer =
            WriteOptions::new().default_dtype().shape(dims).writer(&mut bytes).begin_nd()?;
        writer.extend(values.iter().copied().map(convert))?;
        writer.finish()?;
        Ok(bytes)
    }
    let dims = &storage.dims;
    let bytes = match storage.dtype() {
        DataType::F64 => encode(dims, values, |value| value),
        DataType::F16 => {
            encode(dims, values, |value| half::f16::from_f64(DataType::F16.round(value)))
        }
        DataType::I8 => encode(dims, values, |value| value as i8),
        DataType::U8 | DataType::ByteBool => encode(dims, values, |value| value as u8),
        DataType::I32 => encode(dims, values, |value| value as i32),
        DataType::U32 | DataType::I64 => encode(dims, values, |value| value as i64),
        _ => encode(dims, values, |value| value as f32),
    };
    files::write(path, bytes.map_err(|cause| files::Error::new(path, cause))?)
}

/// Reads one tensor, rounded to its type, and counts the values that lost their meaning to that:
/// those that became zero, and in an integer type all that changed.
pub fn read(path: &Path, storage: &Storage) -> Result<(Vec<f64>, usize), files::Error> {
    read_rounded(path, storage).map_err(|cause| files::Error::new(path, cause))
}

fn read_rounded(path: &Path, storage: &Storage) -> io::Result<(Vec<f64>, usize)> {
    let (dims, dtype) = (&storage.dims, storage.dtype());
    let file = NpyFile::new(BufReader::new(File::open(path)?))
        .map_err(|cause| io::Error::other(format!("not an NPY file ({cause})")))?;
    if file.shape() != dims {
        let found = file.shape();
        return Err(io::Error::other(format!("its shape is {found:?}, and must be {dims:?}")));
    }
    let is_fortran = file.order() == Order::Fortran;
    let mut values = read_numbers(file)?;
    if is_fortran {
        let reversed: Vec<usize> = dims.iter().rev().map(|&size| size as usize).collect();
        let array = ndarray::ArrayD::from_shape_vec(reversed, values).map_err(io::Error::other)?;
        values = array.t().iter().copied().collect();
    }
    let mut lost = 0;
    for (index, value) in values.iter_mut().enumerate() {
        let rounded = dtype.round(*value);
        // i8 and f8 saturate, which would hide a value that is far out of range.
        let saturated = (rounded - *value).abs() > (dtype.roundoff() * value.abs()).max(0.5);
        if !value.is_finite() || !rounded.is_finite() || saturated {
            let at = coordinates(index as u64, dims);
            return Err(io::Error::other(format!(
                "the value {value} at {at:?} is not a finite {dtype}"
            )));
        }
        lost += usize::from(rounded != *value && (rounded == 0.0 || dtype.roundoff() == 0.0));
        *value = rounded;
    }
    Ok((values, lost))
}

fn read_numbers(file: NpyFile<impl io::Read>) -> io::Result<Vec<f64>> {
    fn all<T: Deserialize>(
        file: NpyFile<impl io::Read>,
        convert: fn(T) -> f64,
    ) -> io::Result<Vec<f64>> {
        let values = file.data::<T>().map_err(io::Error::other)?.map(|value| value.map(convert));
        values
            .collect::<io::Result<_>>()
            .map_err(|cause| io::Error::other(format!("it is cut short ({cause})")))
    }
    let kind = match file.dtype() {
        npyz::DType::Plain(plain) => Some((plain.type_char(), plain.size_field())),
        _ => None,
    };
    match kind {
        Some((TypeChar::Float, 8)) => all::<f64>(file, f64::from),
        Some((TypeChar::Float, 4)) => all::<f32>(file, f64::from),
        Some((TypeChar::Float, 2)) => all::<half::f16>(file, f64::from),
        Some((TypeChar::Int, 8)) => all::<i64>(file, |value| value as f64),
        Some((TypeChar::Int, 4)) => all::<i32>(file, f64::from),
        Some((TypeChar::Int, 2)) => all::<i16>(file, f64::from),
        Some((TypeChar::Int, 1)) => all::<i8>(file, f64::from),
        Some((TypeChar::Uint, 1)) => all::<u8>(file, f64::from),
        _ => Err(io::Error::other(format!(
            "its type is {}; the types read are float16 to float64, int8 to int64 and uint8",
            file.dtype().descr()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(dtype: DataType, dims: &[u64]) -> Storage {
        cudnn::TensorSpec::new(dtype, dims, cudnn::Layout::ChannelsLast).into()
    }

    #[test]
    fn every_type_round_trips() {
        let (folder, values) = (tempfile::tempdir().unwrap(), [1.0, -2.0, 3.0, 0.0, 5.0, 96.0]);
        for dtype in [
            DataType::F64,
            DataType::F32,
            DataType::F16,
            DataType::Bf16,
            DataType::F8E4M3,
            DataType::I8,
            DataType::I32,
            DataType::I64,
        ] {
            write(&folder.path().join("x.npy"), &tensor(dtype, &[2, 3]), &values).unwrap();
            assert_eq!(
                read(&folder.path().join("x.npy"), &tensor(dtype, &[2, 3])).unwrap(),
                (values.into(), 0)
            );
        }
    }

    #[test]
    fn fortran_order_is_read_as_the_same_array() {
        let folder = tempfile::tempdir().unwrap();
        let file = File::create(folder.path().join("x.npy")).unwrap();
        let options = WriteOptions::new().default_dtype().order(Order::Fortran).shape(&[2, 3]);
        let mut writer = options.writer(file).begin_nd().unwrap();
        writer.extend([1i32, 4, 2, 5, 3, 6]).unwrap();
        writer.finish().unwrap();
        let read = read(&folder.path().join("x.npy"), &tensor(DataType::F32, &[2, 3])).unwrap();
        assert_eq!(read.0, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    }

    #[test]
    fn a_wrong_shape_or_an_unrepresentable_value_is_named() {
        let folder = tempfile::tempdir().unwrap();
        write(&folder.path().join("x.npy"), &tensor(DataType::F32, &[1, 2]), &[1.0, 7e4]).unwrap();
        let error = |dtype, dims| {
            read(&folder.path().join("x.npy"), &tensor(dtype, dims)).unwrap_err().cause
        };
        assert_eq!(error(DataType::F32, &[2, 1]), "its shape is [1, 2], and must be [2, 1]");
        assert_eq!(error(DataType::F16, &[1, 2]), "the value 70000 at [0, 1] is not a finite f16");
        assert_eq!(error(DataType::I8, &[1, 2]), "the value 70000 at [0, 1] is not a finite i8");
    }
}
