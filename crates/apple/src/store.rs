//! The folders that programs are compiled from.
//!
//! The system keeps compiled programs itself, and finds one again by its folder's path. A lasting folder for each
//! program is thus what makes a second run skip the compiler. It is also the only record of what we have made the
//! system keep, so a folder goes only together with its compiled program.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anetrain_ane::{Cache, CacheUsage, Error, Result};

use crate::folder::Folder;

/// The name carries the layout's version.
const PROGRAMS: &str = "programs-v1";
pub(crate) const TEXT_FILE: &str = "model.mil";
/// The extension of an empty file whose time is that of the last use. It lies beside the folder and not in it,
/// because macOS 27 is strict about what a program's folder holds.
const USED: &str = "used";
const LIMIT_BYTES: u64 = 1 << 30;
pub(crate) const MODEL_PATH: &str = "@model_path/";

/// The weight file that MIL text names, relative to the program's folder.
pub(crate) fn weight_file(text: &str) -> std::result::Result<Option<&str>, String> {
    let quoted = |rest| str::split(rest, '"').next();
    let mut names = text.split("\"@model_path/").skip(1).filter_map(quoted);
    let Some(name) = names.next() else { return Ok(None) };
    if let Some(other) = names.find(|other| *other != name) {
        return Err(format!("it names two weight files, `{name}` and `{other}`, and one is the limit (R16)"));
    }
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    if !is_inside || name.is_empty() || name.eq_ignore_ascii_case(TEXT_FILE) {
        return Err(format!("`{MODEL_PATH}{name}` is not a place for a weight file"));
    }
    Ok(Some(name))
}

/// Every program's folder.
pub(crate) struct Store {
    root: PathBuf,
}

struct Entry {
    path: PathBuf,
    bytes: u64,
    used: Option<SystemTime>,
}

impl Store {
    pub fn new(cache: &Path) -> Self {
        let root = cache.join(PROGRAMS);
        Self { root: std::path::absolute(&root).unwrap_or(root) }
    }

    /// The program's folder, named by its hash. It is not evicted while the result lives.
    pub fn put(&self, text: &str, weights: Option<&[u8]>) -> Result<Folder> {
        let weights = match (weight_file(text).map_err(Error::Compile)?, weights) {
            (Some(name), None) => {
                return Err(Error::Compile(format!("it reads `{name}`, but no weight file was given")));
            }
            (name, bytes) => name.zip(bytes),
        };
        let hash = Cache::digest(&[text.as_bytes(), weights.map_or(&[], |(_, bytes)| bytes)]);
        let write = || {
            let folder = Folder::shared(&self.root.join(hash))?;
            folder.write(TEXT_FILE, text.as_bytes())?;
            weights.map_or(Ok(()), |(name, bytes)| folder.write(name, bytes))?;
            File::create(folder.path().with_extension(USED))?.set_modified(SystemTime::now())?;
            io::Result::Ok(folder)
        };
        write().map_err(|error| {
            let root = self.root.display();
            Error::Load(format!("cannot write to {root}: {error}; ANETRAIN_CACHE names another folder"))
        })
    }

    pub fn remove(&self, folder: &Folder) -> io::Result<()> {
        // A process that was killed in `put` has left none.
        let _ = fs::remove_file(folder.path().with_extension(USED));
        folder.remove()
    }

    pub fn usage(&self) -> io::Result<CacheUsage> {
        let entries = self.entries()?;
        Ok(CacheUsage { entries: entries.len(), bytes: entries.iter().map(|entry| entry.bytes).sum() })
    }

    /// Locks and returns the folders beyond the `kept` most recently used, leaving out those in use.
    pub fn surplus(&self, kept: usize) -> io::Result<Vec<Folder>> {
        let mut entries = self.entries()?;
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        let mut bytes = 0;
        let old = entries.iter().enumerate().filter(|(rank, entry)| {
            bytes += entry.bytes;
            *rank >= kept || bytes > LIMIT_BYTES
        });
        // Each lock is an open file, and a process on macOS starts with a limit of 256.
        Ok(old.filter_map(|(_, entry)| Folder::unused(&entry.path)).take(32).collect())
    }

    fn entries(&self) -> io::Result<Vec<Entry>> {
        let listing = match fs::read_dir(&self.root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing?,
        };
        let folders = listing.flatten().filter(|item| item.file_type().is_ok_and(|kind| kind.is_dir()));
        let describe = |path: PathBuf| {
            let used = fs::metadata(path.with_extension(USED)).and_then(|file| file.modified()).ok();
            Entry { bytes: bytes_in(&path), used, path }
        };
        Ok(folders.map(|item| describe(item.path())).collect())
    }
}

fn bytes_in(folder: &Path) -> u64 {
    let bytes = |item: fs::DirEntry| match item.metadata() {
        Ok(metadata) if metadata.is_dir() => bytes_in(&item.path()),
        metadata => metadata.map_or(0, |file| file.len()),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_file_stays_inside_its_folder() {
        let named = |name| weight_file(&format!("string(\"@model_path/{name}\")")).map(|name| name.is_some());
        assert_eq!(named("weights/weight.bin"), Ok(true));
        for name in ["../x.bin", "/x.bin", "a/../../x.bin", "Model.mil", ""] {
            assert!(named(name).is_err(), "{name}");
        }
        assert!(weight_file("\"@model_path/a\" \"@model_path/b\"").unwrap_err().contains("R16"));
    }

    #[test]
    fn the_layout_is_stable_and_damage_is_mended() {
        let cache = tempfile::tempdir().unwrap();
        let (store, text) = (Store::new(cache.path()), "\"@model_path/w/w.bin\"");
        let folder = cache.path().join("programs-v1").join(Cache::digest(&[text.as_bytes(), b"weights"]));
        for _ in 0..2 {
            store.put(text, Some(b"weights")).unwrap();
            assert_eq!(fs::read_to_string(folder.join("model.mil")).unwrap(), text);
            assert_eq!(fs::read(folder.join("w/w.bin")).unwrap(), b"weights");
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
            fs::write(folder.join("w/w.bin"), "weighs").unwrap();
        }
    }
}
