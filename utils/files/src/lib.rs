//! How this project reads and writes files: bounded reads, atomic writes, versioned documents.
//!
//! ```
//! const NOTES: files::Format = files::Format { name: "notes", version: 1 };
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("notes.json");
//! NOTES.write(&path, &serde_json::json!({"text": "hello"}))?;
//! let notes: serde_json::Value = NOTES.read(&path)?;
//! assert_eq!(notes["text"], "hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The largest file that [`read_text`] accepts.
pub const MAX_TEXT_BYTES: u64 = 64 << 20;

/// A file that cannot be used, and why.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{}: {cause}", path.display())]
#[non_exhaustive]
pub struct Error {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub cause: String,
}

impl Error {
    /// Blames `path` for `cause`.
    pub fn new(path: &Path, cause: impl Display) -> Self {
        Error { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// Turns a stream of bytes into UTF-8 without a byte-order mark.
pub fn decode(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().build(bytes)
}

/// Reads a whole text file of at most [`MAX_TEXT_BYTES`].
pub fn read_text(path: &Path) -> Result<String, Error> {
    let read = || {
        let too_big = || io::Error::other(format!("larger than {} MiB", MAX_TEXT_BYTES >> 20));
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_TEXT_BYTES {
            return Err(too_big());
        }
        // A pipe has no length, so the read is bounded too.
        let text = io::read_to_string(decode(file).take(MAX_TEXT_BYTES + 1))?;
        if text.len() as u64 > MAX_TEXT_BYTES { Err(too_big()) } else { Ok(text) }
    };
    read().map_err(|cause| Error::new(path, cause))
}

/// Replaces a file in one step, so that a reader or a crash never sees half of it.
///
/// It creates missing folders, follows a link, keeps permissions and refuses a read-only file.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Error> {
    let write = || {
        let permissions = match fs::metadata(path) {
            // Renaming over a device or a pipe would destroy it.
            Ok(old) if !old.is_file() => return fs::write(path, &contents),
            Ok(old) if old.permissions().readonly() => {
                return Err(io::Error::other("the file is read-only"));
            }
            Ok(old) => Some(old.permissions()),
            Err(_) => None,
        };
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = target.parent().unwrap_or(&target);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?;
        // The umask is for new files alone.
        permissions.map_or(Ok(()), |old| file.as_file().set_permissions(old))?;
        file.write_all(contents.as_ref())?;
        file.persist(&target)?;
        Ok(())
    };
    write().map_err(|cause| Error::new(path, format!("cannot write: {cause}")))
}

/// Says now whether a later [`write()`] would fail, and leaves an existing file as it is.
pub fn require_writable(path: &Path) -> Result<(), Error> {
    match fs::metadata(path) {
        Ok(old) if old.is_dir() || old.permissions().readonly() => write(path, ""),
        Ok(old) if !old.is_file() => Ok(()),
        _ => {
            let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
            let folder = std::path::absolute(real).map(|real| real.with_file_name(""));
            let probe = folder.and_then(|folder| {
                fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(folder))
            });
            probe.map(drop).map_err(|cause| Error::new(path, format!("cannot write: {cause}")))
        }
    }
}

/// A kind of JSON document. Each file states its `format` and `version`.
#[derive(Debug, Clone, Copy)]
pub struct Format {
    /// The value of `format`.
    pub name: &'static str,
    /// The version that this build reads and writes.
    pub version: u64,
}

#[derive(Serialize, Deserialize)]
struct Document<T> {
    format: String,
    version: u64,
    #[serde(flatten)]
    body: T,
}

impl Format {
    /// Reads a document, refusing another format or version.
    pub fn read<T: DeserializeOwned>(&self, path: &Path) -> Result<T, Error> {
        let fail = |cause: String| Error::new(path, cause);
        let Format { name, version } = *self;
        let document: Document<serde_json::Value> = serde_json::from_str(&read_text(path)?)
            .map_err(|error| fail(format!("not a {name}, or damaged ({error})")))?;
        if document.format != name {
            return Err(fail(format!("a {:?}, not a {name}", document.format)));
        }
        if document.version != version {
            let found = document.version;
            return Err(fail(format!("a {name} of version {found}; this build reads {version}")));
        }
        T::deserialize(document.body).map_err(|error| fail(format!("a damaged {name} ({error})")))
    }

    /// Writes a document atomically. `body` must serialise as an object.
    pub fn write(&self, path: &Path, body: &impl Serialize) -> Result<(), Error> {
        let document = Document { format: self.name.to_owned(), version: self.version, body };
        let text = serde_json::to_string_pretty(&document).map_err(|e| Error::new(path, e))?;
        write(path, text + "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_marks_are_dropped() {
        for bytes in [&b"\xEF\xBB\xBFok"[..], b"\xFF\xFEo\0k\0", b"ok"] {
            assert_eq!(io::read_to_string(decode(bytes)).unwrap(), "ok");
        }
    }

    #[test]
    fn an_oversized_file_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(MAX_TEXT_BYTES + 1).unwrap();
        assert_eq!(read_text(file.path()).unwrap_err().cause, "larger than 64 MiB");
    }

    #[test]
    fn a_write_goes_through_a_link_and_respects_read_only() {
        let folder = tempfile::tempdir().unwrap();
        let (real, link) = (folder.path().join("a/real"), folder.path().join("link"));
        write(&real, "one").unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        fs::set_permissions(&real, Permissions::from_mode(0o662)).unwrap();
        write(&link, "two").unwrap();
        assert!(
            link.is_symlink() && real.metadata().unwrap().permissions().mode() & 0o777 == 0o662
        );

        fs::set_permissions(&real, Permissions::from_mode(0o444)).unwrap();
        assert!(write(&link, "three").unwrap_err().cause.contains("read-only"));
        assert_eq!(read_text(&real).unwrap(), "two");
    }

    #[test]
    fn another_format_or_version_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        Format { name: "cache", version: 2 }.write(file.path(), &serde_json::json!({})).unwrap();
        let cause = |name, version| {
            Format { name, version }.read::<serde_json::Value>(file.path()).unwrap_err().cause
        };
        assert_eq!(cause("cache", 1), "a cache of version 2; this build reads 1");
        assert_eq!(cause("plan", 2), "a \"cache\", not a plan");
    }
}
