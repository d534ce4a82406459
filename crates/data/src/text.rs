//! Text files as one token stream: tokenized in parallel, in bounded memory, with the ids that tokenizing each
//! file in one piece would give.

use std::io::Read;
use std::path::Path;

use rayon::prelude::*;

use crate::error::InFile;
use crate::progress::Meter;
use crate::{Error, Files, Result, Tokenizer, input};

const BLOCK_BYTES: usize = 1 << 16;
/// How much text on each side of a cut is tokenized to see whether the cut changes any token.
const CONTEXT_BYTES: usize = 64;
const BLOCKS_PER_THREAD: usize = 8;
/// Real text has white space far more often. Past this, the file is taken to be something else.
const MAX_LINE_BYTES: usize = 256 << 20;

/// Calls `visit` with a text file's contents, block by block.
pub(crate) fn for_each_block(
    path: &Path,
    meter: &mut Meter<'_>,
    mut visit: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let mut reader = input::open(path, &meter.counter)?;
    let (mut block, mut line, mut line_bytes) = (Vec::new(), 1, 0);
    while reader.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut block).in_file(path)? > 0 {
        let fault = |at: usize, cause: &str| Error::row(path, line + input::count_lines(&block[..at]), cause);
        let text = match std::str::from_utf8(&block) {
            Ok(text) => text,
            Err(error) if error.error_len().is_some() => {
                return Err(fault(error.valid_up_to(), input::NOT_UTF8));
            }
            // The block ends inside a character, which the next one completes.
            Err(_) => block.utf8_chunks().next().map_or("", |chunk| chunk.valid()),
        };
        if let Some(at) = text.find('\0') {
            return Err(fault(
                at,
                "has a zero byte, so this is not text; a token file's name must end in .bin",
            ));
        }
        line_bytes = text.rfind('\n').map_or(line_bytes + text.len(), |at| text.len() - at);
        if line_bytes > MAX_LINE_BYTES {
            return Err(fault(
                0,
                &format!("the line is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20),
            ));
        }
        visit(text)?;
        line += input::count_lines(text.as_bytes());
        block.drain(..text.len());
        meter.report()?;
    }
    if block.is_empty() { Ok(()) } else { Err(Error::row(path, line, input::NOT_UTF8)) }
}

/// Sends the files' ids to `sink` in order. Each file opens as the tokenizer opens any text, which may be with a
/// start token, and the end token stands between files.
pub(crate) fn tokenize(
    files: &Files,
    tokenizer: &Tokenizer,
    meter: &mut Meter<'_>,
    sink: &mut dyn FnMut(&[u32]) -> Result<()>,
) -> Result<()> {
    let mut batch = Batch { tokenizer, pieces: Vec::new(), bytes: 0, sink };
    let mut separator = None;
    for path in files.paths() {
        let opening = separator.iter().chain(tokenizer.opening()).copied().collect();
        let mut piece = Piece { opening, ..Piece::default() };
        for_each_block(path, meter, |block| {
            piece.text.push_str(block);
            if piece.text.len() >= BLOCK_BYTES {
                let next = piece.split_off(tokenizer)?;
                batch.push(std::mem::replace(&mut piece, next))?;
            }
            Ok(())
        })?;
        if !piece.text.is_empty() {
            batch.push(piece)?;
            separator = tokenizer.eos_id();
        }
    }
    batch.flush()
}

/// A stretch of a file. It is tokenized behind the end of the piece before, so that it does not count as the
/// start of a text, to which SentencePiece would add a space.
#[derive(Default)]
struct Piece {
    opening: Vec<u32>,
    text: String,
    /// How many of `text`'s first tokens belong to the piece before.
    borrowed: usize,
}

impl Piece {
    /// Ends this piece at a token boundary near its end, and returns the next.
    fn split_off(&mut self, tokenizer: &Tokenizer) -> Result<Self> {
        let text = &self.text;
        let last = text.floor_char_boundary(text.len() - CONTEXT_BYTES);
        let starts = || text[..last].char_indices().rev().take(BLOCK_BYTES / 8);
        let after_word =
            |&(at, c): &(usize, char)| c.is_whitespace() && !text[..at].ends_with(char::is_whitespace);
        let punctuation = |&(_, c): &(usize, char)| !c.is_alphanumeric();
        let likely = starts().filter(after_word).take(16).chain(starts().filter(punctuation).take(16));
        let context = |cut: usize| text.floor_char_boundary(cut - CONTEXT_BYTES);
        let mut cut = last;
        for (at, _) in likely.chain(starts().take(32)) {
            let both = tokenizer.encode(&text[context(at)..text.floor_char_boundary(at + CONTEXT_BYTES)])?;
            if both.starts_with(&tokenizer.encode(&text[context(at)..at])?) {
                cut = at;
                break;
            }
        }
        let left = tokenizer.encode(&text[context(cut)..cut])?;
        // Where no cut is clean, the next piece starts afresh: the ids may differ there, but no text is lost.
        let clean = cut != last;
        let (start, borrowed) = if clean { (context(cut), left.len()) } else { (cut, 0) };
        let next = Self { opening: Vec::new(), text: text[start..].to_owned(), borrowed };
        self.text.truncate(cut);
        Ok(next)
    }
}

struct Batch<'a> {
    tokenizer: &'a Tokenizer,
    pieces: Vec<Piece>,
    bytes: usize,
    sink: &'a mut dyn FnMut(&[u32]) -> Result<()>,
}

impl Batch<'_> {
    fn push(&mut self, piece: Piece) -> Result<()> {
        self.bytes += piece.text.len();
        self.pieces.push(piece);
        if self.bytes >= BLOCK_BYTES * BLOCKS_PER_THREAD * rayon::current_num_threads() {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let tokenizer = self.tokenizer;
        let encoded =
            self.pieces.par_iter().map(|piece| tokenizer.encode(&piece.text)).collect::<Result<Vec<_>>>()?;
        for (piece, ids) in self.pieces.drain(..).zip(encoded) {
            (self.sink)(&piece.opening)?;
            (self.sink)(ids.get(piece.borrowed..).unwrap_or_default())?;
        }
        self.bytes = 0;
        Ok(())
    }
}
