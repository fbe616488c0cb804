// Gradient descent on the logits of two rows, with the core alone.
#include <fused_xent/fused_xent.h>

#include <cstdio>

int main() {
  using fused_xent::Type;
  std::vector<float> logits{2, 1, 0.5f, 0, -1, 3}, gradient(6);
  const std::vector<std::int64_t> labels{0, 1};

  fused_xent::Problem problem;
  problem.rows = 2;
  problem.classes = 3;
  problem.logits = {logits.data(), Type::float32, /*row_step=*/3};
  problem.labels = {labels.data(), Type::int64};
  problem.out = {gradient.data(), Type::float32, /*row_step=*/3};

  double loss = 0;
  for (int step = 0; step <= 100; ++step) {
    loss = fused_xent::evaluate(problem);
    for (int i = 0; i < 6; ++i) logits[i] -= 2 * gradient[i];
    if (step % 50 == 0) std::printf("step %3d  loss %.6f\n", step, loss);
  }
  return loss < 0.01 ? 0 : 1;
}
