//! The files that hold a model's weights.

use anyhow::Result;
use dist::parallel::SafetensorsFiles;

use super::{Folder, WEIGHTS};

impl Folder {
    pub(crate) fn weights(&self) -> Result<SafetensorsFiles> {
        let names = if self.0.join(WEIGHTS).exists() { vec![WEIGHTS.into()] } else { self.shards()? };
        Ok(SafetensorsFiles::open(names.iter().map(|name| self.0.join(name)))?)
    }

    /// Tells one model from another, without reading all of it.
    pub(crate) fn fingerprint(&self) -> Result<u32> {
        let weights = self.weights()?;
        let all = weights.shapes().map(|(name, _)| weights.checksum(name, 16 << 10)).collect::<Result<Vec<_>, _>>()?;
        Ok(crc32fast::hash(&all.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>()))
    }
}
