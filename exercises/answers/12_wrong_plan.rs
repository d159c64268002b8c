use cudnn::{EngineConfig, defects};

pub fn answer(config: &EngineConfig) -> bool {
    defects::matching(config.graph(), config.tag()).is_none()
}
