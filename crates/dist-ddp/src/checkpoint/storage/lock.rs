//! One job at a time saves in a folder.
//!
//! The folder belongs to whoever has made its highest-numbered `.dist-lock-N`. That process holds the kernel's lock on
//! the file, which ends with the process, and touches the file twice a second, which ends when the process is frozen.
//! Another takes the folder over by making the next number, so it never has to get the lock of a frozen process. The
//! loser finds its file gone.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::{Duration, SystemTime};

use dist_core::process::{clock, spawn_service};
use parking_lot::Mutex;

use crate::{DdpError, Result};

const PREFIX: &str = ".dist-lock-";
const HEARTBEAT: Duration = Duration::from_millis(500);
/// A holder that has been silent for this long is frozen, or its host is gone.
pub(super) const SILENCE: Duration = Duration::from_secs(10);
/// A program may save each checkpoint in a folder of its own.
const MOST_FOLDERS: usize = 8;

/// The locks of this process, which its models share.
static TAKEN: Mutex<Vec<Weak<Lock>>> = Mutex::new(Vec::new());

/// The rank that locks a folder. Another group of its job is refused as another job is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Owner {
    pub(crate) job: u64,
    pub(crate) generation: u64,
    pub(crate) rank: usize,
}

impl Owner {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut words = text.strip_suffix('\n')?.split(' ');
        Some(Self {
            job: words.next()?.parse().ok()?,
            generation: words.next()?.parse().ok()?,
            rank: words.next()?.parse().ok()?,
        })
    }
}

/// The folders that a model has saved in last. They are free again when the last clone is dropped.
#[derive(Clone, Default)]
pub(crate) struct Locks(Arc<Mutex<Vec<Arc<Lock>>>>);

struct Lock {
    owner: Owner,
    folder: PathBuf,
    path: PathBuf,
    file: Arc<File>,
    /// The thread that touches the file ends when this is dropped.
    _heartbeat: mpsc::Sender<()>,
}

impl Locks {
    /// Takes `folder`, or makes sure that it still has it. A later generation of the same job takes it at once.
    pub(super) fn hold(&self, folder: &Path, owner: Owner) -> Result<()> {
        let mut locks = self.0.lock();
        // An earlier generation's lock is kept until it has been taken over, so the folder is never free.
        let held = locks.iter().position(|lock| lock.folder == folder).map(|at| locks.remove(at));
        let of_another_model = || {
            let taken = Vec::from_iter(TAKEN.lock().iter().filter_map(Weak::upgrade));
            taken.into_iter().find(|lock| lock.owner == owner && lock.folder == folder && lock.stands())
        };
        let lock = match held.clone().filter(|lock| lock.owner == owner && lock.stands()).or_else(of_another_model) {
            Some(lock) => Some(lock),
            None => Lock::take(folder, owner).map_err(DdpError::io("lock", folder))?,
        };
        locks.push(lock.ok_or_else(|| DdpError::FolderInUse { path: folder.to_owned() })?);
        if locks.len() > MOST_FOLDERS {
            locks.remove(0);
        }
        Ok(())
    }

    pub(crate) fn release(&self) {
        self.0.lock().clear();
    }
}

impl Lock {
    /// `None` if another job has the folder.
    fn take(folder: &Path, owner: Owner) -> io::Result<Option<Arc<Self>>> {
        let path_of = |number: u64| folder.join(format!("{PREFIX}{number}"));
        let older = numbers(folder)?;
        let highest = older.iter().copied().max();
        if highest.map_or(Ok(false), |number| is_held(&path_of(number), owner))? {
            return Ok(None);
        }
        let number = highest.map_or(1, |number| number.saturating_add(1));
        let path = path_of(number);
        let mut file = match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            other => other?,
        };
        // Where the file system has no locks, the heartbeat alone decides.
        let _ = file.lock();
        writeln!(file, "{} {} {}", owner.job, owner.generation, owner.rank)?;

        let (file, (heartbeat, ended)) = (Arc::new(file), mpsc::channel());
        let touched = Arc::downgrade(&file);
        spawn_service("dist-folder-lock", move || {
            while ended.recv_timeout(HEARTBEAT) == Err(mpsc::RecvTimeoutError::Timeout) {
                touched.upgrade().map(|file| file.set_modified(SystemTime::now()));
            }
        })?;
        let lock = Arc::new(Self { owner, folder: folder.to_owned(), path, file, _heartbeat: heartbeat });
        let mut taken = TAKEN.lock();
        taken.retain(|lock| lock.strong_count() > 0);
        taken.push(Arc::downgrade(&lock));
        drop(taken);
        older.into_iter().for_each(|number| drop(fs::remove_file(path_of(number))));
        Ok(numbers(folder)?.into_iter().all(|other| other <= number).then_some(lock))
    }

    fn stands(&self) -> bool {
        matches!((fs::metadata(&self.path), self.file.metadata()), (Ok(named), Ok(own)) if named.ino() == own.ino())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.stands() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn numbers(folder: &Path) -> io::Result<Vec<u64>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|name| name.to_str()?.strip_prefix(PREFIX)?.parse().ok()).collect())
}

/// Whether a process that runs has the lock at `path`, unless for `owner` or an earlier generation of its job.
fn is_held(path: &Path, owner: Owner) -> io::Result<bool> {
    let (deadline, mut first_seen) = (clock::now() + SILENCE, None);
    while clock::now() < deadline {
        // Opened anew each time, or a network file system would answer from its cache.
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            other => other?,
        };
        match (Owner::parse(&io::read_to_string(&file)?), file.try_lock_shared()) {
            // With no text, its maker may be just about to lock it.
            (Some(_), Ok(())) => return Ok(false),
            (Some(holder), _) if holder == owner => return Ok(false),
            (Some(holder), _) if holder.job == owner.job && holder.generation != owner.generation => {
                return Ok(holder.generation > owner.generation);
            }
            _ => {}
        }
        let modified = file.metadata()?.modified()?;
        if *first_seen.get_or_insert(modified) != modified {
            return Ok(true);
        }
        drop(file);
        thread::sleep(HEARTBEAT / 10);
    }
    Ok(false)
}
