//! Reading problems from what people already have. Each format has a file, and all read a stream.

mod api_log;
mod benchdnn;
mod deepbench;
mod described;
mod found;
mod frontend;
mod hugging_face;
mod listed;
mod logged_graph;
mod onnx;
mod prefix;
mod rationed;
mod text;
mod torch_error;
mod trace;
mod transformer_engine;
mod xla;

use std::io::{self, BufReader, Cursor, Read};

use anyhow::Result;
use common::report::output::count;
use common::{Invalid, require};
use flate2::read::MultiGzDecoder;

pub use self::found::{Found, Given};

/// So much is looked at to see whether the lines are numbered.
const HEAD_BYTES: u64 = 1 << 16;
const FORMATS: &str = "These can be read, also gzipped or with a prefix on every line:
  a trace from torch.profiler, recorded with record_shapes=True
  an ONNX model, or a Hugging Face config.json
  cuDNN's log, recorded with CUDNN_LOGLEVEL_DBG=3
  XLA's custom-call lines, from a JAX or TensorFlow warning or an HLO dump
  the ConvolutionParams block of a cuDNN error from PyTorch
  cudnn-frontend's graph as JSON, or TransformerEngine's debug line
  benchdnn descriptors, such as mb32ic64ih56oc64kh3ph1, or DeepBench's tuples
  what --list prints";

/// Reads to the end. A bad line in a list of problems is an error, and elsewhere only a complaint.
pub fn read<'a>(source: &str, bytes: impl Read, given: &'a Given) -> Result<Found<'a>> {
    let (ration, mut found) = (rationed::Ration::default(), Found::new(given));
    let unreadable = |cause: io::Error| Invalid(format!("{source}: {cause}"));
    let (magic, bytes) = peek(ration.packed(bytes), 2).map_err(unreadable)?;
    let bytes: Box<dyn Read> =
        if magic == [0x1f, 0x8b] { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) };
    let (magic, bytes) = peek(ration.unpacked(bytes), 2).map_err(unreadable)?;
    let outcome = if onnx::starts_with(&magic) {
        onnx::read(bytes, &mut found)
    } else {
        let (head, text) = peek(files::decode(bytes), HEAD_BYTES).map_err(unreadable)?;
        let is_numbered = prefix::is_numbered(&String::from_utf8_lossy(&head));
        text::read(BufReader::new(text), is_numbered, &mut found)
    };
    ration.refusal.get().map_or(Ok(()), |why| Err(Invalid(format!("{source}: {why}"))))?;
    outcome.map_err(|cause| Invalid(format!("{source}: {cause:#}")))?;

    let complaints = found.complaints.lines(source);
    if found.has_problems() && (complaints.is_empty() || !found.is_typed) {
        return Ok(found);
    }
    require!(complaints.is_empty(), "{}", complaints.join("\n"));
    require!(
        found.steps.is_none(),
        "the trace {source} has no convolution, matmul, norm, pooling or attention. Record it with the activities CPU and CUDA, and without CUDA graphs.\n{}",
        found.kernels.account(&[]).join("\n")
    );
    require!(
        found.other_graphs == 0,
        "{source} has nothing that can be profiled, and {}",
        count(found.other_graphs, "other graph")
    );
    require!(
        !found.is_log,
        "{source} is a log of cuDNN's that shows no operation. Levels below CUDNN_LOGLEVEL_DBG=3 have only errors, and an old cuDNN logs no whole graph. A trace from torch.profiler works with any version"
    );
    Err(Invalid(format!(
        "{source} holds no convolution, or other problem, in a known format. {FORMATS}"
    ))
    .into())
}

/// The first bytes of a stream, and the whole of it again. A fault after some bytes comes up later.
fn peek(mut stream: impl Read, count: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    let read = stream.by_ref().take(count).read_to_end(&mut head);
    read.map(drop).or_else(|cause| if head.is_empty() { Err(cause) } else { Ok(()) })?;
    Ok((head.clone(), Cursor::new(head).chain(stream)))
}
