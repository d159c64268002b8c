//! Prints `src/bindings.rs`, given cuDNN's include folder. `scripts/regen_bindings.sh` runs it.

use std::error::Error;

const FUNCTIONS: &[&str] = &[
    "cudnnBackend(CreateDescriptor|DestroyDescriptor|Finalize|SetAttribute|GetAttribute|Execute)",
    "cudnn(Create|Destroy|SetStream)",
    "cudnnGet(Version|MaxDeviceVersion|CudartVersion|ErrorString|LastErrorString)",
    "cudnn(Graph|Ops|Cnn|Adv|SubquadraticOps)VersionCheck",
    "cudnn(Create|Destroy)FilterDescriptor|cudnnSetFilterNdDescriptor|cudnnReorderFilterAndBias",
    "cudnn(B2B)?CausalConv1d(Nwh)?(Forward|Backward)",
    "cudnn(Long)?FFTCausalConv1d(Forward|Backward|GetBufferSizes)",
];

/// Enums that cross the API only behind `void*`, so no signature pulls them in.
const ATTRIBUTE_TYPES: &[&str] = &[
    "cudnnBackend(HeurMode|KnobType|NumericalNote|BehaviorNote|TensorReordering)_t",
    "cudnn(ConvolutionMode|PointwiseMode|ReduceTensorOp|NanPropagation|GenStatsMode)_t",
    "cudnn(BackendNormMode|BackendNormFwdPhase|ResampleMode|PaddingMode|RngDistribution)_t",
    "cudnnMoeGroupedMatmulMode_t",
];

fn main() -> Result<(), Box<dyn Error>> {
    let include = std::env::args().nth(1).ok_or("usage: generate CUDNN_INCLUDE_DIR")?;
    let bindings = bindgen::builder()
        .header(format!("{include}/cudnn.h"))
        .clang_arg(format!("-I{include}"))
        .clang_arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/stand-ins"))
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type(ATTRIBUTE_TYPES.join("|"))
        .allowlist_var("CUDNN_(MAJOR|MINOR|PATCHLEVEL)")
        .dynamic_library_name("Api")
        .default_enum_style(bindgen::EnumVariation::NewType {
            is_bitfield: false,
            is_global: false,
        })
        .generate_comments(false)
        .layout_tests(false)
        .wrap_unsafe_ops(true)
        .use_core()
        .formatter(bindgen::Formatter::Prettyplease)
        .generate()?;
    print!("{bindings}");
    Ok(())
}
