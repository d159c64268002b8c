//! A tensor's finite elements, in a few numbers.

/// Marks a result that an operation leaves open, such as the statistics of a query that sees no key.
pub const UNDEFINED: f64 = f64::from_bits(0x7ff8_0000_0000_0bad);

pub fn is_undefined(value: f64) -> bool {
    value.to_bits() == UNDEFINED.to_bits()
}

/// An infinity is compared like any other element, and must not widen the others' bounds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Summary {
    pub count: f64,
    /// The root of the sum of squares.
    pub norm: f64,
    pub low: f64,
    pub high: f64,
    /// The least magnitude above some floor.
    pub least: f64,
}

impl Summary {
    pub const EMPTY: Summary = Summary {
        count: 0.0,
        norm: 0.0,
        low: f64::INFINITY,
        high: f64::NEG_INFINITY,
        least: f64::INFINITY,
    };

    pub fn of(values: &[f64], floor: f64) -> Summary {
        let (mut found, finite) = (Summary::EMPTY, values.iter().filter(|value| value.is_finite()));
        for &value in finite.clone() {
            (found.low, found.high) = (found.low.min(value), found.high.max(value));
            found.least =
                if value.abs() > floor { found.least.min(value.abs()) } else { found.least };
        }
        // Squares of f64's largest numbers would overflow.
        let (peak, shrink) = (found.peak(), found.peak().recip());
        let norm = peak * finite.map(|value| (value * shrink).powi(2)).sum::<f64>().sqrt();
        Summary { count: values.len() as f64, norm, ..found }
    }

    pub fn and(self, other: Summary) -> Summary {
        Summary {
            count: self.count + other.count,
            norm: self.norm.hypot(other.norm),
            low: self.low.min(other.low),
            high: self.high.max(other.high),
            least: self.least.min(other.least),
        }
    }

    pub fn rms(&self) -> f64 {
        self.norm / self.count.sqrt()
    }

    pub fn peak(&self) -> f64 {
        self.high.max(-self.low).max(f64::MIN_POSITIVE)
    }
}
