/* The two CUDA types that cuDNN's headers name, so that bindgen needs no toolkit. */
#pragma once
#include <stddef.h>
typedef struct CUstream_st *cudaStream_t;
typedef struct CUgraph_st *cudaGraph_t;
