//! Asks cuDNN which variations of conv + bias + ReLU it supports, and how. It needs no GPU.
//!
//! Its one argument is the profile to ask about, such as a100.

use std::error::Error;
use std::io::Write;
use std::time::Instant;

use cudnn::DataType::{Bf16, F16, F32};
use cudnn::Layout::{ChannelsFirst, ChannelsLast};
use cudnn::{Conv, Cudnn, DataType, DeviceProfile, Graph, GraphBuilder, Heuristic};
use cudnn::{Layout, PlanFilter, Pointwise, Target, TensorSpec};

#[derive(Clone)]
struct Fusion {
    dtype: DataType,
    layout: Layout,
    channels: u64,
    bias: (&'static [u64], DataType),
    activation: Pointwise,
}

const PER_CHANNEL: &[u64] = &[1, 64, 1, 1];
const USUAL: Fusion = Fusion {
    dtype: F16,
    layout: ChannelsLast,
    channels: 32,
    bias: (PER_CHANNEL, F16),
    activation: Pointwise::Relu,
};
const GELU: Fusion = Fusion { activation: Pointwise::Gelu, ..USUAL };

const VARIATIONS: &[(&str, Fusion)] = &[
    ("ReLU, in f16 and NHWC", USUAL),
    ("  in NCHW", Fusion { layout: ChannelsFirst, ..USUAL }),
    ("  on 3 channels", Fusion { channels: 3, ..USUAL }),
    ("  in bf16", Fusion { dtype: Bf16, bias: (PER_CHANNEL, Bf16), ..USUAL }),
    ("  with an f32 bias", Fusion { bias: (PER_CHANNEL, F32), ..USUAL }),
    ("  with a bias of 1,64,28,28", Fusion { bias: (&[1, 64, 28, 28], F16), ..USUAL }),
    ("  with a bias of 1,1,1,64", Fusion { bias: (&[1, 1, 1, 64], F16), ..USUAL }),
    ("  with a bias of 64", Fusion { bias: (&[64], F16), ..USUAL }),
    ("GELU, in f16 and NHWC", GELU),
    ("  in NCHW", Fusion { layout: ChannelsFirst, ..GELU }),
    ("  on 3 channels", Fusion { channels: 3, ..GELU }),
    ("  on 4 channels", Fusion { channels: 4, ..GELU }),
    ("  on 8 channels", Fusion { channels: 8, ..GELU }),
    ("  in f32", Fusion { dtype: F32, bias: (PER_CHANNEL, F32), ..GELU }),
];

fn main() -> Result<(), Box<dyn Error>> {
    let (cudnn, name) = (Cudnn::find()?, std::env::args().nth(1).unwrap_or("h100".into()));
    let target: Target = DeviceProfile::bundled(cudnn, &name)?.into();
    let mut out = std::io::stdout();
    writeln!(out, "cuDNN {}, for {}\n", cudnn.version(), target.name())?;
    writeln!(out, "conv + bias +                   asking  precompiled  compiled")?;
    for (name, fusion) in VARIATIONS {
        let answer = ask(&describe(fusion), &target).unwrap_or_else(|why| why.to_string());
        writeln!(out, "{name:<28} {answer}")?;
    }
    Ok(())
}

fn describe(fusion: &Fusion) -> GraphBuilder {
    let Fusion { dtype, layout, channels, bias: (bias, bias_type), activation } = fusion.clone();
    let mut graph = Graph::builder();
    let x = graph.tensor("x", TensorSpec::new(dtype, &[8, channels, 30, 30], layout));
    let w = graph.tensor("w", TensorSpec::new(dtype, &[64, channels, 3, 3], layout));
    let b = graph.tensor("b", TensorSpec::new(bias_type, bias, layout));
    let t = graph.conv_fprop(x, w, Conv::new(2));
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(activation, &[t]);
    graph.output("y", y);
    graph
}

/// The time that the heuristics took, and how many configs of each kind they gave.
fn ask(graph: &GraphBuilder, target: &Target) -> Result<String, Box<dyn Error>> {
    let (graph, started) = (graph.build(target)?, Instant::now());
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let millis = started.elapsed().as_secs_f64() * 1e3;

    let filter = PlanFilter::new().without_compiling_for_profiles();
    let accepted = configs.iter().filter(|config| filter.build(config).is_accepted());
    let (compiled, precompiled): (Vec<_>, Vec<_>) =
        accepted.partition(|config| config.notes().compiles_at_run_time());
    let counts = format!("{millis:>6.1} ms  {:>11}  {:>8}", precompiled.len(), compiled.len());
    match precompiled.len() + compiled.len() {
        0 => Ok(format!(
            "{counts}\n      {}",
            graph.refusals()?.to_string().lines().next().unwrap_or_default()
        )),
        _ => Ok(counts),
    }
}
