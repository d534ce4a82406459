//! Memory-mapped files, and the scratch files that prepared data lives in. The crate's only `unsafe`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use memmap2::Mmap;

use crate::{Error, Result};

#[allow(unsafe_code)]
pub(crate) fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the map is read-only, and any bytes are valid ids. Scratch files have no name, so nothing else can
    // reach them. A user's token file must not be changed in place during a run, which the manual says.
    unsafe { Mmap::map(file) }
}

/// A nameless temporary file, which the system reclaims however the process ends.
pub(crate) struct Scratch {
    writer: BufWriter<File>,
    folder: PathBuf,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        let folder = std::env::temp_dir();
        match tempfile::tempfile_in(&folder) {
            Ok(file) => Ok(Self { writer: BufWriter::with_capacity(1 << 18, file), folder }),
            Err(cause) => Err(failed(folder, cause)),
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).map_err(|cause| failed(self.folder.clone(), cause))
    }

    pub fn into_file(self) -> Result<File> {
        self.writer.into_inner().map_err(|error| failed(self.folder, error.into_error()))
    }

    pub fn finish(self) -> Result<Mmap> {
        let folder = self.folder.clone();
        map(&self.into_file()?).map_err(|cause| failed(folder, cause))
    }
}

fn failed(path: PathBuf, cause: io::Error) -> Error {
    Error::File {
        path,
        cause: format!("cannot hold the tokenized data ({cause}); set TMPDIR to a folder with room"),
    }
}
