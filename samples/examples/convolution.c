// One convolution through cuDNN's C API. It takes the steps of lesson 0, and needs a GPU.
//
//   cc convolution.c -I/usr/local/cuda/include -L/usr/local/cuda/lib64 -lcudnn -lcudart && ./a.out

#include <cudnn.h>
#include <stdio.h>
#include <stdlib.h>

// One image of C channels and SIZE×SIZE pixels, and K filters of 3×3 taps.
enum { C = 8, K = 16, SIZE = 32, OUT = SIZE - 2, MOST_CONFIGS = 64 };

typedef cudnnBackendDescriptor_t Descriptor;

// Both libraries return 0 for success.
#define CHECK(call) require((call) == 0, #call)
#define SET(descriptor, attribute, type, count, values) \
    CHECK(cudnnBackendSetAttribute(descriptor, CUDNN_ATTR_##attribute, CUDNN_TYPE_##type, count, values))
#define LINK(descriptor, attribute, other) SET(descriptor, attribute, BACKEND_DESCRIPTOR, 1, &other)

static void require(int holds, const char* what) {
    if (holds) return;
    fprintf(stderr, "failed: %s\n", what);
    exit(1);
}

// Every object is a descriptor, which is created, given its attributes, and finalized.
static Descriptor create(cudnnBackendDescriptorType_t kind) {
    Descriptor descriptor;
    CHECK(cudnnBackendCreateDescriptor(kind, &descriptor));
    return descriptor;
}

static Descriptor tensor(int64_t uid, int64_t count, int64_t channels, int64_t size) {
    int64_t dims[] = {count, channels, size, size};
    int64_t strides[] = {channels * size * size, size * size, size, 1};
    Descriptor t = create(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    SET(t, TENSOR_DATA_TYPE, DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT});
    SET(t, TENSOR_DIMENSIONS, INT64, 4, dims);
    SET(t, TENSOR_STRIDES, INT64, 4, strides);
    SET(t, TENSOR_UNIQUE_ID, INT64, 1, &uid);
    SET(t, TENSOR_BYTE_ALIGNMENT, INT64, 1, &(int64_t){16});
    CHECK(cudnnBackendFinalize(t));
    return t;
}

// A graph says what to compute. Its tensors x, w and y have the numbers 1, 2 and 3.
static Descriptor describe(cudnnHandle_t handle) {
    int64_t zeros[] = {0, 0}, ones[] = {1, 1};
    Descriptor conv = create(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    SET(conv, CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT});
    SET(conv, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1, &(cudnnConvolutionMode_t){CUDNN_CROSS_CORRELATION});
    SET(conv, CONVOLUTION_SPATIAL_DIMS, INT64, 1, &(int64_t){2});
    SET(conv, CONVOLUTION_PRE_PADDINGS, INT64, 2, zeros);
    SET(conv, CONVOLUTION_POST_PADDINGS, INT64, 2, zeros);
    SET(conv, CONVOLUTION_DILATIONS, INT64, 2, ones);
    SET(conv, CONVOLUTION_FILTER_STRIDES, INT64, 2, ones);
    CHECK(cudnnBackendFinalize(conv));

    Descriptor x = tensor(1, 1, C, SIZE), w = tensor(2, K, C, 3), y = tensor(3, 1, K, OUT);
    Descriptor fprop = create(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
    LINK(fprop, OPERATION_CONVOLUTION_FORWARD_CONV_DESC, conv);
    LINK(fprop, OPERATION_CONVOLUTION_FORWARD_X, x);
    LINK(fprop, OPERATION_CONVOLUTION_FORWARD_W, w);
    LINK(fprop, OPERATION_CONVOLUTION_FORWARD_Y, y);
    SET(fprop, OPERATION_CONVOLUTION_FORWARD_ALPHA, FLOAT, 1, &(float){1});
    SET(fprop, OPERATION_CONVOLUTION_FORWARD_BETA, FLOAT, 1, &(float){0});
    CHECK(cudnnBackendFinalize(fprop));

    Descriptor graph = create(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    SET(graph, OPERATIONGRAPH_HANDLE, HANDLE, 1, &handle);
    LINK(graph, OPERATIONGRAPH_OPS, fprop);
    CHECK(cudnnBackendFinalize(graph));
    return graph;
}

// The heuristics fill descriptors that the caller has created, best first. Some may not build.
static Descriptor first_plan(cudnnHandle_t handle, Descriptor graph) {
    Descriptor heuristics = create(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR), configs[MOST_CONFIGS];
    LINK(heuristics, ENGINEHEUR_OPERATION_GRAPH, graph);
    SET(heuristics, ENGINEHEUR_MODE, HEUR_MODE, 1, &(cudnnBackendHeurMode_t){CUDNN_HEUR_MODE_A});
    CHECK(cudnnBackendFinalize(heuristics));
    for (int i = 0; i < MOST_CONFIGS; i++) configs[i] = create(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    int64_t count;
    CHECK(cudnnBackendGetAttribute(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                   CUDNN_TYPE_BACKEND_DESCRIPTOR, MOST_CONFIGS, &count, configs));
    for (int i = 0; i < count && i < MOST_CONFIGS; i++) {
        Descriptor plan = create(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
        SET(plan, EXECUTION_PLAN_HANDLE, HANDLE, 1, &handle);
        LINK(plan, EXECUTION_PLAN_ENGINE_CONFIG, configs[i]);
        if (cudnnBackendFinalize(plan) == CUDNN_STATUS_SUCCESS) return plan;
    }
    return NULL;
}

static void* upload(const float* values, size_t bytes) {
    void* memory;
    CHECK(cudaMalloc(&memory, bytes));
    CHECK(cudaMemcpy(memory, values, bytes, cudaMemcpyHostToDevice));
    return memory;
}

// A program that goes on would also free its memory, and call cudnnBackendDestroyDescriptor.
int main(void) {
    cudnnHandle_t handle;
    CHECK(cudnnCreate(&handle));
    Descriptor plan = first_plan(handle, describe(handle));
    require(plan != NULL, "a config must build");
    int64_t bytes, count;
    CHECK(cudnnBackendGetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &count, &bytes));

    // Small integers lose nothing to TF32. No sum of them is the 0.5 that y starts with.
    static float x[C][SIZE][SIZE], w[K][C][3][3], y[K][OUT][OUT];
    for (int i = 0; i < C * SIZE * SIZE; i++) ((float*)x)[i] = rand() % 5 - 2;
    for (int i = 0; i < K * C * 9; i++) ((float*)w)[i] = rand() % 5 - 2;
    for (int i = 0; i < K * OUT * OUT; i++) ((float*)y)[i] = 0.5;
    void* buffers[] = {upload((float*)x, sizeof x), upload((float*)w, sizeof w), upload((float*)y, sizeof y)};
    void* workspace;
    CHECK(cudaMalloc(&workspace, bytes));

    // A variant pack ties each tensor's number to its memory.
    int64_t uids[] = {1, 2, 3};
    Descriptor pack = create(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    SET(pack, VARIANT_PACK_UNIQUE_IDS, INT64, 3, uids);
    SET(pack, VARIANT_PACK_DATA_POINTERS, VOID_PTR, 3, buffers);
    SET(pack, VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &workspace);
    CHECK(cudnnBackendFinalize(pack));
    CHECK(cudnnBackendExecute(handle, plan, pack));
    CHECK(cudaMemcpy(y, buffers[2], sizeof y, cudaMemcpyDeviceToHost));

    for (int i = 0; i < K * OUT * OUT; i++) {
        int k = i / (OUT * OUT), row = i / OUT % OUT, column = i % OUT;
        double error = y[k][row][column];
        for (int term = 0; term < C * 9; term++) {
            int c = term / 9, r = term / 3 % 3, s = term % 3;
            error -= x[c][row + r][column + s] * w[k][c][r][s];
        }
        require(-1e-3 < error && error < 1e-3, "y must agree with a plain loop");
    }
    printf("passed: all %d outputs agree with a plain loop.\n", K * OUT * OUT);
    return 0;
}
