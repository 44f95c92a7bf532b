// Between two products there is about a microsecond of work in decoding, which is less than XLA takes to start it.
// Here the threads stay at work through all layers, and an expert meets exactly the tokens that chose it.
#include "layers.h"

#include <algorithm>

#include "product.h"
#include "rows.h"
#include "scratch.h"

namespace harness::HARNESS_ISA {
namespace {

constexpr int64_t kSliceRows = 512;  // The rows whose activations are held at once in the MLP.
constexpr int64_t kStripe = 256;     // Of the stream's columns, for one thread to add up.

struct Choice {
  int32_t expert, token;
  float gate;
};

class Pass {
 public:
  Pass(const Layers& layers, const Workers& workers)
      : l_(layers),
        a_(layers.attention),
        workers_(workers),
        tokens_(a_.batch * a_.t),
        experts_(l_.matrices[kGate].count),
        per_token_(l_.router ? l_.active_experts : 1),
        slice_(std::min(tokens_ * per_token_, kSliceRows)),
        normed_(scratch_[0].Room(tokens_ * l_.hidden)),
        out_(scratch_[1].Room(std::max(tokens_, slice_) * l_.hidden)),
        q_(scratch_[2].Room(tokens_ * a_.heads * a_.head_dim)),
        k_(scratch_[3].Room(tokens_ * a_.kv_heads * a_.head_dim)),
        v_(scratch_[4].Room(tokens_ * a_.kv_heads * a_.head_dim)),
        mixed_(scratch_[5].Room(tokens_ * a_.heads * a_.head_dim)),
        gate_(scratch_[6].Room(slice_ * l_.inner)),
        up_(scratch_[7].Room(slice_ * l_.inner)),
        logits_(scratch_[8].Room(tokens_ * experts_)) {}

  void Run() {
    for (layer_ = 0; layer_ < l_.layers; ++layer_) {
      Attention();
      Route();
      for (size_t first = 0, last; first < choices_.size(); first = last) Mlp(first, last = SliceEnd(first));
    }
  }

 private:
  float* Stream(int64_t token) const { return l_.stream + (token / a_.t * l_.t + token % a_.t) * l_.hidden; }

  template <typename Body>
  void ForEach(int64_t count, int64_t cycles, Body body) const {
    workers_.ForRanges(count, cycles, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
  }

  int32_t StackNumber(MatrixName name, int64_t expert) const {
    return l_.matrices[name].stack[layer_ * l_.matrices[name].count + expert];
  }

  void Plan(MatrixName name, int64_t expert, int64_t m, const float* x, float* out, const int32_t* picks = nullptr) {
    const Matrix& matrix = l_.matrices[name];
    const Stack& stack = matrix.stacks[StackNumber(name, expert)];
    const float* bias = matrix.bias ? matrix.bias + layer_ * stack.rows : nullptr;
    products_.push_back({&stack, matrix.place[layer_ * matrix.count + expert], m, x, out, picks, bias});
  }

  void MultiplyPlanned() {
    Multiply(products_, workers_);
    products_.clear();
  }

  void Position(float* heads, int64_t count, const float* norm, int64_t token, float scale) const {
    const int64_t dim = a_.head_dim, half = dim / 2, angle = token % a_.t * half;
    for (float* head = heads + token * count * dim; count--; head += dim) {
      if (norm) RmsNorm(head, norm + layer_ * dim, dim, l_.epsilon, head);
      Turn(head, head + half, l_.cos + angle, l_.sin + angle, half, scale);
    }
  }

  void AttendTo(int64_t number, const Workers& workers) const {
    const Sequences& cache = l_.caches[number];
    const int64_t queries = number * a_.heads * a_.head_dim, keys = number * a_.kv_heads * a_.head_dim;
    harness::Attention own = cache.attention;
    own.q = q_ + queries;
    own.k = k_ + keys;
    own.v = v_ + keys;
    own.out = mixed_ + queries;
    own.keys = static_cast<char*>(own.keys) + layer_ * cache.stride;
    own.values = static_cast<char*>(own.values) + layer_ * cache.stride;
    own.window = std::max(l_.windows[layer_], 0);
    cache.packed ? AttendPacked(own, *cache.packed, layer_, own.t, workers) : Attend(own, workers);
  }

  // It leaves the MLP's input in `normed_`.
  void Attention() {
    const int64_t hidden = l_.hidden;
    ForEach(tokens_, hidden / 2, [&](int64_t token) {
      RmsNorm(Stream(token), l_.attention_norm + layer_ * hidden, hidden, l_.epsilon, normed_ + token * hidden);
    });
    Plan(kQ, 0, tokens_, normed_, q_);
    Plan(kK, 0, tokens_, normed_, k_);
    Plan(kV, 0, tokens_, normed_, v_);
    MultiplyPlanned();
    ForEach(tokens_, a_.heads * a_.head_dim, [&](int64_t token) {
      Position(q_, a_.heads, l_.q_norm, token, l_.attention_scale);
      Position(k_, a_.kv_heads, l_.k_norm, token, 1);
    });

    // The threads share out the caches or each one's heads, whichever keeps more of them at work.
    const int64_t caches = l_.caches.size();
    if (caches > 1 && caches >= std::min(workers_.threads(), a_.kv_heads)) {
      ForEach(caches, kPage * a_.heads * a_.head_dim, [&](int64_t i) { AttendTo(i, workers_.Alone()); });
    } else {
      for (int64_t i = 0; i < caches; ++i) AttendTo(i, workers_);
    }

    Plan(kO, 0, tokens_, mixed_, out_);
    MultiplyPlanned();
    ForEach(tokens_, hidden, [&](int64_t token) {
      AddScaled(Stream(token), out_ + token * hidden, l_.residual_scale, hidden);
      RmsNorm(Stream(token), l_.mlp_norm + layer_ * hidden, hidden, l_.epsilon, normed_ + token * hidden);
    });
  }

  // Fills `choices_`, in the order of the experts. A dense MLP is one expert that every token chooses.
  void Route() {
    choices_.resize(tokens_ * per_token_);
    if (l_.router) {
      const float* router = l_.router + layer_ * experts_ * l_.hidden;
      ForEach(tokens_ * experts_, l_.hidden / 2, [&](int64_t i) {
        logits_[i] = Dot(normed_ + i / experts_ * l_.hidden, router + i % experts_ * l_.hidden, l_.hidden);
      });
      ForEach(tokens_, 4 * experts_ * per_token_, [&](int64_t token) { Choose(token); });
      const auto pruned = [&](const Choice& choice) {
        return std::min({StackNumber(kGate, choice.expert), StackNumber(kUp, choice.expert),
                         StackNumber(kDown, choice.expert)}) < 0;
      };
      choices_.erase(std::remove_if(choices_.begin(), choices_.end(), pruned), choices_.end());
      std::sort(choices_.begin(), choices_.end(), [](const Choice& a, const Choice& b) {
        return std::pair(a.expert, a.token) < std::pair(b.expert, b.token);
      });
    } else {
      for (int32_t token = 0; token < tokens_; ++token) choices_[token] = {0, token, 1};
    }
    picks_.resize(choices_.size());
    std::transform(choices_.begin(), choices_.end(), picks_.begin(), [](const Choice& choice) { return choice.token; });
  }

  // Of equal logits the first wins.
  void Choose(int32_t token) {
    const float* logits = logits_ + token * experts_;
    Choice* const top = &choices_[token * per_token_];
    for (int32_t expert = 0; expert < experts_; ++expert) {
      int64_t place = std::min<int64_t>(expert, per_token_);
      for (; place > 0 && logits[expert] > top[place - 1].gate; --place) {
        if (place < per_token_) top[place] = top[place - 1];
      }
      if (place < per_token_) top[place] = {expert, token, logits[expert]};
    }
    const float peak = top->gate;
    float total = 0;
    for (int64_t i = 0; i < per_token_; ++i) total += top[i].gate = Exp(Splat(top[i].gate - peak))[0];
    if (!l_.normalize_gates) {
      total = 0;
      for (int64_t expert = 0; expert < experts_; ++expert) total += Exp(Splat(logits[expert] - peak))[0];
    }
    for (int64_t i = 0; i < per_token_; ++i) top[i].gate /= total;
  }

  // It parts an expert's tokens only if they fill more than a slice.
  size_t SliceEnd(size_t first) const {
    const size_t most = std::min<size_t>(first + slice_, choices_.size());
    size_t last = most;
    while (last > first && last < choices_.size() && choices_[last - 1].expert == choices_[last].expert) --last;
    return last > first ? last : most;
  }

  // Calls `body(expert, its first row in the slice, its rows)`.
  template <typename Body>
  void ForExperts(size_t first, size_t last, Body body) const {
    for (size_t begin = first, end = first; begin < last; begin = end) {
      while (end < last && choices_[end].expert == choices_[begin].expert) ++end;
      body(choices_[begin].expert, begin - first, end - begin);
    }
  }

  void Mlp(size_t first, size_t last) {
    const int64_t inner = l_.inner, hidden = l_.hidden, rows = last - first;
    ForExperts(first, last, [&](int64_t expert, int64_t row, int64_t m) {
      Plan(kGate, expert, m, normed_, gate_ + row * inner, &picks_[first + row]);
      Plan(kUp, expert, m, normed_, up_ + row * inner, &picks_[first + row]);
    });
    MultiplyPlanned();
    workers_.ForRanges(CeilDiv(rows * inner, kLanes), kLanes, [&](int64_t begin, int64_t end) {
      Activate(gate_ + begin * kLanes, up_ + begin * kLanes, (end - begin) * kLanes);
    });
    ForExperts(first, last, [&](int64_t expert, int64_t row, int64_t m) {
      Plan(kDown, expert, m, gate_ + row * inner, out_ + row * hidden);
    });
    MultiplyPlanned();
    workers_.ForRanges(CeilDiv(hidden, kStripe), rows * kStripe / 4, [&](int64_t begin, int64_t end) {
      const int64_t from = begin * kStripe, width = std::min(end * kStripe, hidden) - from;
      for (int64_t row = 0; row < rows; ++row) {
        const Choice& choice = choices_[first + row];
        AddScaled(Stream(choice.token) + from, out_ + row * hidden + from, l_.residual_scale * choice.gate, width);
      }
    });
  }

  const Layers& l_;
  const harness::Attention& a_;
  const Workers& workers_;
  const int64_t tokens_, experts_, per_token_, slice_;
  int64_t layer_ = 0;
  Scratch<float> scratch_[9];
  float *const normed_, *const out_, *const q_, *const k_, *const v_, *const mixed_, *const gate_, *const up_;
  float* const logits_;
  std::vector<Choice> choices_;
  std::vector<int32_t> picks_;
  std::vector<Product> products_;
};

}  // namespace

void RunLayers(const Layers& layers, const Workers& workers) {
  const Workers::Hold hold;
  Pass(layers, workers).Run();
}

}  // namespace harness::HARNESS_ISA
