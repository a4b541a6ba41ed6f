// How near a counterfactual is to its sample. A similarity's distance is its negative.
#pragma once

namespace pyzsl {

// For the cosine, the caller brings the samples to length 1.
enum class Metric { sqeuclidean, cosine, dot };

// As in torch.nn.functional.normalize, the cosine divides a shorter row by this.
constexpr float kLeastLength = 1e-12f;

}  // namespace pyzsl
