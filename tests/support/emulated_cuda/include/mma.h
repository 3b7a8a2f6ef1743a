// Tensor cores. Each thread computes and stores only its own eight elements of a tile, so the result is whole only if
// the 32 threads of a warp all take part.
#pragma once
#include "cuda_fp16.h"

namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major { static const bool by_rows = true; };
struct col_major { static const bool by_rows = false; };
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
    static_assert(M == 16 && N == 16 && K == 16);
    T at[16][16];
};
template <class T> using sums = fragment<accumulator, 16, 16, 16, T>;

template <class T> void require_tile(const T *tile, unsigned stride) {
    emulation::require_aligned(tile, 32), emulation::require_aligned(tile + stride, 16);
}

template <class T> void fill_fragment(sums<T> &c, T value) {
    for (int i = 0; i < 256; i++) c.at[i / 16][i % 16] = value;
}

template <class Use, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, __half, Layout> &x, const __half *tile, unsigned stride) {
    require_tile(tile, stride);
    for (int i = 0; i < 16; i++)
        for (int j = 0; j < 16; j++) x.at[i][j] = Layout::by_rows ? tile[i * stride + j] : tile[j * stride + i];
}

template <class T, class LayoutA, class LayoutB>
void mma_sync(sums<T> &d, const fragment<matrix_a, 16, 16, 16, __half, LayoutA> &a,
              const fragment<matrix_b, 16, 16, 16, __half, LayoutB> &b, const sums<T> &c) {
    for (int i = threadIdx.x * 8; i < threadIdx.x * 8 + 8; i++) {
        float sum = c.at[i / 16][i % 16];
        for (int k = 0; k < 16; k++) sum += (float)a.at[i / 16][k] * (float)b.at[k][i % 16];
        d.at[i / 16][i % 16] = (T)sum;
    }
}

template <class T> void store_matrix_sync(T *tile, const sums<T> &c, unsigned stride, layout_t) {
    require_tile(tile, stride);
    for (int i = threadIdx.x * 8; i < threadIdx.x * 8 + 8; i++) tile[i / 16 * stride + i % 16] = c.at[i / 16][i % 16];
}
}  // namespace nvcuda::wmma
