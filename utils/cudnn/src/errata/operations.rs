//! The names that a graph's tag is made of. A rule with any other would block nothing, in silence.

/// Files are shared with other programs, so this has operations that we never build too.
const NAMES: &str = "ConvFwd ConvBwdData ConvBwdFilter Matmul Reduction Reshape Concat Signal \
    GenStats BnFinalize BnBwdWeights ResampleFwd ResampleBwd NormFwd NormBwd Rng RngOperation \
    PagedCacheLoad Add AddSquare Div Max Min Mod Mul Pow Sub Abs Ceil Cos Exp Floor Log Neg Rsqrt \
    Sin Sqrt Tan Erf Identity Reciprocal Atan2 FloorMod ReluFwd TanhFwd SigmoidFwd EluFwd GeluFwd \
    SoftplusFwd SwishFwd GeluApproxTanhFwd ReluBwd TanhBwd SigmoidBwd EluBwd GeluBwd SoftplusBwd \
    SwishBwd GeluApproxTanhBwd CmpEq CmpNeq CmpGt CmpGe CmpLt CmpLe LogicalAnd LogicalOr \
    LogicalNot GenIndex BinarySelect DgradDreluBnBwd Resample Norm Sdpa SdpaFwd SdpaBwd \
    BlockScaleQuantize BlockScaleDequantize MoeGroupedMatmul Transpose Slice Softmax";

/// The rest of `tag` from where it stops being a chain of names, or `None` if it is one.
pub fn unknown_part(tag: &str) -> Option<String> {
    let (letters, names) = (tag.replace('_', "").to_ascii_lowercase(), NAMES.to_ascii_lowercase());
    let mut is_boundary = vec![false; letters.len() + 1];
    is_boundary[0] = true;
    for start in 0..letters.len() {
        if is_boundary[start] {
            for name in names.split_whitespace().filter(|name| letters[start..].starts_with(name)) {
                is_boundary[start + name.len()] = true;
            }
        }
    }
    let reached = is_boundary.iter().rposition(|&is_boundary| is_boundary).unwrap_or(0);
    (reached < letters.len() || reached == 0).then(|| letters[reached..].to_owned())
}
