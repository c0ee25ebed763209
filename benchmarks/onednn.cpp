// The peer of `onednn.py`: forward and backward of one layer in oneDNN, on one thread.
//
//   onednn GRU|LSTM float32|bfloat16 length batch input hidden
//   onednn peak
//
// It first prints the floating-point operations of one call, or 0 if oneDNN cannot run the layer
// here. For each count that it then reads, it makes as many calls and then prints a line.
#include <cstring>
#include <dnnl.hpp>
#include <functional>
#include <iostream>
#include <random>

#include "../kernels/cpu/simd.h"

using dnnl::memory;
using Tag = memory::format_tag;
using Type = memory::data_type;
using Arguments = std::unordered_map<int, memory>;

const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
dnnl::stream queue(engine);
std::vector<std::function<void()>> stages;

void add(dnnl::primitive primitive, Arguments arguments) {
  stages.push_back([=] { primitive.execute(queue, arguments); });
}

memory filled(const memory::desc& layout, float bound) {
  static std::mt19937 generator;
  memory array(layout, engine);
  const size_t size = memory::data_type_size(layout.get_data_type());
  for (size_t at = 0; at < layout.get_size(); at += size) {
    const float value = std::uniform_real_distribution<float>(-bound, bound)(generator);
    // A bfloat16 is the upper half of a float.
    std::memcpy((char*)array.get_data_handle() + at, (const char*)&value + 4 - size, size);
  }
  return array;
}

// Adds a copy into another layout or type to each call, unless nothing would change.
memory reordered(const memory& from, const memory::desc& layout) {
  if (from.get_desc() == layout) return from;
  const memory to(layout, engine);
  add(dnnl::reorder(from, to), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  return to;
}

double add_layer(bool is_lstm, Type type, Index steps, Index batch, Index input, Index hidden) {
  const Index gates = 3 + is_lstm;
  const memory::desc x({steps, batch, input}, type, Tag::tnc), none;
  const memory::desc y({steps, batch, hidden}, type, Tag::tnc);
  const memory::desc bias({1, 1, 4, hidden}, Type::f32, Tag::ldgo);
  const auto weight = [&](Index width, Type own, Tag tag = Tag::any) {
    return memory::desc({1, 1, width, gates, hidden}, own, tag);
  };
  const auto w = weight(input, type), r = weight(hidden, type);
  const auto dw = weight(input, Type::f32), dr = weight(hidden, Type::f32);
  const memory::desc dx(x.get_dims(), Type::f32, Tag::tnc), dy(y.get_dims(), Type::f32, Tag::tnc);
  const auto training = dnnl::prop_kind::forward_training, back = dnnl::prop_kind::backward;
  const auto way = dnnl::rnn_direction::unidirectional_left2right;
  dnnl::primitive_attr own_scratch;
  own_scratch.set_scratchpad_mode(dnnl::scratchpad_mode::user);

  dnnl::rnn_primitive_desc_base forward, backward;
  if (is_lstm) {
    const dnnl::lstm_forward::primitive_desc hint(engine, training, way, x, none, none, w, r, bias,
                                                  y, none, none, own_scratch);
    forward = hint;
    backward = dnnl::lstm_backward::primitive_desc(engine, back, way, x, none, none, w, r, bias, y,
                                                   none, none, dx, none, none, dw, dr, bias, dy,
                                                   none, none, hint, own_scratch);
  } else {
    const dnnl::lbr_gru_forward::primitive_desc hint(engine, training, way, x, none, w, r, bias, y,
                                                     none, own_scratch);
    forward = hint;
    backward = dnnl::lbr_gru_backward::primitive_desc(engine, back, way, x, none, w, r, bias, y,
                                                      none, dx, none, dw, dr, bias, dy, none, hint,
                                                      own_scratch);
  }

  // The weights and their gradients are in float32, and in the layout that torch has.
  const float bound = 1 / std::sqrt(hidden);
  const memory weight_ih = filled(weight(input, Type::f32, Tag::ldgoi), bound);
  const memory weight_hh = filled(weight(hidden, Type::f32, Tag::ldgoi), bound);
  Arguments arguments{{DNNL_ARG_SRC_LAYER, filled(x, 1.7)},
                      {DNNL_ARG_BIAS, filled(bias, bound)},
                      {DNNL_ARG_DST_LAYER, memory(y, engine)},
                      {DNNL_ARG_WORKSPACE, memory(forward.workspace_desc(), engine)},
                      {DNNL_ARG_DIFF_SRC_LAYER, memory(dx, engine)},
                      {DNNL_ARG_DIFF_DST_LAYER, filled(dy, 1.7)}};
  const auto add_pass = [&](const dnnl::rnn_primitive_desc_base& pass) {
    arguments[DNNL_ARG_WEIGHTS_LAYER] = reordered(weight_ih, pass.weights_layer_desc());
    arguments[DNNL_ARG_WEIGHTS_ITER] = reordered(weight_hh, pass.weights_iter_desc());
    arguments[DNNL_ARG_SCRATCHPAD] = memory(pass.scratchpad_desc(), engine);
    add(dnnl::primitive(pass.get()), arguments);
  };
  add_pass(forward);
  for (const int name :
       {DNNL_ARG_DIFF_WEIGHTS_LAYER, DNNL_ARG_DIFF_WEIGHTS_ITER, DNNL_ARG_DIFF_BIAS}) {
    const memory::desc layout = backward.query_md(dnnl::query::exec_arg_md, name);
    const memory sums = arguments[name] = memory(layout, engine);  // Backward adds to them.
    stages.push_back([=] { std::memset(sums.get_data_handle(), 0, layout.get_size()); });
  }
  add_pass(backward);
  reordered(arguments[DNNL_ARG_DIFF_WEIGHTS_LAYER], weight_ih.get_desc());
  reordered(arguments[DNNL_ARG_DIFF_WEIGHTS_ITER], weight_hh.get_desc());
  return 6.0 * steps * batch * gates * hidden * (input + hidden);
}

// Independent chains of multiplications and additions, which never leave the registers.
double add_peak() {
  constexpr int kChains = 12, kLength = 1 << 19;
  stages.push_back([] {
    static volatile float half = 0.5;
    const Vector<float> factor = splat(half);
    Vector<float> chains[kChains];
    UNROLL for (auto& chain : chains) chain = splat(half);
    for (int i = 0; i < kLength; i++) {
      UNROLL for (auto& chain : chains) chain = chain * factor + factor;
    }
    UNROLL for (auto& chain : chains) half = total(chain) / (2 * kLanes<float>);
  });
  return 2.0 * kChains * kLength * kLanes<float>;
}

int main(int count, char** words) {
  using std::stol, std::string;
  try {
    std::cout << (count < 7 ? add_peak()
                            : add_layer(string(words[1]) == "LSTM",
                                        string(words[2]) == "float32" ? Type::f32 : Type::bf16,
                                        stol(words[3]), stol(words[4]), stol(words[5]),
                                        stol(words[6])))
              << std::endl;
  } catch (const dnnl::error& error) {
    if (error.status != dnnl_unimplemented) throw;
    std::cout << 0 << std::endl;
  }
  for (int calls; std::cin >> calls;) {
    while (calls--)
      for (const auto& stage : stages) stage();
    queue.wait();
    std::cout << 0 << std::endl;
  }
}
