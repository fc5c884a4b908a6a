// Gated delta-net, from the convolution to the gated norm. `delta_net/interface.py` gives the formulas.
//
// A task is one key head of one row. It goes through the row in chunks, as `delta_net/chunked.py` describes them, and a
// decoding request's token is a chunk of one. A value head's matrix is stored transposed, in strips of two vectors'
// width. A strip needs nothing from the others, and stays in the first-level cache from its read to its update.
#pragma once

#include <cmath>

#include "rowwise.h"

namespace delta_net {

constexpr int kChunk = 16;
constexpr int kTile = LANES == 16 ? 8 : 4;  // This many rows of a strip's width fill half of the registers.
constexpr int kStripWidth = 2 * LANES;
constexpr int kNoState = 0;
constexpr float kUnitLengthEps = 1e-6f;
constexpr float kNegligible = 1e-15f;  // Smaller decays count as 0, so that no product is a subnormal number.

using StripRow = Floats[2];

struct Layer {
  Index tokens, rows, key_heads, group, key_dim, value_dim, conv_size;
  float eps;
  const int32_t *row_offsets, *sizes, *sources, *destinations;
  const float *ba, *log_rates, *step_biases;
  float *matrices, *tails;

  Index channels() const { return 2 * key_dim + group * value_dim; }
  Index features() const { return channels() + group * value_dim; }
  Index tail_size() const { return (conv_size - 1) * channels(); }
  float* tail(Index state, Index head) const { return tails + (state * key_heads + head) * tail_size(); }
  float* matrix(Index state, Index value_head) const {
    return matrices + (state * key_heads * group + value_head) * key_dim * value_dim;
  }
};

// The gates of one value head over a chunk.
struct Gates {
  float betas[kChunk];
  float from_start[kChunk];       // The decay from the chunk's start up to each token.
  float between[kChunk][kChunk];  // The decay after token j up to token i, for j <= i.
};

INLINE Floats silu(Floats x) { return x * rowwise::sigmoid(x); }

INLINE float sum_of_squares(const float* x, Index count) {
  Floats squares{};
  for (Index at = 0; at < count; at += LANES) {
    squares += load_floats(x + at) * load_floats(x + at);
  }
  return sum_lanes(squares);
}

template <class T>
class HeadTask {
 public:
  HeadTask(const Layer& layer, const T* qkvz, const T* conv, const T* norm_scale, T* output, Index head)
      : layer_(layer), qkvz_(qkvz), norm_scale_(norm_scale), output_(output), head_(head), channels_(layer.channels()) {
    thread_local std::vector<Floats> scratch;
    const Index zeros_size = layer.key_dim * kStripWidth;
    const Index size = zeros_size + (2 * layer.conv_size - 1 + 2 * kChunk) * channels_ + kChunk * layer.value_dim;
    zeros_ = reinterpret_cast<float*>(scratch_buffer(scratch, size / LANES));
    taps_ = zeros_ + zeros_size;
    window_ = taps_ + layer.conv_size * channels_;
    mixed_ = window_ + layer.tail_size() + kChunk * channels_;
    results_ = mixed_ + kChunk * channels_;
    for (Index tap = 0; tap < layer.conv_size; ++tap) {
      for (Index channel = 0; channel < channels_; ++channel) {
        taps_[tap * channels_ + channel] = to_float(conv[(head * channels_ + channel) * layer.conv_size + tap]);
      }
    }
  }

  void run_row(Index row, Index segment) {
    Index source = layer_.sources[segment];
    if (source == kNoState) {
      std::fill_n(window_, layer_.tail_size(), 0.f);
      std::fill_n(zeros_, layer_.key_dim * kStripWidth, 0.f);
    } else {
      std::copy_n(layer_.tail(source, head_), layer_.tail_size(), window_);
    }
    for (Index token = layer_.row_offsets[row]; token < layer_.row_offsets[row + 1]; ++segment) {
      const Index destination = layer_.destinations[segment];
      for (const Index end = token + layer_.sizes[segment]; token < end; source = destination) {
        const int count = std::min<Index>(kChunk, end - token);
        run_chunk(token, count, source, destination);
        token += count;
      }
      std::copy_n(window_, layer_.tail_size(), layer_.tail(destination, head_));
    }
  }

 private:
  const float* query(int i) const { return mixed_ + i * channels_; }
  const float* key(int i) const { return query(i) + layer_.key_dim; }
  const T* features(Index token) const { return qkvz_ + (token * layer_.key_heads + head_) * layer_.features(); }

  void run_chunk(Index first_token, int count, Index source, Index destination) {
    convolve(first_token, count);
    for (int i = 0; i < count; ++i) {
      scale_to_length(mixed_ + i * channels_, 1 / std::sqrt(float(layer_.key_dim)));
      scale_to_length(mixed_ + i * channels_ + layer_.key_dim, 1);
      multiply_by_keys(query(i), i + 1, query_products_[i]);
      multiply_by_keys(key(i), i, key_products_[i]);
    }
    for (Index member = 0; member < layer_.group; ++member) {
      const Index value_head = head_ * layer_.group + member;
      const Gates gates = gates_of(first_token, count, member);
      for (Index column = 0; column < layer_.value_dim; column += kStripWidth) {
        const Index strip = column * layer_.key_dim;
        const float* from = source == kNoState ? zeros_ : layer_.matrix(source, value_head) + strip;
        float* to = layer_.matrix(destination, value_head) + strip;
        const float* values = mixed_ + 2 * layer_.key_dim + member * layer_.value_dim + column;
        run_strip(reinterpret_cast<const StripRow*>(from), reinterpret_cast<StripRow*>(to), values, results_ + column,
                  gates, count);
      }
      store_gated_norm(first_token, count, member);
    }
  }

  // Fills `mixed_`, and leaves the new tail at the start of `window_`.
  void convolve(Index first_token, int count) {
    for (int i = 0; i < count; ++i) {
      convert(window_ + layer_.tail_size() + i * channels_, features(first_token + i), channels_);
      for (Index at = 0; at < channels_; at += LANES) {
        Floats sum{};
        for (Index tap = 0; tap < layer_.conv_size; ++tap) {
          sum += load_floats(taps_ + tap * channels_ + at) * load_floats(window_ + (i + tap) * channels_ + at);
        }
        store(mixed_ + i * channels_ + at, silu(sum));
      }
    }
    std::memmove(window_, window_ + count * channels_, layer_.tail_size() * sizeof(float));
  }

  void scale_to_length(float* x, float length) const {
    const float factor = length / std::sqrt(sum_of_squares(x, layer_.key_dim) + kUnitLengthEps);
    for (Index at = 0; at < layer_.key_dim; at += LANES) {
      store(x + at, load_floats(x + at) * factor);
    }
  }

  // Computes the dot products of x with the chunk's first keys.
  void multiply_by_keys(const float* x, int num_keys, float* products) const {
    for (int first = 0; first < num_keys; first += LANES) {
      Floats sums[LANES] = {};
      for (int j = 0; j < LANES && first + j < num_keys; ++j) {
        Floats sum{};
        for (Index at = 0; at < layer_.key_dim; at += LANES) {
          sum += load_floats(x + at) * load_floats(key(first + j) + at);
        }
        sums[j] = sum;
      }
      store(products + first, sum_each(sums));
    }
  }

  Gates gates_of(Index first_token, int count, Index member) const {
    const Index value_head = head_ * layer_.group + member;
    const float rate = std::exp(layer_.log_rates[value_head]);
    auto flushed = [](float decay) { return decay < kNegligible ? 0 : decay; };
    Gates gates;
    for (int i = 0; i < count; ++i) {
      const float* ba = layer_.ba + ((first_token + i) * layer_.key_heads + head_) * 2 * layer_.group + member;
      const float step = ba[layer_.group] + layer_.step_biases[value_head];
      const float decay = flushed(std::exp(-rate * (step > 20 ? step : std::log1p(std::exp(step)))));
      gates.betas[i] = 1 / (1 + std::exp(-ba[0]));
      gates.from_start[i] = i ? flushed(gates.from_start[i - 1] * decay) : decay;
      for (int j = 0; j < i; ++j) {
        gates.between[i][j] = flushed(gates.between[i - 1][j] * decay);
      }
      gates.between[i][i] = 1;
    }
    return gates;
  }

  // `from` and `to` may be the same strip.
  void run_strip(const StripRow* from, StripRow* to, const float* values, float* results, const Gates& gates,
                 int count) const {
    StripRow by_query[kChunk], by_key[kChunk], updates[kChunk];
    int done = 0;
    for (; done + kTile <= count; done += kTile) {
      read_strip<kTile>(from, query(done), channels_, by_query + done);
      read_strip<kTile>(from, key(done), channels_, by_key + done);
    }
    for (; done < count; ++done) {
      StripRow both[2];
      read_strip<2>(from, query(done), layer_.key_dim, both);
      std::copy_n(both[0], 2, by_query[done]);
      std::copy_n(both[1], 2, by_key[done]);
    }

    for (int i = 0; i < count; ++i) {
      UNROLL for (int half = 0; half < 2; ++half) {
        Floats error = load_floats(values + i * channels_ + half * LANES) - gates.from_start[i] * by_key[i][half];
        Floats result = gates.from_start[i] * by_query[i][half];
        for (int j = 0; j < i; ++j) {
          const Floats decayed = gates.between[i][j] * updates[j][half];
          error -= key_products_[i][j] * decayed;
          result += query_products_[i][j] * decayed;
        }
        updates[i][half] = gates.betas[i] * error;
        store(results + i * layer_.value_dim + half * LANES, result + query_products_[i][i] * updates[i][half]);
      }
    }

    for (int j = 0; j < count; ++j) {
      updates[j][0] *= gates.between[count - 1][j];
      updates[j][1] *= gates.between[count - 1][j];
    }
    update_strip(from, to, gates.from_start[count - 1], updates, count);
  }

  template <int Tile>
  INLINE void read_strip(const StripRow* strip, const float* vectors, Index stride, StripRow* readings) const {
    Floats sums[Tile][2] = {};
    multiply<false>(sums, vectors, stride, 1, strip, layer_.key_dim);
    std::memcpy(readings, sums, sizeof sums);
  }

  INLINE void update_strip(const StripRow* from, StripRow* to, float decay, const StripRow* updates, int count) const {
    for (Index first = 0; first < layer_.key_dim; first += kTile) {
      Floats sums[kTile][2];
      UNROLL for (int i = 0; i < kTile; ++i) {
        UNROLL for (int half = 0; half < 2; ++half) {
          __builtin_prefetch(&from[layer_.key_dim + first + i][half], 0, 2);  // This is in the next strip.
          sums[i][half] = decay * from[first + i][half];
        }
      }
      multiply<false>(sums, key(0) + first, 1, channels_, updates, count);
      UNROLL for (int i = 0; i < kTile; ++i) {
        to[first + i][0] = sums[i][0];
        to[first + i][1] = sums[i][1];
      }
    }
  }

  void store_gated_norm(Index first_token, int count, Index member) const {
    const Index dim = layer_.value_dim;
    for (int i = 0; i < count; ++i) {
      const Index token = first_token + i;
      const float* result = results_ + i * dim;
      const T* gates = features(token) + channels_ + member * dim;
      T* output = output_ + ((token * layer_.key_heads + head_) * layer_.group + member) * dim;
      const float factor = 1 / std::sqrt(sum_of_squares(result, dim) / dim + layer_.eps);
      for (Index at = 0; at < dim; at += LANES) {
        const Floats normed = load_floats(result + at) * factor * load_floats(norm_scale_ + at);
        store(output + at, normed * silu(load_floats(gates + at)));
      }
    }
  }

  const Layer& layer_;
  const T* qkvz_;
  const T* norm_scale_;
  T* output_;
  const Index head_, channels_;
  float* zeros_;    // One strip, which stands for each of an empty state's.
  float* taps_;     // [conv_size, channels]
  float* window_;   // [conv_size - 1 + kChunk, channels]: the tail, and then the chunk's inputs.
  float* mixed_;    // [kChunk, channels]: each token's query, key and values.
  float* results_;  // [kChunk, value_dim]: one value head's outputs, before the norm.
  float query_products_[kChunk][kChunk];
  float key_products_[kChunk][kChunk];
};

template <class T>
void run(ThreadPool& threads, const Layer& layer, const T* qkvz, const T* conv, const T* norm_scale, T* output) {
  struct RowStart {
    Index row, segment;
  };
  std::vector<RowStart> starts;
  Index num_real = 0;
  for (Index row = 0, segment = 0; row < layer.rows; ++row) {
    if (num_real < layer.row_offsets[row + 1]) {
      starts.push_back({row, segment});
    }
    while (num_real < layer.row_offsets[row + 1]) {
      num_real += layer.sizes[segment++];
    }
  }

  const Index width = layer.key_heads * layer.group * layer.value_dim;
  std::fill(output + num_real * width, output + layer.tokens * width, T{});
  threads.run(starts.size() * layer.key_heads, 3 * num_real * width * layer.key_dim, [&](Index task, Index) {
    const RowStart start = starts[task / layer.key_heads];
    HeadTask<T>(layer, qkvz, conv, norm_scale, output, task % layer.key_heads).run_row(start.row, start.segment);
  });
}

}  // namespace delta_net
