//! Printing measurements, as a table or as JSON lines.

use std::io::{self, Write};

use dist_transport::Config;

use crate::options::{Op, Options};

pub(crate) struct Measurement {
    pub(crate) bytes: usize,
    /// For one call.
    pub(crate) seconds: f64,
    pub(crate) algorithm: String,
    /// The bytes that the best algorithm must move over one rank's link, for each byte of the buffer.
    pub(crate) bus_factor: f64,
}

pub(crate) struct Report {
    /// Only rank 0 prints.
    silent: bool,
    json: bool,
    started: bool,
    transport: String,
    ranks: usize,
}

impl Report {
    pub(crate) fn new(options: &Options, config: &Config) -> Self {
        let (transport, ranks) = (config.transport.to_string(), config.world_size);
        Self { silent: config.rank != 0, json: options.json, started: false, transport, ranks }
    }

    pub(crate) fn print(&mut self, op: Op, measurement: &Measurement) -> io::Result<()> {
        let Measurement { bytes, seconds, algorithm, bus_factor } = measurement;
        let (transport, ranks, us) = (&self.transport, self.ranks, seconds * 1e6);
        let mut out = io::stdout().lock();
        if self.silent {
            return Ok(());
        }
        if self.json {
            let work = format!(r#""impl":"dist-{transport}","op":"{op}","ranks":{ranks},"bytes":{bytes}"#);
            return writeln!(out, r#"{{{work},"us":{us:.3},"algorithm":"{algorithm}"}}"#);
        }
        if !std::mem::replace(&mut self.started, true) {
            writeln!(out, "ranks: {ranks}, transport: {transport}")?;
            writeln!(out, "operation            bytes     time, µs  algorithm GB/s  bus GB/s  algorithm")?;
        }
        let bandwidth = *bytes as f64 / seconds / 1e9;
        writeln!(out, "{op:<15}{bytes:>11}{us:>13.2}{bandwidth:>16.2}{:>10.2}  {algorithm}", bandwidth * bus_factor)
    }
}
