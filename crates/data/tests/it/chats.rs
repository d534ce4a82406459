//! Templates and targets.

use anetrain_data::{Chat, Tokenizer, Warning};
use serde_json::{Value, json};

use crate::common::*;

const ONE_TURN: &str = r#"{"prompt": "Hi", "completion": "Yo"}"#;

fn assert_as_transformers(tokenizer: &Tokenizer, template: &str) {
    let data = open(fixture("chats.jsonl"), tokenizer, 2000).unwrap();
    let wanted: Vec<Value> = expected(template);
    assert_eq!(data.len(), wanted.len());
    for ((example, wanted), text) in examples(&data).iter().zip(wanted).zip(marked(&data)) {
        let targets: Vec<_> = (0..example.ids.len()).filter(|&at| example.targets[at]).collect();
        assert_eq!(json!({"ids": example.ids, "targets": targets}), wanted, "{template}: {text}");
    }
}

/// The templates pad with the end marker, drop thoughts from earlier turns, write their own start token, trim,
/// change the marker after a tool call, and look back at calls.
#[test]
fn ids_and_targets_equal_those_of_transformers() {
    for template in ["chatml", "thinking", "headers", "brackets"] {
        assert_as_transformers(&with_template(template), template);
    }
}

#[test]
fn targets_need_no_generation_marks() {
    let source = fixture_text("templates/chatml.jinja")
        .replace("{%- generation %}", "")
        .replace("{%- endgeneration %}", "");
    assert_as_transformers(&base().with_chat_template(&source), "chatml");
}

#[test]
fn the_jinja_dialect_is_that_of_transformers() {
    let row: Value =
        fixture_text("chats.jsonl").lines().find(|line| line.contains("\"tools\"")).unwrap().parse().unwrap();
    let mut chat = Chat::default();
    (chat.messages, chat.tools) =
        (row["messages"].as_array().unwrap().clone(), row["tools"].as_array().unwrap().clone());
    let render = |source| {
        base().with_chat_template(source).render_chat(&chat, false).unwrap_or_else(|error| error.to_string())
    };
    let sources = fixture_text("dialect.txt");
    let pairs = sources.lines().map(render).zip(expected::<Vec<String>>("dialect"));
    assert_eq!(pairs.filter(|(ours, theirs)| ours != theirs).collect::<Vec<_>>(), []);
}

#[test]
fn there_is_one_start_token_and_one_end_token() {
    let tokenizer = with_template("headers");
    let rows = format!("{ONE_TURN}\n{}\n{}", r#"{"text": "a"}"#, r#"{"text": "<s>a</s>"}"#);
    assert_eq!(
        marked(&read_with("a.jsonl", rows, &tokenizer, 100).unwrap()),
        [
            "<s><|im_start|>user\n\nHi<|im_end|><|im_start|>assistant\n\n⟦Yo<|im_end|>⟧",
            "<s>⟦a</s>⟧",
            "<s>⟦a</s>⟧"
        ]
    );
    assert_eq!(marked(&read("a.jsonl", r#"{"text": "a"}"#).unwrap()), ["a⟦<|endoftext|>⟧"]);
}

#[test]
fn a_base_model_is_warned_of_the_marker_and_stops_at_both() {
    let tokenizer = with_template("chatml");
    let data = read_with("a.jsonl", ONE_TURN, &tokenizer, 100).unwrap();
    let warning = Warning::UntrainedMarker { marker: "<|im_end|>".into(), eos: "</s>".into() };
    assert_eq!(data.summary().warnings, [warning]);
    assert_eq!(tokenizer.stop_ids(), [1, 3]);

    let instruct = folder(&[("generation_config.json", br#"{"eos_token_id": [1, 3]}"#)]);
    tokenizer.save(instruct.path()).unwrap();
    let data = read_with("a.jsonl", ONE_TURN, &Tokenizer::load(instruct.path()).unwrap(), 100).unwrap();
    assert_eq!(data.summary().warnings, []);
}

#[test]
fn a_model_with_no_template_gets_the_built_in_one() {
    let data = read_with("a.jsonl", ONE_TURN, &base(), 100).unwrap();
    assert_eq!(marked(&data), ["<s><|user|>\nHi</s>\n<|assistant|>\n⟦Yo</s>⟧\n"]);
    assert_eq!(data.summary().warnings, [Warning::DefaultTemplate]);
    assert!(data.tokenizer().unwrap().chat_template().is_some());
}

#[test]
fn a_row_whose_prompt_fills_the_length_is_skipped() {
    let long = json!({"prompt": "x".repeat(100), "completion": "y"}).to_string();
    let cut = json!({"prompt": "x", "completion": "y".repeat(40)}).to_string();
    let data = read_with("a.jsonl", format!("{ONE_TURN}\n{long}\n{cut}"), &BYTES, 32).unwrap();
    let summary = data.summary();
    // A chat has 7 tokens around its prompt, and an end token and a line break after its answer.
    assert_eq!((summary.examples, summary.skipped, summary.cut, summary.targets), (2, 1, 1, 3 + 26));
    assert_eq!(summary.lengths.map(|l| (l.min, l.median, l.max)), Some((12, 49, 109)));
    assert_eq!((data.longest(), data.get(1).ids.len()), (32, 33));
    assert_has(&warnings(&data), "a.jsonl:2): the prompt fills the sequence length of 32");
    assert_has(&warnings(&data), "a.jsonl:3); --seq-len 108");
    assert_has(
        &read_with("a.jsonl", long, &BYTES, 32).unwrap_err(),
        "has no rows to train on; skipped 1 row",
    );
}

#[test]
fn a_cut_that_takes_no_target_is_not_reported() {
    let cuts = [10, 9].map(|seq_len| read_with("a.jsonl", ONE_TURN, &BYTES, seq_len).unwrap().summary().cut);
    assert_eq!(cuts, [0, 1]);
}

#[test]
fn a_cut_between_turns_is_reported() {
    let row = fixture_text("chats.jsonl").lines().next().unwrap().to_owned();
    for seq_len in 10..23 {
        assert_eq!(read_with("a.jsonl", &row, &BYTES, seq_len).unwrap().summary().cut, 1, "{seq_len}");
    }
}

#[test]
fn what_a_template_leaves_out_is_reported() {
    let plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}";
    let notes = warnings(&open(fixture("chats.jsonl"), &base().with_chat_template(plain), 2000).unwrap());
    assert_has(&notes, "chats.jsonl:6), the chat template leaves out `tools`");
    assert_has(&notes, "chats.jsonl:6), the chat template leaves out `tool_calls`");
    assert_has(&notes, "chats.jsonl:5), a message spells one of the model's special tokens");
    let error = read_with("a.jsonl", ONE_TURN, &base().with_chat_template("{{ messages[0].content }}"), 99)
        .unwrap_err();
    assert_has(&error, "a.jsonl:1: chat template: message 2 is not in its output");
}

#[test]
fn a_template_that_refuses_a_chat_names_the_row() {
    let strict = "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}\
                  {{ m.content }}</s>{% endfor %}";
    let error = open(fixture("chats.jsonl"), &base().with_chat_template(strict), 2000).unwrap_err();
    assert_has(&error.to_string(), "chats.jsonl:2: chat template: No system role");
}

#[test]
fn openai_tool_calls_suit_a_template_that_needs_text_and_objects() {
    let source = "{% for m in messages %}{{ '>' + m.content }}{% for c in m.tool_calls %}{{ c.function.name }}\
                  {% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}{% endfor %}</s>{% endfor %}";
    let call = json!({"id": "1", "type": "function", "function": {"name": "add", "arguments": "{\"a\": 1}"}});
    let row = json!({"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": null, "tool_calls": [call]}]});
    let data = read_with("a.jsonl", row.to_string(), &base().with_chat_template(source), 99).unwrap();
    assert_eq!(marked(&data), [">Go</s>⟦>add a=1</s>⟧"]);
}

#[test]
fn a_chat_longer_than_a_block_keeps_its_ids_and_targets() {
    let (tokenizer, question) =
        (with_template("chatml"), "When the wind is in the wést, wait.\n".repeat(4000));
    let mut chat = Chat::user(&question);
    chat.push("assistant", "Yes.");
    let data =
        read_with("a.jsonl", json!({"messages": chat.messages}).to_string(), &tokenizer, 1 << 20).unwrap();
    assert_eq!(data.get(0).ids, tokenizer.encode_chat(&chat, false).unwrap());
    assert!(marked(&data)[0].ends_with("assistant\n⟦Yes.<|im_end|>⟧\n"));
}
