//! Mutated programs and weight files. `cargo xtask fuzz-mil` runs many more cases through these same tests.
//!
//! `FUZZ_CASES` and `FUZZ_SEED` choose the cases. If `FUZZ_KEEP` names a folder, small well-typed mutants that
//! need no weight file are saved there.

use std::{env, fs, panic, path::Path};

use anetrain_mil::{Chip, DType, Program, Type, Typed, WeightFile, check_all_chips, check_weights, cost};
use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use crate::{common::FIXTURES, weights::FROM_COREMLTOOLS};

const MOST_KEPT: usize = 2000;
const NUMBERS: &str =
    "0 1 2 3 4 8 -1 -2 -5 64 65536 2147483647 -2147483648 9223372036854775807 -9223372036854775808 ?";
const ODDITIES: &[&str] =
    &["\"", "\\", "/*", "//", "\r", "\0", "é", "\u{feff}", "0x", "0x1p99999", "nan", "[]", "()"];

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

fn cases() -> impl Iterator<Item = (u64, ChaCha8Rng)> {
    let seed = setting("FUZZ_SEED", 1);
    (0..setting("FUZZ_CASES", 1500)).map(move |case| (case, ChaCha8Rng::seed_from_u64(seed << 32 | case)))
}

/// Words and single other characters.
fn pieces(text: &str) -> Vec<&str> {
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    let chunks = text.as_bytes().chunk_by(|&a, &b| is_word(a) && is_word(b));
    chunks.map(|chunk| str::from_utf8(chunk).expect("the fixtures are ASCII")).collect()
}

fn is_number(piece: &str) -> bool {
    piece.parse::<i64>().is_ok()
}

fn is_name(piece: &str) -> bool {
    piece.starts_with(char::is_alphabetic)
}

/// Most changes keep the syntax whole, so that they reach the decoder and the checker.
fn mutate<'a>(text: &mut Vec<&'a str>, all: &[&'a str], rng: &mut ChaCha8Rng) {
    let numbers: Vec<_> = NUMBERS.split(' ').collect();
    let find = |text: &[&str], fits: &dyn Fn(&str) -> bool, rng: &mut ChaCha8Rng| {
        (0..200).map(|_| rng.random_range(0..text.len())).find(|&at| fits(text[at])).unwrap_or(0)
    };
    let (at, number, name) =
        (find(text, &|_| true, rng), find(text, &is_number, rng), find(text, &is_name, rng));
    let end = text.len().min(at + rng.random_range(1..12));
    match rng.random_range(0..12) {
        0..=3 => text[number] = numbers.choose(rng).unwrap(),
        4..=6 => text[name] = all[find(all, &is_name, rng)],
        7 | 8 => {
            // Everywhere at once, which keeps declared and inferred types in step.
            let (old, new) = (text[number], numbers.choose(rng).unwrap());
            text.iter_mut().filter(|piece| **piece == old).for_each(|piece| *piece = new);
        }
        9 => text[at] = ODDITIES.choose(rng).unwrap(),
        10 => drop(text.drain(at..end)),
        _ => {
            let copy = text[at..end].to_vec();
            text.splice(at..at, copy);
        }
    }
}

/// How far the text got: 0 if refused, 1 if parsed, 2 if small and well typed.
fn exercise(text: &str) -> usize {
    let lines = text.split(['\n', '\r']).count();
    let program = match text.parse::<Program>() {
        Ok(program) => program,
        Err(error) => {
            assert!((1..=lines).contains(&error.span.line) && !error.message.is_empty());
            return 0;
        }
    };
    // The texts are compared, as a NaN differs from itself.
    let printed = program.to_string();
    assert_eq!(printed.parse::<Program>().unwrap().to_string(), printed);
    let mut found = check_all_chips(&program);
    found.extend(
        program.weight_paths().iter().flat_map(|path| check_weights(&program, path, FROM_COREMLTOOLS)),
    );
    assert!(found.iter().all(|found| (1..=lines).contains(&found.span.line)));
    assert!(cost::estimate(&program, Chip::M4).seconds.likely.is_finite());
    match Typed::new(program.main().unwrap()) {
        Ok(typed) => 1 + usize::from(typed.values.iter().all(|value| value.ty.elements() < 1 << 20)),
        Err(_) => {
            assert!(found.iter().any(|found| found.is_error()), "the checker passes an ill-typed program");
            1
        }
    }
}

#[test]
fn mutated_programs() {
    let seeds = FIXTURES.map(pieces);
    let (all, keep, mut reached) = (seeds.concat(), env::var_os("FUZZ_KEEP"), [0u64; 3]);
    let mut kept = 0;
    for (case, mut rng) in cases() {
        let mut text = seeds.choose(&mut rng).unwrap().clone();
        (0..rng.random_range(1..4)).for_each(|_| mutate(&mut text, &all, &mut rng));
        let text = text.concat();
        let depth =
            panic::catch_unwind(|| exercise(&text)).unwrap_or_else(|_| panic!("case {case}:\n{text}"));
        reached[depth] += 1;
        if let (2, Some(folder), 0..MOST_KEPT, false) = (depth, &keep, kept, text.contains("BLOBFILE")) {
            kept += 1;
            fs::write(Path::new(folder).join(format!("{case}.mil")), text).unwrap();
        }
    }
    println!("programs refused, parsed only, and well typed: {reached:?}");
    assert!(!reached.contains(&0), "the mutants must reach every stage");
}

#[test]
fn mutated_weight_files() {
    let records = [(64, DType::Fp16, 3), (192, DType::Int8, 2), (320, DType::Fp32, 1), (448, DType::Int4, 3)];
    let mut outcomes = [0u64; 2];
    for (_, mut rng) in cases() {
        let (mut bytes, &(offset, mut dtype, mut count)) =
            (FROM_COREMLTOOLS.to_vec(), records.choose(&mut rng).unwrap());
        let fields = [0, 1, 64, 127, 513, 1 << 31, 1 << 61, u64::MAX - 1, u64::MAX, rng.random_range(0..600)];
        for _ in 0..rng.random_range(1..4) {
            match rng.random_range(0..5) {
                0 => bytes[rng.random_range(0..FROM_COREMLTOOLS.len())] = rng.random(),
                1 => {
                    (dtype, bytes[offset + 4]) =
                        (*DType::ALL.choose(&mut rng).unwrap(), rng.random_range(0..17))
                }
                2 => count = *fields.choose(&mut rng).unwrap() as usize,
                field => bytes[offset + 8 * (field - 2)..][..8]
                    .copy_from_slice(&fields.choose(&mut rng).unwrap().to_le_bytes()),
            }
        }
        bytes.truncate(rng.random_range(0..4 * bytes.len()));
        let Ok(file) = WeightFile::new(&bytes) else { continue };
        let (offset, ty) = (offset as u64, Type::tensor(dtype, &[count]));
        let (strict, lenient) = (file.read(offset, &ty), file.read_as_hardware(offset, &ty));
        // No file can yield more elements than it has bits.
        assert!(lenient.iter().all(|values| values.len() == count && count <= 8 * bytes.len()));
        assert!(strict.is_err() || lenient.is_ok());
        outcomes[usize::from(strict.is_ok())] += 1;
    }
    println!("records refused and read: {outcomes:?}");
    assert!(!outcomes.contains(&0), "the mutants must reach both outcomes");
}
