//! A product as a workload, and as a family.

use std::sync::Arc;

use cudnn::GraphBuilder;
use itertools::iproduct;
use rayon::prelude::*;

use super::problem::{Epilogue, Matmul, Transposed};
use crate::Invalid;
use crate::catalogue::Least;
use crate::numbers::activation::Activation;
use crate::numbers::dims::{Layout, Storage};
use crate::numbers::dtype::DType;
use crate::ops::dice::Dice;
use crate::ops::family::{self, Case, Family, Purpose};
use crate::ops::matrix::{large_product, rows_of};
use crate::ops::tensor::{APPROXIMATION, Accuracy, Draw, Exactness, TensorDef, Tensors, rms};
use crate::ops::workload::{DeviceFormula, Precision, Scale, Work, Workload};

impl Matmul {
    fn factor(&self) -> f64 {
        self.constants().iter().map(|(_, scale)| scale).product()
    }

    fn products(&self, a: &[f64], b: &[f64], precision: Precision) -> Vec<f64> {
        // f32 does not hold every sum of int8 products.
        let precision = if self.dtype == DType::I8 { Precision::Reference } else { precision };
        let (in_a, in_b) = (a.len() / self.batch as usize, b.len() / self.batch as usize);
        let one = |(a, b)| large_product(rows_of(a, self.k), rows_of(b, self.n), precision);
        let factor = self.factor();
        a.par_chunks(in_a)
            .zip(b.par_chunks(in_b))
            .flat_map_iter(one)
            .map(|sum| factor * sum)
            .collect()
    }
}

impl Workload for Matmul {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(Self::NAME, self)
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let operands = if self.dtype == DType::I8 { DType::F32 } else { self.dtype };
        let exactness = match (self.dtype, self.epilogue) {
            (DType::I8, Epilogue::None) => Exactness::Always,
            (DType::F8, _) | (_, Epilogue::BiasGelu | Epilogue::Swiglu) => Exactness::Near,
            _ => Exactness::Whole,
        };
        let is_approximated = matches!(self.epilogue, Epilogue::BiasGelu | Epilogue::Swiglu);
        let intermediate_error = if is_approximated { APPROXIMATION } else { 0.0 };
        let accuracy = Accuracy {
            intermediate_error,
            hides_tf32: true,
            ..Accuracy::new(self.k, operands, exactness)
        };
        // Results come out near 1, where an activation bends, unless whole numbers forbid that.
        let (of_a, of_b) = match (self.dtype, self.weights()) {
            (DType::I8, _) => (30.0, 30.0),
            (_, DType::I8) => (1.0 / 30.0 / (self.k as f64).sqrt(), 30.0),
            (DType::F8, _) => (1.0, 1.0),
            _ => (1.0, 1.0 / (self.k as f64).sqrt()),
        };
        let weights =
            |name| TensorDef::input(name, self.b(), Draw::Normal(of_b), Draw::Sparse(self.k));
        let mut tensors =
            vec![TensorDef::input("a", self.a(), Draw::Normal(of_a), Draw::Signs), weights("b")];
        if self.has_bias() {
            tensors.push(TensorDef::input("bias", self.bias(), Draw::Normal(1.0), Draw::Signs));
        } else if self.epilogue == Epilogue::Swiglu {
            tensors.extend([weights("b_up"), TensorDef::output("up", self.c(), accuracy)]);
        }
        tensors.push(TensorDef::output("c", self.c(), accuracy));
        tensors
    }

    fn work(&self) -> Work {
        let products = if self.epilogue == Epilogue::Swiglu { 2.0 } else { 1.0 };
        Work::Flops(2.0 * products * self.c().elements() as f64 * self.k as f64)
    }

    fn share_of_last_graph(&self) -> f64 {
        if self.epilogue == Epilogue::Swiglu { 0.5 } else { 1.0 }
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let (mut c, mut outputs) =
            (self.products(&inputs["a"], &inputs["b"], precision), Tensors::new());
        if self.epilogue == Epilogue::Swiglu {
            outputs.insert("up", self.products(&inputs["a"], &inputs["b_up"], precision));
        }
        let (bias, up, dtype) =
            (inputs.get("bias"), inputs.get("up").or(outputs.get("up")), self.c().dtype);
        c.par_iter_mut().enumerate().for_each(|(at, c)| {
            *c += bias.map_or(0.0, |bias| bias[at % bias.len()]);
            *c = match (self.epilogue, up) {
                (Epilogue::BiasGelu, _) => Activation::Gelu.apply(*c),
                (_, Some(up)) => Activation::Swish.apply(*c) * dtype.round(up[at]),
                _ => *c,
            };
        });
        outputs.insert("c", c);
        outputs
    }

    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        let gate = inputs.get("up").filter(|_| output == "c");
        let sum = self.factor() * rms(&inputs["a"]) * rms(&inputs["b"]) * (self.k as f64).sqrt();
        Scale {
            uncancelled: sum * gate.map_or(1.0, |up| rms(up)),
            slope: self.factor(),
            ..Scale::default()
        }
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        self.up_graph().into_iter().chain([self.graph()]).collect()
    }

    fn device_reference(&self) -> Option<DeviceFormula> {
        let of =
            |storage: Storage| Some((storage.dtype.element()?, storage.layout == Layout::Nhwc));
        let is_known = self.dtype.bytes() > 1 && self.epilogue != Epilogue::Swiglu;
        let product = check_kernels::Product {
            sizes: [self.batch, self.m, self.n, self.k].map(|size| size as u32),
            operands: [of(self.a()).filter(|_| is_known)?, of(self.b())?],
            bias: self.bias().dtype.element().filter(|_| self.has_bias()),
            has_gelu: self.epilogue == Epilogue::BiasGelu,
        };
        Some(Box::new(move |kernels, buffer| {
            let bias = product.bias.map(|_| buffer("bias")).transpose()?;
            Ok(vec![(
                "c",
                kernels.multiply(&product, [&buffer("a")?, &buffer("b")?], bias.as_ref())?,
            )])
        }))
    }

    fn constants(&self) -> Vec<(&'static str, f64)> {
        if self.dtype == DType::F8 { Matmul::SCALES.into() } else { Vec::new() }
    }

    fn intermediates(&self) -> &'static [&'static str] {
        if self.epilogue == Epilogue::Swiglu { &["up"] } else { &[] }
    }
}

impl Family for Matmul {
    const NAME: &str = "matmul";

    type Flags = Matmul;

    fn from_flags(flags: Matmul, _: Option<&Matmul>) -> Result<Matmul, Invalid> {
        flags.checked()
    }

    /// The layout that tensor cores like, sizes that they can load whole, and the commonest type.
    fn neighbours(&self) -> Vec<Matmul> {
        let by_columns = Matmul { transpose: Some(Transposed::B), ..*self };
        let [m, n, k] = [self.m, self.n, self.k].map(|size| size.next_multiple_of(16));
        let padded = Matmul { m, n, k, ..by_columns };
        let in_f16 = |other| Matmul { dtype: DType::F16, weights: Some(DType::F16), ..other };
        let all = [by_columns, padded, in_f16(*self), in_f16(padded)];
        all.into_iter().filter(|other| other != self).collect()
    }

    fn cases() -> Vec<Case> {
        let ampere = Least::COMPILING.on_arch(80);
        let sweeps = [
            ("f32", "--dtype f32", ampere),
            ("f16", "--dtype f16 --batch 3 --transpose a", Least::COMPILING),
            ("bf16", "--dtype bf16 --epilogue bias-gelu", ampere),
            ("i8", "--dtype i8", ampere),
            ("f8", "--dtype f8", ampere.on_arch(89)),
            ("mixed", "--dtype bf16 --weights i8", ampere),
        ];
        let sweep = |(name, flags, least)| {
            Case::new(&format!("sweep-matmul-{name}"), flags, Purpose::Sweep, least)
        };
        let load =
            Case::new("load-matmul", "--m 2048 --n 2048 --k 2048", Purpose::Load, Least::COMPILING);
        [load].into_iter().chain(sweeps.map(sweep)).collect()
    }

    fn random(dice: &mut Dice) -> String {
        format!(
            "--batch {} --m {} --n {} --k {} --dtype {} --epilogue {} {}",
            dice.pick(&[1, 1, 2, 3]),
            dice.size(300),
            dice.aligned(300),
            dice.aligned(600),
            dice.pick(&["f32", "f16", "f16", "bf16", "bf16", "i8", "f8", "bf16 --weights i8"]),
            dice.pick(Epilogue::ALL),
            dice.maybe(2, |dice| format!("--transpose {}", dice.pick(&["none", "a", "b", "both"])))
        )
    }

    fn examples() -> Vec<Arc<dyn Workload>> {
        let types = ["f32", "f16", "bf16", "i8", "f8", "bf16 --weights i8"];
        let flags = iproduct!(types, Epilogue::ALL).map(|(dtype, epilogue)| {
            format!("--batch 2 --m 32 --n 48 --k 64 --dtype {dtype} --epilogue {epilogue}")
        });
        family::parsed::<Matmul>(flags)
    }
}
