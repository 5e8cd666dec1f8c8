//! The examples, as tokens on the disk. A data file is read and checked once, and never held in memory.

mod rows;
mod store;

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;
pub(crate) use store::Examples;
use store::Writer;

use crate::files::decoded;
use crate::tokenizer::{Token, Tokenizer};

const LONGEST_ROW: u64 = 16 << 20;
/// The bytes that are made into tokens at a time.
const CHUNK: usize = 256 << 10;

/// What makes tokens of the data.
pub(crate) struct Encoder<'a> {
    pub(crate) tokenizer: Option<&'a Tokenizer>,
    pub(crate) vocabulary: usize,
    pub(crate) seq_len: usize,
    /// Some row has been a conversation.
    pub(crate) has_turns: AtomicBool,
}

/// Writes the examples of the file `data` to `folder`, and gives a line that describes them.
pub(crate) fn prepare(data: &Path, encoder: &Encoder, folder: &Path) -> Result<String> {
    let (mut reader, mut first) = (BufReader::new(decoded(File::open(data)?)), Vec::new());
    while first.trim_ascii().is_empty() && read_line(&mut reader, &mut first, LONGEST_ROW)? {}
    let extension = data.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    ensure!(
        !["csv", "tsv", "parquet", "arrow", "xlsx", "gz", "zst", "zip"].contains(&&*extension),
        "it must be plain text or JSON Lines, not .{extension}"
    );
    let has_rows = ["jsonl", "json", "ndjson"].contains(&&*extension) || first.trim_ascii().starts_with(b"{\"");
    let (mut reader, mut writer) = (Cursor::new(first).chain(reader), Writer::new(folder, encoder.seq_len)?);
    if has_rows {
        encoder.rows(&mut reader, &mut writer)?
    } else {
        encoder.text(&mut reader, &mut writer)?
    }
    let turn_end = encoder.tokenizer.filter(|_| encoder.has_turns.load(Relaxed)).and_then(Tokenizer::turn_end);
    writer.finish(if has_rows { "rows" } else { "pieces of plain text" }, turn_end)
}

/// Adds a line or its next `limit` bytes to `text`, with `\n` for its end. `false` at the end of the file.
fn read_line(reader: &mut impl BufRead, text: &mut Vec<u8>, limit: u64) -> Result<bool> {
    let len = reader.take(limit).read_until(b'\n', text)?;
    if len > 0 && text.ends_with(b"\r\n") {
        text.remove(text.len() - 2);
    }
    Ok(len > 0)
}

impl Encoder<'_> {
    fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.context("the model has no tokenizer.json, so the data must be rows of `input_ids`")
    }

    fn rows(&self, reader: &mut impl BufRead, writer: &mut Writer) -> Result<()> {
        let mut number = 0;
        loop {
            let (mut lines, mut bytes, mut line) = (Vec::new(), 0, Vec::new());
            while bytes < CHUNK && read_line(reader, &mut line, LONGEST_ROW + 2)? {
                (number, bytes) = (number + 1, bytes + line.len());
                lines.push((number, std::mem::take(&mut line)));
            }
            if lines.is_empty() {
                return Ok(());
            }
            let encode = |(number, line): &(u64, Vec<u8>)| {
                let tokens = match line.len() as u64 > LONGEST_ROW {
                    true => Err(anyhow!("it is longer than {} MiB", LONGEST_ROW >> 20)),
                    false => str::from_utf8(line).context("it is not UTF-8").and_then(|line| rows::encode(self, line)),
                };
                tokens.and_then(|tokens| self.check(tokens)).with_context(|| format!("line {number}"))
            };
            for tokens in lines.par_iter().map(encode).collect::<Vec<_>>() {
                writer.add(&tokens?)?;
            }
        }
    }

    /// One text, in examples of `seq_len` tokens.
    fn text(&self, reader: &mut impl BufRead, writer: &mut Writer) -> Result<()> {
        let (tokenizer, mut bytes, mut tokens) = (self.tokenizer()?, Vec::new(), Vec::new());
        let (mut lines, mut is_start, mut is_end) = (1, true, false);
        while !is_end {
            let wanted = bytes.len() + CHUNK;
            while !is_end && bytes.len() < wanted {
                is_end = !read_line(reader, &mut bytes, CHUNK as u64)?;
            }
            let valid = match str::from_utf8(&bytes) {
                Ok(text) => text,
                Err(error) if error.error_len().is_none() && !is_end => str::from_utf8(&bytes[..error.valid_up_to()])?,
                Err(error) => bail!("line {}: it is not UTF-8", lines + count_lines(&bytes[..error.valid_up_to()])),
            };
            ensure!(!valid.contains('\0'), "it is no text: it has zero bytes");
            // Before white space, where few tokens span the cut.
            let whole = valid.trim_end();
            let before_last_word =
                whole.rfind(char::is_whitespace).map(|at| whole[..at].trim_end()).filter(|it| !it.is_empty());
            let piece = if is_end { whole } else { before_last_word.unwrap_or(valid) };
            let own = if is_start { piece.trim_start_matches('\n') } else { piece };
            if !own.is_empty() {
                tokens.extend(tokenizer.encode(own, std::mem::take(&mut is_start))?);
            }
            tokens.extend(tokenizer.end.filter(|end| is_end && !is_start && tokens.last() != Some(end)));
            let len = if is_end { tokens.len() } else { tokens.len() - tokens.len() % self.seq_len };
            for example in tokens[..len].chunks(self.seq_len).filter(|example| example.len() > 1) {
                writer.add(&self.check(example.iter().map(|id| (*id, true)).collect())?)?;
            }
            lines += count_lines(piece.as_bytes());
            tokens.drain(..len);
            bytes.drain(..piece.len());
        }
        Ok(())
    }

    fn check(&self, tokens: Vec<Token>) -> Result<Vec<Token>> {
        match tokens.iter().find(|(id, _)| *id as usize >= self.vocabulary) {
            Some((id, _)) => bail!("it has the token {id}, but the model has only {}", self.vocabulary),
            None => Ok(tokens),
        }
    }
}

fn count_lines(text: &[u8]) -> usize {
    text.iter().filter(|byte| **byte == b'\n').count()
}
