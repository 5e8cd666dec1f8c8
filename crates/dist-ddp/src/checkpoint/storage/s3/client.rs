//! Blocking calls on the objects under one prefix. They run on threads of their own, so a caller may be on any runtime.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, mpsc};

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ClientConfigKey, ListResult, MultipartUpload, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use tokio::runtime::Runtime;

use super::super::{Sink, Source};

/// An object has at most 10,000 parts, so a rank's file has at most 320 GiB.
const PART_BYTES: usize = 32 << 20;
/// A request costs as much time as megabytes do.
const READ_AHEAD: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub(super) struct Client {
    store: AmazonS3,
    prefix: Path,
    runtime: Arc<Threads>,
}

#[derive(Debug)]
struct Threads(Option<Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Client {
    /// `AWS_ENDPOINT`, `AWS_ACCESS_KEY_ID` and their kin say where the bucket is.
    pub(super) fn new(url: &str) -> io::Result<Self> {
        let place = url.trim_start_matches("s3://");
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
        // A part must get through a link that many ranks share.
        let timeout = object_store::aws::AmazonS3ConfigKey::Client(ClientConfigKey::Timeout);
        let builder =
            if std::env::var_os("AWS_TIMEOUT").is_none() { builder.with_config(timeout, "300s") } else { builder };
        let mut threads = tokio::runtime::Builder::new_multi_thread();
        let runtime = Arc::new(Threads(Some(threads.worker_threads(1).thread_name("dist-s3").enable_all().build()?)));
        Ok(Self { store: builder.build()?, prefix: Path::parse(prefix).map_err(io::Error::other)?, runtime })
    }

    /// The client's timeouts and its count of retries bound the wait.
    fn run<T: Send + 'static>(
        &self,
        call: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        self.runtime.0.as_ref().map(|runtime| runtime.spawn(async move { drop(sender.send(call.await)) }));
        receiver.recv().map_err(io::Error::other)?.map_err(|error| match error {
            object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. } => {
                io::Error::new(io::ErrorKind::AlreadyExists, error)
            }
            error => error.into(),
        })
    }

    fn at(&self, key: &str) -> (AmazonS3, Path) {
        (self.store.clone(), self.prefix.parts().chain(Path::from(key).parts()).collect())
    }

    /// The names of the folders in `folder`, and those of its objects.
    pub(super) fn list(&self, folder: &str) -> io::Result<[Vec<String>; 2]> {
        let (store, path) = self.at(folder);
        let ListResult { common_prefixes, objects, .. } =
            self.run(async move { store.list_with_delimiter(Some(&path)).await })?;
        let names = |paths: Vec<Path>| paths.iter().filter_map(|path| Some(path.filename()?.to_owned())).collect();
        Ok([common_prefixes, objects.into_iter().map(|object| object.location).collect()].map(names))
    }

    /// A small object's text and version, if there is one.
    pub(super) fn get(&self, key: &str) -> io::Result<Option<(String, UpdateVersion)>> {
        let (store, path) = self.at(key);
        let got = self.run(async move {
            let object = store.get(&path).await?;
            let version = UpdateVersion { e_tag: object.meta.e_tag.clone(), version: object.meta.version.clone() };
            Ok((String::from_utf8_lossy(&object.bytes().await?).into_owned(), version))
        });
        got.map(Some).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) })
    }

    /// Fails with `AlreadyExists` if the object is not as `mode` expects.
    pub(super) fn put(&self, key: &str, bytes: Vec<u8>, mode: PutMode) -> io::Result<()> {
        let (store, path) = self.at(key);
        self.run(async move { store.put_opts(&path, bytes.into(), mode.into()).await.map(drop) })
    }

    pub(super) fn delete(&self, key: &str) -> io::Result<()> {
        let (store, path) = self.at(key);
        self.run(async move { store.delete(&path).await })
    }

    pub(super) fn open(&self, key: &str) -> io::Result<Box<dyn Source>> {
        let (store, path) = self.at(key);
        let len = self.run(async move { store.head(&path).await })?.size;
        Ok(Box::new(Download { client: self.clone(), key: key.to_owned(), len, held: Mutex::default() }))
    }

    pub(super) fn create(&self, key: String) -> Box<dyn Sink> {
        Box::new(Upload { client: self.clone(), key, part: Vec::new(), parts: None })
    }
}

struct Download {
    client: Client,
    key: String,
    len: u64,
    /// The bytes that came last, and where they start.
    held: Mutex<(u64, Vec<u8>)>,
}

impl Source for Download {
    fn len(&self) -> io::Result<u64> {
        Ok(self.len)
    }

    fn read_at(&self, mut target: &mut [u8], mut offset: u64) -> io::Result<()> {
        let (start, bytes) = &mut *self.held.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        while !target.is_empty() {
            if !(*start..*start + bytes.len() as u64).contains(&offset) {
                // Every rank reads every file's header, and little else of most files.
                let ahead = if offset == 0 { READ_AHEAD / 64 } else { READ_AHEAD };
                let (range, (store, path)) = (offset..self.len.min(offset + ahead), self.client.at(&self.key));
                (*bytes, *start) =
                    (self.client.run(async move { store.get_range(&path, range).await })?.into(), offset);
            }
            let count = target.write(&bytes[(offset - *start) as usize..])?;
            offset += Some(count as u64).filter(|count| *count > 0).ok_or(io::ErrorKind::UnexpectedEof)?;
        }
        Ok(())
    }
}

/// An object appears only once it is whole.
struct Upload {
    client: Client,
    key: String,
    part: Vec<u8>,
    /// Once it has outgrown one part.
    parts: Option<Box<dyn MultipartUpload>>,
}

impl Upload {
    fn send_part(&mut self) -> io::Result<()> {
        let (store, path) = self.client.at(&self.key);
        let begin = || self.client.run(async move { store.put_multipart(&path).await });
        let parts = self.parts.take().map_or_else(begin, Ok)?;
        self.client.run(self.parts.insert(parts).put_part(std::mem::take(&mut self.part).into()))
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.part.len() == PART_BYTES {
            self.send_part()?;
        }
        self.part.write(&bytes[..bytes.len().min(PART_BYTES - self.part.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Sink for Upload {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        if self.parts.is_some() {
            self.send_part()?;
        }
        match self.parts.take() {
            Some(mut parts) => self.client.run(async move { parts.complete().await.map(drop) }),
            None => self.client.put(&self.key, std::mem::take(&mut self.part), PutMode::Overwrite),
        }
    }
}

/// The store would keep the parts, and charge for them.
impl Drop for Upload {
    fn drop(&mut self) {
        self.parts.take().map(|mut parts| self.client.run(async move { parts.abort().await }));
    }
}
