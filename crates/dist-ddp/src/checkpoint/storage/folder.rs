//! Checkpoints as the folders within a folder.
//!
//! A checkpoint is written under a name that ends in `.partial`, and renamed when all of it is on the disk. It gets
//! that ending back before it is deleted. So whatever has a finished name is complete, whenever the job was killed.
//!
//! The user may keep other things in the folder, under any name, and in the checkpoints too. None is ever deleted.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{Draft, Mark, SERIAL_DIGITS, Sink, Source, Storage, Writer, checkpoint_name, serial_number};
use crate::checkpoint::manifest::{Header, MANIFEST, is_part_of_a_checkpoint};
use crate::{DdpError, Result};

const PARTIAL: &str = "partial";

#[derive(Debug)]
pub(super) struct Folder(pub(super) PathBuf);

/// The serial number and the generation of a partial checkpoint.
fn parse_partial(name: &str) -> Option<(u64, u64)> {
    let (finished, rest) = name.strip_suffix(PARTIAL)?.split_once('.')?;
    let generation = if rest.is_empty() { 0 } else { rest.strip_suffix('.')?.parse().ok()? };
    // A date has more digits.
    Some((serial_number(finished).filter(|_| finished.find('-') == Some(SERIAL_DIGITS))?, generation))
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// Whether a folder has any file of a checkpoint, and whether it has any other.
fn contents(folder: &Path) -> (bool, bool) {
    let names = names_in(folder).unwrap_or_default();
    (names.iter().any(|name| is_part_of_a_checkpoint(name)), names.iter().any(|name| !is_part_of_a_checkpoint(name)))
}

impl Folder {
    /// The names in the folder. It need not exist, unless the path could never be that of a new one.
    fn list(&self) -> Result<Vec<String>> {
        if self.0.as_os_str().is_empty() {
            return Err(DdpError::invalid("the path of the checkpoints' folder is empty"));
        }
        if let Some((scheme, _)) = self.0.to_str().and_then(|text| text.split_once("://")) {
            let cure =
                if scheme == "s3" { "needs the feature `s3`" } else { "is neither a folder nor s3://BUCKET/PREFIX" };
            return Err(DdpError::invalid(format!("{} {cure}", self.0.display())));
        }
        match names_in(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                match self
                    .0
                    .ancestors()
                    .map(|path| path.components().as_path())
                    .find(|path| path.is_symlink() && !path.exists())
                {
                    Some(link) => Err(DdpError::bad_checkpoint(link, "it is a link to something that does not exist")),
                    None => Ok(Vec::new()),
                }
            }
            other => other.map_err(DdpError::io("list", &self.0)),
        }
    }

    fn create_folder(&self) -> Result<()> {
        self.list()?;
        let missing: Vec<_> = self.0.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
        fs::create_dir_all(&self.0).map_err(DdpError::io("create", &self.0))?;
        missing.into_iter().filter_map(Path::parent).try_for_each(sync_folder)
    }

    fn mark_path(&self, token: u64) -> PathBuf {
        self.0.join(format!(".dist-mark-{token:016x}"))
    }

    fn header(&self, name: &str) -> Option<Header> {
        let mut line = String::new();
        BufReader::new(File::open(self.0.join(name).join(MANIFEST)).ok()?.take(1 << 10)).read_line(&mut line).ok()?;
        Header::from_first_line(&line)
    }

    /// Whether a checkpoint was saved under this very name, and is no copy or link that the user has made.
    fn was_saved_as(&self, name: &str) -> bool {
        let has_its_name =
            |header: Header| header.name.map_or(name.find('-') == Some(SERIAL_DIGITS), |own| own == name);
        !self.0.join(name).is_symlink() && self.header(name).is_some_and(has_its_name)
    }

    /// The names that may be checkpoints, newest first.
    fn candidates(&self) -> Result<Vec<String>> {
        let mut names = self.list()?;
        names.retain(|name| serial_number(name).is_some());
        names.sort_by_cached_key(|name| std::cmp::Reverse(serial_number(name)));
        Ok(names)
    }

    /// Also one that lacks files: that must be refused, not passed over.
    fn latest(&self) -> Result<Option<String>> {
        let is_numbered_by_us = |name: &str| name.find('-') == Some(SERIAL_DIGITS);
        let counts = |name: &String| {
            self.was_saved_as(name) || (is_numbered_by_us(name) && contents(&self.0.join(name)) != (false, true))
        };
        Ok(self.candidates()?.into_iter().find(counts))
    }

    /// Also one that lacks files, or is missing: that must not be taken for a run that has yet to save.
    fn is_one_checkpoint(&self) -> bool {
        let name = self.0.file_name().and_then(|name| name.to_str()).filter(|name| serial_number(name).is_some());
        let has_shards =
            names_in(&self.0).unwrap_or_default().iter().any(|n| n != MANIFEST && is_part_of_a_checkpoint(n));
        has_shards || self.header("").is_some() || name.is_some_and(|name| name.find('-') == Some(SERIAL_DIGITS))
    }

    /// Deletes a checkpoint's own files, unless another rank is first.
    fn remove(&self, name: &str) -> Result<()> {
        let mut path = self.0.join(name);
        if path.is_symlink() {
            return Ok(());
        }
        let mut remove = || {
            let has_other_files = contents(&path).1;
            if !has_other_files {
                // Renamed first, so that nobody can load or finish it.
                let doomed = self.0.join(name.split_once('.').map_or(name, |parts| parts.0)).with_extension(PARTIAL);
                fs::rename(&path, &doomed)?;
                File::open(&self.0)?.sync_all()?;
                path = doomed;
            }
            let mut files = names_in(&path)?;
            // The manifest goes last: after a kill, it still proves whose the rest is.
            files.sort_by_key(|file| file == MANIFEST);
            files
                .iter()
                .filter(|file| is_part_of_a_checkpoint(file))
                .try_for_each(|file| fs::remove_file(path.join(file)))?;
            if has_other_files { Ok(()) } else { fs::remove_dir(&path) }
        };
        match remove() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.map_err(DdpError::io("remove", &self.0.join(name))),
        }
    }
}

impl Storage for Folder {
    fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn mark(&self, token: u64) -> Option<Mark> {
        self.create_folder().ok()?;
        File::create_new(self.mark_path(token)).ok().map(|_| Mark { token, path: self.mark_path(token) })
    }

    fn has_mark(&self, token: u64) -> bool {
        self.mark_path(token).exists()
    }

    /// The name is empty if the folder is itself a checkpoint.
    fn newest(&self) -> Result<Option<String>> {
        if self.is_one_checkpoint() {
            return Ok(Some(String::new()));
        }
        let latest = self.latest()?;
        let is_renamed = |name: &String| parse_partial(name).is_none() && self.header(name).is_some();
        match self.list()?.into_iter().filter(|_| latest.is_none()).find(is_renamed) {
            Some(name) => Err(DdpError::bad_checkpoint(
                &self.0,
                format!(
                    "its checkpoint `{name}` has been renamed: call it `000001-step-0` to resume from it, or move it away"
                ),
            )),
            None => Ok(latest),
        }
    }

    fn open(&self, name: &str, file: &str) -> io::Result<Box<dyn Source>> {
        Ok(Box::new(File::open(self.0.join(name).join(file))?))
    }

    fn lock(&self, writer: &Writer) -> Result<()> {
        if self.is_one_checkpoint() {
            let reason = format!("{} is one checkpoint, not a folder to save checkpoints in", self.0.display());
            return Err(DdpError::invalid(reason));
        }
        self.create_folder()?;
        writer.locks.hold(&self.0, writer.owner)
    }

    fn begin(&self, writer: &Writer, least: u64, steps: u64) -> Result<Draft> {
        self.lock(writer)?;
        let next = self.latest()?.and_then(|name| serial_number(&name)).map_or(1, |last| last.saturating_add(1));
        // If this rank has been put out, a later generation may be saving here.
        let is_left_over = |(serial, of)| serial < next || of <= writer.owner.generation;
        for name in self.list()?.iter().filter(|name| parse_partial(name).is_some_and(is_left_over)) {
            // What cannot be removed now does no harm, and the next save tries again.
            let _ = self.remove(name);
        }
        // Each generation has a name of its own, because a rank that was put out may wake and go on writing.
        let draft = |serial| {
            let name = checkpoint_name(serial, steps);
            Draft { working_name: format!("{name}.{}.{PARTIAL}", writer.owner.generation), name }
        };
        let is_free = |draft: &Draft| {
            [&draft.name, &draft.working_name].iter().all(|n| self.0.join(n).symlink_metadata().is_err())
        };
        let draft = (next.max(least)..u64::MAX).map(draft).find(is_free).unwrap_or_else(|| draft(next));
        let path = self.0.join(&draft.working_name);
        fs::create_dir(&path).map_err(DdpError::io("create", &path))?;
        Ok(draft)
    }

    fn create(&self, draft: &Draft, file: &str) -> io::Result<Box<dyn Sink>> {
        Ok(Box::new(BufWriter::new(File::create(self.0.join(&draft.working_name).join(file))?)))
    }

    fn commit(&self, writer: &Writer, draft: &Draft) -> Result<()> {
        let partial = self.0.join(&draft.working_name);
        sync_folder(&partial)?;
        self.lock(writer)?;
        fs::rename(&partial, self.0.join(&draft.name)).map_err(DdpError::io("rename", &partial))?;
        sync_folder(&self.0)
    }

    fn discard(&self, draft: &Draft) -> Result<()> {
        self.remove(&draft.working_name)
    }

    fn prune(&self, keep: usize) -> Result<()> {
        self.candidates()?
            .iter()
            .filter(|name| self.was_saved_as(name))
            .skip(keep)
            .try_for_each(|name| self.remove(name))
    }
}

impl Source for File {
    fn len(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(target, offset)
    }
}

impl Sink for BufWriter<File> {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.flush()?;
        self.get_ref().sync_all()
    }
}

/// Makes the names in a folder survive a power cut.
pub(in crate::checkpoint) fn sync_folder(folder: &Path) -> Result<()> {
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    File::open(folder).and_then(|opened| opened.sync_all()).map_err(DdpError::io("sync", folder))
}
