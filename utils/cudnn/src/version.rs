use std::fmt;

use serde::{Deserialize, Serialize};

/// A version as `cudnnGetVersion` numbers it: 91900 is 9.19.0, and 8902 is 8.9.2.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version(pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / unit, self.0 % unit / 100, self.0 % 100)
    }
}

/// Which build of cuDNN an install is. The CUDA 12 and 13 builds share version numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Build {
    /// cuDNN's version.
    pub version: Version,
    /// The CUDA runtime that it was built with: 13000 is 13.0.
    pub cuda: u32,
    /// The newest architecture that it knows: 120 is sm_120.
    pub newest_arch: u32,
}

impl Build {
    /// The major version of CUDA that the driver must serve.
    pub fn cuda_major(&self) -> u32 {
        self.cuda / 1000
    }
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuDNN {} for CUDA {}", self.version, self.cuda_major())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_numbering_schemes_print() {
        assert_eq!(Version(91900).to_string(), "9.19.0");
        assert_eq!(Version(90102).to_string(), "9.1.2");
        assert_eq!(Version(8902).to_string(), "8.9.2");
    }
}
