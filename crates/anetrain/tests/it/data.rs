//! `anetrain data`.

use std::fs;

use serde_json::json;

use crate::common::{anetrain, repo};

const CHAT: &str = "{\"prompt\": \"Hi\", \"completion\": \"Yo\"}\n";

#[test]
fn check_counts_both_splits_and_marks_targets() {
    let dir = tempfile::tempdir().unwrap();
    let long = json!({"prompt": "x".repeat(40), "completion": "y"});
    fs::write(dir.path().join("train.jsonl"), format!("{CHAT}{long}\n")).unwrap();
    fs::write(dir.path().join("valid.jsonl"), CHAT.repeat(3)).unwrap();
    let flags = ["data", "check", "--data", ".", "--model", "tiny", "--seq-len", "32"];

    let shown = anetrain(&dir, &flags).ok();
    assert!(shown.stdout.contains("1 row, 12 tokens, 3 targets, 1 row skipped"), "{}", shown.stdout);
    assert!(shown.stdout.ends_with("<|assistant|>\n⟦Yo<|endoftext|>⟧\n"), "{}", shown.stdout);
    assert!(shown.stderr.contains("train.jsonl:2): the prompt fills"), "{}", shown.stderr);

    let found = anetrain(&dir, &[&flags[..], &["--json"]].concat()).json();
    assert_eq!(
        (&found["samples"][0]["targets"], &found["valid"]["targets"]),
        (&json!([8, 9, 10]), &json!(9))
    );
}

#[test]
fn check_fails_on_a_bad_row() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("train.jsonl"), format!("{CHAT}\n{{\"prompt\": \n")).unwrap();
    anetrain(&dir, &["data", "check", "train.jsonl"]).fails(1, "train.jsonl:3: invalid JSON");
    anetrain(&dir, &["data", "check"]).fails(2, "DATA");
}

#[test]
fn the_example_file_is_clean() {
    let found = anetrain(repo("examples"), &["data", "check", "chat.jsonl", "--json"]).json();
    assert_eq!((&found["examples"], &found["warnings"]), (&json!(60), &json!([])));
}

#[test]
fn a_trained_tokenizer_makes_shards_that_equal_the_text() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("a.txt"), "the tide comes in, the tide goes out\n".repeat(100)).unwrap();
    let run = |words: &str| anetrain(&dir, &Vec::from_iter(words.split(' ')));
    assert_eq!(run("data train-tokenizer a.txt --vocab-size 270 --out tok --json").json()["vocab_size"], 270);
    run("data train-tokenizer a.txt --out tok").fails(1, "--overwrite");

    let tokenize = "data tokenize a.txt --tokenizer tok --out shards --json --shard-tokens";
    let many = run(&format!("{tokenize} 100")).json();
    run(&format!("{tokenize} 1000")).fails(1, "--overwrite");
    let few = run(&format!("{tokenize} 1000 --overwrite")).json();
    assert!(few["paths"].as_array().unwrap().len() < many["paths"].as_array().unwrap().len());

    let [text, shards] =
        ["a.txt", "shards"].map(|data| run(&format!("data check {data} --tokenizer shards --json")).json());
    assert_eq!((&shards["fingerprint"], &shards["tokens"]), (&text["fingerprint"], &many["tokens"]));
    assert_eq!(shards["warnings"], json!([]));
    assert_eq!(run("data check shards --model tiny --json").json()["fingerprint"], text["fingerprint"]);
    run("data tokenize a.txt --out b.bin").fails(2, "--tokenizer");
}
