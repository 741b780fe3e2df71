#pragma once

// Marks a function that both the host and CUDA kernels call.
#ifdef __CUDACC__
#define GW_PORTABLE __host__ __device__ inline
#else
#define GW_PORTABLE inline
#endif
