//! llama2.c's files. `PROPTEST_CASES` lengthens the property tests into a fuzz run.

use std::fs;
use std::path::Path;

use anetrain_models::Tuning;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::common::*;

/// Width, FFN, layers, heads, key heads, vocabulary and length, as in a header.
type Sizes = [usize; 7];

/// A legacy file and the same model as version 1, laid out by llama2.c's `export.py` and not by the crate.
fn files([dim, ffn, layers, heads, kv_heads, vocab, length]: Sizes, tied: bool) -> [Vec<u8>; 2] {
    let mut counter = 0;
    let mut tensor = |count: usize| -> Vec<u8> {
        counter += count;
        (counter - count..counter).flat_map(|i| (i as f32 * 1.7).sin().to_le_bytes()).collect()
    };
    let (embedding, head) = (tensor(vocab * dim), tensor(if tied { 0 } else { vocab * dim }));
    let (first, second, last) = (tensor(layers * dim), tensor(layers * dim), tensor(dim));
    let (attention, mlp) =
        (tensor(layers * dim * 2 * (dim + dim / heads * kv_heads)), tensor(layers * dim * ffn * 3));
    let header = |sign: i32| {
        [
            dim as i32,
            ffn as i32,
            layers as i32,
            heads as i32,
            kv_heads as i32,
            sign * vocab as i32,
            length as i32,
        ]
        .map(i32::to_le_bytes)
        .concat()
    };
    let mut new_header =
        [b"24ka".to_vec(), 1_i32.to_le_bytes().to_vec(), header(1), vec![tied.into()]].concat();
    new_header.resize(256, 0);
    let (old_header, tables) = (header(if tied { 1 } else { -1 }), vec![0; 4 * length * dim / heads]);
    [
        [old_header.as_slice(), &embedding, &first, &attention, &second, &mlp, &last, &tables, &head]
            .concat(),
        [new_header, first, second, last, embedding, attention, mlp, head].concat(),
    ]
}

fn sizes() -> impl Strategy<Value = Sizes> {
    (1..4_usize, 1..9_usize, 1..3_usize, 1..3_usize, 1..3_usize, 3..9_usize, 1..5_usize).prop_map(
        |(pairs, ffn, layers, group, kv, vocab, length)| {
            [2 * pairs * group * kv, ffn, layers, group * kv, kv, vocab, length]
        },
    )
}

fn load(path: &Path, bytes: &[u8]) -> anetrain_models::Result<anetrain_graph::Params> {
    fs::write(path, bytes).unwrap();
    open(path)?.load(Tuning::Frozen, 0)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn both_layouts_are_written_back_as_the_legacy_one(sizes in sizes(), tied: bool, version in 0..2_usize) {
        let (files, folder) = (files(sizes, tied), tempfile::tempdir().unwrap());
        let (path, out) = (folder.path().join("in.bin"), folder.path().join("out.bin"));
        fs::write(&path, &files[version]).unwrap();
        open(&path).unwrap().export_llama2c(&out, None).unwrap();
        let (mut written, [dim, _, _, heads, _, vocab, length]) = (fs::read(out).unwrap(), sizes);
        let end = written.len() - if tied { 0 } else { 4 * vocab * dim };
        written[end - 4 * length * dim / heads..end].fill(0);
        prop_assert!(written == files[0]);
    }

    #[test]
    fn a_file_of_the_wrong_length_is_refused(sizes in sizes(), version in 0..2_usize, length: prop::sample::Index) {
        let (mut bytes, folder) = (files(sizes, true)[version].clone(), tempfile::tempdir().unwrap());
        let length = length.index(bytes.len() + 64);
        let whole = length == bytes.len();
        bytes.resize(length, 0);
        prop_assert_eq!(load(&folder.path().join("model.bin"), &bytes).is_ok(), whole);
    }

    #[test]
    fn damage_gives_an_error_or_no_more_weights_than_the_file_holds(
        sizes in sizes(),
        version in 0..2_usize,
        words in prop::collection::vec((0..12_usize, prop_oneof![-4..40_i32, any::<i32>(), Just(i32::MIN), Just(i32::MAX), (0..31).prop_map(|n| 1 << n)]), 1..5),
    ) {
        let (mut bytes, folder) = (files(sizes, false)[version].clone(), tempfile::tempdir().unwrap());
        for (at, word) in words {
            bytes[4 * at..][..4].copy_from_slice(&i32::to_le_bytes(word));
        }
        match load(&folder.path().join("model.bin"), &bytes) {
            Ok(params) => prop_assert!(params.schema().iter().map(|(_, info)| 4 * info.elements()).sum::<usize>() < bytes.len()),
            Err(error) => prop_assert!(error.to_string().contains("model.bin")),
        }
    }
}

#[test]
fn grouped_queries_and_another_epsilon_survive_an_export() {
    for epsilon in [1e-5, 1e-2] {
        let folder = with_config(GQA, &json!({"rms_norm_eps": epsilon}));
        let (model, path) = (open(&folder).unwrap(), folder.path().join("model.bin"));
        model.export_llama2c(&path, None).unwrap();
        assert_close(&logits(&open(&path).unwrap()), &logits(&model), 2e-5, "logits");
    }
}

#[test]
fn keys_are_written_in_adjacent_pairs() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.bin");
    open(fixture(GQA)).unwrap().export_llama2c(&path, None).unwrap();
    let values: Vec<f32> =
        fs::read(path).unwrap()[28..].as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect();
    let keys =
        &read_tensors(fixture(GQA).join("model.safetensors"))["model.layers.0.self_attn.k_proj.weight"].1;
    // After the embedding, two gains and two layers' queries come two heads of 12 rows.
    let written = values[72 * (301 + 2 + 2 * 72)..].chunks(72);
    let order = [0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11, 12, 18, 13, 19];
    assert!(written.zip(order).all(|(row, source)| row == &keys[72 * source..][..72]));
}

#[test]
fn what_run_c_cannot_compute_is_not_exported() {
    let folder = tempfile::tempdir().unwrap();
    for (model, words) in [(LLAMA3, "llama3 RoPE"), (QWEN2, "biases"), (QWEN3, "norms")] {
        assert_refused(
            open(fixture(model)).unwrap().export_llama2c(&folder.path().join("model.bin"), None),
            words,
        );
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn ids_one_and_two_end_a_text_only_with_llama_2s_kind_of_tokenizer() {
    let (model, folder) = (open(fixture(GQA)).unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.bin");
    let byte_level =
        json!({"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": {"!": 0, "#": 1}, "merges": []}});
    let tokens = ["<unk>", "<s>", "</s>"]
        .map(String::from)
        .into_iter()
        .chain((0..256).map(|b| format!("<0x{b:02X}>")));
    let vocab: serde_json::Value = tokens.zip(0..).collect();
    let llama2 = json!({"normalizer": {"type": "Prepend"}, "model": {"vocab": vocab, "merges": [], "byte_fallback": true}});
    for (json, file, stops) in
        [(byte_level, "model.tokenizer.json", &[][..]), (llama2, "model.tokenizer.bin", &[2, 1])]
    {
        let json = json.to_string();
        let mut vocabulary = anetrain_models::Vocabulary::new(&json);
        vocabulary.bos = Some(1);
        model.export_llama2c(&path, Some(&vocabulary)).unwrap();
        let read = open(&path).unwrap();
        assert!(read.tokenizer_path().unwrap().ends_with(file));
        assert_eq!(read.stop_ids(), stops);
    }
}
