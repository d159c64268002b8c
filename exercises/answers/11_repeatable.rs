use cudnn::{EngineConfig, NumericalNote};

pub fn answer(config: &EngineConfig) -> bool {
    !config.notes().has(NumericalNote::NONDETERMINISTIC)
}
