// Copies words that come as an argument: no copy from the host is waited for, and a CUDA graph
// holds them.
struct Words {
  index_t word[480];
};

extern "C" __global__ void write_words(Words words, index_t* to, index_t count) {
  FOR_EACH_INDEX(k, count) to[k] = words.word[k];
}
