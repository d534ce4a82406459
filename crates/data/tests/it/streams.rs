//! Text and token files as streams.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use anetrain_data::{Dataset, Error, Options, Source, TokenFiles, Tokenizer, quiet};
use serde_json::{Value, json};

use crate::common::*;

fn u16s(ids: impl IntoIterator<Item = u16>) -> Vec<u8> {
    ids.into_iter().flat_map(u16::to_le_bytes).collect()
}

fn stream(data: &Dataset) -> Vec<u32> {
    data.get(0).ids[..1]
        .iter()
        .copied()
        .chain(examples(data).into_iter().flat_map(|window| window.ids[1..].to_vec()))
        .collect()
}

fn tokenize(data: &Path, tokenizer: &Tokenizer, out: &Path, shard_tokens: Option<u64>) -> TokenFiles {
    TokenFiles::write(&Source::find(data).unwrap().train, tokenizer, out, shard_tokens, &mut quiet).unwrap()
}

#[test]
fn windows_overlap_by_one_token_and_cross_shards() {
    let shards = folder(&[("b.bin", &u16s(3..4)), ("a.bin", &u16s(0..3)), ("c.bin", &u16s(4..11))]);
    let windows = Vec::from_iter(
        examples(&open(shards.path(), &BYTES, 4).unwrap()).into_iter().map(|window| window.ids),
    );
    assert_eq!(windows, [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8]]);
}

#[test]
fn a_short_or_malformed_token_file_is_refused() {
    let read = |bytes: Vec<u8>| read_with("a.bin", bytes, &BYTES, 8);
    assert_has(&read(Vec::new()).unwrap_err(), "a.bin: is empty");
    assert_has(&read(vec![1; 19]).unwrap_err(), "has an odd length");
    assert_has(&read(u16s(0..8)).unwrap_err(), "has 8 tokens, but one window of length 8 needs 9");
    assert_has(
        &read(u16s(252..261)).unwrap_err(),
        "token 8 has id 260, outside the model's vocabulary of 260",
    );
    assert_has(&read(u16s((0..99).flat_map(|id| [id, 0]))).unwrap_err(), "32- or 64-bit ids with no header");
    assert_eq!(read(u16s(251..260)).unwrap().summary().targets, 8);
}

#[test]
fn ids_above_65535_survive_in_a_file_that_says_so() {
    let mut vocab = serde_json::Map::from_iter([("wide".into(), json!(70_000))]);
    vocab.extend([("a".into(), json!(1)), ("?".into(), json!(0))]);
    let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "?"});
    let file = json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model});
    let folder = folder(&[("tokenizer.json", file.to_string().as_bytes()), ("a.txt", b"a wide a")]);
    let (tokenizer, out) = (Tokenizer::load(folder.path()).unwrap(), folder.path().join("out.bin"));
    assert_eq!(tokenize(&folder.path().join("a.txt"), &tokenizer, &out, None).bytes_per_id, 4);

    let mut words = vec![0_u32; 256];
    words[..3].copy_from_slice(&[20_240_801, 7, 3]);
    words.extend([1, 70_000, 1]);
    let bytes = fs::read(&out).unwrap();
    assert_eq!(bytes, Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes)));
    assert_eq!(stream(&open(&out, &tokenizer, 2).unwrap()), [1, 70_000, 1]);
    assert_eq!(stream(&open(folder.path().join("a.txt"), &tokenizer, 2).unwrap()), [1, 70_000, 1]);
    assert_has(
        &read_with("a.bin", &bytes[..bytes.len() - 4], &tokenizer, 1).unwrap_err(),
        "its header promises 3 ids",
    );
}

#[test]
fn a_text_of_many_blocks_gets_the_ids_that_it_would_in_one_piece() {
    let texts: Vec<String> = expected("texts");
    let text: String =
        (0..5000).map(|n| format!("{}{}", texts[n * n % 7], [" ", "\n\n", ""][n % 3])).collect();
    for name in ["tokenizer", "bpe.model"] {
        let tokenizer = Tokenizer::load(fixture(name)).unwrap();
        let whole = tokenizer
            .json()
            .parse::<tokenizers::Tokenizer>()
            .unwrap()
            .encode_fast(text.as_str(), true)
            .unwrap();
        let data = read_with("a.txt", &text, &tokenizer, whole.len() - 1).unwrap();
        assert!(data.summary().tokens == whole.len() as u64 && stream(&data) == whole.get_ids(), "{name}");
    }
}

#[test]
fn shards_hold_the_stream_that_the_text_gives() {
    let (text, out) =
        (folder(&[("a.txt", b"abc"), ("b.txt", b""), ("c.txt.gz", &gzip(b"de\r\n"))]), folder(&[]));
    let written = tokenize(text.path(), &BYTES, &out.path().join("train.bin"), Some(3));
    let sizes = Vec::from_iter(written.paths.iter().map(|path| fs::metadata(path).unwrap().len()));
    assert_eq!((written.tokens, sizes), (7, vec![6, 6, 2]));
    let [from_text, from_shards] = [&text, &out].map(|folder| open(folder.path(), &BYTES, 2).unwrap());
    assert_eq!(stream(&from_shards), [97, 98, 99, 256, 100, 101, 10]);
    assert_eq!(from_text.fingerprint(), from_shards.fingerprint());
}

#[test]
fn stories_become_the_shards_that_llama2c_writes() {
    let (texts, ids): (Vec<String>, Vec<Vec<u16>>) = (expected("texts"), expected("bpe"));
    let stories: Value =
        texts[..3].iter().map(|text| json!({"story": format!("\n{text} "), "summary": "s"})).collect();
    let folder = folder(&[("data00.json", stories.to_string().as_bytes())]);
    let out = folder.path().join("data00.bin");
    tokenize(folder.path(), &Tokenizer::load(fixture("bpe.bin")).unwrap(), &out, None);
    assert_eq!(fs::read(out).unwrap(), u16s(ids[..3].iter().flat_map(|story| [&[1], &story[..]].concat())));
}

#[test]
fn a_failed_or_stopped_write_leaves_the_old_file() {
    let rows = "{\"text\": \"abc\"}\n".repeat(5000);
    let data = folder(&[("good.jsonl", rows.as_bytes()), ("bad.jsonl", format!("{rows}{{").as_bytes())]);
    let out = folder(&[("a.bin", b"old")]);
    let write = |name: &str, flow: ControlFlow<()>| {
        let files = Source::find(data.path().join(name)).unwrap().train;
        TokenFiles::write(&files, &BYTES, &out.path().join("a.bin"), None, &mut |_| flow).unwrap_err()
    };
    assert_has(&write("bad.jsonl", ControlFlow::Continue(())).to_string(), "bad.jsonl:5001");
    assert!(matches!(write("good.jsonl", ControlFlow::Break(())), Error::Interrupted));
    assert_eq!(fs::read_dir(out.path()).unwrap().count(), 1);
    assert_eq!(fs::read(out.path().join("a.bin")).unwrap(), b"old");
}

#[test]
fn the_last_examples_are_held_out() {
    let data = read_with("a.bin", u16s(0..21), &BYTES, 2).unwrap();
    let (train, valid) = data.split(0.2).unwrap();
    assert_eq!((train.len(), stream(&valid.unwrap())), (8, vec![16, 17, 18, 19, 20]));
    assert!(data.split(0.0).unwrap().1.is_none() && data.split(1.0).is_err());
}

#[test]
fn text_needs_a_tokenizer_and_token_files_do_not() {
    let folder = folder(&[("a.txt", b"abc"), ("a.bin", &u16s(0..3))]);
    let open = |name| {
        Dataset::open(&Source::find(folder.path().join(name))?.train, &Options::new(None, 3, 2), &mut quiet)
    };
    assert_has(&open("a.txt").unwrap_err().to_string(), "pass --tokenizer");
    assert_eq!(open("a.bin").unwrap().len(), 1);
}
