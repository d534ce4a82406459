//! The weight file that `BLOBFILE` constants point into.
//!
//! All fields are little-endian. The file starts with 64 bytes that hold the number of records and the format
//! version, 2. A record is 64 bytes too: the mark `0xDEADBEEF`, the element type, the size of the payload and
//! its offset from the start of the file. Records and payloads start on multiples of 64.

use half::{bf16, f16};

use crate::{DType, Type};

const BLOCK_BYTES: usize = 64;
const VERSION: u32 = 2;
const MARK: u32 = 0xDEAD_BEEF;
/// The element types by their codes, as in coremltools' `BlobDataType`.
const CODES: [(u32, DType); 15] = [
    (1, DType::Fp16),
    (2, DType::Fp32),
    (3, DType::Uint8),
    (4, DType::Int8),
    (5, DType::Bf16),
    (6, DType::Int16),
    (7, DType::Uint16),
    (8, DType::Int4),
    (9, DType::Uint1),
    (10, DType::Uint2),
    (11, DType::Uint4),
    (12, DType::Uint3),
    (13, DType::Uint6),
    (14, DType::Int32),
    (15, DType::Uint32),
];

/// Why a weight file, or one of its records, cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum WeightError {
    #[error("the weight file has {size_bytes} bytes, too few for its 64-byte header")]
    NoHeader { size_bytes: usize },
    #[error("the weight file has format version {found}, not 2")]
    Version { found: u32 },
    #[error(
        "no record starts at offset {offset}; `BLOBFILE` points at the record, 64 bytes before its payload"
    )]
    NoRecord { offset: u64 },
    #[error("the record at offset {offset} has the unknown element type {code}")]
    UnknownType { offset: u64, code: u32 },
    #[error("the record at offset {offset} holds {size_bytes} bytes of {dtype}, but {expected} needs {}", expected.size_bytes())]
    Mismatch { offset: u64, dtype: DType, size_bytes: u64, expected: Box<Type> },
    #[error(
        "the payload of the record at offset {offset} runs past the end of the file's {file_bytes} bytes"
    )]
    PastEnd { offset: u64, file_bytes: usize },
    #[error(
        "the record at offset {offset} puts its payload at {payload_offset}, among the headers; \
         that offset counts from the start of the file"
    )]
    PayloadInHeader { offset: u64, payload_offset: u64 },
}

/// The header of one tensor, as written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// The element type.
    pub dtype: DType,
    /// The size of the payload.
    pub size_bytes: u64,
    /// Where the payload starts, from the start of the file.
    pub payload_offset: u64,
}

/// Reads the tensors of a weight file. It allocates nothing that the file's own size does not justify.
///
/// ```
/// use anetrain_mil::{DType, Type, WeightFile, WeightWriter};
///
/// let mut writer = WeightWriter::new();
/// let offset = writer.push_fp16(&[0.5, -2.0]);
/// let bytes = writer.finish();
/// assert_eq!(WeightFile::new(&bytes)?.read(offset, &Type::tensor(DType::Fp16, &[2]))?, [0.5, -2.0]);
/// # Ok::<(), anetrain_mil::WeightError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct WeightFile<'a> {
    bytes: &'a [u8],
}

/// The little-endian number in up to eight bytes.
fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

impl<'a> WeightFile<'a> {
    /// Verifies the header. The count of records is ignored, as several projects always write 1.
    pub fn new(bytes: &'a [u8]) -> Result<Self, WeightError> {
        let header = bytes.get(..BLOCK_BYTES).ok_or(WeightError::NoHeader { size_bytes: bytes.len() })?;
        match little_endian(&header[4..8]) as u32 {
            VERSION => Ok(Self { bytes }),
            found => Err(WeightError::Version { found }),
        }
    }

    fn range(&self, offset: u64, size_bytes: u64) -> Option<&'a [u8]> {
        self.bytes.get(usize::try_from(offset).ok()?..)?.get(..usize::try_from(size_bytes).ok()?)
    }

    /// The record that `BLOBFILE(offset = ..)` points at.
    pub fn record(&self, offset: u64) -> Result<Record, WeightError> {
        let marked = |header: &&[u8]| header.starts_with(&MARK.to_le_bytes());
        let header =
            self.range(offset, BLOCK_BYTES as u64).filter(marked).ok_or(WeightError::NoRecord { offset })?;
        let code = little_endian(&header[4..8]) as u32;
        let &(_, dtype) =
            CODES.iter().find(|known| known.0 == code).ok_or(WeightError::UnknownType { offset, code })?;
        Ok(Record {
            dtype,
            size_bytes: little_endian(&header[8..16]),
            payload_offset: little_endian(&header[16..24]),
        })
    }

    /// The bytes of a tensor of type `ty`, if its record is well formed.
    pub fn payload(&self, offset: u64, ty: &Type) -> Result<&'a [u8], WeightError> {
        let (payload, payload_offset) = self.locate(offset, ty)?;
        let header = offset..offset + BLOCK_BYTES as u64;
        let overlaps = payload_offset < header.end && header.start < payload_offset + payload.len() as u64;
        if payload_offset < BLOCK_BYTES as u64 || overlaps {
            return Err(WeightError::PayloadInHeader { offset, payload_offset });
        }
        Ok(payload)
    }

    /// The elements of a tensor of type `ty`, if its record is well formed.
    pub fn read(&self, offset: u64, ty: &Type) -> Result<Vec<f32>, WeightError> {
        Ok(numbers(self.payload(offset, ty)?, ty))
    }

    /// As [`WeightFile::read`], but a payload offset that points among the headers is followed, as Apple's
    /// compiler does without complaint (R15).
    pub fn read_as_hardware(&self, offset: u64, ty: &Type) -> Result<Vec<f32>, WeightError> {
        Ok(numbers(self.locate(offset, ty)?.0, ty))
    }

    fn locate(&self, offset: u64, ty: &Type) -> Result<(&'a [u8], u64), WeightError> {
        let Record { dtype, size_bytes, payload_offset } = self.record(offset)?;
        // A saturated size exceeds every file, so a type that is too large cannot slip through.
        if dtype != ty.dtype || size_bytes != ty.size_bytes() as u64 {
            return Err(WeightError::Mismatch { offset, dtype, size_bytes, expected: Box::new(ty.clone()) });
        }
        let past_end = WeightError::PastEnd { offset, file_bytes: self.bytes.len() };
        Ok((self.range(payload_offset, size_bytes).ok_or(past_end)?, payload_offset))
    }
}

/// Widens a payload. Elements narrower than a byte are packed from its low bit up.
fn numbers(payload: &[u8], ty: &Type) -> Vec<f32> {
    let bits = ty.dtype.bits();
    let signed = ty.dtype.int_range().is_some_and(|(least, _)| least < 0);
    let element = |index: usize| {
        let (first, last) = (index * bits, (index + 1) * bits);
        let raw = little_endian(&payload[first / 8..last.div_ceil(8)]) >> (first % 8) << (64 - bits);
        match ty.dtype {
            DType::Fp16 => f16::from_bits((raw >> 48) as u16).to_f32(),
            DType::Bf16 => bf16::from_bits((raw >> 48) as u16).to_f32(),
            DType::Fp32 => f32::from_bits((raw >> 32) as u32),
            _ if signed => (raw as i64 >> (64 - bits)) as f32,
            _ => (raw >> (64 - bits)) as f32,
        }
    };
    (0..ty.elements()).map(element).collect()
}

/// Writes a weight file. Each `push` gives the offset to put in `BLOBFILE`.
#[derive(Clone, Debug)]
pub struct WeightWriter {
    bytes: Vec<u8>,
    records: u32,
}

impl Default for WeightWriter {
    fn default() -> Self {
        Self { bytes: vec![0; BLOCK_BYTES], records: 0 }
    }
}

impl WeightWriter {
    /// A file without records.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a dense, row-major, little-endian tensor.
    ///
    /// # Panics
    /// If the format has no code for `dtype`: `bool`, `string` and the 64-bit types.
    #[track_caller]
    pub fn push(&mut self, dtype: DType, payload: &[u8]) -> u64 {
        let Some(&(code, _)) = CODES.iter().find(|known| known.1 == dtype) else {
            panic!("a weight file cannot hold {dtype}");
        };
        let offset = self.bytes.len().next_multiple_of(BLOCK_BYTES);
        self.bytes.resize(offset, 0);
        self.bytes.extend([MARK, code].into_iter().flat_map(u32::to_le_bytes));
        self.bytes
            .extend([payload.len(), offset + BLOCK_BYTES].into_iter().flat_map(|n| (n as u64).to_le_bytes()));
        self.bytes.resize(offset + BLOCK_BYTES, 0);
        self.bytes.extend_from_slice(payload);
        self.records += 1;
        offset as u64
    }

    /// Appends a tensor, rounded to fp16.
    pub fn push_fp16(&mut self, values: &[f32]) -> u64 {
        self.push(
            DType::Fp16,
            &values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect::<Vec<_>>(),
        )
    }

    /// Appends an int8 tensor.
    pub fn push_int8(&mut self, values: &[i8]) -> u64 {
        self.push(DType::Int8, &values.iter().map(|&value| value as u8).collect::<Vec<_>>())
    }

    /// The bytes of the file.
    pub fn finish(mut self) -> Vec<u8> {
        self.bytes[..4].copy_from_slice(&self.records.to_le_bytes());
        self.bytes[4..8].copy_from_slice(&VERSION.to_le_bytes());
        self.bytes
    }
}
