// The operations of cpu/ops.h.
#include "checks.h"

namespace pyzsl::test {
namespace {

constexpr Dtype kDtypes[] = {Dtype::float32, Dtype::bfloat16, Dtype::float16};
constexpr Activation kActivations[] = {Activation::sigmoid, Activation::identity, Activation::relu};

// The gradients of one backward pass. Kernels that multiply in bfloat16 are allowed more error.
class ExpectedGradients {
 public:
  ExpectedGradients(const Example& example, const Table<Expected>& grad)
      : example_(example), grad_(grad) {}

  // Bit i of `wanted` asks for gradient i.
  void check_pass(const std::string& name, int wanted,
                  const std::function<void(const cpu::Gradients&)>& backward) {
    const bool rounds = cpu::kernels_for(example_.spec.weight).per_word == 2;
    auto& expected = cache_[rounds];
    if (!expected) expected.emplace(gradients(example_, grad_, rounds ? 0x1p-8 : 0));
    std::vector<Table<float>> found;
    View<float> views[5];
    for (int i = 0; i < 5; ++i) {
      found.emplace_back((*expected)[i].rows, (*expected)[i].columns, example_.gap);
      if (wanted >> i & 1) views[i] = found[i].view();
    }
    backward({views[0], views[1], views[2], views[3], views[4]});
    for (int i = 0; i < 5; ++i) {
      if (wanted >> i & 1) check(name + " gradient " + std::to_string(i), found[i], (*expected)[i]);
    }
  }

 private:
  const Example& example_;
  const Table<Expected>& grad_;
  std::optional<std::array<Table<Expected>, 5>> cache_[2];
};

std::string describe(const Spec& s) {
  char text[200];
  std::snprintf(text, sizeof text, "B %ld C %ld H %ld D %ld M %ld, activation %d, dtypes %d %d",
                long(s.samples), long(s.classes), long(s.hidden), long(s.outputs),
                long(s.candidates), int(s.activation), int(s.weight), int(s.class_hidden));
  return text;
}

void test_generating_operations(const Spec& spec, Random& random) {
  const Example e(spec, random);
  const cpu::Problem problem = e.problem();
  const Table<Expected> distance = distances(e), grad_distance = exactly(e.grad_distance.values);
  const Loss loss = cross_entropy(e, distance);
  ExpectedGradients of_distance(e, grad_distance), of_loss(e, loss.grad_distance);
  const int64_t k = between(random, 1, 12);
  const int some = between(random, 1, 30);

  everywhere(describe(spec), [&](cpu::Team& team) {
    const bool alone = team.size() == 1;
    const Table<float> found(spec.samples, e.slots, e.gap, NAN);
    cpu::distance(problem, found.view(), team);
    check("distance", found, distance);
    of_distance.check_pass("distance", alone ? 31 : some, [&](const cpu::Gradients& out) {
      cpu::distance_backward(problem, e.grad_distance.values.input(), out, team);
    });

    const Table<cpu::Word> words(1, cpu::packed_size(problem.weight), 0, 0xffffffff);
    cpu::pack_weight(problem.weight, {words[0], size_t(words.columns)}, team);
    cpu::Problem packed = problem;
    packed.packed = {words[0], size_t(words.columns)};

    // A distance is the same to the bit in every operation, packed or not, so the lists are exact.
    const Table<float> logits(spec.samples, e.slots);
    for (int64_t b = 0; b < spec.samples; ++b) {
      for (int64_t m = 0; m < e.slots; ++m) logits[b][m] = found[b][m] * -loss.scale;
    }
    check_ranking(ranking(logits, problem.slots, e.seen[0], k), alone == (k % 2 == 0),
                  [&](const cpu::Ranking& out) {
                    cpu::rank_counterfactuals(packed, e.seen[0], loss.scale, out, team);
                  });

    if (spec.hidden_activation == Activation::leaky_relu && spec.metric == Metric::sqeuclidean) {
      check_search(e, distance, spec.weight == Dtype::bfloat16 ? "bfloat16" : "float32", k, team);
      if (spec.weight == Dtype::float16) check_search(e, distance, "int8", k, team);
    }

    if (e.slots == 0) return;  // there is no target
    const Table<float> losses(1, spec.samples, 0, NAN), parts(2, spec.samples, 0, NAN);
    cpu::loss(problem, e.target[0], loss.scale, losses[0], {parts[0], parts[1]}, team);
    check("loss", losses, loss.values);
    of_loss.check_pass("loss", alone ? some : 31, [&](const cpu::Gradients& out) {
      cpu::loss_backward(packed, e.target[0], loss.scale, {parts[0], parts[1]},
                         e.grad_loss.values[0], out, team);
    });
  });
}

void test_shapes(Random& random) {
  constexpr int64_t kAll = -1;
  // Samples, classes, hidden units, outputs and candidates. Each runs with every type of weight.
  constexpr int64_t kShapes[][5] = {
      {1, 1, 1, 1, kAll},    {2, 3, 64, 64, kAll},  // no remainder in any vector
      {1, 5, 1031, 7, kAll},                        // several blocks of depth
      {1, 5, 9, 1031, kAll},  // several blocks of outputs, which are the backward pass's depth
      {19, 59, 5, 3, kAll},   // several tiles and groups of samples
      {35, 120, 3, 2, 97},    // several waves of the backward pass
      {0, 3, 5, 7, kAll},    {3, 0, 5, 7, kAll},   {3, 4, 0, 7, kAll},
      {3, 4, 5, 0, kAll},    {3, 4, 5, 7, 0},
  };
  int turn = 0;
  const auto test = [&](const int64_t (&s)[5], Dtype weight) {
    const Activation activation = kActivations[between(random, 0, 2)];
    test_generating_operations(
        {s[0], s[1], s[2], s[3], s[4], activation, weight, kDtypes[turn++ / 2 % 3]}, random);
  };
  for (const auto& shape : kShapes) {
    for (const Dtype weight : kDtypes) test(shape, weight);
  }
  test({1, 2, 1027, 259, kAll}, Dtype::bfloat16);  // packed blocks in both directions
  test({2, 400, 20, 70, kAll}, Dtype::float16);    // classes to prune, over several panels
  test({1, 66001, 1, 1, kAll}, Dtype::float32);    // lanes, and several waves of the forward pass
  for (int i = 0; i < 36; ++i) {
    test({between(random, 1, 5), between(random, 1, 9), between(random, 1, 70),
          between(random, 1, 70), i % 2 ? kAll : between(random, 1, 7)},
         kDtypes[i % 3]);
  }
}

void test_hidden_activations_and_metrics(Random& random) {
  using A = Activation;
  constexpr Dtype kWide = Dtype::float32, kBrain = Dtype::bfloat16, kHalf = Dtype::float16;
  constexpr Spec kSpecs[] = {
      {2, 3, 19, 531, -1, A::sigmoid, kWide, kWide, A::gelu, Metric::cosine},
      {2, 5, 531, 21, 3, A::tanh, kHalf, kBrain, A::silu, Metric::cosine},
      {3, 4, 37, 21, -1, A::identity, kBrain, kHalf, A::identity, Metric::cosine},
      {3, 4, 35, 19, 5, A::relu, kBrain, kWide, A::relu, Metric::dot},
      {3, 4, 7, 33, -1, A::tanh, kWide, kHalf, A::sigmoid, Metric::dot},
      {3, 4, 32, 32, -1, A::sigmoid, kWide, kBrain, A::gelu_tanh, Metric::dot},
      {3, 4, 17, 5, 2, A::tanh, kHalf, kWide, A::elu, Metric::sqeuclidean},
      {3, 4, 5, 17, -1, A::identity, kWide, kWide, A::tanh, Metric::sqeuclidean},
      {3, 4, 5, 0, -1, A::identity, kWide, kWide, A::gelu, Metric::cosine},
  };
  for (const Spec& spec : kSpecs) test_generating_operations(spec, random);
}

// To a few roundings of the result, or of 1 in the left tail, from tiny inputs to huge ones.
void test_activation(Activation activation) {
  constexpr int kCount = 2001;
  const Table<float> zeros(1, kCount), ones(1, kCount, 0, 1), inputs(1, kCount);
  const Table<Expected> values(1, kCount), slopes(1, kCount);
  for (int i = 0; i < kCount; ++i) {
    const double size = i < 800 ? std::pow(10, i / 16.0 - 20) : (i - 800) / 128.0;
    const double x = inputs[0][i] = i % 2 ? size : -size, y = activated(activation, x);
    values[0][i] = {y, 4e-7 * (x < -1 ? std::max(std::abs(y), 0.5) : std::abs(y))};
    slopes[0][i] = {slope_of(activation, x), 6e-7};
  }
  everywhere("activation " + std::to_string(int(activation)), [&](cpu::Team&) {
    const cpu::Kernels& kernels = cpu::kernels_for(Dtype::float32);
    const Run run{inputs[0], Dtype::float32};
    const Table<float> found(1, kCount), gradient(1, kCount);
    kernels.hidden(zeros[0], run, kCount, {activation, kParameter}, found[0]);
    check("value", found, values);
    kernels.hidden_backward(ones[0], zeros[0], run, kCount, {activation, kParameter}, gradient[0],
                            nullptr);
    check("slope", gradient, slopes);
    const Table<float> spoiled(1, 1, 0, NAN);
    kernels.hidden(spoiled[0], run, 1, {activation, kParameter}, spoiled[0]);
    check("NaN", spoiled, {1, 1, 0, {NAN}});
  });
}

void test_rank_logits(const std::string& name, const Input& logits, int64_t k, Random& random) {
  const cpu::Slots all{logits.values.rows, logits.values.columns};
  const Table<uint8_t> seen(1, all.count);
  for (int64_t c = 0; c < all.count; ++c) seen[0][c] = between(random, 0, 1);
  const Lists expected = ranking(logits.values, all, seen[0], k);
  everywhere(name, [&](cpu::Team& team) {
    for (const bool normalize : {false, true}) {
      check_ranking(expected, normalize, [&](const cpu::Ranking& out) {
        cpu::rank_logits(logits.matrix(), seen[0], out, team);
      });
    }
  });
}

void test_logits_with_ties_absent_classes_and_nan(Dtype dtype, Random& random) {
  constexpr int64_t kShapes[][3] = {{0, 5, 2},     {2, 0, 2},      {3, 1, 1},
                                    {5, 37, 40},   {40, 67, 3},    {3, 2051, 10},
                                    {1, 12301, 7}, {2, 8209, 300}, {4, 700, 17}};
  for (const auto& [samples, classes, k] : kShapes) {
    Input logits(samples, classes, classes ? 5 : 0, dtype);
    for (int64_t b = 0; b < samples; ++b) {
      for (int64_t c = 0; c < classes; ++c) {
        logits.set(b, c, between(random, 0, 4) ? between(random, -200, 200) / 8.0f : -INFINITY);
      }
      if (b % 3 == 1 && classes) logits.set(b, between(random, classes / 2, classes - 1), NAN);
    }
    test_rank_logits(std::to_string(classes) + " logits", logits, k, random);
  }
}

void test_every_narrow_logit(Dtype dtype, Random& random) {
  Input logits(2048, 32, 0, dtype);
  for (int bits = 0; bits < 1 << 16; ++bits) logits.set_bits(bits / 32, bits % 32, bits);
  test_rank_logits("every 16-bit number", logits, 32, random);
}

}  // namespace

void test_operations(Random& random) {
  test_shapes(random);
  for (const Dtype dtype : kDtypes) test_logits_with_ties_absent_classes_and_nan(dtype, random);
  test_every_narrow_logit(Dtype::float16, random);
  test_hidden_activations_and_metrics(random);
  for (const Activation activation : kHiddenActivations) test_activation(activation);
}

}  // namespace pyzsl::test
