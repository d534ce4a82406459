//! What is odd about a row but does not stop it from being trained. Each note completes "in 3 rows, ".

use serde_json::Value;

use crate::{Chat, Tokenizer};

/// Characters that look like others, or like nothing, and tokenize differently.
pub(super) fn of_text(text: &str) -> impl Iterator<Item = &'static str> {
    let mut found = [false; 3];
    for c in text.chars().filter(|c| !(' '..='~').contains(c)) {
        match c {
            '\n' | '\t' | '\r' => {}
            '\u{a0}' => found[0] = true,
            '\u{300}'..='\u{36f}' => found[1] = true,
            _ => found[2] |= c.is_control(),
        }
    }
    let notes = [
        "the text has no-break spaces, which are trained as they are",
        "the text has accents stored apart from their letters (NFD), unlike typed text; they are not normalized",
        "the text has control characters, such as terminal colour codes, which are trained as they are",
    ];
    notes.into_iter().zip(found).filter_map(|(note, found)| found.then_some(note))
}

pub(super) fn of_chat(chat: &Chat, rendered: &str, tokenizer: &Tokenizer) -> Vec<&'static str> {
    let contents = || chat.messages.iter().filter_map(|message| message["content"].as_str());
    let calls = chat.messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
    let is_blank_question = |message: &Value| {
        message["role"] == "user" && message["content"].as_str().is_some_and(|text| text.trim().is_empty())
    };
    let notes = [
        (
            contents().any(|text| tokenizer.spells_special(text)),
            "a message spells one of the model's special tokens, which is read as that token, as in transformers",
        ),
        (
            contents().any(|text| (text.starts_with(' ') || text.ends_with(' ')) && rendered.contains(text)),
            "a message starts or ends with a space, which is kept",
        ),
        (chat.messages.iter().any(is_blank_question), "a user's turn is empty"),
        (
            is_left_out(&chat.tools, rendered),
            "the chat template leaves out `tools`, so the model will not see them",
        ),
        (
            is_left_out(calls, rendered),
            "the chat template leaves out `tool_calls`, so the model will not learn them",
        ),
    ];
    notes.into_iter().filter_map(|(holds, note)| holds.then_some(note)).chain(of_text(rendered)).collect()
}

/// Whether the first of these tools, or calls, is not named in the rendered chat.
fn is_left_out<'a>(functions: impl IntoIterator<Item = &'a Value>, rendered: &str) -> bool {
    let name = |function: &'a Value| function["function"]["name"].as_str().or(function["name"].as_str());
    functions.into_iter().next().and_then(name).is_some_and(|name| !rendered.contains(name))
}
