// The instructions by which a warp moves and multiplies 8×8 matrices of 16-bit elements.

#define TENSOR_CORES (SM80 && ELEMENT != F32)

DEVICE u32 shared_address(const void* place) { return __cvta_generic_to_shared(place); }

#if TENSOR_CORES

// Four matrices. Lanes 8i to 8i + 7 give the rows of matrix i.
DEVICE void load_matrices(u32 (&m)[4], const Element* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE void load_transposed(u32 (&m)[4], const Element* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

#if SM90
DEVICE void store_matrices(Element* row, const u32 (&m)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                 :: "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]), "r"(shared_address(row)) : "memory");
}
#endif

#if ELEMENT == F16
#define OPERANDS "f16.f16"
#else
#define OPERANDS "bf16.bf16"
#endif

// sums (16×8) += a (16×16) · b (16×8)
DEVICE void multiply_add(float* sums, const u32 (&a)[4], u32 b_top, u32 b_bottom) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." OPERANDS ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_top), "r"(b_bottom));
}

#endif
