// The search's products on Intel's matrix units. All else is AVX-512's.
#include "cpu/isa/avx512_bf16.h"
#include "cpu/isa/avx512_vnni.h"

namespace pyzsl::cpu {
namespace {

// A tile is 16 rows of 16 words. Tiles 0 to 3 hold sums, 4 and 5 trials, and 6 and 7 weights.
constexpr int kSide = 16, kTileRowBytes = kSide * sizeof(Word), kWidth = 2 * kSide;

// GCC's intrinsics do not tell it which memory they touch.
PYZSL_INLINE void barrier(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

// The shapes belong to the thread, and torch sets others between our calls.
PYZSL_INLINE void shape_tiles() {
  struct alignas(64) Shapes {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kWanted = [] {
    Shapes shapes{1, {}, {}, {}};
    for (int tile = 0; tile < 8; ++tile) {
      shapes.bytes[tile] = kTileRowBytes;
      shapes.rows[tile] = kSide;
    }
    return shapes;
  }();
  Shapes current;
  _tile_storeconfig(&current);
  barrier(&current);
  if (__builtin_memcmp(&current, &kWanted, sizeof current)) _tile_loadconfig(&kWanted);
}

// The intrinsics take a tile's number only as a literal.
#define PYZSL_ADD_PRODUCT(sums, left, right) \
  if constexpr (Base::kPerWord == 4) {       \
    _tile_dpbusd(sums, left, right);         \
  } else {                                   \
    _tile_dpbf16ps(sums, left, right);       \
  }

template <class Base>
struct Tiled : NarrowPanels<Base> {
  static constexpr int kTileRows = 2 * kSide;

  // out[height, 32] = the trials' rows * the panel's weights. `out` has room for kTileRows rows.
  static void multiply_tiles(Trial* const* trials, int height, const Panel& panel,
                             const char* fetch, float* out) {
    shape_tiles();
    height > kSide ? multiply<true>(trials, height, panel, fetch, out)
                   : multiply<false>(trials, height, panel, fetch, out);
  }

  template <bool kTall>
  static PYZSL_INLINE void multiply(Trial* const* trials, int height, const Panel& panel,
                                    const char* fetch, float* out) {
    // Trials lie anywhere, and a tile's rows must lie evenly. They are copied some steps ahead.
    constexpr int kAhead = 2, kRing = 4;
    alignas(64) Word ring[kRing][kTileRows][kSide];
    const int steps = panel.depth / kSide;
    const Word* rows[kTileRows];
    for (int row = 0; row < kTileRows; ++row) rows[row] = trials[row < height ? row : 0]->hidden();
    const auto copy = [&](int step) PYZSL_LAMBDA {
      if (step >= steps) return;
      PYZSL_UNROLL for (int row = 0; row < (kTall ? kTileRows : kSide); ++row) {
        _mm512_store_si512(ring[step % kRing][row], _mm512_load_si512(rows[row] + step * kSide));
      }
    };
    for (int step = 0; step < kAhead; ++step) copy(step);

    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    const Word* weights = panel.weights;
    for (int step = 0; step < steps; ++step, weights += kSide * kWidth) {
      barrier(ring);
      _tile_loadd(4, ring[step % kRing], kTileRowBytes);
      _tile_loadd(6, weights, 2 * kTileRowBytes);
      PYZSL_ADD_PRODUCT(0, 4, 6);
      _tile_loadd(7, weights + kSide, 2 * kTileRowBytes);
      PYZSL_ADD_PRODUCT(1, 4, 7);
      if constexpr (kTall) {
        _tile_loadd(5, ring[step % kRing][kSide], kTileRowBytes);
        PYZSL_ADD_PRODUCT(2, 5, 6);
        PYZSL_ADD_PRODUCT(3, 5, 7);
      }
      barrier(ring);
      copy(step + kAhead);
      for (const char* end = fetch + kSide * panel.fetch_stride; fetch < end; fetch += 64) {
        __builtin_prefetch(fetch, 0, 2);
      }
    }
    _tile_stored(0, out, 2 * kTileRowBytes);
    _tile_stored(1, out + kSide, 2 * kTileRowBytes);
    if constexpr (kTall) {
      _tile_stored(2, out + kSide * kWidth, 2 * kTileRowBytes);
      _tile_stored(3, out + kSide * kWidth + kSide, 2 * kTileRowBytes);
    }
    barrier(out);
  }
};

}  // namespace

constinit const SearchKernels kAmxBf16 = search_kernels_of<Tiled<Avx512Bf16>>();
constinit const SearchKernels kAmxInt8 = search_kernels_of<Tiled<Avx512Vnni>>();

}  // namespace pyzsl::cpu
