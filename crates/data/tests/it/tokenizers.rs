//! Loading, training and saving tokenizers.

use std::fs;

use anetrain_data::{Source, Tokenizer, quiet};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::common::*;

fn train(name: &str, text: &str, vocab_size: usize) -> anetrain_data::Result<Tokenizer> {
    Tokenizer::train(&Source::find(folder(&[(name, text.as_bytes())]).path())?.train, vocab_size, &mut quiet)
}

#[test]
fn ids_equal_those_of_transformers() {
    let ids = Vec::from_iter(
        expected::<Vec<String>>("texts").iter().map(|text| base().encode_prompt(text).unwrap()),
    );
    assert_eq!(ids, expected::<Vec<Vec<u32>>>("text_ids"));
}

#[test]
fn ids_equal_those_of_sentencepiece() {
    for (file, answers) in [("bpe.model", "bpe"), ("bpe.bin", "bpe"), ("unigram.model", "unigram")] {
        let tokenizer = Tokenizer::load(fixture(file)).unwrap();
        for (text, ids) in expected::<Vec<String>>("texts").iter().zip(expected::<Vec<Vec<u32>>>(answers)) {
            assert_eq!(tokenizer.encode(text).unwrap(), ids, "{file}: {text:?}");
            assert!(answers != "bpe" || tokenizer.decode(&ids).unwrap() == *text, "{file}: {text:?}");
        }
        assert_eq!((tokenizer.encode_prompt("").unwrap(), tokenizer.stop_ids()), (vec![1], vec![2, 1]));
    }
}

#[test]
fn both_layouts_of_merges_give_the_same_ids() {
    let mut file: Value = base().json().parse().unwrap();
    for merge in file["model"]["merges"].as_array_mut().unwrap() {
        *merge = format!("{} {}", merge[0].as_str().unwrap(), merge[1].as_str().unwrap()).into();
    }
    let joined = Tokenizer::load(folder(&[("tokenizer.json", file.to_string().as_bytes())]).path()).unwrap();
    let text = expected::<Vec<String>>("texts").concat();
    assert_eq!(joined.encode(&text).unwrap(), base().encode(&text).unwrap());
}

#[test]
fn training_merges_the_commonest_pairs_within_words() {
    let text = "ab ab ab<|endoftext|>cd cd\n".repeat(3);
    let tokenizer = train("a.txt", &text, 262).unwrap();
    assert_eq!([256, 257, 258].map(|id| tokenizer.token(id).unwrap()), ["ab", "cd", "<|endoftext|>"]);
    assert_eq!(
        train("a.txt", &text, 1000).unwrap().vocab_size(),
        264,
        "only ` ab` and ` cd` are left to merge"
    );
    assert_eq!(train("a.jsonl", &json!({"text": text}).to_string(), 262).unwrap().json(), tokenizer.json());
    assert_has(&train("a.txt", "", 300).unwrap_err().to_string(), "holds no text");
    assert_has(&train("a.txt", "a", 259).unwrap_err().to_string(), "must be from 260");
}

#[test]
fn a_trained_tokenizer_is_repeatable_and_survives_saving() {
    let text = expected::<Vec<String>>("texts").concat().repeat(2);
    let (tokenizer, saved) = (train("a.txt", &text, 400).unwrap(), folder(&[]));
    assert_eq!(tokenizer.json(), train("b.txt", &text, 400).unwrap().json());
    tokenizer.save(saved.path()).unwrap();
    let loaded = Tokenizer::load(saved.path()).unwrap();
    let ids = loaded.encode(&text).unwrap();
    assert_eq!(
        (loaded.vocab_size(), loaded.eos_id(), loaded.chat_template()),
        (400, Some(396), tokenizer.chat_template())
    );
    assert_eq!((loaded.decode(&ids).unwrap(), ids), (text.clone(), tokenizer.encode(&text).unwrap()));
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn the_word_cache_and_the_decoder_change_nothing(text in "( |  |\n|the|ferry|'s|é|🌧|12|,|</s>){0,24}") {
        for name in ["tokenizer", "bpe.model"] {
            let tokenizer = Tokenizer::load(fixture(name)).unwrap();
            let plain = tokenizer.json().parse::<tokenizers::Tokenizer>().unwrap().encode_fast(text.as_str(), false).unwrap();
            prop_assert_eq!(tokenizer.encode(&text).unwrap(), plain.get_ids());
            let mut decoder = tokenizer.decoder(&[]);
            let streamed: String = plain.get_ids().iter().map(|&id| decoder.push(id).unwrap()).collect();
            prop_assert_eq!(streamed + &decoder.finish().unwrap(), tokenizer.decode(plain.get_ids()).unwrap());
        }
    }

    #[test]
    fn a_damaged_tokenizer_loads_or_is_named(at in any::<usize>(), byte in any::<u8>(), truncate in any::<bool>()) {
        for name in ["bpe.model", "unigram.model", "bpe.bin"] {
            let mut bytes = fs::read(fixture(name)).unwrap();
            let at = at % bytes.len();
            bytes[at] = byte;
            bytes.truncate(if truncate { at } else { usize::MAX });
            if let Err(error) = Tokenizer::load(folder(&[(name, &bytes)]).path().join(name)) {
                assert_has(&error.to_string(), &format!("{name}: is not a usable tokenizer"));
            }
        }
    }
}
