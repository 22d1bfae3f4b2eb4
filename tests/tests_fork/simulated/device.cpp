// A torch device whose memory is the host's, and whose kernels are the CPU's. Kernels run at once, but every access is
// timestamped on its stream's vector clock, so that what a GPU could reorder shows as a race.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <array>
#include <map>
#include <mutex>

namespace {

using at::Tensor;
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kStreams = 32;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

void (*report)(const char* kind, const char* detail) = nullptr;
bool has_float64 = true, has_streams = true;

// Order

// For each stream, how many of its accesses are known to be complete.
using Clock = std::array<int64_t, kStreams>;

struct Access {
  int stream;
  int64_t time, begin, end;
  bool writes;
  std::string op;
};

// A non-blocking copy to the host that the host has not waited for yet.
struct Download {
  int stream;
  int64_t time;
  Tensor values, target;
};

struct State {
  std::recursive_mutex mutex;
  Clock host{}, streams[kStreams]{};
  std::map<const void*, std::vector<Access>> accesses;
  std::map<const char*, size_t> pinned;
  std::vector<Download> downloads;
  int last_stream = 0;
};
State& state = *new State;  // outlives the tensors that are freed at exit
thread_local int current_stream = 0;

void advance(Clock& clock, const Clock& other) {
  for (int i = 0; i < kStreams; ++i) clock[i] = std::max(clock[i], other[i]);
}

void host_reaches(const Clock& clock) {
  std::vector<Download> arrived, pending;
  {
    std::lock_guard lock(state.mutex);
    advance(state.host, clock);
    for (auto& copy : state.downloads) (copy.time <= state.host[copy.stream] ? arrived : pending).push_back(copy);
    state.downloads.swap(pending);
  }
  for (auto& copy : arrived) copy.target.copy_(copy.values);
}

void wait_for(int stream, const std::string& op) {
  host_reaches(state.streams[stream]);
  report("wait", op.c_str());
}

bool on_device(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == kType; }

void note(const Tensor& tensor, bool writes, const std::string& op) {
  if (!on_device(tensor) || tensor.numel() == 0) return;
  int64_t span = 1, begin = tensor.storage_offset() * tensor.element_size();
  for (int64_t d = 0; d < tensor.dim(); ++d) span += (tensor.size(d) - 1) * tensor.stride(d);
  std::string race;
  {
    std::lock_guard lock(state.mutex);
    Clock& clock = state.streams[current_stream];
    advance(clock, state.host);
    Access now{current_stream, ++clock[current_stream], begin, begin + span * tensor.element_size(), writes, op};
    std::vector<Access> kept{now};
    auto& earlier = state.accesses[tensor.storage().data()];
    for (auto& old : earlier) {
      bool ordered = old.time <= clock[old.stream];
      if (!ordered && (writes || old.writes) && old.begin < now.end && now.begin < old.end) {
        race = c10::str(op, " on stream ", now.stream, " against ", old.op, " on stream ", old.stream);
      }
      bool replaced = ordered && now.begin <= old.begin && old.end <= now.end &&
                      (writes || (!old.writes && old.stream == now.stream));
      if (!replaced && old.time > state.host[old.stream]) kept.push_back(old);
    }
    earlier.swap(kept);
  }
  if (!race.empty()) report("race", race.c_str());
}

// Memory

void release(void* pointer) {
  std::lock_guard lock(state.mutex);
  state.accesses.erase(pointer);
  state.pinned.erase(static_cast<const char*>(pointer));
  c10::free_cpu(pointer);
}

struct Memory final : c10::Allocator {
  c10::Device device;
  explicit Memory(c10::Device device) : device(device) {}

  c10::DataPtr allocate(size_t size) override {
    void* pointer = c10::alloc_cpu(size);
    if (size) std::memset(pointer, 0xff, size);  // reads as NaN until it is written
    std::lock_guard lock(state.mutex);
    if (size && device.is_cpu()) state.pinned[static_cast<const char*>(pointer)] = size;
    return {pointer, pointer, release, device};
  }
  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
};
Memory device_memory(kDevice), pinned_memory(c10::Device(c10::kCPU));

bool is_pinned(const void* pointer) {
  std::lock_guard lock(state.mutex);
  auto block = state.pinned.upper_bound(static_cast<const char*>(pointer));
  if (block == state.pinned.begin()) return false;
  --block;
  return pointer < block->first + block->second;
}

// The same memory as a CPU tensor.
Tensor host_view(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  auto options = at::TensorOptions().dtype(tensor.dtype());
  if (tensor.numel() == 0) return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), [s = tensor.storage()](void*) {}, options);
}

at::ScalarType checked(std::optional<at::ScalarType> dtype) {
  auto type = c10::dtype_or_default(dtype);
  TORCH_CHECK_TYPE(has_float64 || type != at::kDouble, "The simulated device has no float64.");
  return type;
}

// Kernels

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &device_memory, kKeys, checked(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &device_memory, kKeys, checked(dtype));
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  note(source, false, "copy");
  note(target, true, "copy");
  Tensor from = host_view(source), to = host_view(target);
  if (target.is_cpu() && non_blocking && is_pinned(target.data_ptr())) {
    Download copy{current_stream, state.streams[current_stream][current_stream], from.clone(), to};
    to.fill_(to.is_floating_point() ? at::Scalar(NAN) : at::Scalar(113));  // exposes a read before the copy completes
    std::lock_guard lock(state.mutex);
    state.downloads.push_back(copy);
    return target;
  }
  // As with CUDA, a copy into pageable memory blocks whatever the caller asks for.
  if (target.is_cpu()) wait_for(current_stream, "copy to the host");
  if (source.is_cpu() && !non_blocking) wait_for(current_stream, "copy to the device");
  to.copy_(from);
  return target;
}

// Maps the tensors in an argument or a result.
c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), function));
  return list;
}

Tensor device_view(const Tensor& base, const Tensor& like) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(base.storage()),
                                                       base.key_set(), like.dtype());
  int64_t offset = base.storage_offset() * base.element_size() / like.element_size() + like.storage_offset();
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), offset);
  return view;
}

// Runs any other operator's CPU kernel in place, on the device's memory.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  const size_t first = stack->size() - schema.arguments().size();
  const std::vector<c10::IValue> arguments(stack->begin() + first, stack->end());
  const bool indexes = name.find("index") != std::string::npos;
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const bool makes_view = alias && !alias->isWrite();
  bool blocks = op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !indexes);

  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto* info = schema.arguments()[i].alias_info();
    const bool writes = info && info->isWrite(), listed = arguments[i].isList();
    (*stack)[first + i] = arguments[i].isDevice() ? c10::Device(c10::kCPU) : map_tensors(arguments[i], [&](auto& t) {
      // Indices have to be uploaded, and a mask has to be counted. For reading, torch has called `nonzero` by now.
      blocks |= indexes && listed && (t.is_cpu() || (t.scalar_type() == at::kBool && name != "aten::index"));
      if (!on_device(t)) {
        TORCH_CHECK(listed ? indexes : t.dim() == 0 && !writes, "Expected all tensors to be on the same device, but ",
                    name, " got one on the CPU.");
        return t;
      }
      if (!makes_view) note(t, writes, name);
      Tensor view = host_view(t);
      if (writes) written.emplace_back(t, view);
      return view;
    });
  }
  if (blocks) wait_for(current_stream, name);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  for (auto& [tensor, view] : written) {
    if (tensor.sizes() == view.sizes()) continue;
    host_view(at::native::resize_(tensor, view.sizes())).copy_(view);  // an `out` argument that had no size yet
    note(tensor, true, name);
  }
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    (*stack)[first + i] = map_tensors((*stack)[first + i], [&](const Tensor& result) {
      if (makes_view) return device_view(arguments[0].toTensor(), result);
      for (auto& [tensor, view] : written) {
        if (view.is_same(result)) return tensor;
      }
      Tensor tensor = empty(result.sizes(), result.scalar_type(), {}, {}, {}, result.suggest_memory_format());
      host_view(tensor).copy_(result);
      note(tensor, true, name);
      return tensor;
    });
  }
}

// Streams and events

struct Streams final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream numbered(int id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return numbered(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return numbered(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return numbered(kStreams - 1); }
  c10::Stream getNewStream(c10::Device, int) const override {
    TORCH_CHECK(has_streams, "The simulated device cannot create a stream.");
    return numbered(1 + state.last_stream++ % (kStreams - 2));
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return numbered(std::exchange(current_stream, next.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return state.streams[stream.id()][stream.id()] <= state.host[stream.id()];
  }
  void synchronizeStream(const c10::Stream& stream) const override { wait_for(stream.id(), "synchronize a stream"); }
  void synchronizeDevice(const c10::DeviceIndex) const override {
    for (auto& clock : state.streams) host_reaches(clock);
    report("wait", "synchronize the device");
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    std::lock_guard lock(state.mutex);
    delete static_cast<Clock*>(*event);
    *event = new Clock(state.streams[stream.id()]);
  }
  void block(void* event, const c10::Stream& stream) const override {
    std::lock_guard lock(state.mutex);
    if (event) advance(state.streams[stream.id()], *static_cast<Clock*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event) host_reaches(*static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
};

// Gives the process group a tensor's memory, and timestamps the access on the current stream.
Tensor expose(const Tensor& tensor, bool writes) {
  note(tensor, writes, "a collective");
  return host_view(tensor);
}

}  // namespace

extern "C" void install(void (*callback)(const char*, const char*), bool float64, bool streams) {
  report = callback;
  has_float64 = float64;
  has_streams = streams;
  c10::SetAllocator(kType, &device_memory);
  static c10::impl::DeviceGuardImplRegistrar registrar(kType, new Streams);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

TORCH_LIBRARY(simulated, library) { library.def("expose", expose); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", [](Tensor&, c10::Stream) {});
  // These change only a tensor's description, or go through its storage's allocator.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("resize_", at::native::resize_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }
