//! The activations that flags can name.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Identity,
    Relu,
    /// Limits to −1..1.
    Clamp,
    Sigmoid,
    Swish,
    Gelu,
    HardSwish,
}

crate::spelled!(Activation {
    Identity: "identity",
    Relu: "relu",
    Clamp: "clamp",
    Sigmoid: "sigmoid",
    Swish: "swish" "silu",
    Gelu: "gelu",
    HardSwish: "hard-swish" "hardswish" "hard_swish",
});
