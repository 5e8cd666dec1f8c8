//! Two files: all tokens, and where each example begins and ends among them.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::tokenizer::Token;

const FILES: [&str; 2] = ["tokens", "bounds"];
/// The bit of a token that the loss counts.
const COUNTS: u32 = 1 << 31;
const NO_ROOM: &str = "cannot write its tokens to the temporary folder, which TMPDIR chooses";

pub(super) struct Writer {
    files: [BufWriter<File>; 2],
    seq_len: usize,
    tokens: u64,
    examples: u64,
    cut: u64,
    /// Those that have no token to predict.
    idle: u64,
    checksum: crc32fast::Hasher,
}

impl Writer {
    pub(super) fn new(folder: &Path, seq_len: usize) -> Result<Self> {
        let [tokens, bounds] = FILES.map(|name| File::create(folder.join(name)).map(BufWriter::new).context(NO_ROOM));
        let mut files = [tokens?, bounds?];
        files[1].write_all(&0u64.to_ne_bytes())?;
        Ok(Self { files, seq_len, tokens: 0, examples: 0, cut: 0, idle: 0, checksum: crc32fast::Hasher::new() })
    }

    /// A row without tokens is no example.
    pub(super) fn add(&mut self, row: &[Token]) -> Result<()> {
        let example = &row[..row.len().min(self.seq_len)];
        let Some((_, predicted)) = example.split_first() else { return Ok(()) };
        self.examples += 1;
        self.tokens += example.len() as u64;
        self.cut += u64::from(example.len() < row.len());
        self.idle += u64::from(!predicted.iter().any(|(_, counts)| *counts));
        let words: Vec<_> = example.iter().map(|&(id, counts)| if counts { id | COUNTS } else { id }).collect();
        for (file, bytes) in self.files.iter_mut().zip([bytemuck::cast_slice(&words), &self.tokens.to_ne_bytes()[..]]) {
            self.checksum.update(bytes);
            file.write_all(bytes).context(NO_ROOM)?;
        }
        Ok(())
    }

    /// Gives a line that describes the examples, which are such `things`.
    pub(super) fn finish(self, things: &str, turn_end: Option<u32>) -> Result<String> {
        let Self { mut files, seq_len, tokens, examples, cut, idle, checksum } = self;
        files[0]
            .write_all(bytemuck::cast_slice(&[checksum.finalize(), turn_end.unwrap_or(u32::MAX)]))
            .context(NO_ROOM)?;
        files.iter_mut().try_for_each(Write::flush).context(NO_ROOM)?;
        ensure!(examples > 0, "it has no examples");
        ensure!(idle < examples, "no row has a token to predict within --seq-len {seq_len}");
        let mut line = format!("{examples} {things} with {tokens} tokens");
        if cut > 0 {
            line += &format!("; {cut} {} cut to --seq-len {seq_len}", if cut == 1 { "row is" } else { "rows are" });
        }
        if idle > 0 {
            line += &format!("; {idle} {} no token to predict", if idle == 1 { "has" } else { "have" });
        }
        Ok(line)
    }
}

pub(crate) struct Examples {
    files: [File; 2],
    pub(crate) len: usize,
    /// Of all of them. This and the next end the file of tokens.
    pub(crate) checksum: u32,
    /// The token that ends the assistant's turns, if there are any.
    pub(crate) turn_end: Option<u32>,
}

impl Examples {
    /// They stay readable when `folder` is deleted.
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let [tokens, bounds] = FILES.map(|name| File::open(folder.join(name)));
        let (files, mut last) = ([tokens?, bounds?], [0u32; 2]);
        files[0].read_exact_at(bytemuck::cast_slice_mut(&mut last), files[0].metadata()?.len() - 8)?;
        let (len, [checksum, turn_end]) = (files[1].metadata()?.len() as usize / 8 - 1, last);
        Ok(Self { len, checksum, turn_end: (turn_end != u32::MAX).then_some(turn_end), files })
    }

    pub(crate) fn get(&self, index: usize) -> std::io::Result<Vec<Token>> {
        let mut bounds = [0u64; 2];
        self.files[1].read_exact_at(bytemuck::cast_slice_mut(&mut bounds), 8 * index as u64)?;
        let mut words = vec![0u32; (bounds[1] - bounds[0]) as usize];
        self.files[0].read_exact_at(bytemuck::cast_slice_mut(&mut words), 4 * bounds[0])?;
        Ok(words.into_iter().map(|word| (word & !COUNTS, word & COUNTS != 0)).collect())
    }
}
