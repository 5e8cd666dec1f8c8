//! Downloads from the Hugging Face hub, into the cache that Python's clients use too.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use super::{CONFIG, Folder, INDEX, OTHERS, WEIGHTS};

/// How often a rank tries again while another of its host is downloading the same file.
const MOST_WAITS: usize = 1000;

pub(super) fn download(owner: &str, name: &str, check: impl Fn(&Folder) -> Result<()>) -> Result<Folder> {
    let repository = HFClientSync::new()?.model(owner, name);
    let is_offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|it| ["1", "true", "yes", "on"].contains(&&*it.trim().to_lowercase()));
    let get = |file: &str| -> Result<Option<PathBuf>> {
        let style = ProgressStyle::with_template("{msg} {bar:20.cyan} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
        let request =
            || repository.download_file().filename(file).local_files_only(is_offline).progress(Bar(bar.clone()));
        let is_locked = |outcome: &Result<_, _>| matches!(outcome, Err(HFError::CacheLockTimeout { .. }));
        let outcome = (0..MOST_WAITS).map(|_| request().send()).find(|outcome| !is_locked(outcome));
        bar.finish_and_clear();
        match outcome.context("another process holds the cache's lock")? {
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. }) => {
                bail!("it does not exist, or needs HF_TOKEN and an accepted licence")
            }
            other => other.map(Some).with_context(|| format!("cannot download {file}")),
        }
    };
    let config =
        get(CONFIG)?.with_context(|| format!("it has no {CONFIG}{}", if is_offline { " in the cache" } else { "" }))?;
    let folder = Folder(config.parent().context("the cache has no folder for it")?.to_owned());
    check(&folder)?;
    OTHERS.iter().try_for_each(|file| get(file).map(drop))?;
    if get(WEIGHTS)?.is_none() {
        get(INDEX)?;
        folder.shards()?.iter().try_for_each(|file| get(file).map(drop))?;
    }
    Ok(folder)
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                (*bytes_completed, *total_bytes)
            }
            _ => return,
        };
        if self.0.is_hidden() && self.0.length().is_none() && done < total && total > 1 << 24 {
            eprintln!("Downloading {}, {}", self.0.message(), HumanBytes(total));
        }
        self.0.set_length(total);
        self.0.set_position(done);
    }
}
