//! Checkpoints as objects in S3, named as the files in a folder are.
//!
//! Nothing can be renamed. A checkpoint begins as its `.draft` object, and is complete once it has a manifest, which is
//! written last and deleted first. A name is used once, since a rank that was put out may wake
//! and go on writing.

mod client;
mod lease;

use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

use object_store::PutMode;
use parking_lot::Mutex;

use self::client::Client;
use self::lease::Lease;
use super::{Draft, Owner, Sink, Source, Storage, Writer, checkpoint_name, serial_number};
use crate::checkpoint::manifest::{Header, MANIFEST, is_part_of_a_checkpoint};
use crate::{DdpError, Result};

const DRAFT: &str = ".draft";

pub(super) struct Bucket {
    url: String,
    client: OnceLock<Result<Client, String>>,
    lease: Mutex<Option<(Owner, Lease)>>,
}

impl Bucket {
    pub(super) fn new(url: &str) -> Self {
        Self { url: url.trim_end_matches('/').to_owned(), client: OnceLock::new(), lease: Mutex::default() }
    }

    fn client(&self) -> io::Result<&Client> {
        let client = self.client.get_or_init(|| Client::new(&self.url).map_err(|error| error.to_string()));
        client.as_ref().map_err(|error| io::Error::other(error.clone()))
    }

    fn with<T>(&self, verb: &'static str, name: &str, call: impl FnOnce(&Client) -> io::Result<T>) -> Result<T> {
        self.client().and_then(call).map_err(DdpError::io(verb, &self.path(name)))
    }

    fn files(&self, name: &str) -> Result<Vec<String>> {
        self.with("list", name, |client| client.list(name).map(|[_, objects]| objects))
    }

    /// The names that may be checkpoints, newest first.
    fn candidates(&self) -> Result<Vec<String>> {
        let [mut names, _] = self.with("list", "", |client| client.list(""))?;
        names.retain(|name| serial_number(name).is_some());
        names.sort_by_cached_key(|name| std::cmp::Reverse(serial_number(name)));
        Ok(names)
    }

    fn is_one_checkpoint(&self) -> Result<bool> {
        let is_named_so = self.url.rsplit('/').next().and_then(serial_number).is_some();
        Ok(is_named_so || self.files("")?.iter().any(|file| is_part_of_a_checkpoint(file)))
    }

    /// Whether a checkpoint was saved under this very name, and is no copy that the user has made.
    fn was_saved_as(&self, name: &str) -> Result<bool> {
        let manifest = self.with("read", name, |client| client.get(&format!("{name}/{MANIFEST}")))?;
        let header = manifest.and_then(|(text, _)| Header::from_first_line(text.lines().next()?));
        Ok(header.is_some_and(|header| header.name.is_none_or(|own| own == name)))
    }

    /// Makes it a draft again, and deletes a checkpoint's own files.
    fn empty(&self, name: &str) -> Result<()> {
        let mut files = self.files(name)?;
        files.retain(|file| is_part_of_a_checkpoint(file));
        files.sort_by_key(|file| file != MANIFEST);
        self.with("remove", name, |client| {
            client.put(&format!("{name}/{DRAFT}"), Vec::new(), PutMode::Overwrite)?;
            files.iter().try_for_each(|file| client.delete(&format!("{name}/{file}")))
        })
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.empty(name)?;
        self.with("remove", name, |client| client.delete(&format!("{name}/{DRAFT}")))
    }
}

fn is_draft(files: &[String]) -> bool {
    files.iter().any(|file| file == DRAFT) && !files.iter().any(|file| file == MANIFEST)
}

impl Storage for Bucket {
    fn path(&self, name: &str) -> PathBuf {
        PathBuf::from(&self.url).join(name)
    }

    fn is_shared(&self) -> bool {
        true
    }

    /// Also one that lacks files: that must be refused, not passed over.
    fn newest(&self) -> Result<Option<String>> {
        if self.is_one_checkpoint()? {
            return Ok(Some(String::new()));
        }
        for name in self.candidates()? {
            let files = self.files(&name)?;
            if !is_draft(&files) && files.iter().any(|file| is_part_of_a_checkpoint(file)) {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    fn open(&self, name: &str, file: &str) -> io::Result<Box<dyn Source>> {
        self.client()?.open(&format!("{name}/{file}"))
    }

    fn lock(&self, &Writer { owner, .. }: &Writer) -> Result<()> {
        if self.is_one_checkpoint()? {
            return Err(DdpError::invalid(format!(
                "{} is one checkpoint, not a folder to save checkpoints in",
                self.url
            )));
        }
        if !self.with("lock", "", |client| lease::take(client, owner))? {
            return Err(DdpError::FolderInUse { path: self.url.clone().into() });
        }
        let mut lease = self.lease.lock();
        if lease.as_ref().is_none_or(|(holder, _)| *holder != owner) {
            *lease = Some((owner, self.with("lock", "", |client| Lease::keep(client.clone(), owner))?));
        }
        Ok(())
    }

    fn begin(&self, writer: &Writer, least: u64, steps: u64) -> Result<Draft> {
        self.lock(writer)?;
        let earlier = self.candidates()?;
        let next = earlier.first().and_then(|name| serial_number(name)).map_or(1, |last| last.saturating_add(1));
        let name = checkpoint_name(next.max(least), steps);
        self.with("create", &name, |client| client.put(&format!("{name}/{DRAFT}"), Vec::new(), PutMode::Create))?;
        for left_over in earlier.iter().take_while(|name| self.files(name).is_ok_and(|files| is_draft(&files))) {
            // What cannot be removed now does no harm.
            let _ = self.empty(left_over);
        }
        Ok(Draft { working_name: name.clone(), name })
    }

    fn create(&self, draft: &Draft, file: &str) -> io::Result<Box<dyn Sink>> {
        Ok(self.client()?.create(format!("{}/{file}", draft.name)))
    }

    fn commit(&self, writer: &Writer, Draft { name, .. }: &Draft) -> Result<()> {
        self.lock(writer)?;
        self.with("finish", name, |client| client.delete(&format!("{name}/{DRAFT}")))
    }

    /// Its `.draft` stays, and with it its name.
    fn discard(&self, draft: &Draft) -> Result<()> {
        self.empty(&draft.name)
    }

    fn prune(&self, keep: usize) -> Result<()> {
        let mut kept = 0;
        for name in self.candidates()? {
            let is_ours = self.was_saved_as(&name)?;
            if is_ours && kept >= keep || !is_ours && kept > 0 && is_draft(&self.files(&name)?) {
                self.remove(&name)?;
            }
            kept += usize::from(is_ours);
        }
        Ok(())
    }
}

impl std::fmt::Debug for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.url)
    }
}
