//! Models from the Hugging Face hub, kept in the cache that `huggingface_hub` uses.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use crate::error::{Error, Result};

/// What a download reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Download<'a> {
    /// Part of a file has arrived. The last event of a file has `done_bytes == total_bytes`.
    Progress {
        /// The file's name in the model.
        file: &'a str,
        /// How much of it is on disk.
        done_bytes: u64,
        /// Its size.
        total_bytes: u64,
    },
    /// Something that the user should be told, such as a retry.
    Warning(&'a str),
}

/// Where the hub and its cache are.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// The folder of the cache.
    pub cache: PathBuf,
    observer: Arc<dyn Fn(Download<'_>) + Send + Sync>,
}

impl std::fmt::Debug for Hub {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hub").field("cache", &self.cache).finish_non_exhaustive()
    }
}

impl Hub {
    /// The settings that `huggingface_hub` would take from the environment.
    pub fn from_env() -> Self {
        let home = env::var_os("HF_HOME").map(PathBuf::from);
        let home = home.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache/huggingface"));
        Self { cache: home.join("hub"), observer: Arc::new(|_| {}) }
    }

    /// Has downloads report to `observer`.
    #[must_use]
    pub fn on_download(self, observer: impl Fn(Download<'_>) + Send + Sync + 'static) -> Self {
        Self { observer: Arc::new(observer), ..self }
    }

    pub(crate) fn snapshot(&self, id: &str) -> Result<Snapshot> {
        let repo = self.cache.join(format!("models--{}", id.replace('/', "--")));
        let commit = fs::read_to_string(repo.join("refs/main")).map_err(|_| Error::Hub {
            id: id.into(),
            problem: "no such folder, and not in the cache".into(),
        })?;
        (self.observer)(Download::Warning("using the cached model"));
        Ok(Snapshot { id: id.into(), folder: repo.join("snapshots").join(commit.trim()) })
    }
}

pub(crate) fn is_id(name: &str) -> bool {
    name.split('/').count() == 2 && !name.starts_with(['.', '/'])
}

#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    id: String,
    folder: PathBuf,
}

impl Snapshot {
    pub fn id(&self) -> &str {
        &self.id
    }
    pub fn name(&self) -> String {
        self.id.clone()
    }
    pub fn revision(&self) -> Option<&str> {
        None
    }
    pub fn folder(&self) -> &Path {
        &self.folder
    }
    pub fn has_weights(&self) -> bool {
        true
    }
    pub fn fetch_weights(&self) -> Result<&Path> {
        Ok(&self.folder)
    }
}
