//! Activation functions in f64.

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

pub fn sigmoid(value: f64) -> f64 {
    1.0 / (1.0 + (-value).exp())
}

impl Activation {
    pub fn apply(self, value: f64) -> f64 {
        match self {
            Activation::Identity => value,
            Activation::Relu => value.max(0.0),
            Activation::Clamp => value.clamp(-1.0, 1.0),
            Activation::Sigmoid => sigmoid(value),
            Activation::Swish => value * sigmoid(value),
            Activation::Gelu => 0.5 * value * libm::erfc(-value / std::f64::consts::SQRT_2),
            Activation::HardSwish => value * (value + 3.0).clamp(0.0, 6.0) / 6.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activations_match_their_tables() {
        let at_minus_two =
            Activation::ALL.iter().map(|activation| format!("{:.6}", activation.apply(-2.0)));
        assert_eq!(
            at_minus_two.collect::<Vec<_>>(),
            [
                "-2.000000",
                "0.000000",
                "-1.000000",
                "0.119203",
                "-0.238406",
                "-0.045500",
                "-0.333333"
            ]
        );
    }
}
