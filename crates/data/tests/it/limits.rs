//! Inputs without end. `cargo xtask data limits` runs larger ones, under a memory cap.

use anetrain_data::Chat;

use crate::common::*;

#[test]
fn an_endless_row_is_refused() {
    let megabytes = gzip(&[b'a'; 1 << 20]).repeat(33);
    for (name, start) in [("a.jsonl", "\n{\"text\": \""), ("a.csv", "text\n")] {
        let error = read(name, [gzip(start.as_bytes()), megabytes.clone()].concat()).unwrap_err();
        assert_eq!(error, format!("{name}:2: the row is longer than the limit of 32 MiB"));
    }
}

#[test]
fn deep_or_wide_json_is_refused() {
    let deep = "[".repeat(100_000);
    assert_eq!(read("a.json", &deep).unwrap_err(), "a.json:1: the JSON is nested more than 100 deep");
    assert_has(
        &read("a.csv", format!("messages\n{deep}")).unwrap_err(),
        "a.csv:2: `messages` is text, and not a list",
    );
    let wide = format!("{{\"text\": [{}0]}}", "0,".repeat(2 << 20));
    assert_has(&read("a.json", wide).unwrap_err(), "the row has more than 1048576 values");
}

#[test]
fn a_template_that_never_ends_or_grows_without_end_is_refused() {
    let doubling = |start: &str, step: &str, end: &str| {
        format!(
            "{{% set n = namespace(v={start}) %}}{{% for _ in range(60) %}}{{% set n.v = {step} %}}{{% endfor %}}{end}"
        )
    };
    let shared = "{% set v = [v or 1, v or 1] %}".repeat(60);
    for (source, cause) in [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(),
            "does not end",
        ),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(), "recursion"),
        ("{% for a in range(99999) %}{{ 'a' * 999 }}{% endfor %}".into(), "output is over the limit"),
        (doubling("'ab'", "n.v ~ n.v", ""), "does not end"),
        (doubling("[1]", "[n.v, n.v]", "{{ n.v ~ '' }}"), "does not end"),
        (format!("{shared}{{{{ v | tojson }}}}"), "does not end"),
        (format!("{shared}{{{{ ''.join(v) }}}}"), "does not end"),
        ("{{ ('a,' * 3000000).split(',') }}".into(), "does not end"),
        ("{{ '{:9999999999}'.format('a') }}".into(), "does not end"),
        (doubling("[1]", "[[[n.v]]]", ""), "nested too deeply"),
        ("{{".to_owned() + &"(".repeat(100_000), "syntax error"),
    ] {
        let error = BYTES.with_chat_template(&source).render_chat(&Chat::user("Hi"), true).unwrap_err();
        assert_has(&error.to_string(), cause);
    }
}
