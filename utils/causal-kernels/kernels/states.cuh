// What the streaming kernels share: a cache of states.
//
// A state is the last WIDTH − 1 rows of x that a sequence has seen, the oldest first. Slots and
// offsets are device data that the host never sees, so no value of them may lead out of bounds.
//
// The host also defines X_STRIDE, Y_STRIDE and DX_STRIDE. dy has Y_STRIDE.

// A cache, as the four parameters of a kernel.
#define CACHE(name) Element *name##_memory, const int *name##_slots, i64 name##_count, i64 name##_stride
#define PASS(name) name##_memory, name##_slots, name##_count, name##_stride
#define STATE_OF(name, entry) state_of(PASS(name), entry)

// An entry's state. It is null if there is no cache, or the entry's slot is out of range.
DEVICE Element* state_of(Element* memory, const int* slots, i64 count, i64 stride, i64 entry) {
    i64 slot = slots ? __ldg(slots + entry) : entry;
    return memory && 0 <= slot && slot < count ? memory + slot * stride : nullptr;
}
