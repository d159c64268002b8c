//! What safe code may do with streams and captures, on a real GPU.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu::{Buffer, Driver, Gpu, Recording};

const BYTES: usize = 64 << 20;

fn open() -> Gpu {
    Driver::load().unwrap().open(0).unwrap()
}

fn holds_only(buffer: &Buffer, byte: u8) -> bool {
    buffer.read().unwrap().iter().all(|&found| found == byte)
}

/// Takes whatever memory has just been freed, and overwrites it.
fn reuse_freed_memory(gpu: &Gpu) -> [Buffer; 4] {
    [(); 4].map(|()| {
        let buffer = gpu.alloc(BYTES).unwrap();
        buffer.fill(0xee).unwrap();
        buffer
    })
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_slice_that_a_second_stream_reads_is_not_freed_under_it() {
    let gpu = open();
    let second = gpu.stream().context().new_stream().unwrap();
    let source = gpu.stream().clone_htod(&vec![7u8; BYTES]).unwrap();
    let mut copy = second.alloc_zeros::<u8>(BYTES).unwrap();
    (0..500).for_each(|_| second.memcpy_dtod(&source, &mut copy).unwrap());
    drop(source);
    let _reused = reuse_freed_memory(&gpu);
    assert!(holds_only(&copy.into(), 7));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_panic_ends_the_capture() {
    let gpu = open();
    let buffer = gpu.alloc(16).unwrap();
    let work = || -> gpu::Result<()> { buffer.fill(1).map(|()| panic!("in the work")) };
    assert!(catch_unwind(AssertUnwindSafe(|| Recording::capture(&gpu, 1, &work).is_ok())).is_err());
    buffer.fill(2).unwrap();
    assert!(!gpu.is_capturing().unwrap() && holds_only(&buffer, 2));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_capture_refuses_to_allocate() {
    let gpu = open();
    let refusal = Recording::capture(&gpu, 1, &|| gpu.alloc(16).map(drop)).err().unwrap();
    assert!(refusal.to_string().contains("before a capture"));
    assert!(gpu.upload(&[3]).is_ok_and(|buffer| holds_only(&buffer, 3)));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_recording_outlives_the_buffers_dropped_in_it() {
    let gpu = open();
    let [source, unused, copy] = [7, 0, 0].map(|byte| gpu.upload(&vec![byte; BYTES]).unwrap());
    let dropped = std::cell::Cell::new(Some([source, unused]));
    let work = || copy.copy_from(&dropped.take().unwrap()[0]);
    let recording = Recording::capture(&gpu, 1, &work).unwrap();
    let _reused = reuse_freed_memory(&gpu);
    recording.replay().unwrap();
    assert!(holds_only(&copy, 7));
}
