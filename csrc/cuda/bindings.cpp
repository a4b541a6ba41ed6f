// pyzsl._C.cuda. Python allocates every output and all scratch; pyzsl/ops/_cuda.py is the caller.
#include "cuda/bindings.h"

#include "cuda/ops.h"
#include "tensor.h"

namespace py = pybind11;

namespace pyzsl::cuda {
namespace {

// A device's index and the address of one of its streams.
using Place = std::pair<int, uintptr_t>;

// Reads tensors that have to be on the stream's device.
struct Reader {
  Stream stream;

  explicit Reader(Place place) : stream{place.first, reinterpret_cast<void*>(place.second)} {}

  Tensor operator()(py::handle tensor, const char* name, int64_t rows, int64_t columns) const {
    return {tensor, name, rows, columns, stream.device};
  }

  template <class T>
  View<T> optional(py::handle tensor, const char* name, int64_t rows, int64_t columns) const {
    return optional_view<T>(tensor, name, rows, columns, stream.device);
  }
};

void require(bool holds, const char* fault) {
  if (!holds) throw py::value_error(fault);
}

// Offsets into memory have 64 bits, but a launch counts its blocks and a block its units in 32.
bool is_countable(int64_t count) { return count <= 1 << 30; }

bool is_aligned(const void* data, int64_t stride) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % kDepth == 0;
}

Problem problem_of(py::handle source, int64_t samples, int64_t slots, int width,
                   const Reader& read) {
  const auto field = [&](const char* name, int64_t rows, int64_t columns) {
    return read(source.attr(name), name, rows, columns);
  };
  Problem p{};
  p.x = field("x", samples, kAny).view<const float>();
  p.bias = field("bias", 1, p.x.columns).view<const float>().data;
  p.candidates =
      read.optional<const int64_t>(source.attr("candidates"), "candidates", samples, slots);
  p.class_hidden = field("class_hidden", p.candidates.data ? kAny : slots, kAny).matrix();
  const int64_t depth = round_up(p.class_hidden.columns, kDepth);
  p.sample_hidden = field("sample_hidden", samples, depth).view<const float>();
  require(width == kNarrow || width == kWide, "width is not that of a tile");
  p.weight = field("weight", round_up(std::max<int64_t>(p.x.columns, 1), width), depth).matrix();
  require(width == kNarrow || p.weight.dtype != Dtype::float32, "weight is too wide for its tile");
  require(depth == 0 || (is_aligned(p.weight.data, p.weight.stride) &&
                         is_aligned(p.sample_hidden.data, p.sample_hidden.stride)),
          "weight or sample_hidden is misaligned");
  require(is_countable(depth) && is_countable(p.weight.rows), "weight is too large");
  p.activation = activation_named(source.attr("activation").cast<std::string>());
  require(ends_generator(p.activation), "activation cannot end a generator");
  require(source.attr("hidden_activation").cast<std::string>() == "leaky_relu",
          "hidden_activation is not the leaky ReLU");
  require(source.attr("metric").cast<std::string>() == "sqeuclidean",
          "metric is not the squared distance");
  p.negative_slope = source.attr("negative_slope").cast<float>();
  return p;
}

Lanes lanes_of(const py::tuple& source, const Reader& read) {
  Lanes lanes{};
  lanes.softmax = read(source[0], "softmax", kAny, kAny).view<double>();
  lanes.logits = read(source[1], "lane_logits", 2 * lanes.samples(), kAny).view<float>();
  lanes.classes =
      read(source[2], "lane_classes", lanes.logits.rows, lanes.logits.columns).view<int64_t>();
  require(lanes.count() > 0 && lanes.count() <= 1 << 16 &&
              lanes.logits.columns % lanes.count() == 0 &&
              is_countable(2 * lanes.samples() * lanes.count()),
          "softmax has the wrong shape");
  return lanes;
}

}  // namespace

void bind(py::module_ m) {
  m.attr("DEPTH") = kDepth;
  m.def("obstacle", obstacle, py::call_guard<py::gil_scoped_release>());
  m.def("lane_count", lane_count);

  m.def("tile_width", [](py::handle weight, int64_t pairs, int device) {
    const Matrix matrix = Tensor(weight, "weight", kAny, kAny, device).matrix();
    return tile_width(matrix.dtype, matrix.rows, pairs, device);
  });

  m.def("distance", [](py::handle problem, int width, bool tf32, py::handle parts, py::handle out,
                       Place place) {
    const Reader read(place);
    const auto result = read(out, "out", kAny, kAny).view<float>();
    const Problem p = problem_of(problem, result.rows, result.columns, width, read);
    const int64_t tiles = p.weight.rows / width, rows = tiles > 1 ? tiles * result.rows : 0;
    require(is_countable(tiles * result.rows * result.columns), "out is too large");
    const auto scratch = read(parts, "parts", rows, result.columns).view<float>();
    const py::gil_scoped_release release;
    distance(p, width, tf32, scratch, result, read.stream);
  });

  m.def("scan", [](py::handle values, float factor, py::handle candidates, int64_t first,
                   py::handle seen, py::handle target, py::handle target_logit, py::tuple state,
                   Place place) {
    const Reader read(place);
    const Lanes lanes = lanes_of(state, read);
    const int64_t samples = lanes.samples();
    const Matrix matrix = read(values, "values", samples, kAny).matrix();
    require(is_countable(matrix.columns), "values is too large");
    const auto listed =
        read.optional<const int64_t>(candidates, "candidates", samples, matrix.columns);
    const auto flags = read.optional<const uint8_t>(seen, "seen", 1, kAny);
    require(!flags.data || lanes.k() > 0, "k is below 1");
    require(first >= 0 && (!flags.data || listed.data || first + matrix.columns <= flags.columns),
            "first is out of range");
    Wanted wanted{flags.data, read.optional<const int64_t>(target, "target", 1, samples).data,
                  nullptr};
    if (wanted.target) {
      wanted.target_logit = read(target_logit, "target_logit", 1, samples).view<float>().data;
    }
    const py::gil_scoped_release release;
    scan({matrix, factor, listed, first}, wanted, lanes, read.stream);
  });

  m.def("merge", [](py::tuple state, py::tuple logits, py::tuple classes, py::handle normalizer,
                    Place place) {
    const Reader read(place);
    const Lanes lanes = lanes_of(state, read);
    Ranking out{};
    for (const size_t side : {0, 1}) {
      out.logits[side] = read(logits[side], "logits", lanes.samples(), lanes.k()).view<float>();
      out.classes[side] =
          read(classes[side], "classes", lanes.samples(), lanes.k()).view<int64_t>();
    }
    out.normalizer = read.optional<float>(normalizer, "normalizer", 2, lanes.samples());
    const py::gil_scoped_release release;
    merge(lanes, out, read.stream);
  });
}

}  // namespace pyzsl::cuda
