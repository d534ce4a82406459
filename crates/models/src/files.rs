//! Reading JSON files as people save them, and writing files that are whole or absent.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::error::{At, Error, Result};

pub(crate) type Object = Map<String, Value>;

/// The largest config or index that is read. The index of a 405B model is 0.1 MB.
const MAX_JSON_BYTES: u64 = 16 << 20;

/// Reads a file that holds one JSON object. `serde_json` refuses nesting past 128 levels.
pub(crate) fn read_json(path: &Path) -> Result<Object> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes)).at(path)?;
    if bytes.len() as u64 > MAX_JSON_BYTES {
        return Err(Error::file(path, format!("is larger than the limit of {} MiB", MAX_JSON_BYTES >> 20)));
    }
    parse_object(&decode(&bytes)).at(path)
}

pub(crate) fn parse_object(text: &str) -> Result<Object, String> {
    match serde_json::from_str(text) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err("should hold a JSON object".into()),
        Err(error) => Err(format!("is not valid JSON: {error}")),
    }
}

/// UTF-8, or UTF-16 with a byte order mark. Stray bytes become U+FFFD, which no key or number holds.
fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// A file under a temporary name. It takes its real name in [`Staged::commit`], or is removed.
#[derive(Debug)]
pub(crate) struct Staged {
    path: PathBuf,
    temporary: PathBuf,
    writer: BufWriter<File>,
}

impl Staged {
    pub fn create(path: &Path) -> Result<Self> {
        let Some(name) = path.file_name() else { return Err(Error::file(path, "names no file")) };
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder).at(folder)?;
        }
        // The name is fixed, so that what a killed process leaves is replaced by the next save.
        let temporary = path.with_file_name(format!(".{}.partial", name.display()));
        let writer = BufWriter::with_capacity(1 << 20, File::create(&temporary).at(path)?);
        Ok(Self { path: path.into(), temporary, writer })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).at(&self.path)
    }

    pub fn commit(mut self) -> Result<()> {
        self.writer.flush().and_then(|()| self.writer.get_ref().sync_all()).at(&self.path)?;
        fs::rename(&self.temporary, &self.path).at(&self.path)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // After a commit there is nothing to remove.
        let _ = fs::remove_file(&self.temporary);
    }
}

pub(crate) fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = Staged::create(path)?;
    file.write(bytes)?;
    file.commit()
}

pub(crate) fn write_json(path: &Path, object: Object) -> Result<()> {
    write_file(path, format!("{:#}\n", Value::Object(object)).as_bytes())
}

/// Some writers spell 64 as 64.0.
fn whole(value: &Value) -> Option<usize> {
    value.as_f64().filter(|x| *x >= 0.0 && x.fract() == 0.0).map(|x| x as usize)
}

/// Typed access to a JSON object, with errors that name the key. `null` counts as absent.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a Object);

impl<'a> Fields<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn typed<T>(
        self,
        key: &str,
        wanted: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let wrong = |value: &Value| format!("`{key}` should be {wanted}, not {:.60}", value.to_string());
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn count(self, key: &str) -> Result<Option<usize>, String> {
        self.typed(key, "a whole number", whole)
    }

    pub fn number(self, key: &str) -> Result<Option<f64>, String> {
        self.typed(key, "a number", Value::as_f64)
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>, String> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>, String> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn object(self, key: &str) -> Result<Option<Fields<'a>>, String> {
        self.typed(key, "an object", |value| value.as_object().map(Fields))
    }

    /// One token id or a list of them. Old configs write -1 for none.
    pub fn ids(self, key: &str) -> Result<Vec<u32>, String> {
        let read = |value: &Value| {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let present = list.iter().filter(|id| id.as_i64() != Some(-1));
            present.map(|id| u32::try_from(whole(id)?).ok()).collect::<Option<Vec<u32>>>()
        };
        Ok(self.typed(key, "a token id or a list of them", read)?.unwrap_or_default())
    }

    /// A value that must be present, read by one of the methods above.
    pub fn need<T>(
        self,
        key: &str,
        read: impl Fn(Self, &str) -> Result<Option<T>, String>,
    ) -> Result<T, String> {
        read(self, key)?.ok_or_else(|| format!("`{key}` is missing"))
    }
}
