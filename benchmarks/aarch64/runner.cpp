// runner PROGRAM METHOD: calls a method on one thread, once for each set of inputs.
//
// It reads the file "inputs" of the working directory, and writes "outputs" and "memory_map".
// Each call is stored as a tensor count, followed by that many tensors. A tensor is its ScalarType,
// its rank and its sizes, all as int32, followed by its bytes.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/extension/threadpool/threadpool.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <vector>

namespace aten = executorch::aten;
namespace extension = executorch::extension;
namespace runtime = executorch::runtime;

namespace {

int32_t read_integer(std::istream& stream) {
  int32_t value = 0;
  stream.read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

void write_integer(std::ostream& stream, int32_t value) {
  stream.write(reinterpret_cast<const char*>(&value), sizeof value);
}

extension::TensorPtr read_tensor(std::istream& stream) {
  const auto dtype = static_cast<aten::ScalarType>(read_integer(stream));
  std::vector<aten::SizesType> sizes(read_integer(stream));
  for (auto& size : sizes) size = read_integer(stream);
  auto tensor = extension::empty(sizes, dtype);
  stream.read(static_cast<char*>(tensor->mutable_data_ptr()), tensor->nbytes());
  return tensor;
}

void write_tensor(std::ostream& stream, const aten::Tensor& tensor) {
  write_integer(stream, static_cast<int32_t>(tensor.scalar_type()));
  write_integer(stream, tensor.dim());
  for (auto size : tensor.sizes()) write_integer(stream, size);
  stream.write(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
}

int report_error(const char* action, runtime::Error error) {
  std::fprintf(stderr, "%s failed with error 0x%x\n", action, static_cast<unsigned>(error));
  return 1;
}

// counter.c counts the instructions between two of these calls.
void toggle_counting() { getsid(0); }

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return report_error("parsing PROGRAM METHOD", runtime::Error::InvalidArgument);
  const std::string method_name = argv[2];
  extension::threadpool::get_threadpool()->_unsafe_reset_threadpool(1);
  extension::Module module(argv[1]);
  if (const auto error = module.load_method(method_name); error != runtime::Error::Ok) {
    return report_error("loading", error);
  }
  std::ifstream input_stream("inputs", std::ios::binary);
  std::ofstream output_stream("outputs", std::ios::binary);
  while (input_stream.peek() != EOF) {
    std::vector<extension::TensorPtr> inputs(read_integer(input_stream));
    for (auto& input : inputs) input = read_tensor(input_stream);
    const std::vector<runtime::EValue> arguments(inputs.begin(), inputs.end());
    toggle_counting();
    auto results = module.execute(method_name, arguments);
    toggle_counting();
    if (!results.ok()) return report_error("execution", results.error());
    std::erase_if(*results, [](const auto& result) { return !result.isTensor(); });
    write_integer(output_stream, results->size());
    for (const auto& result : *results) write_tensor(output_stream, result.toTensor());
  }
  std::ofstream("memory_map") << std::ifstream("/proc/self/maps").rdbuf();
}
