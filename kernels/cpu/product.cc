// Sums over a run are exact integers and runs are added in order, so a row's result does not depend on
// the threads, on the other rows, or on the variant.
#include "product.h"

#include <algorithm>
#include <utility>

#include "hadamard.h"
#include "scratch.h"
#include "tile.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int64_t kSliceInputs = 1 << 17;  // For each thread.
constexpr int64_t kMostDirectRows = kIsNeon ? kTallestBlock : kLanes;  // No kernel's `few_rows` is more.

TileKernels ChooseKernels(const Product& product) {
  const Stack& stack = *product.stack;
  if (stack.is_trellis()) return TrellisKernels(stack);
  return stack.dense_grid() ? GridKernels(stack.bits, product.variant().bytes) : MappedKernels();
}

// The rows of a matmul that share one unpacking of the weights.
class Block {
 public:
  explicit Block(const Product& rows)
      : product(rows),
        x(rows),
        stack_(*rows.stack),
        kernels_(ChooseKernels(rows)),
        direct_(rows.m == 1 ? !!kernels_.multiply_row : rows.m <= kernels_.few_rows),
        tiles_(direct_ ? 1 : rows.variant().tiles),
        width_(stack_.row_multipliers ? stack_.tiles() * kTile : stack_.rows),
        y_(rows.out) {}

  const Product product;
  Activations x;

  int64_t items() const { return CeilDiv(stack_.tiles(), tiles_); }
  int64_t cycles() const { return stack_.tiles() * x.padded * (product.m + (stack_.dense_grid() ? 1 : 6)) / 2; }
  bool needs_finishing() const { return stack_.row_multipliers || product.bias; }

  int64_t shared_bytes() const { return input_bytes() + output_bytes(); }

  void PlaceAt(char* memory) {
    if (input_bytes()) x.PlaceAt(memory);
    if (output_bytes()) y_ = reinterpret_cast<float*>(memory + input_bytes());
  }

  void Multiply(const Activations& inputs, int64_t item) const {
    if (!direct_) return MultiplyThroughPanels(inputs, item * tiles_);
    Totals totals[kMostDirectRows];
    if (product.m == 1) {
      kernels_.multiply_row(TileAt(item), inputs, totals[0]);
    } else {
      kernels_.multiply_few(TileAt(item), inputs, 0, product.m, totals);
    }
    for (int64_t row = 0; row < product.m; ++row) Write(totals[row], row, item);
  }

  // To be called once all items are done.
  void Finish(int64_t row) const {
    float *const y = y_ + row * width_, *const out = product.out + row * stack_.rows;
    if (stack_.row_multipliers) {
      const uint16_t* multipliers = stack_.row_multipliers + product.matrix * width_;
      Hadamard(y, width_, stack_.row_hadamard, y);
      for (int64_t i = 0; i < width_; i += kLanes) Store(y + i, LoadFloats(y + i) * LoadFloats(multipliers + i));
      if (y != out) std::copy_n(y, stack_.rows, out);
    }
    for (int64_t i = 0; product.bias && i < stack_.rows; ++i) out[i] += product.bias[i];
  }

 private:
  // A single row is rounded by each thread that needs it, which is quicker than waiting for one to do it.
  int64_t input_bytes() const { return product.m > 1 ? x.bytes() : 0; }
  // A rotation mixes the padding in, and the result has no room for that.
  int64_t output_bytes() const { return width_ > stack_.rows ? product.m * width_ * sizeof(float) : 0; }

  Tile TileAt(int64_t number) const { return {stack_, product.matrix, number, product.variant().prefetch}; }

  __attribute__((noinline)) void MultiplyThroughPanels(const Activations& inputs, int64_t first) const {
    const Variant& variant = product.variant();
    const int64_t tiles = std::min(tiles_, stack_.tiles() - first);
    Totals totals[kTallestBlock * kMostTiles];
    std::memset(totals, 0, product.m * tiles * sizeof(Totals));
    // The outputs' rows lie too far apart for the CPU to foresee, and each store would wait for its line in turn.
    for (int64_t row = 0; row < product.m; ++row) {
      for (int64_t i = 0; i < tiles; ++i) SendFor(y_ + row * width_ + (first + i) * kTile);
    }
    Panel panels[kMostTiles];
    for (int64_t column = 0; column < x.padded; column += variant.panel) {
      for (int64_t i = 0; i < tiles; ++i) {
        panels[i].first = column;
        panels[i].last = std::min(column + variant.panel, x.padded);
        kernels_.unpack(TileAt(first + i), inputs, panels[i]);
      }
      MultiplyPanels(panels, tiles, inputs, product.m, variant.unroll, totals);
    }
    for (int64_t row = 0; row < product.m; ++row) {
      for (int64_t i = 0; i < tiles; ++i) Write(totals[row * tiles + i], row, first + i);
    }
  }

  HARNESS_INLINE void Write(const Totals& totals, int64_t row, int64_t tile) const {
    float* const out = y_ + row * width_ + tile * kTile;
    if (const int64_t left = width_ - tile * kTile; left < kTile) {
      std::memcpy(out, totals, left * sizeof(float));
    } else {
      for (int v = 0; v < kVectors; ++v) Store(out + v * kLanes, totals[v]);
    }
  }

  const Stack& stack_;
  const TileKernels kernels_;
  const bool direct_;    // Whether the codes go straight into the multiplier.
  const int64_t tiles_;  // In an item.
  const int64_t width_;
  float* y_;
};

// One parallel loop over `size(block)` steps of each block. Calls `body(block, begin, end, worker)`.
template <typename Size, typename Body>
void ForBlocks(const std::vector<Block>& blocks, const Workers& workers, int64_t cycles, Size size, Body body) {
  int64_t count = 0;
  for (const Block& block : blocks) count += size(block);
  if (!count) return;
  workers.ForRangesByWorker(count, CeilDiv(cycles, count), [&](int64_t begin, int64_t end, int64_t worker) {
    for (const Block* block = blocks.data(); end > 0; ++block) {
      const int64_t own = size(*block);
      if (own && begin < own) body(*block, std::max<int64_t>(begin, 0), std::min(end, own), worker);
      begin -= own;
      end -= own;
    }
  });
}

void MultiplyBlocks(std::vector<Block>& blocks, const Workers& workers) {
  struct alignas(64) Rounded {
    const Block* block;
    char* memory;
  };
  int64_t shared = 0, single = 0, rounding = 0, multiplying = 0, finishing = 0;
  for (const Block& block : blocks) {
    const int64_t m = block.product.m;
    shared += block.shared_bytes();
    single = std::max(single, m == 1 ? block.x.bytes() : 0);
    rounding += m > 1 ? m * block.x.padded : 0;
    multiplying += block.cycles();
    finishing += block.needs_finishing() * m * block.product.stack->rows / 2;
  }
  thread_local Scratch<char> scratch;
  char* memory = scratch.Room(shared + workers.threads() * (sizeof(Rounded) + single));
  Rounded* const rounded = reinterpret_cast<Rounded*>(memory);
  memory += workers.threads() * sizeof(Rounded);
  for (int64_t i = 0; i < workers.threads(); ++i, memory += single) rounded[i] = {nullptr, memory};
  for (Block& block : blocks) {
    block.PlaceAt(memory);
    memory += block.shared_bytes();
  }

  ForBlocks(
      blocks, workers, rounding, [](const Block& block) { return block.product.m > 1 ? block.product.m : 0; },
      [](const Block& block, int64_t begin, int64_t end, int64_t) {
        for (int64_t row = begin; row < end; ++row) block.x.Fill(block.product, row, row + 1 < end);
      });
  ForBlocks(
      blocks, workers, multiplying, [](const Block& block) { return block.items(); },
      [rounded](const Block& block, int64_t begin, int64_t end, int64_t worker) {
        Activations x = block.x;
        if (block.product.m == 1) {
          x.PlaceAt(rounded[worker].memory);
          if (std::exchange(rounded[worker].block, &block) != &block) x.Fill(block.product, 0);
        }
        for (int64_t item = begin; item < end; ++item) block.Multiply(x, item);
      });
  ForBlocks(
      blocks, workers, finishing, [](const Block& block) { return block.needs_finishing() * block.product.m; },
      [](const Block& block, int64_t begin, int64_t end, int64_t) {
        for (int64_t row = begin; row < end; ++row) block.Finish(row);
      });
}

}  // namespace

// Many rows go in slices, so that the rounded inputs and the outputs to be rotated are still in the cache.
void Multiply(const std::vector<Product>& products, const Workers& workers) {
  std::vector<Block> slice;
  slice.reserve(products.size());
  int64_t inputs = 0;
  for (const Product& product : products) {
    const int64_t blocks = product.m > 1 ? CeilDiv(product.m, product.variant().block_m) : product.m;
    for (int64_t i = 0, first = 0; i < blocks; ++i) {
      Product rows = product;
      rows.m = blocks > 1 ? product.m * (i + 1) / blocks - first : product.m;
      rows.out += first * product.stack->rows;
      if (product.picks) {
        rows.picks += first;
      } else {
        rows.x += first * product.stack->columns;
      }
      first += rows.m;
      slice.emplace_back(rows);
      if ((inputs += rows.m * product.stack->padded()) >= kSliceInputs * workers.threads()) {
        MultiplyBlocks(slice, workers);
        slice.clear();
        inputs = 0;
      }
    }
  }
  MultiplyBlocks(slice, workers);
}

}  // namespace harness::HARNESS_ISA
