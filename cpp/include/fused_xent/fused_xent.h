// Softmax fused with cross-entropy: the loss and its gradient in one pass over the logits.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace fused_xent {

enum class Type { float16, bfloat16, float32, float64, int32, int64 };

// A rows x classes view. Rows count through the batch axes in C order. Strides are in elements.
template <class Void>
struct BasicMatrix {
  static constexpr int kMaxAxes = 32;

  Void* data = nullptr;
  Type type = Type::float32;  // one of the four floating types
  std::int64_t class_stride = 1;
  int axes = 1;
  std::int64_t shape[kMaxAxes];  // the first axis takes all remaining rows: shape[0] is not read
  std::int64_t strides[kMaxAxes];

  BasicMatrix() { strides[0] = 0; }
  BasicMatrix(Void* first, Type element, std::int64_t row_step, std::int64_t class_step = 1)
      : data(first), type(element), class_stride(class_step) {
    strides[0] = row_step;
  }
};
using InputMatrix = BasicMatrix<const void>;
using OutputMatrix = BasicMatrix<void>;

// One contiguous value per row.
struct Column {
  const void* data = nullptr;
  Type type = Type::int64;
};

enum class Reduction { mean, sum, none };

// What `Problem::out` receives. The last two take no targets and no options, and have no loss.
enum class Output { gradient, softmax, log_softmax };

// A null pointer leaves an input or an output out.
struct Problem {
  std::int64_t rows = 0;
  std::int64_t classes = 0;
  InputMatrix logits;
  Column labels;              // int32, int64, float32 or float64
  InputMatrix probabilities;  // in place of labels
  const double* class_weight = nullptr;
  Column row_weight;  // float32 or float64

  bool has_ignore_index = true;
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
  double normalizer = -1;  // replaces the mean's denominator unless negative
  double temperature = 1;
  double softcap = 0;  // 0 turns it off
  double z_loss = 0;
  double grad_scale = 1;

  Output output = Output::gradient;
  OutputMatrix out;      // may be the logits; overlaps nothing otherwise
  OutputMatrix hessian;  // needs `out`, and no softcap
  // One value per row: double for float64 logits, else float.
  void* row_loss = nullptr;
  void* logsumexp = nullptr;
  void* entropy = nullptr;
  std::int64_t* prediction = nullptr;

  int threads = 1;

  // Multiplies a row's cross-entropy by (1 - p[label])^focal_gamma. It needs labels, and no
  // smoothing. `hessian` then holds the row's factor on the gradient constant, and stays positive.
  double focal_gamma = 0;
};

// The divergence of the student's softmax p from the teacher's t. The fields that Problem has too
// mean the same here.
struct DivergenceProblem {
  std::int64_t rows = 0;
  std::int64_t classes = 0;
  InputMatrix logits;  // the student's
  InputMatrix teacher;
  Column row_weight;

  // 0 gives KL(t | p), and 1 gives KL(p | t). In between it is beta KL(t | m) + (1 - beta) KL(p |
  // m) with m = beta t + (1 - beta) p.
  double beta = 0;
  double temperature = 1;
  double softcap = 0, teacher_softcap = 0;
  Reduction reduction = Reduction::mean;
  double normalizer = -1;
  double grad_scale = 1;

  OutputMatrix out;  // the student's gradient
  void* row_loss = nullptr;
  int threads = 1;
};

// A label that is neither a class nor `ignore_index`.
struct BadLabel : std::out_of_range {
  explicit BadLabel(std::int64_t at)
      : std::out_of_range("the label of row " + std::to_string(at) + " is not a class"), row(at) {}
  std::int64_t row;
};

// Fills the outputs and returns the mean or the sum of the losses (0 for Reduction::none), rounded
// to the type of `row_loss`. Throws before it writes anything: BadLabel, std::invalid_argument or
// std::bad_alloc. Safe to call from many threads at once and in a forked child.
double evaluate(const Problem& problem);
double evaluate_divergence(const DivergenceProblem& problem);

// The denominator of the mean, whatever `normalizer` says. Reads no logits. Throws BadLabel.
double denominator(const Problem& problem);

// The instruction sets that this build can run on this CPU, fastest first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
// Throws std::invalid_argument for one that is not in instruction_sets().
void use_instruction_set(const std::string& name);

}  // namespace fused_xent
