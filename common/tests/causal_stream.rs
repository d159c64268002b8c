//! The streaming causal kernels against plain loops in f64. Every byte of every buffer is compared,
//! so a write between rows or into another slot fails too.

use causal_kernels::stream::{Filter, Layer, Packed, PackedGradients, Rows, States, Streaming};
use causal_kernels::{Activation, Element, Gradients, Machine};
use cudnn::DataType;
use gpu::{Buffer, Gpu, Lent, Nvrtc, Recording};
use itertools::{Itertools, iproduct};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

const TYPES: [(Element, DataType); 3] =
    [(Element::F32, DataType::F32), (Element::F16, DataType::F16), (Element::Bf16, DataType::Bf16)];

fn nvrtc() -> Nvrtc {
    Nvrtc::open(cudnn::Cudnn::find().unwrap().nvrtc().unwrap()).unwrap()
}

fn upload(gpu: &Gpu, numbers: &[i32]) -> Buffer {
    gpu.upload(&numbers.iter().flat_map(|number| number.to_le_bytes()).collect_vec()).unwrap()
}

/// Strided rows that start a little into their buffer, and what that buffer should hold.
struct Tensor {
    buffer: Buffer,
    dtype: DataType,
    lead: usize,
    stride: usize,
    expected: Vec<f64>,
    /// The size of the terms behind each expected value. Where it is 0, the value must be exact.
    terms: Vec<f64>,
}

impl Tensor {
    fn at(&self, row: usize, column: usize) -> f64 {
        self.expected[self.lead + row * self.stride + column]
    }

    fn set(&mut self, row: usize, column: usize, (value, terms): (f64, f64)) {
        let at = self.lead + row * self.stride + column;
        (self.expected[at], self.terms[at]) = (value, terms);
    }

    fn lent(&self) -> Lent<'static> {
        self.buffer
            .slice(self.lead * self.dtype.bytes() as usize..self.buffer.len())
            .unwrap()
            .into()
    }

    fn rows(&self) -> Rows<'static> {
        Rows::new(self.lent(), self.stride as u64)
    }

    fn assert_right(&self, what: &str) {
        let bytes = self.buffer.read().unwrap();
        for (at, (right, terms)) in self.expected.iter().zip(&self.terms).enumerate() {
            let got = self.dtype.decode(&bytes[at * self.dtype.bytes() as usize..]);
            let bound = if *terms == 0.0 {
                0.0
            } else {
                1.01 * self.dtype.roundoff() * right.abs() + 1e-5 * terms + 1e-7
            };
            assert!(
                (got - right).abs() <= bound,
                "{what}: element {at} is {got}, and should be {right}"
            );
        }
    }
}

struct Case {
    gpu: Gpu,
    kernels: Streaming,
    layer: Layer,
    dtype: DataType,
    random: ChaCha8Rng,
    /// Leads and gaps are multiples of so many elements.
    grain: usize,
    name: String,
    w: Option<Tensor>,
    b: Option<Tensor>,
}

struct Cache {
    tensor: Tensor,
    count: usize,
    slots: Vec<i32>,
}

impl Cache {
    fn slot(&self, entry: usize) -> Option<usize> {
        usize::try_from(self.slots[entry]).ok().filter(|&slot| slot < self.count)
    }

    fn states(&self, gpu: &Gpu) -> States<'static> {
        let slots = Some(upload(gpu, &self.slots).into());
        States {
            memory: self.tensor.lent(),
            count: self.count as u64,
            stride: self.tensor.stride as u64,
            slots,
        }
    }
}

impl Case {
    fn new(seed: u64, nvrtc: &Nvrtc) -> Case {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let ((element, dtype), grain) =
            (TYPES[seed as usize % 3], *[1, 2, 4, 8, 8].choose(&mut random).unwrap());
        let dim = (1500f64.powf(random.random()) as usize).next_multiple_of(grain) as u64;
        let activation =
            if random.random_bool(0.7) { Activation::Silu } else { Activation::Identity };
        let layer = Layer { dim, width: random.random_range(1..=8), element, activation };
        let gpu = gpu::Driver::load().unwrap().open(0).unwrap();
        let (kernels, name) =
            (Streaming::new(&gpu, nvrtc, layer).unwrap(), format!("seed {seed}, {layer:?}"));
        let mut case = Case { gpu, kernels, layer, dtype, random, grain, name, w: None, b: None };
        (case.w, case.b) =
            (Some(case.dense(dtype, layer.width as usize)), Some(case.dense(dtype, 1)));
        case
    }

    fn sizes(&self) -> [usize; 2] {
        [self.layer.dim as usize, self.layer.width as usize - 1]
    }

    fn filled(&mut self, dtype: DataType, [rows, stride, length]: [usize; 3]) -> Tensor {
        let lead = self.grain * self.random.random_range(0..3);
        // It ends with its last row, so that compute-sanitizer sees an access past that.
        let count = lead + rows.checked_sub(1).map_or(0, |gaps| gaps * stride + length);
        let expected =
            (0..count).map(|_| dtype.round(self.random.random_range(-1.5..1.5))).collect_vec();
        let mut bytes = vec![0; count * dtype.bytes() as usize];
        expected
            .iter()
            .zip(bytes.chunks_mut(dtype.bytes() as usize))
            .for_each(|(&value, to)| dtype.encode(value, to));
        Tensor {
            buffer: self.gpu.upload(&bytes).unwrap(),
            dtype,
            lead,
            stride,
            expected,
            terms: vec![0.0; count],
        }
    }

    fn dense(&mut self, dtype: DataType, rows: usize) -> Tensor {
        self.filled(dtype, [rows, self.sizes()[0], self.sizes()[0]])
    }

    fn strided(&mut self, rows: usize, length: usize) -> Tensor {
        let gap = self.grain * [0, 1, 3, 13].choose(&mut self.random).unwrap();
        self.filled(self.dtype, [rows, length + gap, length])
    }

    /// Shuffled slots, of which some are out of range.
    fn cache(&mut self, entries: usize) -> Cache {
        let ([dim, reach], count) = (self.sizes(), entries + 2);
        let mut slots =
            (0..count as i32).chain([-1, count as i32, i32::MIN, i32::MAX]).collect_vec();
        slots.shuffle(&mut self.random);
        slots.truncate(entries);
        Cache { tensor: self.strided(count, reach * dim), count, slots }
    }

    fn filter(&self) -> Filter<'static> {
        Filter { w: self.w.as_ref().unwrap().lent(), b: self.b.as_ref().unwrap().lent() }
    }

    fn tap(&self, j: usize, channel: usize) -> f64 {
        self.w.as_ref().unwrap().at(j, channel)
    }

    /// A channel's initial state, and then its rows of x.
    fn line(
        &self,
        cache: Option<&Cache>,
        entry: usize,
        x: &Tensor,
        rows: std::ops::Range<usize>,
        channel: usize,
    ) -> Vec<f64> {
        let [dim, reach] = self.sizes();
        let state = |j| Some(cache?.tensor.at(cache?.slot(entry)?, j * dim + channel));
        (0..reach)
            .map(|j| state(j).unwrap_or(0.0))
            .chain(rows.map(|row| x.at(row, channel)))
            .collect()
    }

    /// The result at each window of a line, its slope, and the size of its terms.
    fn results(&self, line: &[f64], channel: usize) -> Vec<[f64; 3]> {
        let result = |window: &[f64]| {
            let products =
                window.iter().enumerate().map(|(j, sample)| self.tap(j, channel) * sample);
            let sum = products.clone().sum::<f64>() + self.b.as_ref().unwrap().at(0, channel);
            let gate = if self.layer.activation == Activation::Silu {
                1.0 / (1.0 + (-sum).exp())
            } else {
                1.0
            };
            [
                sum * gate,
                gate * (1.0 + sum * (1.0 - gate)),
                1.0 + products.map(f64::abs).sum::<f64>(),
            ]
        };
        line.windows(self.layer.width as usize).map(result).collect()
    }

    fn expect_forward(
        &self,
        line: &[f64],
        (entry, first, channel): (usize, usize, usize),
        y: &mut Tensor,
        last: Option<&mut Cache>,
    ) {
        let [dim, reach] = self.sizes();
        for (t, [value, _, terms]) in self.results(line, channel).into_iter().enumerate() {
            y.set(first + t, channel, (value, terms));
        }
        if let Some((slot, cache)) = last.and_then(|cache| Some((cache.slot(entry)?, cache))) {
            (0..reach).for_each(|j| {
                cache.tensor.set(slot, j * dim + channel, (line[line.len() - reach + j], 0.0))
            });
        }
    }

    fn check_packed(&mut self) {
        let ([dim, reach], sequences) = (self.sizes(), self.random.random_range(1..12));
        let mut offsets = vec![self.random.random_range(0..2) * 5];
        for _ in 0..sequences {
            let longest = *[0, 1, 2, 9, 70, 300].choose(&mut self.random).unwrap();
            offsets
                .push(offsets[offsets.len() - 1] + self.random.random_range(longest / 2..=longest));
        }
        let tokens = offsets[sequences] as usize + self.random.random_range(0..2) * 40;
        let [x, mut y, dy, mut dx] = [(); 4].map(|()| self.strided(tokens, dim));
        let [mut initial, mut last, mut d_initial, d_last] =
            [(); 4].map(|()| self.random.random_bool(0.7).then(|| self.cache(sequences)));
        let [mut dw, mut db] = [reach + 1, 1].map(|rows| self.dense(DataType::F32, rows));
        let (is_in_place, accumulates) =
            (initial.is_some() && last.is_none(), self.random.random());
        {
            let [initial, last, d_initial, d_last] = [&initial, &last, &d_initial, &d_last]
                .map(|cache| cache.as_ref().map(|cache| cache.states(&self.gpu)));
            let batch = Packed {
                x: x.rows(),
                tokens: tokens as u64,
                offsets: upload(&self.gpu, &offsets).into(),
                sequences: sequences as u64,
                initial: initial.as_ref(),
            };
            let to = PackedGradients {
                dx: dx.rows(),
                dw: dw.lent(),
                db: db.lent(),
                d_initial: d_initial.as_ref(),
            };
            let how = if accumulates { Gradients::Accumulate } else { Gradients::Overwrite };
            self.kernels
                .backward(&self.filter(), &batch, (&dy.rows(), d_last.as_ref()), &to, how)
                .unwrap();
            self.kernels
                .forward(
                    &self.filter(),
                    &batch,
                    &y.rows(),
                    if is_in_place { batch.initial } else { last.as_ref() },
                )
                .unwrap();
        }

        for channel in 0..dim {
            let mut sums = (0..=reach)
                .map(|j| dw.at(j, channel))
                .chain([db.at(0, channel)])
                .map(|old| (if accumulates { old } else { 0.0 }, 1.0))
                .collect_vec();
            for (entry, (first, end)) in
                offsets.iter().map(|&offset| offset as usize).tuple_windows().enumerate()
            {
                let line = self.line(initial.as_ref(), entry, &x, first..end, channel);
                let mut gradient =
                    [vec![0.0; end - first], self.line(d_last.as_ref(), entry, &x, 0..0, channel)]
                        .concat();
                for (t, [_, slope, _]) in self.results(&line, channel).into_iter().enumerate() {
                    let dsum = slope * dy.at(first + t, channel);
                    (0..=reach).for_each(|j| gradient[t + j] += self.tap(j, channel) * dsum);
                    for (sum, factor) in
                        sums.iter_mut().zip(line[t..=t + reach].iter().chain(&[1.0]))
                    {
                        *sum = (sum.0 + dsum * factor, sum.1 + 1.0);
                    }
                }
                (first..end)
                    .for_each(|row| dx.set(row, channel, (gradient[reach + row - first], 8.0)));
                if let Some((slot, cache)) =
                    d_initial.as_mut().and_then(|cache| Some((cache.slot(entry)?, cache)))
                {
                    (0..reach).for_each(|j| {
                        cache.tensor.set(slot, j * dim + channel, (gradient[j], 8.0))
                    });
                }
                self.expect_forward(
                    &line,
                    (entry, first, channel),
                    &mut y,
                    if is_in_place { initial.as_mut() } else { last.as_mut() },
                );
            }
            (0..=reach).for_each(|j| dw.set(j, channel, sums[j]));
            db.set(0, channel, sums[reach + 1]);
        }
        let caches = [
            ("initial", &initial),
            ("last", &last),
            ("d_initial", &d_initial),
            ("d_last", &d_last),
        ];
        let caches =
            caches.into_iter().filter_map(|(name, cache)| Some((name, &cache.as_ref()?.tensor)));
        for (name, tensor) in
            [("y", &y), ("dx", &dx), ("dw", &dw), ("db", &db)].into_iter().chain(caches)
        {
            tensor.assert_right(&format!("{name} of {}, offsets {offsets:?}", self.name));
        }
    }

    /// One step as a call, and two more as replays of a CUDA graph.
    fn check_steps(&mut self) {
        let ([dim, _], entries, tokens) = (
            self.sizes(),
            self.random.random_range(1..20),
            *[1, 1, 2, 5, 11].choose(&mut self.random).unwrap(),
        );
        let ([x, mut y], mut cache) =
            ([(); 2].map(|()| self.strided(entries * tokens, dim)), self.cache(entries));
        let (filter, from, to, states) =
            (self.filter(), x.rows(), y.rows(), cache.states(&self.gpu));
        let step =
            || self.kernels.step(&filter, &from, [entries as u64, tokens as u64], &states, &to);
        step().unwrap();
        let graph = Recording::capture(&self.gpu, 1, &step).unwrap();
        (0..2).for_each(|_| graph.replay().unwrap());
        for (_, entry, channel) in iproduct!(0..3, 0..entries, 0..dim) {
            if cache.slot(entry).is_some() {
                let line = self.line(
                    Some(&cache),
                    entry,
                    &x,
                    entry * tokens..(entry + 1) * tokens,
                    channel,
                );
                self.expect_forward(
                    &line,
                    (entry, entry * tokens, channel),
                    &mut y,
                    Some(&mut cache),
                );
            } else {
                (0..tokens).for_each(|token| y.set(entry * tokens + token, channel, (0.0, 0.0)));
            }
        }
        y.assert_right(&format!("a step's y of {}", self.name));
        cache.tensor.assert_right(&format!("a step's states of {}", self.name));
    }
}

fn check_seeds(seeds: std::ops::Range<u64>) {
    let nvrtc = nvrtc();
    // The global pool's threads would send a failure's message to whichever test started them.
    rayon::ThreadPoolBuilder::new().build().unwrap().install(|| {
        seeds.into_par_iter().for_each(|seed| {
            let mut case = Case::new(seed, &nvrtc);
            case.check_packed();
            case.check_steps();
        })
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_200_random_streams_agree_with_f64() {
    check_seeds(0..200);
}

/// Few enough to run under compute-sanitizer.
#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_dozen_more_streams_agree_with_f64() {
    check_seeds(200..212);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_slices_are_borrowed_and_bad_memory_is_refused() {
    let gpu = gpu::Driver::load().unwrap().open(0).unwrap();
    let layer = Layer { dim: 1, width: 2, element: Element::F32, activation: Activation::Identity };
    let (kernels, stream) = (Streaming::new(&gpu, &nvrtc(), layer).unwrap(), gpu.stream());
    let [w, b, x, mut y, mut state] = [&[10f32, 1.0][..], &[0.5], &[2.0], &[0.0], &[1.0]]
        .map(|values| stream.clone_htod(values).unwrap());
    let read = |slice| Lent::read(&gpu, slice).unwrap();
    {
        let (filter, from) = (Filter { w: read(&w), b: read(&b) }, Rows::new(read(&x), 1));
        let cache = States {
            memory: Lent::write(&gpu, &mut state).unwrap(),
            count: 1,
            stride: 1,
            slots: None,
        };
        let to = Rows::new(Lent::write(&gpu, &mut y).unwrap(), 1);
        let step = |x: &Rows, entries, y: &Rows| kernels.step(&filter, x, [entries, 1], &cache, y);
        step(&from, 1, &to).unwrap();
        for (result, words) in [
            (step(&from, 2, &to), "needs 8"),
            (step(&to, 1, &from), "Lent::write"),
            (step(&to, 1, &to), "overlaps"),
            (step(&Rows::new(read(&x), 0), 1, &to), "stride"),
            (Recording::capture(&gpu, 1, &|| step(&from, 1, &to)).map(drop), "borrowed"),
        ] {
            assert!(result.unwrap_err().to_string().contains(words), "{words}");
        }
    }
    assert_eq!(
        [stream.clone_dtoh(&y).unwrap(), stream.clone_dtoh(&state).unwrap()],
        [[12.5], [2.0]]
    );

    // Offsets that make no sense may give any result, and must touch nothing outside y.
    let (around, filter) = (gpu.upload(&[7; 48]).unwrap(), Filter { w: read(&w), b: read(&b) });
    let (x, offsets) = (
        Rows::new(gpu.upload(&[0; 16]).unwrap(), 1),
        upload(&gpu, &[i32::MIN, 9, 2, i32::MAX, -1]).into(),
    );
    let batch = Packed { x, tokens: 4, offsets, sequences: 4, initial: None };
    kernels.forward(&filter, &batch, &Rows::new(around.slice(16..32).unwrap(), 1), None).unwrap();
    let bytes = around.read().unwrap();
    assert!(bytes[..16] == [7; 16] && bytes[32..] == [7; 16]);
}

#[test]
#[ignore = "needs cuDNN"]
fn every_streaming_kernel_compiles_for_every_generation() {
    let nvrtc = nvrtc();
    let layers = [(Element::F32, 1, 4), (Element::F16, 8, 2), (Element::Bf16, 4, 16)];
    iproduct!([75, 90], layers).collect_vec().into_par_iter().for_each(
        |(arch, (element, width, alignment))| {
            let layer = Layer { dim: 200, width, element, activation: Activation::Silu };
            for source in layer
                .sources(
                    Machine {
                        arch,
                        sm_count: 40,
                        shared_bytes: 64 << 10,
                        has_fast_memory: arch == 90,
                    },
                    alignment,
                )
                .unwrap()
            {
                let cubin = nvrtc
                    .compile(&source, arch)
                    .unwrap_or_else(|error| panic!("{layer:?}: {error}"));
                assert!(cubin.starts_with(b"\x7fELF"));
            }
        },
    );
}
