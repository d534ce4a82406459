//! Ollama's Modelfile.
//!
//! Ollama's templates are in Go's language, not Jinja. Rather than translate one, this renders chats
//! whose texts are markers, and reads off what the model's template puts between them.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use super::vocabulary::Pieces;
use super::{Exported, Vocabulary};
use crate::Model;
use crate::error::{Error, Result};
use crate::files::write_file;

/// Renders `(role, content)` turns and the prompt for an answer, or gives `None` if the template refuses.
type Render<'a> = &'a dyn Fn(&[(&str, &str)]) -> Option<String>;

const SYSTEM: (&str, &str) = ("system", "\u{f8e0}0\u{f8e1}");
const TURNS: [(&str, &str); 5] = [
    ("user", "\u{f8e0}1\u{f8e1}"),
    ("assistant", "\u{f8e0}2\u{f8e1}"),
    ("user", "\u{f8e0}3\u{f8e1}"),
    ("assistant", "\u{f8e0}4\u{f8e1}"),
    ("user", "\u{f8e0}5\u{f8e1}"),
];

impl Model {
    /// Writes the Modelfile for the file `gguf` beside it: as `Modelfile`, or as `NAME.Modelfile` if
    /// that name is another model's.
    ///
    /// `render` applies the chat template to `(role, content)` turns and adds the prompt for an answer.
    /// It gives `None` if the template refuses them.
    pub fn export_modelfile(
        &self,
        gguf: &Path,
        vocabulary: &Vocabulary<'_>,
        render: impl Fn(&[(&str, &str)]) -> Option<String>,
    ) -> Result<Exported> {
        let pieces = Pieces::read(vocabulary, Some(self.config.vocab)).map_err(Error::Request)?;
        let token = |id: u32| pieces.tokens.get(id as usize).map_or("", String::as_str);
        let name = gguf.file_name().and_then(|name| name.to_str()).filter(|name| is_plain_value(name));
        let name =
            name.ok_or_else(|| Error::file(gguf, "a Modelfile cannot name this file; use plain characters"))?;
        let from = format!("# Written by anetrain.\nFROM \"./{name}\"\n");
        let (mut text, mut warnings) = (from.clone(), Vec::new());

        // Ollama adds the start token by itself.
        let bos = vocabulary.bos.filter(|_| vocabulary.adds_bos).map_or("", token);
        match vocabulary.chat_template.map(|_| Layout::probe(&render)) {
            None => text.push_str("TEMPLATE \"\"\"{{ .Prompt }}\"\"\"\n"),
            Some(None) => {
                warnings.push("the chat template has no plain turns; give the Modelfile a TEMPLATE".into())
            }
            Some(Some(layout)) => {
                if !layout.opening.starts_with(bos) {
                    warnings.push(format!(
                        "llama.cpp and Ollama will start chats with {bos}, which the template does not"
                    ));
                }
                let _ = writeln!(text, "TEMPLATE \"\"\"{}\"\"\"", layout.go_template(bos));
            }
        }
        for stop in self.stop_ids.iter().map(|&id| token(id)).filter(|stop| is_plain_value(stop)) {
            let _ = writeln!(text, "PARAMETER stop \"{stop}\"");
        }
        text.push_str(&self.sampling_parameters());

        let usual = gguf.with_file_name("Modelfile");
        let taken = usual.exists() && !fs::read_to_string(&usual).is_ok_and(|old| old.starts_with(&from));
        let path = if taken { gguf.with_extension("Modelfile") } else { usual };
        write_file(&path, text.as_bytes())?;
        Ok(Exported { files: vec![path], warnings, merge_error: None })
    }

    /// The model's own sampling settings. Ollama would otherwise penalise repeats, which changes even
    /// greedy answers.
    fn sampling_parameters(&self) -> String {
        let setting = |key: &str| self.generation.get(key).and_then(serde_json::Value::as_f64);
        let penalty = ("repeat_penalty", setting("repetition_penalty").or(Some(1.0)));
        let settings = ["temperature", "top_p", "top_k"].map(|key| (key, setting(key)));
        settings
            .iter()
            .chain([&penalty])
            .filter_map(|(key, value)| Some(format!("PARAMETER {key} {}\n", (*value)?)))
            .collect()
    }
}

/// A Modelfile's values have no escapes.
fn is_plain_value(text: &str) -> bool {
    !text.is_empty() && !text.contains(|c: char| c == '"' || c.is_control())
}

/// What a template puts around the texts of a chat.
#[derive(Debug)]
struct Layout {
    /// Before the first question, with any default system message.
    opening: String,
    /// Before a system message, and between it and the first question.
    system: Option<[String; 2]>,
    before_answer: String,
    before_question: String,
    /// After the last question.
    prompt: String,
}

impl Layout {
    fn probe(render: Render<'_>) -> Option<Self> {
        let [opening, before_answer, before_question, prompt] = gaps(render, &TURNS[..3])?.try_into().ok()?;
        let repeats = [&opening, &before_answer, &before_question, &before_answer, &before_question, &prompt];
        if !gaps(render, &TURNS)?.iter().eq(repeats)
            || !gaps(render, &TURNS[..1])?.iter().eq([&opening, &prompt])
        {
            return None;
        }
        let system = gaps(render, &[SYSTEM, TURNS[0]]).map(|gaps| [gaps[0].clone(), gaps[1].clone()]);
        Some(Self { opening, system, before_answer, before_question, prompt })
    }

    fn go_template(&self, bos: &str) -> String {
        let start = |text: &str| literal(text.strip_prefix(bos).unwrap_or(text));
        // A template that takes no system message gets it at the head of the first question.
        let (before, after) = match &self.system {
            Some([before, after]) => (start(before), literal(after)),
            None => (start(&self.opening), "\n\n".into()),
        };
        [
            "{{ if .System }}",
            &before,
            "{{ .System }}",
            &after,
            "{{ else }}",
            &start(&self.opening),
            "{{ end }}",
            "{{ $answered := false }}{{ range .Messages }}",
            "{{ if eq .Role \"user\" }}{{ if $answered }}",
            &literal(&self.before_question),
            "{{ end }}",
            "{{ .Content }}{{ $answered = false }}",
            "{{ else if eq .Role \"assistant\" }}",
            &literal(&self.before_answer),
            "{{ .Content }}{{ $answered = true }}",
            "{{ end }}{{ end }}",
            "{{ if not $answered }}",
            &literal(&self.prompt),
            "{{ end }}",
        ]
        .concat()
    }
}

/// The text before, between and after the turns' markers.
fn gaps(render: Render<'_>, turns: &[(&str, &str)]) -> Option<Vec<String>> {
    let text = render(turns)?;
    let (mut rest, mut gaps) = (text.as_str(), Vec::new());
    for (_, marker) in turns {
        let (gap, after) = rest.split_once(marker)?;
        gaps.push(gap.to_owned());
        rest = after;
    }
    gaps.push(rest.into());
    gaps.iter().all(|gap| !gap.contains('\u{f8e0}')).then_some(gaps)
}

/// Text as text: a brace could open an action, a quote could end the Modelfile's value, and its parser
/// drops what Go does not call printable.
fn literal(text: &str) -> String {
    let plain =
        |c: char| c.is_alphanumeric() || " \n\t".contains(c) || (c.is_ascii_graphic() && !"{\"".contains(c));
    let spell = |c: char| if plain(c) { c.into() } else { format!("{{{{ \"\\U{:08x}\" }}}}", u32::from(c)) };
    text.chars().map(spell).collect()
}
