//! GGUF files and Modelfiles, read back by a parser of the test's own. `cargo xtask interop` runs them.

use std::collections::HashMap;
use std::fs;

use anetrain_models::{Dtype, GgufType, Model, Vocabulary};
use serde_json::{Value, json};

use crate::common::*;

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn number(&mut self, bytes: usize) -> usize {
        self.0.split_off(..bytes).unwrap().iter().rev().fold(0, |n, &byte| n << 8 | usize::from(byte))
    }

    fn text(&mut self) -> String {
        let length = self.number(8);
        String::from_utf8(self.0.split_off(..length).unwrap().into()).unwrap()
    }

    fn value(&mut self, kind: usize) -> Value {
        match kind {
            4 | 5 => self.number(4).into(),
            6 => f32::from_bits(self.number(4) as u32).into(),
            7 => (self.number(1) == 1).into(),
            8 => self.text().into(),
            9 => {
                let kind = self.number(4);
                (0..self.number(8)).map(|_| self.value(kind)).collect()
            }
            _ => panic!("a value of type {kind}"),
        }
    }
}

struct Gguf {
    keys: Value,
    /// Each tensor's type and values.
    tensors: HashMap<String, (usize, Vec<f32>)>,
    warnings: Vec<String>,
}

fn export(model: &Model, kind: GgufType, vocabulary: &Vocabulary<'_>) -> Gguf {
    let folder = tempfile::tempdir().unwrap();
    let exported = model.export_gguf(&folder.path().join("m.gguf"), kind, vocabulary).unwrap();
    let bytes = fs::read(&exported.files[0]).unwrap();
    let mut file = Reader(bytes.strip_prefix(b"GGUF\x03\0\0\0").unwrap());
    let (tensors, keys) = (file.number(8), file.number(8));
    let key = |_| {
        let (name, kind) = (file.text(), file.number(4));
        (name, file.value(kind))
    };
    let keys = (0..keys).map(key).collect();
    let info = |_| {
        (
            file.text(),
            (0..file.number(4)).map(|_| file.number(8)).product::<usize>(),
            file.number(4),
            file.number(8),
        )
    };
    let infos: Vec<_> = (0..tensors).map(info).collect();
    let body = &bytes[(bytes.len() - file.0.len()).next_multiple_of(32)..];
    let half = |bytes: &[u8]| half::f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
    let tensor = |(name, count, kind, offset): (String, usize, usize, usize)| {
        assert_eq!(offset % 32, 0);
        let value = |i: usize| match kind {
            0 => f32::from_bits(Reader(&body[offset + 4 * i..]).number(4) as u32),
            1 => half(&body[offset + 2 * i..]),
            8 => {
                half(&body[offset + i / 32 * 34..]) * f32::from(body[offset + i / 32 * 34 + 2 + i % 32] as i8)
            }
            30 => f32::from_bits((Reader(&body[offset + 2 * i..]).number(2) as u32) << 16),
            _ => panic!("a tensor of type {kind}"),
        };
        (name, (kind, (0..count).map(value).collect()))
    };
    Gguf { keys, tensors: infos.into_iter().map(tensor).collect(), warnings: exported.warnings }
}

fn tokenizer(merges: Value, pre_tokenizer: Value) -> String {
    let added = [(4, "<eos>"), (5, "<turn>")]
        .map(|(id, content)| json!({"id": id, "content": content, "special": true}));
    let model = json!({"type": "BPE", "vocab": {"a": 0, "Ġ": 1, "Ġa": 2, "Ġaa": 3}, "merges": merges});
    json!({"added_tokens": added, "pre_tokenizer": pre_tokenizer, "model": model}).to_string()
}

fn gpt2() -> String {
    tokenizer(json!(["Ġ a", "Ġa a"]), json!({"type": "ByteLevel"}))
}

fn with_eos(json: &str) -> Vocabulary<'_> {
    let mut vocabulary = Vocabulary::new(json);
    vocabulary.eos = Some(4);
    vocabulary
}

#[test]
fn matrices_get_the_type_and_gains_stay_f32() {
    let (model, original) =
        (open(fixture(QWEN3)).unwrap(), read_tensors(fixture(QWEN3).join("model.safetensors")));
    let float = GgufType::Float;
    for (kind, code, limit) in [
        (float(Dtype::F32), 0, 0.0),
        (float(Dtype::F16), 1, 5e-4),
        (float(Dtype::Bf16), 30, 4e-3),
        (GgufType::Q8_0, 8, 8e-3),
    ] {
        let gguf = export(&model, kind, &with_eos(&gpt2()));
        assert_eq!((gguf.tensors.len(), gguf.warnings.len()), (original.len(), 0));
        assert!(
            gguf.tensors
                .iter()
                .all(|(name, (found, _))| *found == if name.contains("norm") { 0 } else { code })
        );
        assert_close(
            &gguf.tensors["blk.1.attn_k.weight"].1,
            &original["model.layers.1.self_attn.k_proj.weight"].1,
            limit,
            "keys",
        );
        assert_eq!(gguf.tensors["output_norm.weight"].1, original["model.norm.weight"].1);
        assert_eq!(gguf.keys["qwen3.attention.key_length"], 32);
    }
}

#[test]
fn rows_that_do_not_fill_q8_blocks_stay_f16_with_a_warning() {
    let gguf = export(&open(fixture(GQA)).unwrap(), GgufType::Q8_0, &with_eos(&gpt2()));
    assert_eq!(gguf.tensors["blk.0.ffn_up.weight"].0, 1);
    assert!(gguf.warnings[0].starts_with("15 matrices stay f16"));
}

#[test]
fn both_layouts_of_merges_give_the_same_keys() {
    let model = open(fixture(QWEN3)).unwrap();
    let pairs = tokenizer(json!([["Ġ", "a"], ["Ġa", "a"]]), json!({"type": "ByteLevel"}));
    let [old, new] = [gpt2(), pairs].map(|json| export(&model, GgufType::Q8_0, &with_eos(&json)).keys);
    assert_eq!(old, new);
    assert_eq!(new["tokenizer.ggml.merges"], json!(["Ġ a", "Ġa a"]));
    assert_eq!(new["tokenizer.ggml.tokens"].as_array().unwrap().len(), model.config().vocab);
    assert_eq!(new["tokenizer.ggml.token_type"].as_array().unwrap()[3..7], [1, 3, 3, 5]);
}

#[test]
fn a_tokenizer_that_llama_cpp_would_apply_differently_is_known_before_training() {
    assert!(Vocabulary::new(&gpt2()).gguf_warnings().is_empty());
    let odd = tokenizer(
        json!(["Ġ a"]),
        json!({"type": "Sequence", "pretokenizers": [{"type": "Whitespace"}, {"type": "ByteLevel"}]}),
    );
    assert!(Vocabulary::new(&odd).gguf_warnings()[0].contains("splitting rule"));
    assert!(
        Vocabulary::new(r#"{"model": {"type": "Unigram", "vocab": []}}"#).gguf_warnings()[0]
            .contains("only BPE")
    );
}

#[test]
fn the_end_of_text_and_the_end_of_a_turn_both_stop_every_export() {
    let (mut model, out, json) = (open(fixture(QWEN3)).unwrap(), tempfile::tempdir().unwrap(), gpt2());
    model.add_stop_ids(&[4, 5]);
    let keys = export(&model, GgufType::Q8_0, &with_eos(&json)).keys;
    assert_eq!([&keys["tokenizer.ggml.eos_token_id"], &keys["tokenizer.ggml.eot_token_id"]], [4, 5]);
    model.export_hf(out.path(), Dtype::F32).unwrap();
    assert_eq!(read_json(out.path().join("generation_config.json"))["eos_token_id"], json!([4, 5]));
    model.export_modelfile(&out.path().join("m.gguf"), &with_eos(&json), |_| None).unwrap();
    let modelfile = fs::read_to_string(out.path().join("Modelfile")).unwrap();
    assert!(modelfile.contains("PARAMETER stop \"<eos>\"\nPARAMETER stop \"<turn>\"\n"), "{modelfile}");
}

#[test]
fn a_templates_text_stays_text_in_the_modelfile_and_anothers_modelfile_is_kept() {
    let (model, out, json) = (open(fixture(QWEN3)).unwrap(), tempfile::tempdir().unwrap(), gpt2());
    let mut vocabulary = with_eos(&json);
    vocabulary.chat_template = Some("rendered below");
    let render = |turns: &[(&str, &str)]| {
        Some(turns.iter().map(|(role, text)| format!("\"\"\"{{{{.X}}}}{role}:{text}")).collect())
    };
    fs::write(out.path().join("Modelfile"), "FROM mine").unwrap();
    let files = model.export_modelfile(&out.path().join("m.gguf"), &vocabulary, render).unwrap().files;
    assert_eq!(files, [out.path().join("m.Modelfile")]);
    assert_eq!(fs::read_to_string(out.path().join("Modelfile")).unwrap(), "FROM mine");
    let modelfile = fs::read_to_string(&files[0]).unwrap();
    assert_eq!((modelfile.matches("\"\"\"").count(), modelfile.matches("{{.X").count()), (2, 0));
    assert!(modelfile.contains("system:{{ .System }}"), "{modelfile}");
}

#[test]
fn a_shape_that_llama_cpp_lacks_is_not_exported() {
    for (model, changes) in [(QWEN2, json!({"head_dim": 32})), (QWEN3, json!({"attention_bias": true}))] {
        let folder = with_config(model, &changes);
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        let exported = open(&folder).unwrap().export_gguf(
            &folder.path().join("m.gguf"),
            GgufType::Q8_0,
            &with_eos(&gpt2()),
        );
        assert_refused(exported, "llama.cpp cannot run");
    }
}
