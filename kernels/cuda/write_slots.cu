// Writes the first words of each slot of `step.h`, which change from step to step. They come as an
// argument, so that no copy from the host is waited for, and a CUDA graph holds them.
struct Words {
  index_t word[480];
};

extern "C" __global__ void write_slots(Words words, index_t* slots, index_t count, index_t changing,
                                       index_t stride) {
  FOR_EACH_INDEX(k, count * changing) slots[k / changing * stride + k % changing] = words.word[k];
}
