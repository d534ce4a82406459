//! NumPy's `.npy` format, versions 1 to 3, for arrays of plain numbers.

use anetrain_mil::DType;
use anyhow::{Context, Result, bail, ensure};
use half::f16;

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_RANK: usize = 64;

/// An array in row-major order.
#[derive(Debug, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Reads floats, integers or booleans, in either byte order and either memory order.
pub fn parse(bytes: &[u8]) -> Result<Array> {
    let (header, data) = split(bytes)?;
    let field = |key: &str, ends: &[char]| {
        let value = header.split_once(&format!("'{key}'"))?.1.trim_start().strip_prefix(':')?;
        Some(value.split_once(ends)?.0.trim())
    };
    let malformed = || "its header does not give `descr`, `fortran_order` and `shape`";
    let descr = field("descr", &[',', '}']).with_context(malformed)?.trim_matches('\'');
    let is_column_major = match field("fortran_order", &[',', '}']) {
        Some(flag @ ("True" | "False")) => flag == "True",
        _ => bail!(malformed()),
    };
    let extents = field("shape", &[')']).and_then(|shape| shape.strip_prefix('(')).with_context(malformed)?;
    let extents = extents.split_terminator(',').take(MAX_RANK + 1).map(|extent| extent.trim().parse());
    let shape: Vec<usize> = extents.collect::<Result<_, _>>().ok().with_context(malformed)?;
    ensure!(shape.len() <= MAX_RANK, "it has more than {MAX_RANK} axes");

    let (size, decode) = element(descr).with_context(|| {
        format!("its elements are `{descr:.40}`, and only floats, integers and booleans can be read")
    })?;
    let needed = shape.iter().fold(size, |bytes, &extent| bytes.saturating_mul(extent));
    ensure!(
        data.len() == needed,
        "its shape {shape:?} needs {needed} bytes of values, but it has {}",
        data.len()
    );
    let value = |index| {
        let at = if is_column_major { column_major(index, &shape) } else { index };
        decode(&data[at * size..][..size])
    };
    Ok(Array { values: (0..needed / size).map(value).collect(), shape })
}

/// The header, with one kind of quotes, and the values.
fn split(bytes: &[u8]) -> Result<(String, &[u8])> {
    ensure!(!bytes.starts_with(b"PK"), "it is an .npz archive; unzip it into a folder and pass that");
    let parts = match bytes.strip_prefix(MAGIC).context("it is not a .npy file")? {
        [1, _, a, b, rest @ ..] => rest.split_at_checked(u16::from_le_bytes([*a, *b]).into()),
        [2 | 3, _, a, b, c, d, rest @ ..] => {
            rest.split_at_checked(u32::from_le_bytes([*a, *b, *c, *d]) as usize)
        }
        [version @ (0 | 4..), ..] => bail!("it has .npy version {version}, and only 1 to 3 are known"),
        _ => None,
    };
    let (header, data) = parts.context("it ends inside its header")?;
    ensure!(header.len() <= usize::from(u16::MAX), "its header is longer than 64 KiB");
    Ok((String::from_utf8_lossy(header).replace('"', "'"), data))
}

/// The size of an element such as `<f4`, and its decoder.
fn element(descr: &str) -> Option<(usize, impl Fn(&[u8]) -> f32)> {
    let &[order @ (b'<' | b'>' | b'|' | b'='), kind, digit] = descr.as_bytes() else { return None };
    let size = usize::from(digit.wrapping_sub(b'0'));
    let is_known = matches!((kind, size), (b'f', 2 | 4 | 8) | (b'i' | b'u', 1 | 2 | 4 | 8) | (b'b', 1));
    let decode = move |bytes: &[u8]| {
        let append = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        let bits = if order == b'>' { bytes.iter().fold(0, append) } else { bytes.iter().rfold(0, append) };
        match (kind, size) {
            (b'f', 2) => f16::from_bits(bits as u16).to_f32(),
            (b'f', 4) => f32::from_bits(bits as u32),
            (b'f', _) => f64::from_bits(bits) as f32,
            (b'i', _) => ((bits << (64 - 8 * size)) as i64 >> (64 - 8 * size)) as f32,
            _ => bits as f32,
        }
    };
    is_known.then_some((size, decode))
}

/// Where the element with this row-major index lies in column-major order.
fn column_major(mut index: usize, shape: &[usize]) -> usize {
    shape.iter().rev().fold(0, |at, extent| {
        let along = index % extent;
        index /= extent;
        at * extent + along
    })
}

/// A version 1 file with elements of `dtype`, or of fp32 if that is none of the types that a port can have.
pub fn format(dtype: DType, shape: &[usize], values: &[f32]) -> Vec<u8> {
    let (descr, data): (_, Vec<_>) = match dtype {
        DType::Fp16 => ("<f2", values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect()),
        DType::Int8 => ("|i1", values.iter().map(|&value| value as i8 as u8).collect()),
        DType::Uint8 => ("|u1", values.iter().map(|&value| value as u8).collect()),
        DType::Bool => ("|b1", values.iter().map(|&value| u8::from(value != 0.0)).collect()),
        _ => ("<f4", values.iter().flat_map(|value| value.to_le_bytes()).collect()),
    };
    let extents = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let comma = if shape.len() == 1 { "," } else { "" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({extents}{comma}), }}");
    // The values start on a multiple of 64, after 10 bytes of preamble and the header's newline.
    let width = (header.len() + 11).next_multiple_of(64) - 11;
    let header = format!("{header:width$}\n");
    [MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes(), &data].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(descr: &str, order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
        let header = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n");
        [MAGIC, &[2, 0], &(header.len() as u32).to_le_bytes(), header.as_bytes(), data].concat()
    }

    #[test]
    fn either_byte_order_and_memory_order() {
        let values =
            |descr, order, shape, data: &[u8]| parse(&file(descr, order, shape, data)).unwrap().values;
        assert_eq!(values("'>i2'", "False", "(2,)", &[0xff, 0xfe, 1, 0]), [-2.0, 256.0]);
        assert_eq!(values("'<u2'", "False", "(2,)", &[0xff, 0xfe, 1, 0]), [65279.0, 1.0]);
        assert_eq!(values("\"<f8\"", "False", "()", &1.5f64.to_le_bytes()), [1.5]);
        assert_eq!(values("'|u1'", "True", "(2, 3)", &[1, 4, 2, 5, 3, 6]), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    }

    #[test]
    fn what_is_written_is_read() {
        for dtype in [DType::Fp16, DType::Fp32, DType::Int8] {
            for shape in [vec![2], vec![1, 2, 1]] {
                let values = vec![-3.0, 100.0];
                assert_eq!(parse(&format(dtype, &shape, &values)).unwrap(), Array { shape, values });
            }
        }
    }

    #[test]
    fn faults_are_named() {
        let fault = |bytes: &[u8]| parse(bytes).unwrap_err().to_string();
        assert!(fault(b"1,2,3").contains("not a .npy"));
        assert!(fault(b"PK\x03\x04").contains(".npz"));
        assert!(fault(&file("'|O'", "False", "(1,)", &[0; 8])).contains("`|O`"));
        assert!(fault(&file("[('a', '<f4')]", "False", "(1,)", &[0; 4])).contains("only floats"));
        assert!(fault(&file("'<f4'", "False", "(-1,)", &[])).contains("header"));
        assert!(fault(&file("'<f4'", "False", "(9999999999, 9999999999)", &[0; 4])).contains("but it has 4"));
    }

    #[test]
    fn no_cut_is_accepted_and_no_changed_byte_panics() {
        let whole = format(DType::Fp16, &[2, 3], &[1.0; 6]);
        for at in 0..whole.len() {
            assert!(parse(&whole[..at]).is_err());
            for byte in 0..=u8::MAX {
                let changed = [&whole[..at], &[byte], &whole[at + 1..]].concat();
                assert!(
                    parse(&changed).iter().all(|it| it.values.len() == it.shape.iter().product::<usize>())
                );
            }
        }
    }
}
