//! Where a job's secret comes from: `DIST_SECRET`, or else the user's key file.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use dist_core::config::{clean, invalid};
use dist_core::error::{Result, TransportError};

use crate::{Token, address, fresh_token, system};

/// The key file's name, in the home folder. It holds a secret as `DIST_SECRET` would.
const KEY_FILE: &str = ".dist-secret";
const MAX_KEY_FILE: u64 = 64 << 10;

/// What a process can prove to another host.
#[derive(Clone)]
pub enum Secret {
    /// `DIST_SECRET`. Every process of the job needs it, even of the same user.
    Setting(String),
    /// The text of the key file.
    KeyFile(String),
    /// Nothing, so only processes of one user and host can meet. Says why, if the key file was wanted.
    Missing(Option<String>),
}

impl Secret {
    /// The `setting`, or else the key file, which is made on first use. A job that `stays_on_host` needs none.
    ///
    /// # Errors
    ///
    /// If the key file is open to other users, or holds no secret.
    pub fn load(setting: Option<&str>, stays_on_host: bool) -> Result<Self> {
        let has_unix_sockets = || address::listen_on(&system::local_address(&fresh_token()?)?);
        match (setting, std::env::home_dir().filter(|home| home.is_absolute())) {
            (Some(secret), _) => Ok(Self::Setting(secret.to_owned())),
            _ if stays_on_host && has_unix_sockets().is_ok() => Ok(Self::Missing(None)),
            (None, Some(home)) => Self::of_key_file(&home.join(KEY_FILE)),
            (None, None) => Ok(Self::Missing(Some(format!("there is no home folder for the key file {KEY_FILE}")))),
        }
    }

    fn of_key_file(path: &Path) -> Result<Self> {
        let (mode, bytes) = match read_or_create(path) {
            Ok(file) => file,
            Err(error) => return Ok(Self::Missing(Some(format!("the key file {path:?} cannot be used: {error}")))),
        };
        let refuse = |flaw| unset(&format!("the key file {path:?} {flaw}; delete it, and a new one is made"));
        if mode & 0o077 != 0 {
            return Err(refuse("is open to other users: run `chmod 600` on it, or if they may have read it"));
        }
        let text = str::from_utf8(&bytes).map(clean).ok().filter(|text| !text.is_empty());
        let text = text.filter(|text| bytes.len() as u64 <= MAX_KEY_FILE && !text.contains(['\0', '\n', '\r']));
        text.map(|text| Self::KeyFile(text.to_owned())).ok_or_else(|| refuse("is not one line of UTF-8 text"))
    }

    /// Why no other host can be met, if the key file was wanted and cannot be had.
    pub fn obstacle(&self) -> Option<TransportError> {
        let Self::Missing(Some(reason)) = self else { return None };
        Some(unset(&format!("{reason}; a job on several hosts needs one of the two, the same on each")))
    }
}

fn unset(and: &str) -> TransportError {
    invalid("DIST_SECRET", format!("is not set, and {and}"))
}

/// The key file's mode and bytes.
fn read_or_create(path: &Path) -> io::Result<(u32, Vec<u8>)> {
    let open = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = match open() {
        Err(error) if error.kind() == ErrorKind::NotFound => create(path).and_then(|()| open())?,
        file => file?,
    };
    let (about, mut bytes) = (file.metadata()?, Vec::new());
    if about.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    file.take(MAX_KEY_FILE + 1).read_to_end(&mut bytes)?;
    Ok((about.mode(), bytes))
}

/// All ranks come here at once, also from several hosts. Each writes a whole file, and the first to link its own to
/// `path` wins: a link, unlike a rename, never replaces a file.
fn create(path: &Path) -> io::Result<()> {
    let random = || fresh_token().map(|token: Token| format!("{:032x}", u128::from_ne_bytes(token)));
    let (draft, secret) = (path.with_extension(random()?), random()? + &random()?);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = writeln!(file, "{secret}").and_then(|()| file.sync_all()).and_then(|()| fs::hard_link(&draft, path));
    let _ = fs::remove_file(&draft);
    linked.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::path::PathBuf;

    use super::*;

    fn home(name: &str) -> PathBuf {
        let folder = std::env::temp_dir().join(format!("dist-home-{name}-{}", std::process::id()));
        fs::create_dir_all(&folder).map(|()| folder).unwrap()
    }

    fn text_of(path: &Path) -> Result<String, String> {
        match Secret::of_key_file(path) {
            Ok(Secret::KeyFile(text)) => Ok(text),
            other => Err(other.map_or_else(Some, |secret| secret.obstacle()).unwrap().to_string()),
        }
    }

    #[test]
    fn ranks_that_start_at_once_make_one_private_key_file() {
        let home = home("at-once");
        let (path, start) = (home.join(KEY_FILE), std::sync::Barrier::new(16));
        let rank = || (start.wait(), text_of(&path).unwrap()).1;
        let secrets = std::thread::scope(|scope| [(); 16].map(|()| scope.spawn(rank)).map(|rank| rank.join().unwrap()));
        assert!(secrets.iter().all(|secret| *secret == secrets[0] && secret.len() == 64));
        assert_eq!((fs::read_dir(&home).unwrap().count(), fs::metadata(&path).unwrap().mode() & 0o777), (1, 0o600));
        fs::remove_dir_all(&home).unwrap();
        assert!(text_of(&path).unwrap_err().contains("cannot be used: No such file"));
    }

    #[test]
    fn a_copied_key_file_gives_the_same_secret_or_says_what_is_wrong() {
        let home = home("copied");
        let read = |bytes: &[u8], mode| {
            let path = home.join(KEY_FILE);
            fs::write(&path, bytes).and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(mode))).unwrap();
            text_of(&path)
        };
        for saved in ["abc", "abc\r\n\r\n", "\u{feff} abc \n"] {
            assert_eq!(read(saved.as_bytes(), 0o600).as_deref(), Ok("abc"));
        }
        for saved in [&b"\n"[..], b"a\0b\0c\0", b"\xff\xfea", b"my key\nabc\n"] {
            assert!(read(saved, 0o600).unwrap_err().contains("is not one line"));
        }
        assert!(read(b"abc", 0o640).unwrap_err().contains("is open to other users"));
        fs::remove_dir_all(&home).unwrap();
    }
}
