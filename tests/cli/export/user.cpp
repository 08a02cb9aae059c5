// A program's use of the launcher, as C functions that a test can call. Each returns an error's message, or null.
#include "attnkit_launcher.h"

namespace {
std::unique_ptr<attnkit::Pass> pass;
attnkit::Call call;

template <class Action> const char* attempt(Action action) {
  static std::string message;
  try {
    action();
    return nullptr;
  } catch (const attnkit::Error& error) {
    return (message = error.what()).c_str();
  }
}
}  // namespace

extern "C" {
const char* load(const char* manifest) {
  return attempt([&] { pass = std::make_unique<attnkit::Pass>(manifest); });
}
const char* forget() {
  return attempt([&] { pass.reset(), call = {}; });
}
const char* set_tensor(const char* name, void* data, int sizes, int64_t* shape, int steps, int64_t* strides) {
  return attempt([&] { call.tensors[name] = {data, {shape, shape + sizes}, {strides, strides + steps}}; });
}
const char* set_scalar(const char* name, double value) {
  return attempt([&] { call.scalars[name] = value; });
}
const char* shape(const char* name, int64_t* sizes) {
  return attempt([&] {
    for (int64_t size : pass->shape(name, call)) *sizes++ = size;
  });
}
const char* workspace_bytes(size_t* bytes) {
  return attempt([&] { *bytes = pass->workspace_bytes(call); });
}
const char* launch(hipStream_t stream, void* workspace, size_t bytes) {
  return attempt([&] { pass->launch(call, stream, workspace, bytes); });
}
const char* evaluate(const char* rule, int64_t* value) {
  return attempt([&] { *value = attnkit::detail::Bound().evaluate(attnkit::detail::Parser::parse(rule)); });
}
}
