//! `anetrain export`. What other programs make of the files is `cargo xtask interop`'s to check.

use std::fs;

use serde_json::json;

use crate::common::{Finished, anetrain, repo};

fn export(dir: &tempfile::TempDir, model: &str, flags: &str) -> Finished {
    anetrain(dir, &[vec!["export", "--model", model], flags.split(' ').collect()].concat())
}

#[test]
fn each_format_is_written_with_its_tokenizer() {
    let dir = tempfile::tempdir().unwrap();
    let folder = export(&dir, "tiny", "--format hf --out hf --dtype bf16 --json").json();
    assert!(folder["warnings"][0].as_str().unwrap().contains("random"));
    assert!(folder["files"].as_array().unwrap().contains(&json!("hf/tokenizer.json")));
    assert_eq!(
        export(&dir, "hf", "--format GGUF --dtype Q8_0 --out to/m.gguf").ok().stdout,
        "to/m.gguf\nto/Modelfile\n"
    );
    let modelfile = fs::read_to_string(dir.path().join("to/Modelfile")).unwrap();
    assert!(
        modelfile.contains("<|user|>") && modelfile.contains("PARAMETER stop \"<|endoftext|>\""),
        "{modelfile}"
    );
    assert_eq!(export(&dir, "hf", "--format llama2c --out m.bin").ok().stdout, "m.bin\nm.tokenizer.json\n");

    export(&dir, "m.bin", "--format hf --out back --dtype bf16").ok();
    for file in ["model.safetensors", "tokenizer.json"] {
        assert!(
            fs::read(dir.path().join("hf").join(file)).unwrap()
                == fs::read(dir.path().join("back").join(file)).unwrap()
        );
    }
}

#[test]
fn a_merge_is_exact_by_default_and_its_rounding_is_reported() {
    let (dir, adapter) = (tempfile::tempdir().unwrap(), repo("fixtures/reference/qwen3-lora/adapter"));
    let adapter = adapter.to_str().unwrap();
    assert_eq!(export(&dir, adapter, "--format hf --out exact --json").json()["merge_error"], 0.0);
    assert!(
        export(&dir, adapter, "--format hf --out small --dtype bf16")
            .ok()
            .stderr
            .contains("rounding to bf16 adds an error of")
    );
    export(&dir, adapter, "--format gguf --out m.gguf").fails(1, "--tokenizer");
}

#[test]
fn nothing_is_lost_unasked() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("notes.txt"), "mine").unwrap();
    export(&dir, "tiny", "--format gguf --out notes.txt").fails(1, "--overwrite");
    export(&dir, "tiny", "--format hf --out notes.txt --overwrite").fails(1, "writes a folder");
    assert_eq!(fs::read_to_string(dir.path().join("notes.txt")).unwrap(), "mine");

    export(&dir, "tiny", "--format hf --out hf").ok();
    export(&dir, "tiny", "--format hf --out hf").fails(1, "--overwrite");
    export(&dir, "tiny", "--format hf --out hf --overwrite").ok();
    export(&dir, "hf", "--format hf --out hf --overwrite").fails(1, "is being exported");
    fs::write(dir.path().join("hf/metrics.jsonl"), "").unwrap();
    export(&dir, "tiny", "--format hf --out hf --overwrite").fails(1, "training run");
}

#[test]
fn a_wrong_request_writes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    export(&dir, "tiny", "--format hf --out x --dtype q8_0").fails(2, "needs --format gguf");
    export(&dir, "tiny", "--format llama2c --out x --dtype f16").fails(2, "only --dtype f32");
    export(&dir, "tinny", "--format hf --out x").fails(1, "tinny");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}
