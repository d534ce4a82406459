//! TensorBoard's event files: protocol buffers (`event.proto`, `summary.proto`) in TFRecord frames.
//!
//! Each start of a run replaces the file with a new one, which the caller fills from the run's own logs. So
//! after a resume every reader sees each update once, whether or not it knows how to discard stale ones.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anetrain_train::{Event, Sample, Update};
use anyhow::Context;

const FOLDER: &str = "tensorboard";
const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".anetrain";

pub struct TensorBoard {
    file: File,
    path: PathBuf,
    /// The clock time at which the run would have begun, had it never paused.
    origin_s: f64,
    elapsed_s: f64,
    prompts: Vec<String>,
}

impl TensorBoard {
    /// Begins the file of a run that has so far trained for `elapsed_s`.
    pub fn create(run: &Path, elapsed_s: f64) -> anyhow::Result<Self> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let dir = run.join(FOLDER);
        // TensorBoard reads a folder's files in the order of their names.
        let path = dir.join(format!("{PREFIX}{}.{:06}{SUFFIX}", now.as_secs(), now.subsec_micros()));
        let file = clear(&dir).and_then(|()| File::create(&path));
        let file = file.with_context(|| format!("cannot write in {}", dir.display()))?;
        let origin_s = now.as_secs_f64() - elapsed_s;
        let mut board = Self { file, path, origin_s, elapsed_s: 0.0, prompts: Vec::new() };
        board.record(0, Message::default().bytes(3, b"brain.Event:2"))?;
        // `SessionLog { status: START }` makes a running TensorBoard forget the file that this one replaces.
        board.record(0, Message::default().message(7, Message::default().integer(1, 1)))?;
        Ok(board)
    }

    pub fn write(&mut self, event: &Event) -> anyhow::Result<()> {
        let (step, values) = match event {
            Event::Update(update) => {
                self.elapsed_s = update.elapsed_s;
                (update.step, scalars(update))
            }
            Event::Validation(validation) => {
                (validation.step, vec![scalar("valid/loss", validation.valid_loss)])
            }
            Event::Sample(sample) => (sample.step, vec![self.sample(sample)]),
            _ => return Ok(()),
        };
        let summary = values.into_iter().fold(Message::default(), |summary, value| summary.message(1, value));
        self.record(step, Message::default().message(5, summary))
    }

    /// A string tensor for the text plugin, with one tag for each prompt.
    fn sample(&mut self, sample: &Sample) -> Message {
        let index = self.prompts.iter().position(|prompt| *prompt == sample.prompt).unwrap_or_else(|| {
            self.prompts.push(sample.prompt.clone());
            self.prompts.len() - 1
        });
        let markdown =
            format!("Prompt:\n\n{}\nModel:\n\n{}", verbatim(&sample.prompt), verbatim(&sample.text));
        const DT_STRING: u64 = 7;
        let tensor = Message::default().integer(1, DT_STRING).bytes(2, &[]).bytes(8, markdown.as_bytes());
        let metadata = Message::default().message(1, Message::default().bytes(1, b"text"));
        Message::default()
            .bytes(1, format!("sample/{}", index + 1).as_bytes())
            .message(8, tensor)
            .message(9, metadata)
    }

    fn record(&mut self, step: u64, what: Message) -> anyhow::Result<()> {
        let event = what.double(1, self.origin_s + self.elapsed_s).integer(2, step).0;
        let length = (event.len() as u64).to_le_bytes();
        let frame = [&length[..], &masked_crc(&length), &event, &masked_crc(&event)].concat();
        self.file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Makes the folder, and removes the event files that we wrote there before.
fn clear(dir: &Path) -> std::io::Result<()> {
    fs::create_dir_all(dir)?;
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX)) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn scalars(update: &Update) -> Vec<Message> {
    let values = [
        ("train/loss", Some(update.loss)),
        ("train/grad_norm", Some(update.grad_norm)),
        ("train/lr", Some(update.lr)),
        ("train/loss_scale", update.loss_scale),
        ("system/tokens_per_s", Some(update.tokens_per_s)),
        ("system/ane_share", update.ane_share),
        ("system/memory_mb", update.memory_bytes.map(|bytes| bytes as f64 / 1e6)),
    ];
    values.into_iter().filter_map(|(tag, value)| Some(scalar(tag, value?))).collect()
}

fn scalar(tag: &str, value: f64) -> Message {
    Message::default().bytes(1, tag.as_bytes()).float(2, value as f32)
}

/// TensorBoard renders text as Markdown, in which only an indented block stays as it is.
fn verbatim(text: &str) -> String {
    text.replace("\r\n", "\n").split(['\n', '\r']).map(|line| format!("    {line}\n")).collect()
}

/// TFRecord's rotated CRC-32C.
fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// An encoded protocol buffer. Each method appends the field with the given number.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn integer(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn double(self, field: u64, value: f64) -> Self {
        self.varint(field << 3 | 1).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u64, value: &[u8]) -> Self {
        self.varint(field << 3 | 2).varint(value.len() as u64).raw(value)
    }

    fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | 5).raw(&value.to_le_bytes())
    }

    fn message(self, field: u64, value: Self) -> Self {
        self.bytes(field, &value.0)
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_crc32c() {
        let unmasked = u32::from_le_bytes(masked_crc(b"123456789")).wrapping_sub(0xa282_ead8).rotate_left(15);
        assert_eq!(unmasked, 0xe306_9283, "the algorithm's published check value");
    }

    #[test]
    fn fields_are_encoded_as_in_the_protobuf_guide() {
        let message = Message::default().message(3, Message::default().integer(1, 150));
        assert_eq!(message.0, [0x1a, 0x03, 0x08, 0x96, 0x01]);
    }

    #[test]
    fn a_new_start_replaces_only_our_own_file() {
        let run = tempfile::tempdir().unwrap();
        TensorBoard::create(run.path(), 0.0).unwrap();
        let foreign = run.path().join(FOLDER).join("events.out.tfevents.1.laptop");
        fs::write(&foreign, "theirs").unwrap();
        let second = TensorBoard::create(run.path(), 0.0).unwrap();
        assert!(foreign.exists() && second.path.exists());
        assert_eq!(fs::read_dir(run.path().join(FOLDER)).unwrap().count(), 2);
    }
}
