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

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_capture_that_is_not_ours_gets_no_buffer() {
    use gpu::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
    let gpu = open();
    let [a, b] = [1, 2].map(|byte| gpu.upload(&[byte]).unwrap());
    gpu.stream().begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    for refused in [a.fill(3), a.copy_from(&b)] {
        assert!(refused.unwrap_err().to_string().contains("could outlive"));
    }
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    gpu.stream().end_capture(flags).unwrap();
    assert!(holds_only(&a, 1));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_buffer_of_the_per_thread_stream_is_not_freed_under_another_thread() {
    let gpu = Gpu::from_stream(open().stream().context().per_thread_stream()).unwrap();
    let [source, copy] = [7, 0].map(|byte| gpu.upload(&vec![byte; BYTES]).unwrap());
    let (queued, freed) = (std::sync::Barrier::new(2), std::sync::Barrier::new(2));
    let theirs = source.clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..500).for_each(|_| copy.copy_from(&theirs).unwrap());
            drop(theirs);
            queued.wait();
            freed.wait();
            gpu.synchronize().unwrap();
        });
        queued.wait();
        drop(source);
        let _reused = reuse_freed_memory(&gpu);
        freed.wait();
    });
    assert!(holds_only(&copy, 7));
}
