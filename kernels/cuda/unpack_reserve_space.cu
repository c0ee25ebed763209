// Copies r, i and hfc out of the gates that cuDNN keeps for one layer and direction.
extern "C" __global__ void unpack_reserve_space(
    const scalar_t* slots,  // [all rows][6][hidden]
    const index_t* select,  // [rows], or null for every row
    scalar_t* out,          // [3][rows][hidden]
    index_t rows, index_t hidden) {
  const index_t count = rows * hidden;
  FOR_EACH_INDEX(k, count) {
    const index_t row = select ? select[k / hidden] : k / hidden;
    const scalar_t* unit = slots + row * 6 * hidden + k % hidden;
    out[k] = unit[0];
    out[count + k] = unit[hidden];
    out[2 * count + k] = unit[3 * hidden];
  }
}
