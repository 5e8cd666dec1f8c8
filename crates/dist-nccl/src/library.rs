//! Finding and loading NCCL.

#![allow(unsafe_code)]

use std::env;
use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::sys::{self, Api};
use crate::{NcclError, Result};

const SONAME: &str = "libnccl.so.2";
const IN_WHEEL: &str = "nvidia/nccl/lib";

static LOADED: Mutex<Vec<&Library>> = Mutex::new(Vec::new());

/// A loaded NCCL. It is never unloaded, because its threads may outlive any communicator.
#[allow(missing_docs)]
pub struct Library {
    pub api: Api,
    pub version: c_int,
    pub path: PathBuf,
}

impl Library {
    /// Loads `path` or else `DIST_NCCL_LIB`, and with neither the first that the system or a pip wheel has.
    pub fn load(path: Option<&Path>) -> Result<&'static Self> {
        let named = dist_core::config::Variables::of_process().text("DIST_NCCL_LIB")?;
        if let Some(path) = path.or(named.as_deref().map(Path::new)) {
            return Self::open(&if path.is_dir() { path.join(SONAME) } else { path.to_owned() });
        }
        // One that was found and is unfit says more than one that was not found.
        wheels().into_iter().fold(Self::open(Path::new(SONAME)), |first, wheel| match first {
            Ok(library) => Ok(library),
            Err(NcclError::NoLibrary { .. }) => Self::open(&wheel),
            Err(unfit) => Self::open(&wheel).map_err(|_| unfit),
        })
    }

    fn open(path: &Path) -> Result<&'static Self> {
        let mut loaded = LOADED.lock();
        if let Some(library) = loaded.iter().find(|library| library.path == path) {
            return Ok(library);
        }
        let file = open_for_good(path.as_os_str()).map_err(|reason| NcclError::NoLibrary { reason })?;
        let library = path.display().to_string();
        let missing = |symbol| NcclError::MissingSymbol { library: library.clone(), symbol };

        // The version comes first, since an old library also lacks functions.
        let mut version = 0;
        // SAFETY: every NCCL declares it so, and it writes one integer.
        unsafe {
            let get = file.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion");
            get.map_err(|_| missing("ncclGetVersion"))?(&mut version);
        }
        if version < sys::OLDEST_VERSION {
            let [found, needed] = [version, sys::OLDEST_VERSION].map(name_version);
            return Err(NcclError::VersionTooOld { library, found, needed, purpose: "any communicator" });
        }
        let api = Api::resolve(file).map_err(missing)?;
        let library = Box::leak(Box::new(Self { api, version, path: path.to_owned() }));
        loaded.push(library);
        Ok(library)
    }

    /// Takes the place of the library of its path from now on. Tests stage faults with that.
    pub fn interpose(self) {
        LOADED.lock().insert(0, Box::leak(Box::new(self)));
    }

    /// Fails unless a process may have several communicators at once.
    pub(crate) fn allow_several(&self) -> Result<()> {
        if self.version >= sys::SEVERAL_VERSION {
            return Ok(());
        }
        let [found, needed] = [self.version, sys::SEVERAL_VERSION].map(name_version);
        let purpose = "several communicators at once, which sub-groups and training have";
        Err(NcclError::VersionTooOld { library: self.path.display().to_string(), found, needed, purpose })
    }

    /// NCCL's words for a result, and for its last error.
    pub fn explain(&self, code: sys::ncclResult_t) -> String {
        let copy = |text: *const c_char| match text.is_null() {
            true => String::new(),
            // SAFETY: NCCL gives terminated strings in static memory.
            false => unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned(),
        };
        // SAFETY: the first takes any result, and the second ignores its argument.
        let texts = unsafe { [(self.api.ncclGetErrorString)(code), (self.api.ncclGetLastError)(std::ptr::null_mut())] };
        match texts.map(copy) {
            [kind, detail] if detail.is_empty() => kind,
            [kind, detail] => format!("{kind}: {detail}"),
        }
    }
}

/// Loads one of NVIDIA's libraries. The error is the loader's message.
pub(crate) fn open_for_good(name: &OsStr) -> Result<&'static libloading::Library, String> {
    // SAFETY: loading runs the library's initialisers, which for the driver and NCCL ask nothing of the caller.
    match unsafe { libloading::Library::new(name) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(error.source().map_or_else(|| error.to_string(), ToString::to_string)),
    }
}

/// Writes a version code as `2.28.9`. Up to 2.8, the minor version had one digit.
pub(crate) fn name_version(code: c_int) -> String {
    let major = if code < 10_000 { 1000 } else { 10_000 };
    format!("{}.{}.{}", code / major, code % major / 100, code % 100)
}

/// The libraries that pip has installed for the Pythons that this process can see.
fn wheels() -> Vec<PathBuf> {
    let list = |name| env::split_paths(&env::var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    let prefixes = (list("VIRTUAL_ENV").into_iter().chain(list("CONDA_PREFIX")))
        .chain(list("HOME").into_iter().map(|home| home.join(".local")))
        .chain(list("PATH").into_iter().filter_map(|programs| Some(programs.parent()?.to_owned())));
    let pythons = prefixes.filter(|prefix| prefix.is_absolute()).flat_map(|prefix| {
        let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
        let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
        let mut pythons: Vec<_> = pythons.map(|entry| entry.path()).collect();
        pythons.sort();
        pythons
    });
    let installed = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    // A relative entry would load code from wherever the program happens to run.
    let folders = list("PYTHONPATH").into_iter().filter(|folder| folder.is_absolute()).chain(installed);
    folders.map(|folder| folder.join(IN_WHEEL).join(SONAME)).filter(|path| path.is_file()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_the_version_code_are_read() {
        assert_eq!([2708, 2804, 20906, 23207].map(name_version), ["2.7.8", "2.8.4", "2.9.6", "2.32.7"]);
    }
}
