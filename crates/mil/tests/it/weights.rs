//! The weight file.

use anetrain_mil::{DType, Severity, Type, WeightError, WeightFile, WeightWriter, check_weights};
use proptest::{collection::vec, prelude::*};

use crate::common::{expand, parse, seeded};

/// Written by coremltools 9.0: fp16 `[1.5, -2, 65504]`, int8 `[-128, 127]`, fp32 `[0.1]` and int4 `[-8, 7, -1]`.
pub const FROM_COREMLTOOLS: &[u8] = include_bytes!("../fixtures/coremltools-weights.bin");

fn read(bytes: &[u8], offset: u64, dtype: DType, count: usize) -> Result<Vec<f32>, WeightError> {
    WeightFile::new(bytes)?.read(offset, &Type::tensor(dtype, &[count]))
}

#[test]
fn reads_what_coremltools_writes() {
    assert_eq!(read(FROM_COREMLTOOLS, 64, DType::Fp16, 3).unwrap(), [1.5, -2.0, 65504.0]);
    assert_eq!(read(FROM_COREMLTOOLS, 192, DType::Int8, 2).unwrap(), [-128.0, 127.0]);
    assert_eq!(read(FROM_COREMLTOOLS, 320, DType::Fp32, 1).unwrap(), [0.1]);
    assert_eq!(read(FROM_COREMLTOOLS, 448, DType::Int4, 3).unwrap(), [-8.0, 7.0, -1.0]);
}

#[test]
fn writes_the_bytes_that_coremltools_writes() {
    let mut writer = WeightWriter::new();
    let offsets = [
        writer.push_fp16(&[1.5, -2.0, 65504.0]),
        writer.push_int8(&[-128, 127]),
        writer.push(DType::Fp32, &0.1f32.to_le_bytes()),
    ];
    let bytes = writer.finish();
    assert_eq!((offsets, bytes[0]), ([64, 192, 320], 3));
    // The fixture has a fourth record, and so another count.
    assert_eq!(bytes[1..], FROM_COREMLTOOLS[1..bytes.len()]);
}

fn with(at: usize, value: u8) -> Vec<u8> {
    let mut bytes = FROM_COREMLTOOLS.to_vec();
    bytes[at] = value;
    bytes
}

#[test]
fn each_fault_is_named() {
    let fault = |bytes: &[u8], offset| read(bytes, offset, DType::Fp16, 3).unwrap_err();
    assert_eq!(fault(&[0; 10], 64), WeightError::NoHeader { size_bytes: 10 });
    assert_eq!(fault(&with(4, 3), 64), WeightError::Version { found: 3 });
    assert_eq!(fault(FROM_COREMLTOOLS, 128), WeightError::NoRecord { offset: 128 });
    assert_eq!(fault(FROM_COREMLTOOLS, u64::MAX), WeightError::NoRecord { offset: u64::MAX });
    assert_eq!(fault(&with(68, 99), 64), WeightError::UnknownType { offset: 64, code: 99 });
    assert!(matches!(fault(&with(74, 8), 64), WeightError::Mismatch { size_bytes: 524_294, .. }));
    assert!(matches!(fault(FROM_COREMLTOOLS, 192), WeightError::Mismatch { dtype: DType::Int8, .. }));
    assert_eq!(fault(&FROM_COREMLTOOLS[..133], 64), WeightError::PastEnd { offset: 64, file_bytes: 133 });
    assert_eq!(fault(&with(80, 0), 64), WeightError::PayloadInHeader { offset: 64, payload_offset: 0 });
}

#[test]
fn the_checker_tells_a_refused_record_from_a_silently_wrong_one() {
    let program = parse(&expand("H[3] x; H[3] y = add(x=x, y=H[3](@w:64@)); y"));
    let found = |bytes: &[u8]| -> Vec<_> {
        check_weights(&program, "w", bytes)
            .iter()
            .map(|it| (it.rule.unwrap().number, it.span.line, it.severity))
            .collect()
    };
    assert_eq!(found(FROM_COREMLTOOLS), []);
    assert_eq!(found(&with(72, 8)), [(15, 2, Severity::Refused)]);
    assert_eq!(found(&with(80, 0)), [(15, 2, Severity::Silent)]);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn tensors_come_back_and_a_cut_file_loses_only_those_past_the_cut(
        tensors in vec((vec(any::<i8>(), 1..100), any::<bool>()), 1..6),
        cut in any::<prop::sample::Index>(),
    ) {
        let mut writer = WeightWriter::new();
        let written: Vec<_> = (tensors.iter())
            .map(|(values, narrow)| {
                let floats: Vec<_> = values.iter().copied().map(f32::from).collect();
                match narrow {
                    true => (writer.push_int8(values), DType::Int8, floats),
                    false => (writer.push_fp16(&floats), DType::Fp16, floats),
                }
            })
            .collect();
        let bytes = writer.finish();
        let cut = cut.index(bytes.len());
        for (offset, dtype, values) in written {
            prop_assert_eq!(offset % 64, 0);
            prop_assert_eq!(&read(&bytes, offset, dtype, values.len()).unwrap(), &values);
            let is_whole = offset as usize + 64 + values.len() * dtype.size_bytes() <= cut;
            prop_assert_eq!(read(&bytes[..cut], offset, dtype, values.len()).ok(), is_whole.then_some(values));
        }
    }
}
