#include <immintrin.h>

#include "cpu/isa/table.h"

namespace pyzsl::cpu {
namespace {

// 12 sums, 2 weights and a broadcast in the 16 registers. A block is half of a 512 KB L2 cache.
struct Avx2 {
  using Floats = VectorOf<float, 8>::type;
  static constexpr int kRows = 6, kVectors = 2, kPerWord = 1, kBlockColumns = 128;

  static PYZSL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static PYZSL_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static PYZSL_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static PYZSL_INLINE bool all_less(Floats a, Floats b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ)) == 0xff;
  }

  // There is no masked store to match: AMD's is slower than a copy.
  static PYZSL_INLINE Floats load_first(const float* source, int count) {
    const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_maskload_ps(source, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
  }
};

// One row fewer leaves registers for the ones and for a product.
struct Avx2Int8 : Avx2 {
  static constexpr int kRows = 5, kPerWord = 4;

  static PYZSL_INLINE Floats dot(Floats weights, Floats hidden, Floats sums) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(hidden), __m256i(weights));
    return Floats(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  }
};

struct Avx2Int16 : Avx2 {
  static constexpr int kPerWord = 2;
  static constexpr bool kInt16 = true;

  static PYZSL_INLINE Floats dot(Floats a, Floats b, Floats sums) {
    return Floats(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b))));
  }
  static PYZSL_INLINE Floats shrink(Floats a, int16_t share) {
    return Floats(_mm256_mulhrs_epi16(__m256i(a), _mm256_set1_epi16(share)));
  }
};

}  // namespace

constinit const Kernels kAvx2 = kernels_of<Avx2>();
constinit const SearchKernels kAvx2Int8 = search_kernels_of<Avx2Int8>();
constinit const SearchKernels kAvx2Int16 = search_kernels_of<Avx2Int16>();
constinit const PrototypeKernels kAvx2Prototypes = prototype_kernels_of<Avx2Int8>();

}  // namespace pyzsl::cpu
