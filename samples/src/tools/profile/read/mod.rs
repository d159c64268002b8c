//! Reading problems from what people already have. Each format has a file, and all read a stream.

mod api_log;
mod aten;
mod benchdnn;
mod described;
mod found;
mod frontend;
mod logged_graph;
mod rationed;
mod recorded;
mod torch_error;
mod trace;
mod xla;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use anyhow::Result;
use common::ops::conv::Problem;
use common::{Invalid, require};
use flate2::read::MultiGzDecoder;

pub use self::found::Found;

const MAX_LINE_BYTES: u64 = 16 << 20;
/// A trace describes its GPUs before its events.
const TRACE_HEAD_BYTES: u64 = 1 << 20;
const FORMATS: &str = "These can be read, also gzipped or with a prefix on every line:
  a trace from torch.profiler, recorded with record_shapes=True
  cuDNN's log, recorded with CUDNN_LOGLEVEL_DBG=3
  XLA's custom-call lines, from a JAX or TensorFlow warning or an HLO dump
  the ConvolutionParams block of a cuDNN error from PyTorch
  cudnn-frontend's graph as JSON
  benchdnn descriptors, such as mb32ic64ih56oc64kh3ph1";

/// The readers of formats that take several lines.
#[derive(Default)]
struct Records {
    log: api_log::ApiLog,
    error: torch_error::TorchError,
    graph: frontend::Frontend,
}

/// Reads to the end. A bad descriptor is an error. In other formats, what is bad is only a complaint.
pub fn read(source: &str, bytes: impl Read, base: &Problem) -> Result<Found> {
    let ration = rationed::Ration::default();
    let unreadable = |cause: io::Error| Invalid(format!("{source}: {cause}"));
    let (magic, bytes) = peek(ration.packed(bytes), 2).map_err(unreadable)?;
    let bytes: Box<dyn Read> =
        if magic == [0x1f, 0x8b] { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) };
    let (head, text) =
        peek(files::decode(ration.unpacked(bytes)), TRACE_HEAD_BYTES).map_err(unreadable)?;
    let (head, text, mut found) =
        (String::from_utf8_lossy(&head), BufReader::new(text), Found::default());
    let mut descriptors = None;
    match head.trim_start().starts_with('{') && head.contains("\"traceEvents\"") {
        true => trace::read(text, &mut found),
        false => descriptors = read_lines(source, text, base, &mut found)?,
    }
    ration.refusal.get().map_or(Ok(()), |why| Err(Invalid(format!("{source}: {why}"))))?;

    let complaints = found.complaints(source);
    if found.has_problems() {
        return Ok(found);
    }
    require!(complaints.is_empty(), "{}", complaints.join("\n"));
    require!(
        found.steps.is_none(),
        "the trace {source} has no convolution, matmul, norm or attention. Record it with the activities CPU and CUDA"
    );
    require!(
        found.other_graphs == 0,
        "{source} has nothing that can be profiled, and {}",
        common::report::output::count(found.other_graphs, "other graph")
    );
    require!(
        !found.is_log,
        "{source} is a log of cuDNN's that shows no operation. Levels below CUDNN_LOGLEVEL_DBG=3 have only errors, and an old cuDNN logs no whole graph. A trace from torch.profiler works with any version"
    );
    let mut descriptors = descriptors.ok_or_else(|| {
        Invalid(format!(
            "{source} holds no convolution, or other problem, in a known format. {FORMATS}"
        ))
    })?;
    let complaints = descriptors.complaints(source);
    require!(complaints.is_empty(), "{}", complaints.join("\n"));
    descriptors.is_descriptors = true;
    Ok(descriptors)
}

/// The first bytes of a stream, and the whole of it again. A fault after some bytes comes up later.
fn peek(mut stream: impl Read, count: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    let read = stream.by_ref().take(count).read_to_end(&mut head);
    read.map(drop).or_else(|cause| if head.is_empty() { Err(cause) } else { Ok(()) })?;
    Ok((head.clone(), Cursor::new(head).chain(stream)))
}

/// Returns the lines read as descriptors too, if any resembles one.
fn read_lines(
    source: &str,
    mut text: impl BufRead,
    base: &Problem,
    found: &mut Found,
) -> Result<Option<Found>> {
    let (mut records, mut xla) = (BTreeMap::<Option<u32>, Records>::new(), xla::Xla::default());
    let (mut descriptors, mut has_descriptors, mut bytes) = (Found::default(), false, Vec::new());
    for number in 1u64.. {
        bytes.clear();
        let read = text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes);
        require!(
            (bytes.len() as u64) < MAX_LINE_BYTES,
            "{source}: line {number} is longer than 16 MiB"
        );
        if let Err(cause) = &read {
            found.complain(
                format_args!("line {number}"),
                format_args!("the file is cut short or damaged ({cause})"),
            );
        }
        if !matches!(read, Ok(1..)) {
            break;
        }
        // Some editors end a line with a lone carriage return.
        for line in
            String::from_utf8_lossy(&bytes).split(['\r', '\n']).filter(|line| !line.is_empty())
        {
            // Text that was copied from a web page has no-break spaces.
            let line = &console::strip_ansi_codes(line).replace('\u{a0}', " ");
            let Records { log, error, graph } = records.entry(rank(line)).or_default();
            log.read(line, number, found);
            error.read(line, number, found);
            graph.read(line, number, found);
            xla.read(line, number, found);
            if !found.is_log && !found.has_problems() {
                has_descriptors |= benchdnn::resembles(line);
                match benchdnn::parse(line, base) {
                    Ok(case) => descriptors.without_op.extend(case),
                    Err(cause) => descriptors.complain(format_args!("line {number}"), cause),
                }
            }
        }
    }
    for Records { log, error, graph } in records.values_mut() {
        log.finish(found);
        error.finish(None, found);
        graph.finish(found);
    }
    Ok((has_descriptors || descriptors.has_problems()).then_some(descriptors))
}

/// The process that wrote a line, as `srun --label` and torchrun mark it. Their lines may interleave.
fn rank(line: &str) -> Option<u32> {
    let (label, _) = line
        .trim_start()
        .split_once(':')
        .filter(|(label, rest)| label.ends_with(']') || rest.is_empty() || rest.starts_with(' '))?;
    label
        .trim_start_matches("[rank")
        .trim_end_matches(']')
        .parse()
        .ok()
        .filter(|&rank| rank < 1 << 16)
}
