//! Holds the generated parts of the pages in `docs/` equal to the code.

use std::{env, fs, path::Path};

const BEGIN: &str = "<!-- generated -->\n";
const END: &str = "<!-- end -->";

/// A Markdown table.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut text = format!("| {} |\n{}|\n", header.join(" | "), "|---".repeat(N));
    text.extend(rows.into_iter().map(|row| format!("| {} |\n", row.join(" | "))));
    text
}

/// Compares the marked sections of a page with `sections`, in order. With `UPDATE_DOCS` set, rewrites them.
#[track_caller]
pub(crate) fn assert_sections(page: &str, sections: &[String]) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page);
    let found = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    assert_eq!(found.matches(BEGIN).count(), sections.len(), "the generated sections of {page}");
    let mut parts = found.split(BEGIN);
    let mut expected = parts.next().unwrap().to_owned();
    for (part, section) in parts.zip(sections) {
        expected.extend([BEGIN, section, END, part.split_once(END).unwrap().1]);
    }
    if env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, expected).unwrap();
    }
    assert!(found == expected, "docs/{page} is stale: run `UPDATE_DOCS=1 cargo test -p anetrain-mil --lib`");
}
